"""What a wrapper takes over from the callable that it wraps."""

import functools
from types import FunctionType
from typing import Any


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    return (name if isinstance(name, str) else type(function).__name__).rpartition("<locals>.")[2]


def copy_metadata(wrapper: Any, wrapped: Any) -> None:
    # A callable object's attributes are its state, which must not be copied.
    updated = functools.WRAPPER_UPDATES if isinstance(wrapped, FunctionType) else ()
    functools.update_wrapper(wrapper, wrapped, updated=updated)
