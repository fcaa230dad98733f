"""Finds or builds the specialization for a call that the fast path did not finish."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.extend.backend

from specjit._cache.dispatch import bools
from specjit._cache.dispatch.eager import Eager
from specjit._cache.dispatch.fallback import Fallback
from specjit._cache.dispatch.fast_path import FastPath
from specjit._cache.dispatch.lru import SpecializationCache, diagnose
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.dispatch.paths import Variants
from specjit._cache.dispatch.specialization import (
    GuardFailure,
    Selection,
    SingleProgram,
    Specialization,
)
from specjit._cache.miss.builder import Builder, SpecializeFrontend
from specjit._cache.miss.pipeline import Uncompiled, build
from specjit._cache.miss.program import Program
from specjit._compiler.control_flow import frames
from specjit._compiler.trace.trace import Options
from specjit._compiler.trace.variants import hint_for_record
from specjit._ground.errors import NotATreeError, SpecjitError, UnkeyableError
from specjit._ground.facts import recorder
from specjit._ground.facts.facts import NEVER, observe
from specjit._ground.jax_api import context
from specjit._ground.jax_api.stand_ins import is_stand_in
from specjit._ground.objects.literals import is_keyed_by_type
from specjit._ground.observe import ban, events, timeline
from specjit._ground.observe.differences import Description, summary
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause
from specjit._ground.signatures.describe import describe
from specjit._ground.signatures.signature import Call, Level, Signature, check_trees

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


def _why_eager(selection: Selection, call: Call) -> Cause | None:
    """A call with dynamic lengths and no program is not run, but made again unpadded."""
    return None if call.lengths else selection.reason


def _hand_over(specialization: Specialization, call: Call) -> None:
    """Tell the traces around a hit what it would have read."""
    for outer in recorder.active():
        for program in specialization.programs:
            outer.adopt(program.coverage, call.roots)


class Dispatcher:
    def __init__(
        self, parameters: Parameters, options: Options, monitor: Monitor, fallback: Fallback
    ) -> None:
        self.parameters, self.options, self.monitor = parameters, options, monitor
        self.name = name = monitor.name
        self.builder, self._fallback = Builder(parameters.function, options, monitor), fallback
        self._cache = SpecializationCache(options.maxsize, self.monitor.counters)
        self.fast_path = FastPath(name, parameters, self._cache, self.monitor.counters.clock)
        self._may_take_bools = options.auto
        self._pending: dict[Signature, _Pending] = {}
        jax.extend.backend.register_backend_cache(self, f"specjit {name}")
        if not options.is_stretch:
            every[self] = None

    def resume(
        self,
        outcome: object,
        statics: tuple[object, ...],
        dynamics: tuple[object, ...],
        padded: Padded | None = None,
    ) -> Any:
        """`outcome` is what the fast path gave in place of a result: the call, or an error."""
        if context.running_plain():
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
        if call.signature.level is not Level.TOP and self._is_inlined(call):
            dynamics = padded.unpadded() if padded else dynamics
            return call.run(self.builder.target(call).function, dynamics, frames.follow)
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
                return self._miss(self._with_bool_inputs(call), padded)
            specialization = entry.specialization
            entry.last_hit.append(self.monitor.counters.hit())
            _hand_over(specialization, call)
            failed = outcome if type(outcome) is GuardFailure else None
            selection = specialization.select(call, failed)
            result = self._runner(selection, call, padded)(call)
            if why := _why_eager(selection, call):
                self.monitor.ran_eagerly(why, specialization.is_unproven, self._fallback.describe)
            if entry.revision != specialization.revision:
                entry.revision = specialization.revision
                self.fast_path.reset()
            if specialization.has_fast_calls:
                self.fast_path.worlds.learn(specialization.facts, call.roots)
            return result
        except context.NanError:
            pass
        return self._locate_nan(statics, padded.unpadded() if padded else dynamics)

    def _with_bool_inputs(self, call: Call) -> Call:
        may_have_some = self._may_take_bools and bool in map(type, call.leaves)
        if not may_have_some or not (new := bools.changed_arguments(call, self._cache.entries())):
            return call
        self.parameters.with_bool_inputs |= new
        self.fast_path.reset()
        return call.with_dynamics(call.dynamics)

    def _is_inlined(self, call: Call) -> bool:
        """Only the trace around the call can go on following its Python and NumPy values."""
        options = self.options
        is_placed = options.in_shardings is not None or options.out_shardings is not None
        are_held = any(outer.reads.replaced for outer in recorder.active())
        return options.auto and not is_placed and (are_held or any(map(is_stand_in, call.leaves)))

    def _runner(
        self, selection: Selection, call: Call, padded: Padded | None
    ) -> Callable[[Call], Any]:
        why = _why_eager(selection, call)
        if why and not (self.options.fallback or context.is_staging()):
            raise SpecjitError(f"{self.name} cannot be compiled: {why.with_cure()}")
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
        if context.is_disabled():
            return None if call.abstract else self.run_plain(call.statics, call.dynamics)
        mine = _Pending()
        try:
            with cleanup.Recovery(), events.held_back() as is_nested, cleanup.locked(mine.lock):
                miss, may_wait = None, not (is_nested or ban.is_on())
                if (specialization := self._take_turn(call, mine, may_wait)) is None:
                    specialization, miss = self._specialize(call)
                mine.built = specialization
            selection = result = None
            if call.abstract:
                specialization.prepare(call)
            else:
                selection = specialization.select(call)
                result = self._runner(selection, call, padded)(call)
            if miss and isinstance(specialization, Eager):
                with cleanup.Recovery():
                    self._keep_eager(specialization, call, miss)
            if why := selection and _why_eager(selection, call):
                with cleanup.Recovery():
                    self.monitor.ran_eagerly(
                        why, specialization.is_unproven, self._fallback.describe
                    )
            self._withdraw(call.signature, mine)
        except BaseException as error:
            self._withdraw(call.signature, mine)
            if not isinstance(error, Exception):
                cleanup.release_short_locks()
                self.fast_path.reset()  # The cache may have changed, but not its index.
            raise
        return result

    def _take_turn(self, call: Call, mine: _Pending, may_wait: bool) -> Specialization | None:
        """Gives what another thread has built meanwhile.

        A trace must not wait: the build that it waits for may be waiting for it.
        """
        while (other := self._pending.setdefault(call.signature, mine)) is not mine:
            if not (may_wait or other.built):
                break
            with cleanup.locked(other.lock):
                built = other.built
            # An eager one is cached only once its plain call is over.
            if isinstance(built, Eager) and built.facts.hold(call.roots):
                self.monitor.counters.hit()
                return built
            self._withdraw(call.signature, other)
        entry = self._cache.find(call)
        if entry is None or entry.specialization.is_stale(call):
            return None
        return self._hit(entry.specialization, call)

    def _hit(self, specialization: Specialization, call: Call) -> Specialization:
        _hand_over(specialization, call)
        if not call.abstract:
            self.monitor.counters.hit()
        return specialization

    def _specialize(self, call: Call) -> tuple[Specialization, events.Miss | None]:
        """There is no `Miss` if a program could be reused."""
        builder = self.builder
        if known := None if call.abstract else builder.decisions.changed_state(call):
            # Earlier calls like this one did, so each new value would be traced in vain.
            self.monitor.report(miss := events.Miss(known[0]))
            why, written = Uncompiled(miss.reason, NEVER), observe(known[1], call.roots)
            function = builder.target(call).function
            return Eager(function, why, call, builder, self._fallback, written), miss
        front = SpecializeFrontend(builder, call, lambda: self._diagnose(call), builder.target)
        outcome = build(front)
        if isinstance(outcome, Uncompiled):
            built: Specialization = Eager.after(outcome, front, builder, self._fallback)
            is_from_disk = front.is_from_record and not outcome.failure
        else:
            built, first = self._assemble(outcome, front), outcome[0]
            is_from_disk = front.is_from_record or first.storage.is_loaded
            if front.entry and not first.spec.is_as_traced:
                hint = hint_for_record(first.spec, call)
                builder.decisions.note_hint(call, hint, front.hint, first.facts)
        if front.entry is None:
            self._keep(built, call, describe(call))
            return self._hit(built, call), None
        miss = front.miss
        timeline.conclude(front.entry, built.outline())
        if is_from_disk:
            self.monitor.report(events.DiskHit(""))
        if built.programs and self._keep(built, call, miss.description):
            self.monitor.report(events.Cached("", miss, True, built.result_shapes))
        return built, miss

    def _assemble(self, programs: list[Program], front: SpecializeFrontend) -> Specialization:
        builder, call = self.builder, front.call
        builder.changing.update(source for program in programs for source in program.facts.changing)
        if self.parameters.with_bool_inputs and any(map(bools.decides_on_numbers, programs)):
            self.parameters.with_bool_inputs, self._may_take_bools = frozenset(), False
            self.fast_path.reset()
        if whole := next((each for each in programs if each.spec.is_for_every_call), None):
            return SingleProgram(whole, call)
        # What a factory made holds the objects that it was given, and a later call's may differ.
        holds_objects = self.options.generated and any(map(is_keyed_by_type, call.literals()))
        target = None if holds_objects or front.entry is None else front.target
        return Variants(builder, target, programs, call, self._fallback)

    def _withdraw(self, signature: Signature, pending: _Pending) -> None:
        if self._pending.get(signature) is pending:
            self._pending.pop(signature, None)

    def _diagnose(self, call: Call) -> events.Miss:
        entries = self._cache.latest_first()
        if not call.lengths:  # The padded attempt at this very call is no earlier call.
            entries = [each for each in entries if not each.specialization.is_per_shape]
        miss, changed_arrays = diagnose(call, entries, self.monitor.history)
        self.builder.changing.update(changed_arrays)
        if not call.abstract:
            self.monitor.report(miss)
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
            self.builder.shelf.remove(evicted.specialization.programs)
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
        # With so many, what differs among them is not the cause.
        if len(alike) >= _FAILURES_BEFORE_WIDENING and eager.facts is not NEVER:
            self._cache.remove(alike)
            for entry in alike:
                eager.facts &= entry.specialization.facts
        is_lasting = not any(eager.written.failures(call.roots))
        if is_kept := is_lasting and self._keep(eager, call, miss.description):
            self.monitor.report(events.Cached("", miss))
        eager.note_success(call, not alike, is_kept)

    def _run_without_signature(
        self, error: NotATreeError, statics: tuple[object, ...], dynamics: tuple[object, ...]
    ) -> Any:
        if not self.options.fallback or self.options.generated:
            raise NotATreeError(
                error.cause.reworded(f"{self.name} cannot be compiled: {error.cause}")
            )
        self.monitor.report(events.Miss(reason := error.cause))
        result = self.run_plain(statics, dynamics)
        self.monitor.ran_eagerly(reason)
        return result

    def run_plain(self, statics: tuple[object, ...], dynamics: tuple[object, ...]) -> Any:
        function = self.builder.function
        if self.options.generated:
            function = self.builder.target(Call.of(self.parameters, statics, dynamics)).function
        args, kwargs = self.parameters.arguments(statics, dynamics)
        return function(*args, **kwargs)

    def _locate_nan(self, statics: tuple[object, ...], dynamics: tuple[object, ...]) -> None:
        """Under `jax_debug_nans`, run operation by operation so that the error has a line."""
        if not any(donated for _, donated in self.parameters.donated(dynamics)):
            self.run_plain(statics, dynamics)
        raise FloatingPointError(f"invalid value (nan or inf) encountered in {self.name}")

    def cache_clear(self) -> None:
        """Free every specialization, and keep records and counts. JAX calls this by its name."""
        self._cache.remove(self._cache.entries())
        self.fast_path.reset()
        self.fast_path.worlds.clear()
        self.builder.clear()
        self._fallback.clear()
        self.parameters.reader.clear()

    def explain(self) -> str:
        cached = [(e.description, e.specialization.describe()) for e in self._cache.entries()]
        return self.monitor.explain(cached, self._fallback.describe())
