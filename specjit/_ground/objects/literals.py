"""Keys literals for the caches in memory."""

import dataclasses
import enum
import struct
from collections.abc import Collection, Hashable
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np

from specjit._ground import origins
from specjit._ground.jax_api import stages
from specjit._ground.objects import kinds, tables
from specjit._ground.objects.children import Children
from specjit._ground.objects.walk import Walk
from specjit._ground.reasons import with_article

_EXACT = kinds.EXACT
_all_exact = _EXACT.issuperset
_NAMED = (type, enum.Enum)
_FROZEN = (np.dtype, np.generic, *kinds.JAX_VALUES)


class ByType(NamedTuple):
    token: Hashable


class Snapshot(Walk):
    """The value that an object has now. Its key keeps nothing alive."""

    def __init__(self, value: object, lenient: bool = False) -> None:
        """If `lenient`, what cannot be read goes by identity."""
        super().__init__()
        self._lenient = lenient
        self.begin("")
        self.visit(value)
        self.finish()
        self.key = tuple(self.tokens)

    def by_identity(self, value: object, name: str | None = None) -> None:
        self.tokens.append(kinds.identity(value))

    def opaque(self, value: object) -> None:
        if not (self._lenient or self.in_library or kinds.has_no_state_to_read(value)):
            self.refuse(f"is {with_article(type(value).__name__)}, whose state cannot be read")
        self.by_identity(value)

    def array_data(self, value: np.ndarray) -> None:
        self.tokens.append(tables.array_key(value))

    def device_array(self, value: object) -> None:
        self.by_identity(value)

    def jax_value(self, value: object) -> None:
        self.tokens += type(value), value

    def instance(self, value: object, inside: Children) -> None:
        # A program reads and writes the live reference.
        if type(value) is jax.Ref or issubclass(type(value), jax.extend.core.Primitive):
            self.by_identity(value)
        else:
            super().instance(value, inside)

    def class_attribute(self, name: str, value: object) -> None:
        if hasattr(type(value), "__get__"):  # A method: it may be replaced, but holds no data.
            self.tokens.append(name)
            self.by_identity(value)
        elif not name.startswith("__"):
            super().class_attribute(name, value)

    def parts_of(self, value: object, inside: Children) -> tuple[object, ...] | None:
        # A jitted function keeps the traces that it has made, whatever its globals become.
        if stages.jit_options(value) is not None:
            self.by_identity(value)
            return ()
        return super().parts_of(value, inside)


def freeze(value: Any) -> Hashable:
    """The key of all that a value holds. The common kinds skip the walk."""
    cls: Any = type(value)
    if cls is tuple:
        types = tuple(map(type, value))
        if _all_exact(types):
            return types, value
    elif cls in _EXACT:
        return cls, value
    elif cls is float:
        return cls, struct.pack("d", value)
    elif value is kinds.ABSENT or (callable(value) and origins.library_name(value)):
        return kinds.identity(value)
    return Snapshot(value, lenient=True).key


def is_frozen(value: Any, depth: int = 8) -> bool:
    """Whether the key of this very object can never change."""
    if (cls := type(value)) is tuple:
        if _all_exact(map(type, value)):
            return len(value) < Walk.MAX_ITEMS  # A signature with a longer one is slow to hash.
        return bool(depth) and len(value) < 1000 and all(is_frozen(v, depth - 1) for v in value)
    return cls in kinds.ATOMS or (issubclass(cls, _FROZEN) and not issubclass(cls, np.void))


def all_frozen(values: Collection[object]) -> bool:
    return kinds.ATOMS.issuperset(map(type, values)) or all(map(is_frozen, values))


def _is_named(value: object) -> bool:
    return issubclass(type(value), _NAMED) or kinds.is_library_definition(value)


def is_keyed_by_type(value: object) -> bool:
    """Whether the signature has only this literal's type, and leaves the rest to facts."""
    return not (is_frozen(value) or _is_named(value))


def literal_key(value: object) -> Hashable:
    """What the signature has of a literal."""
    cls: Any = type(value)
    if cls in _EXACT:
        return cls, value
    if is_frozen(value):
        return freeze(value)
    return kinds.identity(value) if _is_named(value) else ByType(kinds.identity(cls))


def is_constant(value: object) -> bool:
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
