"""`ignore=`: paths to values that do not matter, such as `batch['name']`."""

import ast
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from specjit._ground.errors import OptionError

_UNSHARED: dict[type, type] = {
    cls: type(cls.__name__, (cls,), {}) for cls in (str, bytes, int, float)
}


class Ignored:
    """Stands in an argument for a part that is not keyed. It is a leaf, and all are alike."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def unique(self) -> "Ignored":
        """Python shares strings and numbers, so only a copy shows where a result came from."""
        unshared = _UNSHARED.get(type(self.value))
        return self if unshared is None else Ignored(unshared(self.value))


class IgnoredPath(NamedTuple):
    text: str
    """As `explain` writes it."""
    name: str
    steps: tuple[Any, ...]
    """Each is an attribute's name or a key."""


def parse(text: Any) -> IgnoredPath:
    try:
        node: Any
        node = whole = ast.parse(text.strip(), mode="eval").body
        steps = []
        while isinstance(node, ast.Attribute | ast.Subscript):
            steps.append(
                node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice)
            )
            node = node.value
        return IgnoredPath(ast.unparse(whole), node.id, tuple(reversed(steps)))
    except (AttributeError, SyntaxError, TypeError, ValueError):
        raise OptionError(
            f'ignore takes paths such as "self.run_name" or "batch[\'name\']", not {text!r}.'
        ) from None


def _replaced(node: object, steps: Sequence[object], change: Callable[[Any], object]) -> object:
    """A copy of a tree with `change` applied at `steps`, as far as those stay within the tree."""
    if not steps:
        return change(node)
    step, rest = steps[0], steps[1:]
    if type(node) is dict:
        return {**node, step: _replaced(node[step], rest, change)} if step in node else node
    if not jax.tree_util.is_tree_node(type(node)):
        return node

    def child(path: Any, value: object) -> object:
        names = (getattr(path[0], kind, None) for kind in ("name", "key", "idx"))
        return _replaced(value, rest, change) if step in names else value

    return jax.tree.map_with_path(child, node, is_leaf=lambda inner: inner is not node)


def _hidden(value: object) -> object:
    """There is only one of each of these, so a result may hold them unseen."""
    return value if type(value) in (Ignored, bool, type(None)) else Ignored(value)


def hide(value: object, paths: Sequence[IgnoredPath]) -> object:
    for path in paths:
        value = _replaced(value, path.steps, _hidden)
    return value


def reveal(value: object, paths: Sequence[IgnoredPath]) -> object:
    for path in reversed(paths):
        value = _replaced(value, path.steps, lambda v: v.value if type(v) is Ignored else v)
    return value
