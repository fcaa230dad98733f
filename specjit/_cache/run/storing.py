"""A miss of a `jax.jit` function: what was new, and how it is loaded, or built as JAX would."""

import collections
import functools
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, cast

import cachetools
import jax

from specjit._cache.miss.persistence import Compiled, PersistentStore, ProgramStore
from specjit._cache.miss.pipeline import Frontend, StaleProgramError, Traced, build
from specjit._cache.miss.program import Storage
from specjit._cache.run.watched_trace import trace_watched, unwatched
from specjit._cache.store.executable_cache import Digests
from specjit._compiler.trace.trace import JitTarget, ProgramSpec, Trace
from specjit._compiler.trace.variants import TraceHint
from specjit._ground.errors import SpecjitError, logger
from specjit._ground.facts import recorder
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import buffers, cluster, context, trace_cache
from specjit._ground.jax_api.features import PERSISTENCE
from specjit._ground.jax_api.jit_calls import Executable, JitCall, JitTrace
from specjit._ground.observe import sharing, timeline
from specjit._ground.observe.differences import Description, differences
from specjit._ground.observe.events import Miss
from specjit._ground.observe.monitor import compare
from specjit._ground.observe.timeline import Build, Function
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.describe import describe
from specjit._ground.signatures.signature import Call, Level, ParameterMap, Signature, key_statics

WORTH_STORING_SECONDS = 0.02
"""A library's trace and lowering that are quicker than this are no slower than a load."""
_FOR_THIS_RUN = Reason.TRACED_EARLIER, Reason.WATCH_CUT_SHORT


class _Answer:
    """For one signature. Once it has been traced, JAX's own caches serve it."""

    def __init__(self, function: object, key: Hashable) -> None:
        self.executable: Executable | None = None
        self.is_traced = False


@functools.cache
def _answers() -> Any:
    return trace_cache.weak_cache(_Answer, maxsize=None)


def forget(function: object) -> None:
    _answers().evict_weakref(function)


def handle(jit_call: JitCall) -> Executable | JitTrace:
    """If a step of ours fails, the call goes on as if we were not there."""
    answer = front = None
    try:
        if not recorder.active():
            answer = cast(_Answer, _answers()(jit_call.function, jit_call.key))
        if answer and not answer.is_traced:
            with cleanup.Recovery():
                _answer(front := _JitFrontend(jit_call), answer)
    except Exception as error:
        if isinstance(error, StaleProgramError) or (front and front.is_tracing):
            raise
        logger.debug("A jax.jit call is not stored.", exc_info=error)
        if front:
            front.entry.outcome = f"traced in every run: {type(error).__name__}"
    outcome = (answer and answer.executable) or (front and front.traced) or jit_call.trace()
    if answer and front:
        answer.is_traced = True
    return outcome


def _answer(front: "_JitFrontend", answer: _Answer) -> None:
    programs = build(front)
    if isinstance(programs, list) and programs:
        front.entry.outcome = programs[0].storage.note
        if front.traced is None:
            answer.executable = Executable(programs[0].executable, programs[0].spec.epilogue.tree)


class _JitFrontend(Frontend):
    def __init__(self, jit_call: JitCall) -> None:
        self._jit_call, self.call = jit_call, _as_call(jit_call)
        self.entry = explain_miss(self.call)
        self.target = JitTarget(self.entry.function.name, jit_call.function)
        self.report = lambda event: None
        self.traced: JitTrace | None = None
        self.is_tracing = False
        """If so, an error is the function's own."""

    def announce(self) -> Build:
        return self.entry

    def open_store(self) -> ProgramStore:
        jit_call = self._jit_call
        if cluster.is_job():
            self.entry.outcome = f"traced in every run: {Reason.JIT_IN_JOB()}"
        if cluster.is_job() or not PERSISTENCE.is_on():
            return ProgramStore()
        options = "jax.jit", jit_call.options, len(jit_call.args), tuple(jit_call.kwargs)
        return _JitStore(self.target.name, options, self.call, self.report)

    def trace(self, store: ProgramStore) -> Traced | None:
        jit_call, self.is_tracing = self._jit_call, True
        if not isinstance(store, _JitStore):
            self.traced = jit_call.trace()
            return None
        if objection := store.known_objection():  # Watching would only slow the trace down.
            traced, reading, watcher = unwatched(jit_call.trace(), objection)
        else:
            traced, reading, watcher = trace_watched(jit_call, self.call)
        self.traced, self.is_tracing = traced, False
        return Traced(self._as_trace(traced), reading, watcher) if traced.is_plain else None

    def trace_again(self, hint: TraceHint, lifted: Collection[Source]) -> Trace:
        return self._as_trace(self._jit_call.trace())

    def _as_trace(self, traced: JitTrace) -> Trace:
        spec = ProgramSpec.plain(self.call, traced.out_tree)
        return Trace(traced.as_stage(self._jit_call.info), spec, {})


