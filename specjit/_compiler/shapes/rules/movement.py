"""Primitives that move entries along an axis, to places that depend on its true length."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.lengths import Lengths, NoRuleError
from specjit._compiler.shapes.table import Operation, along_param, require_static, rule
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.reasons import Reason


def changed_dimensions(before: Sequence[object], after: Sequence[object]) -> list[Any]:
    return [size for pair in zip(before, after, strict=True) if pair[0] != pair[1] for size in pair]


def _resized(op: Operation) -> list[Any]:
    return changed_dimensions(op.shape(), op.out_shape)


@rule("slice", _resized)
def _slice(op: Operation, x: Array) -> Array:
    strides = op.params["strides"] or (1,) * x.ndim
    require_static("the stride", *strides)
    starts, sizes = op.params["start_indices"], op.lengths.shape(op.out_shape)
    for axis, (start, size, stride) in enumerate(zip(starts, sizes, strides, strict=True)):
        if op.shape()[axis] != op.out_shape[axis]:
            span = max((size - 1) * stride + 1, 0)
            x = arrays.window(x, axis, op.lengths.true(start), span)
            x = x if stride == 1 else lax.slice_in_dim(x, 0, span, stride, axis)
    return x


def _clamped(op: Operation, starts: Sequence[Any], sizes: Sequence[Any]) -> list[Array]:
    return [
        lax.clamp(np.int32(0), arrays.as_int32(start), jnp.int32(op.lengths.true(whole - size)))
        for start, whole, size in zip(starts, op.shape(), sizes, strict=True)
    ]


def with_room(op: Operation, x: Array, sizes: Sequence[object], axes: Sequence[int]) -> Array:
    """Extend operand 0, so that a padded window fits wherever the true one does."""
    for axis in axes:
        if is_symbolic(sizes[axis]) and sizes[axis] != op.shape()[axis]:
            x = arrays.pad_axis(x, axis, 0, op.lengths.padded(sizes[axis]))
    return x


@rule("dynamic_slice", _resized)
def _dynamic_slice(op: Operation, x: Array, *starts: Any) -> Any:
    sizes = op.params["slice_sizes"]
    x = with_room(op, x, sizes, range(x.ndim))
    return op.bind(x, *_clamped(op, starts, sizes), slice_sizes=op.lengths.shape(sizes))


@rule("dynamic_update_slice", lambda op: changed_dimensions(op.shape(0), op.shape(1)))
def _dynamic_update_slice(op: Operation, x: Array, update: Any, *starts: Any) -> Any:
    sizes = op.shape(1)
    x, clamped = with_room(op, x, sizes, range(x.ndim)), _clamped(op, starts, sizes)
    partial = [axis for axis, size in enumerate(sizes) if size != op.shape()[axis]]
    if (valid := op.valid(sizes, partial)) is not None:
        update = jnp.where(valid, update, lax.dynamic_slice(x, clamped, update.shape))
    return op.bind(x, update, *clamped)


@rule("rev", along_param("dimensions"))
def _reverse(op: Operation, x: Array) -> Any:
    x = op.bind(x)
    for axis in op.params["dimensions"]:
        if is_symbolic(size := op.shape()[axis]):
            x = arrays.window(x, axis, x.shape[axis] - op.lengths.true(size), x.shape[axis])
    return x


def shifted(
    lengths: Lengths, x: Array, axis: int, low: object, size: int, fill: object, interior: int = 0
) -> Array:
    """Dilate an axis, put `low` entries of `fill` before it, and fill or cut it to `size`."""
    span = lengths.range(low)
    dilated = max((x.shape[axis] - 1) * (interior + 1) + 1, 0)
    wanted = size + span.high - span.low
    before, after = max(span.high, 0), max(wanted - span.high - dilated, 0)
    x = arrays.pad_axis(x, axis, before, after, fill, interior)
    start = before - lengths.true(low)
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def _padded_axes(op: Operation) -> list[int]:
    return [axis for axis, each in enumerate(op.params["padding_config"]) if each != (0, 0, 0)]


@rule("pad", lambda op: [s[axis] for axis in _padded_axes(op) for s in (op.shape(), op.out_shape)])
def _pad(op: Operation, x: Array, fill: object) -> Array:
    axes, fill = _padded_axes(op), jnp.asarray(fill)
    x = op.mask(x, op.shape(), fill, axes)
    for axis in axes:
        low, _, interior = op.params["padding_config"][axis]
        require_static("the interior padding", interior)
        size = op.lengths.padded(op.out_shape[axis])
        x = shifted(op.lengths, x, axis, low, size, fill, int(interior))
    return x


@rule("concatenate", along_param("dimension"))
def _concatenate(op: Operation, *parts: Any) -> Any:
    """Each part is written over the padding of the one before."""
    axis, joined, offset = op.params["dimension"], op.bind(*parts), 0
    for at, part in enumerate(parts):
        if is_symbolic(offset):
            start = op.lengths.true(offset)
            joined = lax.dynamic_update_slice_in_dim(joined, part, start, axis)
        elif offset != sum(before.shape[axis] for before in parts[:at]):
            joined = lax.dynamic_update_slice_in_dim(joined, part, offset, axis)
        offset += op.shape(at)[axis]
    return joined


@rule("split", along_param("axis"))
def _split(op: Operation, x: Array) -> Any:
    sizes, lengths = op.params["sizes"], op.lengths
    starts = itertools.accumulate(sizes, initial=0)
    return [
        arrays.window(x, op.params["axis"], lengths.true(start), lengths.padded(size))
        for start, size in zip(starts, sizes, strict=False)
    ]


@rule("tile", _resized)
def _tile(op: Operation, x: Array) -> Array:
    for axis, (before, after) in enumerate(zip(op.shape(), op.out_shape, strict=True)):
        if before != after:
            period = jnp.maximum(op.lengths.true(before), 1)
            x = arrays.take(x, axis, arrays.positions(op.lengths.padded(after)) % period)
    return x


def _groups(
    before: Sequence[object], after: Sequence[object]
) -> Iterator[tuple[list[Any], list[Any]]]:
    """The shortest runs of axes that a reshape turns into one another."""
    before, after = ([size for size in shape if size != 1] for shape in (before, after))
    ends = list(itertools.accumulate(after, operator.mul))
    start, out_start = 0, 0
    for end, product in enumerate(itertools.accumulate(before, operator.mul), 1):
        if end < len(before) and product in ends[out_start:-1]:
            out_end = ends.index(product, out_start) + 1
            yield list(before[start:end]), list(after[out_start:out_end])
            start, out_start = end, out_end
    yield list(before[start:]), list(after[out_start:])


def _sources(lengths: Lengths, before: Sequence[object], after: Sequence[object]) -> Array:
    """For each entry of a padded `after`, its flat position in a padded `before`."""
    shape, rank = lengths.shape(after), jnp.int32(0)
    for axis, size in enumerate(after):
        rank = rank * lengths.true(size) + lax.broadcasted_iota(np.int32, shape, axis)
    source, stride = jnp.int32(0), 1
    for size in reversed(before[1:]):
        true = jnp.maximum(lengths.true(size), 1)
        source, rank = source + lax.rem(rank, true) * stride, lax.div(rank, true)
        stride *= lengths.padded(size)
    return (source + rank * stride).ravel()


def reshaped(
    lengths: Lengths, x: Array, before: Sequence[object], after: Sequence[object]
) -> Array:
    """Only a symbolic axis that is not the major one of its group makes entries move."""
    if not x.size:
        return lax.full(lengths.shape(after), 0, x.dtype)
    groups = list(_groups(before, after))
    x = lax.reshape(x, [math.prod(lengths.shape(old)) for old, _ in groups])
    for axis, (old, new) in enumerate(groups):
        if any(map(is_symbolic, [*old[1:], *new[1:]])):
            x = arrays.take(x, axis, _sources(lengths, old, new))
        else:
            x = arrays.resize_axis(x, axis, math.prod(lengths.shape(new)))
    return lax.reshape(x, lengths.shape(after))


def _transposed(op: Operation) -> list[Any]:
    return [op.shape()[axis] for axis in op.params["dimensions"] or range(len(op.shape()))]


def _regrouped(op: Operation) -> list[Any]:
    groups = _groups(_transposed(op), op.out_shape)
    return [size for old, new in groups if len(old) != 1 or old != new for size in (*old, *new)]


@rule("reshape", _regrouped)
def _reshape(op: Operation, x: Array) -> Array:
    if math.prod(op.shape()) != math.prod(op.out_shape):  # JAX checks only sizes that it knows.
        raise NoRuleError(Reason.PADDING_SHOWS(case="where its two sizes differ"))
    if op.params["dimensions"] is not None:
        x = lax.transpose(x, op.params["dimensions"])
    return reshaped(op.lengths, jnp.asarray(x), _transposed(op), op.out_shape)


unpad = Primitive("specjit_unpad")
unpad.def_abstract_eval(lambda aval, *, shape: aval.update(shape=shape))


@rule(unpad.name)
def _unpad(op: Operation, padded: Array) -> Array:
    return padded
