"""Runs a loop: staged if that is needed and safe, after a first trip if it must, or unrolled."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from specjit._compiler.control_flow import (
    arithmetic,
    assumptions,
    branches,
    forms,
    numbers,
    regions,
    repeating,
)
from specjit._compiler.control_flow.arithmetic import is_traced
from specjit._compiler.control_flow.forms import DEAD, Form, Unifier
from specjit._compiler.control_flow.numbers import MANY, Bounds, Counter, Interval, Number
from specjit._compiler.control_flow.refusals import Refusal, SoftRefusal, StaticLoop
from specjit._compiler.control_flow.regions import NEXT, End, Junction, Locals, Outcome, Slot, only
from specjit._compiler.control_flow.repeating import State, Test, Trip
from specjit._compiler.rewrite.dataflow import Exit
from specjit._compiler.rewrite.rewriter import Fork
from specjit._ground.errors import drop_frames
from specjit._ground.jax_api import context, jaxprs
from specjit._ground.reasons import Reason, with_article

LONG, LONG_TOGETHER = 32, 256
"""A `for` is rolled if it makes more trips than the first, or with its nest the second."""
_FEW = 4
_MAX_PASSES, _MAX_PEELS = 6, 2
_MAX_BOUND, _MAX_RESIDUALS = 4096, 1 << 28
_MAX_EQUATIONS, _MAX_DECISIONS = 10_000, 128
"""Past these, an unrolled loop takes so long to compile that segments are the better way."""
_GOING = Exit.NEXT, Exit.CONTINUE
Body = Callable[[Any], Outcome | None]


class Trips(NamedTuple):
    run: Callable[..., Outcome]
    """Makes one trip, given the index if there is one."""
    first_index: list[Any]
    step: int = 0
    length: int | None = None
    """How many there are unless the loop is left early, if that is known."""
    most: float = math.inf
    is_static: bool = True
    """Whether the number of trips does not depend on arrays, unless the body makes it."""
    last_index: int | None = None


class StagedLoop:
    """Stages the trips that are left, as `lax.while_loop` or `lax.scan`.

    It guesses what a trip changes, and traces the trip until the guess holds.
    """

    def __init__(self, scope: Locals, site: Fork, trips: Trips) -> None:
        self._scope, self._site, self._trips = scope, site, trips
        self._conversion = scope.conversion
        self._carried: dict[Slot, Form] = {}
        self._index: Any = object()
        self._limits: list[float] = []
        """How many trips each way back to the start allows."""

    def run(self, outcome: Outcome) -> Outcome:
        """`outcome` is that of the loop's test, or of a trip that came before."""
        entry, carried = End(outcome, {}), self._first_guess()
        is_certain, has_decided = len(outcome.exits) == 1, self._conversion.decisions_from_now()
        conversion, is_counted = self._conversion, self._is_counted(entry)
        before = conversion.unlike_numpy, conversion.costlier
        conversion.limits_lists |= not is_counted
        for _ in range(_MAX_PASSES):
            with conversion.within_loop(self._trips.length):
                ends = entry, start, end = entry, *self._trace(carried, is_counted)
            if is_static := is_certain and self._trips.is_static and not has_decided():  # noqa: SIM102
                if not self._is_worth_rolling(end, *before):
                    raise StaticLoop(Reason.STATIC_LOOP())
            most = min(self._trips.most, max(self._limits, default=math.inf))
            widening = numbers.Widening(
                None if most == math.inf else max(int(most), 1),
                is_counted and most == self._trips.length,
            )
            junction = Junction(self._scope, self._site.after_trip, ends, -1, widening)
            needed = {s: form for s, form in junction.forms.items() if junction.is_read(start, s)}
            changed = [s for s, form in needed.items() if form != carried.get(s, _as_it_is(s))]
            if not (changed or widening.unsettled):
                break
            carried = needed
        else:
            cause = widening.unsettled or Reason.CHANGES_TYPE(what=changed[0], how="keeps changing")
            raise Refusal(cause)
        if is_certain:
            junction = Junction(self._scope, self._site.after_trip, ends, -1, widening.after_a_trip)
        conversion.has_rolled |= is_static
        return self._emit(junction, entry, end, most)

    def _first_guess(self) -> dict[Slot, Form]:
        """Each variable that is assigned changes its arrays, or its number if it is one."""
        unifier, length, guess = Unifier(self._conversion, is_carry=True), self._trips.length, {}
        for name in sorted(self._site.assigned & self._site.after_trip[Exit.AGAIN]):
            if (slot := self._scope.slots.get(name)) and (
                value := slot.get()
            ) is not regions.UNBOUND:
                form = unifier.unify([value], opens=type(value) in (bool, int, float))
                guess[slot] = forms.with_numbers(form, lambda n: numbers.first_guess(n, length))
        return guess

    def _trace(self, carried: dict[Slot, Form], is_counted: bool) -> tuple[End, End]:
        """The start of a trip, and its end."""
        conversion, scope, site, start = self._conversion, self._scope, self._site, {}
        since, index = next(conversion.clock), self._trips.first_index
        self._limits, self._carried = [], {}
        for slot, form in carried.items():
            self._carried[slot] = forms.with_numbers(form, lambda n: numbers.carried(n, since))

        def trip(*arrays: Any) -> Outcome:
            rest = iter(arrays[len(index) :])
            dead = site.assigned - site.after_trip[Exit.AGAIN] - scope.captured
            for name in dead & scope.slots.keys():
                scope.slots[name].set(conversion, DEAD)
            for slot, form in self._carried.items():
                start[slot] = forms.build(conversion, form, rest)
                slot.set(conversion, start[slot])
            self._index = arrays[0] if index else self._index
            return self._trips.run(*arrays[: len(index)])

        types = [aval for form in carried.values() for aval in forms.avals_of(form)]
        inputs = [*index, *forms.filled([None] * len(types), types)]
        end = regions.trace(scope, site, trip, inputs, carried, is_counted)
        values = {slot: start[slot] if slot in start else slot.get() for slot in end.writes}
        return End(only(Exit.AGAIN), values), end

    def note_limit(self, bounds: Bounds) -> None:
        """Call this on each way back to the start, with what the loop's test has shown."""
        self._limits.append(min(self._limits_here(bounds), default=math.inf))

    def _limits_here(self, bounds: Bounds) -> Iterator[float]:
        """A counter that has risen, and is still below a bound, limits the trips."""
        conversion = self._conversion
        tests = [each for some in (*conversion.bounds, bounds) for each in some.values()]
        for slot, form in self._carried.items():
            for start, value in forms.numbers_in(form, slot.get()):
                risen = _steps_from(start, conversion.number_of(value))
                for tested, interval in tests if risen and risen.offset.low >= 1 else ():
                    if steps := _steps_from(start, conversion.number_of(tested)):
                        yield interval.high - steps.offset.low - start.interval.low + 2

    def _is_worth_rolling(self, end: End, unlike_numpy: int, costlier: int) -> bool:
        """For a loop that decides on nothing, once its trip has been traced."""
        conversion, count = self._conversion, self._trips.length or 0
        is_few = conversion.trips_around * count * conversion.trips_inside <= LONG_TOGETHER
        if conversion.unlike_numpy != unlike_numpy or (is_few and conversion.costlier != costlier):
            return False
        if end.differentiable and jaxprs.has_moving_while(end.jaxpr):
            return False
        around = conversion.trips_around if count >= 2 * _FEW else 1
        is_long_nest = count >= _FEW and around * count * conversion.trips_inside >= LONG_TOGETHER
        return conversion.surroundings.attempt.rolls and (count > LONG or is_long_nest)

    def _emit(self, junction: Junction, entry: End, end: End, most: float) -> Outcome:
        conversion, trips, count = self._conversion, self._trips, len(self._trips.first_index)
        if junction.exits == [Exit.AGAIN]:
            raise Refusal(Reason.NEVER_ENDS())
        is_counted, may_fail = self._is_counted(entry), self._scope.failed in junction.forms
        is_batched = conversion.surroundings.is_abstract or conversion.is_transformed

        def goes_on(state: State) -> Any:
            flags, by_slot = junction.parts(state[count:])
            again = flags[Exit.AGAIN]
            return again & ~by_slot[self._scope.failed][0] if may_fail else again

        def trip(state: State) -> State:
            index, arrays = state[:count], state[count:]
            by_slot = junction.parts(arrays)[1]
            inputs = [*index, *(array for slot in self._carried for array in by_slot[slot])]
            read = end.run(inputs, goes_on(state) if is_batched and not is_counted else None)
            pairs = zip(junction.flatten(end, read), arrays, strict=True)
            return [*(i + trips.step for i in index), *(b if a is None else a for a, b in pairs)]

        with regions.staging():
            arrays = forms.filled(junction.flatten(entry, entry.run()), junction.avals)
            state = [*trips.first_index, *arrays]
            if is_counted and not may_fail:
                state = lax.scan(lambda state, _: (trip(state), None), state, length=trips.length)[
                    0
                ]
            else:
                state = self._until_it_ends(goes_on, trip, state, most)
        after = junction.arrive(state[count:])
        conversion.note(self._site)
        if not is_counted:
            return branches.split(after, [Exit.AGAIN])[1]
        for slot in (slot for slot, value in end.writes.items() if value is self._index):
            slot.set(conversion, trips.last_index)
        return only(Exit.DONE)

    def _is_counted(self, entry: End) -> bool:
        """Whether it makes all its trips."""
        is_certain = len(entry.outcome.exits) == 1
        return bool(self._trips.length) and is_certain and not self._site.leaves_loop

    def _until_it_ends(self, goes_on: Test, trip: Trip, state: State, most: float) -> State:
        conversion = self._conversion
        is_abstract = conversion.surroundings.is_abstract
        if context.is_differentiated() and not is_abstract:
            # A scan costs what its bound does, and guards what the trips do.
            is_small = most <= _MAX_BOUND and most * repeating.size_of(state) <= _MAX_RESIDUALS
            if not (is_small or (most < MANY and self._trips.step and not self._site.leaves_loop)):
                raise Refusal(Reason.WHILE_UNDER_GRAD())
            return repeating.as_scan(goes_on, trip, state, max(int(most), 1))
        if most < MANY and conversion.may_be_differentiated:
            return repeating.as_scan_if_differentiated(goes_on, trip, state, max(int(most), 1))
        state = lax.while_loop(goes_on, trip, state)
        return repeating.naming(self._site, state) if is_abstract else state


