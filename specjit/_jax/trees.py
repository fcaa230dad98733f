"""Small additions to `jax.tree`."""

from collections.abc import Callable
from typing import Any

import jax

from specjit._errors import OptionError

flatten: Callable[..., tuple[list[Any], Any]] = jax.tree_util.tree_flatten
"""`jax.tree.flatten`, whose own annotation names a type that checkers cannot resolve."""


def broadcast(prefix: Any, tree: Any, option: str) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` that covers it."""
    values, structure = flatten(prefix, is_leaf=lambda node: node is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise OptionError(f"{option} is not a pytree prefix of its value: {error}") from None
    pairs = zip(values, subtrees, strict=True)
    return [value for value, subtree in pairs for _ in jax.tree.leaves(subtree)]
