"""Convolutions and pooling. Past the true end, a window must see what it sees past an edge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from specjit._jax.dimensions import is_symbolic
from specjit._padding import arrays
from specjit._padding.rules.movement import shifted
from specjit._padding.rules.reductions import IDENTITIES
from specjit._padding.table import Operation, require_static, rule


class _Slide(NamedTuple):
    """How a window slides along one axis."""

    axis: int
    width: Any
    stride: int
    padding: tuple[Any, Any]
    dilation: int
    """Of the operand."""
    window_dilation: int
    steps: Any


def _prepared(
    op: Operation, x: Any, shape: Sequence[Any], fill: Any, slides: Sequence[_Slide]
) -> tuple[Any, tuple[Any, ...], tuple[int, ...]]:
    """The operand, with the static padding and dilation that give every step of the window."""
    fill = jnp.asarray(fill, x.dtype)
    paddings, dilations = [], []
    for axis, width, stride, (low, high), dilation, window_dilation, steps in slides:
        require_static("the stride or dilation", stride, dilation, window_dilation)
        if any(map(is_symbolic, (shape[axis], width, low, high))):
            if (width, low, high) != (1, 0, 0):
                x = op.mask(x, shape, fill, [axis])
            reach = (op.lengths.padded(width) - 1) * window_dilation + 1
            needed = (max(op.lengths.padded(steps), 1) - 1) * stride + reach
            if is_symbolic(low):
                x = shifted(op.lengths, x, axis, low, needed, fill, dilation - 1)
                low, high, dilation = 0, 0, 1
            else:
                high = max(needed - low - (x.shape[axis] - 1) * dilation - 1, 0)
        paddings.append((int(low), int(high)))
        dilations.append(dilation)
    return x, tuple(paddings), tuple(dilations)


def _spatial(op: Operation) -> list[Any]:
    shapes = op.shape(0), op.shape(1), op.out_shape
    pairs = zip(shapes, op.params["dimension_numbers"], strict=True)
    return [shape[axis] for shape, spec in pairs for axis in spec[2:]]


@rule("conv_general_dilated", _spatial)
def _convolution(op: Operation, x: Any, kernel: Any) -> Any:
    params, shape, kernel_shape = op.params, op.shape(0), op.shape(1)
    (batch, feature, *axes), (out_feature, *kernel_axes), out_spec = params["dimension_numbers"]
    require_static("the grouping", params["feature_group_count"], params["batch_group_count"])
    if params["feature_group_count"] > 1:
        require_static("a grouped axis", shape[feature], kernel_shape[out_feature])
    if params["batch_group_count"] > 1:
        require_static("a grouped axis", shape[batch], kernel_shape[out_feature])
    columns = (
        axes,
        [kernel_shape[axis] for axis in kernel_axes[1:]],
        *(params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")),
        [op.out_shape[axis] for axis in out_spec[2:]],
    )
    slides = [_Slide(*row) for row in zip(*columns, strict=True)]
    x, padding, dilation = _prepared(op, op.mask(x, shape, 0, [feature]), shape, 0, slides)
    kernel = op.mask(kernel, kernel_shape, 0, kernel_axes)
    return op.bind(x, kernel, padding=padding, lhs_dilation=dilation)


def _pooling(op: Operation, steps: Sequence[Any]) -> list[_Slide]:
    params, ones = op.params, (1,) * len(steps)
    require_static("the window", *params["window_dimensions"])
    columns = (
        range(len(steps)),
        *(params[name] for name in ("window_dimensions", "window_strides", "padding")),
        *(params.get(name, ones) for name in ("base_dilation", "window_dilation")),
        steps,
    )
    return [_Slide(*row) for row in zip(*columns, strict=True)]


def _pool(op: Operation, operands: Sequence[Any], fills: Sequence[Any], *rest: Any) -> Any:
    slides = _pooling(op, op.out_shape)
    prepared = [
        _prepared(op, x, op.shape(), fill, slides) for x, fill in zip(operands, fills, strict=True)
    ]
    _, padding, dilation = prepared[0]
    return op.bind(*(x for x, _, _ in prepared), *rest, padding=padding, base_dilation=dilation)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _reduce_window(op: Operation, x: Any) -> Any:
    identity = IDENTITIES[op.equation.primitive.name.removeprefix("reduce_window_")]
    return _pool(op, [x], [identity(x.dtype)])


@rule("reduce_window")
def _reduce_window_with(op: Operation, *operands: Any) -> Any:
    initial = operands[len(operands) // 2 :]
    return _pool(op, operands[: len(initial)], initial, *initial)


def _never_selected(op: Operation, dtype: Any) -> Any:
    return (arrays.lowest if op.params["select_prim"] is lax.ge_p else arrays.highest)(dtype)


@rule("select_and_gather_add")
def _pooled_tangents(op: Operation, tangents: Any, x: Any) -> Any:
    return _pool(op, [tangents, x], [0, _never_selected(op, x.dtype)])


@rule("select_and_scatter_add")
def _pooled_cotangents(op: Operation, source: Any, x: Any) -> Any:
    slides, sizes = _pooling(op, op.shape(0)), x.shape
    x, padding, _ = _prepared(op, x, op.shape(1), _never_selected(op, x.dtype), slides)
    steps = [
        (size + sum(edges) - slide.width) // slide.stride + 1
        for size, edges, slide in zip(x.shape, padding, slides, strict=True)
    ]
    result = op.bind(arrays.resize(op.mask(source, op.shape(0), 0), steps), x, padding=padding)
    for slide in slides:
        if is_symbolic(low := slide.padding[0]):
            zero = np.zeros((), result.dtype)
            result = shifted(op.lengths, result, slide.axis, -low, sizes[slide.axis], zero)
    return result
