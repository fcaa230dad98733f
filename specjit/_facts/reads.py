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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit import _origins as origins
from specjit._errors import UnkeyableError
from specjit._facts import hazards, hooks
from specjit._facts.agenda import Agenda
from specjit._facts.audit import Audit
from specjit._facts.checks import SMALL_BYTES, is_scalar
from specjit._facts.ledger import Ledger, Role
from specjit._facts.sources import Source, contents, contents_path, group, is_plain_key
from specjit._facts.writes import Writes
from specjit._jax import buffers, stages
from specjit._keys import kinds
from specjit._keys.kinds import ABSENT
from specjit._keys.literals import Snapshot, is_frozen
from specjit._keys.walk import SINGLE_DISPATCH, WRAPPER_BOOKKEEPING

SMALL_ITEMS = 1000
MAX_PATH = 250
REFLECTION = object()
"""The trigger for user code that gets at attributes by computed names."""

_SEQUENCES = (list, tuple, collections.deque)
CUSTOM_RULES = (jax.custom_jvp, jax.custom_vjp, jax.custom_batching.custom_vmap)
_SETS = (set, frozenset)
_MAPPINGS = (dict, types.MappingProxyType)
_PARTS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
}
_NATIVE_PARTS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
}


@dataclass
class Watched:
    """An object or a module that reports the attributes read from it."""

    value: Any
    source: Source
    role: Role
    is_whole: bool = False
    names: set[str] = field(default_factory=set)
    """Those that need no more reports."""


def _is_large(value: Any) -> bool:
    pending, count = [value], 0
    while pending:
        if type(item := pending.pop()) is types.MappingProxyType:
            item = dict(item) if len(item) <= SMALL_ITEMS else [None] * (SMALL_ITEMS + 1)
        base = kinds.native_base(type(item))
        if base in (*_SEQUENCES, *_SETS) or issubclass(base, dict):
            if (count := count + base.__len__(item)) > SMALL_ITEMS:
                return True
            pending += dict.values(item) if issubclass(base, dict) else base.__iter__(item)
    return False


