"""What is known of a Python number that a program holds, as it must across a branch.

Each has an interval, which shows that no int overflows and nothing is divided by zero.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compiler.control_flow.refusals import Refusal, SoftRefusal
from specjit._ground.reasons import Cause, Reason

MANY = 1 << 24
"""More than any length, and than any static bound that counts as one."""
MAX_TRIPS = (1 << 31) - (1 << 20)
"""The most that all the loops of one call may make: what an int32 counts, less room to add."""
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
FLOATS_ALONE = Reason.FLOAT_ROUNDING(action="decides on Python floats alone")
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


class Interval(NamedTuple):
    low: float
    high: float

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def meet(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def covers(self, other: "Interval") -> bool:
        return self.low <= other.low and other.high <= self.high


EVERYTHING, ZERO = Interval(-math.inf, math.inf), Interval(0, 0)


def hull(*intervals: Interval | None) -> Interval:
    lows, highs = zip(*filter(None, intervals), strict=True)
    return Interval(min(lows), max(highs))


class Counter(NamedTuple):
    """An int that is what a loop carried into this trip, plus constants."""

    carry: object
    offset: Interval = ZERO
    stride: float = 0
    """The largest of those constants."""
    resets: Interval | None = None
    """What else it may be, having been set to a constant."""


Bounds = Mapping[int, tuple[Any, Interval]]
"""By id, traced ints and the intervals that a test confines them to."""


@dataclass(frozen=True, eq=False)
class Number:
    kind: type
    interval: Interval
    is_pure: bool = True
    """False if on some paths it is an array, of which the other fields say nothing."""
    constants: frozenset[Any] | None = None
    """All the values that it may have, if they are known."""
    counter: Counter | None = None
    since: float = math.inf
    """When the oldest carry behind it was made. It is -1 if arrays are behind it."""
    if_true: Bounds = field(default_factory=dict)
    if_false: Bounds = field(default_factory=dict)
    start: Interval | None = None
    """For an int that has gone up by at most one in each trip of any loop, what it was before."""

    @property
    def is_constant(self) -> bool:
        return self.is_pure and self.interval.low == self.interval.high

    def connected(self, is_and: bool, other: "Number") -> "Number":
        """What is known of `self and other`, or of `self or other`."""
        first, second = (each.if_true if is_and else each.if_false for each in (self, other))
        both = {**first, **second}
        for key in first.keys() & second.keys():
            both[key] = first[key][0], first[key][1].meet(second[key][1])
        if_true, if_false = (both, {}) if is_and else ({}, both)
        since = min(self.since, other.since)
        return Number(bool, Interval(0, 1), since=since, if_true=if_true, if_false=if_false)


def limits_of(kind: type) -> Interval:
    """Of the values that a program can hold."""
    if kind is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        return Interval(limits.min, limits.max)
    return Interval(0, 1) if kind is bool else EVERYTHING


def constant(value: Any) -> Number:
    interval = Interval(value, value) if value == value else EVERYTHING
    return Number(type(value), interval, constants=frozenset([value]))


def join(numbers: Sequence[Number | None]) -> Number | None:
    """What is known of a value that is one of these. None stands for an array."""
    if not (known := [each for each in numbers if each]):
        return None
    if len(kinds := {each.kind for each in known}) > 1 and bool in kinds:
        raise SoftRefusal(Reason.PATHS_DIFFER(first="a bool", second="a number"))
    sets = [each.constants for each in known]
    return Number(
        int if int in kinds else kinds.pop(),
        hull(*(each.interval for each in known)),
        len(known) == len(numbers) and all(each.is_pure for each in known),
        None if None in sets else frozenset().union(*filter(None, sets)),
        _join_counters(known),
        min(each.since for each in known),
        start=hull(*(each.start or each.interval for each in known)),
    )


def _join_counters(numbers: Sequence[Number]) -> Counter | None:
    counters = [each.counter for each in numbers if each.counter]
    others = [each for each in numbers if not each.counter]
    if len({each.carry for each in counters}) != 1 or any(n.constants is None for n in others):
        return None
    resets = [*(each.interval for each in others), *(each.resets for each in counters)]
    return Counter(
        counters[0].carry,
        hull(*(each.offset for each in counters)),
        max(each.stride for each in counters),
        hull(*resets) if any(resets) else None,
    )


def _corners(name: str, left: Interval, right: Interval) -> Interval:
    """Right for an operator that is monotonic in each operand."""
    function = getattr(operator, name)
    with np.errstate(all="ignore"):
        values = [function(np.float64(a), b) for a, b in itertools.product(left, right)]
    values = [float(each) for each in values if each == each]
    return Interval(min(values), max(values)) if values else EVERYTHING


def _power(base: Number, exponent: Number) -> Interval:
    if exponent.kind is int and exponent.interval.low < 0 and base.kind is int:
        raise Refusal(Reason.PYTHON_ARITHMETIC(action="may raise a Python int to a negative power"))
    may_divide_by_zero = exponent.interval.low < 0 and base.interval.covers(ZERO)
    if may_divide_by_zero or (base.interval.low < 0 and exponent.kind is float):
        raise Refusal(Reason.CAN_RAISE(error="in a power of Python numbers"))
    if base.interval.low >= 0:
        return _corners("pow", base.interval, exponent.interval)
    sizes = Interval(0, max(map(abs, base.interval)))
    most = _corners("pow", sizes, exponent.interval).high
    is_even = exponent.is_constant and exponent.interval.low % 2 == 0
    return Interval(0 if is_even else -most, most)


def _interval(name: str, left: Number, right: Number) -> Interval:
    a, b = left.interval, right.interval
    if name in ("truediv", "floordiv", "mod") and b.covers(ZERO):
        raise Refusal(Reason.CAN_RAISE(error="by dividing by a Python number that may be zero"))
    if name in ("floordiv", "mod") and float in (left.kind, right.kind):
        raise SoftRefusal(FLOATS_ALONE)  # Each rounds to a whole number, as a decision does.
    match name:
        case "add" | "sub" | "mul" | "truediv":
            return _corners(name, a, b)
        case "floordiv":
            return Interval(*map(float, np.floor(_corners("truediv", a, b))))
        case "mod":
            return Interval(0, b.high - 1) if b.low > 0 else Interval(b.low + 1, 0)
        case "pow":
            return _power(left, right)
        case "and" | "or" | "xor" if min(a.low, b.low) >= 0:
            all_ones = 2 ** math.ceil(math.log2(min(max(a.high, b.high), 2**64) + 1)) - 1
            return Interval(0, min(a.high, b.high) if name == "and" else all_ones)
        case "and" if max(a.low, b.low) >= 0:
            return Interval(0, min(each.high for each in (a, b) if each.low >= 0))
        case "rshift" if min(a.low, b.low) >= 0 and b.high < 32:
            return Interval(0, a.high)
    raise Refusal(Reason.PYTHON_ARITHMETIC(action=f"applies `{name}` to Python numbers"))


def _stepped(name: str, left: Number, right: Number) -> Counter | None:
    if name == "add" and right.counter:
        left, right = right, left
    if name not in ("add", "sub") or not left.counter or right.constants is None:
        return None
    step = _corners("mul", right.interval, Interval(*[1 if name == "add" else -1] * 2))
    carry, offset, stride, resets = left.counter
    stride = max(stride, *map(abs, step))
    return Counter(carry, offset.plus(step), stride, resets and resets.plus(step))


def result_of(name: str, operands: Sequence[Number]) -> Number:
    """Raises Refusal unless the program's operator agrees with Python's."""
    left, right = operands[0], operands[-1]
    kinds = {left.kind, right.kind}
    is_pure, since = left.is_pure and right.is_pure, min(left.since, right.since)
    if name in COMPARISONS or (kinds == {bool} and name in ("and", "or", "xor")):
        if float in kinds and not _compares_alike(name, left, right):
            raise SoftRefusal(FLOATS_ALONE)
        return Number(bool, Interval(0, 1), is_pure, since=since)
    if kinds == {bool}:
        raise Refusal(Reason.PYTHON_ARITHMETIC(action="does arithmetic on a Python bool"))
    if len(operands) == 1:
        low, high = left.interval
        sizes = Interval(max(0, low, -high), max(-low, high))
        intervals = {"pos": left.interval, "neg": Interval(-high, -low), "abs": sizes}
        interval = intervals.get(name, Interval(-high - 1, -low - 1))
        values = left.constants and frozenset(map(getattr(operator, name), left.constants))
        return dataclasses.replace(
            left, interval=interval, constants=values, counter=None, start=None
        )
    if float in kinds or name == "truediv":
        return Number(float, _interval(name, left, right), is_pure, since=since)
    counter = _stepped(name, left, right)
    number = Number(int, _interval(name, left, right), is_pure, counter=counter, since=since)
    if name == "add" and left.start and right.is_constant:
        return dataclasses.replace(number, start=left.start.plus(right.interval))
    return number


def is_exact(number: Number) -> bool:
    if number.constants is not None:
        with np.errstate(over="ignore"):
            return all(float(np.float32(each)) == each for each in number.constants)
    return number.kind is not float and Interval(-2 * MANY, 2 * MANY).covers(number.interval)


def _compares_alike(name: str, left: Number, right: Number) -> bool:
    if left.constants is not None and right.constants is not None:
        compare, pairs = getattr(operator, name), itertools.product(left.constants, right.constants)
        with np.errstate(over="ignore"):
            return all(compare(a, b) == compare(np.float32(a), np.float32(b)) for a, b in pairs)
    if any(each.constants and each.constants <= {math.inf, -math.inf} for each in (left, right)):
        return True
    return is_exact(left) and is_exact(right)


def _confined(own: Interval, relation: str, other: Interval) -> Interval:
    low, high = other
    return {
        "lt": Interval(-math.inf, high - 1),
        "le": Interval(-math.inf, high),
        "gt": Interval(low + 1, math.inf),
        "ge": Interval(low, math.inf),
        "eq": other,
        "ne": Interval(low + 1, math.inf) if low == high == own.low else EVERYTHING,
    }[relation]


def confined(
    name: str, values: Sequence[object], operands: Sequence[Number]
) -> tuple[Bounds, Bounds]:
    """The bounds on the ints in a comparison, if it holds and if it does not."""
    found: tuple[dict[int, Any], dict[int, Any]] = {}, {}
    if not all(each.kind is int and each.is_pure for each in operands):
        return found
    for value, (own, other), relation in zip(
        values, (operands, operands[::-1]), (name, _MIRRORED[name]), strict=True
    ):
        for bounds, holds in zip(found, (relation, _NEGATED[relation]), strict=True):
            bounds[id(value)] = value, _confined(own.interval, holds, other.interval)
    return found


# ---- What holds of a loop's numbers on every trip, found by guessing and tracing again ----


_NOT_BY_STEPS = Reason.PYTHON_ARITHMETIC(action="carries a Python int other than by constant steps")
_CHANGES_KIND = Reason.CHANGES_TYPE(what="a Python number", how="keeps changing its kind")


def first_guess(number: Number, trips: int | None) -> Number:
    """Most ints count up by one, and most floats keep their sign."""
    low, high = number.interval
    if number.kind is int:
        high = min(high + (trips or MAX_TRIPS), (number.start or number.interval).high + MAX_TRIPS)
        return Number(int, Interval(low, high), number.is_pure)
    if number.kind is float:
        return dataclasses.replace(number, interval=_widened(number.interval))
    return Number(bool, Interval(0, 1), number.is_pure)


def _widened(interval: Interval) -> Interval:
    low = math.ulp(0) if interval.low > 0 else 0 if interval.low == 0 else -math.inf
    return Interval(low, math.inf)


def carried(number: Number, since: int) -> Number:
    """As a trip gets it."""
    counter = Counter(object()) if number.kind is int else None
    return dataclasses.replace(
        number, counter=counter, since=since, if_true={}, if_false={}, start=None
    )


def _counted(entry: Number, counter: Counter, trips: int | None) -> Number:
    """A counter, after any number of trips."""
    most = MAX_TRIPS * counter.stride
    fall, rise = (each * (trips or MAX_TRIPS) for each in counter.offset)
    reach = Interval(max(min(fall, 0), -most), min(max(rise, 0), most))
    interval = hull(entry.interval, counter.resets).plus(reach)
    start = None
    if counter.offset.high <= 1 and not counter.resets:
        start = entry.start or entry.interval
        interval = interval.meet(Interval(-math.inf, start.high + MAX_TRIPS))
    outer = entry.counter and Counter(
        entry.counter.carry,
        entry.counter.offset.plus(reach),
        max(entry.counter.stride, counter.stride),
        interval if entry.counter.resets or counter.resets else None,
    )
    return Number(int, interval, counter=outer, start=start)


def _counted_exactly(entry: Number, steps: Counter, trips: int, loosely: Number) -> Number:
    if steps.resets:
        return loosely
    reach = Interval(steps.offset.low * trips, steps.offset.high * trips)
    outer = loosely.counter
    if outer and entry.counter:
        outer = outer._replace(offset=entry.counter.offset.plus(reach))
    return dataclasses.replace(loosely, interval=entry.interval.plus(reach), counter=outer)


class Widening:
    """Combines a carried number as it enters the loop, starts a trip and ends one."""

    def __init__(self, trips: int | None, is_exact: bool) -> None:
        """With `is_exact`, the loop makes just so many `trips`."""
        self._trips, self._is_exact = trips, is_exact
        self.unsettled: Cause | None = None
        """Why the trip must be traced again, if it must."""

    def __call__(self, known: Sequence[Number | None]) -> Number | None:
        joined = join([*known[:1], *known[-1:]])
        if len(known) < 3:  # It is dead at the start of a trip.
            return joined and dataclasses.replace(joined, counter=None)
        entry, start, end = known
        if joined is None or start is None:
            self.unsettled = self.unsettled or (_CHANGES_KIND if joined else None)
            return joined
        steps = end and end.counter
        if entry and steps and start.counter and steps.carry is start.counter.carry:
            needed = _counted(entry, steps, self._trips)
            needed = dataclasses.replace(needed, is_pure=joined.is_pure)
        else:
            interval = _widened(joined.interval) if joined.kind is float else joined.interval
            needed = dataclasses.replace(joined, interval=interval, counter=None)
            if needed.kind is int and not start.counter:  # The trip got a constant.
                needed = first_guess(needed, self._trips)
        is_listed = start.constants is None or (
            needed.constants is not None and needed.constants <= start.constants
        )
        if not start.interval.covers(needed.interval) or start.kind is not needed.kind:
            self.unsettled = _NOT_BY_STEPS
        elif not is_listed or start.is_pure > needed.is_pure:
            self.unsettled = self.unsettled or _CHANGES_KIND
        return dataclasses.replace(needed, since=-1)

    def after_a_trip(self, known: Sequence[Number | None]) -> Number | None:
        """The number after a loop whose first trip is certain."""
        number, end = self(known), known[-1]
        if len(known) < 3 or not (number and end):
            return end and number
        entry, start, steps = known[0], known[1], end.counter
        is_counter = entry and start and steps and start.counter and number.is_pure
        if self._is_exact and is_counter and steps.carry is start.counter.carry:  # type: ignore[union-attr]
            return _counted_exactly(entry, steps, self._trips, number)  # type: ignore[arg-type]
        low = max(number.interval.low, end.interval.low)
        return dataclasses.replace(number, interval=Interval(low, number.interval.high))