def _as_it_is(slot: Slot) -> Form:
    return forms.Fixed(DEAD if slot.get() is regions.UNBOUND else slot.get())


def _steps_from(start: Number, now: Number | None) -> Counter | None:
    """The steps by which the carried `start` has become `now`, if it has."""
    if not (now and now.is_pure and now.counter and start.counter) or now.counter.resets:
        return None
    return now.counter if now.counter.carry is start.counter.carry else None


class Loop:
    """One run of a loop statement."""

    def __init__(self, scope: Locals, site: Fork) -> None:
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

    def decide(self, predicate: object) -> bool:
        """For a decision that may end an unrolled loop."""
        if not is_traced(predicate):
            return bool(predicate)
        return branches.guard(self._conversion, self._site, predicate, self._refusal)


class ForEach(Loop):
    """A loop over what is neither a range nor an array."""

    def __init__(self, scope: Locals, site: Fork, items: Any, body: Body) -> None:
        super().__init__(scope, site)
        self._items, self._body = items, body
        self._refusal = Refusal(Reason.NOT_A_RANGE(cls=with_article(type(items).__name__)))

    def run(self) -> Outcome:
        for item in self._items:
            goes_on, otherwise = branches.split(self._body(item) or NEXT, _GOING)
            if not self.decide(goes_on):
                return otherwise
        return only(Exit.DONE)


