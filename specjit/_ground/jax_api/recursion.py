"""JAX's flatten keeps the recursion levels that it has entered when it raises."""

import bisect
import concurrent.futures
import ctypes
import sys
import traceback
from collections.abc import Callable
from typing import Any

_MOST_LEVELS = 12_000
_SPARE_LEVELS = (None,) * 50
"""Enough to measure with. Looping over a tuple takes no level, as calling `range` does."""

leave_recursive_call: Callable[[], None] = ctypes.PYFUNCTYPE(None)(
    ("Py_LeaveRecursiveCall", ctypes.pythonapi)
)
"""Gives this thread back one level of recursion."""
_enter_recursive_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(
    ("Py_EnterRecursiveCall", ctypes.pythonapi)
)


def _levels_left() -> int:
    """How deep two nested lists can be compared."""
    left: list[Any] = [[]]
    right: list[Any] = [[]]
    for _ in range(_MOST_LEVELS):
        left.append([left[-1]])
        right.append([right[-1]])

    def overflows(depth: int) -> bool:
        try:
            return bool(left[depth] != right[depth])
        except RecursionError:
            return True

    return bisect.bisect(range(_MOST_LEVELS), False, key=overflows)


def restore_recursion_levels() -> None:
    """Give this thread back all that it has lost. After a cycle, it has none left."""
    for _ in _SPARE_LEVELS:
        leave_recursive_call()
    if sys.version_info >= (3, 14):  # It measures the stack, and has no counter.
        return
    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        full = fresh_thread.submit(_levels_left).result()
    in_use = sum(1 for _ in traceback.walk_stack(sys._getframe()))
    lost = full - in_use - _levels_left()
    for _ in range(abs(lost)):
        leave_recursive_call() if lost > 0 else _enter_recursive_call(b"")
