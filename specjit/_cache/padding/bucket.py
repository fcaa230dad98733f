"""A padded dimension, and how a function's buckets apply to its arguments and its result."""

import bisect
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compiler.shapes.resizing import resize
from specjit._ground.errors import OptionError, SpecjitError
from specjit._ground.jax_api import trees
from specjit._ground.objects.kinds import is_int


class BucketError(SpecjitError, ValueError):
    """A call does not fit its buckets, or padding changed its result."""


@dataclass(frozen=True, init=False)
class Bucket:
    """Pads one dimension of a function's inputs to a few sizes, and trims its outputs.

    Args:
        axes: For each parameter that has the dimension, its axis. A parameter may be a tree of
            arrays. A tuple names several axes, as for a square mask.
        out_axes: A pytree prefix, as in `vmap`, of the output axes to trim. None marks an output
            without this dimension.
        sizes: The lengths to pad to. By default, powers of two.
        fill: The value to pad with, or one for each parameter by name.
        length: A parameter that receives the true length, as a traced scalar.
        check: Compare the first call that really pads with an unpadded one.
    """

    axes: Mapping[str, int | tuple[int, ...]]
    out_axes: Any
    sizes: tuple[int, ...] | None
    fill: Any
    length: str | None
    check: bool

    def __init__(
        self,
        axes: Mapping[str, int | tuple[int, ...]],
        *,
        out_axes: Any,
        sizes: Iterable[int] | None = None,
        fill: Any = 0,
        length: str | None = None,
        check: bool = True,
    ) -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise OptionError(f'axes must map names to axes, like {{"x": 0}}, not {axes!r}.')
        for name, axis in axes.items():
            if not all(map(is_int, axis if type(axis) is tuple and axis else [axis])):
                raise OptionError(f"The axis of {name!r} must be an int or ints, not {axis!r}.")
        if not all(map(is_int, jax.tree.leaves(out_axes))):
            raise OptionError(f"out_axes must be made of ints and None, not {out_axes!r}.")
        if sizes is not None:
            sizes = list(sizes) if isinstance(sizes, Iterable) else []
            if not sizes or not all(is_int(size) and size > 0 for size in sizes):
                raise OptionError("sizes must be a list of positive ints, such as (32, 64, 128).")
            sizes = tuple(sorted(set(map(operator.index, sizes))))
        fills = dict(fill) if isinstance(fill, Mapping) else dict.fromkeys(axes, fill)
        if fills.keys() - axes.keys() or not all(np.ndim(v) == 0 for v in fills.values()):
            raise OptionError(f"fill must be a number, or a number for some of {list(axes)}.")
        if any(np.asarray(value).dtype.kind in "OSU" for value in fills.values()):
            raise OptionError(f"fill must be a number, not {fill!r}.")
        if length is not None and (not isinstance(length, str) or length in axes):
            raise OptionError(f"length must name a parameter that is not padded, not {length!r}.")
        if not isinstance(check, bool):
            raise OptionError(f"check must be True or False, not {check!r}.")
        vars(self).update(
            axes=dict(axes), out_axes=out_axes, sizes=sizes, fill=fill, length=length, check=check
        )

    def axes_of(self, name: str) -> tuple[int, ...]:
        axis = self.axes[name]
        return axis if isinstance(axis, tuple) else (axis,)

    def fill_of(self, name: str) -> Any:
        fill = self.fill.get(name, 0) if isinstance(self.fill, Mapping) else self.fill
        return np.asarray(fill).item()

    def size_for(self, length: int) -> int:
        if length == 0:  # Nothing to pad to: the function sees the empty input itself.
            return 0
        if self.sizes is None:
            return 1 << (length - 1).bit_length()
        if length > self.sizes[-1]:
            raise BucketError(
                f"{', '.join(self.axes)} has length {length}, beyond the largest bucket, "
                f"{self.sizes[-1]}. Add a larger size to `sizes`, or split the input."
            )
        return self.sizes[bisect.bisect_left(self.sizes, length)]


