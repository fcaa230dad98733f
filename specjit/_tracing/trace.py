"""One attempt to trace a call, which leaves the caller's arguments as they were."""

import dataclasses
import enum
import linecache
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit import _origins as origins
from specjit._jax import jax_private
from specjit._keys import variables
from specjit._keys.signature import Call
from specjit._tracing import outputs
from specjit._tracing.checkpoint import Checkpoint, library_closures_kept
from specjit._tracing.concretize import Oracle, calls_user_back
from specjit._tracing.host_guards import Guard, HostCheck
from specjit._tracing.mutations import Changes
from specjit._tracing.outputs import Outputs, UncompilableError

CHANGES_LITERALS = "it changes `self` or another literal argument"


class SwallowedError(UncompilableError, jax.errors.JAXTypeError):
    pass


class Mode(enum.Enum):
    """What a trace does when the function asks a tracer for its value."""

    JIT = "refuse, exactly as `jax.jit` does"
    REFUSE = "refuse, and fail if an `except` hides that"
    ANSWER = "work the value out, and add a guard or ask for a literal"


class Subject(NamedTuple):
    """What is traced, and the options that `jax.jit` gets as they are."""

    name: str
    function: Callable[..., Any]
    jit_options: dict[str, Any]
    out_shardings: Any = None


@dataclass(frozen=True)
class Recipe:
    """All there is to know about a program apart from its code."""

    inputs: tuple[int, ...]
    """The leaves that it takes."""
    literals: tuple[int, ...]
    """The scalar leaves whose values are built in."""
    guards: tuple[Guard, ...]
    host: HostCheck
    outputs: Outputs
    calls_back: bool = False
    """Whether it runs functions of the user's, which may hold objects from the literals."""
    primitives: tuple[str, ...] = ()
    """The names of those in the program, which tell it from others whatever its shapes."""


class Trace(NamedTuple):
    traced: Any
    """A `jax.stages.Traced` from the inputs to the result's arrays, then each guard's predicate."""
    recipe: Recipe
    input_options: dict[str, Any]


@dataclass(eq=False)
class TraceFailure(Exception):
    """The function's own code could not be traced."""

    error: Exception
    literals: tuple[int, ...]
    guards: tuple[Guard, ...] = ()
    suspects: Sequence[int] = ()
    wanted: set[int] = field(default_factory=set)
    refusal: str = ""
    host: HostCheck = field(default_factory=HostCheck)

    def _frame(self) -> traceback.FrameSummary | None:
        frames = traceback.extract_tb(self.error.__traceback__)[::-1]
        outside = [frame for frame in frames if not origins.is_machinery(frame.filename)]
        own = (frame for frame in outside if not origins.is_library_file(frame.filename))
        return next(own, outside[0] if outside else None)

    def explanation(self) -> str:
        if isinstance(self.error, UncompilableError):
            return str(self.error)
        message = str(self.error).strip().partition("\n")[0][:200]
        text = f"{type(self.error).__name__}: {message}"
        text += f" ({self.refusal})" * bool(self.refusal)
        if frame := self._frame():
            return f"{text}\n  at {source_line(frame.filename, frame.lineno or 0)}"
        return text

    def discreet_explanation(self) -> str:
        """For files: no directory, and no message, since that may quote a secret."""
        if isinstance(self.error, UncompilableError):
            return str(self.error)
        frame = self._frame()
        place = f" at {os.path.basename(frame.filename)}:{frame.lineno}" if frame else ""
        return type(self.error).__name__ + place


