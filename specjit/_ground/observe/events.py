"""All that can happen to a function apart from a hit, and the user's listeners for it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from specjit._ground.errors import CacheWarning, OptionError, logger
from specjit._ground.observe.differences import Description
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason

Kind = Literal["miss", "compile", "load", "store", "fallback", "eviction"]
ResultShapes = tuple[Any, list[tuple[int, ...]]]
"""A result's tree, and the shape of each leaf."""


@dataclass(frozen=True)
class Occurrence:
    """An event as a step reports it to a `Monitor`. Listeners hear those that have a kind."""

    kind: ClassVar[Kind | None] = None
    counter: ClassVar[str | None] = None
    """The field of `Stats` that it adds one to."""
    reason: str
    seconds: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True)
class Miss(Occurrence):
    kind, counter = "miss", "misses"
    reason: Cause
    description: Description = field(default_factory=dict)
    nearest: Description = field(default_factory=dict)
    """The cached signature that differs least, in the parts named by `changed`."""
    changed: tuple[str, ...] = ()
    new_literals: tuple[str, ...] = ()
    """Set if the signature has programs, but none for the values of these leaves."""

    @property
    def was_evicted(self) -> bool:
        return self.reason.reason is Reason.EVICTED


@dataclass(frozen=True)
class FailedTrace(Occurrence):
    counter = "failed_traces"
    steps_passed: int = 0


class Compile(Occurrence):
    kind, counter = "compile", "compiles"


class Load(Occurrence):
    kind = "load"


class DiskHit(Occurrence):
    """A stored record or executable answered a miss."""

    counter = "disk_hits"


class Store(Occurrence):
    kind = "store"


class NotPadded(Occurrence):
    """Some lengths of a function with dynamic axes get a program each."""


@dataclass(frozen=True)
class Complaint(Occurrence):
    """A warning: the function's name, and then the reason."""

    reason: Cause
    category: type[Warning] = CacheWarning
    repeats: bool = False
    """Otherwise a function warns only once in each category."""


@dataclass(frozen=True)
class Fallback(Occurrence):
    """The decision to run some calls as plain Python."""

    kind = "fallback"
    reason: Cause
    calls: str = "this signature"
    has_signature: bool = True
    """If not, these calls have no cache entry, and `explain` lists the reason by itself."""
    warns: bool = True
    sequel: Cause | None = None
    """The reason that the later calls will give, for which this warning stands too."""
    breaks: Sequence[str] = ()
    """Lines that describe the segments, if the calls run in some."""


@dataclass(frozen=True)
class Cached(Occurrence):
    """The specialization that a miss built has gone into the cache."""

    miss: Miss
    is_compiled: bool = False
    shapes: ResultShapes | None = None


@dataclass(frozen=True)
class Eviction(Occurrence):
    kind, counter = "eviction", "evictions"
    signature: Hashable = None
    facts: Any = None


FOR_THE_WHOLE = FailedTrace, Compile, Load, Store, Complaint
"""What a stretch reports as its function's own."""


@dataclass(frozen=True)
class Event:
    """What listeners get. A call that finds its program has none.

    Attributes:
        kind: "miss" for a new signature or a changed fact; "compile" for a program that was built,
            or only traced if it is under a transformation; "load" and "store" for executables;
            "fallback" when some calls are left to Python; or "eviction".
        function: The function's name.
        reason: Why it happened.
        seconds: How long it took. It is zero for a miss, a fallback and an eviction.
    """

    kind: Kind
    function: str
    reason: str
    seconds: float = 0.0


_listeners: list[Callable[[Event], object]] = []


def add_listener(callback: Callable[[Event], object]) -> None:
    """Call `callback` with each `Event`, in the thread where it happens.

    That waits until no trace is in progress there. If it raises, that is logged.
    """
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
    if current.held_events is not None:
        current.held_events.append(event)
        return
    for listener in tuple(_listeners):
        try:
            listener(event)
        except Exception:
            logger.exception("The listener %r raised for %s.", listener, event)


@contextlib.contextmanager
def held_back() -> Iterator[bool]:
    """Wraps a trace or a build, and yields whether this thread is inside another one.

    A listener that ran there would count as part of the trace, and other threads would wait for it.
    """
    if current.held_events is not None:
        yield True
        return
    waiting: list[Event] = []
    try:
        with current.having(held_events=waiting):
            yield False
    finally:
        for event in waiting:
            notify(event)
