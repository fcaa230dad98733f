"""The last strategy: the plain call."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from specjit._facts.facts import NO_FACTS, Facts
from specjit._jax import context
from specjit._keys.signature import Call
from specjit._strategies.specialization import GuardFailure, Selection, Specialization
from specjit._tracing import lockstep
from specjit._tracing.failure import NOT_CONVERTED, TraceFailure
from specjit._tracing.outputs import LiteralHoldsTracerError
from specjit._tracing.trials import Trials


def attempt(trials: Trials, earlier: TraceFailure | None) -> TraceFailure | None:
    """Accepts the failure. Only the plain call can tell whether it is in fact the user's bug."""
    call = trials.call
    if earlier is None:
        return None
    if call.lengths:  # It becomes `PerShape`.
        return earlier
    # Under an outer jit, the plain call is compiled as a part of that program.
    is_inlined = isinstance(earlier.error, LiteralHoldsTracerError) and context.is_staging()
    if not (trials.target.fallback or is_inlined):
        return None
    has_values = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves)
    return earlier if not call.abstract or (has_values and earlier.is_refusal()) else None


class Cause(enum.Enum):
    TRACE_FAILED = enum.auto()
    STORED_RECORD = enum.auto()
    FAILED_BEFORE = enum.auto()
    CHANGES_LITERALS = enum.auto()
    """Earlier calls like this one did, so each new value would be traced in vain."""
    LITERAL_HOLDS_TRACER = enum.auto()


@dataclass(eq=False)
class Eager(Specialization):
    WAY: ClassVar[str] = "eager"

    function: Callable[..., Any]
    cause: Cause
    reason: str
    facts: Facts = NO_FACTS
    record: tuple[str, str] | None = None
    """The key and the reason to write to the signature file, once the plain call has worked."""
    written: Facts = NO_FACTS
    """The parts of the literals that it is expected to change, as they are before the call."""
    brief_reason: str = ""
    """Without the error's message, which may quote a secret."""

    def select(self, call: Call, failed: GuardFailure | None = None) -> Selection:
        return Selection(None, self._run, self.reason)

    def _run(self, call: Call) -> Any:
        lockstep.before_plain_call(call)
        try:
            return call.run(self.function)
        except jax.errors.JAXTypeError as error:
            # Under an outer jit or vmap there are no guards, so this is all that the user sees.
            for line in filter(lambda line: NOT_CONVERTED in line, self.reason.splitlines()):
                error.add_note(f"specjit: {line.strip()}")
            raise

    def describe(self) -> list[str]:
        return [f"{self.WAY}: {self.reason}"]

    def outline(self) -> str:
        return f"{self.WAY}: {self.brief_reason}" if self.brief_reason else self.WAY


class PerShape(Eager):
    """For padded calls that have no program. `Dynamic` makes them again, unpadded."""

    WAY = "one program per shape"
