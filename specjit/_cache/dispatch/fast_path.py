"""Lets JAX's C++ dispatcher find and run our executables: a hit visits no leaf in Python."""

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from specjit._cache.dispatch.fast_path_keys import FastPathKeys
from specjit._cache.dispatch.lru import Entry, SpecializationCache
from specjit._cache.dispatch.specialization import GuardFailure, Specialization
from specjit._cache.dispatch.worlds import Worlds
from specjit._cache.miss.program import FastCall, LeafCheck
from specjit._ground.errors import NotATreeError, UnkeyableError
from specjit._ground.facts import recorder
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import context, cpp_dispatch, trees
from specjit._ground.python import cleanup
from specjit._ground.signatures.signature import Call, ParameterMap, check_trees, key_statics

MAX_HOST_CHECKS = 32
OUT_OF_STACK = (RecursionError, SystemError)
"""What JAX's flatten raises for a cycle."""
_DONATED_AND_USED = re.compile("Attempt to (donate|use) a buffer")
_XlaError = jax.errors.JaxRuntimeError
RECOVERABLE = (UnkeyableError, ValueError, context.NanError, GuardFailure, _XlaError)

StaticKey = frozenset[tuple[tuple[Any, ...], frozenset[int]]]
"""The statics' keys and the buckets that need a passed check. A frozenset remembers its hash."""
Route = Callable[..., tuple[Any, Any]]


def static_key(statics: tuple[object, ...], padded: frozenset[int] = frozenset()) -> StaticKey:
    return frozenset([(key_statics(statics), padded)])


def _with_host_checks(route: Route, checks: tuple[LeafCheck, ...]) -> Route:
    flatten = jax.tree_util.default_registry.flatten

    def checked(key: StaticKey, world: int, lifted: object, *dynamics: Any) -> Any:
        leaves, _ = flatten(dynamics)
        return route((key, *[holds(leaves) for holds in checks]), world, lifted, *dynamics)

    return checked


def _with_tree_check(route: Route, parameters: ParameterMap) -> Route:
    def checked(key: StaticKey, world: int, lifted: object, *dynamics: Any) -> Any:
        check_trees(parameters, dynamics)
        return route(key, world, lifted, *dynamics)

    return checked


def _in_python(
    parameters: ParameterMap, key: StaticKey, world: int, lifted: object, *dynamics: Any
) -> tuple[None, Call]:
    ((static_keys, _),) = key
    return None, Call.of(parameters, (), dynamics, static_keys=static_keys)


