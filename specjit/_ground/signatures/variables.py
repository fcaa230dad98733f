"""Finds Flax NNX variables, which functions update in place, without importing Flax."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from specjit._ground.jax_api import context, trees
from specjit._ground.signatures.metadata import TypeTest, needs_types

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


# ---- Flattening quickly ----

Flattened = tuple[list[Any], Any, list[Any]]
_FIRST_TRIES = (16, 64, 256)
"""After how many slow calls in a row to write a reader. A new model each time makes it useless."""


def attribute_name(key: Any) -> str:
    return str(next(getattr(key, name) for name in ("name", "idx", "key") if hasattr(key, name)))


class _Source:
    def __init__(self, tree: Any, structure: Any) -> None:
        self.names: dict[str, Any] = {"open_node": jax.tree_util.flatten_one_level}
        self._lines: list[str] = []
        self._leaves: list[str] = []
        self._variables: list[str] = []
        self._read(tree, "tree")
        flattened = f"[{', '.join(self._leaves)}], {self._hold(structure)}"
        self._lines.append(f"return {flattened}, [{', '.join(self._variables)}]")
        self.text = "\n    ".join(["def read(tree):", *self._lines])

    def _hold(self, value: Any) -> str:
        self.names[name := f"held{len(self.names)}"] = value
        return name

    def _give_up_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return None")

    def _read(self, node: Any, expression: str) -> None:
        cls, name = type(node), f"node{len(self._lines)}"
        self._give_up_if(f"type({name} := {expression}) is not {self._hold(cls)}")
        if not jax.tree_util.is_tree_node(cls):
            self._leaves.append(name)
            return
        if is_variable(node):
            self._variables.append(name)
        for child, source in (
            self._variable(node, name) or self._module(node, name) or (self._any_node(node, name))
        ):
            self._read(child, source)

    def _variable(self, node: Any, name: str) -> list[tuple[Any, str]] | None:
        stock = variable_type()
        if trees.pytree_rules(type(node))[:1] != trees.pytree_rules(stock)[:1]:
            return None
        if not {"_raw_value", "_var_metadata"} <= vars(stock).keys():
            return None
        if needs_types(node, node._var_metadata.items()):
            return None
        self._give_up_if(f"{name}._var_metadata != {self._hold(dict(node._var_metadata))}")
        return [(node._raw_value, f"{name}._raw_value")]

    def _module(self, node: Any, name: str) -> list[tuple[Any, str]] | None:
        stock = getattr(sys.modules["flax.nnx"].Pytree, "_pytree__flatten", None)
        if trees.pytree_rules(type(node))[:1] != (stock,):
            return None
        keyed, _ = jax.tree_util.flatten_one_level_with_keys(node)
        children, attributes = {attribute_name(key): child for key, child in keyed}, vars(node)
        if not children or any(attributes.get(key) is not it for key, it in children.items()):
            return None
        self._give_up_if(f"len({name} := {name}.__dict__) != {len(attributes)}")
        for key in attributes.keys() - children.keys():
            self._give_up_if(f"{name}[{key!r}] is not {self._hold(attributes[key])}")
        return [(child, f"{name}[{key!r}]") for key, child in children.items()]

    def _any_node(self, node: Any, name: str) -> list[tuple[Any, str]]:
        children, metadata = jax.tree_util.flatten_one_level(node)
        children = list(children)
        self._lines.append(f"children, metadata = open_node({name})")
        name = f"{name}_children"  # The node itself is still needed if it is a variable.
        self._give_up_if(f"len({name} := [*children]) != {len(children)}")
        self._give_up_if(f"metadata != {self._hold(metadata)}")
        if needs_types(node, metadata):
            self._give_up_if(f"not ({TypeTest.like(metadata).code('metadata', self._hold)})")
        return [(child, f"{name}[{i}]") for i, child in enumerate(children)]


class ModuleReader:
    """`variables.flatten` for the calls of one function. It holds no module and no array."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._read: Callable[[Any], Flattened | None] | None = None
        self._slow_calls = 0

    def flatten(self, tree: Any) -> Flattened:
        try:
            if (read := self._read) and (flattened := read(tree)):
                self._slow_calls = 0
                return flattened
        except (KeyError, TypeError, ValueError):  # An attribute is gone, or cannot be compared.
            pass
        _, structure, found = flattened = flatten(tree)
        if found and context.at_top_level():
            count = self._slow_calls = self._slow_calls + 1
            if count in _FIRST_TRIES or count % _FIRST_TRIES[-1] == 0:
                source = _Source(tree, structure)
                exec(compile(source.text, f"{__file__}:generated", "exec"), source.names)
                self._read = source.names.pop("read")
        return flattened
