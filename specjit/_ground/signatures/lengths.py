"""The hidden last argument of a call whose arrays `dynamic=` has padded."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

PARAMETER = "(lengths)"


class Axis(NamedTuple):
    """An axis whose true length is one of the call's lengths, plus `extra`."""

    argument: int
    leaf: int
    """Among the leaves of that argument."""
    axis: int
    length: int
    extra: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrueLengths:
    values: Any
    """A vector of int32."""
    ranges: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    """For each length, the least that the program serves, and the most, which it is padded to."""
    axes: tuple[Axis, ...] = field(metadata={"static": True})

    @property
    def names(self) -> list[str]:
        return [f"n{number}" for number in range(len(self.ranges))]

    def axes_by_leaf(self, tree: Any) -> dict[int, list[Axis]]:
        """By position among all the leaves of the call, whose structure is `tree`."""
        counts = [argument.num_leaves for argument in tree.children()]
        found: dict[int, list[Axis]] = {}
        for axis in self.axes:
            found.setdefault(sum(counts[: axis.argument]) + axis.leaf, []).append(axis)
        return found
