"""Tells at once that none of many dicts has changed, by the counter that Python keeps in each."""

import ctypes
import functools
import gc
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

_Counter = ctypes.c_char * 8
_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)


def _reader(dicts: Iterable[dict[Any, Any]]) -> Callable[[], bytes]:
    counters = [_Counter.from_address(id(each) + _OFFSET) for each in dicts]
    return functools.partial(b"".join, counters)


def _has_counters() -> bool:
    """Python 3.14 has dropped them."""
    before = (read := _reader([sample := {0: 0}]))()
    sample[0] = 1
    return read() != before


HAS_COUNTERS = _has_counters()


def versions_of(dicts: Iterable[dict[Any, Any]]) -> Callable[[], object]:
    """Its results are equal only if no dict has changed. The caller must keep them all alive."""
    return _reader(dicts) if HAS_COUNTERS else object


def dict_of(owner: Any) -> dict[Any, Any]:
    """The very dict that holds the members of a module, a class or a read-only view."""
    is_view = type(owner) is MappingProxyType
    members = owner if is_view else object.__getattribute__(owner, "__dict__")
    return members if type(members) is dict else gc.get_referents(members)[0]
