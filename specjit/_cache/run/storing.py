"""A miss of a `jax.jit` function: load it, or else trace and compile as JAX would, and save."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, cast

from specjit._cache.miss import machine_code
from specjit._cache.run.calls import as_call
from specjit._cache.run.misses import explain_miss
from specjit._cache.run.watched_trace import Watched, trace_watched
from specjit._cache.store import location, tiers
from specjit._cache.store.executable_cache import (
    Digests,
    ExecutableCache,
    NotStorableError,
    Stored,
    program_digest,
)
from specjit._ground.errors import SpecjitError, logger
from specjit._ground.facts import recorder
from specjit._ground.facts.reading import unless_torn
from specjit._ground.jax_api import cluster, modes, trace_cache
from specjit._ground.jax_api.features import PERSISTENCE
from specjit._ground.jax_api.jit_calls import Executable, JitCall, Traced
from specjit._ground.observe import timeline
from specjit._ground.observe.timeline import Build
from specjit._ground.python import cleanup
from specjit._ground.signatures.signature import Call

WORTH_STORING_SECONDS = 0.02
"""A library's trace and lowering that are quicker than this are no slower than a load."""


class _Answer:
    """For one signature. Once it has been traced, JAX's own caches serve it."""

    def __init__(self, function: Any, key: Any) -> None:
        self.executable: Executable | None = None
        self.is_traced = False


@functools.cache
def _answers() -> Any:
    return trace_cache.weak_cache(_Answer, maxsize=None)


def forget(function: Any) -> None:
    _answers().evict_weakref(function)


@contextlib.contextmanager
def _never_failing(build: Build | None = None) -> Iterator[None]:
    """The call goes on as if we were not there. If the error is the user's, JAX raises it again."""
    try:
        yield
    except Exception as error:
        logger.debug("A jax.jit call is not stored.", exc_info=error)
        if build:
            why = error if isinstance(error, NotStorableError) else type(error).__name__
            build.outcome = f"traced in every run: {why}"


def handle(jit_call: JitCall) -> Executable | Traced:
    answer = call = build = None
    with _never_failing():
        if not recorder.active():
            answer = cast(_Answer, _answers()(jit_call.function, jit_call.key))
        if answer and answer.executable:
            return answer.executable
        if answer and not answer.is_traced:
            with cleanup.Recovery():
                build = explain_miss(call := as_call(jit_call))
    if not (answer and call and build):
        return jit_call.trace()
    with cleanup.Recovery(), timeline.building(build):
        outcome = _Miss(jit_call, call, build).run()
    if type(outcome) is Executable:
        answer.executable = outcome
    answer.is_traced = True
    return outcome


class _Miss:
    def __init__(self, jit_call: JitCall, call: Call, build: Build) -> None:
        self._jit_call, self._call, self._build = jit_call, call, build
        self._cache: ExecutableCache | None = None
        self._started = time.perf_counter()

    def run(self) -> Executable | Traced:
        store, stored, build = None, None, self._build
        with _never_failing(build):
            if cluster.is_job():
                raise NotStorableError("the ranks of a jax.distributed job could come to differ")
            store = tiers.at(location.current()) if PERSISTENCE.is_on() else None
            stored = self._load(store) if store else None
        if stored:
            if modes.switched_on("SPECJIT_VERIFY"):
                self._verify(stored)
            return Executable(stored.compiled, *stored.spec)
        self._started = time.perf_counter()
        if self._cache and store and not store.read_only:
            watched = trace_watched(self._jit_call, self._call)
        else:
            watched = Watched(self._jit_call.trace())
        with _never_failing(build):
            if store and watched.traced.is_plain:
                self._compile_and_save(store, watched)
        return watched.traced

    def _load(self, store: tiers.Tiers) -> Stored | None:
        jit_call, build = self._jit_call, self._build
        options = "jax.jit", jit_call.options, len(jit_call.args), tuple(jit_call.kwargs)
        cache = ExecutableCache(store, build.function.name, self._call, options)
        for stored in cache.load(lambda variant: True):
            timeline.add_load(time.perf_counter() - self._started, stored.seconds)
            build.outcome = "loaded from the store"
            return stored
        if cache.known_objection:  # So watching would only slow the trace down.
            raise NotStorableError(cache.known_objection)
        self._cache = cache
        return None

    def _verify(self, stored: Stored) -> None:
        if (
            program_digest(self._jit_call.trace().lower(self._jit_call.info))
            != stored.program_digest
        ):
            raise SpecjitError(
                f"SPECJIT_VERIFY: the stored program for {self._build.function.name} differs from "
                "a fresh trace, so it depends on something that specjit cannot see. Run `specjit "
                "clear` whenever that changes, or run this program without specjit."
            )

    def _compile_and_save(self, store: tiers.Tiers, watched: Watched) -> None:
        cache, build, roots = self._cache, self._build, self._call.roots
        lowered, reading = watched.lower(self._jit_call.info)
        seconds = time.perf_counter() - self._started
        is_quick = seconds < WORTH_STORING_SECONDS and not reading.trail.codes
        digests: Digests | str = watched.objection or "its trace is as quick as a load" * is_quick
        if cache and not (digests or store.read_only):
            digests = cache.digests_of(reading, roots)
        compiled, origin = machine_code.compile_or_load(
            store, lowered, build.function.name, self._call
        )
        if cache is None or store.read_only:
            return
        if not origin.name:
            raise NotStorableError(origin.problem or store.problem)
        if not watched.is_lasting:
            build.outcome = f"traced in this run: {watched.objection}"
            return
        if not (now := unless_torn(reading, roots)).facts.can_hold:
            build.outcome = f"traced in this run: {now.problems[-1]}"
            return
        try:
            if isinstance(digests, str):
                raise NotStorableError(digests)
            spec, stages = (watched.traced.out_tree,), (lowered, compiled)
            cache.save("jit", spec, stages, origin.name, digests, seconds + origin.seconds)
        except NotStorableError as error:
            cache.save_objection(str(error), reading)
            raise
        build.outcome = f"stored; {origin.after_miss(cache.why_missed)}"
