"""Seeing and limiting what happens: `stats`, `explain` and `max_compiles`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from specjit._cache.api.specialized import Specialized
from specjit._cache.dispatch import dispatcher
from specjit._cache.dispatch.dispatcher import Dispatcher
from specjit._cache.lax.wrapper import FailureCache, LaxWrapper
from specjit._cache.run import misses
from specjit._ground.errors import OptionError
from specjit._ground.objects.kinds import is_int
from specjit._ground.observe import stats as counting
from specjit._ground.observe.events import Event, add_listener, remove_listener
from specjit._ground.observe.stats import Stats


def _engine(fn: object) -> Dispatcher | FailureCache:
    function = getattr(fn, "__func__", fn)
    if isinstance(function, Specialized):
        return function._dispatcher
    if isinstance(function, LaxWrapper):
        return function._failures
    raise OptionError(f"Expected a function from specialize, generated or specjit.lax, not {fn!r}.")


def stats(fn: Callable[..., Any] | None = None) -> Stats:
    """A snapshot of the counts for `fn`, or for all functions."""
    return counting.total() if fn is None else _engine(fn).monitor.counters.snapshot()


def reset_stats() -> None:
    """Set every count to zero. The caches, and so `size`, stay as they are."""
    counting.reset_all()


class _Text(str):
    """Shows in a notebook as it prints."""

    __slots__ = ()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def explain(fn: Callable[..., Any] | None = None) -> str:
    """Each signature of `fn`, how it runs and why, and what was new in each recent miss.

    With no argument, every function that has been called, and after `enable` every `jax.jit` too.
    """
    if fn is not None:
        return _Text(_engine(fn).explain())
    used = [each for each in list(dispatcher.every) if each.monitor.history.misses]
    texts = [*(each.explain() for each in used), *misses.explanations()]
    return _Text("\n\n".join(texts) or "No function has been called.")


@contextlib.contextmanager
def max_compiles(n: int) -> Iterator[None]:
    """Raise AssertionError if specialized functions compile more than `n` times, in any thread."""
    if not is_int(n) or n < 0:
        raise OptionError(f"max_compiles takes an int that is not negative, not {n!r}.")
    reasons: list[str] = []

    def listener(event: Event) -> None:
        if event.kind == "compile":
            reasons.append(f"{event.function}: {event.reason}")

    add_listener(listener)
    try:
        yield
    finally:
        remove_listener(listener)
    if len(reasons) > n:
        listed = "".join(f"\n  {reason}" for reason in reasons[-50:])
        raise AssertionError(
            f"Expected at most {n} compiles, but there were {len(reasons)}:{listed}"
        )
