"""When this process traced, lowered, compiled and loaded, and what each function cost in all."""

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import jax

from specjit._ground import origins
from specjit._ground.jax_api import context, jit_calls
from specjit._ground.observe import sharing
from specjit._ground.observe.events import Miss
from specjit._ground.origins import name_of
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Reason

KINDS = "trace", "lower", "compile", "load"
MAX_SPANS = 200_000
OPERATIONS = "eager operations"
_JAX_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}


class Function(NamedTuple):
    """A library's function, like an eager operation, has the user's line that called it."""

    name: str
    file: str
    line: int


@dataclass(eq=False)
class Build:
    """The work on one miss."""

    function: Function
    miss: Miss
    outcome: str = ""
    """It quotes no error's message."""
    keys: frozenset[str] = frozenset()
    """The keys that the report may show in a path."""

    @classmethod
    def of(cls, function: object, miss: Miss) -> "Build":
        return cls(locate(function), miss, keys=sharing.keys_in(function))

    @property
    def cure(self) -> str:
        """Empty unless this is a recompile."""
        return "" if self.miss.reason.reason is Reason.FIRST_CALL else self.miss.reason.cure


class Span(NamedTuple):
    kind: str
    start: float
    end: float
    thread: int
    function: Function
    label: str
    build: Build | None
    saved: float = 0.0


spans: collections.deque[Span] = collections.deque(maxlen=MAX_SPANS)


def _users_line() -> tuple[str, int, Any]:
    """The nearest one, and the outermost jitted function that was called since."""
    frame: FrameType | None = sys._getframe()
    called = None
    while frame is not None and not origins.is_users_code(frame.f_code, frame.f_globals):
        inner = jit_calls.function_called_in(frame)
        called = called if inner is None else inner
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno, called) if frame else ("", 0, called)


def locate(function: Any) -> Function:
    code = origins.code_of(function)
    if code is not None and not origins.is_library_file(code.co_filename):
        return Function(name_of(function), code.co_filename, code.co_firstlineno)
    return Function(name_of(function), *_users_line()[:2])


def _add(kind: str, start: float, end: float, label: str = "", saved: float = 0.0) -> None:
    if build := current.build:
        function = build.function
    else:
        file, line, called = _users_line()
        is_jit = called is not None and not jit_calls.is_operation(called)
        function = locate(called) if is_jit else Function(OPERATIONS, file, line)
    spans.append(Span(kind, start, end, threading.get_ident(), function, label, build, saved))


def add_load(seconds: float, seconds_to_build: float) -> None:
    """For a load that has just ended."""
    _add("load", (end := time.time()) - seconds, end, saved=seconds_to_build - seconds)


def expect_load(seconds_to_build: float) -> None:
    """JAX reports a hit in its persistent cache as a compile. This says that the next one is."""
    current.load_saves = seconds_to_build


def _on_event(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits" and current.load_saves is None:
        expect_load(0.0)


def _on_span(event: str, start_time: float, end_time: float, **details: Any) -> None:
    kind, saved = _JAX_EVENTS.get(event), 0.0
    if kind == "compile" and (saves := current.load_saves) is not None:
        kind, saved, current.load_saves = "load", saves and saves - (end_time - start_time), None
    with contextlib.suppress(Exception):  # This runs inside every compile, and must fail none.
        if kind and not (kind == "trace" and context.is_staging()):
            label = str(details.get("fun_name", "")).removeprefix("jit(").removesuffix(")")
            _add(kind, start_time, end_time, label, saved)


def short_path(file: str) -> str:
    relative = os.path.relpath(file) if os.path.isabs(file) else file
    return file if relative.startswith("..") else relative


jax.monitoring.register_event_listener(_on_event)
jax.monitoring.register_event_time_span_listener(_on_span)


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
