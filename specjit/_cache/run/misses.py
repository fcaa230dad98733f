"""Says what was new in each miss of a `jax.jit` function, and the cure."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import cachetools

from specjit._ground.observe import sharing, timeline
from specjit._ground.observe.differences import Description, differences
from specjit._ground.observe.events import Miss
from specjit._ground.observe.monitor import History
from specjit._ground.observe.timeline import Build, Function
from specjit._ground.python import cleanup
from specjit._ground.reasons import Reason
from specjit._ground.signatures.describe import describe
from specjit._ground.signatures.signature import Call

_COMPARED = 20
_lock = cleanup.short_lock()


class _Earlier(NamedTuple):
    description: Description
    jitted: weakref.ref[Any]
    build: Build


_earlier: cachetools.LRUCache[Function, collections.deque[_Earlier]] = cachetools.LRUCache(4096)
"""Latest first."""


def explain_miss(call: Call) -> Build:
    jitted = call.parameters.function
    function, description = timeline.locate(jitted), describe(call)
    with _lock:
        earlier = _earlier.setdefault(function, collections.deque(maxlen=_COMPARED))
        build = Build(function, _miss(description, jitted, earlier), keys=sharing.keys_in(jitted))
        earlier.appendleft(_Earlier(description, weakref.ref(jitted), build))
    return build


def _miss(description: Description, jitted: object, earlier: Sequence[_Earlier]) -> Miss:
    twins = [each.jitted() for each in earlier if not differences(each.description, description)]
    if twins:
        is_same = any(other is jitted for other in twins)
        return Miss(Reason.NEW_OBJECT() if is_same else Reason.NEW_FUNCTION())
    return History(None).diagnose(description, [each.description for each in earlier])


def explanations() -> list[str]:
    with _lock:
        return [
            f"{name} (jax.jit, {timeline.short_path(file)}:{line}):"
            + "".join(
                f"\n  {build.miss.reason}\n    {build.outcome}" for *_, build in reversed(earlier)
            )
            for (name, file, line), earlier in _earlier.items()
        ]
