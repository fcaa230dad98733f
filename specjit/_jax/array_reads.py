"""Notices Python taking the values out of concrete arrays, which no jaxpr shows."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specjit._jax.buffers import ConcreteArray
from specjit._jax.features import LIFTING

LIFTING.need(".array:ArrayImpl._value")
_ACCESSORS = ("_value", "__dlpack__", "__cuda_array_interface__", "unsafe_buffer_pointer")
_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_GET_BUFFER_SLOT, _BUFFER_FIELD = 1, 20
"""`Py_bf_getbuffer`, and the place of `tp_as_buffer` among the words of a type."""


class _Thread(threading.local):
    logs: tuple[set[int], ...] = ()
    changing: Sequence[Any] = ()


_thread, _lock = _Thread(), threading.Lock()
_originals: dict[str, Any] = {}
_users = 0


def note(array: Any) -> None:
    for log in _thread.logs:
        log.add(id(array))


def _noting(original: Any) -> Any:
    def read(array: Any, *args: Any, **kwargs: Any) -> Any:
        note(array)
        found = original.__get__(array, type(array))
        return found if isinstance(original, property) else found(*args, **kwargs)

    return property(read) if isinstance(original, property) else read


def _buffer_slot() -> tuple[Any, Any, Any] | None:
    """NumPy takes values through the buffer protocol, which Python 3.11 cannot override."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    address = get_slot(("PyType_GetSlot", ctypes.pythonapi))(ConcreteArray, _GET_BUFFER_SLOT)
    word = ctypes.sizeof(ctypes.c_void_p)
    table = ctypes.c_void_p.from_address(id(ConcreteArray) + _BUFFER_FIELD * word).value
    # A heap type holds its tables itself, so anything else is not the table.
    if not (address and table and 0 < table - id(ConcreteArray) < type.__basicsize__):
        return None
    slot, original = ctypes.c_void_p.from_address(table), _GetBuffer(address)

    def get_buffer(array: Any, view: int, flags: int) -> int:
        note(array)
        try:
            return original(array, view, flags)
        except Exception:  # NumPy goes on to `__array__`.
            return -1

    return (slot, address, _GetBuffer(get_buffer)) if slot.value == address else None


_buffer = _buffer_slot()
if _buffer is None:
    LIFTING.switch_off("has arrays whose buffers cannot be watched")


def _install(replace: Callable[[Any], Any], get_buffer: Any) -> None:
    assert _buffer is not None
    for name, original in _originals.items():
        setattr(ConcreteArray, name, replace(original))
    _buffer[0].value = ctypes.cast(get_buffer, ctypes.c_void_p).value


@contextlib.contextmanager
def watching(changing: Sequence[Any] = ()) -> Iterator[set[int]]:
    """Gives the ids of the arrays whose values this thread reads."""
    global _users
    assert _buffer is not None
    outer, log = (_thread.logs, _thread.changing), set[int]()
    with _lock:
        if not _users:
            own = vars(ConcreteArray)
            _originals.update({name: own[name] for name in _ACCESSORS if name in own})
            _install(_noting, _buffer[2])
        _users += 1
    try:
        _thread.logs, _thread.changing = (*outer[0], log), changing
        yield log
    finally:
        _thread.logs, _thread.changing = outer
        with _lock:
            _users -= 1
            if not _users:
                _install(lambda original: original, _buffer[1])


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    logs, _thread.logs = _thread.logs, ()
    try:
        yield
    finally:
        _thread.logs = logs


def is_changing(array: Any) -> bool:
    """Whether the innermost watcher hopes to do without this array's value."""
    return any(array is each for each in _thread.changing)
