"""Gets programs for a call: from the store if it may, or else by tracing and compiling."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from specjit._cache import location
from specjit._compile import program
from specjit._compile.executable_cache import NotStorableError, Shelf, Stored, program_digest
from specjit._compile.options import Options
from specjit._compile.program import Program, StagedProgram, literal_values
from specjit._errors import CacheWarning, SpecjitError, logger, warn
from specjit._jax import jax_private, modes
from specjit._keys.fingerprint import digest
from specjit._keys.signature import Call, Level
from specjit._observe.stats import Counters
from specjit._strategies.search import Lesson, Search
from specjit._tracing import audit as watch
from specjit._tracing.trace import Recipe, Subject, Trace, TraceFailure

LOADED = "loaded from the store"

Variant = tuple[tuple[int, ...], tuple[int | str, ...]]
"""The literal leaves and the decisions that set a program apart from others for one call."""


def variant_of(recipe: Recipe) -> Variant:
    host = [digest(recipe.host.lines, recipe.host.arrays)] * bool(recipe.host)
    return recipe.literals, (*(guard.value for guard in recipe.guards), *host)


def lesson_of(recipe: Recipe) -> Lesson:
    return Lesson(recipe.literals, bool(recipe.guards or recipe.host.guards))


class _AlreadyHeld(Exception):
    pass


class Compiler:
    """`keyed` is the function as the user wrote it, with every option that shapes its programs."""

    def __init__(self, counters: Counters, options: Options, keyed: Any) -> None:
        self.counters, self._options, self._keyed = counters, options, keyed
        self._warned = False

    def trace(
        self,
        subject: Subject,
        call: Call,
        lesson: Lesson,
        forced: Sequence[bool] | None = None,
        keep_writes: Callable[[Trace], bool] = lambda trace: True,
    ) -> Trace:
        search = Search(subject, call, self._options.auto, self._options.fallback, forced)
        try:
            trace = search.run(lesson)
        finally:
            self.counters.add(failed_traces=search.failures)
        if not keep_writes(trace):
            search.discard()
        return trace

    def programs(
        self, subject: Subject, call: Call, lesson: Lesson, why: str, held: Collection[Variant] = ()
    ) -> list[Program]:
        """Stored programs that are not `held`, or else the call's own, or none if that is held.

        Raises TraceFailure.
        """

        def new_trace() -> Trace:
            trace = self.trace(
                subject, call, lesson, keep_writes=lambda new: variant_of(new.recipe) not in held
            )
            if variant_of(trace.recipe) in held:
                raise _AlreadyHeld
            return trace

        started = time.perf_counter()
        try:
            if self._options.persist and _runs_executable(call) and not watch.is_watching():
                programs = self._through_store(subject, call, new_trace, held)
            else:
                programs = [self._compile(subject, new_trace(), call)]
        except _AlreadyHeld:
            return []
        seconds = time.perf_counter() - started
        if programs[0].note == LOADED:
            logger.info("Loaded %s in %.3f s: %s", subject.name, seconds, why)
        else:
            logger.info("Compiled %s in %.3f s: %s", subject.name, seconds, why)
            self.counters.compiled(seconds, why)
        return programs

    def _compile(self, subject: Subject, trace: Trace, call: Call, note: str = "") -> Program:
        if not _runs_executable(call):
            return StagedProgram(subject, trace, call)
        compiled = program.lower(subject, trace, call).compile()
        jax_private.own_constants(compiled)
        return Program(trace.recipe, compiled, call, note)

    def _through_store(
        self,
        subject: Subject,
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
                shelf = Shelf(subject.name, (function, subject.function), call, options)
                if not (stored := shelf.load(wanted)):
                    # Of the processes that start cold together, one compiles and the rest load.
                    locked.enter_context(shelf.lock())
                    stored = shelf.load(wanted)
            except (NotStorableError, OSError) as error:
                shelf, note = None, self._not_stored(subject, error)
            if shelf is None:
                return [self._compile(subject, new_trace(), call, note)]
            if not stored:
                return [self._compile_and_store(subject, call, new_trace, shelf)]
        if modes.switched_on("SPECJIT_VERIFY"):
            self._verify(subject, call, stored, shelf)
        return [Program(e.recipe, e.compiled, call, LOADED, shelf.key) for e in stored]

    def _compile_and_store(
        self, subject: Subject, call: Call, new_trace: Callable[[], Trace], shelf: Shelf
    ) -> Program:
        missed = f"not loaded: {shelf.why_missed()}"
        with shelf.watching():
            trace = new_trace()
        try:
            shelf.audit()
        except NotStorableError as error:
            return self._compile(
                subject, trace, call, f"{self._not_stored(subject, error)}; {missed}"
            )
        lowered = program.lower(subject, trace, call)
        compiled = jax_private.compile_afresh(lowered)
        jax_private.own_constants(compiled)
        variant = *variant_of(trace.recipe), digest(literal_values(call, trace.recipe.literals))
        try:
            shelf.save(variant, trace.recipe, lowered, compiled)
        except (NotStorableError, OSError) as error:
            return Program(trace.recipe, compiled, call, self._not_stored(subject, error))
        return Program(trace.recipe, compiled, call, f"stored; {missed}", shelf.key)

    def _not_stored(self, subject: Subject, error: Exception) -> str:
        if isinstance(error, OSError):
            directory = location.directory()
            why = f"cannot use {directory}: {location.cause(error)}"
            location.warn_once(directory, f"Executables are not stored: {why}.")
        else:
            why = str(error)
            if not self._warned:
                self._warned = True
                warn(f"{subject.name} runs normally but is not stored: {why}.", CacheWarning)
        return f"not stored: {why}"

    def _verify(self, subject: Subject, call: Call, stored: list[Stored], shelf: Shelf) -> None:
        """Trace anyway, and compare with the stored program for the path that this call takes."""
        for literals, guarded in {lesson_of(entry.recipe) for entry in stored}:
            try:
                with shelf.watching():
                    trace = self.trace(subject, call, Lesson(literals, guarded))
            except TraceFailure:
                if guarded:  # This call may take a path that raises.
                    continue
                raise _stale(subject) from None
            fresh = program_digest(program.lower(subject, trace, call))
            for entry in stored:
                same_path = variant_of(entry.recipe) == variant_of(trace.recipe)
                same = (
                    entry.program_digest == fresh and entry.recipe.outputs == trace.recipe.outputs
                )
                if (same_path or not variant_of(entry.recipe)[1]) and not same:
                    raise _stale(subject)


def _runs_executable(call: Call) -> bool:
    return call.signature.level is Level.TOP and not jax_private.needs_jit_dispatch()


def _stale(subject: Subject) -> SpecjitError:
    return SpecjitError(
        f"SPECJIT_VERIFY: the stored program for {subject.name} differs from a fresh trace, so it "
        "depends on something that specjit cannot see. Pass that as an argument or drop "
        "persist=True, then run `specjit clear`."
    )
