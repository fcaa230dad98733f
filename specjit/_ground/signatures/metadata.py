"""What `==` cannot see in a tree's metadata: `1` equals `1.0` and `True`, and `0.0` equals `-0.0`.

JAX compares metadata with `==`, so whatever relies on that compares the numbers' types as well.
"""

import dataclasses
import functools
import math
import numbers
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground.integrations import for_class
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import is_frozen
from specjit._ground.origins import module_of

_NUMBERS = (int, float, numbers.Number, np.bool_)

_Keys = tuple[Hashable, ...]


def _compared_parts(value: Any) -> Iterable[tuple[Hashable, object]]:
    """What `==` looks at in a value, by keys that are equal where two values are."""
    cls: Any = type(value)
    if issubclass(cls, tuple | list):
        return enumerate(value)
    if issubclass(cls, set | frozenset):
        return ((member, member) for member in value)
    if issubclass(cls, Mapping):
        return ((key, (key, item)) for key, item in value.items())
    if cls is slice:
        return enumerate((value.start, value.stop, value.step))
    if cls is jax.tree_util.PyTreeDef:
        return enumerate([value.node_data(), *value.children()])
    if cls.__eq__ is object.__eq__ or module_of(cls).startswith(("builtins", "jax.", "jaxlib.")):
        return ()
    attributes = kinds.attributes_of(value)
    if dataclasses.is_dataclass(cls):
        return ((f.name, attributes.get(f.name)) for f in dataclasses.fields(cls) if f.compare)
    # The others may be caches, which fill while the object stays equal.
    return (
        (name, item)
        for name, item in attributes.items()
        if name[0] != "_" and not isinstance(getattr(cls, name, None), functools.cached_property)
    )


def _numbers(value: object) -> Iterator[tuple[_Keys, object]]:
    pending: list[tuple[_Keys, object, tuple[object, ...]]] = [((), value, ())]
    while pending:
        path, value, holders = pending.pop()
        if type(value) is str or value is None:
            continue
        if issubclass(type(value), _NUMBERS):
            yield path, value
        elif not any(value is holder for holder in holders):
            holders = (*holders, value)
            pending += [((*path, key), part, holders) for key, part in _compared_parts(value)]


def _signs_of_zeros(number: object) -> tuple[float, ...]:
    if not isinstance(number, float | complex | np.inexact):
        return ()
    return tuple(math.copysign(1, part) for part in (number.real, number.imag) if part == 0)


def has_numbers(value: object) -> bool:
    return next(_numbers(value), None) is not None


def needs_types(node: object, metadata: object) -> bool:
    """Whether a node's metadata has numbers, other than a library's own flags."""
    return has_numbers(for_class(type(node)).without_flags(node, metadata))


def number_types(value: object) -> frozenset[Hashable]:
    """Tells apart values that are equal. Plain ints are left out, so it is often empty."""
    return frozenset(
        (path, kinds.identity(type(number)), _signs_of_zeros(number))
        for path, number in _numbers(value)
        if type(number) is not int
    )


class _SameTypes:
    """Looks through a value only if it is not the `last` one that had the right types."""

    def __init__(self, value: object) -> None:
        self._types = number_types(value)
        self._remember(value)

    def _remember(self, value: object) -> None:
        try:
            self.last: Callable[[], Any] = weakref.ref(value)
        except TypeError:
            self.last = lambda: value

    def __call__(self, value: object) -> bool:
        if is_same := number_types(value) == self._types:
            self._remember(value)
        return is_same


class TypeTest(NamedTuple):
    """Generated code for whether a value that equals some other has its `number_types` too."""

    template: str
    held: list[Any]

    @classmethod
    def like(cls, value: object) -> "TypeTest":
        held: list[Any] = []

        def hold(item: object) -> str:
            held.append(item)
            return f"{{{len(held)}}}"

        def test(name: str, value: object) -> str:
            if type(value) is bool:
                return f"{name} is {value}"
            if type(value) in (int, float) and (value or type(value) is int):
                return f"type({name}) is {type(value).__name__}"
            if not isinstance(value, tuple | list):
                same = hold(_SameTypes(value))
                return f"({name} is {same}.last() or {same}({name}))"
            items = (test(f"{name}[{i}]", v) for i, v in enumerate(value) if has_numbers(v))
            base = "tuple" if isinstance(value, tuple) else "list"
            return " and ".join([f"isinstance({name}, {base})", *items])

        shortcut = (
            f"{{0}} is {hold(value)} or " if type(value) is tuple and is_frozen(value) else ""
        )
        return cls(shortcut + test("{0}", value), held)

    def code(self, name: str, hold: Callable[[Any], str]) -> str:
        return self.template.format(name, *map(hold, self.held))
