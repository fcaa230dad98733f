"""What happened to a function lately: the memory behind `explain`."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import cachetools

from specjit._ground.observe import events
from specjit._ground.observe.differences import Description, change_text, differences, summary
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason

_RECENT = 20


class History:
    def __init__(self, maxsize: int | None) -> None:
        self._maxsize = maxsize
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
        why = Reason.EVICTED(arguments=summary(description), maxsize=self._maxsize)
        return events.Miss(why, description)

    def diagnose(self, description: Description, cached: Sequence[Description]) -> events.Miss:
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
    elif part.kind in ("literal", "fact"):
        reason = Reason.NEW_VALUE
    else:
        reason = Reason.NEW_SETTING if part.kind == "setting" else Reason.NEW_STRUCTURE
    return reason, part.argument or name
