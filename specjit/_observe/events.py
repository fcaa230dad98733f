"""All that can happen to a function, apart from a hit."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from specjit._errors import OptionError, logger
from specjit._observe.differences import Description

Kind = Literal["miss", "compile", "load", "store", "fallback", "eviction"]
ResultShapes = tuple[Any, list[tuple[int, ...]]]
"""A result's tree, and the shape of each leaf."""


@dataclass(frozen=True)
class Event:
    """What listeners get. `seconds` is zero for a miss, a fallback and an eviction."""

    kind: Kind
    function: str
    reason: str
    seconds: float = 0.0


_listeners: list[Callable[[Event], object]] = []


def add_listener(callback: Callable[[Event], object]) -> None:
    """Call `callback` with each `Event`, in the thread where it happens. It never hears a hit."""
    if not callable(callback):
        raise OptionError(f"A listener is a function that takes an Event, not {callback!r}.")
    _listeners.append(callback)


def remove_listener(callback: Callable[[Event], object]) -> None:
    """Undo one `add_listener(callback)`."""
    try:
        _listeners.remove(callback)
    except ValueError:
        raise OptionError(f"{callback!r} is not a listener. Pass what add_listener got.") from None


def notify(event: Event) -> None:
    for listener in tuple(_listeners):
        try:
            listener(event)
        except Exception:
            logger.exception("The listener %r raised for %s.", listener, event)


@dataclass(frozen=True)
class Occurrence:
    """An event as specjit reports it to a `Monitor`. Listeners hear those that have a kind."""

    kind: ClassVar[Kind | None] = None
    counter: ClassVar[str | None] = None
    """The field of `Stats` that it adds one to."""
    reason: str = ""
    seconds: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True)
class Miss(Occurrence):
    kind, counter = "miss", "misses"
    description: Description = field(default_factory=dict)
    nearest: Description = field(default_factory=dict)
    """The cached signature that differs least, in the parts named by `changed`."""
    changed: tuple[str, ...] = ()
    was_evicted: bool = False


class FailedTrace(Occurrence):
    counter = "failed_traces"


class Compile(Occurrence):
    kind, counter = "compile", "compiles"


class Load(Occurrence):
    kind = "load"


class DiskHit(Occurrence):
    """A stored record or executable answered a miss."""

    counter = "disk_hits"


class Store(Occurrence):
    kind = "store"


class NotStored(Occurrence):
    """The function cannot be stored, whatever the directory."""


class PaddingUnchecked(Occurrence):
    pass


@dataclass(frozen=True)
class Fallback(Occurrence):
    """The decision to run some calls as plain Python."""

    kind = "fallback"
    calls: str = "this signature"
    is_cached: bool = True
    """Whether `explain` finds these calls under a signature."""
    is_staged: bool = False
    """Whether they still become part of an outer program, and so cost nothing."""


@dataclass(frozen=True)
class Cached(Occurrence):
    """The specialization that a miss built has gone into the cache."""

    miss: Miss = field(default_factory=Miss)
    is_compiled: bool = False
    shapes: ResultShapes | None = None


@dataclass(frozen=True)
class Eviction(Occurrence):
    kind, counter = "eviction", "evictions"
    signature: Hashable = None
