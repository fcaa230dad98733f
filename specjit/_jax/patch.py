"""Patches JAX for no longer than some thread needs it."""

import functools
import threading
from collections.abc import Callable
from typing import Any


class Patch:
    """Wraps some attributes of JAX's for as long as any thread is inside a `with` block."""

    def __init__(self, *targets: tuple[Any, str, Callable[[Any], Any]]) -> None:
        self._targets, self._lock, self._users = targets, threading.Lock(), 0
        self._originals: list[Any] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._originals = [getattr(owner, name) for owner, name, _ in self._targets]
                for (owner, name, wrap), old in zip(self._targets, self._originals, strict=True):
                    setattr(owner, name, functools.wraps(old, updated=())(wrap(old)))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for (owner, name, _), old in zip(self._targets, self._originals, strict=True):
                    setattr(owner, name, old)
