"""Turns one function's events into statistics, log lines, warnings and its history."""

import collections
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cachetools

from specjit._ground.errors import FallbackWarning, RecompileWarning, logger, warn
from specjit._ground.jax_api import context
from specjit._ground.observe import events
from specjit._ground.observe.differences import Description, change_text, differences, summary
from specjit._ground.observe.recompiles import RecompileAdvisor
from specjit._ground.observe.stats import Counters
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason

_RECENT = 20
Breaks = Callable[[], Sequence[str]]


class History:
    def __init__(self, maxsize: int | None) -> None:
        self.maxsize = maxsize
        self._lock = cleanup.short_lock()
        self._evicted: cachetools.LRUCache[Hashable, list[Any]] = cachetools.LRUCache(1024)
        self._has_warned: cachetools.LRUCache[str, bool] = cachetools.LRUCache(1024)
        """By each reason to run eagerly that has been reported."""
        self.misses: collections.deque[str] = collections.deque(maxlen=_RECENT)
        self.uncached_fallbacks: collections.deque[Cause] = collections.deque(maxlen=_RECENT)
        self.not_padded: collections.deque[str] = collections.deque(maxlen=_RECENT)

    def note(self, event: events.Occurrence) -> None:
        with self._lock:
            match event:
                case events.Cached(miss=miss):
                    self.misses.append(miss.reason)
                case events.Eviction(signature=signature):
                    earlier = self._evicted.get(signature, [])
                    self._evicted[signature] = [event.facts, *earlier[:_RECENT]]
                case events.NotPadded() if event.reason not in self.not_padded:
                    self.not_padded.append(event.reason)
                case events.Fallback():
                    reasons = [*filter(None, [event.reason, event.sequel])]
                    for reason in reasons:
                        if event.warns or reason not in self._has_warned:
                            self._has_warned[reason] = event.warns
                    self.uncached_fallbacks += reasons[1 if event.has_signature else 0 :]

    def is_announced(self, reason: str, needs_warning: bool) -> bool:
        with self._lock:
            has_warned = self._has_warned.get(reason)
        return has_warned is not None and (has_warned or not needs_warning)

    def evicted_facts(self, signature: Hashable) -> list[Any]:
        """The facts of the specializations with this signature that had to make room."""
        with self._lock:
            return self._evicted.get(signature, [])


def compare(description: Description, cached: Sequence[Description]) -> events.Miss:
    """Say what is new in a signature. `cached` describes the others, latest first."""
    if not cached:
        return events.Miss(Reason.FIRST_CALL(arguments=summary(description)), description)
    compared = ((differences(other, description), other) for other in cached[: 2 * _RECENT])
    changed, nearest = min(compared, key=lambda pair: len(pair[0]))
    texts = [change_text(name, nearest, description) for name in changed[:4]]
    if len(changed) > 4:
        texts.append(f"and {len(changed) - 4} more")
    text = "; ".join(texts) or "the metadata of a pytree changed, though it prints the same"
    reason, subject = _reason_for(changed, nearest, description)
    why = reason(changes=text, subject=subject)
    return events.Miss(why, description, nearest, tuple(changed))


def _reason_for(changed: Sequence[str], old: Description, new: Description) -> tuple[Reason, str]:
    """And the argument or setting that its cure is about."""
    if (name := next((name for name in changed if name in new), None)) is None:
        return Reason.NEW_STRUCTURE, "the arguments"
    part = new[name]
    if part.kind == "array" and name in old:
        reason = Reason.NEW_TYPE if old[name].shape == part.shape else Reason.NEW_SHAPE
    elif part.kind == "fact":
        reason = Reason.NEW_ORDER if part.text.startswith("the keys ") else Reason.NEW_FACT
    elif part.kind == "literal":
        reason = Reason.NEW_VALUE
    else:
        reason = Reason.NEW_SETTING if part.kind == "setting" else Reason.NEW_STRUCTURE
    return reason, part.argument or name


