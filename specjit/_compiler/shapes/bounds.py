"""The least and the most that a symbolic dimension can be, while each symbol has an upper limit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from specjit._compiler.shapes.errors import NoRuleError
from specjit._ground.jax_api import dimensions
from specjit._ground.reasons import Reason

_MAX_GRID = 1 << 22
ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "max": np.maximum,
    "min": np.minimum,
}


@dataclass(frozen=True)
class Interval:
    low: int
    high: int

    def __add__(self, other: Any) -> "Interval":
        return _at_corners(lambda a, b: a + b)(self, other)

    def __mul__(self, other: Any) -> "Interval":
        return _at_corners(lambda a, b: a * b)(self, other)

    __radd__, __rmul__ = __add__, __mul__


def _ends(value: Any) -> tuple[int, int]:
    return (value.low, value.high) if isinstance(value, Interval) else (value, value)


def _at_corners(operation: Callable[[int, int], int]) -> Callable[[Any, Any], Interval]:
    def apply(left: Any, right: Any) -> Interval:
        corners = [operation(a, b) for a in _ends(left) for b in _ends(right)]
        return Interval(min(corners), max(corners))

    return apply


def _divisor(value: Any) -> Interval:
    low, high = _ends(value)
    if low == 0 < high:  # Where it is 0, a guard sends the call elsewhere.
        return Interval(1, high)
    if low <= 0 <= high:
        raise NoRuleError(Reason.LENGTH_ARITHMETIC(problem="may divide by 0"))
    return Interval(low, high)


def _remainder(_: Any, divisor: Any) -> Interval:
    low, high = _ends(_divisor(divisor))
    return Interval(min(low + 1, 0), max(high - 1, 0))


_ON_INTERVALS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": lambda a, b: _at_corners(lambda x, y: x // y)(a, _divisor(b)),
    "mod": _remainder,
    "max": _at_corners(max),
    "min": _at_corners(min),
}


def roughly(
    dimension: Any, limits: Mapping[str, int], operations: Mapping[str, Any] = _ON_INTERVALS
) -> Interval:
    """Bounds that always hold, but are loose where a symbol occurs twice."""
    intervals = {name: Interval(1, limit) for name, limit in limits.items()}
    return Interval(*_ends(dimensions.evaluate(dimension, intervals, operations)))


def fits(dimension: Any, limits: Mapping[str, int], dtype: Any) -> bool:
    """Whether it can be computed in `dtype`. Sums and products may wrap on the way."""
    spans: list[Any] = []

    def noting(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def apply(*operands: Any) -> Any:
            spans.extend(operands)
            return operation(*operands)

        return apply

    spans.append(roughly(dimension, limits, {k: noting(v) for k, v in _ON_INTERVALS.items()}))
    return all(abs(end) <= np.iinfo(dtype).max for span in spans for end in _ends(span))


def tightly(dimension: Any, limits: Mapping[str, int]) -> Interval:
    """The exact bounds, if there are few enough lengths to try them all."""
    if math.prod(limits.values()) > _MAX_GRID or not fits(dimension, limits, np.int64):
        return roughly(dimension, limits)
    grid = np.ix_(*(np.arange(1, limit + 1) for limit in limits.values()))
    with np.errstate(divide="ignore"):
        values = dimensions.evaluate(dimension, dict(zip(limits, grid, strict=True)), ON_NUMBERS)
    return Interval(int(np.min(values)), int(np.max(values)))


def highest(dimension: Any, limits: Mapping[str, int]) -> int:
    """For a dimension that grows with its symbols, this is its value at their limits."""
    at_limits = int(dimensions.evaluate(dimension, limits, ON_NUMBERS))
    if roughly(dimension, limits).high == at_limits:
        return at_limits
    return tightly(dimension, limits).high
