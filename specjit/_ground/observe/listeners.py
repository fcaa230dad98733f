"""Hands events to the user's listeners."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from specjit._ground.errors import OptionError, logger
from specjit._ground.observe.events import Kind
from specjit._ground.python import cleanup


@dataclass(frozen=True)
class Event:
    """What listeners get. `seconds` is zero for a miss, a fallback and an eviction."""

    kind: Kind
    function: str
    reason: str
    seconds: float = 0.0


_listeners: list[Callable[[Event], object]] = []


def add_listener(callback: Callable[[Event], object]) -> None:
    """Call `callback` with each `Event`, in the thread where it happens."""
    if not callable(callback):
        raise OptionError(f"A listener is a function that takes an Event, not {callback!r}.")
    _listeners.append(callback)


def remove_listener(callback: Callable[[Event], object]) -> None:
    """Undo one `add_listener(callback)`."""
    try:
        _listeners.remove(callback)
    except ValueError:
        raise OptionError(f"{callback!r} is not a listener. Pass what add_listener got.") from None


class _ThreadState(cleanup.ThreadState):
    waiting: list[Event] | None = None


_thread = _ThreadState()


def notify(event: Event) -> None:
    if _thread.waiting is not None:
        _thread.waiting.append(event)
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
    if _thread.waiting is not None:
        yield True
        return
    waiting = _thread.waiting = []
    try:
        yield False
    finally:
        _thread.waiting = None
        for event in waiting:
            notify(event)
