"""Lets JAX's C++ dispatcher find and run our executables: a hit visits no leaf in Python."""

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from specjit._cache.dispatch.fast_path_keys import FastPathKeys, Float
from specjit._cache.dispatch.lru import Entry, SpecializationCache
from specjit._cache.dispatch.specialization import GuardFailure, Specialization
from specjit._cache.dispatch.worlds import Worlds
from specjit._cache.miss.program import FastCall, FastPrologue
from specjit._ground.errors import NotATreeError, UnkeyableError
from specjit._ground.facts import recorder
from specjit._ground.facts.sources import Roots
from specjit._ground.jax_api import context, cpp_dispatch, trees
from specjit._ground.python import cleanup
from specjit._ground.signatures.signature import Call, ParameterMap, check_trees, key_statics

MAX_PROLOGUES = 32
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


_WITH_PYTHON = """
def route(key, token, lifted, roots):
    {prologues}
    result, outcome = in_cpp(key, token, (lifted, {inputs}), {dynamics})
    if type(outcome) is not tuple:
        return result, outcome
    finish, number, _ = outcome
    return finish(result, roots, ({computed}(),)[number], ()), None
"""


def _with_python(in_cpp: Route, prologues: Sequence[FastPrologue], dynamics: range) -> Route:
    """Runs every prologue, since only C++ can tell which is the call's, and then the epilogue.

    For a program that needs this, C++ gives its arrays, and as the outcome its epilogue, the number
    of its prologue, and a tick. `dynamics` are their positions among the roots.
    """
    numbered = list(enumerate(prologues))
    leaf = "Float(v) if type(v := computed{}[{}]) is float else v, "
    inputs = (
        "".join(leaf.format(n, at) for at in range(len(each.prologue.inputs)))
        for n, each in numbered
    )
    text = _WITH_PYTHON.format(
        prologues="; ".join(f"computed{n} = prologue{n}(roots)" for n, _ in numbered),
        inputs="".join(f"computed{n} and ({some}), " for n, some in enumerate(inputs)),
        computed="".join(f"computed{n}, " for n, _ in numbered),
        dynamics=", ".join(f"roots[{at}]" for at in dynamics),
    )
    names: dict[str, Any] = {f"prologue{n}": each.function() for n, each in numbered}
    names.update(in_cpp=in_cpp, Float=Float)
    exec(compile(text, f"{__file__}:generated", "exec"), names)
    return names.pop("route")  # type: ignore[no-any-return]


def _with_tree_check(route: Route, parameters: ParameterMap) -> Route:
    def checked(key: StaticKey, world: int, lifted: object, roots: Roots) -> Any:
        check_trees(parameters, roots[1 + len(parameters.static_names) :])
        return route(key, world, lifted, roots)

    return checked


def _from_roots(route: Route, first: int) -> Route:
    return lambda key, world, lifted, roots: route(key, world, lifted, *roots[first:])


def _in_python(
    parameters: ParameterMap, key: StaticKey, world: int, lifted: object, *dynamics: Any
) -> tuple[None, Call]:
    ((static_keys, _),) = key
    return None, Call.of(parameters, (), dynamics, static_keys=static_keys)


