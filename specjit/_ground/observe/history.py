"""What happened to a function lately: the memory behind `explain`."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import cachetools

from specjit._ground.observe import events
from specjit._ground.observe.differences import Description, change_text, differences, summary
from specjit._ground.python import cleanup

_RECENT = 20


class History:
    def __init__(self, maxsize: int | None) -> None:
        self._maxsize = maxsize
        self._lock = cleanup.short_lock()
        self._evicted: cachetools.LRUCache[Hashable, list[Any]] = cachetools.LRUCache(1024)
        self._has_warned: cachetools.LRUCache[str, bool] = cachetools.LRUCache(1024)
        """By each reason to run eagerly that has been reported."""
        self.misses: collections.deque[str] = collections.deque(maxlen=_RECENT)
        self.uncached_fallbacks: collections.deque[str] = collections.deque(maxlen=_RECENT)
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
                        self._has_warned[reason] = event.warns or self._has_warned.get(
                            reason, False
                        )
                    self.uncached_fallbacks += reasons[1 if event.has_signature else 0 :]

    def is_announced(self, reason: str, needs_warning: bool) -> bool:
        with self._lock:
            has_warned = self._has_warned.get(reason)
        return has_warned is not None and (has_warned or not needs_warning)

    def evicted_facts(self, signature: Hashable) -> list[Any]:
        """The facts of the specializations with this signature that had to make room."""
        with self._lock:
            return self._evicted.get(signature, [])

    def after_eviction(self, description: Description) -> events.Miss:
        why = f"{summary(description)} had been evicted, with maxsize={self._maxsize}"
        return events.Miss(why, description, was_evicted=True)

    def diagnose(self, description: Description, cached: Sequence[Description]) -> events.Miss:
        """Say what is new in a signature. `cached` describes the others, latest first."""
        if not cached:
            return events.Miss(f"first call {summary(description)}", description)
        compared = ((differences(other, description), other) for other in cached[: 2 * _RECENT])
        changed, nearest = min(compared, key=lambda pair: len(pair[0]))
        texts = [change_text(name, nearest, description) for name in changed[:4]]
        texts += [f"and {len(changed) - 4} more"] * (len(changed) > 4)
        why = "; ".join(texts) or "the metadata of a pytree changed, though it prints the same"
        return events.Miss(why, description, nearest, tuple(changed))
