"""Pads and trims arrays on the host, since doing so on a device compiles once per length."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from specjit._jax import buffers, stages
from specjit._observe import ban

Shape = tuple[int, ...]


def _resize_numpy(array: np.ndarray[Any, Any], shape: Shape, fill: Any) -> np.ndarray[Any, Any]:
    shared = tuple(map(slice, map(min, array.shape, shape)))
    kept = array[shared]
    if kept.shape == shape:
        return kept
    resized = np.full(shape, fill, array.dtype)
    resized[shared] = kept
    return resized


def _sharding_for(shape: Shape, sharding: Any) -> Any:
    try:
        sharding.shard_shape(shape)
    except ValueError:  # The new length does not divide among the devices.
        return sharding.update(spec=jax.sharding.PartitionSpec())
    return sharding


def _resize_concrete(array: Any, *, shape: Shape, fill: Any) -> Any:
    if buffers.spans_processes(array):
        return _resize_global(array, shape, fill)
    resized = _resize_numpy(np.asarray(array), shape, fill)
    if not isinstance(array, jax.Array):
        return resized
    if array.sharding.num_devices == 1:
        return buffers.put_like(resized, array)
    return jax.device_put(resized, _sharding_for(shape, array.sharding))


def _resize_global(array: Any, shape: Shape, fill: Any) -> Any:
    """No process has all of it. If the axis is split, values must move between processes."""
    sizes = zip(array.shape, shape, array.sharding.shard_shape(array.shape), strict=True)
    if any(old != new and piece != old for old, new, piece in sizes):
        return _resizer(array.shape, array.dtype, array.sharding, shape, fill)(array)
    piece = array.sharding.shard_shape(shape)
    shards = [
        jax.device_put(_resize_numpy(np.asarray(shard.data), piece, fill), shard.device)
        for shard in array.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(shape, array.sharding, shards)


@functools.lru_cache(maxsize=256)
def _resizer(old: Shape, dtype: Any, sharding: Any, shape: Shape, fill: Any) -> Any:
    ban.check("the padding of a global array", f"its length is new: {old} -> {shape}")
    wanted = _sharding_for(shape, sharding)
    resize = functools.partial(_resize_staged, shape=shape, fill=fill)
    if sharding.mesh.explicit_axes:  # Those take no length that does not divide.
        resize = jax.sharding.auto_axes(
            resize, axes=sharding.mesh.explicit_axes, out_sharding=wanted
        )
    return stages.fresh_jit("resize", resize, out_shardings=wanted)


def _resize_staged(array: Any, *, shape: Shape, fill: Any) -> Any:
    widths = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
    return jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)


def _batched(arrays: Any, axes: Any, *, shape: Shape, fill: Any) -> tuple[Any, int]:
    (array,), (axis,) = arrays, axes
    shape = (*shape[:axis], array.shape[axis], *shape[axis:])
    return _resize.bind(array, shape=shape, fill=fill), axis


def _transposed(cotangent: Any, array: Any, *, shape: Shape, fill: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [ad.Zero(array.aval)]
    return [_resize.bind(cotangent, shape=array.aval.shape, fill=0)]


# As a primitive, it stays on the host under `grad` too, forwards and backwards.
_resize = Primitive("specjit_resize")
_resize.def_impl(_resize_concrete)
_resize.def_abstract_eval(lambda aval, *, shape, fill: aval.update(shape=shape))
mlir.register_lowering(_resize, mlir.lower_fun(_resize_staged, multiple_results=False))
ad.defjvp(_resize, lambda tangent, _, *, shape, fill: _resize.bind(tangent, shape=shape, fill=0))
ad.primitive_transposes[_resize] = _transposed
batching.primitive_batchers[_resize] = _batched


def resize(array: Any, shape: Shape, fill: Any = 0) -> Any:
    """Pad each axis at its end with `fill`, or cut it, keeping the dtype and the device."""
    if array.shape == shape:
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(shape=shape)
    if isinstance(array, np.ma.MaskedArray):
        mask = resize(np.ma.getmaskarray(array), shape, True)
        return np.ma.MaskedArray(resize(array.data, shape, fill), mask)
    if not isinstance(array.dtype, np.dtype):  # Typed PRNG keys.
        data = jax.random.key_data(array)
        wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(array))
        return wrap(resize(data, (*shape, *data.shape[len(shape) :])))
    if isinstance(array, jax.core.Tracer):
        return _resize.bind(array, shape=shape, fill=fill)
    return _resize_concrete(array, shape=shape, fill=fill)


def rows(array: Any) -> list[Any]:
    """`list(array)`, which for a plain array on one device compiles nothing."""
    is_plain = type(array) is buffers.ConcreteArray and isinstance(array.dtype, np.dtype)
    if not (is_plain and array.sharding.num_devices == 1):
        return list(array)
    values = np.asarray(array)
    return [buffers.put_like(values[at, ...], array) for at in range(len(values))]
