"""Finds or builds the specialization for a call that the fast path did not finish."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.extend.backend

from specjit._cache.dispatch.builder import Builder
from specjit._cache.dispatch.diagnosis import diagnose
from specjit._cache.dispatch.eager import Cause, Eager, PerShape
from specjit._cache.dispatch.fast_path import FastPath
from specjit._cache.dispatch.lru import SpecializationCache
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.dispatch.specialization import GuardFailure, Selection, Specialization
from specjit._cache.miss.options import Options
from specjit._cache.miss.program import Program
from specjit._compiler.trace.outputs import CHANGES_LITERALS
from specjit._ground.errors import NotATreeError, SpecjitError, UnkeyableError
from specjit._ground.facts import recorder
from specjit._ground.jax_api import context, modes
from specjit._ground.observe import ban, cures, events, listeners, sharing
from specjit._ground.observe.differences import Description, summary
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import cleanup
from specjit._ground.signatures.describe import describe
from specjit._ground.signatures.signature import Call, Signature, check_trees

_FAILURES_BEFORE_WIDENING = 2
every: "weakref.WeakKeyDictionary[Dispatcher, None]" = weakref.WeakKeyDictionary()


class Padded(Protocol):
    """A call that buckets or `dynamic=` have padded."""

    def run(self, selection: Selection, call: Call) -> Any: ...

    def unpadded(self) -> tuple[Any, ...]:
        """The dynamics to call the plain function with. Its result will not be trimmed."""


class _Pending:
    """A miss in progress. Its thread has the lock until the build has ended, in whatever way."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.built: Specialization | None = None


def _is_eager(selection: Selection, call: Call) -> bool:
    """A call with dynamic lengths and no program is not run, but made again unpadded."""
    return selection.program is None and not call.lengths


def _hand_over(specialization: Specialization, call: Call) -> None:
    """Tell the traces around a hit what it would have read."""
    for outer in recorder.active():
        for program in specialization.programs:
            outer.adopt(program.trail, call.roots)


