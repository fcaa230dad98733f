"""Small operations on padded arrays, which the rules share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_finfo: Any = jnp.finfo
_iinfo: Any = jnp.iinfo


def is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def has_numbers(value: Any) -> bool:
    """Keys and the tangents of integers have none, and so need no mask."""
    return value.dtype != jax.dtypes.float0 and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def can_hold(dtype: DTypeLike, special: float) -> bool:
    """Some narrow floats have no infinity, or no NaN."""
    return np.array_equal(np.array(special).astype(dtype).astype(float), special, equal_nan=True)


def lowest(dtype: DTypeLike) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if can_hold(dtype, -np.inf) else _finfo(dtype).min
    return False if dtype == np.bool_ else _iinfo(dtype).min


def highest(dtype: DTypeLike) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.inf if can_hold(dtype, np.inf) else _finfo(dtype).max
    return True if dtype == np.bool_ else _iinfo(dtype).max


def along(vector: Array, axis: int, rank: int) -> Any:
    """The vector, ready to broadcast along this axis."""
    return lax.expand_dims(vector, [other for other in range(rank) if other != axis])


def positions(size: int) -> Any:
    return lax.iota(np.int32, size)


def where(valid: Array, x: Array, fill: object) -> Array:
    return jnp.where(valid, x, fill if isinstance(fill, jax.Array) else np.array(fill, x.dtype))


def pad_axis(
    x: Array, axis: int, low: int, high: int, fill: Any = None, interior: int = 0
) -> Array:
    if not (low or high or interior):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) and fill is None:  # `lax.pad` cannot lower it.
        data = pad_axis(jax.random.key_data(x), axis, low, high, interior=interior)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    config = [(low, high, interior) if each == axis else (0, 0, 0) for each in range(x.ndim)]
    return lax.pad(x, lax.full((), 0, x.dtype) if fill is None else fill, config)


def resize_axis(x: Array, axis: int, size: int) -> Array:
    if size < x.shape[axis]:
        return lax.slice_in_dim(x, 0, size, axis=axis)
    return pad_axis(x, axis, 0, size - x.shape[axis])


def resize(x: Array, shape: Sequence[int]) -> Array:
    """Cut or extend the end of each axis."""
    for axis, size in enumerate(shape):
        x = resize_axis(x, axis, size)
    return x


def window(x: Array, axis: int, start: Any, size: int) -> Any:
    """`size` entries from `start` on, of which those past the end are padding."""
    if isinstance(start, int):
        x = resize_axis(x, axis, max(start + size, x.shape[axis]))
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    longer = pad_axis(x, axis, 0, size)
    return lax.dynamic_slice_in_dim(longer, start, size, axis, allow_negative_indices=False)


def take(x: Array, axis: int, indices: Array) -> Array:
    return jnp.take(x, indices, axis, mode="clip")


def as_int32(indices: Array) -> Array:
    """An index that 32 bits cannot hold stays out of bounds."""
    indices = jnp.asarray(indices)
    own, wanted = _iinfo(indices.dtype), np.iinfo(np.int32)
    if own.max > wanted.max:
        indices = jnp.clip(indices, max(own.min, wanted.min), wanted.max)
    return indices.astype(np.int32)
