"""Compares large arrays and containers by their contents, at the speed of C."""

import ctypes
import mmap
import pickle
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from specjit._ground.objects import kinds

SMALL_BYTES = 64 << 10
_MAX_SKELETON_BYTES = 256 << 20
_MUTABLE = (list, dict, set, bytearray)


class Copy:
    """What a large array held. Equal arrays get the same one, so it compares by identity."""

    __slots__ = ("__weakref__", "_data", "_outline", "_siblings")

    def __init__(self, array: np.ndarray, siblings: "weakref.WeakSet[Copy]") -> None:
        self._outline, self._data = _outline(array), array.tobytes("A")
        self._siblings = siblings  # Which live as long as one of them does.
        siblings.add(self)

    @property
    def nbytes(self) -> int:
        return len(self._data)

    def matches(self, array: np.ndarray) -> bool:
        if _outline(array) != self._outline:
            return False
        # `startswith` is a memcmp with any buffer, and the lengths are equal.
        return bool(self._data.startswith(np.asarray(array).ravel("A")))


_copies: weakref.WeakValueDictionary[Hashable, weakref.WeakSet[Copy]]
_copies = weakref.WeakValueDictionary()
"""By an array's outline and a sample of it."""


def _outline(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.flags.fnc


def _read_only_owner(array: object) -> object:
    """The array that all views lead to, unless its memory can be written on the way."""
    owner = base = array
    while isinstance(base, np.ndarray | memoryview):
        if isinstance(base, memoryview):
            base = base.obj
        elif base.flags.writeable:
            return None
        else:
            owner, base = base, base.base
    if isinstance(base, mmap.mmap):
        return owner if memoryview(base).readonly else None
    return owner if base is None or isinstance(base, bytes | jax.Array) else None


def bytes_to_compare(array: np.ndarray) -> int:
    return 0 if _read_only_owner(array) is not None else int(array.nbytes)


def array_key(array: np.ndarray) -> Hashable:
    """Equal for NumPy arrays that hold the same."""
    if array.nbytes <= SMALL_BYTES:
        return *_outline(array), np.ndarray.tobytes(array)
    if (owner := _read_only_owner(array)) is not None:
        return *_outline(array), array.strides, array.ctypes.data, kinds.identity(owner)
    array = np.asarray(array)
    sample = array.flat[:: array.size // 32 + 1].tobytes()
    siblings = _copies.setdefault((_outline(array), sample), weakref.WeakSet())
    equal = next((copy for copy in [*siblings] if copy.matches(array)), None)
    return equal or Copy(array, siblings)


def addresses(items: Iterable[object]) -> bytes:
    """Equal for the very same objects in the same order, as long as those are alive."""
    held = tuple(items)
    return ctypes.string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)


class _Other:
    """Marks the place of a value that is not plain data."""


class _Splitter(pickle.Pickler):
    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.others: list[Any] = []
        super().__init__(_Sink(self.chunks), 5)
        self.fast = True  # Otherwise it matters which equal strings are one object.

    def reducer_override(self, value: object) -> Any:
        if value is _Other:
            return NotImplemented
        self.others.append(value)
        return _Other, ()


class _Sink:
    def __init__(self, chunks: list[bytes]) -> None:
        self._chunks, self._size = chunks, 0

    def write(self, data: bytes) -> None:
        self._chunks.append(bytes(data))
        self._size += len(self._chunks[-1])
        if self._size > _MAX_SKELETON_BYTES:  # A few lists that hold each other twice can do that.
            raise ValueError


def split(items: tuple[object, ...]) -> tuple[bytes, list[object]] | None:
    """The plain data in `items` at any depth, and all other values. None if there is a cycle."""
    splitter = _Splitter()
    try:
        splitter.dump(items)
    except (RecursionError, ValueError, pickle.PicklingError):
        return None
    return b"".join(splitter.chunks), splitter.others


def containers_in(items: tuple[object, ...]) -> Iterator[object]:
    """The mutable containers that `split` went through."""
    pending = [items]
    while pending:
        for item in pending.pop():
            if type(item) in _MUTABLE:
                yield item
            if type(item) in (list, tuple, dict):
                pending.append(item.values() if type(item) is dict else item)  # type: ignore[arg-type]
