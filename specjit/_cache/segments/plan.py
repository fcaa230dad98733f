"""Which steps of one function Python runs, and which go into stretches, learned as it runs."""

import ast
import functools
import weakref
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import jax

from specjit._cache.segments.breaks import UNKNOWN, Break, Scope
from specjit._cache.segments.stretch import Broken, Declined, Stretch
from specjit._compiler.rewrite import outlining
from specjit._compiler.rewrite.outlining import FOLLOW, START
from specjit._compiler.rewrite.steps import Step, Steps
from specjit._compiler.trace import stretches as traces
from specjit._ground.errors import StaleProgramError, UncompilableError, drop_frames
from specjit._ground.objects.fingerprint import digest
from specjit._ground.observe import ban
from specjit._ground.reasons import Reason

if TYPE_CHECKING:
    from specjit._cache.segments.segments import Segments

_TOO_LATE = jax.errors.JaxRuntimeError, StaleProgramError
"""A program may have had its effects by the first, and the user asked to see the second."""


def _value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNKNOWN


class Plan:
    """Threads share it. Whatever they see of it, each step runs once, in Python or in a stretch."""

    def __init__(
        self, steps: Steps, code: CodeType, namespace: dict[str, Any], owner: "Segments"
    ) -> None:
        self._owner = weakref.ref(owner)
        """A library may keep a function that it was handed for longer than the owner lives."""
        self.steps, self.code, self.namespace = steps, code, namespace
        self.breaks: dict[int, Break] = {}
        self.cuts: set[int] = set()
        """The steps at which a stretch ends, since the one that went on could not be compiled."""
        self.stretches: dict[int, Stretch] = {}
        self._entered: set[int] = set()
        """The steps whose call is of a function with a plan of its own."""
        self._unproven: dict[int, type] = {}
        """The errors behind some breaks, which may be the user's own."""
        self._part = self._write()

    @functools.cached_property
    def key(self) -> str:
        return digest([ast.unparse(step.node) for step in self.steps.all])

    def _write(self) -> tuple[dict[int, Break], CodeType]:
        breaks = self.breaks
        direct = {number for number, why in breaks.items() if not why.follows}
        return breaks, outlining.pythons_part(self.steps, self.code, breaks, direct)

    def hooks(self) -> dict[str, CellType]:
        return {START: CellType(self._start), FOLLOW: CellType(self._follow)}

    def pythons_part(self) -> CodeType:
        if self._part[0] is not self.breaks:
            self._part = self._write()
        return self._part[1]

    # ---- What Python's part calls ----

    def _follow(self, number: int, function: Any) -> Any:
        if ((why := self.breaks.get(number)) and not why.follows) or not (owner := self._owner()):
            return function
        callee, has_plan = owner.follow(function)
        if has_plan:
            self._entered.add(number)
        return callee

    def _start(self, number: int, variables: FunctionType) -> int:
        cells: Any = variables.__closure__
        while stretch := self.stretches.get(number) or self._build(number, variables):
            try:
                stretch.run(cells)
            except Declined:
                break
            except _TOO_LATE:
                raise
            except Exception as error:
                if ban.is_on():
                    break
                self._learn(stretch.steps, error)
                drop_frames(error)
            else:
                return stretch.end
        return number

    # ---- Learning ----

    def _build(self, number: int, variables: FunctionType) -> Stretch | None:
        if number in self.breaks or not (owner := self._owner()):
            return None
        if any(start < number < each.end for start, each in tuple(self.stretches.items())):
            return None  # That stretch has declined.
        names = variables.__code__.co_freevars
        values = dict(zip(names, map(_value, variables.__closure__ or ()), strict=True))
        if not (steps := self._longest(self.steps.all[number], Scope(values, self.namespace))):
            return None
        bound = frozenset(name for name, value in values.items() if value is not UNKNOWN)
        try:
            outlined = outlining.outline(
                self.steps, steps, bound, self.code, self.namespace, traces.passed
            )
        except UncompilableError as error:
            self.add_breaks(steps, Break(error.cause, follows=True))
            return None
        stretch = Stretch(steps, outlined, values, owner.monitor, owner.options)
        return self.stretches.setdefault(number, stretch)

    def _longest(self, first: Step, scope: Scope) -> list[Step]:
        """The steps of the stretch that starts here. If there are none, `first` becomes a break."""
        steps: list[Step] = []
        step: Step | None = first
        working = 0
        while step and step.number not in self.breaks:
            if why := scope.break_at(step, self.steps.appended):
                self.add_breaks([step], why)
                break
            is_light = scope.is_light(step)
            if is_light and step.reads & self.steps.variables and not steps:
                break
            steps.append(step)
            working = working if is_light else len(steps)
            scope.passes(step)
            step = step.following
            step = None if step and step.number in {*self.cuts, *self.stretches} else step
        steps = self._before_stale_closures(steps[:working])
        if first.number not in self.breaks and (not steps or _is_one_operator(steps)):
            self.add_breaks([first], Break(follows=first.is_compound))
        return [] if first.number in self.breaks else steps

    def _before_stale_closures(self, steps: list[Step]) -> list[Step]:
        """A closure that Python has made sees an assignment only once the stretch is over."""
        captured = outlining.captured_outside(self.steps, steps)
        for count, step in enumerate(steps):
            if step.stores & captured:
                shorter = steps[: count + (not step.is_compound)]
                return steps if shorter == steps else self._before_stale_closures(shorter)
        return steps

    def _learn(self, steps: Sequence[Step], error: Exception) -> None:
        if not isinstance(error, Broken):
            name = type(error).__name__
            cause = error.cause if isinstance(error, UncompilableError) else None
            error = Broken(
                (), Break(cause or Reason.TRACE_ERROR(error=name), True, name), type(error)
            )
        if error.steps or len(steps) == 1:
            at_fault = error.steps or steps
            self.add_breaks(at_fault, error.why)
            if error.error:
                self._unproven |= {step.number: error.error for step in at_fault}
        else:
            self.cuts.add(steps[len(steps) // 2].number)
        self.stretches.pop(steps[0].number, None)
        if owner := self._owner():
            owner.revision += 1

    def add_breaks(self, steps: Any, why: Break) -> None:
        # What has no work on arrays has none inside it either.
        numbers = [
            n for s in steps for n in range(s.number, s.number + 1 if why.follows else s.end)
        ]
        self.breaks = self.breaks | dict.fromkeys(numbers, why)

    def settle(self, error: type | None) -> None:
        """A call has ended. A trace that raised what the call did has met a bug, not a break."""
        if unproven := self._unproven:
            self._unproven = {}
            self.breaks = {
                n: why for n, why in self.breaks.items() if unproven.get(n, 0) is not error
            }

    def causes(self) -> Iterator[tuple[Step, Break]]:
        """The breaks that a person would want to know of: those that no other explains."""
        shown = {n: why for n, why in self.breaks.items() if why.cause and n not in self._entered}
        for number, why in sorted(shown.items()):
            step = self.steps.all[number]
            if not any(number < other < step.end for other in (*shown, *self._entered)):
                yield step, why


def _is_one_operator(steps: Sequence[Step]) -> bool:
    """JAX runs that as one program already."""
    value = getattr(steps[0].node, "value", None)
    is_operator = isinstance(value, ast.BinOp | ast.UnaryOp | ast.Compare)
    return len(steps) == 1 and (is_operator or isinstance(steps[0].node, ast.AugAssign))
