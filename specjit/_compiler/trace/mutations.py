"""Sees what a trace does to the copies of the argument trees that it was given."""

import collections
from collections.abc import Sequence
from typing import Any

import jax

from specjit._compiler.trace.outputs import require_tree
from specjit._ground.errors import UncompilableError
from specjit._ground.jax_api import trees
from specjit._ground.reasons import Reason
from specjit._ground.signatures import variables

_CONTAINERS = (dict, list, tuple, collections.OrderedDict, collections.defaultdict)


def _is_object(node: Any) -> bool:
    return node is not None and type(node) not in _CONTAINERS and not hasattr(node, "_fields")


class _State:
    """A tree's structure and the identity of its leaves."""

    def __init__(self, tree: Any, stop_at_variables: bool) -> None:
        is_leaf = variables.is_variable if stop_at_variables else None
        self._leaves, self.structure = trees.flatten(tree, is_leaf)

    def same_as(self, other: "_State") -> bool:
        pairs = zip(self._leaves, other._leaves, strict=False)
        return bool(self.structure == other.structure) and all(a is b for a, b in pairs)


class Mutations:
    """Dicts and lists are copies by convention. A change to any other object must not be lost."""

    def __init__(self, arguments: Any) -> None:
        self.variables = variables.flatten(arguments)[2]
        self._values = [_State(variable, False) for variable in self.variables]
        nodes = jax.tree.leaves(arguments, is_leaf=_is_object)
        states = [
            (node, _State(node, True)) for node in nodes if jax.tree_util.is_tree_node(type(node))
        ]
        # An object that flattens to something new each time would always seem changed.
        self._objects = [(node, s) for node, s in states if s.same_as(_State(node, True))]

    def updates(self, donated: Sequence[Any]) -> dict[int, Any]:
        """New values by variable. The `donated` ones always get one: their old buffers are gone."""
        require_tree([[node for node, _ in self._objects], donated], "an argument that it changes")
        for node, before in self._objects:
            if not before.same_as(_State(node, True)):
                what = f"a {type(node).__name__} argument in place"
                raise UncompilableError(Reason.CHANGES_TREE(what=what))
        pending = {id(variable) for variable in self.variables}
        gone = set(map(id, variables.flatten(donated)[2]))
        updates = {}
        for position, (variable, before) in enumerate(
            zip(self.variables, self._values, strict=True)
        ):
            after = _State(variable, False)
            if before.structure.node_data() != after.structure.node_data():
                what = f"the metadata of a {type(variable).__name__}"
                raise UncompilableError(Reason.CHANGES_TREE(what=what))
            if id(variable) in pending and (id(variable) in gone or not before.same_as(after)):
                updates[position] = variables.value_of(variable)
            pending.discard(id(variable))
        return updates