class Dispatcher:
    def __init__(
        self, name: str, function: Callable[..., Any], parameters: Parameters, options: Options
    ) -> None:
        self.name, self.parameters, self.options = name, parameters, options
        self.monitor = Monitor(name, options.maxsize, parameters.dynamic_names)
        self.builder = Builder(function, options, self.monitor)
        self._cache = SpecializationCache(options.maxsize, self.monitor.counters)
        self.fast_path = FastPath(name, parameters, self._cache, self.monitor.counters.clock)
        self._pending: dict[Signature, _Pending] = {}
        jax.extend.backend.register_backend_cache(self, f"specjit {name}")
        every[self] = None

    def resume(
        self,
        outcome: Any,
        statics: tuple[Any, ...],
        dynamics: tuple[Any, ...],
        padded: Padded | None = None,
    ) -> Any:
        """`outcome` is what the fast path gave in place of a result: the call, or an error."""
        if modes.running_plain():
            return self.run_plain(statics, dynamics)
        if type(outcome) is NotATreeError:
            dynamics = padded.unpadded() if padded else dynamics
            return self._run_without_signature(outcome, statics, dynamics)
        if type(outcome) is Call:
            call = outcome._replace(statics=statics)
        else:
            if isinstance(outcome, UnkeyableError):
                check_trees(self.parameters, dynamics)
            call = Call.of(self.parameters, statics, dynamics)
        entry = self._cache.find(call)
        # A guarded program's NaN may be a wrong guess's, which its specialization can tell.
        if isinstance(outcome, context.NanError) and not (
            entry and entry.specialization.is_guarded
        ):
            return self._locate_nan(statics, padded.unpadded() if padded else dynamics)
        if entry and entry.specialization.is_stale(call):
            self._cache.remove([entry])
            self.fast_path.reset()
            entry = None
        try:
            if entry is None:
                return self._miss(call, padded)
            specialization = entry.specialization
            entry.last_hit.append(self.monitor.counters.hit())
            _hand_over(specialization, call)
            failed = outcome if type(outcome) is GuardFailure else None
            selection = specialization.select(call, failed)
            result = self._runner(selection, call, padded)(call)
            if _is_eager(selection, call):
                self.monitor.ran_eagerly(selection.reason)
            if entry.revision != specialization.revision:
                entry.revision = specialization.revision
                self.fast_path.reset()
            if specialization.has_fast_calls:
                self.fast_path.worlds.learn(specialization.facts, call.roots)
            return result
        except context.NanError:
            pass
        return self._locate_nan(statics, padded.unpadded() if padded else dynamics)

    def _runner(
        self, selection: Selection, call: Call, padded: Padded | None
    ) -> Callable[[Call], Any]:
        if not self.options.fallback and _is_eager(selection, call) and not context.is_staging():
            raise SpecjitError(f"{self.name} cannot be compiled: {selection.reason}")
        return selection.run if padded is None else functools.partial(padded.run, selection)

    def precompile(self, call: Call) -> None:
        if entry := self._cache.find(call):
            entry.specialization.prepare(call)
        else:
            self._miss(call, None)

    def programs_for(self, call: Call) -> Sequence[Program]:
        entry = self._cache.find(call)
        return entry.specialization.programs_for(call) if entry else ()

    def _miss(self, call: Call, padded: Padded | None) -> Any:
        """Build the specialization, and run the call unless it is abstract."""
        if modes.is_disabled():
            return None if call.abstract else self.run_plain(call.statics, call.dynamics)
        mine = _Pending()
        try:
            with cleanup.Recovery(), listeners.held_back() as is_nested, cleanup.locked(mine.lock):
                may_wait = not (is_nested or ban.is_on())
                specialization, miss = self._build_or_wait(call, mine, may_wait)
            selection = result = None
            if call.abstract:
                specialization.prepare(call)
            else:
                selection = specialization.select(call)
                result = self._runner(selection, call, padded)(call)
            if miss and isinstance(specialization, Eager):
                with cleanup.Recovery():
                    self._keep_eager(specialization, call, miss)
            if selection and _is_eager(selection, call):
                with cleanup.Recovery():
                    self.monitor.ran_eagerly(selection.reason)
            self._withdraw(call.signature, mine)
        except BaseException as error:
            self._withdraw(call.signature, mine)
            if not isinstance(error, Exception):
                cleanup.release_short_locks()
                self.fast_path.reset()  # The cache may have changed, but not its index.
            raise
        return result

    def _build_or_wait(
        self, call: Call, mine: _Pending, may_wait: bool
    ) -> tuple[Specialization, events.Miss | None]:
        """A trace must not wait: the build that it waits for may be waiting for it."""
        while (other := self._pending.setdefault(call.signature, mine)) is not mine:
            if not (may_wait or other.built):
                break
            with cleanup.locked(other.lock):
                built = other.built
            # An eager one is cached only once its plain call is over.
            if isinstance(built, Eager) and built.facts.hold(call.roots):
                self.monitor.counters.hit()
                return built, None
            self._withdraw(call.signature, other)
        mine.built, miss = self._find_or_build(call)
        return mine.built, miss

    def _find_or_build(self, call: Call) -> tuple[Specialization, events.Miss | None]:
        entry = self._cache.find(call)
        found = entry.specialization if entry and not entry.specialization.is_stale(call) else None
        changes = self.builder.expected_changes(call)
        if not (found or changes) and (found := self.builder.reuse(call)):
            self._keep(found, call, describe(call))
        if found:
            _hand_over(found, call)
            if not call.abstract:
                self.monitor.counters.hit()
            return found, None
        # A call that changes its literals comes too often to describe each time.
        miss = events.Miss(CHANGES_LITERALS) if changes else self._diagnose(call)
        if not call.abstract:
            self.monitor.report(miss)
        with self.builder.pipeline.building(miss.reason, cures.for_miss(miss)) as build:
            build.miss, build.keys = miss, sharing.keys_in(self.builder.function)
            built = self.builder.build(call, miss.reason)
            build.outcome = built.outline()
        if not isinstance(built, Eager) and self._keep(built, call, miss.description):
            self.monitor.report(events.Cached("", miss, True, built.result_shapes))
        return built, miss

    def _withdraw(self, signature: Signature, pending: _Pending) -> None:
        if self._pending.get(signature) is pending:
            self._pending.pop(signature, None)

    def _diagnose(self, call: Call) -> events.Miss:
        entries = self._cache.latest_first()
        if not call.lengths:  # The padded attempt at this very call is no earlier call.
            entries = [each for each in entries if type(each.specialization) is not PerShape]
        miss, changed_arrays = diagnose(call, entries, self.monitor.history)
        self.builder.pipeline.changing.update(changed_arrays)
        return miss

    def _keep(self, specialization: Specialization, call: Call, description: Description) -> bool:
        if not specialization.facts.can_hold:
            return False
        evicted = self._cache.add(call.signature, specialization, description)
        is_first = self.monitor.counters.size == 1  # Until then, each call's trees were checked.
        if specialization.has_fast_calls:
            self.fast_path.worlds.learn(specialization.facts, call.roots)
        if evicted or is_first or not self.fast_path.can_serve(specialization):
            self.fast_path.reset()
        if evicted:
            self.builder.pipeline.shelf.remove(evicted.specialization.programs)
            why = f"{summary(evicted.description)} made room, with maxsize={self.options.maxsize}"
            key = evicted.signature, evicted.specialization.facts
            self.monitor.report(events.Eviction(why, *key))
        return True

    def _keep_eager(self, eager: Eager, call: Call, miss: events.Miss) -> None:
        """Call this once the plain call has worked."""
        alike = [
            entry
            for entry in self._cache.with_signature(call.signature)
            if isinstance(entry.specialization, Eager)
            and entry.specialization.reason == eager.reason
        ]
        if len(alike) >= _FAILURES_BEFORE_WIDENING:  # So what differs among them is not the cause.
            self._cache.remove(alike)
            for entry in alike:
                eager.facts &= entry.specialization.facts
        is_lasting = eager.cause is not Cause.CHANGES_LITERALS and not any(
            eager.written.failures(call.roots)
        )
        if is_kept := is_lasting and self._keep(eager, call, miss.description):
            self.monitor.report(events.Cached("", miss))
        self.builder.note_plain_call_worked(eager, call, not alike, is_kept)

    def _run_without_signature(
        self, error: NotATreeError, statics: tuple[Any, ...], dynamics: tuple[Any, ...]
    ) -> Any:
        if not self.options.fallback or self.options.generated:
            raise NotATreeError(f"{self.name} cannot be compiled: {error}.")
        self.monitor.report(events.Miss(reason := str(error)))
        result = self.run_plain(statics, dynamics)
        self.monitor.ran_eagerly(reason)
        return result

    def run_plain(self, statics: tuple[Any, ...], dynamics: tuple[Any, ...]) -> Any:
        function = self.builder.function
        if self.options.generated:
            function = self.builder.target(Call.of(self.parameters, statics, dynamics)).function
        args, kwargs = self.parameters.arguments(statics, dynamics)
        return function(*args, **kwargs)

    def _locate_nan(self, statics: tuple[Any, ...], dynamics: tuple[Any, ...]) -> None:
        """Under `jax_debug_nans`, run operation by operation so that the error has a line."""
        if not any(donated for _, donated in self.parameters.donated(dynamics)):
            self.run_plain(statics, dynamics)
        raise FloatingPointError(f"invalid value (nan or inf) encountered in {self.name}")

    def cache_clear(self) -> None:
        """Free every specialization, and keep records and counts. JAX calls this by its name."""
        self._cache.remove(self._cache.entries())
        self.fast_path.reset()
        self.fast_path.worlds.clear()
        self.builder.decisions.clear()
        self.builder.pipeline.shelf.remove()
        self.builder.pipeline.changing.clear()
        self.parameters.reader.clear()

    def explain(self) -> str:
        cached = [(e.description, e.specialization.describe()) for e in self._cache.entries()]
        return self.monitor.explain(cached)