def source_line(file: str, line: int) -> str:
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def fresh_jit(
    name: str,
    function: Callable[..., Any],
    named_after: tuple[Any, Sequence[str]] | None = None,
    **options: Any,
) -> Any:
    """`jax.jit` of a new function, so that JAX drops all it caches for it when we do.

    `named_after` is the user's function and a name for each input, for JAX's messages.
    """

    def fresh(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    fresh.__name__ = fresh.__qualname__ = name.rpartition(".")[2]
    if named_after:
        jax_private.name_arguments(fresh, *named_after)
    return jax_private.jit(fresh, **options)


def input_names(call: Call, inputs: Sequence[int]) -> list[str]:
    names = call.leaf_names()
    return [names[i] for i in inputs]


def _input_options(call: Call, inputs: Sequence[int]) -> dict[str, Any]:
    donated = call.layout.donated(call.dynamics)
    by_leaf = [flag for argument, flag in donated for _ in jax.tree.leaves(argument)]
    options = {"donate_argnums": tuple(n for n, i in enumerate(inputs) if by_leaf[i])}
    if (shardings := call.layout.in_shardings(call.dynamics)) is not None:
        options["in_shardings"] = tuple(shardings[i] for i in inputs)
    return options


def attempt(
    subject: Subject,
    call: Call,
    literals: tuple[int, ...],
    mode: Mode,
    forced: Sequence[bool] | None = None,
) -> Trace:
    """Trace with the leaves at `literals` concrete. `forced` is the `Oracle`'s."""
    if jax_private.tracing_is_forbidden():
        raise RuntimeError(f"re-tracing function {subject.name}, but 'no_tracing' is set")
    inputs = tuple(i for i in call.array_positions() if i not in literals)
    outcome: Recipe | TraceFailure | None = None

    def run(*tracers: Any) -> list[Any]:
        nonlocal outcome
        oracle = Oracle(call, inputs, tracers, mode is Mode.ANSWER, forced)
        # What `jax.jit` can trace keeps its 32-bit numbers, and its calls need no check.
        follows_numbers = forced is None and (mode is Mode.ANSWER or bool(literals))
        leaves = list(call.leaves)
        for position in literals:
            if isinstance(leaves[position], np.ndarray):  # It can be written to.
                leaves[position] = leaves[position].copy()
        for position, tracer in zip(inputs, tracers, strict=True):
            leaves[position] = (
                oracle.numbers.follow(position, tracer) if follows_numbers else tracer
            )
        try:
            with jax_private.listening(oracle):
                arrays, layout = _run_once(subject.function, call, leaves)
            if mode is not Mode.JIT and (catcher := oracle.swallowed_by()):
                raise SwallowedError(f"{catcher} catches the error for a value that tracing lacks")
            if oracle.wanted:
                raise UncompilableError("it needs the value of a scalar argument")
        except Exception as error:
            outcome = TraceFailure(
                error,
                literals,
                tuple(oracle.guards),
                oracle.suspects(error.__traceback__),
                oracle.wanted,
                oracle.refusal,
                oracle.host_check(),
            )
            raise
        finally:
            oracle.close()
        outcome = Recipe(inputs, literals, tuple(oracle.guards), oracle.host_check(), layout)
        return [*arrays, *oracle.predicates]

    options = _input_options(call, inputs)
    names = subject.function, input_names(call, inputs)
    jitted = fresh_jit(subject.name, run, names, **options, **subject.jit_options)
    try:
        traced = jitted.trace(*(call.leaves[i] for i in inputs))
    except Exception as error:
        if isinstance(outcome, TraceFailure):
            try:
                raise outcome from None
            finally:
                outcome = None  # Its traceback leads back to this frame.
        if isinstance(error, OverflowError):  # An argument that is too wide an int.
            raise TraceFailure(error, literals) from None
        raise  # Not the function's doing: bad options, say.
    assert isinstance(outcome, Recipe)
    jaxpr = jax_private.open_trace(traced)[0]
    recipe = dataclasses.replace(
        outcome,
        calls_back=bool(call.literals()) and calls_user_back(jaxpr),
        primitives=tuple(sorted({e.primitive.name for e in jax_private.equations_in(jaxpr.eqns)})),
    )
    return Trace(traced, recipe, options)


def _run_once(
    function: Callable[..., Any], call: Call, leaves: list[Any]
) -> tuple[list[Any], Outputs]:
    arguments = variables.share(call.signature.tree.unflatten(leaves), call.signature.aliases)
    changes = Changes(arguments)
    snapshot = call.snapshot()
    checkpoint = Checkpoint(snapshot)
    try:
        with library_closures_kept(snapshot):
            result = call.run(function, arguments)
        if call.literals_changed():
            raise UncompilableError(CHANGES_LITERALS)
    finally:
        checkpoint.restore()
    donated = [argument for argument, flag in call.layout.donated(arguments) if flag]
    return outputs.split(result, changes.updates(donated), call, changes.variables)


def abstract_arrays(trace: Trace) -> list[jax.ShapeDtypeStruct]:
    arrays = list(trace.traced.out_info)
    return arrays[: len(arrays) - len(trace.recipe.guards)]
