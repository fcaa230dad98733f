"""Patches JAX for no longer than some thread needs it."""

import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any


class Patch:
    """Wraps some attributes of JAX's for as long as any thread is inside a `with` block.

    One that does not exist is wrapped as None.
    """

    def __init__(self, *targets: tuple[Any, str, Callable[[Any], Any]]) -> None:
        self._targets, self._lock, self._users = targets, threading.Lock(), 0
        self._undo: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = [self._wrap(*target) for target in self._targets]
            self._users += 1

    def _wrap(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> Callable[[], None]:
        old, is_own = getattr(owner, name, None), name in vars(owner)
        setattr(owner, name, functools.wraps(old, updated=())(wrap(old)) if old else wrap(old))
        if is_own:
            return functools.partial(setattr, owner, name, old)
        return functools.partial(delattr, owner, name)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for undo in self._undo:
                    undo()


def _forward(*args: Any, **kwargs: Any) -> Any:
    body: Any = "the body"  # `InPlace` swaps this constant.
    return body(*args, **kwargs)


class InPlace:
    """Lets a `Patch` of `body` change a function for all who hold it, and keep its identity."""

    def __init__(self, function: Any) -> None:
        if type(function) is not FunctionType or function.__closure__:
            function = lambda: None  # noqa: E731  # So JAX's stays as it is.
        body = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        body.__kwdefaults__ = function.__kwdefaults__
        vars(self).update(function=function, body=body)

    def __setattr__(self, name: str, body: Any) -> None:
        code = _forward.__code__
        constants = tuple(body if each == "the body" else each for each in code.co_consts)
        is_original = body is vars(self)["body"]
        changed = body.__code__ if is_original else code.replace(co_consts=constants)
        vars(self)["function"].__code__ = changed
