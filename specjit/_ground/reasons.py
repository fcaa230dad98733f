"""Every reason why a call misses, falls back, or is not converted, padded or stored.

`docs/reasons.md` is generated from this table. Code tells causes apart by `reason`, never by text.
"""

import enum


def with_article(name: str) -> str:
    """For the name of a class: "an int", "a list"."""
    return f"{'an' if name.lower().startswith((*'aeio', 'nd')) else 'a'} {name}"


class Cause(str):
    """The explanation of a reason, with the details of one occasion filled in."""

    reason: "Reason"
    cure: str

    def with_cure(self) -> str:
        """On a line of its own after lines that quote the user's code."""
        return f"{self}\n  {self.cure}" if "\n" in self else f"{self.rstrip('.:')}. {self.cure}"

    def reworded(self, text: str) -> "Cause":
        """The same reason and cure, told with more or fewer details."""
        cause = Cause(text)
        vars(cause).update(vars(self))
        return cause


@enum.unique
class Reason(enum.Enum):
    """Each has an explanation and a cure. Call one with its `{details}` to get a `Cause`."""

    def __init__(self, explanation: str, cure: str) -> None:
        self.explanation, self.cure = explanation, cure

    def __call__(self, **details: object) -> Cause:
        cause = Cause(self.explanation.format(**details))
        cause.reason, cause.cure = self, self.cure.format(**details)
        return cause

    # ---- Why a call misses ----

    FIRST_CALL = (
        "first call {arguments}",
        "Call `precompile` beforehand, or pass persist=True.",
    )
    EVICTED = (
        "{arguments} had been evicted, with maxsize={maxsize}",
        "Raise maxsize, or let changing lengths share programs with dynamic=True.",
    )
    NEW_SHAPE = (
        "{changes}",
        "Pad {subject} to a few sizes, as specialize(dynamic=True) does, or drop a short last "
        "batch.",
    )
    NEW_TYPE = (
        "{changes}",
        "Give {subject} the same dtype and placement from the first call on. A Python number has"
        " a weak type, which jnp.asarray(value, dtype) removes.",
    )
    NEW_VALUE = (
        "{changes}",
        "Pass {subject} as an array rather than a static value, or keep it to a few values.",
    )
    NEW_FACT = (
        "{changes}",
        "Nothing needs doing if `explain` says that it is now taken as an argument. Otherwise keep "
        "{subject} the same, or pass it as an array.",
    )
    NEW_ORDER = (
        "{changes}",
        "Keep the keys of {subject} the same and in one order. JAX returns dicts with sorted keys.",
    )
    NEW_SETTING = (
        "{changes}",
        "Keep {subject} the same from call to call.",
    )
    NEW_STRUCTURE = (
        "{changes}",
        "Keep the structure of {subject} the same: its keys, lengths, Nones and static fields.",
    )
    NEW_PATH = (
        "a new path{values}",
        "If there are many, write the branch with jnp.where or jax.lax.cond.",
    )
    NEW_CALLBACKS = (
        "new callbacks or operands",
        "Keep the operands' shapes the same, and pass what changes as an operand.",
    )
    NEW_FUNCTION = (
        "the same signature, but a new function object",
        "JAX keeps programs with the function object. Define and jit the function once, outside "
        "the loop, and pass what changes as arguments.",
    )
    NEW_OBJECT = (
        "a static argument or a tree holds a new object, or JAX's caches were cleared",
        "Make that object once, or give its class __eq__ and __hash__, as a frozen dataclass "
        "has. A lambda or a partial that is made anew never equals the last one. If its value "
        "has changed, pass that as an array.",
    )

    # ---- Why a call falls back ----

    TRACE_ERROR = (
        "{error}",
        "Move that line out of the function, or write it with jax.numpy and jax.lax.",
    )
    STORED_RECORD = (
        "{reason} (from a stored record)",
        "Mend that, or call the function's cache_clear() to have it traced again.",
    )
    NOT_A_TREE = (
        "{name} holds {type} that JAX cannot flatten ({error})",
        "Give dicts keys that sort, such as strings, or use an OrderedDict.",
    )
    TOO_DEEP = (
        "{name} contains itself, or is a pytree nested more than {limit} levels deep",
        "Break the cycle, or declare it static.",
    )
    UNKEYABLE = (
        "it reads what cannot be keyed: {problem}",
        "Pass only the plain values that it needs, and large data as arrays that are not static."
        " If the value does not matter, name it in `ignore=`.",
    )
    CHANGES_STATE = (
        "it changes {place} in a way that a program cannot repeat",
        "Store only arrays, numbers and pytrees of them, or make the change outside the function.",
    )
    STATE_KEEPS_CHANGING = (
        "each call changes {place}, which the next one reads and a program cannot take as an input",
        "Keep that in an array or a number, or read it outside the function.",
    )
    WRITES_INNER_TRACER = (
        "it stores a value from inside a transformation, such as grad or scan",
        "Return that value from the transformed function, and store it afterwards.",
    )
    WRITES_WITH_BUCKETS = (
        "it writes to {place}, where a bucket's padding could not be trimmed",
        "Return the value, or use dynamic=True in place of the buckets.",
    )
    CHANGES_NUMPY_ARRAY = (
        "it changes a NumPy array in place",
        "Compute a new array, as with `x = x + 1`, and return that.",
    )
    NEEDS_NUMPY_VALUES = (
        "Python needs all the values of a NumPy argument",
        "Do that before the call, or pass a JAX array and use jax.numpy.",
    )
    SHARED_ARGUMENT = (
        "{place} is changed or compared, and the function also reaches that object by another path",
        "Pass that object once.",
    )
    EACH_CALL = (
        "it {action}, which has to happen on each call",
        "Do that outside the function, or draw with jax.random and print with jax.debug.print.",
    )
    FILLS_MEMO = (
        "it is the first to call a functools.cache helper whose result holds arrays",
        "Call that helper once beforehand.",
    )
    CHANGES_TREE = (
        "it changes {what}",
        "Return a changed copy instead.",
    )
    LITERAL_HOLDS_TRACER = (
        "`self` or another literal argument holds a tracer of the transformation around the call",
        "Pass that array as an argument, or register the class as a pytree.",
    )
    RETURNS_OBJECT = (
        "it returns {type}, which is neither a pytree nor immutable",
        "Register its class as a pytree, or build it outside the function.",
    )
    RETURNS_REF = (
        "it returns a jax.Ref, which a program cannot",
        "Return the ref's value, `ref[...]`.",
    )
    DATA_DEPENDENT = (
        "the shape of its result depends on data",
        "Return an array of a fixed size and a mask, or call it outside jit and vmap.",
    )
    NEEDS_SCALAR = (
        "it needs the value of a scalar argument",
        "Declare that argument static.",
    )
    HAS_CHECK = (
        "it has a checkify.check, which compiles only under checkify.checkify",
        "Wrap the function in checkify.checkify.",
    )
    SWALLOWED_ERROR = (
        "{catcher} catches the error for a value that tracing lacks",
        "Catch a narrower exception there, or give that code plain values only.",
    )
    UNGUARDED_LENGTH = (
        "the length of a selection cannot be guarded here",
        "Use jnp.where in place of the mask.",
    )
    MASK_ON_BUCKET = (
        "a mask might select a bucket's padding; try dynamic=True",
        "Use dynamic=True in place of the buckets, or jnp.where in place of the mask.",
    )
    MANY_DECISIONS = (
        "one call takes more than {limit} decisions",
        "Write that loop with jax.lax.while_loop.",
    )
    DECIDES_ON_EFFECT = (
        "the value comes from a callback or another effect",
        "Decide inside the callback, or with jax.lax.cond.",
    )
    DECIDES_ON_LENGTH = (
        "Python branches on a length",
        "Write that branch with jnp.where, or leave that axis out of `dynamic`.",
    )
    FLOAT_OF_ARRAY = (
        "Python needs a float that is computed from arrays",
        "Return the array, and call float() on it outside the function.",
    )
    LARGE_INT = (
        "{value} is too large an integer to compile a path for",
        "Keep it an array, or take int() of it outside the function.",
    )
    GUARDS_DISAGREE = (
        "a decision comes out one way when it is traced and the other way when it is compiled, "
        "as rounding can make it",
        "Write that branch with jnp.where or jax.lax.cond.",
    )
    OVER_BUDGET = (
        "it has used its {limit} for one signature, because {why}",
        "Write that part with jax.lax control flow or a mask.",
    )
    LONG_LOOP = (
        "a loop of {count:,} trips cannot be rolled, and is too long to unroll",
        "Mend what keeps it from converting, or write it with jax.lax.scan.",
    )
    RAISES = (
        "this call comes to a `raise` or a failing `assert` inside a loop",
        "If that is no error, leave the loop with `break` or `return`.",
    )
    GUESSED_WRONG = (
        "a list or a slice turns out longer than the program had room for",
        "Nothing needs doing. It is traced again with more room.",
    )
    KNOWN_FAILURE = (
        "its success_cache says that it cannot be traced",
        "Clear that cache to try again.",
    )

    # ---- Why Python runs a line of a function that runs in segments ----

    HOST_CODE = (
        "it {action}, which only Python can do",
        "If that is needless or can wait, do it outside the function, or less often.",
    )
    NEEDS_ARRAY = (
        "Python needs the value of an array",
        "Keep it an array, and decide with jnp.where or jax.lax.",
    )
    PYTHONS_VALUE = (
        "it makes {what}, which later lines need and a program cannot give them",
        "Make that before the array code, or keep it to arrays and pytrees.",
    )
    KEEPS_CHANGING = (
        "{what} keeps changing, and each would need a program",
        "Keep shapes fixed, and pass what changes as an array. For lengths, try dynamic=True.",
    )

    # ---- Why a loop or a branch is not converted ----

    FAILS_CONVERTED = (
        "gives {error} when converted",
        "Write that loop or branch with jax.lax.",
    )
    RETURNS_GROWN_LIST = (
        "returns a list whose length depends on arrays",
        "Return a stacked array of a fixed size, or call it outside jit and vmap.",
    )
    ARRAY_ESCAPES = (
        "takes an array out of a loop or an arm, in what is not a pytree",
        "Keep the array in a local variable, a list or a dict.",
    )
    NUMBER_AMONG_ARRAYS = (
        "has a Python number on one path only, among {dtype} arrays",
        "Make that number an array of {dtype}.",
    )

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
        "writes to a jax.Ref, or has a callback that vmap or grad would not run once a trip",
        "Remove that, or write the loop or branch with jax.lax.",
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
        "changes the keys of a dict",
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
        "is {cls} with attributes outside its pytree",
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
        "{action}, whose last digit a program may round otherwise",
        "Count the steps with an int, or make the float a JAX array.",
    )
    PYTHON_ARITHMETIC = (
        "{action}, which a program would treat otherwise",
        "Make the number a JAX array, if JAX's arithmetic will do.",
    )
    NUMPY_IN_LOOP = (
        "carries NumPy values of 64 bits, of which a program would keep 32",
        "Pass a JAX array, or a NumPy array of 32 bits.",
    )
    NOT_A_RANGE = (
        "goes over {cls}, not a range",
        "Stack the items into an array, and loop over that or over a range.",
    )
    NOT_A_LIST = "gives `{function}` {cls}, not a list", "Give `{function}` a list."
    RECURSIVE = "is recursive", "Write the recursion as a loop."
    TOO_MANY_BRANCHES = (
        "comes after {count} other branches",
        "Use jnp.where, or write the loop around the branch with jax.lax.scan.",
    )
    WHILE_UNDER_GRAD = (
        "is under grad, and lax.while_loop has no reverse derivative",
        "Give the loop a bound of at most 4,096 trips, or a jax.custom_vjp.",
    )
    NEVER_ENDS = "never ends", "Give the loop a way out, or a bound."
    STATIC_LOOP = (
        "is short, and decides on nothing that varies",
        "Write the loop with jax.lax.scan, if it takes too long to compile unrolled.",
    )

    # ---- Why a length is not padded ----

    NEEDS_LENGTH = (
        "Python needs a length as a number",
        "Compute with it in jax.numpy, or leave that axis out of `dynamic`.",
    )
    USES_LENGTH = (
        "{use}",
        "Keep the length out of that, or leave that axis out of `dynamic`.",
    )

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

    HAZARD = (
        "{code} {action}",
        "Do that outside the function, and pass the value in.",
    )
    HOLDS_HAZARD = (
        "it holds something that {action}",
        "Pass in only the plain values that the function needs.",
    )
    HIDDEN_STATE = (
        "{problem}",
        "Pass in only the plain values that it needs, or name that one in `ignore=`.",
    )
    TRACE_WRITES = (
        "the trace changed {place}",
        "Make that change outside the function, or before its first call.",
    )
    CHANGED_IN_COMPILE = (
        "{place} changed while it was being compiled",
        "Do not change it in another thread during the first call.",
    )
    IMPORT_FAILED = (
        "the trace could not import {module}",
        "Install what that module needs, or import it outside the function.",
    )
    STARTS_THREAD = (
        "the trace starts a thread, whose reads are not seen",
        "Do that work outside the function.",
    )
    UNWATCHED = (
        "the trace cannot be watched, as at a debugger's prompt",
        "Make the first call outside the debugger.",
    )
    CALLS_LOADED = (
        "it calls a function that was loaded from the store",
        "Call the plain function there, which is its `__wrapped__`.",
    )

    HIDDEN_RANKS = (
        "it spans processes, and neither its arguments nor its options show that",
        "Give it in_shardings or out_shardings.",
    )
    RANKS_DIFFER = (
        "not every rank was known to have it",
        "Let all ranks share one cache directory or object store.",
    )
    OUTSIDE_JIT = (
        "it is traced for lax.scan, grad, vmap or the like, outside any jit",
        "Put jax.jit around that call, and later runs load it whole.",
    )
    NOT_JUST_ARRAYS = (
        "it takes or returns a hijax value, or closes over a tracer",
        "Pass and return plain arrays.",
    )
    READ_ONLY = "the cache is read-only", "Fill it with a run that may write."
    ORDER_OF_SETS = (
        "the trace may follow the order of a set, which differs from run to run",
        "Set PYTHONHASHSEED to a number, or sort the set.",
    )
    RESTLESS_LIBRARY = (
        "it reads a library's state that differs in every run: {change}",
        "Call that library outside the jitted function, and pass in what it gives.",
    )
    NEEDED_AFTER_CHANGE = (
        "JAX needs its trace or a helper's again after {place} has changed, and would reuse it",
        "Pass that as an argument.",
    )
    ALREADY_TRACED = (
        "JAX had traced it earlier in this run, as for eval_shape or another jit",
        "Nothing needs doing. It was not traced again.",
    )
    NOT_LOADED = (
        "{why}",
        "Nothing needs doing after an edit. If that changes in every run, pass it as an array.",
    )
    TRACED_EARLIER = (
        "JAX had traced {name} earlier in this run, so what that reads was not seen",
        "Run the program again. If this stays, take prints and other effects out of {name}.",
    )
    KNOWN_OBJECTION = (
        "{why}",
        "Mend that. It is tried again once the code, or what it reads, has changed.",
    )
    TRACE_HAS_EFFECT = (
        "the trace {effect}",
        "Do that outside the jitted function.",
    )
    WATCH_CUT_SHORT = (
        "watching the trace was cut short",
        "Run the program again, without a debugger or a tracing tool.",
    )
    WATCH_FAILED = (
        "watching it failed with {error}",
        "Report it. The `specjit` logger has the traceback at the DEBUG level.",
    )
    NO_MACHINE_CODE = (
        "runs normally but is not stored: {problem}",
        "Drop persist=True. XLA cannot hand this program over.",
    )

    # ---- Why a program is not stored or not loaded ----

    STORED_IN_VAIN = (
        "is stored by every run and loaded by none, because of this: {change}",
        "Keep that the same, pass it as an array, or name it in `ignore=` if it does not matter.",
    )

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
        "If it is yours, leave it unchanged during the first call, or pass it as an argument. If "
        "it is a library's, give the function specialize(persist=True) in place of jax.jit.",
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

    # ---- Why a check is slow, or is not made ----

    SLOW_CHECK = (
        "spends more time checking whether {table} has changed than it spends computing",
        "Make that a JAX array or a read-only NumPy array (`flags.writeable = False`), or take "
        "what is needed from it outside and pass that in.",
    )
    CHECK_WOULD_REPEAT = (
        "it writes to a jax.Ref or depends on a callback, and the check would repeat that",
        "Test the masking yourself, and pass check=False to the Bucket.",
    )
    CHECK_PENDING = (
        "precompile was given {given}, so the check is still to come, and the first padded call "
        "compiles for it",
        "Give precompile real arrays.",
    )
