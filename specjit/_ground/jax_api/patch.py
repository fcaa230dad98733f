"""Patches JAX for no longer than some thread needs it."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FunctionType
from typing import Any

from specjit._ground.python.cleanup import Hold, Undo


class Patch:
    """Wraps some attributes of JAX's for as long as any thread is inside `held()`.

    One that does not exist is wrapped as None.
    """

    def __init__(self, *targets: tuple[Any, str, Callable[[Any], Any]]) -> None:
        self._targets = targets

    def held(self) -> Hold:
        return Hold(self, self._install)

    def _install(self) -> Iterator[Undo]:
        for owner, name, wrap in self._targets:
            old, is_own = getattr(owner, name, None), name in vars(owner)
            yield partial(setattr, owner, name, old) if is_own else partial(_delete, owner, name)
            setattr(owner, name, wraps(old, updated=())(wrap(old)) if old else wrap(old))


def _delete(owner: object, name: str) -> None:
    if name in vars(owner):
        delattr(owner, name)


def _forward(*args: Any, **kwargs: Any) -> Any:
    body: Any = "the body"  # `InPlace` swaps this constant.
    return body(*args, **kwargs)


class InPlace:
    """Lets a `Patch` of `body` change a function for all who hold it, and keep its identity."""

    def __init__(self, function: object) -> None:
        if type(function) is not FunctionType or function.__closure__:
            function = lambda: None  # noqa: E731  # So JAX's stays as it is.
        body = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        body.__kwdefaults__ = function.__kwdefaults__
        vars(self).update(function=function, body=body)

    def __setattr__(self, name: str, body: object) -> None:
        code = _forward.__code__
        constants = tuple(body if each == "the body" else each for each in code.co_consts)
        is_original = body is vars(self)["body"]
        changed = body.__code__ if is_original else code.replace(co_consts=constants)
        vars(self)["function"].__code__ = changed
