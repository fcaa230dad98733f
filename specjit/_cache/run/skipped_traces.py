"""JAX traces a function once for each signature. Loading it stands for that one trace.

JAX may yet need that trace, as under `grad` or for `jax.eval_shape`, or one that was made inside
it. It then runs the function later than it would have.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from specjit._cache.run import output
from specjit._ground import origins
from specjit._ground.errors import CacheWarning, UnkeyableError, warn
from specjit._ground.facts import manifest, monitoring
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.sources import FUNCTION, Roots, Source, module_path
from specjit._ground.jax_api import context, trace_cache
from specjit._ground.jax_api.jit_calls import JitCall, JitTrace, trace_key
from specjit._ground.objects.fingerprint import Digest
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason


class Entry(NamedTuple):
    """A program that is in the store, by this run's work or another's."""

    name: str
    facts: Facts
    is_loaded: bool
    withdraw: Callable[[Cause], None]
    """Keeps later runs from loading it."""

    def check(self, roots: Roots) -> bool:
        """Whether a trace would still find what the first did."""
        with monitoring.paused():
            if (change := next(self.facts.failures(roots), None)) is None:
                return True
            self.withdraw(why := Reason.NEEDED_AFTER_CHANGE(place=change.source))
            if self.is_loaded and not manifest.is_in_library(change.source):
                outcome = "This run traces it anew, and later runs do as JAX does."
                warn(f"{self.name} was loaded, but {why}. {outcome} {why.cure}", CacheWarning)
        return False


@dataclass
class _First:
    is_traced: bool = False
    loaded_tree: Any = None
    """That of its result."""
    unchecked: Entry | None = None


@dataclass
class _Helper:
    entry: Entry | None = None
    """The first program whose trace had it inside. The facts start from the helper."""
    was_traced_unseen: bool = False


Helpers = tuple[tuple[Any, bool], ...]
"""Each with whether JAX had a trace of it that nobody watched, though for other arguments."""

_firsts = trace_cache.weak_cache(lambda function, key: _First(), maxsize=None)
_helpers = trace_cache.weak_cache(
    lambda function: _Helper(), maxsize=None, trace_context_in_key=False
)


def forget(function: object) -> None:
    _firsts.evict_weakref(function)
    _helpers.evict_weakref(function)


def _first(function: object, key: Hashable) -> _First:
    with context.as_usual(), monitoring.paused():
        return _firsts(function, key)  # type: ignore[no-any-return]


def _first_of(call: JitCall) -> _First:
    return _first(call.function, trace_key(call.info, call.args, call.kwargs))


def is_traced(call: JitCall) -> bool:
    """Then JAX goes on with that trace, whatever has changed since."""
    return _first_of(call).is_traced


def are_alike(tree: object, other: object) -> bool:
    """An object that a trace has made, such as a lambda, does not equal that of another trace."""
    with contextlib.suppress(TypeError, ValueError, UnkeyableError), monitoring.paused():
        return bool(tree == other) or Digest(tree).digest == Digest(other).digest
    return False


def loaded(call: JitCall, tree: object, said: output.Output) -> Any:
    """Says what the trace would, and gives the tree for its result."""
    if (first := _first_of(call)).loaded_tree is None:
        output.replay(said)
        first.loaded_tree = tree
    return first.loaded_tree if are_alike(tree, first.loaded_tree) else tree


def stored(call: JitCall, entry: Entry, helpers: Helpers) -> None:
    first = _first_of(call)
    first.unchecked = first.unchecked or entry
    for helper, _ in helpers:
        will_use(helper, is_seen=True)
        if (known := _helpers(helper)).entry is None:
            known.entry = entry._replace(facts=_seen_from(helper, entry.facts, call.roots))


def as_they_are(helpers: Iterable[object]) -> Helpers:
    return tuple((each, _helpers(each).was_traced_unseen) for each in helpers)


def may_be_reused(helpers: Helpers) -> bool:
    """Whether JAX has a trace of one that it had not when the program was stored."""
    return any(_helpers(each).was_traced_unseen > was_then for each, was_then in helpers)


def _seen_from(helper: object, facts: Facts, roots: Roots) -> Facts:
    """The facts about globals, and about what the helper holds, by paths that need only it."""
    starts = {at for at, check in facts.table if check == "code" and at.read(roots) is helper}

    @functools.cache
    def moved(source: Source) -> Source | None:
        if source in starts:
            return FUNCTION
        if source.step == "globals" and (module := module_path(source.read(roots))):
            return module.to("namespace")
        if source.parent is None:
            return None if source.step in ("root", "group") else source
        return (parent := moved(source.parent)) and source._replace(parent=parent)

    own = ((moved(source), check, fact) for (source, check), fact in facts.table.items())
    return Facts({(source, check): fact for source, check, fact in own if source})


def will_use(function: object, is_seen: bool = False) -> None:
    if origins.is_users_function(plain := origins.unbound(function)):
        known = _helpers(plain)
        known.was_traced_unseen |= not (is_seen or current.jit_watch or known.entry)
        if known.entry and not known.entry.check((plain,)):
            known.entry = None


def trace(request: JitCall) -> JitTrace:
    first = _first(request.function, request.key)
    if entry := first.unchecked:
        first.unchecked = None
        entry.check(request.roots)
    with contextlib.ExitStack() as stack:
        if first.loaded_tree is not None and not first.is_traced:
            stack.enter_context(output.muted())
            stack.enter_context(jax.no_tracing(False))
        traced, first.is_traced = request.trace(), True
    is_twin = first.loaded_tree is not None and are_alike(traced.out_tree, first.loaded_tree)
    return traced.with_out_tree(first.loaded_tree) if is_twin else traced
