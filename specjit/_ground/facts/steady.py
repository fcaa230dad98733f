"""Skips the facts about libraries for as long as no dict on their paths has changed.

A trace has hundreds of them, and they hardly ever change.
"""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

from specjit._ground.facts.bindings import Bindings
from specjit._ground.facts.checks import Hold
from specjit._ground.facts.sources import Roots, Source
from specjit._ground.objects import kinds
from specjit._ground.python import dict_versions
from specjit._ground.python.dict_versions import Versions, dict_of

_IMMUTABLE = (tuple, frozenset, property, staticmethod, classmethod, MethodType, functools.partial)
_OF_THE_OBJECT = frozenset({"value", "identity", "object", "outline", "binding", "aliases"})
_OF_ITS_ITEMS = frozenset({"keys", "length", "size", "items", "set"})
_VIEWS = frozenset({"namespace", "contents", "keys", "values"})
"""The steps whose results stand for their parents."""
_STEPS = _VIEWS | {"attribute", "constant cell", "type", "name", "hooked", "item"}


def holders_behind(source: Source, check: str, key: Hashable) -> list[Source] | None:
    """The dicts, and owners of dicts, that a fact depends on. None if it depends on more."""
    if isinstance(key, Bindings):
        return []
    if check not in _OF_THE_OBJECT | _OF_ITS_ITEMS:
        return None
    looked_into = [source] * (check in _OF_ITS_ITEMS)
    for member in source.members:
        *steps, root = member.lineage()
        if root.step != "module":
            return None
        looked_into += [way.parent for way in steps if way.parent and way.step != "type"]
        for way in steps:
            is_dynamic = way.step == "attribute" and not _is_immutable(way.parent)
            if is_dynamic or way.step not in _STEPS:
                return None
    holders = [at for at in looked_into if not (at.step in _VIEWS or _is_immutable(at))]
    return holders if all(_has_a_counter(at.read(())) for at in holders) else None


def _is_immutable(source: Source | None) -> bool:
    return source is not None and type(source.read(())) in _IMMUTABLE


def _has_a_counter(holder: Any) -> bool:
    cls = type(holder)
    if issubclass(cls, dict):
        return cls in (dict, collections.defaultdict)
    is_plain = kinds.native_base(cls).__name__ in ("object", "function", "module", "type")
    return (
        is_plain
        and bool(cls.__dictoffset__)
        and (dict_versions.COUNTS_ATTRIBUTES or not _is_instance(holder))
    )


def _is_instance(holder: Any) -> bool:
    """Whether its dict can be replaced."""
    return kinds.native_base(type(holder)) is object


class Steady:
    def __init__(
        self,
        check: Callable[[Roots], Sequence[Any] | None],
        holders: Sequence[Any],
        bindings: Sequence[Bindings],
    ) -> None:
        """`check` tests the facts, and gives what is now at the paths of the `holders`."""
        self._check, self._holders = check, holders
        self._instances = [(each, dict_of(each)) for each in holders if _is_instance(each)]
        dicts = [each if isinstance(each, dict) else dict_of(each) for each in holders]
        self._versions = Versions([sys.modules, *dicts, *(each.namespace for each in bindings)])
        self.checked = b""

    def code(self, hold: Hold) -> str:
        """An expression that is true if the facts hold. It usually runs no Python function."""
        tests = [f"{hold(self._versions.read)}().tobytes() == {hold(self)}.checked"]
        for each, own in self._instances:
            if not any("__getattribute__" in vars(base) for base in type(each).__mro__[:-1]):
                tests.append(f"{hold(each)}.__dict__ is {hold(own)}")
            else:
                tests.append(f"object.__getattribute__({hold(each)}, '__dict__') is {hold(own)}")
        return f"{' and '.join(tests)} or {hold(self)}.hold()"

    def hold(self) -> bool:
        versions = self._versions()
        if (holders := self._check(())) is None:
            return False
        if all(
            map(operator.is_, holders, self._holders)
        ):  # Or else equal ones, with other counters.
            self.checked = versions if all(dict_of(a) is b for a, b in self._instances) else b""
        return True
