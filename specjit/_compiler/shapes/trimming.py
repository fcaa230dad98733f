"""Results whose lengths the program computes. It returns them padded, and the host cuts them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjit._compiler.shapes import resizing
from specjit._ground.jax_api import buffers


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


def trim(arrays: Sequence[Any], cuts: Sequence[Cut]) -> tuple[list[Any], list[tuple[int, Any]]]:
    """A program's other outputs, and the trimmed values by position. Mere shapes stay padded."""
    start = len(arrays) - 1 - sum(cut.tree.num_leaves for cut in cuts)
    has_values = not isinstance(arrays[-1], jax.ShapeDtypeStruct)
    padded = iter(arrays[start:])
    lengths = iter(buffers.fetch(buffers.concrete_value(arrays[-1])) if has_values else ())
    values = []
    for position, tree, axes, as_list in cuts:
        leaves = [next(padded) for _ in range(tree.num_leaves)]
        sizes = dict(zip(axes, lengths, strict=False))
        leaves = [_cut(leaf, sizes) for leaf in leaves]
        if as_list and has_values:
            rows = list(map(resizing.rows, leaves))
            value = [tree.unflatten([each[at] for each in rows]) for at in range(sizes[0])]
        else:
            value = tree.unflatten(leaves)
        values.append((position, value))
    return list(arrays[:start]), values


def _cut(array: Any, sizes: Mapping[int, int]) -> Any:
    return resizing.resize(array, tuple(sizes.get(*pair) for pair in enumerate(array.shape)))
