"""Counts what each function did, and the snapshots that users read."""

import collections
import dataclasses
import html
import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from specjit._ground.python import cleanup


@dataclass(frozen=True)
class Stats:
    """An immutable snapshot of one function's counts, or of their sums over all functions.

    The counts are exact across threads. `str()` gives a table, and `as_dict()` is ready for JSON.

    Attributes:
        hits: Calls whose signature was in memory, however it runs. A new path is a hit.
        misses: The other calls.
        compiles: Programs that were built, those of stretches too.
        failed_traces: Traces that were thrown away.
        fallbacks: Calls that ran in segments or eagerly, and returned.
        disk_hits: Misses that a stored record or executable answered.
        evictions: Signatures that made room for others.
        size: Signatures that are held now.
        compile_seconds: The time that it took to trace and compile the programs.
        bucketed_elements: Input elements that went through buckets or dynamic axes.
        padded_elements: Those of them that were padding.
        functions: For the total, the counts of each function that was used.
    """

    name: str = "total"
    hits: int = 0
    misses: int = 0
    compiles: int = 0
    failed_traces: int = 0
    fallbacks: int = 0
    disk_hits: int = 0
    evictions: int = 0
    size: int = 0
    compile_seconds: float = 0.0
    bucketed_elements: int = 0
    padded_elements: int = 0
    functions: tuple["Stats", ...] = field(default=(), repr=False)

    @property
    def padding(self) -> float:
        """The share of the elements passed through buckets or `dynamic` that were padding."""
        return self.padded_elements / self.bucketed_elements if self.bucketed_elements else 0.0

    def as_dict(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("name", *_COUNTS, "padding")}
        return {**counts, "functions": [row.as_dict() for row in self.functions]}

    def _table(self) -> list[list[str]]:
        columns = [name for name in _COUNTS if not name.endswith("_elements")]
        columns += ["padding"] if self.bucketed_elements else []
        formats = {"compile_seconds": ".2f", "padding": ".0%"}
        return [["function", *columns]] + [
            [row.name, *(format(getattr(row, name), formats.get(name, "")) for name in columns)]
            for row in (*self.functions, self)
        ]

    def _repr_html_(self) -> str:
        head, *rows = ([html.escape(cell) for cell in row] for row in self._table())
        body = "".join(f"<tr><th>{name}<td>{'<td>'.join(cells)}</tr>" for name, *cells in rows)
        return (
            f"<table><thead><tr><th>{'<th>'.join(head)}</tr></thead><tbody>{body}</tbody></table>"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        table = self._table()
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
        )


_COUNTS = tuple(f.name for f in dataclasses.fields(Stats) if f.name not in ("name", "functions"))


def _sum(name: str, rows: Iterable[Stats]) -> Stats:
    rows = tuple(rows)
    sums: dict[str, Any] = {count: sum(getattr(row, count) for row in rows) for count in _COUNTS}
    return Stats(name, **sums)


class Counters:
    """The live counts of one function."""

    def __init__(self, name: str, owner: object, is_listed: bool = True) -> None:
        self.name = name
        self.size = 0
        self.clock = itertools.count(1)
        """Taking a number from it counts a hit, without a lock. The numbers also order the LRU."""
        self.hit: Callable[[], int] = self.clock.__next__
        self._ticks_that_were_no_hit = 0
        self._counts: dict[str, Any] = collections.defaultdict(int)
        self._lock = cleanup.short_lock()
        if is_listed:
            with _registry_lock:
                _retire_dropped()
                _live[self] = None
            weakref.finalize(owner, _dropped.append, self)

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def now(self) -> int:
        """Read the clock that hits advance, without counting one."""
        with self._lock:
            self._ticks_that_were_no_hit += 1
            return self.hit()

    def snapshot(self) -> Stats:
        with self._lock:
            self._ticks_that_were_no_hit += 1
            hits = self.hit() - self._ticks_that_were_no_hit
            return Stats(self.name, hits=hits, size=self.size, **self._counts)

    def reset(self) -> None:
        with self._lock:
            self._ticks_that_were_no_hit = self.hit()
            self._counts.clear()


_NOTHING_RETIRED = Stats("(dropped functions)")
_registry_lock = cleanup.short_lock()
_live: dict[Counters, None] = {}
# Finalizers can run at any moment, so they only append here and take no lock.
_dropped: collections.deque[Counters] = collections.deque()
_retired = _NOTHING_RETIRED


def _retire_dropped() -> None:
    global _retired
    while _dropped:
        counters = _dropped.popleft()
        del _live[counters]
        counters.size = 0
        _retired = _sum(_retired.name, [_retired, counters.snapshot()])


def total() -> Stats:
    with _registry_lock:
        _retire_dropped()
        rows = [*(counters.snapshot() for counters in _live), _retired]
    used = tuple(row for row in rows if row != Stats(row.name))
    return dataclasses.replace(_sum("total", used), functions=used)


def reset_all() -> None:
    global _retired
    with _registry_lock:
        _retired = _NOTHING_RETIRED
        for counters in _live:
            counters.reset()
