"""Answers the comparisons of a selection's length that the symbols cannot, behind guards."""

import operator
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from jax import Array

from specjit._compiler.shapes.lengths import IntRange, roughly
from specjit._ground.jax_api import dimension_hooks
from specjit._ground.jax_api.dimension_hooks import Comparison
from specjit._ground.jax_api.dimensions import symbols_in

# JAX's own `n == 0` only looks for a shortcut, except in these, where it picks another meaning.
_SPECIAL_CASES = tuple(
    f"jax._src.{name}" for name in ("numpy", "scipy", "nn", "random", "image", "ops", "third_party")
)
_ONLY_SHORTCUTS = frozenset({"matmul", "take_along_axis"})
"""Common ones among those, whose general way is right for the lengths 0 and 1 too."""


class LengthGuards:
    def __init__(self, limits: Mapping[str, int]) -> None:
        self._limits = dict(limits)
        """The most that each symbol can be."""
        self.selected: dict[str, Any] = {}
        """By the symbol of each selection, its indices. They are None once the trace is over."""
        self.ask: Callable[[Comparison, Any], bool | None] | None = None
        """Adds a guard. Derivative rules are traced too late for that, and get the old answers."""
        self._answers: dict[tuple[Comparison, Any], bool | None] = {}

    def add(self, name: str, indices: Array, most: Any) -> None:
        self.selected[name], self._limits[name] = indices, self._range(most).high

    def forget(self, length: Any) -> None:
        for name in symbols_in(length):
            del self.selected[name]

    def release(self) -> list[Array]:
        """The selections' indices. The trace must return them, or JAX drops the unused ones."""
        indices, self.selected = list(self.selected.values()), dict.fromkeys(self.selected)
        self.ask = None
        return indices

    def is_selected(self, *sizes: Any) -> bool:
        """Whether any of these depends on a selection."""
        return any(not self.selected.keys().isdisjoint(symbols_in(size)) for size in sizes)

    def needs_truth(self, dimension: Any, other: Any, frame: FrameType) -> bool:
        """Whether JAX's code in `frame` may go wrong if it is just told that the two differ."""
        if type(other) is not int or not (other == 0 or self.is_selected(dimension)):
            return False
        # Once a selection is empty, only the shortcuts keep JAX from indexing into it.
        if other == 0 and False in self._answers.values():
            return True
        is_tentative = frame.f_code.co_name == "definitely_equal"
        while frame.f_back and frame.f_code.co_name.startswith(("<", "definitely_equal")):
            frame = frame.f_back
        if is_tentative and frame.f_code.co_name in _ONLY_SHORTCUTS:
            return False
        return str(frame.f_globals.get("__name__")).startswith(_SPECIAL_CASES)

    def decide(self, how: Comparison, difference: Any) -> bool | None:
        """`how(difference, 0)`, or None if no guard can check it."""
        if not self.is_selected(difference):
            return None
        how, difference, is_negated = _normalized(how, difference)
        span = self._range(difference)
        if span.high < 0 or span.low > 0:
            return (how is operator.ge and span.low > 0) != is_negated
        if self.ask and (how, difference) not in self._answers:
            self._answers[how, difference] = self.ask(how, difference)
        answer = self._answers.get((how, difference))
        return None if answer is None else answer != is_negated

    def _range(self, dimension: Any) -> IntRange:
        return roughly(dimension, self._limits)


def _normalized(how: Comparison, difference: Any) -> tuple[Comparison, Any, bool]:
    """As `>=` or `==`, and whether negated. So `n > 0`, `n >= 1` and `n != 0` are one guard."""
    if how in (operator.eq, operator.ne) and not dimension_hooks.decided(operator.ge, difference):
        return operator.eq, difference, how is operator.ne
    is_shifted = how not in (operator.ge, operator.lt)
    return operator.ge, difference - int(is_shifted), how in (operator.lt, operator.le, operator.eq)
