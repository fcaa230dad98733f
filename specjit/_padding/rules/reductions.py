"""Primitives that combine or compare the entries along an axis. Padding becomes their identity."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from specjit._jax.dimensions import is_symbolic
from specjit._padding import arrays
from specjit._padding.errors import NoRuleError
from specjit._padding.table import Operation, along_param, rule, unordered

IDENTITIES: dict[str, Callable[[Any], Any]] = {
    "sum": lambda dtype: 0,
    "prod": lambda dtype: 1,
    "max": arrays.lowest,
    "min": arrays.highest,
    "logsumexp": arrays.lowest,
    "and": lambda dtype: ~np.zeros((), dtype),
    "or": lambda dtype: 0,
    "xor": lambda dtype: 0,
}


def _with_identity(op: Operation, x: Any, prefix: str, axes: Any) -> Any:
    name = op.equation.primitive.name.removeprefix(prefix)
    is_padded = any(is_symbolic(op.shape()[axis]) for axis in axes)
    if is_padded and name != "sum" and jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise NoRuleError("on complex numbers")  # Beside an infinity or a NaN, none is an identity.
    return op.bind(op.mask(x, op.shape(), IDENTITIES[name](x.dtype), axes))


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor", unordered)
def _reduce(op: Operation, x: Any) -> Any:
    return _with_identity(op, x, "reduce_", op.params["axes"])


@rule("psum pmax pmin", unordered)
def _collective(op: Operation, x: Any) -> Any:
    """`vmap` turns a named axis into one of the array's own."""
    own = [axis for axis in op.params["axes"] if isinstance(axis, int)]
    return _with_identity(op, x, "p", own)


@rule("argmax argmin", along_param("axes"))
def _arg_reduce(op: Operation, x: Any) -> Any:
    """A tie goes to the first entry, which is a true one."""
    return _with_identity(op, x, "arg", op.params["axes"])


@rule("cumsum cumprod cummax cummin cumlogsumexp", unordered)
def _cumulative(op: Operation, x: Any) -> Any:
    return _with_identity(op, x, "cum", [op.params["axis"]])


@rule("reduce")
def _reduce_with(op: Operation, *operands: Any) -> Any:
    """Its initial values need not be identities, so each entry carries whether it is true."""
    axes, count = op.params["dimensions"], len(operands) // 2
    if (valid := op.valid(op.shape(), axes)) is None:
        return op.bind(*operands)

    def combine(left: Any, right: Any) -> Any:
        both = op.call(op.params["jaxpr"], [*left[1:], *right[1:]])
        chosen = (
            lax.select(left[0], lax.select(right[0], joined, a), b)
            for joined, a, b in zip(both, left[1:], right[1:], strict=True)
        )
        return (left[0] | right[0], *chosen)

    if op.differentiable and any(map(arrays.is_inexact, operands)):
        raise NoRuleError("under a transformation")
    flags = jnp.broadcast_to(valid, operands[0].shape)
    return lax.reduce((flags, *operands[:count]), (np.True_, *operands[count:]), combine, axes)[1:]


@rule("dot_general", unordered)
def _dot(op: Operation, left: Any, right: Any) -> Any:
    """Both sides are masked, since 0 times NaN is NaN."""
    (left_axes, right_axes), _ = op.params["dimension_numbers"]
    left = op.mask(left, op.shape(0), 0, left_axes)
    return op.bind(left, op.mask(right, op.shape(1), 0, right_axes))


def _sorts_last(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(np.nan, np.nan)
    return np.nan if jnp.issubdtype(dtype, jnp.floating) else arrays.highest(dtype)


@rule("sort", along_param("dimension"))
def _sort(op: Operation, *operands: Any) -> Any:
    """A stable sort leaves the padding behind the true entries that it ties with."""
    axis, count = op.params["dimension"], op.params["num_keys"]
    keys = [op.mask(key, op.shape(), _sorts_last(key.dtype), [axis]) for key in operands[:count]]
    is_stable = op.params["is_stable"] or (len(operands) > 1 and is_symbolic(op.shape()[axis]))
    return op.bind(*keys, *operands[count:], is_stable=is_stable)


@rule("top_k", along_param("axis"))
def _top_k(op: Operation, x: Any) -> Any:
    axis = op.params["axis"]
    masked = op.mask(x, op.shape(), arrays.lowest(x.dtype), [axis])
    if is_symbolic(op.shape()[axis]) and arrays.is_inexact(x):
        # XLA ranks a NaN with its sign bit set below -inf, and the one with all bits set lowest.
        is_lower = (jnp.isnan(masked) & jnp.signbit(masked)).any(axis, keepdims=True)
        all_bits = np.full(x.dtype.itemsize, 255, np.uint8).view(x.dtype)[0]
        fill = jnp.where(is_lower, all_bits, np.array(arrays.lowest(x.dtype), x.dtype))
        masked = op.mask(x, op.shape(), fill, [axis])
    stable = {"is_stable": True} if "is_stable" in op.params else {}
    return op.bind(masked, k=op.lengths.padded(op.params["k"]), **stable)
