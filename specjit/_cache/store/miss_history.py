"""Says why a function was not loaded, from a summary of what was last stored for it."""

import functools
import os
import time
import uuid

from specjit._cache.store import entries
from specjit._cache.store.index import Row
from specjit._cache.store.tiers import Tiers
from specjit._ground.facts.manifest import Mismatch
from specjit._ground.objects.fingerprint import digest
from specjit._ground.reasons import Reason

_KEPT = 8
_UNUSED_BEFORE_WARNING = 3
_SECONDS_TO_WRITE = 0.5
_RUN = uuid.uuid4().hex


class MissHistory:
    """`parts` are those of the key that missed."""

    def __init__(self, tiers: Tiers, function: str, parts: dict[str, str]) -> None:
        self._tiers, self._parts = tiers, parts
        self._key = digest("history", function, entries.signer())

    def _local(self) -> list[entries.Header]:
        return [row.unpack() for row in self._tiers.local_index(self._key).rows[:_KEPT]]

    @functools.cached_property
    def nearest_change(self) -> Mismatch:
        recent = self._local() or [row.unpack() for row in self._tiers.shared_index(self._key).rows]
        if (shared := self._tiers.shared) and shared.outage:
            return Mismatch("", shared.outage)
        if not recent:
            with_key = " with this SPECJIT_CACHE_KEY" if entries.signer() else ""
            return Mismatch("", Reason.NOTHING_STORED(detail=with_key))
        if not (changed := min((self._changed_parts(each["parts"]) for each in recent), key=len)):
            return Mismatch("", Reason.PATH_NOT_STORED())
        more = f" and {len(changed) - 4} more" if len(changed) > 4 else ""
        is_code = not {"the function", "specjit"}.isdisjoint(changed)
        return Mismatch(f"{', '.join(changed[:4])}{more}", is_code=is_code)

    def _changed_parts(self, stored: dict[str, str]) -> list[str]:
        changed = [n for n in {**self._parts, **stored} if stored.get(n) != self._parts.get(n)]
        # A part on one side alone mostly follows from a change to what refers to it.
        return [name for name in changed if name in stored and name in self._parts] or changed

    def add(self, row_key: str, payload: str, cause: Mismatch) -> None:
        process, now = digest(_RUN, os.getpid())[:16], time.time()
        summary = {"parts": self._parts, "process": process, "missed": cause.path}
        data = entries.pack(summary | {"payload": payload, "created": now})
        self._tiers.add_row(self._key, Row(now, digest(self._key, row_key), data), _KEPT)

    def is_in_vain(self, cause: Mismatch) -> bool:
        """Whether run after run has stored this function for one cause, and none has loaded it."""
        if cause.is_code or not cause.path:
            return False
        recent, last_used = self._local(), self._tiers.local.last_used
        if any(last_used(each["payload"]) - each["created"] > _SECONDS_TO_WRITE for each in recent):
            return False
        runs = {each["process"] for each in recent if each["missed"] == cause.path}
        everyone = {each["process"] for each in recent}
        # The first run had nothing to miss.
        return min(len(runs) + 1, len(everyone)) >= _UNUSED_BEFORE_WARNING
