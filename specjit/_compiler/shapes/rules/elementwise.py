"""Primitives that keep entries apart, and those that make arrays from a shape."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.table import Kind, Operation, rule, unordered

ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi
    ne neg nextafter not one_minus_square or polygamma population_count pow real reduce_precision
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sinpi sqrt square sub tan tanh tanpi xor zeta
"""


@rule(ELEMENTWISE, unordered, Kind.KEEPS_APART)
def _elementwise(op: Operation, *operands: Array) -> Any:
    def widened(x: Array, shape: tuple[object, ...]) -> Any:
        # The cotangent of an operand that broadcasts is a sum, which must leave out the padding.
        if shape == op.out_shape or not (isinstance(x, jax.core.Tracer) and arrays.is_inexact(x)):
            return x
        return op.mask(jnp.broadcast_to(x, op.lengths.shape(op.out_shape)), op.out_shape, 1)

    if op.differentiable and arrays.is_inexact(op.equation.outvars[0].aval):
        return op.bind(*(widened(x, op.shape(at)) for at, x in enumerate(operands)))
    return op.bind(*operands)


@rule("igamma igammac igamma_grad_a regularized_incomplete_beta", unordered, Kind.KEEPS_APART)
def _iterative(op: Operation, *operands: Array) -> Any:
    """These loop until every entry has converged."""
    shape = op.lengths.shape(op.out_shape)
    return op.bind(*(op.mask(jnp.broadcast_to(x, shape), op.out_shape, 0.5) for x in operands))


@rule(
    """bitcast_convert_type device_put name optimization_barrier reshard sharding_constraint
    squeeze stack stop_gradient transpose unstack""",
    unordered,
    Kind.KEEPS_APART,
)
def _as_it_is(op: Operation, *operands: Array) -> Any:
    return op.bind(*operands)


@rule("broadcast_in_dim empty", unordered)
def _to_shape(op: Operation, *operands: Array) -> Any:
    return op.bind(*operands, shape=op.lengths.shape(op.params["shape"]))


@rule("iota", lambda op: [op.out_shape[op.params["dimension"]]])
def _iota(op: Operation) -> Any:
    return _to_shape(op)


@rule("dim_as_value")
def _length(op: Operation) -> Array:
    dtype = op.equation.outvars[0].aval.dtype
    return lax.convert_element_type(op.lengths.true(op.params["dim"]), dtype)
