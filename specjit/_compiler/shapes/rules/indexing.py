"""Gathers and scatters, whose indices are clamped, filled or dropped at the true length."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode as Mode

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.shapes.rules import selections
from specjit._compiler.shapes.rules.movement import changed_dimensions, with_room
from specjit._compiler.shapes.table import Operation, rule
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.reasons import Reason

SCATTERS = "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max"
_OUTSIDE = np.int32(-1)


def _last_starts(op: Operation, axes: Sequence[int], sizes: Sequence[object], rank: int) -> Any:
    """For each component of an index, the last place at which the true window fits."""
    if op.params["mode"] not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise NoRuleError(Reason.PADDING_SHOWS(case=f"in mode {op.params['mode'].name}"))
    lasts = [op.lengths.true(op.shape()[axis] - sizes[axis]) for axis in axes]
    return arrays.along(jnp.array(lasts, np.int32), rank - 1, rank)


def _indexed(op: Operation, axes: Sequence[int], sizes: Sequence[Any], skip: Any) -> list[Any]:
    """The dimensions that an index or a partial window goes along. Batch axes are not."""
    sizes = [op.shape()[axis] if axis in skip else size for axis, size in enumerate(sizes)]
    return [*(op.shape()[axis] for axis in axes), *changed_dimensions(op.shape(), sizes)]


def _gathered(op: Operation) -> list[Any]:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    return _indexed(op, numbers.start_index_map, sizes, numbers.operand_batching_dims)


@rule("gather", _gathered)
def _gather(op: Operation, x: Array, indices: Array) -> Any:
    if (selected := selections.gathered(op, x)) is not None:
        return selected
    axes, sizes = op.params["dimension_numbers"].start_index_map, op.params["slice_sizes"]
    padded_sizes = op.lengths.shape(sizes)
    if any(is_symbolic(op.shape()[axis]) or is_symbolic(sizes[axis]) for axis in axes):
        x, indices = with_room(op, x, sizes, axes), arrays.as_int32(indices)
        last = _last_starts(op, axes, sizes, indices.ndim)
        if op.params["mode"] == Mode.FILL_OR_DROP:
            indices = jnp.where(indices > last, _OUTSIDE, indices)
        elif op.params["mode"] == Mode.CLIP or not (op.differentiable and arrays.is_inexact(x)):
            indices = jnp.minimum(indices, last)
        else:
            # Out of bounds, this mode reads the last window but drops its cotangent.
            for axis, start in zip(axes, last.ravel(), strict=True):
                final = lax.dynamic_slice_in_dim(x, start, padded_sizes[axis], axis)
                x = lax.concatenate([x, final], axis)
            indices = jnp.where(indices > last, np.int32(max(x.shape)), indices)
    unknown_order = {"unique_indices": False, "indices_are_sorted": False}
    return op.bind(x, indices, slice_sizes=padded_sizes, **unknown_order)


def window_axes(op: Operation) -> dict[int, int]:
    """For each axis of a scatter's operand that its window spans, that axis of the updates."""
    numbers = op.params["dimension_numbers"]
    absent = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    spanned = [axis for axis in range(len(op.shape())) if axis not in absent]
    return dict(zip(spanned, numbers.update_window_dims, strict=True))


def _window(op: Operation) -> list[Any]:
    axes = window_axes(op)
    return [op.shape(2)[axes[axis]] if axis in axes else 1 for axis in range(len(op.shape()))]


def _scattered(op: Operation) -> list[Any]:
    numbers = op.params["dimension_numbers"]
    axes = numbers.scatter_dims_to_operand_dims
    return _indexed(op, axes, _window(op), numbers.operand_batching_dims)


def _one_by_one(
    numbers: Any, indices: Array, axis: int, update_axis: int, valid: Array
) -> tuple[Any, Any]:
    """Give each entry of the window along `axis` an index of its own, or none if it is padding."""
    targets = tuple(numbers.scatter_dims_to_operand_dims)
    if axis not in targets:
        targets, indices = (*targets, axis), arrays.pad_axis(indices, indices.ndim - 1, 0, 1)
    at = sum(each not in numbers.update_window_dims for each in range(update_axis))
    indices, rank = jnp.expand_dims(indices, at), indices.ndim + 1
    component = arrays.along(jnp.array([each == axis for each in targets]), rank - 1, rank)
    offsets = arrays.along(arrays.positions(valid.size), at, rank) * component.astype(np.int32)
    is_kept = arrays.along(valid, at, rank) & (indices >= 0)
    return numbers._replace(
        update_window_dims=tuple(a for a in numbers.update_window_dims if a != update_axis),
        inserted_window_dims=tuple(sorted([*numbers.inserted_window_dims, axis])),
        scatter_dims_to_operand_dims=targets,
        scatter_indices_batching_dims=tuple(
            each + (each >= at) for each in numbers.scatter_indices_batching_dims
        ),
    ), jnp.where(is_kept, indices + offsets, _OUTSIDE)


@rule(SCATTERS, _scattered)
def _scatter(op: Operation, x: Array, indices: Array, updates: Array) -> Any:
    if (updated := selections.scattered(op, x, updates)) is not None:
        return updated
    numbers, sizes, indices = op.params["dimension_numbers"], _window(op), arrays.as_int32(indices)
    axes = numbers.scatter_dims_to_operand_dims
    last = _last_starts(op, axes, sizes, indices.ndim)
    if op.params["mode"] == Mode.CLIP:
        indices = jnp.clip(indices, 0, last)
    else:
        indices = jnp.where(indices > last, _OUTSIDE, indices)
    if not axes and op.valid(op.shape(1)) is not None:
        raise NoRuleError(Reason.PADDING_SHOWS(case="for indices with no components"))
    indices = op.mask(indices, op.shape(1), _OUTSIDE)
    for axis, update_axis in window_axes(op).items():
        if is_symbolic(sizes[axis]) and sizes[axis] != op.shape()[axis]:
            valid = op.valid([sizes[axis]])
            numbers, indices = _one_by_one(numbers, indices, axis, update_axis, valid)
    changes = {"dimension_numbers": numbers, "mode": Mode.FILL_OR_DROP, "indices_are_sorted": False}
    return op.bind(x, indices, updates, **changes)
