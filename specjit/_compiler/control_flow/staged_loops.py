"""Stages the trips that a loop has left, as `lax.while_loop` or `lax.scan`."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax import lax

from specjit._compiler.control_flow import branches, carries, forms, passing, regions, transposition
from specjit._compiler.control_flow.forms import DEAD, Form, Unifier
from specjit._compiler.control_flow.numbers import Bounds, Counter, Number
from specjit._compiler.control_flow.refusals import Refusal, StaticLoop
from specjit._compiler.control_flow.regions import (
    UNBOUND,
    End,
    Junction,
    Outcome,
    Scope,
    Slot,
    only,
)
from specjit._compiler.rewrite.liveness import Exit
from specjit._compiler.rewrite.syntax import Site
from specjit._ground.jax_api import context
from specjit._ground.reasons import Reason

_MAX_PASSES = 6
_State = tuple[list[Any], list[Any]]
"""The index if there is one, and what passes through the junction."""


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


class StagedLoop:
    """Guesses what a trip changes, and traces it until the guess holds."""

    def __init__(self, scope: Scope, site: Site, trips: Trips) -> None:
        self._scope, self._site, self._trips = scope, site, trips
        self._conversion = scope.conversion
        self._carried: dict[Slot, Form] = {}
        self._limits: list[float] = []
        """How many trips each way back to the start allows."""

    def run(self, outcome: Outcome) -> Outcome:
        """`outcome` is that of the loop's test, or of a trip that came before."""
        entry, carried = End(outcome, {}), self._first_guess()
        is_certain, has_decided = len(outcome.exits) == 1, self._conversion.decisions_from_now()
        for _ in range(_MAX_PASSES):
            ends = entry, start, end = entry, *self._trace(carried)
            if is_certain and self._trips.is_static and not has_decided():
                raise StaticLoop(Reason.STATIC_LOOP())
            most = min(self._trips.most, max(self._limits, default=math.inf))
            widening = carries.Widening(None if most == math.inf else max(int(most), 1))
            junction = Junction(self._scope, self._site.after_trip, ends, -1, widening)
            needed = {s: form for s, form in junction.forms.items() if junction.is_read(start, s)}
            changed = [s for s, form in needed.items() if form != carried.get(s, _as_it_is(s))]
            if not (changed or widening.unsettled):
                break
            carried = needed
        else:
            raise Refusal(
                widening.unsettled or Reason.CHANGES_TYPE(what=changed[0], how="keeps changing")
            )
        if is_certain:
            junction = Junction(self._scope, self._site.after_trip, ends, -1, widening.after_a_trip)
        return self._emit(junction, entry, end)

    def _first_guess(self) -> dict[Slot, Form]:
        """Each variable that is assigned changes its arrays, or its number if it is one."""
        unifier, guess = Unifier(self._conversion, is_carry=True), {}
        for name in sorted(self._site.assigned & self._site.after_trip[Exit.AGAIN]):
            if (slot := self._scope.slots.get(name)) and (value := slot.get()) is not UNBOUND:
                form = unifier.unify([value], opens=type(value) in (bool, int, float))
                guess[slot] = forms.with_numbers(
                    form, lambda number: carries.first_guess(number, self._trips.length)
                )
        return guess

    def _trace(self, carried: dict[Slot, Form]) -> tuple[End, End]:
        """The start of a trip, and its end."""
        conversion, scope, site, start = self._conversion, self._scope, self._site, {}
        since, index = next(conversion.clock), self._trips.first_index
        self._limits, self._carried = (
            [],
            {
                slot: forms.with_numbers(form, lambda number: carries.carried(number, since))
                for slot, form in carried.items()
            },
        )

        def trip(*arrays: Any) -> Outcome:
            rest = iter(arrays[len(index) :])
            dead = site.assigned - site.after_trip[Exit.AGAIN] - scope.captured
            for name in dead & scope.slots.keys():
                scope.slots[name].set(conversion, DEAD)
            for slot, form in self._carried.items():
                start[slot] = passing.build(conversion, form, rest)
                slot.set(conversion, start[slot])
            return self._trips.run(*arrays[: len(index)])

        types = [aval for form in carried.values() for aval in forms.avals_of(form)]
        inputs = [*index, *passing.filled([None] * len(types), types)]
        is_while = self._trips.length is None or site.leaves_loop
        end = regions.trace(scope, site, trip, inputs, is_while, carried)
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

    def _emit(self, junction: Junction, entry: End, end: End) -> Outcome:
        conversion, trips = self._conversion, self._trips
        is_abstract = conversion.surroundings.is_abstract
        is_scan = trips.length and not self._site.leaves_loop and len(entry.outcome.exits) == 1
        if not is_scan and context.is_differentiated() and not is_abstract:
            raise Refusal(Reason.WHILE_UNDER_GRAD())
        if junction.exits == [Exit.AGAIN]:
            raise Refusal(Reason.NEVER_ENDS())
        may_be_batched = (is_abstract or conversion.is_transformed) and not is_scan

        def goes_on(state: _State) -> Any:
            return junction.parts(state[1])[0][Exit.AGAIN]

        def trip(state: _State) -> _State:
            index, arrays = state
            by_slot = junction.parts(arrays)[1]
            inputs = [*index, *(array for slot in self._carried for array in by_slot[slot])]
            read = end.run(inputs, goes_on(state) if may_be_batched else None)
            pairs = zip(junction.flatten(end, read), arrays, strict=True)
            return [i + trips.step for i in index], [b if a is None else a for a, b in pairs]

        with regions.staging():
            arrays = passing.filled(junction.flatten(entry, entry.run()), junction.avals)
            state = trips.first_index, arrays
            if is_scan:
                state, _ = lax.scan(
                    lambda state, _: (trip(state), None), state, length=trips.length
                )
            else:
                state = lax.while_loop(goes_on, trip, state)
        arrays = (
            state[1] if is_scan or not is_abstract else transposition.naming(self._site, state[1])
        )
        after = junction.arrive(arrays)
        conversion.note(self._site)
        return only(Exit.DONE) if is_scan else branches.split(after, [Exit.AGAIN])[1]


def _as_it_is(slot: Slot) -> Form:
    return forms.Fixed(DEAD if slot.get() is UNBOUND else slot.get())


def _steps_from(start: Number, now: Number | None) -> Counter | None:
    """The steps by which the carried `start` has become `now`, if it has."""
    if not (now and now.is_pure and now.counter and start.counter) or now.counter.resets:
        return None
    return now.counter if now.counter.carry is start.counter.carry else None
