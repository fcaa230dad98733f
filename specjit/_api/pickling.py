"""Pickles a specialized function wherever a plain one would go: by name, or else by value.

`pickle` stores a function of `__main__` by name, and cloudpickle by value. An object cannot ask
which of them is at work, so it hands over two plain functions, which each treats in its own way.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any


def _find(module: str, qualname: str) -> Any:
    steps = qualname.split(".")
    return functools.reduce(
        lambda at, name: getattr(at, name, None), steps, sys.modules.get(module)
    )


def attach_stand_ins(specialized: Any, function: Any, settings: Any) -> None:
    def _pickled_name() -> None:
        pass

    def _pickled_contents() -> tuple[Any, Any]:
        return function, settings

    for stand_in in _pickled_name, _pickled_contents:
        stand_in.__module__ = specialized.__module__
        stand_in.__qualname__ = f"{specialized.__qualname__}.{stand_in.__name__}"
        setattr(specialized, stand_in.__name__, stand_in)


def find_or_create(cls: type, name: Callable[[], None] | None) -> Any:
    """The function itself if `name` came by reference. Otherwise a blank one, to be filled in."""
    if name is not None:
        found = _find(name.__module__, name.__qualname__.rpartition(".")[0])
        if getattr(found, "_pickled_name", None) is name:
            return found
    return object.__new__(cls)


def reduce(specialized: Any, function: Any, settings: Any) -> Any:
    # The contents go as state, since a recursive function leads back to itself.
    name = specialized._pickled_name
    if _find(name.__module__, name.__qualname__) is name:
        return find_or_create, (type(specialized), name), specialized._pickled_contents
    return find_or_create, (type(specialized), None), (function, settings)
