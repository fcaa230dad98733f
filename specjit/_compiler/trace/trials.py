"""The trial traces of one call. Each that is thrown away is undone."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from specjit._compiler.control_flow.refusals import Note
from specjit._compiler.trace import lockstep
from specjit._compiler.trace.converting import Converting, NotConvertedError
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.inverted_bools import warn_of_inverted_bools
from specjit._compiler.trace.recording import recorder_for
from specjit._compiler.trace.selections import NO_PLAN, Plan
from specjit._compiler.trace.trace import JitTarget, Mode, Trace, attempt
from specjit._ground.facts import monitoring
from specjit._ground.facts.facts import NEVER
from specjit._ground.facts.reading import NOTHING_READ, Reading, conclude, pin_objects
from specjit._ground.jax_api import buffers
from specjit._ground.observe import events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import cleanup
from specjit._ground.signatures.signature import Call, Level, is_host_scalar


class TraceHint(NamedTuple):
    """What an earlier trace of a signature needed."""

    literals: tuple[int, ...] = ()
    guarded: bool = False
    path: str | None = None
    """A digest of the one path that needed these literals, unless every path does."""
    converts: bool = False

    def for_another_path(self) -> "TraceHint":
        """Each path finds its own literals, or its result would depend on the calls before it."""
        needed_by_all = len(self.literals) == 1 and not self.guarded
        return TraceHint(self.literals if needed_by_all else (), self.guarded, None, self.converts)


def can_be_literal(leaf: Any) -> bool:
    """Python and NumPy scalars can, and so can the 0-d integer arrays that they turn into."""
    if type(leaf) is buffers.ConcreteArray:
        return bool(leaf.ndim == 0 and leaf.dtype.kind in "iu")
    return is_host_scalar(leaf)


class Trials:
    """With `forced`, the device checks every decision, and the first ones get these answers."""

    def __init__(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        monitor: Monitor,
        forced: Sequence[bool] | None = None,
        is_cached: bool = True,
    ) -> None:
        self.target, self.call, self.hint = target, call, hint
        self._monitor, self._forced = monitor, forced
        self.scalars = [i for i in call.array_positions() if can_be_literal(call.leaves[i])]
        self.suspects: Sequence[int] = ()
        """The scalar leaves near the last failure, nearest first."""
        self.count = 0
        self.is_forced = forced is not None
        self.converting = Converting.NO
        self._notes: tuple[Note, ...] = ()
        """Why the function keeps to guards, once its conversion has failed."""
        self._failures: list[TraceFailure] = []
        self._has_writes = False
        self._is_cached = is_cached
        self.recorder = recorder_for(call, target.ignored, stops_at_unkeyable=is_cached)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Make the attempts inside this."""
        recorder, factory = self.recorder, self.target.factory
        with lockstep.reporting(), cleanup.Cleanup(self._abandon) as unfinished:
            with recorder.watching(afresh=self._is_cached):
                if factory is not NOTHING_READ:  # What it made may hold whatever it got.
                    recorder.adopt(factory.trail, recorder.roots)
                    recorder.facts.forget(set(), recorder.facts.table.keys() - factory.facts.table)
                    recorder.audit.problems.clear()
                yield
            unfinished.cancel()
        while self._failures:
            self._failures.pop().release()
        warn_of_inverted_bools(self.target.name, self.call, recorder.definitions.known.values())

    def conclude(self, outcome: Trace | TraceFailure, goes_on: bool) -> Reading:
        recorder = self.recorder
        if isinstance(outcome, TraceFailure):
            return conclude(recorder)
        # Derivative rules run once the trace is over.
        if self.call.signature.level is not Level.TOP and recorder.reads.has_custom_rules:
            recorder.assume_everything()
        if outcome.spec.calls_back:
            pin_objects(recorder)
        recorder.note_lowering_rules(outcome.traced.jaxpr)
        reading = conclude(recorder, goes_on)
        return reading._replace(facts=NEVER) if recorder.reads.contents.unkeyable else reading

    def attempt(self, literals: Iterable[int], mode: Mode, plan: Plan = NO_PLAN) -> Trace:
        self.discard()
        self.count, self._has_writes = self.count + 1, True
        try:
            literals = tuple(sorted(literals))
            converting = self.converting if mode is Mode.ANSWER else Converting.NO
            options = self._forced, plan, converting
            trace = attempt(self.target, self.call, self.recorder, literals, mode, *options)
            notes = trace.spec.notes or self._notes
            return trace._replace(spec=dataclasses.replace(trace.spec, notes=notes))
        except TraceFailure as failure:
            failure.notes = failure.notes or self._notes
            self.suspects = failure.suspects
            self._failures.append(failure)
            self.discard()
            self._monitor.report(events.FailedTrace(type(failure.error).__name__))
            raise

    def concretizing(self, literals: Iterable[int]) -> Trace:
        """Trace with values on demand, and again whenever that asks for literals or a plan."""
        plan = NO_PLAN
        while True:
            try:
                return self.attempt(literals, Mode.ANSWER, plan)
            except TraceFailure as failure:
                plan = failure.plan if failure.plan and not failure.wanted else NO_PLAN
                if failure.decides_on_arrays and self.converting is Converting.WHEN_NEEDED:
                    self.converting, plan = Converting.YES, NO_PLAN
                elif not (failure.wanted or failure.plan):
                    if not isinstance(failure.error, NotConvertedError):
                        raise
                    self.stop_converting(failure)
                literals = {*literals, *failure.wanted}

    def stop_converting(self, failure: TraceFailure) -> None:
        self.converting = Converting.NO
        self._notes = tuple(note for note in failure.notes if note.reason)
        if not self._notes or isinstance(failure.error, NotConvertedError):
            self._notes += (failure.as_note(),)

    def concretizing_or_none(self, literals: Iterable[int]) -> Trace | None:
        try:
            return self.concretizing(literals)
        except TraceFailure:
            return None

    def discard(self) -> None:
        if self._has_writes:
            with monitoring.paused():
                self.recorder.writes.undo()
            self._has_writes = False

    def _abandon(self) -> None:
        """An interrupt may have kept the last attempt from putting the arguments back."""
        if self._has_writes:
            with monitoring.paused():
                self.recorder.writes.restore_scratch()
                self.recorder.writes.restore_arguments()
            self.discard()

    def accept(self, trace: Trace) -> None:
        # What `jax.jit` can trace keeps its marks, but other paths would trip over a dead tracer.
        with monitoring.paused():
            if trace.spec.is_as_traced:
                self.recorder.writes.clear_poisoned_caches()
            else:
                self.recorder.writes.remove_tracers()