class _JitStore(PersistentStore):
    """Also remembers why a trace cannot be skipped, so that later runs need not watch it."""

    def _may_lock(self) -> bool:
        return False

    def known_objection(self) -> Cause | None:
        if self._cache is None or self._tiers.read_only:
            return Reason.KNOWN_OBJECTION(why=self._refusal or "the cache is read-only")
        known = self._cache.known_objection
        return Reason.KNOWN_OBJECTION(why=known) if known else None

    def digests_of(self, reading: Reading, seconds: float) -> Digests | Cause | None:
        if seconds < WORTH_STORING_SECONDS and not (reading.coverage.codes or reading.problems):
            return Reason.QUICK_TRACE()
        return super().digests_of(reading, seconds)

    def _always_traced(self, why: Cause, compiled: Compiled) -> Storage:
        reading, reason = compiled.reading, why.reason
        if reason in _FOR_THIS_RUN or not reading.facts.can_hold:
            return Storage(f"traced in this run: {why}")
        if self._cache and reason is not Reason.KNOWN_OBJECTION:
            self._cache.save_objection(str(why), reading)
        return Storage(f"traced in every run: {why}")


class _Parameters(NamedTuple):
    """As much of a `ParameterMap` as keys need. JAX itself binds and runs the call."""

    function: Any
    static_names: tuple[str, ...]
    dynamic_names: tuple[str, ...]
    dynamic_state: bool = False

    def in_shardings(self, dynamics: Sequence[object]) -> None:
        return None


def _as_call(jit_call: JitCall) -> Call:
    arguments = jit_call.named_arguments()
    statics = {name: value for name, value, is_static in arguments if is_static}
    dynamics = {name: value for name, value, is_static in arguments if not is_static}
    leaves, tree = jax.tree.flatten(tuple(dynamics.values()))
    kinds = [*map(buffers.aval_and_placement, leaves)]
    if len(statics) + len(dynamics) != len(arguments) or kinds != [
        *map(buffers.aval_and_placement, jit_call.leaves)
    ]:
        raise SpecjitError("JAX flattens its arguments in a way of its own")
    keys: tuple[Hashable, ...] = key_statics(tuple(statics.values()))
    avals, placements = zip(*kinds, strict=True) if kinds else ((), ())
    signature = Signature(
        keys, tree, avals, placements, (), Level.TOP, False, context.trace_context()
    )
    parameters = cast(ParameterMap, _Parameters(jit_call.function, (*statics,), (*dynamics,)))
    return Call(
        parameters, (*statics.values(),), (*dynamics.values(),), leaves, [], signature, False
    )


_COMPARED = 20
_explaining = cleanup.short_lock()


class _Earlier(NamedTuple):
    description: Description
    jitted: weakref.ref[Any]
    build: Build


_earlier: cachetools.LRUCache[Function, collections.deque[_Earlier]] = cachetools.LRUCache(4096)
"""Latest first."""


def explain_miss(call: Call) -> Build:
    jitted = call.parameters.function
    function, description = timeline.locate(jitted), describe(call)
    with _explaining:
        earlier = _earlier.setdefault(function, collections.deque(maxlen=_COMPARED))
        build = Build(function, _miss(description, jitted, earlier), keys=sharing.keys_in(jitted))
        earlier.appendleft(_Earlier(description, weakref.ref(jitted), build))
    return build


def _miss(description: Description, jitted: object, earlier: Sequence[_Earlier]) -> Miss:
    twins = [each.jitted() for each in earlier if not differences(each.description, description)]
    if twins:
        is_same = any(other is jitted for other in twins)
        return Miss(Reason.NEW_OBJECT() if is_same else Reason.NEW_FUNCTION())
    return compare(description, [each.description for each in earlier])


def explanations() -> list[str]:
    with _explaining:
        return [
            f"{name} (jax.jit, {timeline.short_path(file)}:{line}):"
            + "".join(
                f"\n  {build.miss.reason}\n    {build.outcome}" for *_, build in reversed(earlier)
            )
            for (name, file, line), earlier in _earlier.items()
        ]
