"""Keeps programs with the plain function, so that a new wrapper or an equal tree finds them."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Collection, Hashable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import cachetools
import jax
import jax.extend.backend
from jax.stages import Compiled, Lowered

from specjit._cache.miss.lowering import lowered_key
from specjit._cache.miss.machine_code import CodeOrigin
from specjit._cache.miss.program import Program
from specjit._cache.store import location
from specjit._compiler.trace.held import changing_places
from specjit._compiler.trace.trace import Options, Trace
from specjit._compiler.trace.variants import Variant, literal_values, variant_of
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import cluster, trees
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import freeze, is_frozen
from specjit._ground.python import cleanup
from specjit._ground.signatures.metadata import number_types
from specjit._ground.signatures.signature import Call

CAPACITY = 128
"""Programs for one plain function, whatever its wrappers' `maxsize`."""


class _Item(NamedTuple):
    key: tuple[Hashable, ...]
    literals: Hashable
    program: Program
    sources: tuple[int | None, ...] | None
    """For each node of the result's tree, the node of the arguments' that has its metadata.
    None if some metadata is neither plain nor one of those."""


class _Shelves:
    """By the id of each owner, which is held weakly."""

    def __init__(self) -> None:
        self.lock = cleanup.short_lock()
        self.by_owner: dict[int, cachetools.LRUCache[int, _Item]] = {}
        self.executables: weakref.WeakValueDictionary[Hashable, Any]
        self.executables = weakref.WeakValueDictionary()
        """By what was lowered, each executable that some program has."""
        self.origins: weakref.WeakKeyDictionary[Any, CodeOrigin] = weakref.WeakKeyDictionary()
        jax.extend.backend.register_backend_cache(self, "specjit programs")

    def of(self, owner: object) -> cachetools.LRUCache[int, _Item]:
        if id(owner) not in self.by_owner:
            weakref.finalize(owner, self.by_owner.pop, id(owner), None)
            self.by_owner[id(owner)] = cachetools.LRUCache(CAPACITY)
        return self.by_owner[id(owner)]

    def cache_clear(self) -> None:
        """`jax.clear_caches()` calls this."""
        with self.lock:
            for shelf in tuple(self.by_owner.values()):
                shelf.clear()
            self.executables.clear()


_shelves = _Shelves()


def _owners(function: object) -> tuple[Any, Any]:
    """What is the same when a callable is made again, and what holds its own arrays."""
    if isinstance(function, functools.partial):
        return _owners(function.func)[0], function
    if isinstance(function, MethodType):
        return function.__func__, function.__self__
    is_wrapper = hasattr(function, "__wrapped__") and not jax.tree_util.is_tree_node(type(function))
    is_code = isinstance(function, FunctionType | type) or is_wrapper
    return function if is_code else type(function), function


def _nodes(tree: Any) -> Iterator[Any]:
    yield tree
    for child in tree.children():
        yield from _nodes(child)


def _is_plain(data: Any) -> bool:
    return (
        data is None or data[0] in (dict, list, tuple) or data[1] is data[0] or is_frozen(data[1])
    )


def _metadata_sources(result: object, arguments: object) -> tuple[int | None, ...] | None:
    given = [(i, d) for i, n in enumerate(_nodes(arguments)) if not _is_plain(d := n.node_data())]
    sources: list[int | None] = []
    for data in (node.node_data() for node in _nodes(result)):
        if _is_plain(data):
            sources.append(None)
            continue
        equal = (
            i for i, other in given if other == data and number_types(other) == number_types(data)
        )
        if (source := next(equal, None)) is None:
            return None
        sources.append(source)
    return tuple(sources)


def _rebuilt(tree: Any, sources: Iterator[int | None], given: list[Any]) -> Any:
    source = next(sources)
    children = [_rebuilt(child, sources, given) for child in tree.children()]
    return trees.tree_node((tree if source is None else given[source]).node_data(), children)


class Shelf:
    """Keeps nothing. It is for `specjit.lax`, which has no later wrappers."""

    def find(self, call: Call, held: Collection[Variant]) -> list[Program]:
        """The programs for this call that are not `held`."""
        return []

    def add(self, program: Program, call: Call) -> None:
        pass

    def executable_key(self, lowered: Lowered, trace: Trace, call: Call) -> Hashable | None:
        """Equal for two traces only if one executable does for both."""
        return None


def executable_for(key: Hashable | None) -> tuple[Any, CodeOrigin] | None:
    executable = _shelves.executables.get(key)
    return executable and (executable, _shelves.origins[executable]._replace(is_loaded=False))


