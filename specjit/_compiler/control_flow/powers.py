"""`x ** k` for a Python int that varies. JAX's power of two arrays is not quite the same."""

from typing import Any

import jax
import jax.numpy as jnp

from specjit._compiler.control_flow.numbers import Interval
from specjit._compiler.control_flow.refusals import Mismatch
from specjit._ground.reasons import Reason

_OF_INTEGERS = Interval(0, 63)
"""JAX reads six bits of the exponent."""


@jax.custom_jvp
def _power(base: Any, exponent: Any) -> Any:
    """Half precision would round the exponent, and so lose the sign of `(-1) ** 257`."""
    if base.dtype.itemsize < 4:
        return (base.astype(jnp.float32) ** exponent).astype(base.dtype)
    return base**exponent


def _derivative(tangent: Any, _: Any, base: Any, exponent: Any) -> Any:
    """JAX's own goes on to `0 * 0**-1`, so that a higher derivative at 0 is NaN."""
    return tangent * exponent * _power(base, jnp.where(exponent == 0, 0, exponent - 1))


_power.defjvps(_derivative, None)


def integer_power(base: Any, exponent: Any, interval: Interval) -> Any:
    if jnp.issubdtype(exponent.dtype, jnp.integer):
        if jnp.issubdtype(base.dtype, jnp.inexact):
            return _power(base, exponent)
        if base.dtype != bool and _OF_INTEGERS.covers(interval):
            return base**exponent
    raise Mismatch(Reason.PYTHON_ARITHMETIC(action="raises an array to a Python int"))