_LOG_LINES = {
    "compile": (logging.INFO, "Compiled %(function)s in %(seconds).3f s: %(reason)s"),
    "load": (logging.INFO, "Loaded %(function)s in %(seconds).3f s: %(reason)s"),
    "fallback": (logging.INFO, "%(function)s runs eagerly: %(reason)s"),
}


class Monitor:
    """Hits and padding come with every call, so those go straight to `counters`."""

    def __init__(
        self,
        name: str,
        maxsize: int | None = None,
        parameters: Sequence[str] = (),
        is_listed: bool = True,
    ) -> None:
        self.name, self._maxsize, self._parameters = name, maxsize, parameters
        self.counters = Counters(name, self, is_listed)
        self._complained_in: set[type[Warning]] = set()
        self.reset()

    def reset(self) -> None:
        self.counters.reset()
        self.history = History(self._maxsize)
        self._advisor = RecompileAdvisor(self.name, self._maxsize, self._parameters)

    def ran_eagerly(
        self, reason: Cause, will_be_announced: bool = False, breaks: Breaks = list
    ) -> None:
        """Follows every plain call that stood in for a program, so that none is silent.

        A `Fallback` that was reported for this reason has said it all.
        """
        self.counters.add(fallbacks=1)
        warns = not context.is_staging()  # Under an outer jit, it is still part of a program.
        if not (will_be_announced or self.history.is_announced(reason, warns)):
            self.report(events.Fallback(reason, "some calls", False, warns, breaks=breaks()))

    def report(self, event: events.Occurrence) -> None:
        if event.counter:
            self.counters.add(**{event.counter: 1})
        if isinstance(event, events.Compile):
            self.counters.add(compile_seconds=event.seconds)
        self.history.note(event)
        if event.kind:
            public = events.Event(event.kind, self.name, str(event.reason), event.seconds)
            default = logging.DEBUG, "%(function)s: %(kind)s: %(reason)s"
            logger.log(*_LOG_LINES.get(event.kind, default), vars(public))
            events.notify(public)
        self._warn(event)  # Last, since a filter may make it raise.

    def explain(
        self, cached: Sequence[tuple[Description, list[str]]], breaks: Sequence[str] = ()
    ) -> str:
        """`cached` has each signature and how it runs."""
        count = "1 signature" if len(cached) == 1 else f"{len(cached)} signatures"
        lines = [f"{self.name}: {count} (maxsize={self._maxsize})"]
        for description, how in cached:
            lines.append(f"  {summary(description, others=[each for each, _ in cached])}")
            lines += [f"    {line}" for line in "\n".join(how).splitlines()]
        for reason in dict.fromkeys(list(self.history.uncached_fallbacks)):
            if not any(reason in line for _, how in cached for line in how):
                lines.append(f"  Some calls fall back and are not cached: {reason.with_cure()}")
        for why in list(self.history.not_padded):
            if not any(why in line for _, how in cached for line in how):
                text = f"Some calls get one program per shape: {why}"
                lines += [f"  {line}" for line in text.splitlines()]
        lines += [f"  {line}" for line in breaks]
        if misses := list(self.history.misses):
            lines += ["Recent misses:", *(f"  {reason}" for reason in misses)]
        return "\n".join(lines)

    def _warn(self, event: events.Occurrence) -> None:
        name = self.name
        match event:
            case events.Fallback(reason=cause, calls=calls, warns=True, breaks=breaks):
                way = "in segments" if breaks else "eagerly"
                lines = f"{name} runs {way} for {calls}: {cause.with_cure()}", *breaks
                warn("\n  ".join(lines), FallbackWarning)
            case events.Complaint() if event.repeats or event.category not in self._complained_in:
                self._complained_in.update([] if event.repeats else [event.category])
                warn(f"{name} {event.reason.with_cure()}", event.category)
            case events.Cached(is_compiled=True) if advice := self._advisor.advise(
                event, self.history.not_padded
            ):
                warn(f"{advice} specjit.explain() has the details.", RecompileWarning)
