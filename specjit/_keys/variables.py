"""Finds Flax NNX variables, which functions update in place, without importing Flax."""

import sys
from typing import Any

import jax


def variable_type() -> Any:
    """`nnx.Variable`, or None while no program can hold one."""
    return getattr(sys.modules.get("flax.nnx"), "Variable", None)


def is_variable(node: object) -> bool:
    cls = variable_type()
    return cls is not None and isinstance(node, cls)


def flatten(tree: Any) -> tuple[list[Any], Any, list[Any]]:
    """The leaves, the structure and the variables of `tree`, in one pass."""
    found: list[Any] = []
    if (cls := variable_type()) is None:
        return *jax.tree_util.tree_flatten(tree), found
    # `isinstance` would call the Python hook of the variables' metaclass for every node.
    is_subclass = type.__subclasscheck__

    def note(node: object) -> bool:
        if is_subclass(cls, type(node)):
            found.append(node)
        return False

    return *jax.tree_util.tree_flatten(tree, note), found


def aliases(variables: list[Any]) -> tuple[int, ...]:
    """For each variable, where it first appears. Empty if none appears twice."""
    if len(set(map(id, variables))) == len(variables):
        return ()
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(variable), i) for i, variable in enumerate(variables))


def share(copy: Any, pattern: tuple[int, ...]) -> Any:
    """Make variables that were one object before flattening one object again."""
    if not pattern:
        return copy
    variables, position = flatten(copy)[2], iter(pattern)
    return jax.tree.map(
        lambda node: variables[next(position)] if is_variable(node) else node,
        copy,
        is_leaf=is_variable,
    )
