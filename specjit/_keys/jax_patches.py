"""Finds the functions that a program has put inside JAX, whose own reads are not watched."""

import itertools
import operator
import sys
from types import FunctionType

from specjit import _origins as origins
from specjit._jax import rules
from specjit._keys import bytecode
from specjit._keys.dict_versions import HAS_COUNTERS, Versions, dict_of

_filename = operator.attrgetter("__code__.co_filename")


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
            functions = [*filter(FunctionType.__instancecheck__, values)]
            functions += (f for table in self._tables for f in rules.functions_in_rules(table))
            files = {*itertools.filterfalse(origins.is_library_file, {*map(_filename, functions)})}
            users = (f for f in functions if _filename(f) in files) if files else ()
            found = {f.__code__ for f in users if not origins.is_library_function(f)}
            self._scanned = versions, sorted(map(bytecode.essence, found))
        return self._scanned[1]


_last: list[_Scan] = []


def patches() -> list[str]:
    """The code of each. A trace that runs one is never skipped, since no path leads to it."""
    if not _last or _last[0].modules != len(sys.modules):
        _last[:] = [_Scan()]
    return _last[0].patches()
