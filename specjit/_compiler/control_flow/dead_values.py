"""Keeps a value that nothing uses out of a staged loop's gradient.

In unrolled code JAX skips such a value. In a loop it gets a cotangent of zeros, and `0 * inf` is
NaN, as for the first `norm(y - x)` of a history that is only logged. So an operation whose
derivative may be infinite goes between two identities. Transposed, the second tells the first
whether the cotangent was all zeros, and if so the first drops the NaNs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.table import Kind, Operation, rule, unordered
from specjit._ground.jax_api import avals, jaxprs

_FINITE = """
    abs add add_any and broadcast_in_dim concatenate convert_element_type copy cos dot_general
    dynamic_slice dynamic_update_slice eq gather ge gt iota jit le logistic lt max min mul ne neg
    not optimization_barrier or pad reduce_sum reshape rev scatter-add select_n sin slice square
    squeeze stack stop_gradient pvary sub tanh transpose dead_value_start dead_value_end
"""
_HAVE_FINITE_DERIVATIVES = frozenset(_FINITE.split())

_start = core.Primitive("dead_value_start")
"""Gives its operand, and a zero through which the other's transpose speaks to its own."""
_end = core.Primitive("dead_value_end")
_start.multiple_results = True
_start.def_impl(lambda x: (x, jnp.zeros((), jnp.float32)))
_end.def_impl(lambda y, *links: y)
_start.def_abstract_eval(lambda x: (x, avals.scalar_beside(x, "float32")))
_end.def_abstract_eval(lambda y, *links: y)
mlir.register_lowering(_start, mlir.lower_fun(_start.impl, multiple_results=True))
mlir.register_lowering(_end, lambda context, y, *links: [y])
ad.primitive_jvps[_start] = lambda primals, tangents: (
    _start.bind(*primals),
    _start.bind(*tangents),
)


def _is_zero(tangent: object) -> bool:
    return type(tangent) is ad.Zero


def _end_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    tangent, links = tangents[0], [each for each in tangents[1:] if not _is_zero(each)]
    return _end.bind(*primals), tangent if _is_zero(tangent) else _end.bind(tangent, *links)


def _start_transposed(cotangents: Sequence[Any], _: object) -> list[Any]:
    cotangent, is_used = cotangents
    if _is_zero(cotangent):
        return [cotangent]
    is_used = 0 if _is_zero(is_used) else is_used
    return [jnp.where(jnp.isnan(cotangent) & (is_used == 0), 0, cotangent)]


def _end_transposed(cotangent: Any, y: Any, *links: Any) -> list[Any]:
    if _is_zero(cotangent):
        return [None] * (1 + len(links))
    is_used = jnp.any(cotangent != 0).astype(jnp.float32)
    # A second derivative would multiply by the same infinity on its way back to these zeros.
    cotangent, link = _start.bind(cotangent)
    cotangent = _end.bind(cotangent, jnp.where(is_used == 0, 0, link))
    pairs = zip([y, *links], [cotangent, *[is_used] * len(links)], strict=True)
    return [
        avals.varying_like(each, operand.aval) if ad.is_undefined_primal(operand) else None
        for operand, each in pairs
    ]


ad.primitive_jvps[_end] = _end_jvp
ad.primitive_transposes[_start], ad.primitive_transposes[_end] = _start_transposed, _end_transposed
batching.fancy_primitive_batchers[_start] = lambda _, x, axes: (_start.bind(*x), [axes[0], None])
batching.fancy_primitive_batchers[_end] = lambda _, x, axes: (_end.bind(*x), axes[0])


@rule("dead_value_start", unordered, Kind.KEEPS_APART)
def _start_padded(op: Operation, x: jax.Array) -> Any:
    return op.bind(x)


@rule("dead_value_end", unordered, Kind.KEEPS_APART)
def _end_padded(op: Operation, y: jax.Array, *links: jax.Array) -> Any:
    return op.mask(op.bind(y, *links), op.out_shape, 0)  # A cotangent's padding is no use of it.


def _is_moving(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) and arrays.is_inexact(value)


def shielded(
    equation: Any, operands: Sequence[Any], apply: Callable[[list[Any]], Sequence[Any]]
) -> Sequence[Any]:
    """`apply` stages the equation."""
    if _HAVE_FINITE_DERIVATIVES.issuperset(jaxprs.primitives_in(equation)):
        return apply([*operands])
    pairs = [_start.bind(each) if _is_moving(each) else [each] for each in operands]
    links, results = [link for _, *some in pairs for link in some], apply([x for x, *_ in pairs])
    return [_ended(y, links) if links and _is_moving(y) else y for y in results]


def _ended(y: jax.Array, links: Sequence[jax.Array]) -> Any:
    """Inside `shard_map`, each device answers for its own part of `y`."""
    return _end.bind(y, *(avals.varying_like(link, jax.typeof(y)) for link in links))
