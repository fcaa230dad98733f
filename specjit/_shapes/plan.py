"""How `dynamic=` pads the calls that have one set of shapes, and trims their results."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from specjit._keys.lengths import Axis, TrueLengths
from specjit._padding.resizing import Shape, resize
from specjit._shapes.changing_axes import Groups, Sizes
from specjit._tracing.outputs import Untrimmed

LONGEST_EXACT = 2
"""Lengths 0 and 1 mean something to broadcasting, and 2 would be alone in its padded size."""
_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod}

Flat = dict[int, tuple[list[Any], Any]]
"""The leaves and the structure of each argument that may be padded, by its position."""


def range_of(length: int) -> tuple[int, int]:
    """The lengths that share a program with this one. The last is the padded size."""
    size = 1 << (length - 1).bit_length()
    return size // 2 + 1, size


def one_length_per_program(longest: int) -> Iterator[int]:
    """From this length down to 1."""
    while longest:
        yield longest
        longest = range_of(longest)[0] - 1


class _Resized(NamedTuple):
    leaf: int
    shape: Shape


def with_shapes(
    dynamics: Sequence[Any], flat: Flat, shapes: dict[int, list[_Resized]], last: Any
) -> tuple[Any, ...]:
    """The other arguments stay the very objects that they are."""
    arguments = [*dynamics[:-1], last]
    for argument, resized in shapes.items():
        leaves, tree = flat[argument]
        leaves = leaves.copy()
        for leaf, shape in resized:
            leaves[leaf] = resize(leaves[leaf], shape)
        arguments[argument] = tree.unflatten(leaves)
    return tuple(arguments)


def shapes_for(flat: Flat, sizes: Sizes) -> dict[int, list[_Resized]]:
    shapes: dict[int, dict[int, list[int]]] = {}
    for (argument, leaf, axis), size in sizes.items():
        own = list(flat[argument][0][leaf].shape)
        shapes.setdefault(argument, {}).setdefault(leaf, own)[axis] = size
    return {
        argument: [_Resized(leaf, tuple(shape)) for leaf, shape in by_leaf.items()]
        for argument, by_leaf in shapes.items()
    }


class Plan:
    """It holds no argument. It is false if it would pad no axis."""

    def __init__(self, groups: Groups, sizes: Sizes, flat: Flat) -> None:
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
        self._shapes = shapes_for(flat, padded)
        self._true_shapes: dict[str, Shape] = {}
        pairs = [
            (math.prod(flat[argument][0][leaf].shape), math.prod(shape))
            for argument, resized in self._shapes.items()
            for leaf, shape in resized
        ]
        self.elements = sum(total for _, total in pairs)
        self.added = sum(total - true for true, total in pairs)

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def pad(self, dynamics: Sequence[Any], flat: Flat) -> tuple[Any, ...]:
        return with_shapes(dynamics, flat, self._shapes, self.lengths)

    def trim(self, result: Any) -> Any:
        if type(result) is not Untrimmed:
            return result
        arrays = list(result.arrays)
        for position, source in result.shapes:
            if (shape := self._true_shapes.get(source)) is None:
                shape = self._true_shapes[source] = eval(source, dict(self._symbols))
            arrays[position] = resize(arrays[position], shape)
        return result.finish(arrays)
