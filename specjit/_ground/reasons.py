"""Every reason why a call misses, falls back, or is not converted, padded or stored.

`docs/reasons.md` is generated from this table. Code tells causes apart by `reason`, never by text.
"""

import enum


class Cause(str):
    """The explanation of a reason, with the details of one occasion filled in."""

    reason: "Reason"
    cure: str

    def with_cure(self) -> str:
        """The cure goes after the first line, since further lines quote the user's code."""
        first, newline, rest = self.partition("\n")
        return f"{first}. {self.cure}{newline}{rest}"


class Reason(enum.Enum):
    """Each has an explanation and a cure. Call one with its `{details}` to get a `Cause`."""

    def __init__(self, explanation: str, cure: str) -> None:
        self.explanation, self.cure = explanation, cure

    def __call__(self, **details: object) -> Cause:
        cause = Cause(self.explanation.format(**details))
        cause.reason, cause.cure = self, self.cure.format(**details)
        return cause

    # ---- Why a call misses ----

    # ---- Why a call runs eagerly ----

    # ---- Why a loop or a branch is not converted ----

    NO_SOURCE = (
        "has no source that matches its code",
        "Define the function in a file or a notebook cell, and reload it after an edit.",
    )
    NOT_REWRITABLE = (
        "{action}, so it cannot be rewritten",
        "Move the loop or branch into a helper function that does not do that.",
    )
    CALLS_NOT_REWRITABLE = (
        "runs {function}, which {cause}",
        "Call {function} before or after the loop or branch.",
    )
    MAY_HAVE_EFFECT = (
        "{action}, which may have a side effect",
        "Make that call before or after the loop or branch.",
    )
    HAS_CALLBACK = (
        "has a side effect, such as a callback or a print",
        "Remove the callback, or write the loop or branch with jax.lax.",
    )
    DRAWS_FROM_ITERATOR = (
        "draws from a Python generator or iterator",
        "Use jax.random with a key, or draw the values into an array beforehand.",
    )
    CHANGES_OBJECT = (
        "changes {what}",
        "Assign new values to local variables, and make the change after the loop or branch.",
    )
    CHANGES_KEYS = (
        "changes the keys of a dict{how}",
        "Give the dict all its keys before the loop or branch.",
    )
    LIST_GROWS = (
        "changes the length of a list that has other uses than `len`, truth and `[-1]`",
        "Keep the list in one local variable, and read the rest of it after the loop.",
    )
    LIST_UNBOUNDED = (
        "reads the whole of a list whose length has no static bound",
        "Bound the loop with a range, or with a test such as `k < 100`.",
    )
    CHANGES_TYPE = (
        "changes a shape, type or tree: {what} {how}",
        "Give it the same shape, dtype and structure from the start, and on every path.",
    )
    RETURNS_DIFFER = "returns what {how}", "Return the same shapes, dtypes and tree on every path."
    ITEMS_DIFFER = "gets an item that {how}", "Append items of one shape, dtype and tree."
    PATHS_DIFFER = (
        "is {first} on one path and {second} on another",
        "Use an array, or a pytree of arrays, of one shape and dtype on every path.",
    )
    OUTSIDE_PYTREE = (
        "is a {cls} with attributes outside its pytree",
        "Make those attributes fields of {cls}.",
    )
    CANNOT_JOIN = (
        "has paths that JAX cannot join ({detail})",
        "Give each value the same sharding on every path, and use jnp.where in place of a mask.",
    )
    MAY_BE_UNBOUND = (
        "can leave {variable} unbound, and it is used later",
        "Assign it before the loop or branch.",
    )
    CAN_RAISE = "can raise {error}", "Check for that case before or after the loop or branch."
    NEEDS_VALUE = (
        "needs {what}",
        "Keep shapes, assertions and text apart from the values that the loop or branch changes.",
    )
    NUMBER_ESCAPES = (
        "passes a Python number that varies to {function}",
        "Start that number as a JAX array, as with jnp.asarray(0).",
    )
    ASKS_IDENTITY = "asks which object a value that varies is", "Keep a flag in place of the `is`."
    CATCHES_ERROR = (
        "catches an error that a staged value may have caused",
        "Test for that case with `if` in place of `try`.",
    )
    INT_OR_FLOAT = (
        "uses a value that is a Python int on one path and a float on another",
        "Write the int as a float, such as 0.0.",
    )
    FLOAT_ROUNDING = (
        "{action}, which a program would round to 32 bits",
        "Count the steps with an int, or make the float a JAX array.",
    )
    PYTHON_ARITHMETIC = (
        "{action}, which a program would treat otherwise",
        "Make the number a JAX array, if JAX's arithmetic will do.",
    )
    NOT_A_COUNTER = (
        "carries a Python int other than by constant steps",
        "Start that int as a JAX array, as with jnp.asarray(0).",
    )
    NOT_A_RANGE = (
        "goes over a {cls}, not a range",
        "Stack the items into an array, and loop over that or over a range.",
    )
    NOT_A_LIST = "gives `{function}` a {cls}, not a list", "Give `{function}` a list."
    RECURSIVE = "is recursive", "Write the recursion as a loop."
    TOO_MANY_BRANCHES = (
        "comes after {count} other branches",
        "Use jnp.where, or write the loop around the branch with jax.lax.scan.",
    )
    WHILE_UNDER_GRAD = (
        "is under grad, and lax.while_loop has no reverse derivative",
        "Give the loop a fixed number of trips, or a jax.custom_vjp.",
    )
    NEVER_ENDS = "never ends", "Give the loop a way out, or a bound."
    STATIC_LOOP = (
        "makes one trip, or decides on nothing that varies",
        "Write the loop with jax.lax.scan, if it takes too long to compile unrolled.",
    )

    # ---- Why a length is not padded ----

    NO_RULE = (
        "`{primitive}` has no padding rule{detail}",
        "Apply it along an axis of fixed length, or outside the function.",
    )
    PADDING_SHOWS = (
        "the padding could change its result {case}",
        "Apply it along an axis of fixed length, or outside the function.",
    )
    PADDING_IN_DERIVATIVE = (
        "the padding could reach its derivative under a transformation",
        "Put the jax.grad or jax.vmap inside the specialized function.",
    )
    LENGTH_AS_SIZE = "{what} depends on a length", "Give it a fixed size."
    LENGTH_ARITHMETIC = (
        "arithmetic on a length {problem}",
        "Turn the length into a float array first, with jnp.asarray(n, float).",
    )
    NOT_SYMBOLIC = (
        "it cannot be traced with a symbolic length: {error}",
        "Keep that axis to a few lengths, or pad it yourself and pass a mask.",
    )
    SELECTION_ESCAPES = (
        "a selection leaves the loop, branch or function that made it",
        "Pass the mask out, and select with it afterwards.",
    )
    SELECTION_TOO_LARGE = (
        "padded to the whole mask, it would have {count:,} entries",
        "Select before the call, or with jnp.nonzero(mask, size=...).",
    )

    # ---- Why a trace cannot be skipped in a later process ----

    # ---- Why a program is not stored or not loaded ----

    NO_FINGERPRINT = (
        "{problem}",
        "Replace that value with plain data or an array, or leave it out with `ignore`.",
    )
    NO_PROCESS_KEY = (
        "{problem}",
        "Change that setting or installation, or let each process trace the function.",
    )
    STRAY_CODE = (
        "the trace ran {function}, which the function and its arguments do not lead to",
        "Reach {function} through an argument, a global or an attribute of one.",
    )
    CHANGED_AFTER_READ = (
        "{what} changed after it was read",
        "Leave it unchanged during the first call, or pass it as an argument.",
    )
    NOT_PICKLABLE = (
        "{problem}",
        "Return arrays in standard containers, and define callbacks at the top of a module.",
    )
    STORE_UNUSABLE = (
        "cannot {action} {place}: {problem}",
        "Make it accessible, or choose another place with specjit.set_cache_dir.",
    )
    ENTRY_UNUSABLE = (
        "the stored entry could not be used: {problem}",
        "If this recurs, raise SPECJIT_CACHE_SIZE or run `specjit prune`.",
    )
    NOTHING_STORED = (
        "nothing was stored for this function{detail}",
        "Run the program once with the same cache directory and key, and later runs will load it.",
    )
    PATH_NOT_STORED = (
        "this path or these literal values were not stored",
        "Warm the cache up with calls that take this path and have these values.",
    )
