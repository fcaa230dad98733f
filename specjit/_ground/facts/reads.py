"""Turns each value that is handed to a trace into facts, as few as its kind allows.

What a trace does with a list or an array cannot be seen, so those count whole. An object is
watched, and only the attributes that are read count. A function's globals and closure wait until
the code that uses them is reached.
"""

import contextvars
import enum
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.facts import hazards, hooks
from specjit._ground.facts.audit import Audit
from specjit._ground.facts.checks import is_scalar
from specjit._ground.facts.contents import ContentReads
from specjit._ground.facts.facts import FactsBuilder, Role
from specjit._ground.facts.sources import Source, contents, member_path
from specjit._ground.facts.worklist import Worklist
from specjit._ground.facts.writes import Writes, holds_tracer
from specjit._ground.integrations import (
    INTEGRATIONS,
)
from specjit._ground.jax_api import context, stages
from specjit._ground.objects import kinds
from specjit._ground.objects.children import MAPPINGS, SEQUENCES, SETS, WRAPPERS
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.objects.literals import is_frozen
from specjit._ground.objects.walk import SINGLE_DISPATCH, WRAPPER_BOOKKEEPING

MAX_PATH = 250
REFLECTION = object()
"""The trigger for user code that gets at attributes by computed names."""

CUSTOM_RULES = (jax.custom_jvp, jax.custom_vjp, jax.custom_batching.custom_vmap)
_CACHE_ENTRIES = dict(
    entry for each in INTEGRATIONS.values() for entry in each.cache_entries.items()
)
_SHORT_LIVED = {*WRAPPERS, slice, weakref.ref} - {property, functools.partial}
"""These are made anew all the time, so only what they hold counts."""
_OPAQUE_PACKAGES = "jax", "jaxlib", "pathlib", "typing"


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
        self, facts: FactsBuilder, worklist: Worklist, writes: Writes, audit: Audit
    ) -> None:
        self._facts, self._worklist, self._writes, self._audit = facts, worklist, writes, audit
        self.hooks = hooks.Hooks()
        self.watched: dict[int, WatchedObject] = {}
        expose = functools.partial(Reads.expose, weakref.proxy(self))  # So that there is no cycle.
        self.contents = ContentReads(facts, worklist, writes, audit, expose)
        self.has_custom_rules = False
        self.sees_attributes = True
        self.compares_scalars = False
        """Whether 0-d JAX arrays go by value, which waits for the device."""
        self._roles: dict[Source, Role] = {}
        self._caches: list[tuple[Any, Source, Role, int]] = []
        """Each `functools.cache`, with how many results it held when the trace got it."""

    def expose(self, value: Any, source: Source, role: Role, iterates: bool = True) -> None:
        """The trace may do anything with `value`, or anything but iterate over it."""
        if role is Role.LIBRARY and _is_known_cache(source):
            return
        if type(value) is dict and role is Role.LIBRARY and not (iterates or source in self._roles):
            self.contents.looked_up.add(source)
        elif iterates and source in self.contents.looked_up:
            self._facts.note(source, "keys", value, role)
        if iterates and issubclass(type(value), SETS) and not self._facts.is_ignored(source):
            self.contents.order(value, source, role)
        if self._roles.get(source, 0) < role and not self._facts.skips(source, value):
            self._roles[source] = role
            self._worklist.now(functools.partial(self._sort, value, source, role))

    def role_at(self, source: Source) -> Role | None:
        return self._roles.get(source)

    def forget(self, doomed: set[Source]) -> None:
        self._roles = {s: r for s, r in self._roles.items() if doomed.isdisjoint(s.lineage())}

    def _sort(self, value: Any, source: Source, role: Role) -> None:
        cls = type(value)
        note = functools.partial(self._facts.note, source, value=value, role=role)
        if value is ABSENT or (cls is not tuple and is_frozen(value)):
            note("value")
        elif sum(1 for _ in source.lineage()) > MAX_PATH:
            self.contents.opaque(value, source, role, "is nested too deep")
        elif issubclass(cls, type):
            self.on_class(value, source, role, True)
        elif _is_covered_elsewhere(value) or (
            self._audit.met(value, None, role is Role.LIBRARY) and kinds.is_routine(value)
        ):
            note("object")
        elif issubclass(cls, ModuleType):
            note("identity")  # It is passed around, so any code may read from it.
            self._watch_module(value, source, role)
        elif kinds.is_library_definition(value) and cls is not kinds.LRU_CACHED:
            note("identity")
            self.on_library(value)
        elif issubclass(cls, jax.core.Tracer):
            self.contents.met_tracer |= role.is_passed and context.is_live(value)
            note("identity")
        elif isinstance(value, jax.Array):
            note("scalar" if self.compares_scalars and is_scalar(value) else "identity")
        elif cls is jax.Ref or kinds.is_inert(value):
            note("identity")
        elif cls is tuple:
            self.contents.sequence(value, source, role)
        elif cls in _SHORT_LIVED:
            self._wrapper(value, source, role)
        elif self._roles.get(first := self._facts.first_path(value, source), 0) < role or (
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
            self._facts.note(source, "outline", value, role)
            self.contents.fields(value, source, role)
            self._function_attributes(value, source, role)
        elif cls is threading.local:
            self._facts.note(source.to("type"), "identity", cls, role)
            self.expose(vars(value), source.to("attribute", "__dict__"), role)
        elif cls is contextvars.ContextVar:
            self._wrapper(value, source, role)
        elif cls in (list, dict) or self._has_visible_state(value, base):
            self._instance(value, source, role)
        else:
            self.on_library(cls)
            self.contents.whole(value, source, role)

    def _wrapper(self, value: object, source: Source, role: Role) -> None:
        self._facts.note(source.to("type"), "identity", type(value), role)
        self.contents.fields(value, source, role)

    def _has_visible_state(self, value: Any, base: type) -> bool:
        cls = type(value)
        if issubclass(cls, (enum.Enum, functools.partial, *CUSTOM_RULES)):
            return True
        if kinds.layout(cls).summarize or kinds.layout(cls).hides_its_dict:
            return False
        if cls.__module__.partition(".")[0] in _OPAQUE_PACKAGES:
            return base is tuple
        is_array = base is np.ndarray and not issubclass(cls, np.ma.MaskedArray)
        plain = (object, types.SimpleNamespace, threading.local, property, *SEQUENCES, *SETS)
        return base in plain or issubclass(base, MAPPINGS) or is_array

    def _function(self, function: FunctionType, source: Source, role: Role) -> None:
        self._facts.note(source, "code", function, role)
        inner = role.inside_function
        if function.__code__ is SINGLE_DISPATCH:  # Not its closure, which holds a cache.
            registry = source.to("attribute", "registry")
            self.contents.items(contents(function.registry), registry.to("contents"), inner)  # type: ignore[attr-defined]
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
                self.expose, attributes[name], member_path(source, name), role
            )
            self._worklist.when([name, REFLECTION], action)
        count = functools.partial(self._facts.note, namespace, "length", dict(attributes))
        self._worklist.now(count) if role.is_passed else self._worklist.when([REFLECTION], count)

    def _memoized(self, cached: Any, source: Source, role: Role) -> None:
        self._wrapper(cached, source, role)
        self._function_attributes(cached, source, role)
        wrapped = cached.__wrapped__
        if not (type(wrapped) is FunctionType and origins.is_jax(wrapped.__code__.co_filename)):
            self._facts.note(source, "memo", dict(kinds.memoized_by(cached)))
            self._caches.append((cached, source, role, len(kinds.memo_index(cached))))
            self._results(cached, source, role, 0)
            self._writes.save_cache(cached, role)
            self._worklist.fire([("memoized", id(getattr(wrapped, "__code__", None)))])

    def _results(self, cached: Any, source: Source, role: Role, start: int) -> None:
        """What made them cannot be seen, and the trace may get any of them."""
        if (count := len(kinds.memo_index(cached))) == start:
            return
        oldest, place = source.to("oldest", count), source.to("results", count)
        results = enumerate(place.read_from(cached))
        mutable = [(i, it) for i, it in results if i >= start and not is_frozen(it)]
        if mutable or not start:
            self._facts.note(oldest, "same objects", oldest.read_from(cached), role)
        for index, result in mutable:
            if not holds_tracer(result):
                self.expose(result, place.to("item", index), min(role, Role.AMBIENT))

    def has_new_results(self) -> bool:
        return any(len(kinds.memo_index(cached)) > count for cached, _, _, count in self._caches)

    def expose_new_results(self) -> None:
        for cached, source, role, count in [*self._caches]:
            self._results(cached, source, role, count)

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
            self._facts.note(source, "outline", value, role)
        elif base is np.ndarray:
            self.contents.array(value, source, role)
        elif base in (property, functools.partial):
            self.contents.fields(value, source, role)
        elif base in SETS:
            self.contents.members(value, source, role)
        elif base in SEQUENCES or issubclass(base, MAPPINGS):
            self.contents.container(value, source, role)
        if cls is not np.memmap and (cls.__dictoffset__ or any(kinds.slots_of(cls))):
            self.watch(value, source, role)

    def watch(self, value: Any, source: Source, role: Role) -> None:
        cls = type(value)
        self.watched[id(value)] = watched = WatchedObject(value, source, role)
        if issubclass(cls, enum.Enum) and is_frozen(value._value_):
            watched.names |= {"_name_", "_value_", "__hash__"}
        self._writes.save_attributes(value, source, role)
        can_hook = not (
            kinds.is_native(cls) or cls.__module__.startswith("jax.") or _reads_for_itself(cls)
        )
        if not (can_hook and self.sees_attributes and self.hooks.add(cls)):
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
            self._facts.note(namespace, "keys", attributes, role)
        skipped = WRAPPER_BOOKKEEPING if "__wrapped__" in attributes else ()
        for name, item in tuple(attributes.items()):
            if name not in skipped:
                self.expose(item, namespace.to("name", name), role)
        step = "hidden slot" if _reads_for_itself(type(value)) else "slot"
        for slot in kinds.slots_of(type(value)):
            place = source.to(step, slot.__name__)
            self.expose(place.read_from(value), place, role)

    def expose_namespace(self, namespace: dict[str, Any], source: Source, role: Role) -> None:
        """All of some globals, apart from what Python and notebooks keep there."""
        self._facts.note(source, "names", namespace, role)
        for name, value in tuple(namespace.items()):
            if kinds.is_own_global(name):
                self.expose(value, source.to("name", name), role)


def _reads_for_itself(cls: type) -> bool:
    getters = (kinds.unhooked(vars(base).get("__getattribute__")) for base in cls.__mro__)
    return any(type(getter) is FunctionType for getter in getters)


def _is_known_cache(source: Source) -> bool:
    owner = type(source.key) is str and _CACHE_ENTRIES.get(source.key)
    return bool(owner and str(source).startswith(owner))


def _is_covered_elsewhere(value: Any) -> bool:
    """By the audit, or for JAX's settings by the key."""
    covered = os.environ, sys.modules, sys.stdin, jax.config, *hazards.GLOBAL_GENERATORS
    return any(value is each for each in covered)
