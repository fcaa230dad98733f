"""What the names in a library's modules and classes stand for.

A trace uses hundreds of them, and programs hardly ever replace one. So they make one fact for each
module or class, and a hit checks all those at once.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specjit._keys import dict_versions, kinds
from specjit._keys.kinds import ABSENT
from specjit._keys.libraries import label
from specjit._keys.literals import freeze, is_frozen


def is_same(old: Any, new: Any) -> bool:
    return old is new or (is_frozen(old) and is_frozen(new) and freeze(old) == freeze(new))


class Bindings:
    """Some entries of one dict, as they are now."""

    __slots__ = ("keys", "namespace", "values")

    def __init__(self, namespace: dict[Any, Any], keys: Sequence[Any]) -> None:
        self.namespace, self.keys = namespace, tuple(keys)
        self.values = tuple(self._current())

    def _current(self) -> Iterator[Any]:
        return (kinds.unhooked(self.namespace.get(key, ABSENT)) for key in self.keys)

    def changes(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each key that has another value by now, with the old value and the new."""
        entries = zip(self.keys, self.values, self._current(), strict=True)
        return (entry for entry in entries if not is_same(*entry[1:]))

    def labels(self) -> str:
        return "\n".join(map(label, self.values))

    def first_difference(self, labels: str) -> Any:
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


class AllBindings:
    def __init__(self, parts: Sequence[Bindings]) -> None:
        self._parts = parts
        self._versions = dict_versions.versions_of(part.namespace for part in parts)
        self.checked: object = None
        """The versions of the dicts when they were last found to be right."""
        namespaces = [part.namespace for part in parts for _ in part.keys]
        keys = [key for part in parts for key in part.keys]
        self._look_up = functools.partial(map, dict.get, namespaces, keys, itertools.repeat(ABSENT))
        self._values = [value for part in parts for value in part.values]

    def code(self, hold: Callable[[Any], str]) -> str:
        """An expression for `hold()`, which usually runs no Python function."""
        if dict_versions.HAS_COUNTERS:
            quick = f"{hold(self._versions)}() == {hold(self)}.checked"
        else:
            quick = f"all(map({hold(operator.is_)}, {hold(self._look_up)}(), {hold(self._values)}))"
        return f"{quick} or {hold(self)}.hold()"

    def hold(self) -> bool:
        versions = self._versions()
        is_identical = all(map(operator.is_, self._look_up(), self._values))
        if not is_identical and any(any(part.changes()) for part in self._parts):
            return False
        self.checked = versions
        return True
