"""Python floats that vary in a program keep their 64 bits, even where JAX's arrays have 32.

The function sees such a float as a weakly typed array. Beside that goes its exact value, as two
uint32, which every loop, branch and transformation passes on unchanged.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from specjit._compiler.values.values import is_number
from specjit._ground.jax_api import avals

_UNLIKELY = np.float64(1.2345678912345e-307)
"""No compiler can tell that a value is not this one."""


def are_possible() -> bool:
    """Other backends have no 64-bit floats."""
    return jax.default_backend() in ("cpu", "gpu")


def bits_of(number: Any) -> Any:
    return np.array([number], np.float64).view(np.uint32)


def _double(operand: Array) -> Array:
    if operand.shape:
        return lax.bitcast_convert_type(operand, np.float64)
    return lax.convert_element_type(operand, np.float64)


def _opaque(value: Array, like: Array) -> Array:
    """XLA would fuse a product with a sum, and multiply by the inverse of a constant divisor."""
    return lax.select(lax.eq(like, _UNLIKELY), value * (1 + 2**-52), value)


@functools.partial(jax.jit, static_argnums=0)
def _apply(name: str, *operands: Array) -> Array:
    with jax.enable_x64(True):
        doubles = [*map(_double, operands)]
        if name == "truediv":
            doubles[1] = _opaque(doubles[1], doubles[0])
        result = (getattr(operator, name, None) or getattr(lax, name))(*doubles)
        return lax.bitcast_convert_type(_opaque(result, result), np.uint32)


@functools.partial(jax.jit, static_argnums=1)
def _narrowed(bits: Array, dtype: Any) -> Array:
    with jax.enable_x64(True):
        return lax.convert_element_type(_double(bits), dtype)


class Doubles:
    """Lives for one trace."""

    def __init__(self) -> None:
        self._exact: dict[int, tuple[Any, Array]] = {}
        """By the id of the array that the function sees."""

    def clear(self) -> None:
        self._exact.clear()

    def beside(self, tracers: Sequence[Any]) -> list[Array]:
        return [self._exact[id(each)][1] for each in tracers if id(each) in self._exact]

    def _operand(self, value: Any, read: Callable[[Any], Any] = lambda value: value) -> Any:
        if id(value) in self._exact:
            return read(self._exact[id(value)][1])
        if is_number(value) and value.owner.is_pythons:
            return value.owner.call(bits_of, value)
        return jnp.asarray(read(value)) if isinstance(value, jax.Array) else bits_of(value)

    def exact(self, value: Any, read: Callable[[Any], Any]) -> Array:
        """`read` renews a tracer."""
        operand = self._operand(value, read)
        return jnp.asarray(operand) if operand.shape else _apply("pos", operand)

    def seen(self, bits: Array) -> Array:
        """The array for the function."""
        dtype = jax.dtypes.canonicalize_dtype(float)
        array = avals.converted(_narrowed(bits, dtype), dtype, weak_type=True)
        self._exact[id(array)] = array, bits
        return array  # type: ignore[no-any-return]

    def operate(self, name: str, values: Sequence[Any]) -> Array:
        return self.seen(_apply(name, *map(self._operand, values)))
