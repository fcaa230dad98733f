"""Work in other threads, also once the main thread has ended and Python has begun to shut down."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

is_exiting = False
"""Whether the last wait for uploads has begun. A worker or an exit handler may yet store more."""


def start(action: Callable[[], Any], name: str) -> futures.Future[Any]:
    """Run `action` in a thread that can be left behind, or here if Python starts no more."""
    future: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=f"specjit {name}", daemon=True).start()
    except RuntimeError:  # Python 3.12.0 to 3.12.2, once the main thread has ended.
        run()
    return future


def after_fork(action: Callable[[], None]) -> None:
    """A forked child has its parent's queues and locks, but not the threads that serve them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class LastingPool(futures.ThreadPoolExecutor):
    """Takes the place of a pool of Python's own, which refuses work once the main thread ends."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        return start(functools.partial(fn, *args, **kwargs), "helper")
