"""Tells at once that none of many dicts has changed, by the counter that Python keeps in each."""

import ctypes
import functools
import gc
import operator
from collections.abc import Callable, Iterable
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
_FEW = 64


class Versions:
    """With `HAS_COUNTERS`, what `read` gives stays equal only if no dict changes."""

    def __init__(self, dicts: Iterable[dict[Any, Any]]) -> None:
        self._dicts = {id(each): each for each in dicts}  # Which must not be freed meanwhile.
        addresses = np.array([address + _OFFSET for address in self._dicts], np.intp)
        places = (addresses - (first := int(addresses.min()))) // 8
        # A view of all the memory between them, so that one indexing reads any number.
        span = {"data": (first, True), "shape": (int(places.max()) + 1,), "typestr": "u8"}
        memory = np.asarray(SimpleNamespace(__array_interface__=span | {"version": 3}))
        self._is_few = len(places) <= _FEW  # After a program, NumPy's code is out of the cache.
        self._read: Callable[[], Any] = functools.partial(memory.__getitem__, places)
        if self._is_few:
            self._read = functools.partial(operator.itemgetter(*places.tolist()), memory.data)

    def read(self) -> object:
        return self._read() if self._is_few else self._read().tobytes()

    def code(self, hold: Callable[[object], str]) -> str:
        """The same as an expression that runs no Python function."""
        return f"{hold(self._read)}()" + ("" if self._is_few else ".tobytes()")


def _is_counted(namespace: dict[str, Any], assign: Callable[[int], None]) -> bool:
    """Often enough for Python to specialize the instruction."""
    read, versions = Versions([namespace]).read, set()
    for value in range(100):
        assign(value)
        versions.add(read())
    return len(versions) == 100


class _Sample:
    def assign(self, value: int) -> None:
        self.value = value


HAS_COUNTERS = _is_counted(_table := dict[str, Any](), functools.partial(_table.__setitem__, "key"))
"""Python 3.14 has dropped them."""
COUNTS_ATTRIBUTES = _is_counted(vars(_sample := _Sample()), _sample.assign)


def dict_of(owner: object) -> dict[object, object]:
    """The very dict that holds the members of a module, a class or a read-only view."""
    is_view = type(owner) is MappingProxyType
    members = owner if is_view else object.__getattribute__(owner, "__dict__")
    return members if type(members) is dict else gc.get_referents(members)[0]
