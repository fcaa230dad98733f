"""The steps of a miss, in a line: load, or else trace, lower, compile and save."""

import contextlib
import functools
import time
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import cachetools
import jax

from specjit._cache.miss import agreement, eager, lifting, machine_code, persistence
from specjit._cache.miss.lowering import compile_lowered, lower, lowered_key
from specjit._cache.miss.machine_code import Origin
from specjit._cache.miss.options import Options
from specjit._cache.miss.order import STRATEGIES, choose
from specjit._cache.miss.persistence import Lookup
from specjit._cache.miss.program import Program, StagedProgram, Storage
from specjit._cache.miss.shelf import Shelf
from specjit._cache.miss.variants import Variant, literal_values, variant_of
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.trace import JitTarget, Trace
from specjit._compiler.trace.trials import TraceHint, Trials
from specjit._ground.facts import costs
from specjit._ground.facts import recorder as recorders
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.reading import Reading, unless_torn, with_later_reads
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import array_reads, cluster, context, modes
from specjit._ground.jax_api.features import LIFTING, PERSISTENCE
from specjit._ground.observe import ban, events, listeners, timeline
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import cleanup
from specjit._ground.signatures.signature import Call, Level

Traced = tuple[Trace, Reading]


def _needs_executable(call: Call) -> bool:
    return call.signature.level is Level.TOP and not context.needs_jit_dispatch()


