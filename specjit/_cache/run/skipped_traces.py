"""JAX traces a function once for each signature. Loading it stands for that one trace.

JAX may yet need the trace, as under `grad` or for `jax.eval_shape`, or may have made it before.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from specjit._cache.run import output
from specjit._ground.errors import CacheWarning, UnkeyableError, warn
from specjit._ground.facts import manifest
from specjit._ground.facts.facts import Facts
from specjit._ground.jax_api import context, trace_cache
from specjit._ground.jax_api.jit_calls import JitCall, JitTrace, trace_key
from specjit._ground.objects.fingerprint import Digest
from specjit._ground.origins import name_of
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason


@dataclass
class _First:
    tree: Any = None
    """That of its result."""
    is_traced: bool = False
    is_loaded: bool = False
    entry: tuple[Facts, Callable[[Cause], None]] | None = None
    """The facts of its stored program, and what keeps later runs from loading that."""
    is_checked: bool = False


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


def loaded(call: JitCall, tree: object, said: output.Output) -> Any:
    """Says what the trace would, and gives the tree for its result."""
    first = _first_of(call)
    if not (first.is_traced or first.is_loaded):
        output.replay(said)
    first.is_loaded = True
    return _one_tree(first, tree)


def stored(call: JitCall, facts: Facts, withdraw: Callable[[Cause], None]) -> None:
    """For a program that is in the store, by this run's work or another's."""
    first = _first_of(call)
    first.entry = first.entry or (facts, withdraw)


def _first_of(call: JitCall) -> _First:
    return _first(call.function, trace_key(call.info, call.args, call.kwargs))


def _check_unchanged(first: _First, request: JitCall) -> None:
    """A run that has loaded the function traces it only now, and would see the change."""
    if first.entry is None or first.is_checked:
        return
    (facts, withdraw), first.is_checked = first.entry, True
    with current.having(recorders=()):
        if (change := next(facts.failures(request.roots), None)) is None:
            return
        withdraw(why := Reason.NEEDED_AFTER_CHANGE(place=change.source))
        if not (first.is_traced or manifest.is_in_library(change.source)):
            outcome = "This run traces it anew, and later runs do as JAX does."
            name = name_of(request.function)
            warn(f"{name} was loaded, but {why}. {outcome} {why.cure}", CacheWarning)


def trace(request: JitCall) -> JitTrace:
    _check_unchanged(first := _first(request.function, request.key), request)
    if not first.is_loaded:
        first.tree, first.is_traced = (traced := request.trace()).out_tree, True
        return traced
    with contextlib.nullcontext() if first.is_traced else output.muted():
        traced, first.is_traced = request.trace(), True
    return traced.with_out_tree(_one_tree(first, traced.out_tree))
