"""Convolutions and pooling. Past the true end, a window must see what it sees past an edge."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.shapes.rules.movement import shifted
from specjit._compiler.shapes.rules.reductions import IDENTITIES, require_identity
from specjit._compiler.shapes.table import Operation, require_static, rule
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.reasons import Reason


class _Slide(NamedTuple):
    """How a window slides along one axis."""

    axis: int
    size: Any
    width: Any
    stride: int
    padding: tuple[Any, Any]
    dilation: int
    """Of the operand."""
    window_dilation: int
    steps: Any

    @property
    def is_padded(self) -> bool:
        """Whether a length matters here, other than as a number of separate problems."""
        shape = self.width, *self.padding
        return any(map(is_symbolic, (self.size, *shape))) and shape != (1, 0, 0)

    @property
    def overhangs(self) -> bool:
        """Whether a true window may cover entries that stand for what lies past an edge."""
        low, high = self.padding
        return self.is_padded and (is_symbolic(low) or is_symbolic(high) or high > 0)


def _prepared(
    op: Operation, x: Array, shape: Sequence[object], fill: object, slides: Sequence[_Slide]
) -> tuple[Any, tuple[Any, ...], tuple[int, ...]]:
    """The operand, with the static padding and dilation that give every step of the window."""
    fill = jnp.asarray(fill, x.dtype)
    paddings, dilations = [], []
    for axis, size, width, stride, (low, high), dilation, window_dilation, steps in slides:
        require_static("the stride or dilation", stride, dilation, window_dilation)
        if any(map(is_symbolic, (size, width, low, high))):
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
def _convolution(op: Operation, x: Array, kernel: Array) -> Any:
    params, shape, kernel_shape = op.params, op.shape(0), op.shape(1)
    (batch, feature, *axes), (out_feature, *kernel_axes), out_spec = params["dimension_numbers"]
    require_static("the grouping", params["feature_group_count"], params["batch_group_count"])
    if params["feature_group_count"] > 1:
        require_static("a grouped axis", shape[feature], kernel_shape[out_feature])
    if params["batch_group_count"] > 1:
        require_static("a grouped axis", shape[batch], kernel_shape[out_feature])
    columns = (
        axes,
        [shape[axis] for axis in axes],
        [kernel_shape[axis] for axis in kernel_axes[1:]],
        *(params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")),
        [op.out_shape[axis] for axis in out_spec[2:]],
    )
    slides = [_Slide(*row) for row in zip(*columns, strict=True)]
    if any(slide.is_padded for slide in slides):
        op.require_no_derivative()  # A window past the true end would add 0 times what it covers.
    x, padding, dilation = _prepared(op, op.mask(x, shape, 0, [feature]), shape, 0, slides)
    kernel = op.mask(kernel, kernel_shape, 0, kernel_axes)
    convolve = functools.partial(op.bind, padding=padding, lhs_dilation=dilation)
    taps = op.valid(kernel_shape, kernel_axes[1:])
    if taps is None or not arrays.is_inexact(x):
        return convolve(x, kernel)
    return _without_padded_taps(convolve, x, kernel, jnp.broadcast_to(taps, kernel.shape))


def _without_padded_taps(convolve: Callable[..., Any], x: Array, kernel: Array, taps: Array) -> Any:
    """A kernel's padding meets true entries, and 0 times NaN is NaN.

    So what is not finite stays out of the convolution, and is counted where the true taps reach it.
    """
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise NoRuleError(Reason.PADDING_SHOWS(case="on complex numbers, as its kernel varies"))
    is_finite, signs = jnp.isfinite(x), arrays.where(jnp.isinf(x), jnp.sign(x), 0)
    result = convolve(jnp.where(is_finite, x, signs), kernel)

    def count(*operands: Array) -> Array:
        floats = (each.astype(np.float32) for each in operands)
        return jnp.round(convolve(*floats, preferred_element_type=None))

    def with_the_rest() -> Array:
        terms, balance = count(~is_finite, taps), count(signs, jnp.sign(kernel))
        total = arrays.where(jnp.abs(balance) == terms, balance * np.inf, np.nan)
        return jnp.where(terms == 0, result, result + total.astype(result.dtype))

    return lax.cond(is_finite.all(), lambda: result, with_the_rest)


def _pooling(op: Operation, shape: Sequence[object], steps: Sequence[object]) -> list[_Slide]:
    params, ones = op.params, (1,) * len(steps)
    require_static("the window", *params["window_dimensions"])
    columns = (
        range(len(steps)),
        shape,
        *(params[name] for name in ("window_dimensions", "window_strides", "padding")),
        *(params.get(name, ones) for name in ("base_dilation", "window_dilation")),
        steps,
    )
    return [_Slide(*row) for row in zip(*columns, strict=True)]


def _overhangs(op: Operation) -> bool:
    return any(slide.overhangs for slide in _pooling(op, op.shape(), op.out_shape))


def _pool(op: Operation, operands: Sequence[Array], fills: Sequence[object], *rest: Any) -> Any:
    slides = _pooling(op, op.shape(), op.out_shape)
    prepared = [
        _prepared(op, x, op.shape(), fill, slides) for x, fill in zip(operands, fills, strict=True)
    ]
    _, padding, dilation = prepared[0]
    return op.bind(*(x for x, _, _ in prepared), *rest, padding=padding, base_dilation=dilation)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _reduce_window(op: Operation, x: Array) -> Any:
    name = op.equation.primitive.name.removeprefix("reduce_window_")
    if name != "sum" and jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise NoRuleError(Reason.PADDING_SHOWS(case="on complex numbers"))
    if name != "sum" and _overhangs(op):
        op.require_no_derivative()  # For the reason that `_pooled_tangents` gives.
    return _pool(op, [x], [IDENTITIES[name](x.dtype)])


@rule("reduce_window")
def _reduce_window_with(op: Operation, *operands: Array) -> Any:
    initial = operands[len(operands) // 2 :]
    if _overhangs(op):
        op.require_no_derivative()
        require_identity(op)
    return _pool(op, operands[: len(initial)], initial, *initial)


def _never_selected(op: Operation, dtype: DTypeLike) -> Any:
    return (arrays.lowest if op.params["select_prim"] is lax.ge_p else arrays.highest)(dtype)


@rule("select_and_gather_add")
def _pooled_tangents(op: Operation, tangents: Array, x: Array) -> Any:
    """Any entry that follows a NaN is selected over it, so none can stand for an absent one."""
    if _overhangs(op):
        raise NoRuleError(Reason.PADDING_SHOWS(case="where its windows reach past the end"))
    return _pool(op, [tangents, x], [0, _never_selected(op, x.dtype)])


@rule("select_and_scatter_add")
def _pooled_cotangents(op: Operation, source: Array, x: Array) -> Any:
    slides, sizes = _pooling(op, op.shape(1), op.shape(0)), x.shape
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
