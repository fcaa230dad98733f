"""The state behind `no_compiles`."""

import contextlib
import threading
from collections.abc import Iterator

from specjit._ground.errors import SpecjitError
from specjit._ground.python import cleanup


class _ThreadState(cleanup.ThreadState):
    depth = 0
    is_exempt = False


_thread = _ThreadState()
_for_all_threads = 0
"""Only the main thread changes it."""


@contextlib.contextmanager
def imposed() -> Iterator[None]:
    global _for_all_threads
    is_main = threading.current_thread() is threading.main_thread()
    _thread.depth += 1
    if is_main:
        _for_all_threads += 1
    try:
        yield
    finally:
        if is_main:
            _for_all_threads -= 1
        _thread.depth -= 1


@contextlib.contextmanager
def only_this_threads() -> Iterator[None]:
    """Lets a background thread compile on purpose while the main thread's ban is on."""
    before, _thread.is_exempt = _thread.is_exempt, True
    try:
        yield
    finally:
        _thread.is_exempt = before


def is_on() -> bool:
    return bool(_thread.depth or (_for_all_threads and not _thread.is_exempt))


def check(function: str, why: str) -> None:
    if is_on():
        raise SpecjitError(
            f"no_compiles() refuses to trace or compile {function}: {why}. Call its precompile "
            "with such arguments beforehand, or refuse the request."
        )