class _Stageable(Loop):
    _position: Any = None
    _staged: StagedLoop | None = None
    _length: int | None = None
    """How many trips it makes unless it is left early, if that is known."""

    def _trip(self) -> Outcome:
        """Make the next one, as far as the test for the one after."""
        raise NotImplementedError

    def _trips_left(self) -> Trips:
        raise NotImplementedError

    def _within_trip(self, **changes: Any) -> Fork:
        return dataclasses.replace(self._site, after=self._site.after_trip, **changes)

    def _go_on(self, outcome: Outcome, peels: int = 0) -> Outcome:
        conversion, self._refusal = self._conversion, None
        if Exit.AGAIN not in outcome.exits:
            return outcome
        try:
            if self._site in conversion.refused:
                raise Refusal(conversion.refused[self._site])
            return self._stage(outcome)
        except Refusal as refusal:
            drop_frames(refusal)
            if not isinstance(refusal, SoftRefusal) or peels == _MAX_PEELS:
                self._refusal = refusal
        finally:
            self._staged = None
        return self._unroll(outcome, peels) if self._refusal else self._peel(outcome, peels)

    def _stage(self, outcome: Outcome) -> Outcome:
        conversion = self._conversion
        trusts, conversion.has_loose_slices = conversion.trusts_slices, False
        try:
            with conversion.attempting():
                self._staged = StagedLoop(self._scope, self._site, self._trips_left())
                return self._staged.run(outcome)
        except Refusal as refusal:
            is_worth_it = conversion.has_loose_slices and assumptions.may_guess(conversion)
            if trusts or not is_worth_it or type(refusal) is StaticLoop or conversion.refusal:
                raise
            drop_frames(refusal)
        # In `x[i:i + 3] @ weights`, a slice that is cut short is an error anyway.
        conversion.trusts_slices = True
        try:
            return self._stage(outcome)
        finally:
            conversion.trusts_slices = False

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

        site = self._within_trip(is_first_trip=True)
        return branches.then(self._scope, site, outcome, [Exit.AGAIN], rest) or NEXT

    def _unroll(self, outcome: Outcome, peels: int) -> Outcome:
        count = 0
        while True:
            count += 1
            goes_on, otherwise = branches.split(outcome, [Exit.AGAIN])
            if not self.decide(goes_on):
                return otherwise
            has_decided = self._conversion.decisions_from_now()
            before = self._costs() if count == 2 else None
            with self._conversion.within_loop(self._length):
                outcome = self._trip()
            if has_decided() and not self.keeps_to_guards and peels < _MAX_PEELS:
                return self._go_on(outcome, peels + 1)  # Only its first trips were static.
            if before and self._length and self._length > LONG:
                self._give_up_if_costly(self._length, before)

    def _costs(self) -> tuple[int, int, int]:
        conversion = self._conversion
        return (
            context.count_staged(),
            len(conversion.decisions),
            conversion.surroundings.count_guards(),
        )

    def _give_up_if_costly(self, trips: int, before: tuple[int, int, int]) -> None:
        """Call this after one trip. A loop that may leave early is held to its guards' limit."""
        conversion = self._conversion
        equations, decisions, guards = map(operator.sub, self._costs(), before)
        is_large = equations * trips > _MAX_EQUATIONS or decisions * trips > _MAX_DECISIONS
        may_leave = guards and self._site.leaves_loop
        if conversion.surroundings.may_give_up and (is_large or guards) and not may_leave:
            if self._refusal:
                conversion.note(self._site, self._refusal.cause)
            raise conversion.give_up(Reason.LONG_LOOP(count=trips))


