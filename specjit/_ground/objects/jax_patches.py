"""Finds the functions that a program has put inside JAX, whose own reads are not watched."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from specjit._ground import origins
from specjit._ground.jax_api import rules
from specjit._ground.python import bytecode
from specjit._ground.python.dict_versions import HAS_COUNTERS, Versions, dict_of

_filename = operator.attrgetter("__code__.co_filename")


def _users_functions(values: Iterable[Any]) -> list[FunctionType]:
    functions = [*filter(FunctionType.__instancecheck__, values)]
    files = {*itertools.filterfalse(origins.is_library_file, {*map(_filename, functions)})}
    suspects = (each for each in functions if _filename(each) in files) if files else ()
    return [each for each in suspects if not origins.is_library_function(each)]


def _users_rules(table: dict[Any, Any]) -> Iterator[FunctionType]:
    """For JAX's own primitives."""
    if _users_functions(rules.parts_of(table.values())):
        for primitive, rule in [*table.items()]:
            found = _users_functions(rules.parts_of([rule]))
            yield from found if found and origins.is_library_primitive(primitive) else ()


class _Scan:
    def __init__(self) -> None:
        self.modules = len(sys.modules)
        holders, self._tables = rules.own_holders()
        self._namespaces = [*map(dict_of, holders)]
        self._versions = Versions([*self._namespaces, *self._tables])
        self._scanned: tuple[object, list[str]] = None, []

    def patches(self) -> list[str]:
        if (versions := self._versions()) != self._scanned[0] or not HAS_COUNTERS:
            values = [*itertools.chain.from_iterable(map(dict.values, self._namespaces))]
            found = _users_functions(values)
            found += itertools.chain.from_iterable(map(_users_rules, self._tables))
            self._scanned = versions, sorted({bytecode.essence(each.__code__) for each in found})
        return self._scanned[1]


_last: list[_Scan] = []


def patches() -> list[str]:
    """The code of each. A trace that runs one is never skipped, since no path leads to it."""
    if not _last or _last[0].modules != len(sys.modules):
        _last[:] = [_Scan()]
    return _last[0].patches()
