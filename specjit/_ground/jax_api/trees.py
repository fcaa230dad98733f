"""Additions to `jax.tree`, whose flatten keeps the recursion levels it has entered if it raises."""

import bisect
import collections
import concurrent.futures
import contextlib
import ctypes
import functools
import gc
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax

from specjit._ground.errors import OptionError
from specjit._ground.jax_api.features import COMPILING

_build_tree = COMPILING.need("jax.tree_util:PyTreeDef.from_node_data_and_children")

SORTED = dict, collections.defaultdict
flatten: Callable[..., tuple[list[Any], Any]] = jax.tree_util.tree_flatten
"""`jax.tree.flatten`, whose own annotation names a type that checkers cannot resolve."""


def broadcast(prefix: object, tree: object, option: str) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` that covers it."""
    values, structure = flatten(prefix, is_leaf=lambda node: node is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise OptionError(f"{option} is not a pytree prefix of its value: {error}") from None
    pairs = zip(values, subtrees, strict=True)
    return [value for value, subtree in pairs for _ in jax.tree.leaves(subtree)]


def pytree_rules(cls: type) -> tuple[Any, ...]:
    """The flatten and unflatten functions, or the dataclass fields, registered for `cls`."""
    if not jax.tree_util.is_tree_node(cls):
        return ()
    if cls not in _rules:
        _rules[cls] = _registry(count_node_types()).get(cls, ())
    return _rules[cls]


def count_node_types() -> int:
    """A number that grows whenever a class is registered."""
    return len(gc.get_referents(jax.tree_util.default_registry))


_rules: dict[type, tuple[Any, ...]] = {}
"""A class is registered once, and for good."""


@functools.lru_cache(maxsize=1)
def _registry(size: int) -> dict[type, tuple[Any, ...]]:
    """Only the collector can list it: each class twice, and then its rules. It only grows."""
    held, registry = gc.get_referents(jax.tree_util.default_registry), {}
    pairs = enumerate(itertools.pairwise(held))
    starts = [i for i, (first, second) in pairs if first is second and isinstance(first, type)]
    for start, end in itertools.pairwise([*starts, len(held)]):
        cls, rules = held[start], tuple(held[start + 2 : end])
        is_dataclass = rules and all(type(rule) is str for rule in rules)
        registry[cls] = (*rules, _data_field_count(cls, rules)) if is_dataclass else rules
    return registry


def _data_field_count(cls: type, fields: Sequence[str]) -> int | None:
    with contextlib.suppress(AttributeError, TypeError):
        blank: Any = object.__new__(cls)
        for name in fields:
            object.__setattr__(blank, name, 0)
        return len(list(jax.tree_util.flatten_one_level(blank)[0]))
    return None


if not pytree_rules(jax.tree_util.Partial):
    COMPILING.switch_off("no longer shows what is in its pytree registry")


def tree_node(node_data: Any, children: Sequence[Any]) -> Any:
    """The inverse of a tree definition's `node_data()` and `children()`."""
    registry = jax.tree_util.default_registry
    if not (node_data and hasattr(node_data[0], "_fields") and pytree_rules(node_data[0])):
        return _build_tree(registry, node_data, children)
    # JAX would take a named tuple with rules of its own for a plain one.
    *inner, (_, arity, _, _, *counts) = tree_node((tuple, None), children).__getstate__()[1]
    tree = (custom := jax.tree.structure(jax.tree_util.Partial(len))).__new__(type(custom))
    kind = custom.__getstate__()[1][-1][0]
    tree.__setstate__((registry, [*inner, (kind, arity, node_data[1], node_data[0], *counts)]))
    return tree


def flatten_in_order(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    """`flatten`, but the dicts that the structure makes have the order of these."""
    is_root = iter([True])
    items, tree = flatten(value, lambda node: not next(is_root, False) or is_leaf(node))
    if (data := tree.node_data()) is None:
        return items, tree
    if type(value) in SORTED:
        keys = list(value) if type(value) is dict else (value.default_factory, tuple(value))
        items, data = list(value.values()), (type(value), keys)
    parts = [flatten_in_order(item, is_leaf) for item in items]
    return [leaf for leaves, _ in parts for leaf in leaves], tree_node(data, [t for _, t in parts])


def put_in_order(copy: Any, original: Any) -> Any:
    """Give the dicts of a tree that was rebuilt the order that they had before JAX sorted them."""
    if (cls := type(copy)) is not type(original) or copy is original:
        return copy
    if cls in SORTED:
        for key, item in original.items():
            copy[key] = put_in_order(copy.pop(key), item)
    elif jax.tree_util.is_tree_node(cls):
        children = (jax.tree_util.flatten_one_level(each)[0] for each in (copy, original))
        for pair in zip(*children, strict=False):
            put_in_order(*pair)
    return copy


_MOST_LEVELS = 12_000
_SPARE_LEVELS = (None,) * 50
"""Enough to measure with. Looping over a tuple takes no level, as calling `range` does."""

leave_recursive_call: Callable[[], None] = ctypes.PYFUNCTYPE(None)(
    ("Py_LeaveRecursiveCall", ctypes.pythonapi)
)
"""Gives this thread back one level of recursion."""
_enter_recursive_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(
    ("Py_EnterRecursiveCall", ctypes.pythonapi)
)


def _levels_left() -> int:
    """How deep two nested lists can be compared."""
    left: list[Any] = [[]]
    right: list[Any] = [[]]
    for _ in range(_MOST_LEVELS):
        left.append([left[-1]])
        right.append([right[-1]])

    def overflows(depth: int) -> bool:
        try:
            return bool(left[depth] != right[depth])
        except RecursionError:
            return True

    return bisect.bisect(range(_MOST_LEVELS), False, key=overflows)


def restore_recursion_levels() -> None:
    """Give this thread back all that it has lost. After a cycle, it has none left."""
    for _ in _SPARE_LEVELS:
        leave_recursive_call()
    if sys.version_info >= (3, 14):  # It measures the stack, and has no counter.
        return
    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        full = fresh_thread.submit(_levels_left).result()
    in_use = sum(1 for _ in traceback.walk_stack(sys._getframe()))
    lost = full - in_use - _levels_left()
    for _ in range(abs(lost)):
        leave_recursive_call() if lost > 0 else _enter_recursive_call(b"")
