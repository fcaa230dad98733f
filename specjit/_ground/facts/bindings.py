"""What the names in a library's modules and classes stand for.

A trace uses hundreds of them, and programs hardly ever replace one. So they make one fact for each
module or class.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specjit._ground.objects import kinds
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.objects.libraries import label
from specjit._ground.objects.literals import freeze, is_frozen

FEW = 16
"""So many are quickest to test one by one."""


def is_same(old: object, new: object) -> bool:
    return old is new or (is_frozen(old) and is_frozen(new) and freeze(old) == freeze(new))


class Bindings:
    """Some entries of one dict, as they are now."""

    __slots__ = ("keys", "namespace", "values")

    def __init__(self, namespace: dict[Any, Any], keys: Sequence[object]) -> None:
        self.namespace, self.keys = namespace, tuple(keys)
        self.values = tuple(self._current())

    def _current(self) -> Iterator[object]:
        return (kinds.unhooked(self.namespace.get(key, ABSENT)) for key in self.keys)

    def changes(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each key that has another value by now, with the old value and the new."""
        entries = zip(self.keys, self.values, self._current(), strict=True)
        return (entry for entry in entries if not is_same(*entry[1:]))

    def labels(self) -> str:
        return "\n".join(map(label, self.values))

    def first_difference(self, labels: str) -> object:
        pairs = zip(self.keys, labels.split("\n"), self.labels().split("\n"), strict=False)
        return next((key for key, old, new in pairs if old != new), "...")

    def __hash__(self) -> int:
        return hash(self.keys)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Bindings)
            and (id(self.namespace), self.keys) == (id(other.namespace), other.keys)
            and all(map(is_same, self.values, other.values))
        )


def code_for_all(parts: Sequence[Bindings], hold: Callable[[Any], str]) -> str:
    """An expression that is true if none of them has changed."""
    namespaces = [part.namespace for part in parts for _ in part.keys]
    keys = [key for part in parts for key in part.keys]
    look_up = functools.partial(map, dict.get, namespaces, keys, itertools.repeat(ABSENT))
    values = [value for part in parts for value in part.values]
    is_identical = f"all(map({hold(operator.is_)}, {hold(look_up)}(), {hold(values)}))"
    if len(keys) <= FEW:
        entries = zip(map(hold, namespaces), map(hold, keys), values, strict=True)
        tests = (
            f"{k} not in {n}" if v is ABSENT else f"{n}.get({k}) is {hold(v)}"
            for n, k, v in entries
        )
        is_identical = " and ".join(tests) or "True"
    return f"{is_identical} or not any(map(any, map({hold(Bindings.changes)}, {hold(parts)})))"
