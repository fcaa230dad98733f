"""Runs a loop: staged if that is needed and safe, after a first trip if it must, or unrolled."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from specjit._compiler.control_flow import arithmetic, branches
from specjit._compiler.control_flow.arithmetic import is_traced
from specjit._compiler.control_flow.numbers import MANY, Interval, Number
from specjit._compiler.control_flow.refusals import Mismatch, Refusal, StaticLoop
from specjit._compiler.control_flow.regions import NEXT, Block, Outcome, Scope, only
from specjit._compiler.control_flow.staged_loops import StagedLoop, Trips
from specjit._compiler.rewrite.liveness import Exit
from specjit._compiler.rewrite.syntax import Site
from specjit._ground.errors import drop_frames
from specjit._ground.reasons import Reason

_MAX_PEELS = 2
_GOING = Exit.NEXT, Exit.CONTINUE
Body = Callable[[Any], Outcome | None]


class Loop:
    """One run of a loop statement."""

    def __init__(self, scope: Scope, site: Site) -> None:
        self._scope, self._site, self._conversion = scope, site, scope.conversion
        self._refusal: Refusal | None = None
        """Why it is being unrolled, if it is."""

    def run(self) -> Outcome:
        """The outcome is BREAK, DONE or RETURN."""
        raise NotImplementedError

    def head(self) -> Outcome:
        """What `continue` does."""
        return only(Exit.CONTINUE)

    @property
    def keeps_to_guards(self) -> bool:
        return self._refusal is not None and type(self._refusal) is not StaticLoop

    def decide(self, predicate: Any) -> bool:
        """For a decision that may end an unrolled loop."""
        if not is_traced(predicate):
            return bool(predicate)
        return branches.guard(self._conversion, self._site, predicate, self._refusal)


class ForEach(Loop):
    """A loop over what is neither a range nor an array."""

    def __init__(self, scope: Scope, site: Site, items: Any, body: Body) -> None:
        super().__init__(scope, site)
        self._items, self._body = items, body
        self._refusal = Refusal(Reason.NOT_A_RANGE(cls=type(items).__name__))

    def run(self) -> Outcome:
        for item in self._items:
            goes_on, otherwise = branches.split(self._body(item) or NEXT, _GOING)
            if not self.decide(goes_on):
                return otherwise
        return only(Exit.DONE)


class _Stageable(Loop):
    _position: Any = None
    _staged: StagedLoop | None = None

    def _trip(self) -> Outcome:
        """Make the next one, as far as the test for the one after."""
        raise NotImplementedError

    def _trips_left(self) -> Trips:
        raise NotImplementedError

    def _within_trip(self) -> Site:
        return dataclasses.replace(self._site, after=self._site.after_trip)

    def _go_on(self, outcome: Outcome, peels: int = 0) -> Outcome:
        conversion, self._refusal = self._conversion, None
        if Exit.AGAIN not in outcome.exits:
            return outcome
        try:
            if self._site in conversion.refused:
                raise Refusal(conversion.refused[self._site])
            with conversion.attempting():
                self._staged = StagedLoop(self._scope, self._site, self._trips_left())
                return self._staged.run(outcome)
        except Refusal as refusal:
            drop_frames(refusal)
            if not isinstance(refusal, Mismatch) or peels == _MAX_PEELS:
                self._refusal = refusal
        finally:
            self._staged = None
        return self._unroll(outcome, peels) if self._refusal else self._peel(outcome, peels)

    def _peel(self, outcome: Outcome, peels: int) -> Outcome:
        """The first trip may give a variable its type, as after `previous = None`."""
        position = self._position

        def rest() -> Outcome:
            self._position, self._refusal = position, None  # This may be its second run.
            self._conversion.peeling += 1
            try:
                after = self._trip()
            finally:
                self._conversion.peeling -= 1
            return self._go_on(after, peels + 1)

        return branches.then(self._scope, self._within_trip(), outcome, [Exit.AGAIN], rest) or NEXT

    def _unroll(self, outcome: Outcome, peels: int) -> Outcome:
        while True:
            goes_on, otherwise = branches.split(outcome, [Exit.AGAIN])
            if not self.decide(goes_on):
                return otherwise
            has_decided = self._conversion.decisions_from_now()
            outcome = self._trip()
            if has_decided() and not self.keeps_to_guards and peels < _MAX_PEELS:
                return self._go_on(outcome, peels + 1)  # Only its first trips were static.


class While(_Stageable):
    def __init__(self, scope: Scope, site: Site, test: Callable[[], Any], body: Block) -> None:
        super().__init__(scope, site)
        self._test, self._body = test, body

    def run(self) -> Outcome:
        return self._go_on(self.head())

    def head(self) -> Outcome:
        if (passes := self._test()) is False:
            return only(Exit.DONE)
        known = arithmetic.verdict(self._conversion, passes)
        if self._staged:
            self._staged.note_limit(known.if_true)
        if passes is True:
            return only(Exit.AGAIN)
        self._conversion.decisions.append(known.since)
        return Outcome({Exit.AGAIN: passes, Exit.DONE: ~passes})

    def _trip(self) -> Outcome:
        outcome = self._body()
        return branches.then(self._scope, self._within_trip(), outcome, _GOING, self.head) or NEXT

    def _trips_left(self) -> Trips:
        return Trips(self._trip, [])


class ForRange(_Stageable):
    def __init__(self, scope: Scope, site: Site, bounds: Sequence[Any], body: Body) -> None:
        super().__init__(scope, site)
        self._position, self._stop, self._step = bounds
        self._body = body

    def run(self) -> Outcome:
        return self._go_on(self._tested(NEXT, self._position))

    def _trip(self) -> Outcome:
        outcome = self._body(self._position) or NEXT
        self._position = arithmetic.operate(self._conversion, "add", self._position, self._step)
        return self._tested(outcome, self._position)

    def _tested(self, outcome: Outcome, index: Any) -> Outcome:
        """The outcome of a trip, once the range has been asked whether it has `index`."""
        goes_on, otherwise = branches.split(outcome, _GOING)
        if goes_on is False:
            return outcome
        has_more = index < self._stop if self._step > 0 else index > self._stop
        exits = {kind: flag for kind, flag in outcome.exits.items() if kind not in _GOING}
        if is_traced(has_more):
            exits |= {Exit.AGAIN: has_more & goes_on, Exit.DONE: ~has_more & goes_on}
        else:
            exits[Exit.AGAIN if has_more else Exit.DONE] = goes_on
        return Outcome(exits, otherwise.value)

    def _indices(self, reach: float) -> Interval:
        ends: Any = [arithmetic.describe(self._conversion, v) for v in (self._position, self._stop)]
        first, stop = (each.interval for each in ends)
        if self._step > 0:
            return Interval(first.low, max(first.low, min(stop.high - 1, first.high + reach)))
        return Interval(min(first.high, max(stop.low + 1, first.low - reach)), first.high)

    def _trips_left(self) -> Trips:
        conversion, bounds = self._conversion, (self._position, self._stop, self._step)
        count = None if any(map(is_traced, bounds)) else len(range(*bounds))
        if count == 1:
            raise StaticLoop(Reason.STATIC_LOOP())
        indices = self._indices(math.inf if count else MANY * abs(self._step))
        for step in 0, self._step:
            arithmetic.check_fits(Number(int, indices.plus(Interval(step, step))))

        def trip(index: Any) -> Outcome:
            conversion.mark(index, Number(int, indices, since=next(conversion.clock)))
            return self._tested(self._body(index) or NEXT, index + self._step)

        most = (indices.high - indices.low) // abs(self._step) + 1
        most = most if count or most < MANY else math.inf
        return Trips(trip, [jnp.asarray(self._position)], self._step, count, most, bool(count))