class While(_Stageable):
    def __init__(
        self, scope: Locals, site: Fork, test: Callable[[], Any], body: regions.Block
    ) -> None:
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
    def __init__(self, scope: Locals, site: Fork, bounds: Sequence[Any], body: Body) -> None:
        super().__init__(scope, site)
        self._position, self._stop, self._step = bounds
        self._body = body
        self._length = None if any(map(is_traced, bounds)) else len(range(*bounds))

    def run(self) -> Outcome:
        conversion, beside = self._conversion, self._conversion.trips_inside
        outcome = self._go_on(self._tested(NEXT, self._position))
        conversion.trips_inside = max(beside, conversion.trips_inside * (self._length or LONG))
        return outcome

    def _trip(self) -> Outcome:
        outcome = self._body(self._position) or NEXT
        self._position = arithmetic.operate(self._conversion, "add", self._position, self._step)
        return self._tested(outcome, self._position)

    def _tested(self, outcome: Outcome, index: int | Array) -> Outcome:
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
        indices = self._indices(math.inf if count else numbers.MAX_TRIPS * abs(self._step))
        for step in 0, self._step:
            arithmetic.check_fits(Number(int, indices.plus(Interval(step, step))))

        def trip(index: Array) -> Outcome:
            conversion.mark(index, Number(int, indices, since=next(conversion.clock)))
            return self._tested(self._body(index) or NEXT, index + self._step)

        most = (indices.high - indices.low) // abs(self._step) + 1
        most = most if count or most < MANY else math.inf
        last = range(*bounds)[-1] if count else None
        return Trips(
            trip, [jnp.asarray(self._position)], self._step, count, most, bool(count), last
        )