class FastPath:
    """Each route gives (result, None) on a hit. Otherwise the second item is for
    `Dispatcher.resume`: usually the `Call`, without statics."""

    direct: Route | None
    """`direct(static_key, world's token, world's arrays, *dynamics)`, unless a call needs more."""
    route: Route
    """The same, with the roots in place of the dynamics."""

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
        direct: Route = functools.partial(_in_python, self._parameters)
        first, prologues = 1 + len(self._parameters.static_names), None
        if any(specialization.has_fast_calls for specialization in held):
            prologues = tuple({prologue for each in held for prologue in each.prologues})[
                :MAX_PROLOGUES
            ]
            try:
                direct = self._in_cpp(prologues)
            except cpp_dispatch.CHANGED as error:
                prologues = ()
                cpp_dispatch.give_up(error)
        end = first + len(self._parameters.dynamic_names)
        route = (
            _with_python(direct, [*filter(None, prologues)], range(first, end))
            if prologues
            else _from_roots(direct, first)
        )
        # Walking the trees in Python is too slow for hits.
        if checks_trees := self._has_met_bad_tree or not held:
            route = _with_tree_check(route, self._parameters)
        self.route, self._prologues = route, prologues
        self.direct = None if prologues or checks_trees else direct

    def can_serve(self, new: Specialization) -> bool:
        """Whether the table, as it is, can learn the calls of a new specialization."""
        if not new.has_fast_calls:
            return True
        return self._prologues is not None and new.prologues.issubset(self._prologues)

    def _in_cpp(self, prologues: tuple[FastPrologue | None, ...]) -> Route:
        takes_bools = bool(self._parameters.with_bool_inputs)
        if (keys := self._keys) is None or keys.takes_bools != takes_bools:
            keys = self._keys = FastPathKeys(takes_bools)
        # A weak reference, so that dropping the function frees its executables at once.
        on_miss = functools.partial(FastPath._on_miss, weakref.proxy(self), keys.version, prologues)
        return cpp_dispatch.cpp_dispatcher(self._name, on_miss, keys.registry, self._capacity)

    def call(
        self, key: StaticKey, statics: tuple[object, ...], dynamics: tuple[object, ...]
    ) -> tuple[Any, Any]:
        """`route`, with `recover` for its errors. The binder has the same steps inline."""
        try:
            world, lifted = self.worlds.search(
                roots := (self._parameters.function, *statics, *dynamics)
            )
            return self.route(key, world.token, lifted, roots)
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
        prologues: tuple[FastPrologue | None, ...],
        key: StaticKey,
        token: int,
        given: tuple[Any, ...],
        *dynamics: Any,
    ) -> tuple[Any, Any, bool]:
        ((static_keys, padded),) = key
        lifted, *inputs = given if prologues else (given,)
        computed = dict(zip(filter(None, prologues), inputs, strict=True))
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
        allowed = {each.prologue for each, values in computed.items() if values is not None}
        fast = (
            entry.specialization.fast_call(call, allowed)
            if entry.specialization.has_fast_calls
            else None
        )
        if fast is None or (fast.needs_roots and fast.prologue not in prologues):
            return in_python
        if not world.implies(entry.specialization.facts):  # It has just gained a path.
            return in_python
        built_in = [call.leaves[i] for i in fast.spec.literals]
        if not padded.issubset(fast.padding_checked):
            return for_now
        try:
            if not keys.register(call, built_in, jax.tree.leaves(given)):
                return in_python
            if version != keys.version:  # C++ has keyed this call by too little.
                self.reset()
                return in_python
            offered = [
                (array, at in fast.spec.lifted)
                for at, array in zip(world.facts.inputs, lifted, strict=True)
            ]
            offered += [
                (value, each == fast.prologue)
                for each, some in computed.items()
                for value in some or ()
            ]
            offered += [(call.leaves[i], i in fast.spec.inputs) for i in keys.positions_in(call)]
            number = [*computed].index(fast.prologue) if fast.prologue else -1
            return *self._run_and_make_row(entry, fast, offered, number), False
        except BaseException:
            cleanup.release_short_locks()
            self.reset()  # C++ would never ask about this call again.
            raise

    def _run_and_make_row(
        self, entry: Entry, fast: FastCall, offered: list[tuple[Any, bool]], prologue: int
    ) -> tuple[Any, Any]:
        """`offered` has each array that C++ gets, and whether the program takes it."""
        run = cpp_dispatch.run(
            fast.compiled, [array for array, _ in offered], [flag for _, flag in offered]
        )
        # Each step of this counts a hit and stamps the entry, and runs no Python code.
        ticks = map(entry.last_hit.append, self._clock)
        finish, epilogue = fast.finish, fast.spec.epilogue
        if fast.needs_roots:
            outcomes = zip(
                itertools.repeat(finish), itertools.repeat(prologue), ticks, strict=False
            )
            row = cpp_dispatch.make_row(run, (run.outputs, cpp_dispatch.Tick(outcomes)))
            return (run.outputs, next(outcomes)), row
        build: Callable[[Any], Any] = lambda arrays: finish(arrays, (), (), ())  # noqa: E731
        result = cpp_dispatch.Deferred(build, run.outputs)
        if epilogue.only_unflattens and not (fast.spec.guards or epilogue.shapes):
            result = epilogue.tree.unflatten(run.outputs)
            if jax.tree.structure(result) != epilogue.tree:  # C++ would sort its dicts.
                result = cpp_dispatch.Deferred(epilogue.tree.unflatten, run.outputs)
        row = cpp_dispatch.make_row(run, (result, cpp_dispatch.Tick(ticks)))
        try:
            return (build(run.outputs), next(ticks)), row
        except GuardFailure as failed:
            return (None, failed.with_traceback(None)), row
