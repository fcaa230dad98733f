"""Pickles a program. What the program shares with the user's objects goes by reference."""

import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import jax

from specjit import _origins as origins
from specjit._jax import trees
from specjit._keys import kinds


def _make_function(
    code: CodeType, module: str, name: str, cells: tuple[CellType, ...] | None
) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), name, None, cells)


def _global_holding(value: Any) -> tuple[str, str] | None:
    """Where a library keeps a singleton, which a copy could not stand in for."""
    home = sys.modules.get(type(value).__module__)
    for module in (home, *tuple(sys.modules.values())):
        if type(module) is ModuleType and origins.is_library_module(module):
            for name, held in tuple(vars(module).items()):
                if held is value:
                    return module.__name__, name
    return None


def _may_be_singleton(value: Any) -> bool:
    cls = type(value)
    if cls.__name__ == "PRNGImpl":
        return True
    compares_by_identity = cls.__eq__ is object.__eq__  # type: ignore[comparison-overlap]
    plain = kinds.native_base(cls) is object
    return plain and compares_by_identity and not kinds.attributes_of(value)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, known: Sequence[Any]) -> None:
        super().__init__(file)
        self._positions = {id(value): position for position, value in enumerate(known)}

    def persistent_id(self, value: Any) -> Any:
        if type(value) in kinds.ATOMS or type(value) is tuple:
            return None
        if (position := self._positions.get(id(value))) is not None:
            return "known", position
        if isinstance(value, jax.Device):
            return "device", value.platform, value.id
        if _may_be_singleton(value) and (place := _global_holding(value)):
            return "global", *place
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is jax.tree_util.PyTreeDef:
            return trees.tree_node, (value.node_data(), value.children())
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


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes | memoryview, known: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case ("known", position):
                return self._known[position]
            case ("device", platform, number):
                return next(device for device in jax.devices(platform) if device.id == number)
            case ("global", module, name):
                return getattr(importlib.import_module(module), name)
        raise pickle.UnpicklingError(f"unknown reference {reference!r}")


def pack(value: Any, known: Sequence[Any]) -> bytes:
    """`known` is what a strict walk reached, so equal keys give the same objects in order."""
    file = io.BytesIO()
    _Packer(file, known).dump(value)
    return file.getvalue()


def unpack(data: bytes | memoryview, known: Sequence[Any]) -> Any:
    return _Unpacker(data, known).load()
