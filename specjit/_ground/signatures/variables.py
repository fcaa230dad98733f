"""Finds the variables in a tree: the nodes that functions update in place, such as NNX's."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from specjit._ground.integrations import INTEGRATIONS, VariableType, for_class
from specjit._ground.jax_api import context, trees
from specjit._ground.objects import kinds
from specjit._ground.signatures.metadata import TypeTest, needs_types

Flattened = tuple[list[Any], Any, list[Any]]
"""The leaves, the structure and the variables of a tree."""
_flatten: Callable[..., tuple[list[Any], Any]] = jax.tree_util.default_registry.flatten
_TYPES = [each.variable for each in INTEGRATIONS.values() if each.variable]


def _imported() -> dict[type, VariableType]:
    """By base class, the types of variables that a program can hold by now."""
    found = {}
    for each in _TYPES:
        if base := getattr(sys.modules.get(each.module), each.name, None):
            found[base] = each
    return found


def _type_of(cls: type) -> tuple[type, VariableType]:
    return next(pair for pair in _imported().items() if issubclass(cls, pair[0]))


def is_variable(node: object) -> bool:
    return isinstance(node, tuple(_imported()))


def flatten(tree: object) -> Flattened:
    """In one pass."""
    if not (bases := _imported()):
        return *_flatten(tree), []
    # No Python runs for each node: `append` is in C, and `isinstance` would call a metaclass.
    nodes: list[object] = []
    leaves, structure = _flatten(tree, nodes.append)
    types = set(map(type, nodes))
    wanted = {cls for base in bases for cls in types if type.__subclasscheck__(base, cls)}
    return leaves, structure, [node for node in nodes if type(node) in wanted] if wanted else []


def value_of(variable: object) -> object:
    return getattr(variable, _type_of(type(variable))[1].getter)()


@functools.cache
def _setter(cls: type, at_top_level: bool) -> Callable[[object, object], object]:
    base, names = _type_of(cls)
    # A library's setter checks the trace level, which only matters under a transformation.
    slot = vars(base).get(names.value_slot) if at_top_level else None
    if slot and getattr(cls, names.setter) is getattr(base, names.setter):
        return slot.__set__  # type: ignore[no-any-return]
    return lambda variable, value: getattr(variable, names.setter)(value)


def write_back(variables: Iterable[Any], values: Iterable[object]) -> None:
    at_top_level = context.at_top_level()
    for variable, value in zip(variables, values, strict=True):
        _setter(variable.__class__, at_top_level)(variable, value)


def aliases(variables: list[Any]) -> tuple[int, ...]:
    """For each variable, where it first appears. Empty if none appears twice."""
    return kinds.aliases(variables) if len(set(map(id, variables))) < len(variables) else ()


def share(copy: object, pattern: tuple[int, ...]) -> Any:
    """Make variables that were one object before flattening one object again."""
    if not pattern:
        return copy
    variables = flatten(copy)[2]
    return replace(copy, (variables[position] for position in pattern))


def replace(tree: object, variables: Iterable[object]) -> object:
    """A copy of `tree` with `variables`, in order, in place of its own."""
    remaining = iter(variables)
    return jax.tree.map(
        lambda node: next(remaining) if is_variable(node) else node, tree, is_leaf=is_variable
    )


# ---- Flattening quickly ----

_FIRST_TRIES = (16, 64, 256)
"""After how many slow calls in a row to write a reader. A new model each time makes it useless."""


def attribute_name(key: object) -> str:
    return str(next(getattr(key, name) for name in ("name", "idx", "key") if hasattr(key, name)))


class _Source:
    def __init__(self, tree: object, structure: object) -> None:
        self.names: dict[str, Any] = {"open_node": jax.tree_util.flatten_one_level}
        self._lines: list[str] = []
        self._leaves: list[str] = []
        self._variables: list[str] = []
        self._read(tree, "tree")
        flattened = f"[{', '.join(self._leaves)}], {self._hold(structure)}"
        self._lines.append(f"return {flattened}, [{', '.join(self._variables)}]")
        self.text = "\n    ".join(["def read(tree):", *self._lines])

    def _hold(self, value: object) -> str:
        self.names[name := f"held{len(self.names)}"] = value
        return name

    def _give_up_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return None")

    def _read(self, node: object, expression: str) -> None:
        cls, name = type(node), f"node{len(self._lines)}"
        self._give_up_if(f"type({name} := {expression}) is not {self._hold(cls)}")
        if not jax.tree_util.is_tree_node(cls):
            self._leaves.append(name)
            return
        known = self._variable(node, name) if is_variable(node) else self._module(node, name)
        for child, source in known or self._any_node(node, name):
            self._read(child, source)

    def _variable(self, node: object, name: str) -> list[tuple[object, str]] | None:
        self._variables.append(name)
        base, slots = _type_of(type(node))
        is_stock = trees.pytree_rules(type(node))[:1] == trees.pytree_rules(base)[:1]
        if not (is_stock and {slots.value_slot, slots.metadata_slot} <= vars(base).keys()):
            return None
        if needs_types(node, (metadata := getattr(node, slots.metadata_slot)).items()):
            return None
        self._give_up_if(f"{name}.{slots.metadata_slot} != {self._hold(dict(metadata))}")
        return [(getattr(node, slots.value_slot), f"{name}.{slots.value_slot}")]

    def _module(self, node: object, name: str) -> list[tuple[object, str]] | None:
        # Only a module that is updated in place keeps the very same attributes from call to call.
        library = for_class(type(node))
        if not library.variable or library.tree_attributes(node) is None:
            return None
        keyed, _ = jax.tree_util.flatten_one_level_with_keys(node)
        children, attributes = {attribute_name(key): child for key, child in keyed}, vars(node)
        if not children or any(attributes.get(key) is not it for key, it in children.items()):
            return None
        self._give_up_if(f"len({name} := {name}.__dict__) != {len(attributes)}")
        for key in attributes.keys() - children.keys():
            self._give_up_if(f"{name}[{key!r}] is not {self._hold(attributes[key])}")
        return [(child, f"{name}[{key!r}]") for key, child in children.items()]

    def _any_node(self, node: object, name: str) -> list[tuple[object, str]]:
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
    """`flatten` for the calls of one function, without a library's slow sorting of each module.

    It writes code that follows the paths of one tree, and compares all that flattening would put in
    the tree definition. So `model.eval()` or a new attribute sends the call the slow way. It holds
    no module and no array.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._read: Callable[[Any], Flattened | None] | None = None
        self._slow_calls = 0

    def flatten(self, tree: object) -> Flattened:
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
