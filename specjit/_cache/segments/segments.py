"""Runs the calls of one function that have no program of their own."""

import functools
import os
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from specjit._cache.segments.breaks import PLACED, Break
from specjit._cache.segments.plan import Plan
from specjit._compiler.rewrite import functions, source
from specjit._compiler.rewrite.steps import Steps
from specjit._compiler.trace.trace import Options
from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.integrations import for_module
from specjit._ground.observe.monitor import Monitor
from specjit._ground.reasons import Reason

MAX_PLANS = 1024
_CUT = "cut"
"""Stored in place of a reason. A step with no work on arrays has none at all."""

_CALL = "def call(function, args, kwargs):\n    return function(*args, **kwargs)\n"


class Segments:
    """It has a plan for the function, and for each of its helpers."""

    def __init__(self, monitor: Monitor, options: Options) -> None:
        self.monitor = monitor
        self.options = Options(
            maxsize=options.maxsize,
            persist=options.persist,
            dynamic=bool(options.dynamic),
            is_stretch=True,
        )
        self._plans: dict[object, tuple[Plan | None, dict[str, CellType], CodeType]] = {}
        """Each holds its code, so that the id in its key stays its own."""
        self._stored: dict[str, dict[int, str]] = {}
        self.revision = 0
        """Goes up with each break that it took a trace to find."""

    def settle(self, error: type | None) -> None:
        for plan in self._all():
            plan.settle(error)

    def _all(self) -> Iterator[Plan]:
        return (plan for plan, _, _ in tuple(self._plans.values()) if plan)

    def follow(self, function: Any) -> tuple[Any, bool]:
        """What to call in place of `function`, and whether that has a plan."""
        twin = functions.with_function(function, self._twin)
        is_librarys = twin is None and type(function) is FunctionType
        if is_librarys and for_module(function.__module__).only_calls_functions:
            return functools.partial(self._call_library, function), False
        return twin or function, twin is not None

    def _twin(self, function: FunctionType, key: object = None) -> FunctionType | None:
        code, key = function.__code__, key or (id(function.__code__), id(function.__globals__))
        if (known := self._plans.get(key)) is None:
            if len(self._plans) >= MAX_PLANS:
                return None
            plan = self._plan(function)
            known = self._plans.setdefault(key, (plan, plan.hooks() if plan else {}, code))
        plan, hooks, _ = known
        return functions.twin(plan.pythons_part(), function, hooks) if plan else None

    def _plan(self, function: FunctionType) -> Plan | None:
        code, namespace = function.__code__, function.__globals__
        if origins.is_library_function(function):
            return None
        try:
            steps = Steps(functions.rewritable(code, namespace), code.co_freevars)
            plan = Plan(steps, code, namespace, self)
        except (UncompilableError, RecursionError):
            return None
        self._restore(plan)
        return plan

    # ---- Functions that are handed to a library ----

    def _call_library(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        if "workers" not in kwargs:  # Those would get it as a pickle.
            args = tuple(map(self._handed, args))
            kwargs = {name: self._handed(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)

    def _handed(self, value: Any) -> Any:
        if type(value) is FunctionType and origins.is_jax(value.__code__.co_filename):
            # As from `jax.grad`. Each gets a plan of its own, with that one call as its step.
            call = self._twin(_call(), (value.__code__, origins.code_of(value)))
            return functools.wraps(value)(lambda *a, **k: call(value, a, k)) if call else value
        is_plain = isinstance(value, FunctionType | functools.partial) or hasattr(value, "__func__")
        return self.follow(value)[0] if is_plain else value

    # ---- For people and for files ----

    @property
    def has_stretches(self) -> bool:
        return any(
            each.dispatcher.has_run for plan in self._all() for each in [*plan.stretches.values()]
        )

    def describe(self) -> list[str]:
        """Each break's line, reason and cure."""
        lines: dict[tuple[str, int], list[str]] = {}
        for plan in self._all():
            for step, why in plan.causes():
                assert why.cause
                place = plan.code.co_filename, step.node.lineno
                first = f"break at {origins.source_line(*place)}"
                lines.setdefault(place, [first, f"  {why.cause.with_cure()}"])
        return [line for some in lines.values() for line in some]

    def outline(self) -> list[str]:
        """The same for the report, which quotes no error's message."""
        return [
            f"{os.path.basename(plan.code.co_filename)}:{step.node.lineno}: "
            f"{why.brief or why.cause}. {why.cause and why.cause.cure}"
            for plan in self._all()
            for step, why in plan.causes()
        ]

    def breaks(self) -> tuple[tuple[str, int, str], ...]:
        """Those that it took a trace to find: a plan's key, a step, and the reason."""
        found = {key: dict(some) for key, some in self._stored.items()}
        for plan in self._all():
            learned = ((number, why) for number, why in plan.breaks.items() if why.brief)
            own = {number: why.brief if why.follows else "" for number, why in learned}
            found[plan.key] = dict.fromkeys(plan.cuts, _CUT) | own
        return tuple((key, *each) for key, some in found.items() for each in some.items())

    def restore(self, breaks: Sequence[tuple[str, int, str]]) -> None:
        for key, number, brief in breaks:
            self._stored.setdefault(key, {})[number] = brief

    def _restore(self, plan: Plan) -> None:
        for number, brief in (self._stored.get(plan.key, {}) if self._stored else {}).items():
            cause = Reason.STORED_RECORD(reason=brief) if brief not in ("", PLACED.brief) else None
            if brief == _CUT:
                plan.cuts.add(number)
            else:
                steps = plan.steps.all[number : number + 1]
                plan.add_breaks(steps, Break(cause, bool(brief), brief or "stored"))


@functools.cache
def _call() -> FunctionType:
    return source.defined(_CALL, "<a function that is handed to a library>")
