"""Says what was new in each miss of a `jax.jit` function."""

import collections
import dataclasses
import inspect
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import cachetools

from specjit._ground.observe import timeline
from specjit._ground.observe.costs import Build, Function, short_path
from specjit._ground.observe.differences import Description, Part, differences
from specjit._ground.observe.events import Miss
from specjit._ground.observe.monitor import compare
from specjit._ground.python import cleanup
from specjit._ground.reasons import Reason
from specjit._ground.signatures.describe import describe, text_of
from specjit._ground.signatures.signature import Call

_COMPARED = 20
_explaining = cleanup.short_lock()


class _Earlier(NamedTuple):
    description: Description
    jitted: weakref.ref[Any]
    build: Build


_earlier: cachetools.LRUCache[Function, collections.deque[_Earlier]] = cachetools.LRUCache(4096)
"""Latest first."""


def _fields_of_statics(call: Call) -> Description:
    """JAX compares a frozen dataclass by these, where our signatures leave them to the facts."""
    parts = {}
    for name, value in zip(call.parameters.static_names, call.statics, strict=True):
        options = getattr(type(value), "__dataclass_params__", None)
        for field in dataclasses.fields(value) if options and options.eq and options.frozen else ():
            if field.compare:
                text = text_of(inspect.getattr_static(value, field.name, None))
                parts[f"{name}.{field.name}"] = Part("literal", text, name)
    return parts


def explain_miss(call: Call) -> Build:
    jitted = call.parameters.function
    function, description = timeline.locate(jitted), describe(call) | _fields_of_statics(call)
    with _explaining:
        earlier = _earlier.setdefault(function, collections.deque(maxlen=_COMPARED))
        build = timeline.build_for(jitted, _miss(description, jitted, earlier))
        earlier.appendleft(_Earlier(description, weakref.ref(jitted), build))
    return build


def _miss(description: Description, jitted: object, earlier: Sequence[_Earlier]) -> Miss:
    twins = [each.jitted() for each in earlier if not differences(each.description, description)]
    if twins:
        is_same = any(other is jitted for other in twins)
        return Miss(Reason.NEW_OBJECT() if is_same else Reason.NEW_FUNCTION())
    return compare(description, [each.description for each in earlier])


def explanations() -> list[str]:
    with _explaining:
        return [
            f"{name} (jax.jit, {short_path(file)}:{line}):"
            + "".join(f"\n  {build.reason}\n    {build.outcome}" for *_, build in reversed(earlier))
            for (name, file, line), earlier in _earlier.items()
        ]
