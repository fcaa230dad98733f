"""Sums the timeline up by function."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from specjit._ground.observe.timeline import KINDS, OPERATIONS, Build, Function, Span, short_path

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


def summary(spans: Sequence[Span]) -> str:
    costs, total = by_function(spans)
    spent = ", ".join(f"{total.seconds[k]:.2f} s {v}" for k, v in zip(KINDS, _VERBS, strict=True))
    lines = [f"specjit: {spent}; about {max(total.saved, 0):.2f} s saved"]
    for cost in costs[:3]:
        counts = f"{cost.counts['compile']} compiled, {cost.counts['load']} loaded"
        line = f"  {cost.total:6.2f} s  {cost.function.name} ({cost.place}): {counts}"
        lines.append("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
    return "\n".join(lines)