class Reads:
    """`on_function` and `on_class` are told of each function and class of the user's."""

    on_function: Callable[[FunctionType, Source, Role], None]
    on_class: Callable[[type, Source, Role, bool], None]

    def __init__(self, ledger: Ledger, agenda: Agenda, writes: Writes, audit: Audit) -> None:
        self._ledger, self._agenda, self._writes, self._audit = ledger, agenda, writes, audit
        self.hooks = hooks.Hooks()
        self.watched: dict[int, Watched] = {}
        self.covered: dict[int, CodeType] = {}
        """The user's code inside values that count whole."""
        self.unkeyable: list[str] = []
        """What was read from the arguments and has no key."""
        self.met_tracer = False
        self.has_custom_rules = False
        self.sees_attributes = True
        self.compares_scalars = False
        """Whether 0-d JAX arrays go by value, which waits for the device."""
        self._roles: dict[Source, Role] = {}
        self._addresses: list[tuple[int, Source, Role]] = []

    def expose(self, value: Any, source: Source, role: Role) -> None:
        """The trace may do anything with `value`."""
        if self._roles.get(source, 0) < role and not self._ledger.skips(source, value):
            self._roles[source] = role
            self._agenda.now(functools.partial(self._sort, value, source, role))

    def role_at(self, source: Source) -> Role | None:
        return self._roles.get(source)

    def forget(self, doomed: set[Source]) -> None:
        self._roles = {s: r for s, r in self._roles.items() if doomed.isdisjoint(s.lineage())}

    def _sort(self, value: Any, source: Source, role: Role) -> None:
        cls, note = (
            type(value),
            functools.partial(self._ledger.note, source, value=value, role=role),
        )
        if value is ABSENT or (cls is not tuple and is_frozen(value)):
            note("value")
        elif sum(1 for _ in source.lineage()) > MAX_PATH:
            self._opaque(value, source, role, "is nested too deep")
        elif self._audit.met(value, None) or _is_watched_by_audit(value):
            note("object" if cls is not types.BuiltinFunctionType else "contents")
        elif issubclass(cls, type):
            self.on_class(value, source, role, True)
        elif issubclass(cls, ModuleType):
            self._module(value, source, role)
        elif callable(value) and origins.library_name(value):
            note("identity")
        elif issubclass(cls, jax.core.Tracer):
            self.met_tracer |= role.takes_contents
            note("identity")
        elif isinstance(value, jax.Array):
            note("scalar" if self.compares_scalars and is_scalar(value) else "identity")
        elif cls is jax.Ref or kinds.is_inert(value):
            note("identity")
        elif cls is tuple:
            self._sequence(value, source, role)
        elif cls in _PARTS or cls is weakref.ref:  # Made anew all the time.
            self._ledger.note(source.to("type"), "identity", cls, role)
            self._parts(value, source, role, _PARTS.get(cls, ()))
            if cls is weakref.ref:
                self.expose(value(), source.to("referent"), role)
        elif self._roles.get(first := self._ledger.first_path(value, source), 0) < role or (
            first == source
        ):
            self._object(value, source, role)

    def _object(self, value: Any, source: Source, role: Role) -> None:
        cls, base = type(value), kinds.native_base(type(value))
        if cls is FunctionType:
            self._function(value, source, role)
        elif cls is kinds.LRU_CACHED:
            self._memoized(value, source, role)
        elif issubclass(cls, kinds.Wrapper) or stages.jit_options(value) is not None:
            self._ledger.note(source, "outline", value, role)
            names = {"__wrapped__", "fallback"} & {*dir(value)}
            self._parts(value, source, role, tuple(sorted(names)))
            self._function_attributes(value, source, role)
        elif cls is threading.local:
            self._ledger.note(source.to("type"), "identity", cls, role)
            self._parts(value, source, role, ("__dict__",))
        elif cls is contextvars.ContextVar:
            self._ledger.note(source.to("type"), "identity", cls, role)
            self.expose((current := source.to("current")).read_from(value), current, role)
        elif cls in (list, dict) or self._has_visible_state(value, base):
            self._instance(value, source, role)
        else:
            self._whole(value, source, role)

    def _has_visible_state(self, value: Any, base: type) -> bool:
        cls = type(value)
        if issubclass(cls, (enum.Enum, functools.partial, *CUSTOM_RULES)):
            return True
        if cls.__module__.partition(".")[0] in (
            "jax",
            "jaxlib",
            "pathlib",
            "typing",
            "dataclasses",
        ):
            return cls.__module__ == "dataclasses" or base is tuple
        plain = (object, types.SimpleNamespace, property, *_SEQUENCES, *_SETS)
        return base in plain or issubclass(base, _MAPPINGS) or cls is np.ndarray

    def _parts(self, value: Any, source: Source, role: Role, names: tuple[str, ...]) -> None:
        for name in names:
            is_code = name == "__func__" and type(value) is types.MethodType
            part_role = Role.AMBIENT if is_code and source.parent is None else role
            self.expose(getattr(value, name), source.to("attribute", name), part_role)

    def _function(self, function: FunctionType, source: Source, role: Role) -> None:
        self._ledger.note(source, "code", function, role)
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

    def _function_attributes(self, function: Any, source: Source, role: Role) -> None:
        """No hook sees them being read, so each counts once some code names it."""
        attributes, namespace = vars(function), source.to("namespace")
        names = attributes.keys() - WRAPPER_BOOKKEEPING
        if type(function) is not FunctionType:
            names = {name for name in names if name[0] != "_" and name != "cache_parameters"}
        role = role if role is Role.ARGUMENT else role.inside_function
        if role is Role.ARGUMENT:
            self._writes.save_attributes(function, source, role)
        for name in names:
            action = functools.partial(
                self.expose, attributes[name], namespace.to("name", name), role
            )
            self._agenda.when([name, REFLECTION], action)
        count = functools.partial(self._ledger.note, namespace, "length", dict(attributes))
        self._agenda.now(count) if role.takes_contents else self._agenda.when([REFLECTION], count)

    def _memoized(self, cached: Any, source: Source, role: Role) -> None:
        self._ledger.note(source.to("type"), "identity", type(cached), role)
        self._parts(cached, source, role, ("__wrapped__",))
        self._function_attributes(cached, source, role)
        wrapped = cached.__wrapped__
        if type(wrapped) is not FunctionType or not origins.is_library_function(wrapped):
            self._ledger.note(source, "memo", dict(kinds.memoized_by(cached)))
            if count := len(kinds.memo_index(cached)):  # What made these results cannot be seen.
                oldest = source.to("oldest", count)
                self._ledger.note(oldest, "same objects", oldest.read_from(cached))
            self._writes.save_cache(cached)
            self._agenda.fire([("memoized", id(getattr(wrapped, "__code__", None)))])

    def _module(self, module: ModuleType, source: Source, role: Role) -> None:
        """One that is passed around, so that any code may read from it."""
        self._ledger.note(source, "identity", module, role)
        self.watch_module(module, source, role)

    def watch_module(self, module: ModuleType, source: Source, role: Role) -> None:
        if id(module) not in self.watched:
            self.watched[id(module)] = watched = Watched(module, source, role.inside_function)
            can_watch = hooks.can_watch_module(module) and self.hooks.add(module)
            if not (can_watch and self.sees_attributes):
                self.expose_whole(watched)

    def watch_users_modules(self) -> None:
        """For code that looks modules up by name."""
        for name, module in tuple(sys.modules.items()):
            if hooks.can_watch_module(module) and not origins.is_library_module(module):
                self.watch_module(module, Source(None, "module", name), Role.AMBIENT)

    def _instance(self, value: Any, source: Source, role: Role) -> None:
        cls, base = type(value), kinds.native_base(type(value))
        self.on_class(cls, source.to("type"), role, False)
        self.has_custom_rules |= issubclass(cls, CUSTOM_RULES)
        if kinds.is_sentinel(value) or (issubclass(cls, enum.Enum) and source.step != "root"):
            self._ledger.note(source, "outline", value, role)
        elif base is np.ndarray:
            self._array(value, source, role)
        elif base in _NATIVE_PARTS:
            self._parts(value, source, role, _NATIVE_PARTS[base])
        elif base in _SETS:
            self._set(value, source, role)
        elif base in _SEQUENCES or issubclass(base, _MAPPINGS):
            self._container(value, source, role)
        if cls.__dictoffset__ or any(kinds.slots_of(cls)):
            self.watch(value, source, role)

    def watch(self, value: Any, source: Source, role: Role) -> None:
        cls = type(value)
        self.watched[id(value)] = watched = Watched(value, source, role)
        if issubclass(cls, enum.Enum):
            watched.names |= (
                {"_name_", "_value_", "__hash__"} if is_frozen(value._value_) else set()
            )
        self._writes.save_attributes(value, source, role)
        can_hook = not (kinds.is_native(cls) or cls.__module__.startswith("jax."))
        if _reads_for_itself(cls) or not (
            self.sees_attributes and can_hook and self.hooks.add(cls)
        ):
            self.expose_whole(watched)

    def expose_whole(self, watched: Watched) -> None:
        if watched.is_whole:
            return
        watched.is_whole = True
        value, source, role = watched.value, watched.source, watched.role
        namespace, is_module = source.to("namespace"), isinstance(value, ModuleType)
        attributes = kinds.instance_dict(value)
        if is_module:
            self._whole_module(value, namespace, role)
            return
        if type(value).__dictoffset__:
            self._ledger.note(namespace, "keys", attributes, role)
        skipped = WRAPPER_BOOKKEEPING if "__wrapped__" in attributes else ()
        for name, item in tuple(attributes.items()):
            if name not in skipped:
                self.expose(item, namespace.to("name", name), role)
        for slot in kinds.slots_of(type(value)):
            step = "hidden slot" if _reads_for_itself(type(value)) else "slot"
            place = source.to(step, slot.__name__)
            self.expose(place.read_from(value), place, role)

    def _whole_module(self, module: ModuleType, namespace: Source, role: Role) -> None:
        if not origins.is_library_module(module):
            self.expose_namespace(kinds.instance_dict(module), namespace, role)

    def expose_namespace(self, namespace: dict[str, Any], source: Source, role: Role) -> None:
        """All of some globals, apart from what Python and notebooks keep there."""
        self._ledger.note(source, "names", namespace, role)
        for name, value in tuple(namespace.items()):
            if kinds.is_own_global(name):
                self.expose(value, source.to("name", name), role)

    def _array(self, array: Any, source: Source, role: Role) -> None:
        buffers.forget_stale_conversion(array)
        if array.dtype.hasobject or array.dtype.kind == "T":
            self._whole(array, source, role)
        elif array.nbytes > SMALL_BYTES and not role.takes_contents:
            self._large(array, source, role)
        elif array.nbytes > Snapshot.MAX_BYTES:
            self._opaque(array, source, role, f"holds more than {Snapshot.MAX_BYTES >> 20} MiB")
        else:
            self._ledger.note(source, "array", array, role)
            if array.nbytes > SMALL_BYTES:
                self._ledger.note(source, "bytes", array, role)
            self._writes.save(array, source, role)

    def _large(self, value: Any, source: Source, role: Role) -> None:
        self._ledger.note(source, "identity", value, role)
        self._ledger.note(source, "size", value, role)
        self._writes.save(value, source, role)

    def _container(self, value: Any, source: Source, role: Role) -> None:
        cls = type(value)
        if _is_large(value):
            self._whole(value, source, role)
            return
        self._writes.save(value, source, role)
        if cls is list:
            self._items(value, source, role)
        elif cls is dict and all(map(is_plain_key, value)):
            self._entries(value, source, role)
        elif kinds.native_base(cls) is tuple and hasattr(cls, "_fields"):
            self._parts(value, source, role, tuple(cls._fields))
        else:
            plain, view = contents(value), contents_path(value, source)
            if type(plain) is dict:
                self._entries(plain, view, role)
            elif isinstance(value, dict) and all(type(key) is int for key, _ in plain):
                self._by_address(plain, view, role)
            else:
                self._items(plain, view, role)
            extras = {"default_factory", "maxlen"} & vars(kinds.native_base(cls)).keys()
            self._parts(value, source, role, tuple(extras))

    def _by_address(self, pairs: tuple[Any, ...], source: Source, role: Role) -> None:
        """A dict with very large ints as keys, which may come from `id()`."""
        self._ledger.note(source, "length", pairs, role)
        for index, (key, item) in enumerate(pairs):
            self._addresses.append((key, source.to("item", index).to("item", 0), role))
            self.expose(item, source.to("item", index).to("item", 1), role)

    def note_addresses(self) -> None:
        """Call this once all objects are known. An address differs between processes."""
        while self._addresses:
            key, source, role = self._addresses.pop()
            if known := self._ledger.objects.get(key):
                self._ledger.roles[source] = role
                self._ledger.note(group(source, known[1]), "address", [key, known[0]])
            else:
                self._ledger.note(source, "value", key, role)

    def _set(self, value: Any, source: Source, role: Role) -> None:
        if _is_large(value) or not all(map(is_frozen, members := contents(value))):
            self._whole(value, source, role)
        else:
            self._writes.save(value, source, role)
            is_plain = type(value) in _SETS
            self._ledger.note(
                source if is_plain else contents_path(value, source), "set", members, role
            )

    def _sequence(self, value: tuple[Any, ...], source: Source, role: Role) -> None:
        if _is_large(value):
            self._whole(value, source, role)
        elif is_frozen(value):
            self._ledger.note(source, "value", value, role)
        else:
            self._ledger.note(source.to("type"), "identity", tuple, role)
            self._items(value, source, role)

    def _items(self, items: Any, source: Source, role: Role) -> None:
        if all(map(is_frozen, items)):
            self._ledger.note(source, "items", items, role)
            return
        self._ledger.note(source, "length", items, role)
        for index, item in enumerate(items):
            self.expose(item, source.to("item", index), role)

    def _entries(self, mapping: Mapping[Any, Any], source: Source, role: Role) -> None:
        self._ledger.note(source, "keys", mapping, role)
        for key, item in tuple(mapping.items()):
            self.expose(item, source.to("item", key), role)

    def _whole(self, value: Any, source: Source, role: Role) -> None:
        if not role.takes_contents and _is_large(value):
            self._large(value, source, role)
            return
        try:
            snapshot = Snapshot([("", value)])
        except UnkeyableError as error:
            self._opaque(value, source, role, str(error).strip())
            return
        self.met_tracer |= snapshot.has_tracer and role.takes_contents
        self.covered.update({id(code): code for code in snapshot.codes})
        self._ledger.note(source, "contents", value, role)
        for index, held in enumerate(snapshot.objects):
            buffers.forget_stale_conversion(held)
            self._ledger.place(held, source.to("part", index))
            self._writes.save(held, source, role)

    def _opaque(self, value: Any, source: Source, role: Role, problem: str) -> None:
        path = str(source)
        path = path if len(path) < 200 else f"{path[:80]}..."
        text = path + " " * (problem[0] not in ".[") + problem
        self._writes.has_stream |= isinstance(value, Iterator)
        self._audit.problems.append(text)
        if role is Role.ARGUMENT and not self._agenda.assumes_everything:
            self._ledger.note(source.to("type"), "object", type(value), role)
            self.unkeyable.append(text)
        else:
            self._ledger.note(source, "object", value, role)


def _reads_for_itself(cls: type) -> bool:
    getters = (kinds.namespace_of(base).get("__getattribute__") for base in cls.__mro__)
    return any(type(getter) is FunctionType for getter in getters)


def _is_watched_by_audit(value: Any) -> bool:
    return value is os.environ or any(value is each for each in hazards.GLOBAL_GENERATORS)
