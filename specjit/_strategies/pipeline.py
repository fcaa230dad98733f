"""The steps of a miss, in a line: load, or else trace, lower, compile and save."""

import contextlib
import functools
import time
from collections.abc import Collection, Sequence
from typing import Any

from specjit._compile import lifting, persistence
from specjit._compile.lowering import compile_lowered, lower, lowered_key
from specjit._compile.options import Options
from specjit._compile.persistence import Lookup
from specjit._compile.program import Program, StagedProgram, Storage
from specjit._compile.shelf import Shelf
from specjit._compile.variants import Variant, variant_of
from specjit._facts import recorder as recorders
from specjit._facts.facts import Facts
from specjit._facts.reading import Reading
from specjit._facts.sources import Source
from specjit._jax import array_reads, context, modes
from specjit._jax.features import LIFTING, PERSISTENCE
from specjit._keys.signature import Call, Level
from specjit._observe import events, listeners
from specjit._observe.monitor import Monitor
from specjit._strategies import eager
from specjit._strategies.order import STRATEGIES, choose
from specjit._tracing.failure import TraceFailure
from specjit._tracing.trace import JitTarget, Trace
from specjit._tracing.trials import TraceHint, Trials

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

    def shelved(self, call: Call, held: Collection[Variant] = ()) -> list[Program]:
        """What was built earlier, for another wrapper or for an equal tree."""
        # A new wrapper takes what is stored from the store, which thereby learns that it is used.
        programs = self.shelf.find(call, held, stored_too=self._has_stored)
        self.changing.update(source for program in programs for source in program.spec.lifted)
        self.changing.update(() if programs else self.shelf.changed_arrays(call))
        return programs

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
        with self._look_up(target, call, held) as lookup:
            self.changing.update(lookup.changing)
            if lookup.stored:
                outcome: list[Program] | TraceFailure = self._loaded(lookup, target, call)
                self.monitor.report(events.Load(why, seconds=time.perf_counter() - started))
            else:
                outcome = self._build(target, call, hint, (why, started), held, lookup)
        for program in outcome if isinstance(outcome, list) else ():
            self.shelf.add(program, call)
            self._has_stored |= bool(program.storage.key)
        return outcome

    def _build(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        occasion: tuple[str, float],
        held: Collection[Variant],
        lookup: Lookup,
    ) -> list[Program] | TraceFailure:
        def report_compile() -> None:
            seconds = time.perf_counter() - occasion[1]
            self.monitor.report(events.Compile(occasion[0], seconds=seconds))

        forms = self._traces(target, call, hint, frozenset(self.changing), held)
        if isinstance(forms, TraceFailure) or not forms:
            return forms  # type: ignore[return-value]
        if not _needs_executable(call):
            program = StagedProgram(target, *forms[0], call)
            report_compile()
            return [program]
        trace, reading, lowered = self._lower(target, call, forms)
        lookup = persistence.after_trace(lookup, reading, self.monitor)
        key = lowered_key(lowered, trace, call, for_store=lookup.cache is not None)
        if is_new := (executable := key and self.shelf.executable_for(key)) is None:
            executable = compile_lowered(lowered, for_store=lookup.cache is not None)
            report_compile()
        if key and is_new:
            self.shelf.add_executable(key, executable)
        stages = lowered, executable
        storage = persistence.save(lookup, reading, trace, call, stages, self.monitor, is_new)
        return [Program(trace.spec, executable, call, reading.facts, reading.trail, storage)]

    def _traces(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        changing: Collection[Source],
        held: Collection[Variant] = (),
    ) -> list[Traced] | TraceFailure:
        """The trace with the `changing` arrays as inputs, then as it was made. Empty if `held`."""
        trials, may_lift = Trials(target, call, hint, self.monitor), changing and LIFTING.is_on()
        with contextlib.ExitStack() as stack:
            values_read: set[int] = set()
            if may_lift:
                arrays = [source.read(call.roots) for source in changing]
                values_read = stack.enter_context(array_reads.watching(arrays))
            trace = self._choose(trials)
        if isinstance(trace, Trace) and variant_of(trace.spec) in held:
            trials.discard()
            return []
        reading = trials.conclude(trace)
        if isinstance(trace, TraceFailure):
            trace.facts, trace.trail = reading.facts, reading.trail
            return trace
        if not may_lift:
            return [(trace, reading)]
        return [lifting.lift(target, call, trace, reading, changing, values_read), (trace, reading)]

    def _lower(self, target: JitTarget, call: Call, forms: list[Traced]) -> tuple[Any, ...]:
        try:
            return *forms[0], lower(target, forms[0][0], call)
        except ValueError:  # Constants may be on any device, inputs not.
            if not forms[0][0].spec.lifted:
                raise
        return *forms[-1], lower(target, forms[-1][0], call)

    def trace(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        forced: Sequence[bool] | None = None,
        undo: bool = False,
    ) -> Trace:
        """The first step alone, for what has no plain call to fall back on. Raises TraceFailure."""
        with listeners.held_back():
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

    def _look_up(
        self, target: JitTarget, call: Call, held: Collection[Variant]
    ) -> contextlib.AbstractContextManager[Lookup]:
        wanted = self._options.persist and _needs_executable(call) and not recorders.active()
        if not (wanted and PERSISTENCE.is_on()):
            return contextlib.nullcontext(Lookup())
        # A generated function's factory has already run, so what it made counts too.
        made = target.function if self._options.generated else None
        return persistence.look_up(
            target.name, (self._options.keyed, made), call, held, self.monitor
        )

    def _loaded(self, lookup: Lookup, target: JitTarget, call: Call) -> list[Program]:
        assert lookup.cache is not None
        if modes.switched_on("SPECJIT_VERIFY"):
            persistence.verify(lookup, target, call, functools.partial(self._retrace, target, call))
        storage = Storage("loaded from the store", lookup.cache.key, is_loaded=True)
        facts: Facts = target.factory.facts
        return [
            Program(spec, compiled, call, facts | stored_facts, None, storage._replace(key=name))
            for name, spec, compiled, _, stored_facts in lookup.stored
        ]

    def _retrace(
        self, target: JitTarget, call: Call, hint: TraceHint, lifted: Collection[Source]
    ) -> Trace | None:
        forms = self._traces(target._replace(fallback=True), call, hint, lifted)
        return None if isinstance(forms, TraceFailure) else forms[0][0]
