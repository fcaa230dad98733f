"""Finds or builds the specialization for each call of one function."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import jax.extend.backend

from specjit._compile.options import Options
from specjit._dispatch.binder import HANDLED, OUT_OF_STACK
from specjit._dispatch.fast_path import FastPath, static_key
from specjit._dispatch.lru import SpecializationCache
from specjit._dispatch.parameters import Parameters
from specjit._errors import FallbackWarning, NotATreeError, UnkeyableError, warn
from specjit._jax import context, modes, recursion
from specjit._keys.describe import describe, summary
from specjit._keys.signature import Call, Signature, check_trees
from specjit._observe.history import History, Miss
from specjit._observe.stats import Counters
from specjit._strategies.builder import Builder
from specjit._strategies.specialization import GuardFailure, Selection, Specialization


class Padded(Protocol):
    """A call that buckets have padded."""

    checked_buckets: frozenset[int]
    """Those that added padding, and ask for the check."""

    def run(self, selection: Selection, call: Call) -> Any: ...

    def unpadded(self) -> tuple[Any, ...]:
        """The dynamics to call the plain function with. Its result will not be trimmed."""


def _runner(
    specialization: Specialization, call: Call, padded: Padded | None
) -> Callable[[Call], Any]:
    selection = specialization.select(call)
    return selection.run if padded is None else functools.partial(padded.run, selection)


class _Flight:
    """A miss in progress, which other threads with the same signature wait for."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.specialization: Specialization | None = None


