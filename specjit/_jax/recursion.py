"""JAX's flatten keeps the recursion levels that it has entered when it raises."""

import concurrent.futures
import ctypes
import sys
import traceback
from collections.abc import Callable
from typing import Any

leave_recursive_call: Callable[[], None] = ctypes.PYFUNCTYPE(None)(
    ("Py_LeaveRecursiveCall", ctypes.pythonapi)
)
"""Gives this thread back one level of recursion."""
_enter_recursive_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(
    ("Py_EnterRecursiveCall", ctypes.pythonapi)
)


def _levels_left() -> int:
    nested: list[Any] = []
    for depth in range(0, 20_000, 25):
        try:
            repr(nested)
        except RecursionError:
            return depth
        for _ in range(25):
            nested = [nested]
    return depth


def restore_recursion_levels() -> None:
    """Give this thread back all that it has lost. After a cycle, it has none left."""
    for _ in range(50):  # Enough to measure with.
        leave_recursive_call()
    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        full = fresh_thread.submit(_levels_left).result()
    in_use = sum(1 for _ in traceback.walk_stack(sys._getframe()))
    lost = full - in_use - _levels_left()
    for _ in range(abs(lost)):
        leave_recursive_call() if lost > 0 else _enter_recursive_call(b"")
