"""Turns each value that is handed to a trace into facts, as few as its kind allows.

What a trace does with a list or an array cannot be seen, so those count whole. An object is
watched, and only the attributes that are read count. A function's globals and closure wait until
the code that uses them is reached.
"""

import collections
import contextvars
import enum
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts import hazards, hooks
from specjit._ground.facts.checks import is_scalar
from specjit._ground.facts.facts import FactsBuilder, Role
from specjit._ground.facts.hazards import Audit
from specjit._ground.facts.journal import GLOBAL_GENERATORS, Journal, holds_tracer, is_users
from specjit._ground.facts.sources import (
    HASH_SEED,
    Roots,
    Source,
    contents,
    contents_path,
    group,
    is_plain_key,
    member_path,
)
from specjit._ground.facts.worklist import Worklist
from specjit._ground.integrations import INTEGRATIONS, for_class, for_module
from specjit._ground.jax_api import buffers, context, stages
from specjit._ground.objects import kinds, tables
from specjit._ground.objects.children import (
    CONTAINERS,
    MAPPINGS,
    SEQUENCES,
    SETS,
    WRAPPERS,
    children,
)
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.objects.literals import Snapshot, all_frozen, is_frozen
from specjit._ground.objects.walk import SINGLE_DISPATCH, WRAPPER_BOOKKEEPING
from specjit._ground.reasons import Reason

MAX_PATH = 250
SMALL_ITEMS = 1000
REFLECTION = object()
"""The trigger for user code that gets at attributes by computed names."""

CUSTOM_RULES = (jax.custom_jvp, jax.custom_vjp, jax.custom_batching.custom_vmap)
_CACHE_ENTRIES = dict(
    entry for each in INTEGRATIONS.values() for entry in each.cache_entries.items()
)
_SHORT_LIVED = {*WRAPPERS, slice, weakref.ref} - {property, functools.partial}
"""These are made anew all the time, so only what they hold counts."""


@dataclass
class WatchedObject:
    """An object or a module that reports the attributes read from it."""

    value: Any
    source: Source
    role: Role
    is_whole: bool = False
    names: set[str] = field(default_factory=set)
    """Those that need no more reports."""


