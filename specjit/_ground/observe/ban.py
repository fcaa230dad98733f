"""Forbids traces and compiles for a while."""

import contextlib
import threading
from collections.abc import Iterator

from specjit._ground.errors import SpecjitError
from specjit._ground.python.trace_state import current

_for_all_threads = 0
"""Only the main thread changes it."""


@contextlib.contextmanager
def no_compiles() -> Iterator[None]:
    """Inside this, a call that would trace or compile raises SpecjitError at once.

    Entered in the main thread, it covers every thread. In another, it covers only that one.
    """
    global _for_all_threads
    # Both count, since the blocks of asyncio tasks may end in any order.
    is_main = threading.current_thread() is threading.main_thread()
    _for_all_threads += is_main
    current.bans += 1
    try:
        yield
    finally:
        current.bans -= 1
        _for_all_threads -= is_main


def is_on() -> bool:
    return bool(current.bans or (_for_all_threads and not current.ignores_main_threads_ban))


def check(function: str, why: str) -> None:
    if is_on():
        raise SpecjitError(
            f"no_compiles() refuses to trace or compile {function}: {why}. Call its precompile "
            "with such arguments beforehand, or refuse the request."
        )
