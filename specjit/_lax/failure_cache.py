"""The signatures for which a control-flow primitive could not trace its callbacks."""

import collections
import threading
from collections.abc import Hashable, MutableMapping
from typing import Any

import cachetools
import jax

from specjit._cache.records import FunctionRecords
from specjit._errors import FallbackWarning, logger, warn
from specjit._keys.describe import array_text
from specjit._keys.fingerprint import portable_key
from specjit._keys.signature import is_dynamic
from specjit._observe.stats import Counters
from specjit._tracing.trace import TraceFailure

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
        self.counters = Counters(name, self)
        self._records = FunctionRecords(name, wrapped)
        self._lock = threading.Lock()
        self._reasons: collections.deque[str] = collections.deque(maxlen=20)

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        try:
            leaves, tree = jax.tree.flatten((args, kwargs))
        except ValueError:  # A dict whose keys do not sort.
            return portable_key("arguments", (args, kwargs))
        return portable_key("arguments", (tree, tuple(map(_outline, leaves))))

    def recall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call is known to fail. If it is, it has been counted."""
        has_records = self._records.has_records()
        if not self.cache and not has_records:
            return False
        key = self.key(args, kwargs)
        with self._lock:
            if self.cache.get(key) is False:
                self.counters.hit()
                return True
        if not (has_records and (record := self._records.find(key))):
            return False
        self._remember(key, reason := f"{record.reason} (from a stored record)")
        self.counters.add(misses=1, disk_hits=1)
        self._warn(reason)
        return True

    def _remember(self, key: str, reason: str) -> None:
        with self._lock:
            self.cache[key] = False
            self.counters.size = len(self.cache)
            self._reasons.append(reason)

    def report(self, key: str, failure: TraceFailure) -> None:
        reason = failure.explanation()
        self._remember(key, reason)
        self._records.write(key, failure.discreet_explanation(), eager=True)
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        logger.info("%s runs in Python: %s", self.name, reason)
        warn(f"{self.name} runs in Python for this signature: {reason}", FallbackWarning)

    def explain(self) -> str:
        with self._lock:
            reasons = "".join(f"\n  {line}" for r in self._reasons for line in r.splitlines())
            return f"{self.name}: {len(self.cache)} signatures run in Python{reasons}"
