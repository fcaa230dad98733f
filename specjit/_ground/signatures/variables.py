"""Finds Flax NNX variables, which functions update in place, without importing Flax."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from specjit._ground.jax_api import context

_flatten: Callable[..., tuple[list[Any], Any]] = jax.tree_util.default_registry.flatten


def variable_type() -> Any:
    """`nnx.Variable`, or None while no program can hold one."""
    return getattr(sys.modules.get("flax.nnx"), "Variable", None)


def is_variable(node: object) -> bool:
    cls = variable_type()
    return cls is not None and isinstance(node, cls)


def flatten(tree: Any) -> tuple[list[Any], Any, list[Any]]:
    """The leaves, the structure and the variables of `tree`, in one pass."""
    if (cls := variable_type()) is None:
        return *_flatten(tree), []
    # No Python runs for each node: `append` is in C, and `isinstance` would call a metaclass.
    nodes: list[Any] = []
    leaves, structure = _flatten(tree, nodes.append)
    kinds = {kind for kind in set(map(type, nodes)) if type.__subclasscheck__(cls, kind)}
    return leaves, structure, [node for node in nodes if type(node) in kinds] if kinds else []


def write_back(variables: Iterable[Any], values: Iterable[Any]) -> None:
    cls = variable_type()
    # Flax's setter checks the trace level twice, which only matters under a transformation.
    slot = vars(cls).get("_raw_value") if context.at_top_level() else None
    for variable, value in zip(variables, values, strict=True):
        if slot and type(variable).set_raw_value is cls.set_raw_value:
            slot.__set__(variable, value)
        else:
            variable.set_raw_value(value)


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
    variables = flatten(copy)[2]
    return replace(copy, (variables[position] for position in pattern))


def replace(tree: Any, variables: Iterable[Any]) -> Any:
    """A copy of `tree` with `variables`, in order, in place of its own."""
    remaining = iter(variables)
    return jax.tree.map(
        lambda node: next(remaining) if is_variable(node) else node, tree, is_leaf=is_variable
    )
