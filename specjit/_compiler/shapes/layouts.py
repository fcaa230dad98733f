"""Where the true entries of an axis are.

They are *packed* at its start, unless a mask selected them. Then they stay *spread* where the mask
found them until their positions matter, since packing costs more than most uses of a selection.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.lengths import Lengths
from specjit._ground.jax_api import jaxprs
from specjit._ground.jax_api.dimensions import is_symbolic

Spread = frozenset[Any]
"""The dimensions whose axes are spread."""
PACKED: Spread = frozenset()


class Value(NamedTuple):
    array: Any
    spread: Spread = PACKED
    origin: Any = None
    """What the entries are known to be. See `origin_of`."""


def validity(
    lengths: Lengths, shape: Sequence[object], axes: Iterable[int], spread: Spread = PACKED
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


def ranks(mask: Array) -> Array:
    """For each selected entry, how many come before it."""
    return jnp.cumsum(mask.ravel(), 0, dtype=np.int32) - 1


def places(mask: Array) -> Any:
    """The flat positions of the selected entries, packed."""
    targets = jnp.where(mask.ravel(), ranks(mask), mask.size)
    everywhere = arrays.positions(mask.size)
    return everywhere.at[targets].set(everywhere, mode="drop", wrap_negative_indices=False)


def laid_out(
    lengths: Lengths, value: Value, shape: Sequence[object], spread: Spread, differentiable: bool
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


# ---- Following a selection's indices through `jnp`'s index arithmetic ----


SELECT = "specjit_select"
_ALL_FALSE = "a comparison that no index passes"


class Coordinates(NamedTuple):
    """Where the selection of this `length` lies, along one of its mask's `axes` for each column."""

    length: Any
    axes: tuple[int, ...]


def origin_of(equation: Any, origins: Sequence[Any], result: int) -> Any:
    """What this result of an equation is known to hold, given that of its operands. Or None.

    A gather or scatter that gets a selection's indices unchanged, and spread, need move nothing.
    """
    name, aval = equation.primitive.name, equation.outvars[result].aval
    if name == SELECT:
        return Coordinates(aval.shape[0], (result,)) if equation.params["is_new"] else None
    if not origins or (first := origins[0]) is None:
        return None
    if first is _ALL_FALSE:
        return origins[1] if name == "select_n" else None
    if name == "lt":
        return _ALL_FALSE if jaxprs.host_number(equation.invars[1]) == 0 else None
    if name in ("broadcast_in_dim", "reshape", "convert_element_type"):
        is_column = len(first.axes) == 1 and aval.shape in ((first.length,), (first.length, 1))
        return first if is_column and aval.dtype in (np.int32, np.int64) else None
    if name == "concatenate" and equation.params["dimension"] == 1:
        are_alike = all(
            type(each) is Coordinates and each.length == first.length for each in origins
        )
        axes = (axis for each in origins for axis in each.axes)
        return Coordinates(first.length, tuple(axes)) if are_alike else None
    return None
