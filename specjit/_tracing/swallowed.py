"""Tells whether somebody's `except` took an error that only tracing raises."""

import dis
from types import FrameType
from typing import Any

import jax

from specjit import _origins as origins

_NORMAL_EXITS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "RESUME")


def catcher_of(raiser: FrameType) -> FrameType | None:
    """The frame that stopped an error from `raiser`, or any error raised in its place.

    Ask once the frames have finished: it is the first that did not leave by an exception.
    """
    frame: FrameType | None = raiser
    while frame is not None:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in _NORMAL_EXITS:
            return frame
        frame = frame.f_back
    return None


def _is_jax_error(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_is_jax_error, value))
    return isinstance(value, type) and getattr(jax.errors, value.__name__, None) is value


def expects_tracers(catcher: FrameType) -> bool:
    """Whether the code catches on purpose: it is JAX's, or it names one of JAX's errors."""
    code, namespace = catcher.f_code, catcher.f_globals
    if origins.is_machinery(code.co_filename) or namespace.get("__name__") == "logging":
        return True
    return any(
        (name.endswith("Error") and hasattr(jax.errors, name)) or _is_jax_error(namespace.get(name))
        for name in code.co_names
    )
