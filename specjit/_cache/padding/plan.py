"""How `dynamic=` pads the calls that have one set of shapes, and trims their results."""

import collections
import dataclasses
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compiler.shapes.resizing import Shape, resize
from specjit._compiler.trace.epilogue import Untrimmed
from specjit._ground.jax_api import trees
from specjit._ground.signatures import variables
from specjit._ground.signatures.signature import Axis, TrueLengths


class Place(NamedTuple):
    argument: int
    leaf: int
    axis: int


Sizes = Mapping[Place, int]
"""Of all the axes of a call that may be padded."""
Groups = tuple[tuple[Place, ...], ...]
"""The axes in a group share one length, give or take a constant."""

_NEARLY_EQUAL = 2


class Seen(NamedTuple):
    """What the calls with the same trees and ranks have shown."""

    first: Sizes
    groups: Groups = ()

    @classmethod
    def named(cls, sizes: Sizes) -> "Seen":
        return cls(sizes, _by_key(sizes, sizes))

    def after(self, sizes: Sizes) -> "Seen":
        """Groups only ever split, so the programs settle."""
        moves = {place: size - self.first[place] for place, size in sizes.items()}
        groups: list[tuple[Place, ...]] = []
        for group in self.groups:
            # An axis of size 1 may be broadcasting, which says nothing of its other calls.
            silent = [place for place in group if sizes[place] == 1]
            main, *others = _by_key([p for p in group if p not in silent], moves) or [()]
            groups += [tuple(sorted([*main, *silent])), *others]
        known = {place for group in groups for place in group}
        groups += _by_key([place for place in sizes if moves[place] and place not in known], moves)
        return self._replace(groups=tuple(sorted(groups)))


def joined(groups: Groups, sizes: Sizes) -> Groups:
    """With those of nearly equal length as one, for a function that needs them tied."""
    merged: list[tuple[Place, ...]] = []
    for group in sorted(groups, key=lambda group: sizes[group[0]]):
        if merged and abs(sizes[group[0]] - sizes[merged[-1][0]]) <= _NEARLY_EQUAL:
            merged[-1] += group
        else:
            merged.append(group)
    return tuple(sorted(tuple(sorted(group)) for group in merged))


def _by_key(places: Iterable[Place], keys: Sizes) -> Groups:
    groups = collections.defaultdict(list)
    for place in places:
        groups[keys[place]].append(place)
    return tuple(map(tuple, groups.values()))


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

    def __init__(self, sizes: Sizes, dynamics: Sequence[object], flat: Flat) -> None:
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

    def apply(self, dynamics: Sequence[object], flat: Flat, lengths: object) -> tuple[Any, ...]:
        """The other arguments, and all NNX variables, stay the very objects that they are."""
        arguments = [*dynamics[:-1], lengths]
        for at, shapes in self._shapes.items():
            leaves, tree = flat[at]
            leaves = leaves.copy()
            for leaf, shape in shapes.items():
                leaves[leaf] = resize(leaves[leaf], shape)
            arguments[at] = trees.put_in_order(tree.unflatten(leaves), dynamics[at])
            if at in self._with_variables:
                arguments[at] = variables.replace(arguments[at], variables.flatten(dynamics[at])[2])
        return tuple(arguments)


class Plan:
    """It holds no argument. It is false if it would pad no axis."""

    def __init__(
        self, groups: Groups, sizes: Sizes, dynamics: Sequence[object], flat: Flat
    ) -> None:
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

    def pad(self, dynamics: Sequence[object], flat: Flat) -> tuple[Any, ...]:
        lengths = self.lengths
        if jax.transfer_guard_host_to_device.value:  # It lets only explicit transfers pass.
            lengths = dataclasses.replace(lengths, values=jax.device_put(lengths.values))
        return self.resizer.apply(dynamics, flat, lengths)

    def trim(self, result: object) -> Any:
        if type(result) is not Untrimmed:
            return result
        arrays = list(result.arrays)
        for position, source in result.shapes:
            if (shape := self._true_shapes.get(source)) is None:
                shape = self._true_shapes[source] = eval(source, dict(self._symbols))
            arrays[position] = resize(arrays[position], shape)
        return result.finish(arrays)
