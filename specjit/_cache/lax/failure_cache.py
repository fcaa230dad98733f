"""The signatures for which a control-flow primitive could not trace its callbacks."""

from collections.abc import Hashable, MutableMapping
from typing import Any

import cachetools
import jax

from specjit._cache.store.records import FunctionRecords
from specjit._compiler.trace.failure import TraceFailure
from specjit._ground.jax_api import recursion
from specjit._ground.observe import events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.describe import array_text
from specjit._ground.signatures.portable import portable_key
from specjit._ground.signatures.signature import is_dynamic

MAX_FAILURES = 1024


def _outline(leaf: Any) -> Any:
    try:
        return array_text(jax.typeof(leaf)) if is_dynamic(leaf) or type(leaf) is bool else leaf
    except OverflowError:
        return "wide int"


class FailureCache:
    """Keys are portable ones, so a new lambda with the same code is the same signature."""

    def __init__(
        self, name: str, wrapped: Any, cache: MutableMapping[Hashable, bool] | None
    ) -> None:
        self.name = name
        self.cache = cachetools.LRUCache(MAX_FAILURES) if cache is None else cache
        self.monitor = Monitor(name)
        self._records = FunctionRecords(name, wrapped)
        self._lock = cleanup.short_lock()

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        try:
            leaves, tree = jax.tree.flatten((args, kwargs))
        except ValueError:  # A dict whose keys do not sort.
            recursion.restore_recursion_levels()
            return portable_key("arguments", (args, kwargs))
        return portable_key("arguments", (tree, tuple(map(_outline, leaves))))

    def recall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call is known to fail. If it is, it has been counted."""
        has_records = self._records.has_records()
        if not self.cache and not has_records:
            return False
        key = self.key(args, kwargs)
        with self._lock:
            is_known = self.cache.get(key) is False
        if is_known:
            self.monitor.counters.hit()
            if not self.monitor.history.uncached_fallbacks:  # Another wrapper shares the cache.
                self._remember(key, Reason.KNOWN_FAILURE())
            return True
        if not (has_records and (record := self._records.find(key))):
            return False
        self.monitor.report(events.Miss(reason := Reason.STORED_RECORD(reason=record.reason)))
        self.monitor.report(events.DiskHit(""))
        self._remember(key, reason)
        return True

    def add(self, key: str, failure: TraceFailure) -> None:
        self._records.write(key, failure.explanation_for_file(), eager=True)
        self._remember(key, failure.cause)

    def _remember(self, key: str, reason: Cause) -> None:
        with self._lock:
            self.cache[key] = False
            self.monitor.counters.size = len(self.cache)
        self.monitor.report(events.Fallback(reason, has_signature=False))

    def explain(self) -> str:
        reasons = list(self.monitor.history.uncached_fallbacks)
        lines = "".join(
            f"\n  {line}" for reason in reasons for line in reason.with_cure().splitlines()
        )
        return f"{self.name}: {len(self.cache)} signatures run in Python{lines}"
