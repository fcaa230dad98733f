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

    __slots__ = ("argument", "copy", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        self.argument: object = None
        self.copy = 0
        """The caller's own argument, and the id of the copy that holds this."""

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
        new = _replaced(node[step], rest, change) if step in node else None
        return node if new is node.get(step) else {**node, step: new}
    if not jax.tree_util.is_tree_node(type(node)):
        return node
    changed = []

    def child(path: Any, value: object) -> object:
        names = (getattr(path[0], kind, None) for kind in ("name", "key", "idx"))
        new = _replaced(value, rest, change) if step in names else value
        changed.append(new is not value)
        return new

    copy = jax.tree.map_with_path(child, node, is_leaf=lambda inner: inner is not node)
    return copy if any(changed) else node


def hide(argument: object, paths: Sequence[IgnoredPath]) -> object:
    copy, made = argument, []

    def hidden(value: object) -> object:
        # There is only one of each of these, so a result may hold them unseen.
        if type(value) in (Ignored, bool, type(None)):
            return value
        made.append(Ignored(value))
        return made[-1]

    for path in paths:
        copy = _replaced(copy, path.steps, hidden)
    for each in made:
        each.argument, each.copy = argument, id(copy)
    return copy


def reveal(value: object, paths: Sequence[IgnoredPath]) -> object:
    """For what `hide` gave, the argument itself, so that the plain call's writes reach it."""
    copy, found = value, list[Ignored]()

    def shown(part: object) -> object:
        found.extend([part] if type(part) is Ignored else [])
        return part.value if type(part) is Ignored else part

    for path in reversed(paths):
        copy = _replaced(copy, path.steps, shown)
    return next((each.argument for each in found if each.copy == id(value)), copy)
