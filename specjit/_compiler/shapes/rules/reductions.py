"""Primitives that combine or compare the entries along an axis. Padding becomes their identity."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.shapes.table import Operation, along_param, opened, rule, unordered
from specjit._ground.jax_api import jaxprs
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.reasons import Reason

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
_REDUCERS = {"add": "sum", "mul": "prod"} | {
    name: name for name in ("max", "min", "and", "or", "xor")
}


def require_identity(op: Operation) -> None:
    """How often XLA applies an initial value depends on the length, and on the backend."""
    body, (x, *initial) = opened(op.params["jaxpr"]), op.equation.invars
    if len(initial) == len(body.eqns) == 1 and not jnp.issubdtype(x.aval.dtype, np.complexfloating):
        (step,) = body.eqns
        is_plain = step.invars in (body.invars, body.invars[::-1]) and step.outvars == body.outvars
        name = _REDUCERS.get(step.primitive.name)
        if is_plain and name and jaxprs.host_number(*initial) == IDENTITIES[name](x.aval.dtype):
            return
    raise NoRuleError(Reason.PADDING_SHOWS(case="unless its initial value is an identity"))


def _with_identity(op: Operation, x: Array, prefix: str, axes: Any) -> Any:
    name = op.equation.primitive.name.removeprefix(prefix)
    is_padded = any(is_symbolic(op.shape()[axis]) for axis in axes)
    if is_padded and name != "sum" and jnp.issubdtype(x.dtype, jnp.complexfloating):
        # Beside an infinity or a NaN, none is an identity.
        raise NoRuleError(Reason.PADDING_SHOWS(case="on complex numbers"))
    if is_padded and (name == "prod" or (prefix == "cum" and name != "sum")):
        op.require_no_derivative()  # JAX takes it through a tree of pairs, shaped by the length.
    return op.bind(op.mask(x, op.shape(), IDENTITIES[name](x.dtype), axes))


@rule("reduce_sum reduce_prod reduce_and reduce_or reduce_xor", unordered)
def _reduce(op: Operation, x: Array) -> Any:
    return _with_identity(op, x, "reduce_", op.params["axes"])


@rule("reduce_max reduce_min", unordered)
def _extreme(op: Operation, x: Array) -> Any:
    """Entries that tie share the derivative, and the padding ties with an infinite result."""
    axes = op.params["axes"]
    valid = op.valid(op.shape(), axes)
    if valid is None or not (op.differentiable and jnp.issubdtype(x.dtype, jnp.floating)):
        return _reduce(op, x)

    def jvp(primals: Any, tangents: Sequence[Array]) -> tuple[Any, Any]:
        (x, valid), result = primals, extreme(*primals)
        ties = (valid & (x == lax.expand_dims(result, axes))).astype(x.dtype)
        return result, lax.reduce_sum(tangents[0] * ties, axes) / lax.reduce_sum(ties, axes)

    fill = IDENTITIES[op.equation.primitive.name.removeprefix("reduce_")](x.dtype)
    bind = functools.partial(op.equation.primitive.bind, **op.params)
    extreme = jax.custom_jvp(lambda x, valid: bind(arrays.where(valid, x, fill)))
    extreme.defjvp(jvp)
    return extreme(x, valid)


@rule("psum pmax pmin", unordered)
def _collective(op: Operation, x: Array) -> Any:
    """`vmap` turns a named axis into one of the array's own."""
    own = [axis for axis in op.params["axes"] if isinstance(axis, int)]
    return _with_identity(op, x, "p", own)


@rule("argmax argmin", along_param("axes"))
def _arg_reduce(op: Operation, x: Array) -> Any:
    """A tie goes to the first entry, which is a true one."""
    return _with_identity(op, x, "arg", op.params["axes"])


@rule("cumsum cumprod cummax cummin cumlogsumexp", unordered)
def _cumulative(op: Operation, x: Array) -> Any:
    return _with_identity(op, x, "cum", [op.params["axis"]])


@rule("reduce")
def _reduce_with(op: Operation, *operands: Array) -> Any:
    """With several operands XLA applies the initial values once, so each entry carries a flag."""
    axes, count = op.params["dimensions"], len(operands) // 2
    if (valid := op.valid(op.shape(), axes)) is None:
        return op.bind(*operands)
    op.require_no_derivative()
    if count == 1:
        require_identity(op)
        return op.bind(arrays.where(valid, *operands), operands[1])

    def combine(left: Sequence[Array], right: Sequence[Array]) -> Any:
        both = op.call(op.params["jaxpr"], [*left[1:], *right[1:]])
        chosen = (
            lax.select(left[0], lax.select(right[0], joined, a), b)
            for joined, a, b in zip(both, left[1:], right[1:], strict=True)
        )
        return (left[0] | right[0], *chosen)

    flags = jnp.broadcast_to(valid, operands[0].shape)
    return lax.reduce((flags, *operands[:count]), (np.True_, *operands[count:]), combine, axes)[1:]


@rule("dot_general", unordered)
def _dot(op: Operation, left: Array, right: Array) -> Any:
    """Both sides are masked, since 0 times NaN is NaN."""
    (left_axes, right_axes), _ = op.params["dimension_numbers"]
    left = op.mask(left, op.shape(0), 0, left_axes)
    return op.bind(left, op.mask(right, op.shape(1), 0, right_axes))


def _sorts_last(dtype: DTypeLike) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(np.nan, np.nan)
    has_nan = jnp.issubdtype(dtype, jnp.floating) and arrays.can_hold(dtype, np.nan)
    return np.nan if has_nan else arrays.highest(dtype)


@rule("sort", along_param("dimension"))
def _sort(op: Operation, *operands: Array) -> Any:
    """A stable sort leaves the padding behind the true entries that it ties with."""
    axis, count = op.params["dimension"], op.params["num_keys"]
    if is_symbolic(op.shape()[axis]) and not op.params["is_stable"]:
        if len(operands) > count:
            raise NoRuleError(Reason.PADDING_SHOWS(case="for ties, since it is not stable"))
        op.require_no_derivative()
    keys = [op.mask(key, op.shape(), _sorts_last(key.dtype), [axis]) for key in operands[:count]]
    return op.bind(*keys, *operands[count:])


@rule("top_k", along_param("axis"))
def _top_k(op: Operation, x: Array) -> Any:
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
