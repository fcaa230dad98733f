"""`ignore=`: paths to values that do not matter, such as `batch['name']`."""

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from specjit._errors import OptionError


class Ignored:
    """Stands in an argument for a part that is not keyed. It is a leaf, and all are alike."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Path(NamedTuple):
    text: str
    """As `explain` writes it."""
    name: str
    steps: tuple[Any, ...]
    """Each is an attribute's name or a key."""


def parse(text: Any) -> Path:
    try:
        node: Any
        node = whole = ast.parse(text.strip(), mode="eval").body
        steps = []
        while isinstance(node, ast.Attribute | ast.Subscript):
            steps.append(
                node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice)
            )
            node = node.value
        return Path(ast.unparse(whole), node.id, tuple(reversed(steps)))
    except (AttributeError, SyntaxError, TypeError, ValueError):
        raise OptionError(
            f'ignore takes paths such as "self.run_name" or "batch[\'name\']", not {text!r}.'
        ) from None


def _replaced(node: Any, steps: Sequence[Any], change: Any) -> Any:
    """A copy of a tree with `change` applied at `steps`, as far as those stay within the tree."""
    if not steps:
        return change(node)
    step, rest = steps[0], steps[1:]
    if type(node) is dict:
        return {**node, step: _replaced(node[step], rest, change)} if step in node else node
    if not jax.tree_util.is_tree_node(type(node)):
        return node

    def child(path: Any, value: Any) -> Any:
        names = (getattr(path[0], kind, None) for kind in ("name", "key", "idx"))
        return _replaced(value, rest, change) if step in names else value

    return jax.tree.map_with_path(child, node, is_leaf=lambda inner: inner is not node)


def hide(value: Any, paths: Sequence[Path]) -> Any:
    for path in paths:
        value = _replaced(value, path.steps, lambda v: v if type(v) is Ignored else Ignored(v))
    return value


def reveal(value: Any, paths: Sequence[Path]) -> Any:
    for path in reversed(paths):
        value = _replaced(value, path.steps, lambda v: v.value if type(v) is Ignored else v)
    return value
