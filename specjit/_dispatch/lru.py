"""The bounded cache of one function's specializations."""

import collections
import math
import threading
from dataclasses import dataclass

import cachetools

from specjit._keys.signature import Signature
from specjit._observe.differences import Description
from specjit._observe.stats import Counters
from specjit._strategies.specialization import Specialization


@dataclass(eq=False, slots=True)
class Entry:
    signature: Signature
    specialization: Specialization
    description: Description
    last_hit: collections.deque[int]
    """Holds one time. A box of its own, since C++ must not hold the entry: the collector cannot
    see into the C++ table, and a cycle through it would live forever."""
    revision: int = 0
    """The specialization's revision that the fast path last saw."""


class SpecializationCache:
    """A hit takes no lock and only stamps its entry. The LRU catches up before it evicts."""

    def __init__(self, maxsize: int | None, counters: Counters) -> None:
        self.maxsize, self._counters = maxsize, counters
        self._lock = threading.Lock()
        self._entries: dict[Signature, Entry] = {}
        self._order: cachetools.LRUCache[Entry, None] = cachetools.LRUCache(maxsize or math.inf)
        self.get = self._entries.get

    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self._entries.values())

    def latest_first(self) -> list[Entry]:
        return sorted(self.entries(), key=lambda entry: -entry.last_hit[0])

    def add(
        self, signature: Signature, specialization: Specialization, description: Description
    ) -> Entry | None:
        """Returns the entry that had to make room, if any."""
        last_hit = collections.deque([self._counters.now()], maxlen=1)
        entry, evicted = Entry(signature, specialization, description, last_hit), None
        with self._lock:
            if signature in self._entries:
                return None
            if len(self._order) >= self._order.maxsize:
                for used in sorted(self._entries.values(), key=lambda other: other.last_hit[0]):
                    self._order.get(used)
                evicted, _ = self._order.popitem()
                del self._entries[evicted.signature]
            self._order[entry] = None
            self._entries[signature] = entry
            self._counters.size = len(self._entries)
        return evicted

    def remove(self, entries: list[Entry]) -> None:
        with self._lock:
            for entry in entries:
                if entry in self._order:
                    del self._order[entry], self._entries[entry.signature]
            self._counters.size = len(self._entries)
