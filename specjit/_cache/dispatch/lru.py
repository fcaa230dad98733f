"""The bounded cache of one function's specializations, and why a call is not in it."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from specjit._cache.dispatch.specialization import Specialization
from specjit._compiler.trace.held import changing_places
from specjit._ground.facts.facts import Failure
from specjit._ground.facts.sources import Source
from specjit._ground.observe import events
from specjit._ground.observe.differences import Description, Part, summary
from specjit._ground.observe.monitor import History, compare
from specjit._ground.observe.stats import Counters
from specjit._ground.python import cleanup
from specjit._ground.reasons import Reason
from specjit._ground.signatures.describe import describe
from specjit._ground.signatures.signature import Call, Signature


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
    """A hit takes no lock and only stamps its entry. Each change is one step on one table."""

    def __init__(self, maxsize: int | None, counters: Counters, is_counted: bool = True) -> None:
        self.maxsize, self._counters, self._is_counted = maxsize, counters, is_counted
        self._lock = cleanup.short_lock()
        self._entries: dict[Signature, tuple[Entry, ...]] = {}
        """They differ in their facts."""

    def with_signature(self, signature: Signature) -> tuple[Entry, ...]:
        return self._entries.get(signature, ())

    def find(self, call: Call) -> Entry | None:
        roots = call.roots
        for entry in self._entries.get(call.signature, ()):
            if entry.specialization.facts.check(roots) is not None:
                return entry
        return None

    def entries(self) -> list[Entry]:
        with self._lock:
            return [entry for alike in self._entries.values() for entry in reversed(alike)]

    def latest_first(self) -> list[Entry]:
        return sorted(self.entries(), key=lambda entry: -entry.last_hit[0])

    def add(
        self, signature: Signature, specialization: Specialization, description: Description
    ) -> Entry | None:
        """Returns the entry that had to make room, if any."""
        last_hit = collections.deque([self._counters.now()], maxlen=1)
        entry, evicted = Entry(signature, specialization, description, last_hit), None
        with self._lock:
            alike = self._entries.get(signature, ())
            if any(other.specialization.facts == specialization.facts for other in alike):
                return None
            if self.maxsize and self._size() >= self.maxsize:
                evicted = min(self.entries(), key=lambda other: other.last_hit[0])
                self._unlist(evicted)
            # An eager entry may stand for many values, and must not hide a program.
            alike = self._entries.get(signature, ())
            self._entries[signature] = (
                (entry, *alike) if specialization.programs else (*alike, entry)
            )
            self._count()
        return evicted

    def remove(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for entry in entries:
                if entry in self.with_signature(entry.signature):
                    self._unlist(entry)
            self._count()

    def _count(self) -> None:
        if self._is_counted:
            self._counters.size = self._size()

    def _size(self) -> int:
        return sum(map(len, self._entries.values()))

    def _unlist(self, entry: Entry) -> None:
        if others := tuple(each for each in self._entries[entry.signature] if each is not entry):
            self._entries[entry.signature] = others
        else:
            del self._entries[entry.signature]


_ENTRIES_COMPARED = 8


def _with_texts(description: Description, failures: Sequence[Failure], side: int) -> Description:
    parts = {}
    for failure in itertools.islice(failures, 20):
        path, texts = str(failure.source) or "the function", failure.texts()
        # Two objects of one type look alike.
        text = texts[side] if texts[0] != texts[1] else f"{'another ' * side}{texts[side]}"
        parts[path] = Part("fact", text, path)
    return description | parts


def diagnose(call: Call, entries: list[Entry], history: History) -> tuple[events.Miss, set[Source]]:
    """`entries` come latest first. Also gives the paths at which arrays or numbers have changed."""
    description, roots = describe(call), call.roots
    alike = [entry for entry in entries if entry.signature == call.signature][:_ENTRIES_COMPARED]
    compared = [[*entry.specialization.facts.failures(roots)] for entry in alike or entries[:1]]
    failures = min(compared, key=len, default=[])
    arrays = set(changing_places(failures))
    if any(facts.hold(roots) for facts in history.evicted_facts(call.signature)):
        why = Reason.EVICTED(arguments=summary(description), maxsize=history.maxsize)
        return events.Miss(why, description), arrays
    if not (alike and failures):
        cached = [
            {n: p for n, p in e.description.items() if p.kind != "fact"} for e in entries[:40]
        ]
        return compare(description, cached), arrays
    before, after = (_with_texts(description, failures, side) for side in (0, 1))
    return compare(after, [before]), arrays
