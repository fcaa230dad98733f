"""The indices of a mask's true entries, and the gathers and scatters that just apply the mask."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from specjit._compiler.shapes import arrays, layouts
from specjit._compiler.shapes.layouts import SELECT, Coordinates
from specjit._compiler.shapes.lengths import Length, true_size
from specjit._compiler.shapes.table import Kind, Operation, rule
from specjit._ground.jax_api.dimensions import symbols_in

select = Primitive(SELECT)
"""`jnp.nonzero`. If `is_new`, `length` is a new symbol plus a constant: -1, if it may be 0."""
select.multiple_results = True


def _index_types(mask: Any, *, length: Any, is_new: bool) -> list[Any]:
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    return [jax.typeof(np.zeros(1, dtype)).update(shape=(length,))] * mask.ndim


select.def_abstract_eval(_index_types)


@rule(SELECT, kind=Kind.KEEPS_APART)
def _select(op: Operation, mask: Array) -> Any:
    mask, length = op.mask(jnp.asarray(mask), op.shape(), False), op.params["length"]
    dtype = op.equation.outvars[0].aval.dtype
    indices = [lax.broadcasted_iota(dtype, mask.shape, axis).ravel() for axis in range(mask.ndim)]
    if not op.params["is_new"]:
        return [arrays.take(each, 0, layouts.places(mask)) for each in indices]
    (symbol,) = symbols_in(length)
    extra = true_size(length, {symbol: 0})
    op.lengths.symbols[symbol] = Length(mask.size - extra, mask.sum(dtype=np.int32) - extra)
    op.lengths.masks[length] = mask
    op.spread = frozenset([length])
    return indices


def _own_indices(op: Operation, indexed: Sequence[int], dropped: Sequence[int]) -> Any:
    """The indices' `Coordinates`, if each picks one entry of an axis as long as the mask's."""
    origin = op.origins[1]
    if type(origin) is not Coordinates or origin.length not in op.spread:
        return None
    mask, shape = op.lengths.masks[origin.length], op.shape()
    is_simple = (
        op.shape(1) == (origin.length, len(indexed))
        and sorted(indexed) == sorted(dropped)
        and len(set(origin.axes)) == len(indexed)
        and [shape[axis] for axis in indexed] == [mask.shape[axis] for axis in origin.axes]
    )
    return origin if is_simple else None


def _others(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _in_mask_order(origin: Coordinates, indexed: Sequence[int], rank: int) -> list[int]:
    pairs = sorted(zip(origin.axes, indexed, strict=True))
    return [axis for _, axis in pairs] + _others(rank, indexed)


def gathered(op: Operation, x: Any) -> Any:
    """`x[mask]` as a reshape of `x`. None for any other gather."""
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    indexed = numbers.start_index_map
    origin = _own_indices(op, indexed, numbers.collapsed_slice_dims)
    rest = _others(x.ndim, indexed)
    if not origin or numbers.operand_batching_dims or any(sizes[a] != op.shape()[a] for a in rest):
        return None
    mask, row = op.lengths.masks[origin.length], [x.shape[axis] for axis in rest]
    x = lax.transpose(x, _in_mask_order(origin, indexed, x.ndim))
    kept = [*sorted(origin.axes), *range(mask.ndim, mask.ndim + len(row))]
    x = lax.reshape(lax.broadcast_in_dim(x, [*mask.shape, *row], kept), [mask.size, *row])
    return jnp.moveaxis(x, 0, _others(x.ndim, numbers.offset_dims)[0])


_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "scatter": lambda old, new: new,
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
}


def scattered(op: Operation, x: Any, updates: Array) -> Any:
    """`x.at[mask].set(updates)` and its kin as a `where`. None for any other scatter."""
    numbers, name = op.params["dimension_numbers"], op.equation.primitive.name
    indexed, window = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    origin = _own_indices(op, indexed, numbers.inserted_window_dims)
    spans = [op.shape()[axis] for axis in _others(x.ndim, indexed)]
    if not origin or numbers.operand_batching_dims or spans != [op.shape(2)[a] for a in window]:
        return None
    mask = op.lengths.masks[origin.length]
    repeated = _others(mask.ndim, origin.axes)
    is_set = op.params["update_jaxpr"] is None  # `at[mask].apply` is a "scatter" too.
    if not (
        is_set if name == "scatter" else name in _COMBINE and jnp.issubdtype(x.dtype, np.number)
    ):
        return None
    if repeated and name not in ("scatter-add", "scatter-sub"):
        return None
    updates = jnp.moveaxis(updates, _others(updates.ndim, window)[0], 0)
    updates = lax.reshape(updates, [*mask.shape, *updates.shape[1:]])
    mask = lax.broadcast_in_dim(mask, updates.shape, range(mask.ndim))
    old = lax.transpose(x, order := _in_mask_order(origin, indexed, x.ndim))
    if repeated:
        new = _COMBINE[name](old, lax.reduce_sum(arrays.where(mask, updates, 0), repeated))
    else:
        new = lax.select(mask, _COMBINE[name](old, updates), old)
    return lax.transpose(new, np.argsort(order).tolist())
