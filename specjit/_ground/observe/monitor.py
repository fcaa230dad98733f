"""Turns one function's events into statistics, log lines, warnings and its history."""

import logging
from collections.abc import Sequence

from specjit._ground.errors import (
    FallbackWarning,
    RecompileWarning,
    logger,
    warn,
)
from specjit._ground.jax_api import context
from specjit._ground.observe import events
from specjit._ground.observe.differences import Description, summary
from specjit._ground.observe.history import History
from specjit._ground.observe.recompiles import RecompileAdvisor
from specjit._ground.observe.stats import Counters
from specjit._ground.reasons import Cause

_LOG_LINES = {
    "compile": (logging.INFO, "Compiled %(function)s in %(seconds).3f s: %(reason)s"),
    "load": (logging.INFO, "Loaded %(function)s in %(seconds).3f s: %(reason)s"),
    "fallback": (logging.INFO, "%(function)s runs eagerly: %(reason)s"),
}


class Monitor:
    """Hits and padding come with every call, so those go straight to `counters`."""

    def __init__(
        self, name: str, maxsize: int | None = None, parameters: Sequence[str] = ()
    ) -> None:
        self.name, self._maxsize, self._parameters = name, maxsize, parameters
        self.counters = Counters(name, self)
        self._complained_of: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self.counters.reset()
        self.history = History(self._maxsize)
        self._advisor = RecompileAdvisor(self.name, self._maxsize, self._parameters)

    def ran_eagerly(self, reason: Cause) -> None:
        """Follows every plain call that stood in for a program, so that none is silent.

        A `Fallback` that was reported for this reason has said it all.
        """
        self.counters.add(fallbacks=1)
        warns = not context.is_staging()  # Under an outer jit, it is still part of a program.
        if not self.history.is_announced(reason, warns):
            self.report(events.Fallback(reason, "some calls", has_signature=False, warns=warns))

    def report(self, event: events.Occurrence) -> None:
        if event.counter:
            self.counters.add(**{event.counter: 1})
        if isinstance(event, events.Compile):
            self.counters.add(compile_seconds=event.seconds)
        self.history.note(event)
        if event.kind:
            public = events.Event(event.kind, self.name, event.reason, event.seconds)
            default = logging.DEBUG, "%(function)s: %(kind)s: %(reason)s"
            logger.log(*_LOG_LINES.get(event.kind, default), vars(public))
            events.notify(public)
        self._warn(event)  # Last, since a filter may make it raise.

    def explain(self, cached: Sequence[tuple[Description, list[str]]]) -> str:
        """`cached` has each signature and how it runs."""
        count = "1 signature" if len(cached) == 1 else f"{len(cached)} signatures"
        lines = [f"{self.name}: {count} (maxsize={self._maxsize})"]
        for description, how in cached:
            lines.append(f"  {summary(description)}")
            lines += [f"    {line}" for line in "\n".join(how).splitlines()]
        for reason in dict.fromkeys(list(self.history.uncached_fallbacks)):
            if not any(reason in line for _, how in cached for line in how):
                lines.append(f"  Some calls run eagerly and are not cached: {reason}.")
                lines.append(f"    {reason.cure}")
        for why in list(self.history.not_padded):
            if not any(why in line for _, how in cached for line in how):
                text = f"Some calls get one program per shape: {why}"
                lines += [f"  {line}" for line in text.splitlines()]
        if misses := list(self.history.misses):
            lines += ["Recent misses:", *(f"  {reason}" for reason in misses)]
        return "\n".join(lines)

    def _warn(self, event: events.Occurrence) -> None:
        name = self.name
        match event:
            case events.Fallback(reason=cause, calls=calls, warns=True):
                warn(f"{name} runs eagerly for {calls}: {cause.with_cure()}", FallbackWarning)
            case events.Complaint(reason=cause) if event.topic not in self._complained_of:
                self._complained_of.update(filter(None, [event.topic]))
                warn(event.text.format(name, cause.with_cure()), event.category)
            case events.Cached(is_compiled=True) if advice := self._advisor.advise(
                event, self.history.not_padded
            ):
                warn(f"{advice} specjit.explain() has the details.", RecompileWarning)
