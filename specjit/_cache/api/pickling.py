"""Pickles a specialized function wherever a plain one would go: by name, or else by value.

`pickle` stores a function of `__main__` by name, and cloudpickle by value. An object cannot ask
which of them is at work, so it hands over two plain functions, which each treats in its own way.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any


def _find(module: str, qualname: str) -> Any:
    steps = qualname.split(".")
    return functools.reduce(
        lambda at, name: getattr(at, name, None), steps, sys.modules.get(module)
    )


def attach_stand_ins(specialized: Any, function: object, options: object) -> None:
    def _pickled_name() -> None:
        pass

    def _pickled_contents() -> tuple[Any, Any]:
        return function, options

    for stand_in in _pickled_name, _pickled_contents:
        stand_in.__module__ = specialized.__module__
        stand_in.__qualname__ = f"{specialized.__qualname__}.{stand_in.__name__}"
        setattr(specialized, stand_in.__name__, stand_in)


def find(name: Callable[[], None] | None) -> Any:
    """The specialized function itself if `name` came by reference, and else None."""
    found = name and _find(name.__module__, name.__qualname__.rpartition(".")[0])
    return found if name and getattr(found, "_pickled_name", None) is name else None


def reduce(specialized: Any, function: Any, options: Any) -> tuple[Any, ...]:
    # The contents go as state, since a recursive function leads back to itself.
    name, state = specialized._pickled_name, specialized._pickled_contents
    if _find(name.__module__, name.__qualname__) is not name:
        name, state = None, (function, options)
    # cloudpickle would name the module of a method.
    return operator.methodcaller("_find_or_create", name), (type(specialized),), state
