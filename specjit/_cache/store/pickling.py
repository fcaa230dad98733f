"""Pickles a program. What the program shares with the user's objects goes by reference."""

import copy
import functools
import importlib
import io
import operator
import pickle
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
from jax.extend.core import Primitive

from specjit._ground import origins
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import jaxprs, trees
from specjit._ground.objects import kinds
from specjit._ground.objects.fingerprint import Digest


def _make_function(
    code: CodeType, module: str, name: str, cells: tuple[CellType, ...] | None
) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), name, None, cells)


def _renumbered(cls: type, attributes: dict[str, object]) -> object:
    """Its old number may be another object's in this process. A copy gets a new one."""
    old: Any = object.__new__(cls)
    vars(old).update(attributes)
    return copy.copy(old)


def _global_holding(value: object) -> tuple[str, str] | None:
    """Where a library keeps a singleton, which a copy could not stand in for."""
    is_it = functools.partial(operator.is_, value)
    own_package = origins.package_of(type(value))
    modules = [module for module in tuple(sys.modules.values()) if type(module) is ModuleType]
    modules.sort(key=lambda module: not module.__name__.startswith(own_package))
    for module in (sys.modules.get(origins.module_of(type(value)), sys), *modules):
        namespace = kinds.instance_dict(module)
        if any(map(is_it, tuple(namespace.values()))) and origins.is_library_module(module):
            return module.__name__, next(
                name for name, held in tuple(namespace.items()) if is_it(held)
            )
    return None


_found_homes: dict[int, tuple[str, str]] = {}


def _home_of(value: object) -> tuple[str, str] | None:
    module, name = _found_homes.get(id(value), ("", ""))
    if vars(sys.modules.get(module, sys)).get(name) is value:
        return module, name
    if home := _global_holding(value):
        _found_homes[id(value)] = home
    return home


def _may_be_singleton(value: object) -> bool:
    is_unique = type(value).__name__ == "PRNGImpl" or isinstance(value, Primitive)
    return is_unique or kinds.is_sentinel(value)


class Known(NamedTuple):
    """The user's objects that a payload refers to."""

    in_signature: Sequence[Any]
    """What the signature's digest reached. Equal digests give the same objects in order."""
    at_path: Callable[[int], Any]


_Homes = dict[int, tuple[Any, tuple[str, str] | None]]
"""What `_global_holding`, which is slow, has said of each object."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any], homes: _Homes) -> None:
        super().__init__(file)
        self._refer, self._homes = refer, homes
        self.has_copied_more = False
        """Whether it has copied a class of the user's, or a view of another array."""

    def persistent_id(self, value: object) -> object:
        if type(value) in kinds.ATOMS or type(value) is tuple:
            return None
        if reference := self._refer(value):
            return reference
        if isinstance(value, jax.Device):
            return "device", value.platform, value.id
        is_instance = callable(value) and not isinstance(value, type | FunctionType)
        if is_instance and (name := origins.library_name(value)):
            return "name", name
        if _may_be_singleton(value):
            if id(value) not in self._homes:
                self._homes[id(value)] = value, _home_of(value)
            if place := self._homes[id(value)][1]:
                return "global", *place
        return None

    def reducer_override(self, value: Any) -> object:
        if type(value) is jax.tree_util.PyTreeDef:
            return trees.tree_node, (value.node_data(), value.children())
        if isinstance(value, type) and kinds.is_users_class(value):
            self.has_copied_more |= value.__module__ == "__main__" or "<" in value.__qualname__
        self.has_copied_more |= type(value) is np.ndarray and value.base is not None
        if (origins.module_of(type(value)), type(value).__name__) in Digest.SERIAL_NUMBERS:
            return _renumbered, (type(value), vars(value))
        if stand_in := jaxprs.stand_in_for(value):
            return stand_in
        if isinstance(value, Primitive) or (jaxprs.is_jaxpr(value) and value.effects):
            raise pickle.PicklingError(
                "its result holds a jaxpr with effects, or a primitive of its own"
            )
        if type(value) is FunctionType and not origins.library_name(value):
            # cloudpickle would copy its globals, and a callback must write to the real ones.
            module = value.__globals__.get("__name__", "")
            if module.startswith("namedtuple_"):
                return super().reducer_override(value)
            if getattr(sys.modules.get(module), "__dict__", None) is not value.__globals__:
                raise pickle.PicklingError(f"{value.__qualname__} belongs to no module")
            names = "__defaults__", "__kwdefaults__", "__qualname__"
            state = vars(value), {name: getattr(value, name) for name in names}
            arguments = value.__code__, module, value.__name__, value.__closure__
            return _make_function, arguments, state
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | memoryview, known: Known) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, reference: Any) -> object:
        match reference:
            case ("known", position):
                return self._known.in_signature[position]
            case ("path", number):
                return self._known.at_path(number)
            case ("device", platform, number):
                return next(device for device in jax.devices(platform) if device.id == number)
            case ("name", name):
                return pkgutil.resolve_name(name)
            case ("global", module, name):
                return getattr(importlib.import_module(module), name)
        raise pickle.UnpicklingError(f"unknown reference {reference!r}")


class Packer:
    def __init__(
        self,
        in_signature: Sequence[object],
        places: Mapping[int, tuple[Any, Source]],
        number_of: Callable[[Source], int],
    ) -> None:
        self._in_signature, self._places, self._number_of = in_signature, places, number_of
        self._positions = {id(value): position for position, value in enumerate(in_signature)}
        self._by_number: dict[int, Any] = {}
        self._homes: _Homes = {}

    def _refer(self, value: object) -> object:
        if (position := self._positions.get(id(value))) is not None:
            return "known", position
        if place := self._places.get(id(value)):
            self._by_number[number := self._number_of(place[1])] = value
            return "path", number
        return None

    def pack(self, value: object) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self._refer, self._homes).dump(value)
        return file.getvalue()

    def survives(self, value: object, may_copy: bool = False) -> bool:
        """Whether `value` is equal to what unpacking would give.

        With `may_copy`, it is enough that they hold the same. What was there before the trace goes
        by reference, so only the objects that the trace has made are copied, as its closures.
        """
        held = list(self._in_signature)

        def refer(part: object) -> object:
            # A jaxpr equals only itself, so each is compared apart, as text.
            if (reference := self._refer(part)) or not jaxprs.is_jaxpr(part):
                return reference
            held.append(part)
            return "known", len(held) - 1

        (pickler := _Pickler(file := io.BytesIO(), refer, self._homes)).dump(value)
        known, inner = Known(held, self._by_number.__getitem__), held[len(self._in_signature) :]
        copies = unpack(self.pack(inner), known)
        # A copy of the user's derivative rule would outlast an edit to it.
        if inner and (Digest(copies).codes or [*map(str, copies)] != [*map(str, inner)]):
            return False
        if (unpacked := unpack(file.getvalue(), known)) == value:
            return True
        return (
            may_copy
            and not pickler.has_copied_more
            and Digest(unpacked).digest == Digest(value).digest
        )


def unpack(data: bytes | memoryview, known: Known) -> Any:
    return _Unpickler(data, known).load()
