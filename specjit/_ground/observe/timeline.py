"""Notes when this process traces, lowers, compiles and loads, and for which function."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

from specjit._ground import origins
from specjit._ground.jax_api import context, jit_calls
from specjit._ground.observe import sharing
from specjit._ground.observe.costs import OPERATIONS, Build, Function, Span, spans
from specjit._ground.observe.events import Miss
from specjit._ground.origins import name_of
from specjit._ground.python import bytecode
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason

_JAX_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}


listeners: list[Callable[[Span | Build], None]] = []
"""They hear of each span, and of each build once its outcome is known."""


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


def _keys_in(function: Any) -> frozenset[str]:
    """Each constant of a function's code, as a path spells it when it is a key."""
    codes = bytecode.all_uses(code) if (code := origins.code_of(function)) else ()
    return frozenset(f"[{c!r}]" for inner, _ in codes for c in inner.co_consts if type(c) is str)


def build_for(function: object, miss: Miss) -> Build:
    keys = _keys_in(function)
    return Build(locate(function), miss.reason, sharing.reason_for(miss, keys), keys)


def conclude(build: Build, outcome: str, traced_because: Cause | None = None) -> None:
    build.outcome, build.traced_because = outcome, traced_because
    for listener in listeners:
        listener(build)


def _add(kind: str, start: float, end: float, label: str = "", saved: float = 0.0) -> None:
    if build := current.build:
        function = build.function
    else:
        file, line, called = _users_line()
        is_jit = called is not None and not jit_calls.is_operation(called)
        function = locate(called) if is_jit else Function(OPERATIONS, file, line)
    thread = os.getpid(), threading.get_ident()
    spans.append(span := Span(kind, start, end, thread, function, label, build, saved))
    for listener in listeners:
        listener(span)


def add_trace(function: object, start: float) -> None:
    """For one that JAX does not report, as that of a `lax.scan` outside any jit. It just ended."""
    end, build, code = time.time(), current.build, origins.code_of(function)
    if build is None and code and not origins.is_machinery(code.co_filename):
        why = Reason.OUTSIDE_JIT()
        build = Build(locate(function), Reason.FIRST_CALL(arguments="outside any jit"), why)
        build.outcome, build.traced_because = "traced in every run", why
    with current.having(build=build):
        _add("trace", start, end)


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


jax.monitoring.register_event_listener(_on_event)
jax.monitoring.register_event_time_span_listener(_on_span)
