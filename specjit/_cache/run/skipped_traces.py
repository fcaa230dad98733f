"""JAX traces a function once for each signature. Loading it stands for that one trace.

JAX may yet need the trace, as under `grad` or for `jax.eval_shape`, or may have made it before.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from specjit._cache.run import output
from specjit._ground.errors import UnkeyableError
from specjit._ground.jax_api import context, trace_cache
from specjit._ground.jax_api.jit_calls import JitTrace
from specjit._ground.objects.fingerprint import Digest
from specjit._ground.python.trace_state import current


@dataclass
class _First:
    tree: Any = None
    """That of its result."""
    is_traced: bool = False
    is_loaded: bool = False


_firsts = trace_cache.weak_cache(lambda function, key: _First(), maxsize=None)


def forget(function: object) -> None:
    _firsts.evict_weakref(function)


def _first(function: object, key: Hashable) -> _First:
    with context.as_usual(), current.having(recorders=()):
        return _firsts(function, key)  # type: ignore[no-any-return]


def are_alike(tree: object, other: object) -> bool:
    """An object that a trace has made, such as a lambda, does not equal that of another trace."""
    with contextlib.suppress(TypeError, ValueError, UnkeyableError), current.having(recorders=()):
        return bool(tree == other) or Digest(tree).digest == Digest(other).digest
    return False


def _one_tree(first: _First, tree: object) -> Any:
    if first.tree is None or not are_alike(tree, first.tree):
        first.tree = tree
    return first.tree


def loaded(function: object, key: Hashable, tree: object, said: output.Output) -> Any:
    """Says what the trace would, and gives the tree for its result."""
    first = _first(function, key)
    if not (first.is_traced or first.is_loaded):
        output.replay(said)
    first.is_loaded = True
    return _one_tree(first, tree)


def trace(function: object, key: Hashable, trace_plainly: Callable[[], JitTrace]) -> JitTrace:
    first = _first(function, key)
    if not first.is_loaded:
        first.tree, first.is_traced = (traced := trace_plainly()).out_tree, True
        return traced
    with contextlib.nullcontext() if first.is_traced else output.muted():
        traced, first.is_traced = trace_plainly(), True
    return traced.with_out_tree(_one_tree(first, traced.out_tree))