class FastPath:
    route: Route
    """`route(static_key, world's token, world's arrays, *dynamics)` gives (result, None) on a hit.
    Otherwise the second item is for `Dispatcher.resume`: usually the `Call`, without statics."""

    def __init__(
        self, name: str, parameters: ParameterMap, cache: SpecializationCache, clock: Iterator[int]
    ) -> None:
        self._name, self._parameters, self._cache, self._clock = name, parameters, cache, clock
        # One signature takes several rows in C++, which tells host arrays from device arrays.
        self._capacity = min(8 * (cache.maxsize or 1 << 16) + 256, 1 << 20)
        self.worlds = Worlds()
        self._has_met_bad_tree = False
        self._keys: FastPathKeys | None = None
        self.reset()

    def reset(self) -> None:
        """Start C++ on an empty table: it cannot drop one row, nor replace one.

        Rows come back as they are used, at the cost of one call through Python each.
        """
        held = [entry.specialization for entry in self._cache.entries()]
        route: Route = functools.partial(_in_python, self._parameters)
        checks = None
        if any(specialization.has_fast_calls for specialization in held):
            checks = tuple({check for each in held for check in each.host_checks})[:MAX_HOST_CHECKS]
            try:
                route = self._in_cpp(checks)
            except cpp_dispatch.CHANGED as error:
                cpp_dispatch.give_up(error)
        if self._has_met_bad_tree or not held:  # Walking the trees in Python is too slow for hits.
            route = _with_tree_check(route, self._parameters)
        self.route, self._checks = route, checks

    def can_serve(self, new: Specialization) -> bool:
        """Whether the table, as it is, can learn the calls of a new specialization."""
        if not new.has_fast_calls:
            return True
        return self._checks is not None and new.host_checks.issubset(self._checks)

    def _in_cpp(self, checks: tuple[LeafCheck, ...]) -> Route:
        keys = self._keys = self._keys or FastPathKeys()
        # A weak reference, so that dropping the function frees its executables at once.
        on_miss = functools.partial(FastPath._on_miss, weakref.proxy(self), keys.version, checks)
        route = cpp_dispatch.cpp_dispatcher(self._name, on_miss, keys.registry, self._capacity)
        return _with_host_checks(route, checks) if checks else route

    def call(
        self, key: StaticKey, statics: tuple[object, ...], dynamics: tuple[object, ...]
    ) -> tuple[Any, Any]:
        """`route`, with `recover` for its errors. The binder has the same steps inline."""
        try:
            world, lifted = self.worlds.search((self._parameters.function, *statics, *dynamics))
            return self.route(key, world.token, lifted, *dynamics)
        except OUT_OF_STACK as error:
            for _ in 1, 2, 3:  # The levels that it takes to reach `restore_recursion_levels`.
                trees.leave_recursive_call()
            return None, self.recover(error, dynamics)
        except RECOVERABLE as error:
            return None, self.recover(error, dynamics)

    def recover(self, error: Exception, dynamics: tuple[object, ...]) -> Exception:
        """What to resume with after `route` has raised. Raises if the error is final."""
        # A lifted array may also be a donated argument. Nothing has run, and Python will copy it.
        if isinstance(error, _XlaError | ValueError) and _DONATED_AND_USED.search(str(error)):
            self.reset()
            return error.with_traceback(None)
        if isinstance(error, _XlaError):
            raise error
        if isinstance(error, (*OUT_OF_STACK, ValueError)) and type(error) is not NotATreeError:
            if not isinstance(error, ValueError):
                trees.restore_recursion_levels()
            try:
                check_trees(self._parameters, dynamics)
            except (NotATreeError, UnkeyableError) as cause:
                error = cause
            else:
                raise error
            self._has_met_bad_tree = True
            self.reset()
        return error.with_traceback(None)

    def _on_miss(
        self,
        version: int,
        checks: tuple[LeafCheck, ...],
        key: Any,
        token: int,
        lifted: tuple[Any, ...],
        *dynamics: Any,
    ) -> tuple[Any, Any, bool]:
        ((static_keys, padded),) = key[0] if checks else key
        call = Call.of(self._parameters, (), dynamics, static_keys=static_keys)
        world, keys = self.worlds.with_token(token), self._keys
        alike = self._cache.with_signature(call.signature)
        entry = next((each for each in alike if world.implies(each.specialization.facts)), None)
        # With the third item, C++ forgets that it asked. Otherwise it never makes a row for this.
        in_python, for_now = ((None, call), None, False), ((None, call), None, True)
        if entry is None or keys is None or world.token != token:
            return for_now
        if context.running_plain() or recorder.active():  # An outer trace has to see this hit.
            return in_python
        fast = entry.specialization.fast_call(call) if entry.specialization.has_fast_calls else None
        if fast is None or fast.host_check not in (None, *checks):
            return in_python
        if not world.implies(entry.specialization.facts):  # It has just gained a path.
            return in_python
        built_in = [call.leaves[i] for i in fast.built_in]
        if not padded.issubset(fast.padding_checked):
            return for_now
        try:
            if not keys.register(call, built_in, lifted):
                return in_python
            if version != keys.version:  # C++ has keyed this call by too little.
                self.reset()
                return in_python
            offered = dict(zip(world.facts.inputs, lifted, strict=True))
            return *self._run_and_make_row(entry, fast, call, offered), False
        except BaseException:
            cleanup.release_short_locks()
            self.reset()  # C++ would never ask about this call again.
            raise

    def _run_and_make_row(
        self, entry: Entry, fast: FastCall, call: Call, lifted: dict[Source, Any]
    ) -> tuple[Any, Any]:
        positions = call.array_positions()
        offered = [*lifted.values(), *(call.leaves[i] for i in positions)]
        taken = [
            *map(set(fast.lifted).__contains__, lifted),
            *(i not in fast.built_in for i in positions),
        ]
        run = cpp_dispatch.run(fast.compiled, offered, taken)
        # Each step of this counts a hit and stamps the entry, and runs no Python code.
        ticks = map(entry.last_hit.append, self._clock)
        result = cpp_dispatch.Deferred(fast.finish, run.outputs)
        if fast.tree is not None:
            result = fast.tree.unflatten(run.outputs)
        row = cpp_dispatch.make_row(run, (result, cpp_dispatch.Tick(ticks)))
        try:
            return (fast.finish(run.outputs), next(ticks)), row
        except GuardFailure as failed:
            return (None, failed.with_traceback(None)), row
