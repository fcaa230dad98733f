"""The specialization of a signature that has no program: a fallback."""

from collections.abc import Callable
from typing import Any

import jax

from specjit._cache.dispatch.fallback import Fallback, StoredBreaks
from specjit._cache.dispatch.specialization import GuardFailure, Selection, Specialization
from specjit._cache.miss.builder import Builder, SpecializeFrontend
from specjit._cache.miss.pipeline import Uncompiled
from specjit._compiler.trace.writes import ChangesStateError
from specjit._ground.facts.facts import NEVER, NO_FACTS, Facts, observe
from specjit._ground.jax_api import context
from specjit._ground.observe import events, timeline
from specjit._ground.observe.costs import Build
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import Call


class Eager(Specialization):
    def __init__(
        self,
        function: Callable[..., Any],
        why: Uncompiled,
        call: Call,
        builder: Builder,
        fallback: Fallback,
        written: Facts = NO_FACTS,
    ) -> None:
        self._builder, self._fallback = builder, fallback
        self._function, self._why, self.facts = function, why._replace(failure=None), why.facts
        self.reason = why.cause
        self.written = written
        """The parts of the literals that it is expected to change, as they are before the call."""
        self.is_per_shape = bool(call.lengths)
        self._record_key: str | None = None
        self._brief = why.failure.explanation_for_file() if why.failure else ""
        self._may_raise = why.failure is not None and why.failure.may_be_a_bug()
        self._recorded: StoredBreaks | None = None
        self._revision = 0
        self._entry: Build | None = None
        if why.record and (segments := fallback.segments_for(call)):
            segments.restore(why.record.breaks)
            self._record_key, self._brief = why.record.signature, why.record.reason
            self._recorded = why.record.breaks

    @classmethod
    def after(
        cls, why: Uncompiled, front: SpecializeFrontend, builder: Builder, fallback: Fallback
    ) -> "Eager":
        call, failure = front.call, why.failure
        eager = cls(front.target.function, why, call, builder, fallback)
        eager._entry = front.entry
        if failure is None:
            eager.is_unproven = front.is_from_record
        elif failure.reason is Reason.LITERAL_HOLDS_TRACER:  # The next call has another tracer.
            eager.facts, eager._fallback = NEVER, Fallback()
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
        try:
            result = self._fallback.run(self._function, call, self._may_raise)
        except jax.errors.JAXTypeError as error:
            # Under an outer jit or vmap there are no guards, so this is all that the user sees.
            if lines := self._why.unconverted:
                error.add_note("specjit: " + "\n".join(lines))
            raise
        self._may_raise = False
        if self._recorded is not None:
            self._record(call)
        return result

    def _record(self, call: Call) -> None:
        """Any call may come upon a new break."""
        segments = self._fallback.segments_for(call)
        if self._recorded is None or (segments and segments.revision != self._revision):
            self._revision, breaks = (segments.revision, segments.breaks()) if segments else (0, ())
            if self._record_key and breaks != self._recorded:
                self._builder.decisions.record_eager(self._record_key, self._brief, breaks)
            self._recorded = breaks

    def note_success(self, call: Call, is_news: bool, is_kept: bool) -> None:
        """The plain call has worked."""
        builder = self._builder
        if self._entry and self._fallback.has_stretches:
            timeline.conclude(self._entry, self.outline())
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
            self._record(call)
        if not self.is_per_shape:
            warns = is_news and not context.is_staging()
            event = events.Fallback(
                self.reason,
                has_signature=is_kept,
                warns=warns,
                sequel=sequel if changed and not is_said else None,
                breaks=self._fallback.describe(),
            )
            builder.monitor.report(event)
        self.is_unproven = False

    @property
    def _way(self) -> str:
        if self.is_per_shape:
            return "one program per shape"
        return "in segments" if self._fallback.has_stretches else "eager"

    def describe(self) -> list[str]:
        return [f"{self._way}: {self.reason.with_cure()}"]

    def outline(self) -> str:
        first = f"{self._way}: {self._brief}" if self._brief else self._way
        return "; ".join([first, *(f"break at {each}" for each in self._fallback.outline())])