def add_executable(key: Hashable | None, executable: Compiled, origin: CodeOrigin) -> None:
    if key is not None:
        _shelves.origins[executable] = origin
        _shelves.executables[key] = executable


class FunctionShelf(Shelf):
    def __init__(self, function: object, options: Options) -> None:
        self._code, self._holder = _owners(function)
        self._options = options
        self._has_stored = False

    @functools.cached_property
    def _options_key(self) -> Hashable:
        return freeze((self._options.keyed, self._options.fallback, self._options.persist))

    def _key(self, call: Call) -> tuple[Hashable, ...]:
        """Equal for trees whose metadata was built again, as an optimizer's functions are."""
        names = call.parameters.static_names, call.parameters.dynamic_names
        tree = call.signature.tree
        is_plain = all(_is_plain(node.node_data()) for node in _nodes(tree))
        signature = call.signature._replace(tree=tree if is_plain else freeze(tree), hosts=())
        return self._options_key, self._location(), names, signature

    def _location(self) -> location.Location | None:
        return location.current() if self._options.persist else None

    def _items(self) -> list[tuple[Any, _Item]]:
        with _shelves.lock:
            owners = {id(self._code), id(self._holder)} & _shelves.by_owner.keys()
            shelves = [_shelves.by_owner[number] for number in owners]
            return [(shelf, item) for shelf in shelves for item in reversed([*shelf.values()])]

    def add(self, program: Program, call: Call) -> None:
        self._has_stored |= bool(program.storage.key)
        if not program.can_outlive_its_function:
            return
        spec = program.spec
        try:
            sources = _metadata_sources(spec.epilogue.tree, call.signature.tree)
            item = _Item(self._key(call), literal_values(call, spec.literals), program, sources)
            owner = self._holder if program.holds_arrays else self._code
            with _shelves.lock:
                _shelves.of(owner)[id(program)] = item
        except (UnkeyableError, TypeError, ValueError):  # No weak reference, or no comparison.
            pass

    def find(self, call: Call, held: Collection[Variant]) -> list[Program]:
        # A new wrapper takes what is stored from the store, which thereby learns that it is used.
        # Ranks must all go the same way, whichever of them could store.
        stored_too = self._has_stored or cluster.is_job()
        try:
            key = (items := self._items()) and self._key(call)
        except UnkeyableError:
            return []
        found: dict[Variant, Program] = {}
        for _, (other, literals, kept, sources) in items:
            if other != key or sources is None or not (program := kept.for_kinds_of(call)):
                continue
            if (variant := variant_of(program.spec)) in held or variant in found:
                continue
            is_wanted = stored_too or not program.storage.key
            is_right = is_wanted and literals == literal_values(call, program.spec.literals)
            if is_right and program.facts.hold(call.roots) and not program.is_stale(call):
                found[variant] = _for_tree(program, sources, call)
        return list(found.values())

    def changed_places(self, call: Call) -> set[Source]:
        """Where the latest program for this signature had other arrays or numbers than the call."""
        signature = call.signature._replace(hosts=())
        alike = (item for _, item in self._items() if item.key[-1] == signature)
        if (latest := next(alike, None)) is None:
            return set()
        failures = latest.program.facts.failures(call.roots)
        return {*latest.program.facts.changing, *changing_places(failures)}

    def remove(self, programs: Collection[Program] | None = None) -> None:
        """Take these off, or all that were built with our options."""
        doomed = {id(program.executable) for program in programs or ()}
        for shelf, item in self._items():
            is_ours = programs is None and item.key[0] == self._options_key
            if is_ours or id(item.program.executable) in doomed:
                with _shelves.lock:
                    shelf.pop(id(item.program), None)

    def executable_key(self, lowered: Lowered, trace: Trace, call: Call) -> Hashable | None:
        key = lowered_key(lowered, trace, call)
        return key and (kinds.identity(self._code), self._options_key, self._location(), key)


def _for_tree(program: Program, sources: tuple[int | None, ...], call: Call) -> Program:
    """The result gets its metadata from this call's arguments, as from the plain function."""
    if not any(source is not None for source in sources):
        return program
    epilogue, program = program.spec.epilogue, copy.copy(program)
    tree = _rebuilt(epilogue.tree, iter(sources), [*_nodes(call.signature.tree)])
    program.spec = dataclasses.replace(
        program.spec, epilogue=dataclasses.replace(epilogue, tree=tree)
    )
    return program