class Dispatcher(FastPath):
    def __init__(
        self, name: str, function: Callable[..., Any], parameters: Parameters, options: Options
    ) -> None:
        self.counters = Counters(name, self)
        self.options = options
        self.builder = Builder(name, function, options, self.counters)
        self._history = History(name, options.maxsize, parameters.dynamic_names)
        self._flights: dict[Signature, _Flight] = {}
        table = SpecializationCache(options.maxsize, self.counters)
        super().__init__(name, parameters, table, options.maxsize, self.counters.clock)
        self._not_a_tree = ""
        jax.extend.backend.register_backend_cache(self, f"specjit {name}")

    def dispatch(self, statics: tuple[Any, ...], dynamics: tuple[Any, ...], padded: Padded) -> Any:
        """What the generated caller does, for arguments that are bound and padded already."""
        try:
            result, outcome = self.route(static_key(statics, padded.checked_buckets), *dynamics)
            if outcome is None:
                return result
        except OUT_OF_STACK as error:
            recursion.leave_recursive_call()
            recursion.leave_recursive_call()
            outcome = self.recover(error, dynamics)
        except HANDLED as error:
            outcome = self.recover(error, dynamics)
        return self.resume(outcome, statics, dynamics, padded)

    def recover(self, error: Exception, dynamics: tuple[Any, ...]) -> Exception:
        """The outcome to resume with after the router raised. Raises if the error is final."""
        if isinstance(error, (*OUT_OF_STACK, ValueError)) and type(error) is not NotATreeError:
            if not isinstance(error, ValueError):
                recursion.restore_recursion_levels()
            try:
                check_trees(self.parameters, dynamics)
            except (NotATreeError, UnkeyableError) as cause:
                error = cause
            else:
                raise error
            self.has_met_bad_tree = True
            self.reroute()
        return error.with_traceback(None)

    def resume(
        self,
        outcome: Any,
        statics: tuple[Any, ...],
        dynamics: tuple[Any, ...],
        padded: Padded | None = None,
    ) -> Any:
        """Finish a call that the router handed back, or that raised there."""
        if modes.running_plain():
            return self.run_plain(statics, dynamics)
        if type(outcome) is NotATreeError:
            dynamics = padded.unpadded() if padded else dynamics
            return self._run_without_signature(outcome, statics, dynamics)
        if isinstance(outcome, UnkeyableError):
            check_trees(self.parameters, dynamics)
        call = outcome if type(outcome) is Call else Call.of(self.parameters, statics, dynamics)
        call.statics = statics
        if type(outcome) is GuardFailure:
            call.guard_failure = outcome
        entry = self.table.get(call.signature)
        if isinstance(outcome, context.NanError) and not (
            entry and entry.specialization.is_guarded
        ):
            return self._locate_nan(statics, dynamics)
        if entry and entry.specialization.is_stale(call):
            self.table.remove([entry])
            self.reroute()
            entry = None
        try:
            if entry is None:
                return self._miss(call, True, padded)
            entry.last_hit.append(self.counters.hit())
            result = _runner(entry.specialization, call, padded)(call)
            if entry.revision != entry.specialization.revision:
                entry.revision = entry.specialization.revision
                self.reroute(has_shortcut=True)
            return result
        except context.NanError:
            pass
        return self._locate_nan(statics, dynamics)

    def _run_without_signature(
        self, error: NotATreeError, statics: tuple[Any, ...], dynamics: tuple[Any, ...]
    ) -> Any:
        if not self.options.fallback or self.options.generated:
            raise NotATreeError(f"{self.name} cannot be compiled: {error}.")
        result = self.run_plain(statics, dynamics)
        self.counters.add(misses=1, fallbacks=1)
        if not self._not_a_tree:
            self._not_a_tree = f"Some calls run eagerly and are not cached: {error}."
            warn(f"{self.name} runs eagerly: {error}.", FallbackWarning)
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

    def precompile(self, call: Call) -> None:
        if entry := self.table.get(call.signature):
            entry.specialization.prepare(call)
        else:
            self._miss(call, False)

    def _miss(self, call: Call, run: bool, padded: Padded | None = None) -> Any:
        if modes.is_disabled():
            return self.run_plain(call.statics, call.dynamics) if run else None
        if run and (eager := self.builder.for_changing_literals(call)):
            self.counters.add(misses=1)
            return _runner(eager, call, padded)(call)
        signature, new_flight = call.signature, _Flight()
        flight = self._flights.setdefault(signature, new_flight)
        unproven = None
        try:
            with flight.lock:
                entry = self.table.get(signature)
                specialization = entry.specialization if entry else flight.specialization
                if specialization is None or specialization.is_stale(call):
                    self.counters.add(misses=run)
                    miss = self._history.missed(signature, describe(call), self.table.entries())
                    specialization = flight.specialization = self.builder.build(call, miss.why)
                    unproven = None if specialization.keep else miss
                    self._admit(call, specialization, miss, compiled=True)
                elif run:
                    self.counters.hit()
            return (
                _runner(specialization, call, padded)(call) if run else specialization.prepare(call)
            )
        finally:
            if unproven is not None and flight.specialization is not None:
                self._admit(call, flight.specialization, unproven, compiled=False)
            if flight is new_flight:
                del self._flights[signature]

    def _admit(
        self, call: Call, specialization: Specialization, miss: Miss, compiled: bool
    ) -> None:
        if not specialization.keep:
            return
        if evicted := self.table.add(call.signature, specialization, miss.description):
            self._history.evicted(evicted.signature)
        if evicted or specialization.has_fast_calls or self.counters.size == 1:
            self.reroute(specialization.has_fast_calls)
        self._history.record(miss, compiled, specialization.result_shapes)

    def cache_clear(self) -> None:
        """Free every specialization. `jax.clear_caches()` calls this."""
        self.table.remove(self.table.entries())
        self.reroute()
        self.builder.forget()

    def clear(self) -> None:
        self.cache_clear()
        self.builder.records.forget()
        self._not_a_tree = ""
        self._history = History(self.name, self.options.maxsize, self.parameters.dynamic_names)
        self.counters.reset()

    def explain(self) -> str:
        entries = self.table.entries()
        count = f"{len(entries)} signature" + "s" * (len(entries) != 1)
        lines = [f"{self.name}: {count} (maxsize={self.options.maxsize})"]
        for entry in entries:
            how = "\n".join(entry.specialization.describe())
            lines += [f"  {summary(entry.description)}", *(f"    {x}" for x in how.splitlines())]
        lines += [f"  {line}" for line in (*self.builder.describe(), self._not_a_tree) if line]
        if misses := list(self._history.recent):
            lines += ["Recent misses:", *(f"  {miss.why}" for miss in misses)]
        return "\n".join(lines)
