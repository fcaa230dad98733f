"""What an object holds. Keys, digests, facts and undoing all ask here, so that they agree."""

import collections
import contextvars
import functools
import types
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from specjit._ground.jax_api import stages
from specjit._ground.objects import kinds
from specjit._ground.objects.kinds import ABSENT

SEQUENCES = (list, tuple, collections.deque)
SETS = (set, frozenset)
MAPPINGS = (dict, types.MappingProxyType)
CONTAINERS = (*SEQUENCES, *SETS, *MAPPINGS)

WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}
"""Python's own wrappers of functions, with their fields. The order is part of stored digests."""
_FIELDS = WRAPPERS | {
    kinds.LRU_CACHED: ("__wrapped__",),
    slice: ("start", "stop", "step"),
    collections.deque: ("maxlen",),
    collections.defaultdict: ("default_factory",),
}


class Children(NamedTuple):
    attributes: Mapping[str, Any]
    """What can be assigned: its `__dict__` and slots, a class's members, or a cell's contents."""
    fields: dict[str, Any]
    """What a wrapper or a container was made with, by the attribute that gives it."""
    keys: Collection[Any]
    items: Collection[Any]
    """What a container holds: of a mapping, the values."""
    targets: dict[str, Any]
    """What it leads to without holding it, by the step of a path that gets there."""


def children(value: Any) -> Children:
    """This reads past the object's own hooks, apart from a subclass's getter for a field."""
    if (cls := type(value)) is list or cls is tuple:  # Tables hold thousands of these.
        return Children({}, {}, (), value, {})
    base: Any = kinds.native_base(cls)
    attributes = kinds.attributes_of(value)
    names: Collection[str] = _FIELDS.get(cls) or _FIELDS.get(base, ())
    if issubclass(cls, kinds.Wrapper):
        names = sorted({"__wrapped__", "fallback"}.intersection(dir(value)))
    elif "__wrapped__" in attributes and stages.jit_options(value) is not None:
        names = ["__wrapped__"]
    fields = {name: getattr(value, name) for name in names}
    if issubclass(base, MAPPINGS):
        return Children(attributes, fields, base.keys(value), base.values(value), {})
    if issubclass(base, CONTAINERS):
        items = value if cls is base else tuple(base.__iter__(value))
        return Children(attributes, fields, (), items, {})
    return Children(attributes, fields, (), (), _targets(value, base))


def _targets(value: Any, base: type) -> dict[str, Any]:
    if issubclass(base, weakref.ref):
        return {"referent": value()}
    try:
        return {"current": value.get()} if base is contextvars.ContextVar else {}
    except LookupError:
        return {"current": ABSENT}


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """A variable that is not bound is `ABSENT`."""
    closure = dict.fromkeys(function.__code__.co_freevars, ABSENT)
    for name, cell in zip(closure, function.__closure__ or (), strict=True):
        try:
            closure[name] = cell.cell_contents
        except ValueError:
            continue
    return closure
