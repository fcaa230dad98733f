"""Tells whether somebody's `except` took an error that only tracing raises."""

import contextlib
import dis
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import jax

from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.jax_api import tracer_hooks
from specjit._ground.reasons import Reason

_NORMAL_EXITS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "RESUME")


class SwallowedError(UncompilableError, jax.errors.JAXTypeError):
    pass


def has_raised(finished: FrameType) -> bool:
    return dis.opname[finished.f_code.co_code[finished.f_lasti]] not in _NORMAL_EXITS


def _catcher_of(raiser: FrameType) -> FrameType | None:
    """The frame that stopped an error from `raiser`, or any error raised in its place.

    Ask once the frames have finished: it is the first that did not leave by an exception.
    """
    frame: FrameType | None = raiser
    while frame is not None and has_raised(frame):
        frame = frame.f_back
    return frame


def _is_jax_error(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_is_jax_error, value))
    return isinstance(value, type) and getattr(jax.errors, value.__name__, None) is value


def _expects_tracers(catcher: FrameType) -> bool:
    """Whether the code catches on purpose: it is JAX's, or it names one of JAX's errors."""
    code, namespace = catcher.f_code, catcher.f_globals
    if origins.is_machinery(code.co_filename) or namespace.get("__name__") == "logging":
        return True
    return any(
        (name.endswith("Error") and hasattr(jax.errors, name)) or _is_jax_error(namespace.get(name))
        for name in code.co_names
    )


def check(raisers: Iterable[FrameType]) -> None:
    """Once the traced function has returned, raise if it hid one of these frames' errors."""
    for raiser in raisers:
        if (catcher := _catcher_of(raiser)) and not _expects_tracers(catcher):
            name = f"{catcher.f_globals.get('__name__')}.{catcher.f_code.co_qualname}"
            raise SwallowedError(Reason.SWALLOWED_ERROR(catcher=name))


class _Raisers(list[FrameType]):
    def answer(self, tracer: Any, wanted: type, asker: CodeType) -> None:
        return None

    def refused(self, tracer: Any, frame: FrameType) -> None:
        self.append(frame)


@contextlib.contextmanager
def noticed() -> Iterator[None]:
    """`check` the refusals of all tracers in this block."""
    with tracer_hooks.listening(raisers := _Raisers()):
        yield
    check(raisers)
