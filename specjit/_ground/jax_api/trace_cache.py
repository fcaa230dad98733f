"""Lets a watched trace use JAX's cache of traces as `jax.jit` would, and learn when it has.

`context.afresh` alone makes a jitted helper run again, so that it prints twice and sees newer
globals. Here `jit`, `scan` and the like keep their usual cache, and only a miss runs afresh.
"""

import contextlib
import enum
import functools
import gc
import sys
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.jax_api import context
from specjit._ground.jax_api.features import INTERCEPTION
from specjit._ground.jax_api.jaxpr_digests import are_the_same
from specjit._ground.jax_api.patch import Patch
from specjit._ground.python.trace_state import current

_partial_eval = INTERCEPTION.need(".interpreters.partial_eval")
weak_cache: Callable[..., Any] = INTERCEPTION.need(
    ".util:weakref_lru_cache", otherwise=lambda function, **_: function
)
"""Keyed by JAX's settings too, weak in its first argument, and emptied by `jax.clear_caches`."""
_ABSTRACT = INTERCEPTION.need(".core:AbstractValue")
INTERCEPTION.need(".interpreters.partial_eval:trace_to_jaxpr.evict_weakref")

_PLAIN = (str, bytes, int, float, complex, type(None), type(...), range, enum.Enum, np.dtype)
_PLAIN += (np.generic, _ABSTRACT, jax.sharding.Sharding, type(jax.tree_util.default_registry))  # type: ignore[assignment]
_CONTAINERS = (tuple, list, dict, frozenset, slice, functools.partial)
_MAX_OBJECTS = 2000


class Watch(context.OneOff):
    """One watched trace."""

    def __init__(self) -> None:
        self.has_traced = False
        self.reused: list[Any] = []
        """The functions that did not run, since JAX had their traces."""
        self.has_no_effects = False
        """Set once it has ended, if all that it ran only computes."""
        self.in_place_of: dict[int, tuple[Any, Any]] = {}
        """By id, the results of earlier traces, each with the one to use."""
        self.inner: list[InnerTrace] = []


class InnerTrace(NamedTuple):
    """One that was made inside a watched trace. JAX keeps it for whoever has the function."""

    function: Any
    out_tree: Any
    has_printed: bool


def _current() -> Watch | None:
    """None inside a specialized function's trace too, which has an occasion of its own."""
    return current.jit_watch if context.occasion() in (None, current.jit_watch) else None


class _Holds(enum.IntEnum):
    ONLY_JAX = enum.auto()
    LIBRARY_CODE = enum.auto()
    STATE = enum.auto()


def _what_is_in(values: list[Any]) -> _Holds:
    found = _Holds.ONLY_JAX
    for count, value in enumerate(values):
        cls = type(value)
        if count > _MAX_OBJECTS:
            return _Holds.STATE
        if issubclass(cls, _PLAIN):
            continue
        if callable(value) and (name := origins.library_name(value)):
            is_jaxs = name.startswith(("jax", "builtins.", "numpy.", "ml_dtypes.", "functools."))
            found = found if is_jaxs else _Holds.LIBRARY_CODE
        elif cls is FunctionType and origins.is_library_function(value):
            found = found if origins.is_jax(value.__code__.co_filename) else _Holds.LIBRARY_CODE
            values += gc.get_referents(*value.__closure__ or ())
        elif issubclass(cls, type) and (value is type(None) or origins.is_library_class(value)):
            continue
        elif cls is jax.tree_util.PyTreeDef:
            values += value.node_data(), value.children()
        elif cls in _CONTAINERS or origins.module_of(cls).startswith(("jax.", "jaxlib.")):
            values += gc.get_referents(value)
        elif origins.is_library_class(cls) and origins.package_of(cls) != "builtins":
            found = _Holds.LIBRARY_CODE
            values += gc.get_referents(value)
        else:
            return _Holds.STATE
    return found


def _seen(watch: Watch, result: Any, seen_by: Watch | None, again: functools.partial[Any]) -> Any:
    """For an earlier trace's `result`. The function runs again, if nobody can tell that it does."""
    holds = _what_is_in([*again.args[:2]])
    if holds is _Holds.ONLY_JAX:
        return result
    if holds is _Holds.LIBRARY_CODE:
        return again()[0]
    with contextlib.suppress(Exception):  # It may read something that has changed since.
        if seen_by and seen_by.has_no_effects and are_the_same(fresh := again()[0], result):
            return fresh
    watch.reused.append(again.args[0])
    return result


def _is_reported() -> bool:
    """Whether JAX's own events cover the trace that is about to start."""
    caller = sys._getframe(3)
    is_jits = caller.f_globals["__name__"] == "jax._src.pjit" and context.at_top_level()
    return is_jits or context.is_staging()


def sharing_traces(
    evict: Callable[[Any], None],
    report: Callable[[Any, float], None],
    on_use: Callable[[Any], None],
) -> Patch:
    """`evict` is told of each function whose `clear_cache` is called.

    `report` is told of each trace for which JAX has no event, with the time of its start.
    `on_use` is told of each function whose trace is asked for.
    """

    def wrap(original: Any) -> Any:
        uncached = getattr(_partial_eval, "trace_to_jaxpr_nocache", original)  # Not in jax 0.10.

        def trace_once(*args: Any, **kwargs: Any) -> tuple[Any, Watch | None]:
            if (watch := _current()) is None:
                start, is_reported = time.time(), _is_reported()
                result = original(*args, **kwargs)
                if not is_reported:
                    report(args[0], start)
                return result, None
            is_nested, watch.has_traced = watch.has_traced, True
            writes = current.recording.writes if current.recording else 0
            with context.afresh(watch):
                result = uncached(*args, **kwargs)
            if is_nested:
                has_printed = bool(current.recording and current.recording.writes > writes)
                watch.inner.append(InnerTrace(args[0], result[1].tree, has_printed))
            return result, watch

        cached = weak_cache(trace_once, maxsize=None)

        def trace(function: object, *args: Any, **kwargs: Any) -> Any:
            on_use(function)
            if (watch := _current()) is None:
                return cached(function, *args, **kwargs)[0]
            with context.as_usual():
                result, seen_by = cached(function, *args, **kwargs)
            if seen_by is watch:
                return result
            if id(result) not in watch.in_place_of:
                again = functools.partial(trace_once, function, *args, **kwargs)
                watch.in_place_of[id(result)] = result, _seen(watch, result, seen_by, again)
            return watch.in_place_of[id(result)][1]

        def evict_weakref(function: object) -> None:
            original.evict_weakref(function)
            cached.evict_weakref(function)
            evict(function)

        return _StandIn(trace, original, evict_weakref)

    return Patch((_partial_eval, "trace_to_jaxpr", wrap))


class _StandIn(functools.partial[Any]):
    """Has the other methods of the cache that it replaces."""

    def __new__(cls, call: Any, original: object, evict_weakref: object) -> "_StandIn":
        stand_in = super().__new__(cls, call)
        vars(stand_in).update(_original=original, evict_weakref=evict_weakref)
        return stand_in

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
