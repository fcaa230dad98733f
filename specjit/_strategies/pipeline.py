"""The steps of a miss, in a line: load, or else trace, lower, compile and save."""

import contextlib
import time
from collections.abc import Collection, Sequence
from typing import Any

from specjit._compile import persistence
from specjit._compile.lowering import compile_lowered, lower
from specjit._compile.options import Options
from specjit._compile.persistence import Lookup
from specjit._compile.program import Program, StagedProgram, Storage
from specjit._compile.variants import Variant, variant_of
from specjit._jax import context, modes
from specjit._jax.features import PERSISTENCE
from specjit._keys.signature import Call, Level
from specjit._observe import events, listeners
from specjit._observe.monitor import Monitor
from specjit._strategies import eager
from specjit._strategies.order import STRATEGIES, choose
from specjit._tracing.audit import is_auditing
from specjit._tracing.failure import TraceFailure
from specjit._tracing.trace import JitTarget, Trace
from specjit._tracing.trials import TraceHint, Trials


def _needs_executable(call: Call) -> bool:
    return call.signature.level is Level.TOP and not context.needs_jit_dispatch()


class Pipeline:
    def __init__(self, function: Any, options: Options, monitor: Monitor) -> None:
        self._function, self._options, self.monitor = function, options, monitor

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
        monitor, started = self.monitor, time.perf_counter()
        with self._look_up(target, call, held) as lookup:
            if lookup.stored:
                programs = self._loaded(lookup, target, call)
                monitor.report(events.Load(why, seconds=time.perf_counter() - started))
                return programs
            trials = Trials(target, call, hint, monitor)
            with persistence.auditing(lookup) as audit:
                trace = self._choose(trials)
            if isinstance(trace, TraceFailure):
                return trace
            if variant_of(trace.spec) in held:
                trials.discard()
                return []
            if not _needs_executable(call):
                program: Program = StagedProgram(target, trace, call)
                monitor.report(events.Compile(why, seconds=time.perf_counter() - started))
                return [program]
            lookup = persistence.after_audit(lookup, audit, monitor)
            lowered = lower(target, trace, call)
            executable = compile_lowered(lowered, for_store=lookup.cache is not None)
            monitor.report(events.Compile(why, seconds=time.perf_counter() - started))
            storage = persistence.save(lookup, audit, trace, call, (lowered, executable), monitor)
            return [Program(trace.spec, executable, call, storage)]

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
            trials = Trials(target, call, hint, self.monitor, forced)
            trace = choose(trials, [each for each in STRATEGIES if each is not eager.attempt])
            assert isinstance(trace, Trace)
            if undo:
                trials.discard()
        return trace

    def _choose(self, trials: Trials) -> Trace | TraceFailure:
        try:
            return choose(trials, STRATEGIES)
        except TraceFailure as failure:
            call, name = trials.call, trials.target.name
            error = failure.ahead_of_time(call, name) if call.abstract else failure.error
        raise error

    def _look_up(
        self, target: JitTarget, call: Call, held: Collection[Variant]
    ) -> contextlib.AbstractContextManager[Lookup]:
        wanted = self._options.persist and _needs_executable(call) and not is_auditing()
        if not (wanted and PERSISTENCE.is_on()):
            return contextlib.nullcontext(Lookup())
        # A generated function's factory has already run, so what it made counts too.
        keyed = (self._function, target.function), self._options.keyed
        return persistence.look_up(target.name, keyed, call, held, self.monitor)

    def _loaded(self, lookup: Lookup, target: JitTarget, call: Call) -> list[Program]:
        assert lookup.cache is not None
        if modes.switched_on("SPECJIT_VERIFY"):
            persistence.verify(lookup, target, call, lambda hint: self.trace(target, call, hint))
        storage = Storage("loaded from the store", lookup.cache.key, is_loaded=True)
        return [Program(entry.spec, entry.compiled, call, storage) for entry in lookup.stored]
