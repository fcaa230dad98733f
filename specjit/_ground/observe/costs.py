"""What each function's traces, lowerings, compiles and loads have cost.

It does not import JAX, since the first process of a job may only start the others.
"""

import collections
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specjit._ground.reasons import Cause, Reason

KINDS = "trace", "lower", "compile", "load"
MAX_SPANS = 200_000
OPERATIONS = "eager operations"
_SHOWN = 3


class Function(NamedTuple):
    """A library's function, like an eager operation, has the user's line that called it."""

    name: str
    file: str
    line: int


@dataclass(eq=False)
class Build:
    """The work on one miss."""

    function: Function
    reason: Cause
    shared_reason: str
    """As much of it as the report may show."""
    keys: frozenset[str] = frozenset()
    """The keys that the report may show in a path."""
    outcome: str = ""
    """It quotes no error's message."""
    traced_because: Cause | None = None
    """Why an earlier run's work did not spare the trace."""
    name: bytes = field(default_factory=lambda: os.urandom(8))
    """The same in the copies that another process gets."""

    @property
    def cure(self) -> str:
        """Empty unless this is a recompile."""
        return "" if self.reason.reason is Reason.FIRST_CALL else self.reason.cure


class Span(NamedTuple):
    kind: str
    start: float
    end: float
    thread: tuple[int, int]
    """After its process."""
    function: Function
    label: str
    build: Build | None
    saved: float = 0.0


spans: collections.deque[Span] = collections.deque(maxlen=MAX_SPANS)
"""This process's."""


def merged(news: Sequence[Span | Build]) -> list[Span]:
    """The spans, each with the latest copy of its build."""
    builds = (each.build if isinstance(each, Span) else each for each in news)
    latest = {build.name: build for build in builds if build}
    found = [each for each in news if isinstance(each, Span)][-MAX_SPANS:]
    return [each._replace(build=latest[each.build.name]) if each.build else each for each in found]


def short_path(file: str) -> str:
    relative = os.path.relpath(file) if os.path.isabs(file) else file
    return file if relative.startswith("..") else relative


_VERBS = "tracing", "lowering", "compiling", "loading"


@dataclass
class Cost:
    function: Function
    seconds: collections.defaultdict[str, float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    saved: float = 0.0
    builds: dict[Build, float] = field(default_factory=dict)
    """With the seconds of each."""
    operations: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def place(self) -> str:
        _, file, line = self.function
        return f"{short_path(file)}:{line}" if file else "no line of yours"

    def add(self, span: Span, seconds: float) -> None:
        self.seconds[span.kind] += seconds
        self.counts[span.kind] += 1
        self.saved += span.saved
        if span.build:
            self.builds[span.build] = self.builds.get(span.build, 0) + seconds
        elif span.function.name == OPERATIONS and span.kind in ("compile", "load"):
            self.operations[span.label] += 1


def _own_seconds(spans: Iterable[Span]) -> list[tuple[Span, float]]:
    """Each span's time without that of the spans inside it, as when a trace compiles something."""
    ordered = sorted(spans, key=lambda span: (span.thread, span.start, -span.end))
    seconds = [span.end - span.start for span in ordered]
    enclosing: list[int] = []
    for position, span in enumerate(ordered):
        while enclosing and not (
            ordered[enclosing[-1]].thread == span.thread and span.end <= ordered[enclosing[-1]].end
        ):
            enclosing.pop()
        if enclosing:
            seconds[enclosing[-1]] -= span.end - span.start
        enclosing.append(position)
    return list(zip(ordered, seconds, strict=True))


def by_function(spans: Sequence[Span]) -> tuple[list[Cost], Cost]:
    """The costliest first, and their total."""
    costs: dict[Function, Cost] = {}
    total = Cost(Function("total", "", 0))
    for span, seconds in _own_seconds(spans):
        if span.function not in costs:
            costs[span.function] = Cost(span.function)
        costs[span.function].add(span, seconds)
        total.add(span, seconds)
    return sorted(costs.values(), key=lambda cost: -cost.total), total


def _traced_again(costs: Sequence[Cost]) -> list[str]:
    """The functions whose traces and lowerings cost most, of those that a run had before."""
    found = []
    for cost in costs:
        if builds := [build for build in cost.builds if build.traced_because]:
            seconds = cost.seconds["trace"] + cost.seconds["lower"]
            found.append((seconds, cost, max(builds, key=cost.builds.__getitem__).traced_because))
    lines: list[str] = []
    for seconds, cost, why in sorted(found, key=lambda each: -each[0])[:_SHOWN]:
        assert why is not None
        lines += (
            f"  {seconds:6.2f} s  {cost.function.name} ({cost.place}): {why}",
            f"{'':12}{why.cure}",
        )
    return lines and ["specjit: not loaded, and so traced:", *lines]


def summary(spans: Sequence[Span]) -> str:
    costs, total = by_function(spans)
    spent = ", ".join(f"{total.seconds[k]:.2f} s {v}" for k, v in zip(KINDS, _VERBS, strict=True))
    processes = len({span.thread[0] for span in spans})
    where = f" in {processes} processes" if processes > 1 else ""
    saved = f"about {max(total.saved, 0):.2f} s less than with no cache at all"
    lines = [f"specjit: {spent}{where}; {saved}"]
    for cost in costs[:_SHOWN]:
        counts = f"{cost.counts['compile']} compiled, {cost.counts['load']} loaded"
        lines.append(f"  {cost.total:6.2f} s  {cost.function.name} ({cost.place}): {counts}")
    return "\n".join(
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        for line in (*lines, *_traced_again(costs))
    )
