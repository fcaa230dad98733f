"""Works out which axes of a function's arguments change, and which of them change together.

A wrong guess costs only compiles: each call's own shapes decide how it is padded.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple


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
