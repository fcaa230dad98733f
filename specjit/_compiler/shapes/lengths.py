"""What each symbolic dimension is: its padded size, and its true one."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from specjit._ground import origins
from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import dimensions, jaxprs
from specjit._ground.jax_api.dimensions import is_symbolic, symbols_in
from specjit._ground.reasons import Cause, Reason


class NoRuleError(SpecjitError):
    """No rule keeps the padding out of this. `place` is the user's line, once located."""

    def __init__(self, why: Cause | None = None) -> None:
        super().__init__(why)
        self.why, self.primitive = why, ""
        self.place: tuple[str, int] | None = None

    @classmethod
    def after(cls, error: Exception) -> "NoRuleError":
        return cls(Reason.NOT_SYMBOLIC(error=str(error).strip().partition("\n")[0][:200]))

    def locate(self, equation: JaxprEqn) -> None:
        """Blame this equation, unless one inside it has been blamed."""
        self.primitive = self.primitive or equation.primitive.name
        frames = getattr(equation.source_info.traceback, "frames", ())
        self.place = self.place or origins.users_place((f.file_name, f.line_num) for f in frames)

    @property
    def summary(self) -> Cause:
        if self.why and not self.primitive:
            return self.why
        return Reason.NO_RULE(primitive=self.primitive, detail=f" ({self.why})" if self.why else "")

    def __str__(self) -> str:
        where = f"\n  at {origins.source_line(*self.place)}" if self.place else ""
        return self.summary + where


def _operations(module: ModuleType) -> dict[str, Callable[[Any, Any], Any]]:
    names = {"floordiv": "floor_divide", "mod": "mod", "max": "maximum", "min": "minimum"}
    return {operation: getattr(module, name) for operation, name in names.items()}


ON_NUMBERS, _ON_ARRAYS = _operations(np), _operations(jnp)


class Length(NamedTuple):
    padded: int
    true: Any
    """An int32 scalar, from 1 to `padded`."""


class Lengths:
    """The symbols that are in scope."""

    def __init__(self, symbols: Mapping[str, Length], masks: Mapping[Any, Any] = {}) -> None:
        self.symbols = dict(symbols)
        self.masks = dict(masks)
        """For the length of each selection, the mask that made it."""
        self._padded: dict[Any, int] = {}

    def _limits(self, dimension: object) -> dict[str, int]:
        names = sorted(symbols_in(dimension))
        if not all(name in self.symbols for name in names):
            raise NoRuleError(Reason.SELECTION_ESCAPES())
        return {name: self.symbols[name].padded for name in names}

    def padded(self, dimension: Any) -> int:
        """The size of an axis: the most that the dimension is for any true lengths."""
        if not is_symbolic(dimension):
            return int(dimension)
        if dimension not in self._padded:
            self._padded[dimension] = max(highest(dimension, self._limits(dimension)), 0)
        return self._padded[dimension]

    def shape(self, shape: Any) -> tuple[int, ...]:
        return tuple(map(self.padded, shape))

    def range(self, dimension: object) -> "IntRange":
        return tightly(dimension, self._limits(dimension))

    def true(self, dimension: Any) -> Any:
        """An int32 scalar, or a Python int if the dimension is one."""
        if not is_symbolic(dimension):
            return int(dimension)
        limits = self._limits(dimension)
        if not fits(dimension, limits, np.int32):
            raise NoRuleError(Reason.LENGTH_ARITHMETIC(problem="may overflow 32 bits"))
        values = {name: jnp.asarray(self.symbols[name].true, jnp.int32) for name in limits}
        return dimensions.evaluate(dimension, values, _ON_ARRAYS)

    def arrays(self) -> Any:
        """All that is traced here, for a function that must not close over tracers."""
        return [length.true for length in self.symbols.values()], list(self.masks.values())

    def with_arrays(self, arrays: Any) -> "Lengths":
        pairs = zip(self.symbols.items(), arrays[0], strict=True)
        symbols = {name: Length(length.padded, true) for (name, length), true in pairs}
        return Lengths(symbols, dict(zip(self.masks, arrays[1], strict=True)))

    def nested(self) -> "Lengths":
        """A scope whose own selections stay inside it."""
        return Lengths(self.symbols, self.masks)


