"""A miss of a `jax.jit` function: it is loaded with no trace, or built as JAX would and stored."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax

from specjit._cache.miss import agreement
from specjit._cache.miss.persistence import Compiled, PersistentStore, Storage
from specjit._cache.run import lowerings, misses, output, skipped_traces
from specjit._cache.run.skipped_traces import Entry
from specjit._cache.run.watched_trace import Watched, has_fixed_hash_seed, trace_watched, unwatched
from specjit._cache.store.executable_cache import Digests, Stored, program_digest
from specjit._ground.errors import SpecjitError, StaleProgramError, logger
from specjit._ground.facts.reading import unless_torn, with_later_reads
from specjit._ground.jax_api import buffers, cluster, context, serialization, trace_cache
from specjit._ground.jax_api.features import PERSISTENCE
from specjit._ground.jax_api.jit_calls import Executable, JitCall, JitTrace
from specjit._ground.observe import timeline
from specjit._ground.observe.costs import Build
from specjit._ground.python import cleanup
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call, Level, ParameterMap, Signature, key_statics

_KNOWN = Reason.KNOWN_OBJECTION, Reason.RESTLESS_LIBRARY
_FOR_THIS_RUN = Reason.ALREADY_TRACED, Reason.TRACED_EARLIER, Reason.WATCH_CUT_SHORT


class Spec(NamedTuple):
    """What is stored of a trace, beside its executable."""

    out_tree: Any
    said: output.Output
    helpers: skipped_traces.Helpers


@dataclass
class _Answer:
    """For one signature. If it is settled with no executable, JAX's own caches serve it."""

    executable: Executable | None = None
    is_settled: bool = False


_answers = trace_cache.weak_cache(lambda function, key: _Answer(), maxsize=None)


def forget(function: object) -> None:
    _answers.evict_weakref(function)
    skipped_traces.forget(function)


def handle(jit_call: JitCall) -> Executable | JitTrace:
    """If a step of ours fails, the call goes on as if we were not there."""
    answer = miss = None
    try:
        if not current.recorders:
            answer = cast(_Answer, _answers(jit_call.function, jit_call.key))
        if answer and not answer.is_settled:
            with cleanup.Recovery():
                answer.executable = (miss := _Miss(jit_call)).build()
    except Exception as error:
        if isinstance(error, StaleProgramError | Warning) or (miss and miss.is_tracing):
            raise
        logger.debug("A jax.jit call is not stored.", exc_info=error)
        if miss:
            miss.give_up(Reason.WATCH_FAILED(error=type(error).__name__))
    outcome = (answer and answer.executable) or (miss and miss.traced) or jit_call.trace()
    if answer and miss:
        answer.is_settled = True
    return outcome


