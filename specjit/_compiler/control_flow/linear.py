"""Reads a traced int as a sum, so that `i + 3` and `i` are seen to differ by a constant."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground.jax_api import tracer_hooks

_MAX_DEPTH = 12


class Linear(NamedTuple):
    terms: Sequence[tuple[Any, int]] = ()
    """Tracers, each with its factor."""
    constant: int = 0

    def plus(self, other: "Linear", factor: int = 1) -> "Linear":
        terms = list(self.terms)
        for tracer, own in other.terms:
            at = next((n for n, (it, _) in enumerate(terms) if _are_equal(it, tracer)), None)
            before = 0 if at is None else terms.pop(at)[1]
            terms += [(tracer, total)] if (total := before + own * factor) else []
        return Linear(terms, self.constant + other.constant * factor)

    def equals(self, other: "Linear") -> bool:
        return not any(self.plus(other, -1))


def _are_equal(first: Any, second: Any) -> bool:
    are_staged = tracer_hooks.is_staged(first) and tracer_hooks.is_staged(second)
    return first is second or (are_staged and tracer_hooks.are_equivalent(first, second))


def read(value: Any, depth: int = _MAX_DEPTH) -> Linear:
    if isinstance(value, int | np.integer | np.ndarray) and not isinstance(value, jax.Array):
        return Linear((), int(value))
    whole = Linear([(value, 1)])
    # A narrower int wraps round sooner.
    if not (depth and tracer_hooks.is_staged(value) and value.dtype in (np.int32, np.int64)):
        return whole
    _, equation, constant = tracer_hooks.origin_of(value)
    if equation is None:
        is_known = isinstance(constant, jax.core.Tracer) or not isinstance(
            constant, jax.Array | None
        )
        return read(constant, depth) if is_known else whole
    name, inputs = equation.primitive.name, tracer_hooks.inputs_of(equation)
    is_same = name in ("copy", "convert_element_type") and inputs[0].dtype == value.dtype
    if not (is_same or name in ("add", "sub", "neg", "mul")):
        return whole
    first, *others = (read(each, depth - 1) for each in inputs)
    if name == "mul":
        factor, scaled = sorted([first, *others], key=lambda each: len(each.terms))
        return whole if factor.terms else Linear().plus(scaled, factor.constant)
    if others:
        return first.plus(others[0], 1 if name == "add" else -1)
    return first if is_same else Linear().plus(first, -1)