class Reads:
    """`on_function` and `on_class` are told of each function and class, and `on_library` of
    those that a library has at its top level."""

    on_function: Callable[[FunctionType, Source, Role], None]
    on_class: Callable[[type, Source, Role, bool], None]
    on_library: Callable[[Any], None]

    def __init__(
        self, facts: FactsBuilder, worklist: Worklist, journal: Journal, audit: Audit
    ) -> None:
        self.facts, self.worklist, self.journal, self.audit = facts, worklist, journal, audit
        self.hooks = hooks.Hooks()
        self.watched: dict[int, WatchedObject] = {}
        self.covered: dict[int, CodeType] = {}
        """The user's code inside values that count whole."""
        self.has_custom_rules = False
        self.sees_attributes = True
        self.compares_scalars = False
        """Whether 0-d JAX arrays go by value, which waits for the device."""
        self.replaced: dict[int, tuple[object, object]] = {}
        """By id, each stand-in that was put in an object, with the value that it replaced."""
        self.inputs: set[Source] = set()
        """Where the program takes any number, or any NumPy array, of one kind."""
        self._outer_traces = context.traces_around()
        self._roles: dict[Source, Role] = {}
        self._looked_up: set[Source] = set()
        """A library's dicts whose order has not shown. It may follow the hash seed."""
        self._addresses: list[tuple[int, Source, Role]] = []
        self._caches: list[tuple[object, Source, Role, int]] = []
        """Each `functools.cache`, with how many results it held when the trace got it."""

    def expose(self, value: object, source: Source, role: Role, iterates: bool = True) -> None:
        """The trace may do anything with `value`, or anything but iterate over it."""
        if role is Role.LIBRARY and _is_known_cache(source):
            return
        if type(value) is dict and role is Role.LIBRARY and not (iterates or source in self._roles):
            self._looked_up.add(source)
        elif iterates and source in self._looked_up:
            self.facts.note(source, "keys", value, role)
        if iterates and issubclass(type(value), SETS) and not self.facts.is_ignored(source):
            self._order(value, source, role)
        if self._roles.get(source, 0) < role and not self.facts.skips(source, value):
            self._roles[source] = role
            self.worklist.now(functools.partial(self._value, value, source, role))

    def is_only_appended_to(self, value: Any, source: Source, role: Role) -> bool:
        """If it is a list or a deque, the trace gets it with no fact about what it holds."""
        is_list = type(value) in (list, collections.deque)
        if not (is_list and self.journal.has_epilogue) or role is Role.LIBRARY:
            return False
        if getattr(value, "maxlen", None) and value and type(value[-1]) in kinds.EXACT:
            return False  # Once it is full, appending that very item again would not show.
        self.facts.note(source.to("type"), "identity", type(value), role)
        self.facts.first_path(value, source)
        self.journal.save(value, source, role)
        return True

    def pin_inputs(self, roots: Roots) -> None:
        """Code that runs outside the trace finds the real numbers, and may build them in."""
        inputs, self.inputs = self.inputs, set()
        for source in inputs:
            self._value(source.read(roots), source, self.facts.role_of(source))

    def role_at(self, source: Source) -> Role | None:
        return self._roles.get(source)

    def forget(self, dropped: set[Source]) -> None:
        self._roles = {s: r for s, r in self._roles.items() if dropped.isdisjoint(s.lineage())}

    def _value(self, value: Any, source: Source, role: Role) -> None:
        if (real := self.replaced.get(id(value))) is not None:
            value = real[1]
        cls = type(value)
        note = functools.partial(self.facts.note, source, value=value, role=role)
        owner = value.__self__ if cls is BuiltinMethodType else value
        if kinds.is_lock(owner) and self._may_guard_users_state(source, role):
            self.audit.each_call.append(Reason.EACH_CALL(action="takes a lock"))
        if source in self.inputs:
            note("kind")
        elif value is ABSENT or (cls is not tuple and is_frozen(value)):
            note("value")
        elif sum(1 for _ in source.lineage()) > MAX_PATH:
            self._opaque(value, source, role, "is nested too deep")
        elif issubclass(cls, type):
            self.on_class(value, source, role, True)
        elif _is_covered_elsewhere(value) or (
            self.audit.met(value, None, role is Role.LIBRARY) and kinds.is_routine(value)
        ):
            note("object")
            if any(value is each for each in hazards.GLOBAL_GENERATORS):
                self.journal.claim_attribute(GLOBAL_GENERATORS, by_user=False)
        elif issubclass(cls, ModuleType):
            note("identity")  # It is passed around, so any code may read from it.
            self._watch_module(value, source, role)
        elif kinds.is_library_definition(value) and cls is not kinds.LRU_CACHED:
            note("identity")
            self.on_library(value)
        elif issubclass(cls, jax.core.Tracer):
            self.audit.met_tracer |= role.is_passed and context.is_live(value, self._outer_traces)
            note("identity")
        elif isinstance(value, jax.Array):
            note("scalar" if self.compares_scalars and is_scalar(value) else "identity")
        elif cls is jax.Ref or kinds.is_inert(value):
            note("identity")
        elif cls is tuple:
            self._sequence(value, source, role)
        elif cls in _SHORT_LIVED:
            self._wrapper(value, source, role)
        else:
            self._object(value, source, role)

    def _may_guard_users_state(self, lock: Source, role: Role) -> bool:
        """A library's lock guards its own state, and a callback takes its lock when it runs."""
        if role is Role.LIBRARY or self.worklist.assumes_everything:
            return False
        ways = {*lock.lineage()}
        holders = (each.value for each in self.watched.values() if each.source in ways)
        return all(is_users(it) or isinstance(it, ModuleType) for it in holders)

    def _object(self, value: Any, source: Source, role: Role) -> None:
        cls, first = type(value), self.facts.first_path(value, source)
        if first != source and self._roles.get(first, 0) >= role:
            return
        if cls is FunctionType:
            self._function(value, source, role)
        elif cls is kinds.LRU_CACHED:
            self._memoized(value, source, role)
        elif issubclass(cls, kinds.Wrapper) or stages.jit_options(value) is not None:
            self.facts.note(source, "outline", value, role)
            self._fields(value, source, role)
            self._function_attributes(value, source, role)
        elif cls is threading.local:
            self.facts.note(source.to("type"), "identity", cls, role)
            self.expose(vars(value), source.to("attribute", "__dict__"), role)
        elif cls is contextvars.ContextVar:
            self.journal.save(value, source, role)
            self._wrapper(value, source, role)
        elif cls in (list, dict) or _has_visible_state(cls):
            self._instance(value, source, role)
        else:
            self.on_library(cls)
            self._whole(value, source, role)

    def _wrapper(self, value: object, source: Source, role: Role) -> None:
        self.facts.note(source.to("type"), "identity", type(value), role)
        if type(value) is BuiltinMethodType and type(value.__self__) in (list, dict, set):
            # As if the trace had named the method, which is all that it can do with this.
            self.journal.claim(value.__self__, source, by_user=False)
        self._fields(value, source, role)

    # ---- Functions ----

    def _function(self, function: FunctionType, source: Source, role: Role) -> None:
        if origins.checks_types(function):
            self.facts.note(source, "object", function, role)
            for name in "__wrapped__", "__annotations__":
                self.expose(getattr(function, name), source.to("attribute", name), role)
            return
        self.facts.note(source, "code", function, role)
        inner = role.inside_function
        if function.__code__ is SINGLE_DISPATCH:  # Not its closure, which holds a cache.
            registry = source.to("attribute", "registry")
            self._items(contents(function.registry), registry.to("contents"), inner)  # type: ignore[attr-defined]
            return
        for name in "__defaults__", "__kwdefaults__":
            if (defaults := getattr(function, name)) is not None:
                self.expose(defaults, source.to("attribute", name), inner)
        self._function_attributes(function, source, role)
        self.on_function(function, source, inner)

    def _function_attributes(self, function: object, source: Source, role: Role) -> None:
        """No hook sees them being read, so each counts once some code names it."""
        attributes, namespace = vars(function), source.to("namespace")
        names = attributes.keys() - WRAPPER_BOOKKEEPING
        if type(function) is not FunctionType:
            names = {name for name in names if name[0] != "_" and name != "cache_parameters"}
        role = role if role is Role.ARGUMENT else role.inside_function
        if (
            role is Role.ARGUMENT
            or issubclass(type(function), kinds.Wrapper)
            or origins.is_users_function(function)
        ):
            self.journal.save_attributes(function, source, role)
        for name in names:
            place = member_path(source, name)
            action = functools.partial(self.expose, attributes[name], place, role)
            self.worklist.when([name, REFLECTION], action)
        count = functools.partial(self.facts.note, namespace, "length", dict(attributes))
        self.worklist.now(count) if role.is_passed else self.worklist.when([REFLECTION], count)

    def _memoized(self, cached: Any, source: Source, role: Role) -> None:
        self._wrapper(cached, source, role)
        self._function_attributes(cached, source, role)
        wrapped = cached.__wrapped__
        if not (type(wrapped) is FunctionType and origins.is_jax(wrapped.__code__.co_filename)):
            self.facts.note(source, "memo", dict(kinds.memoized_by(cached)))
            self._caches.append((cached, source, role, len(kinds.memo_index(cached))))
            self._results(cached, source, role, 0)
            self.journal.save_cache(cached, role)
            self.worklist.fire([("memoized", id(getattr(wrapped, "__code__", None)))])

    def _results(self, cached: object, source: Source, role: Role, start: int) -> None:
        """What made them cannot be seen, and the trace may get any of them."""
        if (count := len(kinds.memo_index(cached))) == start:
            return
        oldest, place = source.to("oldest", count), source.to("results", count)
        results = enumerate(place.read_from(cached))
        mutable = [(i, it) for i, it in results if i >= start and not is_frozen(it)]
        if mutable or not start:
            self.facts.note(oldest, "same objects", oldest.read_from(cached), role)
        for index, result in mutable:
            if not holds_tracer(result):
                self.expose(result, place.to("item", index), min(role, Role.AMBIENT))

    def has_new_results(self) -> bool:
        return any(len(kinds.memo_index(cached)) > count for cached, _, _, count in self._caches)

    def expose_new_results(self) -> None:
        for cached, source, role, count in [*self._caches]:
            self._results(cached, source, role, count)

    # ---- Modules and objects, which are watched ----

    def _watch_module(self, module: ModuleType, source: Source, role: Role) -> None:
        if id(module) not in self.watched:
            self.watched[id(module)] = watched = WatchedObject(module, source, role.inside_function)
            can_watch = hooks.can_watch_module(module) and self.hooks.add(module)
            if not (can_watch and self.sees_attributes):
                self.expose_whole(watched)

    def watch_users_modules(self) -> None:
        """For code that looks modules up by name."""
        for name, module in tuple(sys.modules.items()):
            if hooks.can_watch_module(module) and not origins.is_library_module(module):
                self._watch_module(module, Source(None, "module", name), Role.AMBIENT)

    def _instance(self, value: Any, source: Source, role: Role) -> None:
        cls, base = type(value), kinds.native_base(type(value))
        self.on_class(cls, source.to("type"), role, False)
        self.has_custom_rules |= issubclass(cls, CUSTOM_RULES)
        if kinds.is_sentinel(value) or (issubclass(cls, enum.Enum) and source.step != "root"):
            self.facts.note(source, "outline", value, role)
        elif base is np.ndarray:
            self._array(value, source, role)
        elif base in (property, functools.partial):
            self._fields(value, source, role)
        elif base in SETS:
            self._members(value, source, role)
        elif base in SEQUENCES or issubclass(base, MAPPINGS):
            self._container(value, source, role)
        if cls is not np.memmap and (cls.__dictoffset__ or any(kinds.slots_of(cls))):
            self.watch(value, source, role)

    def watch(self, value: Any, source: Source, role: Role) -> None:
        cls = type(value)
        if origins.module_of(cls) == "threading":  # Other threads change its insides all the time.
            role = Role.LIBRARY
        self.watched[id(value)] = watched = WatchedObject(value, source, role)
        if issubclass(cls, enum.Enum) and is_frozen(value._value_):
            watched.names |= {"_name_", "_value_", "__hash__"}
        self.journal.save_attributes(value, source, role)
        is_fixed = kinds.is_native(cls) or origins.module_of(cls).startswith("jax.")
        if (
            is_fixed
            or kinds.reads_for_itself(cls)
            or not (self.sees_attributes and self.hooks.add(cls))
        ):
            self.expose_whole(watched)

    def expose_whole(self, watched: WatchedObject) -> None:
        if watched.is_whole:
            return
        watched.is_whole = True
        value, source, role = watched.value, watched.source, watched.role
        namespace, attributes = source.to("namespace"), kinds.instance_dict(value)
        if isinstance(value, ModuleType):
            if not origins.is_library_module(value):
                self.expose_namespace(attributes, namespace, role)
            return
        if type(value).__dictoffset__:
            self.facts.note(namespace, "keys", attributes, role)
            self.facts.read.add(namespace)
        skipped = {*for_class(type(value)).cache_attributes}
        skipped |= WRAPPER_BOOKKEEPING if "__wrapped__" in attributes else set()
        for name, item in tuple(attributes.items()):
            if name not in skipped:
                iterates = shows_order(item, origins.module_of(type(value)))
                self.expose(item, namespace.to("name", name), role, iterates)
        step = "hidden slot" if kinds.reads_for_itself(type(value)) else "slot"
        for slot in kinds.slots_of(type(value)):
            place = source.to(step, slot.__name__)
            self.expose(place.read_from(value), place, role)

    def expose_namespace(self, namespace: dict[str, Any], source: Source, role: Role) -> None:
        """All of some globals, apart from what Python and notebooks keep there."""
        self.facts.note(source, "names", namespace, role)
        for name, value in tuple(namespace.items()):
            if kinds.is_own_global(name):
                self.expose(value, source.to("name", name), role)

    # ---- Values whose use cannot be seen, so that all they hold counts ----

    def _fields(self, value: object, source: Source, role: Role) -> None:
        """What a wrapper or a container was made with, and what a reference leads to."""
        inside = children(value)
        for name, held in inside.fields.items():
            is_code = name == "__func__" and type(value) is types.MethodType and not source.parent
            self.expose(held, source.to("attribute", name), Role.AMBIENT if is_code else role)
        for step, target in inside.targets.items():
            self.expose(target, source.to(step), role)

    def _array(self, array: np.ndarray, source: Source, role: Role) -> None:
        buffers.forget_stale_conversion(array)
        is_too_large = tables.bytes_to_compare(array) > Snapshot.MAX_BYTES
        if array.dtype.hasobject or array.dtype.kind == "T" or is_too_large:
            self._whole(array, source, role)
        else:
            self.facts.note(source, "array", array, role)
            self.journal.save(array, source, role)

    def _table(self, value: Any, source: Source, role: Role) -> None:
        """A container with too many items for a fact on each."""
        base: Any = kinds.native_base(type(value))
        if is_mapping := hasattr(base, "items"):
            views = [source.to(step, base.__len__(value)) for step in ("keys", "values")]
        else:
            views = [source if type(value) is base else contents_path(value, (), source)]
        parts = [tuple(value if view is source else view.read_from(value)) for view in views]
        if not all(map(all_frozen, parts)):
            self._whole(value, source, role)
            return
        self.journal.save(value, source, role)
        if is_mapping:  # Apart from the rest, which stays true if the trace adds more.
            self.facts.note(source, "size", value, role)
        for view, items in zip(views, parts, strict=True):
            self.facts.note(view, "items", items, role)

    def _container(self, value: Any, source: Source, role: Role) -> None:
        cls = type(value)
        self._fields(value, source, role)
        if _is_large(value):
            self._table(value, source, role)
            return
        self.journal.save(value, source, role)
        if cls is list:
            self._items(value, source, role)
        elif cls is dict and all(map(is_plain_key, value)):
            self._entries(value, source, role)
        elif kinds.native_base(cls) is tuple and hasattr(cls, "_fields"):
            for name in cls._fields:
                self.expose(getattr(value, name), source.to("attribute", name), role)
        else:
            plain = contents(value)
            view = contents_path(value, plain, source)
            if type(plain) is dict:
                self._entries(plain, view, role)
            elif isinstance(value, dict) and all(type(key) is int for key, _ in plain):
                self._by_address(plain, view, role)
            else:
                self._items(plain, view, role)

    def _by_address(self, pairs: tuple[Any, ...], source: Source, role: Role) -> None:
        """A dict with very large ints as keys, which may come from `id()`."""
        self.facts.note(source, "length", pairs, role)
        for index, (key, item) in enumerate(pairs):
            self._addresses.append((key, source.to("item", index).to("item", 0), role))
            self.expose(item, source.to("item", index).to("item", 1), role)

    def note_addresses(self) -> None:
        """Call this once all objects are known. An address differs between processes."""
        while self._addresses:
            key, source, role = self._addresses.pop()
            if known := self.facts.objects.get(key):
                self.facts.roles[source] = role
                self.facts.note(group(source, known[1]), "address", [key, known[0]])
            else:
                self.facts.note(source, "value", key, role)

    def _members(self, value: object, source: Source, role: Role) -> None:
        """A set's members. `_order` adds their order."""
        if not all_frozen(members := contents(value)):
            self._whole(value, source, role)
        else:
            self.journal.save(value, source, role)
            place = source if type(value) in SETS else contents_path(value, members, source)
            self.facts.note(place, "set", members, role)

    def _order(self, value: object, source: Source, role: Role) -> None:
        """The trace may iterate over a set, or over another that it makes from this one."""
        if role is Role.LIBRARY and for_module(str(source)).has_orderless_sets:
            return
        members = contents(value)
        if len(members) > 1 and not kinds.NUMBERS.issuperset(map(type, members)):
            self.note_hash_seed()
            if not kinds.EXACT.issuperset(map(type, members)):  # Those may go by their addresses.
                place = contents_path(value, members, source)
                self.facts.note(place, "stored contents", members, role)

    def note_hash_seed(self) -> None:
        self.facts.note(HASH_SEED, "stored contents", HASH_SEED.read(()))

    def _sequence(self, value: tuple[object, ...], source: Source, role: Role) -> None:
        if all_frozen(value) and not self._has_inputs(source):
            self.facts.note(source, "value", value, role)
        elif _is_large(value):
            self._whole(value, source, role)
        else:
            self.facts.note(source.to("type"), "identity", tuple, role)
            self._items(value, source, role)

    def _has_inputs(self, source: Source) -> bool:
        return any(source in each.lineage() for each in self.inputs)

    def _items(self, items: Collection[object], source: Source, role: Role) -> None:
        if all_frozen(items) and not self._has_inputs(source):
            self.facts.note(source, "items", tuple(items), role)
            return
        self.facts.note(source, "length", items, role)
        for index, item in enumerate(items):
            self.expose(item, source.to("item", index), role)

    def _entries(self, mapping: Mapping[Any, Any], source: Source, role: Role) -> None:
        self.facts.note(source, "key set" if source in self._looked_up else "keys", mapping, role)
        for key, item in tuple(mapping.items()):
            self.expose(item, source.to("item", key), role)

    def _whole(self, value: object, source: Source, role: Role) -> None:
        try:
            snapshot = Snapshot(value)
        except UnkeyableError as error:
            self._opaque(value, source, role, str(error).strip())
            return
        self.audit.met_tracer |= (
            snapshot.has_tracer and role.is_passed and len(self._outer_traces) > 1
        )
        self.covered.update({id(code): code for code in snapshot.codes})
        self.facts.note(source, "contents", value, role)
        self.journal.save(value, source, role, whole=source)
        is_undone = role.keeps_writes or not _is_large(value)
        for index, held in enumerate(snapshot.parts_inside):
            buffers.forget_stale_conversion(held)
            self.audit.met(held if callable(held) else type(held), None, in_library=True)
            self.facts.place(held, source.to("part", index))
            if is_undone:
                self.journal.save(held, source.to("part", index), role, whole=source)
            if issubclass(type(held), SETS) and held is not value:
                self._order(held, source.to("part", index), role)

    def _opaque(self, value: object, source: Source, role: Role, problem: str) -> None:
        path = str(source)
        path = path if len(path) < 200 else f"{path[:80]}..."
        text = path + problem if problem[0] in ".[" else f"{path} {problem}"
        self.journal.has_stream |= isinstance(value, Iterator)
        self.audit.problems.append(Reason.HIDDEN_STATE(problem=text))
        if role is Role.LIBRARY and isinstance(value, Iterator):  # Using it up is its own effect.
            self.facts.note(source, "object", value, role)
        else:
            self.facts.note(source.to("type"), "object", type(value), role)
            self.audit.unkeyable.append(text)


