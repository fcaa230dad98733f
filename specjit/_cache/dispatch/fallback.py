"""How a call that has no program runs: in segments where it can, and otherwise as it is."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from specjit._compiler.control_flow import frames
from specjit._compiler.trace import lockstep
from specjit._ground.facts import recorder
from specjit._ground.jax_api import cluster
from specjit._ground.jax_api.features import GUARDS
from specjit._ground.signatures.signature import Call, Level

StoredBreaks = tuple[tuple[str, int, str], ...]


class Segments(Protocol):
    """The `segments` package has the class, since it builds on dispatchers."""

    revision: int

    @property
    def has_stretches(self) -> bool: ...
    def follow(self, function: Any) -> tuple[Any, bool]: ...
    def settle(self, error: type | None) -> None: ...
    def describe(self) -> list[str]: ...
    def outline(self) -> list[str]: ...
    def breaks(self) -> StoredBreaks: ...
    def restore(self, breaks: StoredBreaks) -> None: ...


class Fallback:
    def __init__(self, make: Callable[[], Segments] | None = None) -> None:
        self._make = make
        self._by_level: dict[Level, Segments] = {}
        """What cannot be differentiated must not slow down the calls that are not."""

    def segments_for(self, call: Call) -> Segments | None:
        level = call.signature.level
        if level is Level.ABSTRACT or recorder.active():
            return None
        # Ranks that split a function differently would wait for each other's collectives.
        if level not in self._by_level and self._make and GUARDS.is_on() and not cluster.is_job():
            self._by_level.setdefault(level, self._make())
        return self._by_level.get(level)

    def run(self, function: Callable[..., Any], call: Call, may_raise: bool = False) -> Any:
        if may_raise or not (segments := self.segments_for(call)):
            lockstep.before_plain_call(call)
            return call.run(function, wrap=frames.follow)
        args, kwargs = call.parameters.arguments(call.statics, call.dynamics)
        callee, _ = segments.follow(call.parameters.callee(function, call.dynamics))
        revision, raised = segments.revision, None
        try:
            return callee(*args, **kwargs)
        except Exception as error:
            raised = type(error)
            raise
        finally:
            if segments.revision != revision:
                segments.settle(raised)

    def _used(self) -> list[Segments]:
        return [each for each in tuple(self._by_level.values()) if each.has_stretches]

    @property
    def has_stretches(self) -> bool:
        return bool(self._used())

    def describe(self) -> Sequence[str]:
        """Empty unless some stretch has been compiled."""
        lines = [each.describe() for each in self._used()]
        heading = "Python runs the function, and its stretches of array code are compiled."
        return [heading, *max(lines, key=len)] if lines else []

    def outline(self) -> Sequence[str]:
        return [line for each in self._used() for line in each.outline()]

    def clear(self) -> None:
        self._by_level = {}
