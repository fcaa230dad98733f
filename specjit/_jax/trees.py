"""Small additions to `jax.tree`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from specjit._errors import OptionError
from specjit._jax.features import COMPILING, PERSISTENCE

_rules = COMPILING.need(".tree_util:_registry", otherwise={})
_build_tree = PERSISTENCE.need("jax.tree_util:PyTreeDef.from_node_data_and_children")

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


def pytree_rules(cls: type) -> tuple[Any, ...]:
    """The flatten and unflatten functions registered for `cls`, if any."""
    entry = _rules.get(cls)
    return () if entry is None else (entry.to_iter, entry.from_iter)


def tree_node(node_data: Any, children: Sequence[Any]) -> Any:
    """The inverse of a tree definition's `node_data()` and `children()`."""
    return _build_tree(jax.tree_util.default_registry, node_data, children)