def shows_order(value: object, module: object) -> bool:
    """Whether a result may follow the order of `value`, which the code of that module holds."""
    return not (type(value) in SETS and for_module(module).has_orderless_sets)


def _has_visible_state(cls: type) -> bool:
    base, layout = kinds.native_base(cls), kinds.layout(cls)
    if issubclass(cls, (enum.Enum, functools.partial, *CUSTOM_RULES)):
        return True
    if layout.summarize or layout.hides_its_dict:
        return False
    if origins.package_of(cls) in ("jax", "jaxlib", "pathlib", "typing"):
        return base is tuple
    is_array = base is np.ndarray and not issubclass(cls, np.ma.MaskedArray)
    plain = (object, types.SimpleNamespace, threading.local, property, *SEQUENCES, *SETS)
    return base in plain or issubclass(base, MAPPINGS) or is_array


def _is_large(value: object) -> bool:
    pending, count = [value], 0
    while pending:
        if issubclass(type(item := pending.pop()), CONTAINERS):
            if (count := count + len(items := children(item).items)) > SMALL_ITEMS:
                return True
            pending += items
    return False


def _is_known_cache(source: Source) -> bool:
    owner = type(source.key) is str and _CACHE_ENTRIES.get(source.key)
    return bool(owner and str(source).startswith(owner))


def _is_covered_elsewhere(value: object) -> bool:
    """By the audit, or for JAX's settings by the key."""
    covered = os.environ, sys.modules, sys.stdin, jax.config, *hazards.GLOBAL_GENERATORS
    return any(value is each for each in covered)
