"""Lets JAX's C++ dispatcher find and run our executables: a hit visits no leaf in Python."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from specjit._dispatch.fast_path_keys import FastPathKeys
from specjit._dispatch.lru import Entry, SpecializationCache
from specjit._jax import cpp_dispatch, modes
from specjit._keys.literals import freeze
from specjit._keys.signature import Call, ParameterMap, check_trees
from specjit._strategies.specialization import FastCall, GuardFailure

MAX_HOST_CHECKS = 32

StaticKey = frozenset[tuple[tuple[Any, ...], frozenset[int]]]
"""The statics' keys and the buckets that need a passed check. A frozenset remembers its hash."""
HostChecks = tuple[Callable[[Sequence[Any]], bool], ...]


def static_key(statics: tuple[Any, ...], padded: frozenset[int] = frozenset()) -> StaticKey:
    return frozenset([((jax.default_prng_impl.value, *map(freeze, statics)), padded)])


def _with_host_checks(route: Callable[..., Any], checks: HostChecks) -> Callable[..., Any]:
    flatten = jax.tree_util.default_registry.flatten

    def checked(key: StaticKey, *dynamics: Any) -> Any:
        leaves, _ = flatten(dynamics)
        return route((key, *[holds(leaves) for holds in checks]), *dynamics)

    return checked


def _with_tree_check(route: Callable[..., Any], parameters: ParameterMap) -> Callable[..., Any]:
    def checked(key: StaticKey, *dynamics: Any) -> Any:
        check_trees(parameters, dynamics)
        return route(key, *dynamics)

    return checked


def _in_python(parameters: ParameterMap, key: StaticKey, *dynamics: Any) -> tuple[None, Call]:
    ((static_keys, _),) = key
    return None, Call(parameters, static_keys, dynamics)


class FastPath:
    """`route(static_key, *dynamics)` gives (result, None) on a hit, else (None, the `Call`)."""

    route: Callable[..., Any]

    def __init__(
        self,
        name: str,
        parameters: ParameterMap,
        table: SpecializationCache,
        maxsize: int | None,
        clock: Iterator[int],
    ) -> None:
        self.name, self.parameters, self.table, self._clock = name, parameters, table, clock
        # One signature takes several rows in C++, which tells host arrays from device arrays.
        self._capacity = min(8 * (maxsize or 1 << 16) + 256, 1 << 20)
        self._in_cpp = False
        self.has_met_bad_tree = False
        self._keys = FastPathKeys()
        self.reroute()

    def reroute(self, has_shortcut: bool = False) -> None:
        """Start C++ on an empty table: it cannot drop one row, nor learn one that it has missed.

        Rows come back as they are used, at the cost of one call through Python each.
        """
        self._in_cpp |= has_shortcut
        route: Callable[..., Any] = functools.partial(_in_python, self.parameters)
        if self._in_cpp:
            every = (entry.specialization.host_checks for entry in self.table.entries())
            checks, keys = (
                tuple(frozenset().union(*every))[:MAX_HOST_CHECKS],
                self._keys,
            )
            # A weak reference, so that dropping the function frees its executables at once.
            on_miss = functools.partial(
                FastPath._on_cpp_miss, weakref.proxy(self), keys.version, checks
            )
            route = cpp_dispatch.cpp_dispatcher(self.name, on_miss, keys.registry, self._capacity)
            route = _with_host_checks(route, checks) if checks else route
        if self.has_met_bad_tree or not self.table.has_entries():  # Too slow for every call.
            route = _with_tree_check(route, self.parameters)
        self.route = route

    def _on_cpp_miss(
        self, version: int, checks: HostChecks, key: Any, *dynamics: Any
    ) -> tuple[Any, Any, bool]:
        ((static_keys, padded),) = key[0] if checks else key
        call = Call(self.parameters, static_keys, dynamics)
        entry = self.table.get(call.signature)
        if entry is None or not entry.specialization.has_fast_calls or modes.running_plain():
            return (None, call), None, False
        shortcut = entry.specialization.fast_call(call)
        if shortcut is None or shortcut.host_check not in (None, *checks):
            return (None, call), None, False
        if not padded.issubset(shortcut.padding_checked):
            return (None, call), None, False
        if not self._keys.register(call, [call.leaves[i] for i in shortcut.built_in]):
            return (None, call), None, False
        if version != self._keys.version:  # The row that C++ has opened says too little.
            self.reroute()
            return (None, call), None, False
        try:
            return *self._run_and_shorten(entry, shortcut, call), False
        except BaseException:
            self.reroute()  # C++ would never ask about this call again.
            raise

    def _run_and_shorten(self, entry: Entry, shortcut: FastCall, call: Call) -> tuple[Any, Any]:
        positions = call.array_positions()
        taken = [i not in shortcut.built_in for i in positions]
        offered = [call.leaves[i] for i in positions]
        run = cpp_dispatch.run(shortcut.compiled, offered, taken)
        arrays = run.outputs
        # Each step of this counts a hit and stamps the entry, and runs no Python code.
        ticks = map(entry.last_hit.append, self._clock)
        result = cpp_dispatch.Deferred(shortcut.finish, arrays)
        if shortcut.tree is not None:
            result = shortcut.tree.unflatten(arrays)
        row = cpp_dispatch.make_row(run, (result, cpp_dispatch.Tick(ticks)))
        try:
            return (shortcut.finish(arrays), next(ticks)), row
        except GuardFailure as wrong:
            call.guard_failure = wrong.with_traceback(None)
            return (None, call), row