_ARRAYS = (np.ndarray, jax.Array, jax.ShapeDtypeStruct)


class Extent(NamedTuple):
    length: int
    size: int


class Padding:
    """Works on the dynamics of a call, whose parameters are `names`."""

    def __init__(self, buckets: Sequence[Bucket], names: Sequence[str]) -> None:
        self.buckets = buckets
        self._slot = {name: slot for slot, name in enumerate(names)}
        for bucket in buckets:
            for name in (*bucket.axes, *filter(None, [bucket.length])):
                if name not in self._slot:
                    raise OptionError(
                        f"The Bucket names {name!r}, which is not a dynamic parameter. "
                        f"Those are: {', '.join(map(repr, names)) or 'none'}."
                    )
        self.length_names = [bucket.length for bucket in buckets if bucket.length]
        self._padded_names = list(dict.fromkeys(name for b in buckets for name in b.axes))
        every_name = [*self.length_names, *self._padded_names]
        if len(set(every_name)) < len(every_name):
            raise OptionError("Each Bucket needs a `length` parameter of its own, and unpadded.")

    def measure(self, dynamics: Sequence[object]) -> list[Extent]:
        extents = []
        for bucket in self.buckets:
            try:
                (length,) = {
                    leaf.shape[axis]
                    for name in bucket.axes
                    for leaf in jax.tree.leaves(dynamics[self._slot[name]])
                    if isinstance(leaf, _ARRAYS)
                    for axis in bucket.axes_of(name)
                }
            except (IndexError, ValueError):
                raise BucketError(self._misfit(bucket, dynamics)) from None
            extents.append(Extent(length, bucket.size_for(length)))
        return extents

    def _misfit(self, bucket: Bucket, dynamics: Sequence[object]) -> str:
        lengths: dict[int, str] = {}
        for name in bucket.axes:
            for path, leaf in jax.tree_util.tree_leaves_with_path(dynamics[self._slot[name]]):
                where = name + jax.tree_util.keystr(path)
                for axis in bucket.axes_of(name) if isinstance(leaf, _ARRAYS) else ():
                    if not -leaf.ndim <= axis < leaf.ndim:
                        return (
                            f"{where} has shape {leaf.shape}, with no axis {axis} to pad. Change "
                            "the Bucket's axis, or pass it in a parameter that is not padded."
                        )
                    lengths.setdefault(
                        leaf.shape[axis], f"{where} has {leaf.shape[axis]} on axis {axis}"
                    )
        if not lengths:
            return (
                f"There is no array to pad in {', '.join(bucket.axes)}. Pass JAX or NumPy arrays."
            )
        return (
            f"The lengths in one Bucket disagree: {', but '.join(lengths.values())}. "
            "Give each dimension a Bucket of its own."
        )

    def pad(self, dynamics: Sequence[object], extents: Sequence[Extent]) -> tuple[Any, ...]:
        """The padded arguments, with the true lengths filled in."""
        filled = list(dynamics)
        for bucket, (length, _) in zip(self.buckets, extents, strict=True):
            if bucket.length:
                if dynamics[self._slot[bucket.length]] is not None:
                    raise BucketError(f"Leave {bucket.length!r} out: its Bucket fills it in.")
                filled[self._slot[bucket.length]] = length
        return self.resized(filled, extents)

    def resized(self, dynamics: Sequence[object], extents: Sequence[Extent]) -> tuple[Any, ...]:
        padded = list(dynamics)
        for bucket, (_, size) in zip(self.buckets, extents, strict=True):
            for name in bucket.axes:
                axes, fill, slot = bucket.axes_of(name), bucket.fill_of(name), self._slot[name]
                leaves, tree = trees.flatten(padded[slot])
                resized = [_with_size(leaf, axes, size, fill, name) for leaf in leaves]
                if any(new is not old for new, old in zip(resized, leaves, strict=True)):
                    padded[slot] = trees.put_in_order(tree.unflatten(resized), padded[slot])
        return tuple(padded)

    def unpadded(self, dynamics: Sequence[object]) -> tuple[Any, ...]:
        """The arguments as they are, with their lengths filled in."""
        return self.pad(dynamics, [Extent(n, n) for n, _ in self.measure(dynamics)])

    def elements(self, dynamics: Sequence[object]) -> int:
        leaves = jax.tree.leaves([dynamics[self._slot[name]] for name in self._padded_names])
        return sum(math.prod(leaf.shape) for leaf in leaves if isinstance(leaf, _ARRAYS))

    def trim(self, result: object, extents: Sequence[Extent]) -> Any:
        leaves, tree = trees.flatten(result)
        shapes = [list(getattr(leaf, "shape", ())) for leaf in leaves]
        for bucket, (length, size) in zip(self.buckets, extents, strict=True):
            axes = bucket.out_axes
            axes = (
                [axes] * len(leaves)
                if type(axes) is int
                else trees.broadcast(axes, result, "out_axes")
            )
            for i, (shape, axis) in enumerate(zip(shapes, axes, strict=True)):
                if axis is None or not isinstance(leaves[i], _ARRAYS):
                    continue
                if not -len(shape) <= axis < len(shape) or shape[axis] != size:
                    raise BucketError(
                        f"{output_name(result, i)} has shape {leaves[i].shape}, so its axis {axis} "
                        f"is not the padded dimension, of size {size}. Correct out_axes; None "
                        "marks an output without that dimension."
                    )
                shape[axis] = length
        trimmed = [
            resize(leaf, tuple(shape)) if isinstance(leaf, _ARRAYS) else leaf
            for leaf, shape in zip(leaves, shapes, strict=True)
        ]
        unchanged = all(new is old for new, old in zip(trimmed, leaves, strict=True))
        return result if unchanged else trees.put_in_order(tree.unflatten(trimmed), result)

    def to_check(self, extents: Sequence[Extent]) -> frozenset[int]:
        """The buckets that pad, and want that checked."""
        return frozenset(
            position
            for position, (length, size) in enumerate(extents)
            if length != size and self.buckets[position].check
        )

    def with_room(self, extents: Sequence[Extent]) -> list[Extent]:
        """Shortened so that up to half of each size is padding, as far as real calls can be."""
        shortened = []
        for bucket, (length, size) in zip(self.buckets, extents, strict=True):
            smaller = [other for other in bucket.sizes or () if other < size]
            shortest = min(max(size // 2, *smaller, 0) + 1, size - 1)
            can_pad = size > 1 and bucket.size_for(size - 1) == size
            shortened.append(Extent(min(length, shortest) if can_pad else length, size))
        return shortened

    def every_extent(self, dynamics: Sequence[object]) -> Iterator[Sequence[Extent]]:
        """Each listed size, or each power of two up to what these arguments need."""
        choices = []
        for bucket, (length, size) in zip(self.buckets, self.measure(dynamics), strict=True):
            sizes = bucket.sizes or [1 << power for power in range(size.bit_length())]
            choices.append([Extent(min(length, other), other) for other in sizes])
        return itertools.product(*choices)


def output_name(result: object, position: int) -> str:
    path, _ = jax.tree_util.tree_leaves_with_path(result)[position]
    return f"The output {jax.tree_util.keystr(path)}".rstrip()


def _with_size(leaf: Any, axes: Sequence[int], size: int, fill: Any, name: str) -> Any:
    if not isinstance(leaf, _ARRAYS):
        return leaf
    if fill and (kind := getattr(leaf.dtype, "kind", "")) in ("i", "u"):
        limits = np.iinfo(leaf.dtype)
        if not (limits.min <= fill <= limits.max and fill == int(fill)):
            raise BucketError(
                f"fill={fill} does not fit {name}, whose dtype is {leaf.dtype}. "
                f'Give it one of its own: fill={{"{name}": {"0" if kind == "u" else "-1"}, ...}}.'
            )
    shape = list(leaf.shape)
    for axis in axes:
        shape[axis] = size
    return resize(leaf, tuple(shape), fill)
