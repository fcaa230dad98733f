"""How `dynamic=` pads the calls that have one set of shapes, and trims their results."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specjit._cache.padding.changing_axes import Groups, Sizes
from specjit._compiler.shapes.resizing import Shape, resize
from specjit._compiler.trace.outputs import Untrimmed
from specjit._ground.signatures import variables
from specjit._ground.signatures.lengths import Axis, TrueLengths

LONGEST_EXACT = 2
"""Lengths 0 and 1 mean something to broadcasting, and 2 would be alone in its padded size."""
_LONGEST_DOUBLING = 128
"""Past this, work on padding costs more than compiles, so there are two sizes to each doubling."""
_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod}

Flat = dict[int, tuple[list[Any], Any]]
"""The leaves and the structure of each argument that may be padded, by its position."""


def range_of(length: int) -> tuple[int, int]:
    """The lengths that share a program with this one. The last is the padded size."""
    size = 1 << (length - 1).bit_length()
    if size <= _LONGEST_DOUBLING:
        return size // 2 + 1, size
    between = size // 4 * 3
    return (size // 2 + 1, between) if length <= between else (between + 1, size)


def one_length_per_program(longest: int) -> Iterator[int]:
    """From this length down to 1."""
    while longest:
        yield longest
        longest = range_of(longest)[0] - 1


class Resizer:
    """Gives some axes new sizes, in any call that has the trees and shapes of this one."""

    def __init__(self, sizes: Sizes, dynamics: Sequence[Any], flat: Flat) -> None:
        self._shapes: dict[int, dict[int, Shape]] = {}
        for (argument, leaf, axis), size in sizes.items():
            shapes = self._shapes.setdefault(argument, {})
            old = shapes.get(leaf, flat[argument][0][leaf].shape)
            shapes[leaf] = (*old[:axis], size, *old[axis + 1 :])
        self._with_variables = {at for at in self._shapes if variables.flatten(dynamics[at])[2]}
        changes = [
            (math.prod(flat[argument][0][leaf].shape), math.prod(shape))
            for argument, shapes in self._shapes.items()
            for leaf, shape in shapes.items()
        ]
        self.elements = sum(new for _, new in changes)
        self.added = sum(new - old for old, new in changes)

    def apply(self, dynamics: Sequence[Any], flat: Flat, lengths: Any) -> tuple[Any, ...]:
        """The other arguments, and all NNX variables, stay the very objects that they are."""
        arguments = [*dynamics[:-1], lengths]
        for at, shapes in self._shapes.items():
            leaves, tree = flat[at]
            leaves = leaves.copy()
            for leaf, shape in shapes.items():
                leaves[leaf] = resize(leaves[leaf], shape)
            arguments[at] = tree.unflatten(leaves)
            if at in self._with_variables:
                arguments[at] = variables.replace(arguments[at], variables.flatten(dynamics[at])[2])
        return tuple(arguments)


class Plan:
    """It holds no argument. It is false if it would pad no axis."""

    def __init__(self, groups: Groups, sizes: Sizes, dynamics: Sequence[Any], flat: Flat) -> None:
        lengths: list[int] = []
        axes, padded = [], {}
        for group in groups:
            if places := [place for place in group if sizes[place] > LONGEST_EXACT]:
                length = min(sizes[place] for place in places)
                for place in places:
                    axes.append(Axis(*place, len(lengths), extra := sizes[place] - length))
                    padded[place] = range_of(length)[1] + extra
                lengths.append(length)
        ranges = tuple(map(range_of, lengths))
        self.lengths = TrueLengths(np.array(lengths, np.int32), ranges, tuple(axes))
        self._symbols = _FUNCTIONS | dict(zip(self.lengths.names, lengths, strict=True))
        self.resizer = Resizer(padded, dynamics, flat)
        self._true_shapes: dict[str, Shape] = {}

    def __bool__(self) -> bool:
        return bool(self.lengths.axes)

    def pad(self, dynamics: Sequence[Any], flat: Flat) -> tuple[Any, ...]:
        lengths = self.lengths
        if jax.transfer_guard_host_to_device.value:  # It lets only explicit transfers pass.
            lengths = dataclasses.replace(lengths, values=jax.device_put(lengths.values))
        return self.resizer.apply(dynamics, flat, lengths)

    def trim(self, result: Any) -> Any:
        if type(result) is not Untrimmed:
            return result
        arrays = list(result.arrays)
        for position, source in result.shapes:
            if (shape := self._true_shapes.get(source)) is None:
                shape = self._true_shapes[source] = eval(source, dict(self._symbols))
            arrays[position] = resize(arrays[position], shape)
        return result.finish(arrays)
