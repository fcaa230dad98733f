"""Stages a loop as `lax.while_loop` or `lax.scan`, or else runs it as Python does."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from specjit._jax import context
from specjit._loops import arithmetic, branches, carries, forms, regions, transposition
from specjit._loops.conversion import Conversion
from specjit._loops.forms import DEAD, Form, Unifier
from specjit._loops.numbers import MANY, Bounds, Interval, Number
from specjit._loops.refusals import Mismatch, Refusal
from specjit._loops.regions import NEXT, UNBOUND, Block, End, Junction, Outcome, Scope, Slot, only
from specjit._rewrite.liveness import Exit
from specjit._rewrite.syntax import Site

_MAX_PASSES = 6
_MAX_PEELS = 2
_GOING = Exit.NEXT, Exit.CONTINUE
UNDER_GRAD = "is under grad, and lax.while_loop has no reverse derivative"


class _Static(Refusal):
    """Nothing in the loop depends on arrays, so it is unrolled, as under `jax.jit`."""


class Loop:
    """One run of a loop statement."""

    position: Any = None
    """The index, in a loop that has one."""
    trips: int | None = None
    """How many it may yet make, if that is known."""

    def __init__(self, scope: Scope, site: Site) -> None:
        self._scope, self._site, self._conversion = scope, site, scope.conversion
        self._trip_site = dataclasses.replace(site, after=site.after_trip)
        self._peel_site = dataclasses.replace(self._trip_site)
        self._carried: dict[Slot, Form] = {}
        self._limits: list[float] = []
        """How many trips each way back to the test allows."""
        self.unrolled_because: Refusal | None = None

    def head(self) -> Outcome:
        """What `continue` does."""
        raise NotImplementedError

    def _enter(self) -> Outcome:
        return self.head()

    def _trip(self) -> Outcome:
        raise NotImplementedError

    def _index(self) -> list[Any]:
        """What is carried beside the variables."""
        return []

    def _staged_trip(self, *index: Any) -> Outcome:
        return self._trip()

    def run(self) -> Outcome:
        """The outcome is BREAK, DONE or RETURN."""
        return self._from(self._enter(), 0)

    def _from(self, outcome: Outcome, peels: int) -> Outcome:
        conversion, site = self._conversion, self._site
        if Exit.AGAIN not in outcome.exits:
            return outcome
        try:
            if site in conversion.refused:
                raise Refusal(conversion.refused[site])
            with conversion.attempting():
                return self._stage(outcome)
        except Refusal as refusal:
            if not isinstance(refusal, Mismatch) or peels == _MAX_PEELS or self.unrolled_because:
                self.unrolled_because = refusal.with_traceback(None)
        return self._unroll(outcome, peels) if self.unrolled_because else self._peel(outcome, peels)

    def _peel(self, outcome: Outcome, peels: int) -> Outcome:
        """The first trip may give a variable its type, as in `previous = None`."""
        before = self.position, self.trips

        def rest() -> Outcome:
            self.position, self.trips = before
            self.unrolled_because = None
            self._conversion.peeling += 1
            try:
                after = self._trip()
            finally:
                self._conversion.peeling -= 1
            return self._from(after, peels + 1)

        site = dataclasses.replace(self._peel_site)
        return branches.then(self._scope, site, outcome, [Exit.AGAIN], rest) or NEXT

    def _unroll(self, outcome: Outcome, peels: int) -> Outcome:
        conversion = self._conversion
        while True:
            goes_on, otherwise = branches.split(outcome, [Exit.AGAIN])
            if arithmetic.is_traced(goes_on):
                goes_on = self.guard(goes_on)
            if not goes_on:
                return otherwise
            has_decided = conversion.decisions_from_now()
            outcome = self._trip()
            if has_decided() and not self.keeps_to_guards and peels < _MAX_PEELS:
                self.unrolled_because = None  # Only its first trips were static.
                return self._from(outcome, peels + 1)

    @property
    def keeps_to_guards(self) -> bool:
        return self.unrolled_because is not None and type(self.unrolled_because) is not _Static

    def guard(self, predicate: Any) -> bool:
        """Decide whether an unrolled loop goes on."""
        return branches.guard(self._conversion, self._site, predicate, self.unrolled_because)

    # ---- Staging ----

    def _first_guess(self) -> dict[Slot, Form]:
        """Each variable that is assigned changes its arrays, or its number if it is one."""
        conversion, guess = self._conversion, {}
        for name in sorted(self._site.assigned & self._site.after_trip[Exit.AGAIN]):
            if (slot := self._scope.slots.get(name)) and (value := slot.get()) is not UNBOUND:
                is_number = type(value) in (bool, int, float)
                form = Unifier(conversion, is_carry=True).unify([value], opens=is_number)
                guess[slot] = forms.with_numbers(form, lambda n: carries.first_guess(n, self.trips))
        return guess

    def _trace_trip(self, carried: dict[Slot, Form]) -> tuple[End, End]:
        """The variables at the start of a trip, and its end."""
        conversion, since, start = self._conversion, next(self._conversion.clock), {}
        self._carried = {
            slot: forms.with_numbers(form, lambda number: carries.carried(number, since))
            for slot, form in carried.items()
        }
        self._limits = []
        index, types = self._index(), [a for f in carried.values() for a in forms.avals_of(f)]
        live = self._site.after_trip[Exit.AGAIN] | self._scope.captured

        def trip(*arrays: Any) -> Outcome:
            rest = iter(arrays[len(index) :])
            for name in self._site.assigned - live & self._scope.slots.keys():
                self._scope.slots[name].set(conversion, DEAD)
            for slot, form in self._carried.items():
                start[slot] = forms.build(conversion, form, rest)
                slot.set(conversion, start[slot])
            return self._staged_trip(*arrays[: len(index)])

        inputs = [*index, *forms.filled([None] * len(types), types)]
        is_while = self.trips is None or self._site.leaves_loop
        end = regions.trace(self._scope, self._site, trip, inputs, is_while, carried)
        start = {slot: start[slot] if slot in start else slot.get() for slot in end.writes}
        return End(only(Exit.AGAIN), start), end

    def _stage(self, outcome: Outcome) -> Outcome:
        conversion, live = self._conversion, self._site.after_trip
        if self.trips is not None and self.trips < 2:
            raise _Static("makes one trip")
        entry, carried = End(outcome, {}), self._first_guess()
        has_decided = conversion.decisions_from_now()
        for _ in range(_MAX_PASSES):
            start, end = self._trace_trip(carried)
            if not (has_decided() or self._is_dynamic(outcome)):
                raise _Static("decides on nothing that varies")
            widening = carries.Widening(self._most_trips())
            junction = Junction(self._scope, live, [entry, start, end], -1, widening)
            needed = {s: f for s, f in junction.forms.items() if junction.is_read(start, s)}
            changed = [s for s, form in needed.items() if form != carried.get(s, _as_it_is(s))]
            if not (changed or widening.unsettled):
                if list(outcome.exits) == [Exit.AGAIN]:
                    junction = Junction(
                        self._scope, live, [entry, start, end], -1, widening.after_a_trip
                    )
                return self._emit(junction, entry, end, list(carried))
            carried = needed
        raise Refusal(widening.unsettled or f"keeps changing {changed[0]}")

    def _is_dynamic(self, entry: Outcome) -> bool:
        return len(entry.exits) > 1

    def _most_trips(self) -> int | None:
        limit = min(self.trips or math.inf, max(self._limits, default=math.inf))
        return None if limit == math.inf else max(int(limit), 1)

    def _note_limit(self, bounds: Bounds) -> None:
        """Call this on each way back to the start: a counter that has risen is below a bound."""
        conversion, limits = self._conversion, [math.inf]
        known = [each for some in (*conversion.bounds, bounds) for each in some.values()]
        for slot, form in self._carried.items():
            for start, value in forms.numbers_in(form, slot.get()):
                now = conversion.number_of(value)
                if start.counter and _steps_from(start, now) and now.counter.offset.low >= 1:  # type: ignore[union-attr]
                    for tested, interval in known:
                        if _steps_from(start, number := conversion.number_of(tested)):
                            highest = interval.high - number.counter.offset.low  # type: ignore[union-attr]
                            limits.append(highest - start.interval.low + 2)
        self._limits.append(min(limits))

    def _emit(self, junction: Junction, entry: End, end: End, inputs: list[Slot]) -> Outcome:
        conversion = self._conversion
        outside = conversion.surroundings
        is_scan = (
            self.trips is not None and not self._site.leaves_loop and len(entry.outcome.exits) == 1
        )
        if not is_scan and context.is_differentiated() and not outside.is_abstract:
            raise Refusal(UNDER_GRAD)
        if junction.exits == [Exit.AGAIN]:
            raise Refusal("never ends")
        may_be_batched = (outside.is_abstract or conversion.is_transformed) and not is_scan

        def trip(state: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            index, arrays = state
            flags, by_slot = junction.parts(arrays)
            given = [*index, *(array for slot in inputs for array in by_slot[slot])]
            read = end.run(given, flags[Exit.AGAIN] if may_be_batched else None)
            pairs = zip(junction.flatten(end, read), arrays, strict=True)
            return self._next_index(index), [old if new is None else new for new, old in pairs]

        with regions.staging():
            state = (
                self._index(),
                forms.filled(junction.flatten(entry, lambda v: v), junction.avals),
            )
            if is_scan:
                arrays = lax.scan(lambda s, _: (trip(s), None), state, length=self.trips)[0][1]
            else:
                arrays = lax.while_loop(lambda s: junction.parts(s[1])[0][Exit.AGAIN], trip, state)[
                    1
                ]
                if outside.is_abstract:
                    arrays = transposition.naming(self._site, arrays)
        conversion.note(self._site)
        after = junction.arrive(arrays)
        return only(Exit.DONE) if is_scan else branches.split(after, [Exit.AGAIN])[1]

    def _next_index(self, index: list[Any]) -> list[Any]:
        return index


def _as_it_is(slot: Slot) -> Form:
    return forms.Fixed(DEAD if slot.get() is UNBOUND else slot.get())


def _steps_from(start: Number, now: Number | None) -> bool:
    if not (now and now.is_pure and now.counter and start.counter):
        return False
    return now.counter.carry is start.counter.carry and now.counter.resets is None


class While(Loop):
    def __init__(self, scope: Scope, site: Site, test: Callable[[], Any], body: Block) -> None:
        super().__init__(scope, site)
        self._test, self._body = test, body

    def head(self) -> Outcome:
        if (passes := self._test()) is False:
            return only(Exit.DONE)
        known = arithmetic.verdict(self._conversion, passes)
        self._note_limit(known.if_true)
        if passes is True:
            return only(Exit.AGAIN)
        self._conversion.decisions.append(known.since)
        return Outcome({Exit.AGAIN: passes, Exit.DONE: ~passes})

    def _trip(self) -> Outcome:
        return branches.then(self._scope, self._trip_site, self._body(), _GOING, self.head) or NEXT


class For(Loop):
    """A loop over a range. `item` gives what the body gets for each index."""

    def __init__(
        self,
        scope: Scope,
        site: Site,
        bounds: Sequence[Any],
        body: Callable[[Any], Outcome | None],
    ) -> None:
        super().__init__(scope, site)
        self.position, self._stop, self._step = bounds
        self._body = body
        if not any(map(arithmetic.is_traced, bounds)):
            self.trips = len(range(*bounds))

    def head(self) -> Outcome:
        return only(Exit.CONTINUE)

    def _has_more(self, position: Any) -> Any:
        name = "lt" if self._step > 0 else "gt"
        return arithmetic.operate(self._conversion, name, position, self._stop)

    def _enter(self) -> Outcome:
        return _tested(NEXT, self._has_more(self.position))

    def _trip(self) -> Outcome:
        outcome = self._body(self.position) or NEXT
        self.position = arithmetic.operate(self._conversion, "add", self.position, self._step)
        self.trips = self.trips and self.trips - 1
        return _tested(outcome, self._has_more(self.position))

    def _interval(self) -> Interval:
        first, stop = (_describe(self._conversion, v) for v in (self.position, self._stop))
        reach = math.inf if self.trips else MANY * abs(self._step)
        if self._step > 0:
            high = min(stop.interval.high - 1, first.interval.high + reach)
            return Interval(first.interval.low, max(first.interval.low, high))
        low = max(stop.interval.low + 1, first.interval.low - reach)
        return Interval(min(first.interval.high, low), first.interval.high)

    def _index(self) -> list[Any]:
        number = Number(int, self._interval())
        arithmetic.check_fits(Number(int, number.interval.plus(Interval(self._step, self._step))))
        arithmetic.check_fits(number)
        return [jnp.asarray(self.position)]

    def _next_index(self, index: list[Any]) -> list[Any]:
        return [index[0] + self._step]

    def _staged_trip(self, *index: Any) -> Outcome:
        conversion = self._conversion
        number = Number(int, self._interval(), since=next(conversion.clock))
        outcome = self._body(conversion.mark(index[0], number)) or NEXT
        following = index[0] + self._step
        return _tested(
            outcome, following < self._stop if self._step > 0 else following > self._stop
        )

    def _is_dynamic(self, entry: Outcome) -> bool:
        return self.trips is None or len(entry.exits) > 1

    def _most_trips(self) -> int | None:
        low, high = self._interval()
        return self.trips or (
            int(most) if (most := (high - low) // abs(self._step) + 1) < MANY else None
        )


def _describe(conversion: Conversion, value: Any) -> Number:
    number = arithmetic.describe(conversion, value)
    assert number
    return number


def _tested(outcome: Outcome, has_more: Any) -> Outcome:
    """The outcome of a trip, once the range has been asked for more."""
    goes_on, otherwise = branches.split(outcome, _GOING)
    if goes_on is False:
        return outcome
    exits = {k: flag for k, flag in outcome.exits.items() if k not in _GOING}
    if arithmetic.is_traced(has_more):
        exits |= {Exit.AGAIN: has_more & goes_on, Exit.DONE: ~has_more & goes_on}
    else:
        exits[Exit.AGAIN if has_more else Exit.DONE] = goes_on
    return Outcome(exits, otherwise.value)


class ForEach(Loop):
    """A loop over anything else, which is always unrolled."""

    def __init__(
        self, scope: Scope, site: Site, items: Any, body: Callable[[Any], Outcome | None]
    ) -> None:
        super().__init__(scope, site)
        self._items: Iterator[Any] = iter(items)
        self._body = body
        self.unrolled_because = Refusal(f"goes over a {type(items).__name__}, not a range")

    def head(self) -> Outcome:
        return only(Exit.CONTINUE)

    def run(self) -> Outcome:
        for item in self._items:
            goes_on, otherwise = branches.split(self._body(item) or NEXT, _GOING)
            if not (self.guard(goes_on) if arithmetic.is_traced(goes_on) else goes_on):
                return otherwise
        return only(Exit.DONE)