def lengths_held(param: Any) -> Iterator[Any]:
    if isinstance(param, tuple | list):
        for item in param:
            yield from lengths_held(item)
    elif jaxprs.is_jaxpr(param):
        for equation in param.eqns:
            yield from lengths_in(equation)
    elif is_symbolic(param):
        yield param


def lengths_in(equation: JaxprEqn) -> Iterator[Any]:
    shapes = [getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)]
    return lengths_held([shapes, *equation.params.values()])


def true_size(dimension: object, true: Mapping[str, int]) -> int:
    """A dimension's value, on the host."""
    return int(dimensions.evaluate(dimension, true, ON_NUMBERS))


# ---- The least and the most that a dimension can be, while each symbol has an upper limit ----


_MAX_GRID = 1 << 22


@dataclass(frozen=True)
class IntRange:
    low: int
    high: int

    def __add__(self, other: "IntRange | int") -> "IntRange":
        return _at_corners(lambda a, b: a + b)(self, other)

    def __mul__(self, other: "IntRange | int") -> "IntRange":
        return _at_corners(lambda a, b: a * b)(self, other)

    __radd__, __rmul__ = __add__, __mul__


def _ends(value: IntRange | int) -> tuple[int, int]:
    return (value.low, value.high) if isinstance(value, IntRange) else (value, value)


def _at_corners(operation: Callable[[int, int], int]) -> Callable[[Any, Any], IntRange]:
    def apply(left: IntRange | int, right: IntRange | int) -> IntRange:
        corners = [operation(a, b) for a in _ends(left) for b in _ends(right)]
        return IntRange(min(corners), max(corners))

    return apply


def _divisor(value: IntRange | int) -> IntRange:
    low, high = _ends(value)
    if low == 0 < high:  # Where it is 0, a guard sends the call elsewhere.
        return IntRange(1, high)
    if low <= 0 <= high:
        raise NoRuleError(Reason.LENGTH_ARITHMETIC(problem="may divide by 0"))
    return IntRange(low, high)


def _remainder(_: object, divisor: Any) -> IntRange:
    low, high = _ends(_divisor(divisor))
    return IntRange(min(low + 1, 0), max(high - 1, 0))


_ON_INTERVALS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": lambda a, b: _at_corners(lambda x, y: x // y)(a, _divisor(b)),
    "mod": _remainder,
    "max": _at_corners(max),
    "min": _at_corners(min),
}


def roughly(
    dimension: object, limits: Mapping[str, int], operations: Mapping[str, Any] = _ON_INTERVALS
) -> IntRange:
    """Bounds that always hold, but are loose where a symbol occurs twice."""
    intervals = {name: IntRange(1, limit) for name, limit in limits.items()}
    return IntRange(*_ends(dimensions.evaluate(dimension, intervals, operations)))


def fits(dimension: object, limits: Mapping[str, int], dtype: DTypeLike) -> bool:
    """Whether it can be computed in `dtype`. Sums and products may wrap on the way."""
    spans: list[Any] = []

    def noting(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def apply(*operands: IntRange | int) -> Any:
            spans.extend(operands)
            return operation(*operands)

        return apply

    spans.append(roughly(dimension, limits, {k: noting(v) for k, v in _ON_INTERVALS.items()}))
    return all(abs(end) <= np.iinfo(dtype).max for span in spans for end in _ends(span))


def tightly(dimension: object, limits: Mapping[str, int]) -> IntRange:
    """The exact bounds, if there are few enough lengths to try them all."""
    if math.prod(limits.values()) > _MAX_GRID or not fits(dimension, limits, np.int64):
        return roughly(dimension, limits)
    grid = np.ix_(*(np.arange(1, limit + 1) for limit in limits.values()))
    with np.errstate(divide="ignore"):
        values = dimensions.evaluate(dimension, dict(zip(limits, grid, strict=True)), ON_NUMBERS)
    return IntRange(int(np.min(values)), int(np.max(values)))


def highest(dimension: object, limits: Mapping[str, int]) -> int:
    """For a dimension that grows with its symbols, this is its value at their limits."""
    at_limits = int(dimensions.evaluate(dimension, limits, ON_NUMBERS))
    if roughly(dimension, limits).high == at_limits:
        return at_limits
    return tightly(dimension, limits).high
