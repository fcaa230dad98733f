"""The specialization of a signature that has no program: the plain call."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from specjit._cache.dispatch.specialization import GuardFailure, Selection, Specialization
from specjit._compiler.trace import lockstep
from specjit._compiler.trace.failure import NOT_CONVERTED
from specjit._ground.facts.facts import NO_FACTS, Facts
from specjit._ground.signatures.signature import Call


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
