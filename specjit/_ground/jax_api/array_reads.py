"""Notices Python taking the values out of concrete arrays, which no jaxpr shows."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from specjit._ground.jax_api.buffers import ConcreteArray
from specjit._ground.jax_api.features import LIFTING
from specjit._ground.python import cleanup
from specjit._ground.python.cleanup import Hold
from specjit._ground.python.trace_state import current

LIFTING.need(".array:ArrayImpl._value")
_ACCESSORS: tuple[str, ...]
_ACCESSORS = ("_value", "__dlpack__", "__cuda_array_interface__", "unsafe_buffer_pointer")
_ACCESSORS += ("__buffer__",) if sys.version_info >= (3, 12) else ()


class ArrayLog(set[int]):
    """The ids of arrays. Those that have died count as 0, since another may get their id."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []

    def note(self, array: Any) -> None:
        if (number := id(array)) not in self:
            self.add(number)
            self._references.append(weakref.ref(array, lambda _: self._forget(number)))

    def _forget(self, number: int) -> None:
        self.discard(number)
        self.add(0)


def note(array: Any) -> None:
    for log in current.array_logs:
        log.note(array)


def _noting(original: object) -> Any:
    def read(array: Any, *args: Any, **kwargs: Any) -> Any:
        note(array)
        found = original.__get__(array, type(array))
        return found if isinstance(original, property) else found(*args, **kwargs)

    return property(read) if isinstance(original, property) else read


def _buffer_slot() -> tuple[Any, Any] | None:
    """NumPy takes values through the buffer protocol, which Python 3.11 cannot override.

    Gives the type's slot for it, and a function to put there.
    """
    bf_getbuffer, tp_as_buffer = 1, 20  # The slot's number, and the word of a type that has it.
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    address = get_slot(("PyType_GetSlot", ctypes.pythonapi))(ConcreteArray, bf_getbuffer)
    word = ctypes.sizeof(ctypes.c_void_p)
    table = ctypes.c_void_p.from_address(id(ConcreteArray) + tp_as_buffer * word).value
    # A heap type holds its tables itself, so anything else is not the table.
    if not (address and table and 0 < table - id(ConcreteArray) < type.__basicsize__):
        return None
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
    slot, original = ctypes.c_void_p.from_address(table), prototype(address)

    def get_buffer(array: Any, view: int, flags: int) -> int:
        try:
            note(array)
            return original(array, view, flags)
        except BaseException as error:  # It cannot pass through C. NumPy goes on to `__array__`.
            cleanup.notice(error)
            return -1

    return (slot, prototype(get_buffer)) if slot.value == address else None


_slot = None if "__buffer__" in _ACCESSORS else _buffer_slot()
if not (_slot or "__buffer__" in vars(ConcreteArray)):
    LIFTING.switch_off("has arrays whose buffers cannot be watched")


def _install() -> Iterator[cleanup.Undo]:
    for name in vars(ConcreteArray).keys() & _ACCESSORS:
        original = vars(ConcreteArray)[name]
        yield functools.partial(setattr, ConcreteArray, name, original)
        setattr(ConcreteArray, name, _noting(original))
    if _slot:
        slot, get_buffer = _slot
        yield functools.partial(setattr, slot, "value", slot.value)
        slot.value = ctypes.cast(get_buffer, ctypes.c_void_p).value


@contextlib.contextmanager
def watching(changing: Sequence[object] = ()) -> Iterator[set[int]]:
    """Gives the ids of the arrays whose values this thread reads."""
    logs = *current.array_logs, (log := ArrayLog())
    with current.having(array_logs=logs, changing_arrays=changing), Hold(__name__, _install):
        yield log


def is_changing(array: Any) -> bool:
    """Whether the innermost watcher hopes to do without this array's value."""
    return any(array is each for each in current.changing_arrays)
