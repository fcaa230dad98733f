"""Tracers that stand for what is not a JAX array, and the moment at which a value meets JAX."""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.jax_api.features import GUARDS
from specjit._ground.jax_api.patch import InPlace, Patch
from specjit._ground.python.trace_state import current

_register = GUARDS.need(".dtypes:register_canonicalize_value_handler", lambda cls, handler: None)
GUARDS.need("jax.core:Tracer._is_traced_array")


class StandIn(jax.core.Tracer):  # type: ignore[type-arg]
    """Each primitive takes `as_array()` in its place, so JAX never hands a stand-in back."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        _register(cls, cls.as_array)

    def as_array(self) -> Any:
        raise NotImplementedError

    def before_conversion(self, dtype: Any) -> Any:
        """What `jnp.array` is to convert. From NumPy's 64 bits it goes straight to `dtype`."""
        raise NotImplementedError

    def is_array_to(self, asker: FrameType) -> bool:
        """What `isinstance(self, jax.Array)` is to say."""
        raise NotImplementedError

    def _is_traced_array(self) -> bool:
        return self.is_array_to(origins.asker())


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), StandIn)


def as_array(value: Any) -> Any:
    """Anything but a stand-in stays as it is."""
    return value.as_array() if is_stand_in(value) else value


def _copying(canonicalize: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def copied(value: Any) -> Any:
        if type(value) is np.ndarray and (copies := current.numpy_copies) is not None:
            _, copy = copies.get(id(value), (None, None))
            if copy is None or copy.shape != value.shape or copy.tobytes() != value.tobytes():
                is_fixed = not value.flags.writeable and value.base is None
                _, copy = copies[id(value)] = value, value if is_fixed else value.copy()
            value = copy
        return canonicalize(value)

    return copied


def _giving_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return [*map(as_array, result)] if type(result) is list else as_array(result)

    return convert


def _converting(array: Callable[..., Any]) -> Callable[..., Any]:
    def convert(object: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return as_array(
            array(object if dtype is None else _early(object, dtype), dtype, *args, **kwargs)
        )

    return convert


def _early(value: Any, dtype: Any) -> Any:
    if type(value) in (list, tuple):
        return [_early(item, dtype) for item in value]
    return value.before_conversion(dtype) if is_stand_in(value) else value


_SHORTCUTS = (
    "asarray",
    "broadcast_in_dim",
    "concatenate",
    "reshape",
    "split",
    "squeeze",
    "transpose",
)
"""With nothing to do, these give back a tracer as it came, and so does `jnp.array`."""
_patch = Patch(
    (*GUARDS.place(".dtypes:canonicalize_value"), _copying),
    (InPlace(jax.numpy.array), "body", _converting),
    *((InPlace(GUARDS.need(f".lax.lax:{name}")), "body", _giving_arrays) for name in _SHORTCUTS),
)


@contextlib.contextmanager
def meeting_jax() -> Iterator[None]:
    """What meets JAX in the block becomes JAX's own: a stand-in an array, and a NumPy array a copy.

    A jaxpr shares the memory of its NumPy constants, which the function may go on to change.
    """
    with current.having(numpy_copies={}), _patch.held():
        yield
