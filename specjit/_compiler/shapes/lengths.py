"""What each symbolic dimension is: its padded size, and its true one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from specjit._compiler.shapes import bounds
from specjit._compiler.shapes.errors import NoRuleError
from specjit._ground.jax_api import dimensions, jaxprs
from specjit._ground.jax_api.dimensions import is_symbolic, symbols_in
from specjit._ground.reasons import Reason

_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": jnp.floor_divide,
    "mod": jnp.mod,
    "max": jnp.maximum,
    "min": jnp.minimum,
}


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

    def _limits(self, dimension: Any) -> dict[str, int]:
        names = sorted(symbols_in(dimension))
        if not all(name in self.symbols for name in names):
            raise NoRuleError(Reason.SELECTION_ESCAPES())
        return {name: self.symbols[name].padded for name in names}

    def padded(self, dimension: Any) -> int:
        """The size of an axis: the most that the dimension is for any true lengths."""
        if not is_symbolic(dimension):
            return int(dimension)
        if dimension not in self._padded:
            self._padded[dimension] = max(bounds.highest(dimension, self._limits(dimension)), 0)
        return self._padded[dimension]

    def shape(self, shape: Any) -> tuple[int, ...]:
        return tuple(map(self.padded, shape))

    def range(self, dimension: Any) -> bounds.Interval:
        return bounds.tightly(dimension, self._limits(dimension))

    def true(self, dimension: Any) -> Any:
        """An int32 scalar, or a Python int if the dimension is one."""
        if not is_symbolic(dimension):
            return int(dimension)
        limits = self._limits(dimension)
        if not bounds.fits(dimension, limits, np.int32):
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


def lengths_in(equation: Any) -> Iterator[Any]:
    shapes = [getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)]
    return lengths_held([shapes, *equation.params.values()])


def padded_size(dimension: Any, padded: Mapping[str, int]) -> int:
    """The size of the axis that `run_padded` takes or gives for this dimension."""
    return Lengths({name: Length(size, None) for name, size in padded.items()}).padded(dimension)


def true_size(dimension: Any, true: Mapping[str, int]) -> int:
    """A dimension's value, on the host."""
    return int(dimensions.evaluate(dimension, true, bounds.ON_NUMBERS))
