"""Gets programs for a call: from the store if it may, or else by tracing and compiling."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from specjit._cache import location
from specjit._compile import program
from specjit._compile.executable_cache import (
    ExecutableCache,
    NotStorableError,
    Stored,
    program_digest,
)
from specjit._compile.options import Options
from specjit._compile.program import Program, StagedProgram, literal_values
from specjit._errors import CacheWarning, SpecjitError, logger, warn
from specjit._jax import context, modes, serialization, stages
from specjit._jax.features import PERSISTENCE
from specjit._keys.fingerprint import digest
from specjit._keys.signature import Call, Level
from specjit._observe.stats import Counters
from specjit._strategies.search import Search, TraceHint
from specjit._tracing import audit as watch
from specjit._tracing.trace import JitTarget, ProgramSpec, Trace, TraceFailure

LOADED = "loaded from the store"

Variant = tuple[tuple[int, ...], tuple[int | str, ...]]
"""The literal leaves and the decisions that set a program apart from others for one call."""


def variant_of(spec: ProgramSpec) -> Variant:
    host = [digest(spec.host.lines, spec.host.arrays)] * bool(spec.host)
    return spec.literals, (*(guard.value for guard in spec.guards), *host)


def hint_of(spec: ProgramSpec) -> TraceHint:
    return TraceHint(spec.literals, bool(spec.guards or spec.host.guards))


class _AlreadyHeld(Exception):
    pass


class Compiler:
    """`keyed` is the function as the user wrote it, with every option that shapes its programs."""

    def __init__(self, counters: Counters, options: Options, keyed: Any) -> None:
        self.counters, self._options, self._keyed = counters, options, keyed
        self._warned = False

    def trace(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        forced: Sequence[bool] | None = None,
        keep_writes: Callable[[Trace], bool] = lambda trace: True,
    ) -> Trace:
        search = Search(target, call, self._options.auto, self._options.fallback, forced)
        try:
            trace = search.run(hint)
        finally:
            self.counters.add(failed_traces=search.failures)
        if not keep_writes(trace):
            search.discard()
        return trace

    def programs(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        why: str,
        held: Collection[Variant] = (),
    ) -> list[Program]:
        """Stored programs that are not `held`, or else the call's own, or none if that is held.

        Raises TraceFailure.
        """

        def new_trace() -> Trace:
            trace = self.trace(
                target, call, hint, keep_writes=lambda new: variant_of(new.spec) not in held
            )
            if variant_of(trace.spec) in held:
                raise _AlreadyHeld
            return trace

        started = time.perf_counter()
        try:
            if (
                self._options.persist
                and _runs_executable(call)
                and not watch.is_auditing()
                and PERSISTENCE.is_on()
            ):
                programs = self._through_store(target, call, new_trace, held)
            else:
                programs = [self._compile(target, new_trace(), call)]
        except _AlreadyHeld:
            return []
        seconds = time.perf_counter() - started
        if programs[0].note == LOADED:
            logger.info("Loaded %s in %.3f s: %s", target.name, seconds, why)
        else:
            logger.info("Compiled %s in %.3f s: %s", target.name, seconds, why)
            self.counters.compiled(seconds, why)
        return programs

    def _compile(self, target: JitTarget, trace: Trace, call: Call, note: str = "") -> Program:
        if not _runs_executable(call):
            return StagedProgram(target, trace, call)
        compiled = program.lower(target, trace, call).compile()
        stages.own_constants(compiled)
        return Program(trace.spec, compiled, call, note)

    def _through_store(
        self,
        target: JitTarget,
        call: Call,
        new_trace: Callable[[], Trace],
        held: Collection[Variant],
    ) -> list[Program]:
        def wanted(variant: list[Any]) -> bool:
            literals, decisions, values = variant
            is_new = (tuple(literals), tuple(decisions)) not in held
            return is_new and values == digest(literal_values(call, literals))

        shelf, stored, note = None, [], ""
        with contextlib.ExitStack() as locked:
            try:
                function, options = self._keyed
                # A generated function's factory has already run, so what it made counts too.
                shelf = ExecutableCache(target.name, (function, target.function), call, options)
                if not (stored := shelf.load(wanted)):
                    # Of the processes that start cold together, one compiles and the rest load.
                    locked.enter_context(shelf.lock())
                    stored = shelf.load(wanted)
            except (NotStorableError, OSError) as error:
                shelf, note = None, self._not_stored(target, error)
            if shelf is None:
                return [self._compile(target, new_trace(), call, note)]
            if not stored:
                return [self._compile_and_store(target, call, new_trace, shelf)]
        if modes.switched_on("SPECJIT_VERIFY"):
            self._verify(target, call, stored, shelf)
        return [Program(e.spec, e.compiled, call, LOADED, shelf.key) for e in stored]

    def _compile_and_store(
        self, target: JitTarget, call: Call, new_trace: Callable[[], Trace], shelf: ExecutableCache
    ) -> Program:
        missed = f"not loaded: {shelf.why_missed()}"
        with shelf.watching():
            trace = new_trace()
        try:
            shelf.audit()
        except NotStorableError as error:
            return self._compile(
                target, trace, call, f"{self._not_stored(target, error)}; {missed}"
            )
        lowered = program.lower(target, trace, call)
        compiled = serialization.compile_afresh(lowered)
        stages.own_constants(compiled)
        variant = *variant_of(trace.spec), digest(literal_values(call, trace.spec.literals))
        try:
            shelf.save(variant, trace.spec, lowered, compiled)
        except (NotStorableError, OSError) as error:
            return Program(trace.spec, compiled, call, self._not_stored(target, error))
        return Program(trace.spec, compiled, call, f"stored; {missed}", shelf.key)

    def _not_stored(self, target: JitTarget, error: Exception) -> str:
        if isinstance(error, OSError):
            directory = location.directory()
            why = f"cannot use {directory}: {location.cause(error)}"
            location.warn_once(directory, f"Executables are not stored: {why}.")
        else:
            why = str(error)
            if not self._warned:
                self._warned = True
                warn(f"{target.name} runs normally but is not stored: {why}.", CacheWarning)
        return f"not stored: {why}"

    def _verify(
        self, target: JitTarget, call: Call, stored: list[Stored], shelf: ExecutableCache
    ) -> None:
        """Trace anyway, and compare with the stored program for the path that this call takes."""
        for literals, guarded in {hint_of(entry.spec) for entry in stored}:
            try:
                with shelf.watching():
                    trace = self.trace(target, call, TraceHint(literals, guarded))
            except TraceFailure:
                if guarded:  # This call may take a path that raises.
                    continue
                raise _stale(target) from None
            fresh = program_digest(program.lower(target, trace, call))
            for entry in stored:
                same_path = variant_of(entry.spec) == variant_of(trace.spec)
                same = entry.program_digest == fresh and entry.spec.outputs == trace.spec.outputs
                if (same_path or not variant_of(entry.spec)[1]) and not same:
                    raise _stale(target)


def _runs_executable(call: Call) -> bool:
    return call.signature.level is Level.TOP and not context.needs_jit_dispatch()


def _stale(target: JitTarget) -> SpecjitError:
    return SpecjitError(
        f"SPECJIT_VERIFY: the stored program for {target.name} differs from a fresh trace, so it "
        "depends on something that specjit cannot see. Pass that as an argument or drop "
        "persist=True, then run `specjit clear`."
    )