class Pipeline:
    def __init__(self, function: Any, options: Options, monitor: Monitor) -> None:
        self._function, self._options, self.monitor = function, options, monitor
        self.shelf = Shelf(function, options)
        self.changing: set[Source] = set()
        """The paths at which arrays have been seen to change."""
        self._has_stored = False
        self._asked: cachetools.FIFOCache[Hashable, None] = cachetools.FIFOCache(4096)
        """What the other ranks have been asked about."""

    def shelved(self, call: Call, held: Collection[Variant] = ()) -> list[Program]:
        """What was built earlier, for another wrapper or for an equal tree."""
        # A new wrapper takes what is stored from the store, which thereby learns that it is used.
        # Ranks must all go the same way, whichever of them could store.
        programs = self.shelf.find(call, held, stored_too=self._has_stored or cluster.is_job())
        self.changing.update(source for program in programs for source in program.spec.lifted)
        self.changing.update(() if programs else self.shelf.changed_arrays(call))
        return programs

    def building(self, why: str, cure: str) -> contextlib.AbstractContextManager[timeline.Build]:
        """What is traced, compiled or loaded inside this goes under the function in the report."""
        return timeline.building(timeline.Build(timeline.locate(self._function), why, cure))

    def run(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        why: str,
        held: Collection[Variant] = (),
    ) -> list[Program] | TraceFailure:
        """The stored programs that are not `held`, or else the call's own unless that is held.

        A failure means that the call is to run eagerly.
        """
        started = time.perf_counter()
        with self._look_up(target, call, hint, held) as lookup:
            self.changing.update(lookup.changing)
            if lookup.stored:
                return self._loaded(lookup, target, call, why, started)
            if ban.is_on():
                ban.check(target.name, f"{why} ({lookup.why_missed()})" if lookup.tiers else why)
            outcome = self._build(target, call, hint, (why, started), held, lookup)
        return self._shelve(outcome, call) if isinstance(outcome, list) else outcome

    def load_locally(self, target: JitTarget, call: Call, why: str) -> list[Program]:
        """The first step alone, and only from the local tier."""
        started = time.perf_counter()
        with self._look_up(target, call, TraceHint(), (), local_only=True) as lookup:
            if not lookup.stored:
                return []
            self.changing.update(lookup.changing)
            return self._loaded(lookup, target, call, why, started)

    def _shelve(self, programs: list[Program], call: Call) -> list[Program]:
        for program in programs:
            self.shelf.add(program, call)
            self._has_stored |= bool(program.storage.key)
        return programs

    def _build(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        occasion: tuple[str, float],
        held: Collection[Variant],
        lookup: Lookup,
    ) -> list[Program] | TraceFailure:
        def report(event: type[events.Occurrence]) -> None:
            self.monitor.report(event(occasion[0], seconds=time.perf_counter() - occasion[1]))

        trials = Trials(target, call, hint, self.monitor)
        forms = self._traces(trials, frozenset(self.changing), held, _needs_executable(call))
        if isinstance(forms, TraceFailure) or not forms:
            return forms  # type: ignore[return-value]
        if not _needs_executable(call):
            program = StagedProgram(target, *forms[0], call)
            report(events.Compile)
            return [program]
        trace, reading, lowered = self._lower(trials, forms)
        seconds = time.perf_counter() - occasion[1]
        digests = persistence.digests_of(lookup, reading, call)
        key = lowered_key(lowered, trace, call)
        shelved = self.shelf.executable_for(key) if key else None
        if shelved and not machine_code.is_lost(lookup.tiers, shelved[1]):
            executable, origin = shelved[0], shelved[1]._replace(is_loaded=False)
        else:
            if lookup.tiers:
                executable, origin = machine_code.compile_or_load(
                    lookup.tiers, lowered, target.name, call
                )
            else:
                executable, origin = compile_lowered(lowered), Origin()
            report(events.Load if origin.is_loaded else events.Compile)
            if key:
                self.shelf.add_executable(key, executable, origin)
        reading, stages = unless_torn(reading, call.roots), (lowered, executable)
        if not (reading.facts.can_hold or isinstance(digests, str)):
            digests = reading.problems[-1]
        if slowest := costs.slower_than(executable, reading):
            self.monitor.report(events.SlowCheck(slowest))
        storage = persistence.save(
            lookup, digests, trace, call, stages, origin, self.monitor, seconds
        )
        storage = storage._replace(is_loaded=origin.is_loaded)
        return [Program(trace.spec, executable, call, reading.facts, reading.trail, storage)]

    def _traces(
        self,
        trials: Trials,
        changing: Collection[Source],
        held: Collection[Variant] = (),
        will_lower: bool = False,
    ) -> list[Traced] | TraceFailure:
        """The trace with the `changing` arrays as inputs, then as it was made. Empty if `held`."""
        target, call, may_lift = trials.target, trials.call, changing and LIFTING.is_on()
        with contextlib.ExitStack() as stack:
            values_read: set[int] = set()
            if may_lift:
                arrays = [source.read(call.roots) for source in changing]
                values_read = stack.enter_context(array_reads.watching(arrays))
            trace = self._choose(trials)
        if isinstance(trace, Trace) and variant_of(trace.spec) in held:
            trials.discard()
            return []
        reading = trials.conclude(trace, will_lower)
        if isinstance(trace, TraceFailure):
            trace.facts, trace.trail = reading.facts, reading.trail
            return trace
        if not may_lift:
            return [(trace, reading)]
        return [lifting.lift(target, call, trace, reading, changing, values_read), (trace, reading)]

    def _lower(self, trials: Trials, forms: list[Traced]) -> tuple[Trace, Reading, Any]:
        target, call, recorder = trials.target, trials.call, trials.recorder
        (trace, reading), lowered = forms[0], None
        # Constants may be on any device, inputs not.
        with contextlib.suppress(*[ValueError] if trace.spec.lifted else []):
            lowered = lower(target, trace, call, recorder)
        # Code that ran only now may have closed over a lifted array.
        if lowered is None or (recorder.coverage().is_blind and len(forms) > 1):
            trace, reading = forms[-1]
            lowered = lower(target, trace, call, recorder)
        return trace, unless_torn(with_later_reads(reading, recorder), call.roots), lowered

    def trace(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        forced: Sequence[bool] | None = None,
        undo: bool = False,
    ) -> Trace:
        """The first step alone, for what has no plain call to fall back on. Raises TraceFailure."""
        ban.check(target.name, "this needs a new trace")
        with cleanup.Recovery(), listeners.held_back():
            trials = Trials(target, call, hint, self.monitor, forced, is_cached=False)
            with trials.watching():
                trace = choose(trials, [each for each in STRATEGIES if each is not eager.attempt])
            assert isinstance(trace, Trace)
            if undo:
                trials.discard()
        return trace

    def _choose(self, trials: Trials) -> Trace | TraceFailure:
        try:
            with trials.watching():
                return choose(trials, STRATEGIES)
        except TraceFailure as failure:
            call, name = trials.call, trials.target.name
            error = failure.ahead_of_time(call, name) if call.abstract else failure.error
        raise error

    @contextlib.contextmanager
    def _look_up(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        held: Collection[Variant],
        local_only: bool = False,
    ) -> Iterator[Lookup]:
        wanted = self._options.persist and _needs_executable(call) and not recorders.active()
        if not (wanted and PERSISTENCE.is_on()):
            yield Lookup()
            return
        # A generated function's factory has already run, so what it made counts too.
        options = self._options.keyed, target.function if self._options.generated else None
        # A rank that held a lock could be waiting, in a collective, for one that wants it.
        locks = not (local_only or ban.is_on() or cluster.is_job())
        with persistence.look_up(
            target.name, options, call, held, locks=locks, local_only=local_only
        ) as lookup:
            yield self._agreed(lookup, target, call, hint, held) if cluster.is_job() else lookup

    def _agreed(
        self,
        lookup: Lookup,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        held: Collection[Variant],
    ) -> Lookup:
        given = call.parameters.in_shardings(call.dynamics), target.out_shardings
        ranks = cluster.ranks_of_placements([*call.signature.placements, *jax.tree.leaves(given)])
        if not ranks:
            return lookup
        # A second miss may be this rank's alone, as when a fact has changed only here.
        question, ballot = (
            (call.signature, frozenset(held), literal_values(call, hint.literals)),
            None,
        )
        if question not in self._asked:
            self._asked[question] = None
            ballot = agreement.open_ballot(agreement.topic_of("trace", target.name, call), ranks)
        return persistence.agreed(lookup, ranks, ballot)

    def _loaded(
        self, lookup: Lookup, target: JitTarget, call: Call, why: str, started: float
    ) -> list[Program]:
        if modes.switched_on("SPECJIT_VERIFY"):
            persistence.verify(lookup, target, call, functools.partial(self._retrace, target, call))
        storage = Storage("loaded from the store", is_loaded=True)
        facts: Facts = target.factory.facts
        programs = [
            Program(spec, compiled, call, facts | stored_facts, None, storage._replace(key=key))
            for key, spec, compiled, _, stored_facts, *_ in lookup.stored
        ]
        seconds = time.perf_counter() - started
        timeline.add_load(seconds, sum(stored.seconds for stored in lookup.stored))
        self.monitor.report(events.Load(why, seconds=seconds))
        return self._shelve(programs, call)

    def _retrace(
        self, target: JitTarget, call: Call, hint: TraceHint, lifted: Collection[Source]
    ) -> Trace | None:
        trials = Trials(target._replace(fallback=True), call, hint, self.monitor)
        forms = self._traces(trials, lifted)
        return None if isinstance(forms, TraceFailure) else forms[0][0]
