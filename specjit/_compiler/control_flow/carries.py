"""Finds what holds of a loop's Python numbers on every trip, by guessing and tracing again."""

import dataclasses
import math
from collections.abc import Sequence

from specjit._compiler.control_flow import numbers
from specjit._compiler.control_flow.numbers import MANY, Counter, Interval, Number
from specjit._compiler.control_flow.refusals import Refusal
from specjit._ground.reasons import Cause, Reason

_MAX_CLOCK_START = 16
"""A running sum that starts higher would lose much of each small step."""
_CHANGES_KIND = Reason.CHANGES_TYPE(what="a Python number", how="keeps changing its kind")


def first_guess(number: Number, trips: int | None) -> Number:
    """Most ints count up by one, and most floats keep their sign."""
    low, high = number.interval
    if number.kind is int:
        return Number(int, Interval(low, high + (trips or MANY)), number.is_pure)
    if number.kind is float:
        return dataclasses.replace(number, interval=_widened(number.interval))
    return Number(bool, Interval(0, 1), number.is_pure)


def _widened(interval: Interval) -> Interval:
    low = math.ulp(0) if interval.low > 0 else 0 if interval.low == 0 else -math.inf
    return Interval(low, math.inf)


def carried(number: Number, since: int) -> Number:
    """As a trip gets it."""
    counter = Counter(object()) if number.kind is int else None
    return dataclasses.replace(number, counter=counter, since=since, if_true={}, if_false={})


def _counted(entry: Number, counter: Counter, trips: int | None) -> Number:
    """A counter, after any number of trips."""
    most = MANY * counter.stride
    fall, rise = (each * (trips or MANY) for each in counter.offset)
    reach = Interval(max(min(fall, 0), -most), min(max(rise, 0), most))
    interval = numbers.hull(entry.interval, counter.resets).plus(reach)
    outer = entry.counter and Counter(
        entry.counter.carry,
        entry.counter.offset.plus(reach),
        max(entry.counter.stride, counter.stride),
        interval if entry.counter.resets or counter.resets else None,
    )
    return Number(int, interval, counter=outer)


class Widening:
    """Combines a carried number as it enters the loop, starts a trip and ends one."""

    def __init__(self, trips: int | None) -> None:
        self._trips = trips
        self.unsettled: Cause | None = None
        """Why the trip must be traced again, if it must."""

    def __call__(self, known: Sequence[Number | None]) -> Number | None:
        joined = numbers.join([*known[:1], *known[-1:]])
        if len(known) < 3:  # It is dead at the start of a trip.
            return joined and dataclasses.replace(joined, counter=None)
        entry, start, end = known
        if joined is None or start is None:
            self.unsettled = self.unsettled or (_CHANGES_KIND if joined else None)
            return joined
        is_counter = entry and end and end.counter and start.counter
        if is_counter and end.counter.carry is start.counter.carry:  # type: ignore[union-attr]
            needed = _counted(entry, end.counter, self._trips)  # type: ignore[arg-type, union-attr]
            needed = dataclasses.replace(needed, is_pure=joined.is_pure)
        else:
            interval = _widened(joined.interval) if joined.kind is float else joined.interval
            needed = dataclasses.replace(joined, interval=interval, counter=None)
            if needed.kind is int and not start.counter:  # The trip got a constant.
                needed = first_guess(needed, self._trips)
        if needed.rounding and entry and _MAX_CLOCK_START < abs(entry.interval.high) < math.inf:
            raise Refusal(numbers.ROUNDED)
        is_listed = start.constants is None or (
            needed.constants is not None and needed.constants <= start.constants
        )
        if not start.interval.covers(needed.interval) or start.kind is not needed.kind:
            self.unsettled = Reason.NOT_A_COUNTER()
        elif not is_listed or start.is_pure > needed.is_pure or start.rounding < needed.rounding:
            self.unsettled = self.unsettled or _CHANGES_KIND
        return dataclasses.replace(needed, since=-1)

    def after_a_trip(self, known: Sequence[Number | None]) -> Number | None:
        """The number after a loop whose first trip is certain."""
        number, end = self(known), known[-1]
        if len(known) < 3 or not (number and end):
            return end and number
        low = max(number.interval.low, end.interval.low)
        return dataclasses.replace(number, interval=Interval(low, number.interval.high))
