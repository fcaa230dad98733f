"""Tells whether two tracers are computed alike, as the masks in `logits[y >= 0], y[y >= 0]` are."""

from typing import Any

from specjit._ground.jax_api import jaxprs, tracer_hooks


def are_equivalent(first: Any, second: Any) -> bool:
    pending, seen = [(first, second)], set()
    while pending:
        left, right = map(tracer_hooks.origin_of, pair := pending.pop())
        if left.variable is None or right.variable is None:
            if not jaxprs.is_same_literal(*(tracer_hooks.atom_of(each) for each in pair)):
                return False
        elif left.variable is not right.variable and (left.variable, right.variable) not in seen:
            if not _are_made_alike(left, right):
                return False
            seen.add((left.variable, right.variable))
            inputs = (tracer_hooks.inputs_of(each.equation) for each in (left, right))
            pending += zip(*inputs, strict=True)
    return True


def _are_made_alike(left: tracer_hooks.Origin, right: tracer_hooks.Origin) -> bool:
    if left.equation is None or right.equation is None or jaxprs.runs_python(left.equation):
        return False
    outlines = [
        (eqn.primitive, len(tracer_hooks.inputs_of(eqn)), eqn.outvars.index(variable), eqn.params)
        for variable, eqn, _ in (left, right)
    ]
    is_stateful = "rng_uniform" in jaxprs.primitives_in(left.equation)
    try:
        return outlines[0] == outlines[1] and not is_stateful
    except ValueError:  # A parameter is an array.
        return False
