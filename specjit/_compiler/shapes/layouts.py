"""Where the true entries of an axis are.

They are *packed* at its start, unless a mask selected them. Then they stay *spread* where the mask
found them until their positions matter, since packing costs more than most uses of a selection.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.lengths import Lengths
from specjit._ground.jax_api.dimensions import is_symbolic

Spread = frozenset[Any]
"""The dimensions whose axes are spread."""
PACKED: Spread = frozenset()


class Value(NamedTuple):
    array: Any
    spread: Spread = PACKED
    origin: Any = None
    """What the entries are known to be, for `coordinates.py`."""


def validity(
    lengths: Lengths, shape: Sequence[Any], axes: Iterable[int], spread: Spread = PACKED
) -> Any:
    """What is true along these axes, ready to broadcast. None if they have no padding."""

    def valid(axis: int) -> Any:
        size = shape[axis]
        if size in spread:
            return arrays.along(lengths.masks[size].ravel(), axis, len(shape))
        vector = arrays.positions(lengths.padded(size)) < lengths.true(size)
        return arrays.along(vector, axis, len(shape))

    masks = [valid(axis) for axis in axes if is_symbolic(shape[axis])]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def ranks(mask: Any) -> Any:
    """For each selected entry, how many come before it."""
    return jnp.cumsum(mask.ravel(), 0, dtype=np.int32) - 1


def places(mask: Any) -> Any:
    """The flat positions of the selected entries, packed."""
    targets = jnp.where(mask.ravel(), ranks(mask), mask.size)
    everywhere = arrays.positions(mask.size)
    return everywhere.at[targets].set(everywhere, mode="drop", wrap_negative_indices=False)


def laid_out(
    lengths: Lengths, value: Value, shape: Sequence[Any], spread: Spread, differentiable: bool
) -> Any:
    """The value's array, with just these dimensions spread."""
    array = value.array
    for axis, size in enumerate(shape):
        if is_symbolic(size) and (size in spread) != (size in value.spread):
            mask = lengths.masks[size]
            array = arrays.take(array, axis, ranks(mask) if size in spread else places(mask))
            if differentiable and arrays.is_inexact(array):
                array = arrays.where(validity(lengths, shape, [axis], spread), array, 0)
    return array
