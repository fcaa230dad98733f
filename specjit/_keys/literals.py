"""Keys a literal by a snapshot of its type and value, for the caches in memory."""

import dataclasses
from collections.abc import Hashable, Iterable
from types import CodeType, FunctionType
from typing import Any

import jax
import numpy as np

from specjit import _origins as origins
from specjit._jax import stages
from specjit._keys import kinds
from specjit._keys.walk import Walk

_EXACT = kinds.EXACT
_all_exact = _EXACT.issuperset


class Snapshot(Walk):
    """The value that some objects have now. Its key keeps none of them alive."""

    def __init__(self, named_values: Iterable[tuple[str, Any]]) -> None:
        super().__init__()
        for name, value in named_values:
            self.begin(name)
            self.visit(value)
        self.finish()
        self.key = tuple(self.tokens)

    def by_identity(self, value: Any, name: str | None = None) -> None:
        self.tokens.append(kinds.identity(value))

    def opaque(self, value: Any) -> None:
        # What a function or class merely refers to is read when tracing, as globals are.
        if not (self.in_code or isinstance(value, jax.core.Tracer | jax.Ref)):
            self.refuse(f"is a {type(value).__name__}, whose state cannot be read")
        self.by_identity(value)

    def device_array(self, value: Any) -> None:
        self.by_identity(value)

    def jax_value(self, value: Any) -> None:
        self.tokens += type(value), value

    def instance(self, value: Any, cls: type) -> None:
        if cls is jax.Ref:  # A program reads and writes the live reference.
            self.by_identity(value)
        else:
            super().instance(value, cls)

    def class_attribute(self, name: str, value: Any) -> None:
        if hasattr(type(value), "__get__"):  # A method: it may be replaced, but holds no data.
            self.tokens.append(name)
            self.by_identity(value)
        elif not name.startswith("__"):
            super().class_attribute(name, value)

    def library_attribute(self, value: Any, name: str, users: Iterable[CodeType]) -> None:
        if type(value) in kinds.ATOMS or isinstance(value, dict | list | tuple):
            self.visit(value)
        elif callable(value) and origins.library_name(value) is None:
            self.visit(value)  # A bound method is a new object each time.
        else:
            self.by_identity(value)

    def parts_of(self, value: Any, cls: type) -> tuple[Any, ...] | None:
        # A jitted function keeps the traces that it has made, whatever its globals become.
        if stages.jit_options(value) is not None:
            self.by_identity(value)
            return ()
        return super().parts_of(value, cls)


def freeze(value: Any) -> Hashable:
    """The key of one literal. This runs on every call, so the common kinds skip the walk."""
    cls: Any = type(value)
    if cls is tuple:
        types = tuple(map(type, value))
        if _all_exact(types) and len(types) < Walk.MAX_ITEMS:
            return types, value
    elif cls in _EXACT:
        return cls, value
    elif callable(value) and origins.library_name(value):
        return kinds.identity(value)
    return Snapshot([("", value)]).key


def is_frozen(value: Any) -> bool:
    """Whether the key of this very object can never change."""
    if type(value) is tuple:
        return _all_exact(map(type, value)) or all(map(is_frozen, value))
    return type(value) in kinds.ATOMS or isinstance(value, np.dtype)


def is_constant(value: Any) -> bool:
    """Whether one object can be handed out as the result of many calls."""
    if type(value) in kinds.ATOMS or isinstance(value, (type, *kinds.IMMUTABLE)):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if isinstance(value, slice):
        return is_constant((value.start, value.stop, value.step))
    if isinstance(value, FunctionType) and not value.__closure__:
        return is_constant((value.__defaults__, *(value.__kwdefaults__ or {}).values()))
    if dataclasses.is_dataclass(value) and getattr(value, "__dataclass_params__").frozen:  # noqa: B009
        return all(map(is_constant, kinds.attributes_of(value).values()))
    return origins.library_name(value) is not None
