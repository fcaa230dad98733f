"""The specialization of a signature that has no program: the plain call."""

from collections.abc import Callable
from typing import Any

import jax

from specjit._cache.dispatch.specialization import GuardFailure, Selection, Specialization
from specjit._cache.miss.builder import Builder, SpecializeFrontend
from specjit._cache.miss.pipeline import Uncompiled
from specjit._compiler.control_flow import frames
from specjit._compiler.trace import lockstep
from specjit._compiler.trace.writes import ChangesStateError
from specjit._ground.facts.facts import NEVER, NO_FACTS, Facts, observe
from specjit._ground.jax_api import context
from specjit._ground.observe import events
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import Call


class Eager(Specialization):
    def __init__(
        self, function: Callable[..., Any], why: Uncompiled, call: Call, written: Facts = NO_FACTS
    ) -> None:
        self._function, self._why, self.facts = function, why._replace(failure=None), why.facts
        self.reason = why.cause
        self.written = written
        """The parts of the literals that it is expected to change, as they are before the call."""
        self.is_per_shape = bool(call.lengths)
        self._record_key: str | None = None
        self._brief = why.failure.explanation_for_file() if why.failure else ""

    @classmethod
    def after(cls, why: Uncompiled, front: SpecializeFrontend, builder: Builder) -> "Eager":
        call, failure = front.call, why.failure
        eager = cls(front.target.function, why, call)
        if failure is None:
            eager.is_unproven = front.is_from_record
        elif failure.reason is Reason.LITERAL_HOLDS_TRACER:  # The next call has another tracer.
            eager.facts = NEVER
        else:
            # The trace may have failed before it could be seen to change what it had read.
            eager.is_unproven, eager.written = True, why.facts
            if isinstance(failure.error, ChangesStateError):
                eager.written = observe(failure.error.changed, call.roots)
            # With a hint, another path is known to compile, and a record would shut that out.
            if front.hint is None or not (failure.guards or failure.prologue):
                eager._record_key = builder.decisions.record_key(call)
        return eager

    def select(self, call: Call, failed: GuardFailure | None = None) -> Selection:
        return Selection(None, self._run, self.reason)

    def _run(self, call: Call) -> Any:
        lockstep.before_plain_call(call)
        try:
            return call.run(self._function, wrap=frames.follow)
        except jax.errors.JAXTypeError as error:
            # Under an outer jit or vmap there are no guards, so this is all that the user sees.
            if lines := self._why.unconverted:
                error.add_note("specjit: " + "\n".join(lines))
            raise

    def note_success(self, builder: Builder, call: Call, is_news: bool, is_kept: bool) -> None:
        """The plain call has worked."""
        if self.reason.reason is Reason.LITERAL_HOLDS_TRACER:
            return
        changed = [(f.source, f.check) for f in self.written.failures(call.roots)]
        sequel = Reason.CHANGES_STATE(place=changed[0][0]) if changed else self.reason
        is_said = self.reason.reason in (
            Reason.CHANGES_STATE,
            Reason.STATE_KEEPS_CHANGING,
            Reason.EACH_CALL,
        )
        builder.decisions.note_changed_state(call, self.reason if is_said else sequel, changed)
        if not self.is_unproven:
            return
        builder.decisions.note_eager(call.signature, self._why, self.facts)
        if self._record_key and is_news:
            builder.decisions.record_eager(self._record_key, self._brief)
        if not self.is_per_shape:
            warns = is_news and not context.is_staging()
            event = events.Fallback(
                self.reason,
                has_signature=is_kept,
                warns=warns,
                sequel=sequel if changed and not is_said else None,
            )
            builder.monitor.report(event)
        self.is_unproven = False

    @property
    def _way(self) -> str:
        return "one program per shape" if self.is_per_shape else "eager"

    def describe(self) -> list[str]:
        return [f"{self._way}: {self.reason.with_cure()}"]

    def outline(self) -> str:
        return f"{self._way}: {self._brief}" if self._brief else self._way
