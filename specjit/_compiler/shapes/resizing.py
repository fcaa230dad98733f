"""Pads and trims arrays: on the host at first, and on their device once a length is common.

The trip through the host makes a call wait for the device, but the device needs a small program
for each length.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from specjit._ground.jax_api import buffers, context, stages
from specjit._ground.observe import ban
from specjit._ground.python import cleanup

Shape = tuple[int, ...]

TRIPS_BEFORE_COMPILING = 8
TRIPS_BEFORE_COMPILING_ON_CPU = 1000
"""There a trip is only a copy, and it takes about so many to pay for a compile."""


@dataclass
class _Route:
    """The way that one kind of array goes to one new shape."""

    trips_left: int
    program: Any = None


_routes: cachetools.LRUCache[Any, _Route] = cachetools.LRUCache(1024)
_routes_lock = cleanup.short_lock()


def _resize_numpy(array: np.ndarray[Any, Any], shape: Shape, fill: object) -> np.ndarray[Any, Any]:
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


def _resize_concrete(array: Any, *, shape: Shape, fill: object) -> Any:
    if buffers.spans_processes(array):
        return _resize_global(array, shape, fill)
    if type(array) is buffers.ConcreteArray and (program := _device_program(array, shape, fill)):
        return program(array)
    if not isinstance(array, jax.Array):
        return _resize_numpy(np.asarray(array), shape, fill)
    with jax.transfer_guard("allow"):  # The guard is for the user's own transfers.
        resized = _resize_numpy(np.asarray(array), shape, fill)
        if array.sharding.num_devices == 1:
            return buffers.put_like(resized, array)
        return jax.device_put(resized, _sharding_for(shape, array.sharding))


def _device_program(array: Any, shape: Shape, fill: object) -> Any:
    """None while the array is to go through the host."""
    if context.checks_values():  # The padding may be NaN.
        return None
    key = array.aval, array.sharding, array.committed, shape, repr(fill)
    with _routes_lock:
        if (route := _routes.get(key)) is None:
            is_cpu = next(iter(array.devices())).platform == "cpu"
            route = _routes[key] = _Route(
                TRIPS_BEFORE_COMPILING_ON_CPU if is_cpu else TRIPS_BEFORE_COMPILING
            )
        if route.program or route.trips_left < 0:  # It is compiled, or being compiled, or failed.
            return route.program
        if route.trips_left or not (ban.is_on() or jax.no_tracing.value or context.running_plain()):
            route.trips_left -= 1
        if route.trips_left >= 0:
            return None
    wanted = _sharding_for(shape, array.sharding) if array.committed else None
    with jax.core.eval_context(), jax.set_mesh(getattr(wanted, "mesh", None)):
        route.program = _jitted(shape, fill, wanted).lower(array).compile()
    return route.program


def _resize_global(array: Any, shape: Shape, fill: object) -> Any:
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
def _resizer(old: Shape, dtype: DTypeLike, sharding: object, shape: Shape, fill: object) -> Any:
    ban.check("the padding of a global array", f"its length is new: {old} -> {shape}")
    return _jitted(shape, fill, _sharding_for(shape, sharding))


def _jitted(shape: Shape, fill: object, wanted: object) -> Any:
    resize = functools.partial(_resize_staged, shape=shape, fill=fill)
    # Explicit axes take no length that does not divide.
    if axes := getattr(getattr(wanted, "mesh", None), "explicit_axes", ()):
        resize = jax.sharding.auto_axes(resize, axes=axes, out_sharding=wanted)
    return stages.fresh_jit("resize", resize, out_shardings=wanted)


def _resize_staged(array: Any, *, shape: Shape, fill: Any) -> Array:
    widths = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
    return jax.lax.pad(array, jax.lax.full_like(array, fill, shape=()), widths)


def _batched(arrays: Any, axes: Any, *, shape: Shape, fill: Any) -> tuple[Any, int]:
    (array,), (axis,) = arrays, axes
    shape = (*shape[:axis], array.shape[axis], *shape[axis:])
    return _resize.bind(array, shape=shape, fill=fill), axis


def _transposed(cotangent: object, array: Any, *, shape: Shape, fill: object) -> list[Any]:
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


def resize(array: Any, shape: Shape, fill: object = 0) -> Any:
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


def rows(array: Any) -> list[Array]:
    """`list(array)`, which for a plain array on one device compiles nothing."""
    is_plain = type(array) is buffers.ConcreteArray and isinstance(array.dtype, np.dtype)
    if not (is_plain and array.sharding.num_devices == 1):
        return list(array)
    values = np.asarray(array)
    return [buffers.put_like(values[at, ...], array) for at in range(len(values))]


@dataclass(frozen=True, eq=False)
class Trimmed:
    """A traced function may return this as a leaf, and its caller gets `padded` cut to length."""

    padded: Any
    """An array, or a tree of arrays."""
    lengths: Mapping[int, Any]
    """By axis, a traced integer."""
    as_list: bool = False
    """Whether the caller gets a list, with a tree for each row along axis 0."""


class Cut(NamedTuple):
    """What is stored of a `Trimmed`."""

    position: int
    tree: Any
    axes: tuple[int, ...]
    as_list: bool


def flatten(trimmed: Mapping[int, Trimmed]) -> tuple[list[Any], tuple[Cut, ...]]:
    """The arrays for the program to return after all others. The last holds every length."""
    arrays, lengths, cuts = [], [], []
    for position, each in trimmed.items():
        leaves, tree = jax.tree.flatten(each.padded)
        arrays += leaves
        lengths += [jnp.asarray(length, jnp.int32) for length in each.lengths.values()]
        cuts.append(Cut(position, tree, tuple(each.lengths), each.as_list))
    return [*arrays, jnp.stack(lengths)] if cuts else [], tuple(cuts)


def trim(arrays: Sequence[object], cuts: Sequence[Cut]) -> tuple[list[Any], list[Any]]:
    """A program's other outputs, and the trimmed values. Mere shapes stay padded."""
    start = len(arrays) - 1 - sum(cut.tree.num_leaves for cut in cuts)
    has_values = not isinstance(arrays[-1], jax.ShapeDtypeStruct)
    padded = iter(arrays[start:])
    lengths = iter(buffers.fetch(buffers.concrete_value(arrays[-1])) if has_values else ())
    values = []
    for _, tree, axes, as_list in cuts:
        leaves = [next(padded) for _ in range(tree.num_leaves)]
        sizes = dict(zip(axes, lengths, strict=False))
        leaves = [_cut(leaf, sizes) for leaf in leaves]
        if as_list and has_values:
            columns = list(map(rows, leaves))
            value = [tree.unflatten([each[at] for each in columns]) for at in range(sizes[0])]
        else:
            value = tree.unflatten(leaves)
        values.append(value)
    return list(arrays[:start]), values


def _cut(array: Any, sizes: Mapping[int, int]) -> Any:
    return resize(array, tuple(sizes.get(*pair) for pair in enumerate(array.shape)))