class _Miss:
    def __init__(self, jit_call: JitCall) -> None:
        self._jit_call, self._call = jit_call, _as_call(jit_call)
        self._entry: Build = misses.explain_miss(self._call)
        self.traced: JitTrace | None = None
        self.is_tracing = False
        """If so, an error is the function's own."""

    def give_up(self, why: Cause) -> None:
        timeline.conclude(self._entry, f"traced in every run: {why}", why)

    def build(self) -> Executable | None:
        """None if JAX is to go on by itself."""
        if not PERSISTENCE.is_on():
            return None
        with current.having(build=self._entry):
            started = time.perf_counter()
            lowerings.start_preloading()
            store = self._open_store()
            skipped_traces.will_use(self._jit_call.function, is_seen=True)
            stored = store.load((), contextlib.ExitStack())
            if stored and not skipped_traces.is_traced(self._jit_call):
                return self._loaded(store, stored[0], time.perf_counter() - started)
            started, self.is_tracing = time.perf_counter(), True
            # Watching would only slow the trace down.
            if objection := Reason.ALREADY_TRACED() if stored else store.known_objection():
                watched = unwatched(self._jit_call.trace(), objection)
            else:
                watched = trace_watched(self._jit_call, self._call)
            self.traced, self.is_tracing = watched.traced, False
            if not watched.traced.is_plain:
                self.give_up(Reason.NOT_JUST_ARRAYS())
                return None
            compiled, digests = self._compile(store, watched, started)
            if (storage := store.save(compiled, digests)).key:
                entry = Entry(
                    self._entry.function.name, compiled.reading.facts, False, store.withdrawal()
                )
                skipped_traces.stored(self._jit_call, entry, compiled.spec.helpers)
            timeline.conclude(self._entry, storage.note, store.traced_because)
            return Executable(
                compiled.executable, self.traced.out_tree, self.traced.flat.jaxpr.effects
            )

    def _open_store(self) -> "_JitStore":
        jit_call, call, name = self._jit_call, self._call, self._entry.function.name
        spelling = len(jit_call.args), tuple(jit_call.kwargs)
        options = "jax.jit", jit_call.options, *spelling, has_fixed_hash_seed()
        placements = *call.signature.placements, *jit_call.given_shardings
        ranks = cluster.ranks_of_placements(placements) if cluster.is_job() else ()
        topic = ranks and agreement.topic_of("trace", name, call)
        ballot = agreement.open_ballot(topic, ranks) if topic else None
        return _JitStore(name, options, call, lambda event: None, ranks, ballot)

    def _loaded(self, store: "_JitStore", stored: Stored, seconds: float) -> Executable:
        jit_call, (tree, said, helpers) = self._jit_call, stored.spec
        timeline.add_load(seconds, stored.seconds)
        timeline.conclude(self._entry, "loaded from the store")
        if context.switched_on("SPECJIT_VERIFY"):
            fresh = jit_call.trace()
            is_same = program_digest(fresh.flat.stage().lower()) == stored.program_digest
            if not (is_same and skipped_traces.are_alike(fresh.out_tree, tree)):
                raise StaleProgramError.of(self._entry.function.name)
        entry = Entry(self._entry.function.name, stored.facts, True, store.withdrawal())
        skipped_traces.stored(jit_call, entry, helpers)
        return Executable(stored.compiled, skipped_traces.loaded(jit_call, tree, said))

    def _compile(
        self, store: "_JitStore", watched: Watched, started: float
    ) -> tuple[Compiled, Digests | Cause | None]:
        traced, reading, recorder, said, helpers, store.may_copy = watched
        if recorder is None or reading.problems:
            executable, origin = lowerings.load_or_build(traced.flat.without_hijax(), store.compile)
            return Compiled(None, reading, None, executable, origin, 0), reading.problems[0]
        with output.recorded(sys._getframe()) as later, recorder.watching_later():
            lowered = traced.flat.stage().lower()
            if partitioners := serialization.partitioners(lowered):
                recorder.will_run_unseen(partitioners)
        if later.problem:
            recorder.audit.problems.append(Reason.TRACE_HAS_EFFECT(effect=later.problem))
        reading = unless_torn(with_later_reads(reading, recorder), self._call.roots)
        seconds = time.perf_counter() - started
        # Before the compile, during which another thread may change what was read.
        digests = store.digests_of(reading)
        executable, origin = store.compile(lowered)
        reading = unless_torn(reading, self._call.roots)
        if isinstance(digests, Digests) and not reading.facts.can_hold:
            digests = reading.problems[-1]
        spec = Spec(traced.out_tree, (*said, *later.events), skipped_traces.as_they_are(helpers))
        return Compiled(spec, reading, lowered, executable, origin, seconds), digests


class _JitStore(PersistentStore):
    """Also remembers why a trace cannot be skipped, so that later runs need not watch it."""

    traced_because: Cause | None = None

    def _may_lock(self) -> bool:
        return False

    def _usable(self, found: list[Stored], held: Collection[object]) -> list[Stored]:
        found = [] if self._cache and self._cache.known_objection else found
        found = [each for each in found if not skipped_traces.may_be_reused(each.spec.helpers)]
        return [each for each in found if all(event.is_current() for event in each.spec.said)]

    def withdrawal(self) -> Callable[[Cause], None]:
        assert self._cache is not None
        return self._cache.withdrawal()

    def known_objection(self) -> Cause | None:
        if self._cache is None:
            return self._refusal
        if self._tiers.read_only or self._cache.known_objection:
            return self._cache.known_objection or Reason.READ_ONLY()
        is_hopeless = self._cache.why_missed.is_librarys and self._cache.stores_in_vain()
        return Reason.RESTLESS_LIBRARY(change=self.why_missed()) if is_hopeless else None

    def save(self, compiled: Compiled, digests: Digests | Cause | None) -> Storage:
        if self._cache and self._cache.has_run_before():
            missed = self._refusal or self._cache.why_missed.change
            changed = Reason.NOT_LOADED(why=self.why_missed())
            self.traced_because = missed if isinstance(missed, Cause) else changed
        return super().save(compiled, digests)

    def _always_traced(self, why: Cause, compiled: Compiled) -> Storage:
        reading, self.traced_because = compiled.reading, why
        if why.reason in _FOR_THIS_RUN or not reading.facts.can_hold:
            return Storage(f"traced in this run: {why}")
        if self._cache and why.reason not in _KNOWN:
            self._cache.save_objection(why, reading)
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
