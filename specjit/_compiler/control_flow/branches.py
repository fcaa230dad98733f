"""Stages a decision as `lax.cond`, or as a select where both arms cost less than the jump."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from specjit._compiler.control_flow import arithmetic, assumptions, forms, regions
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.refusals import Raises, Refusal, SoftRefusal
from specjit._compiler.control_flow.regions import NEXT, Block, End, Junction, Locals, Outcome, only
from specjit._compiler.rewrite.dataflow import Exit
from specjit._compiler.rewrite.rewriter import Fork
from specjit._ground.errors import drop_frames
from specjit._ground.jax_api import avals, context, jaxprs
from specjit._ground.reasons import Reason

_MAX_BRANCHES = 512
"""Past this, a loop that is being unrolled would take too long to compile."""
_CHEAP_ELEMENTS = 1 << 13
_COSTLY = "while", "scan", "cond", "sort", "conv_general_dilated", "custom_linear_solve"


def guard(conversion: Conversion, site: Fork, predicate: object, refusal: Refusal | None) -> bool:
    """Decide as Python does. Inside a region that cannot be, so the region must give way."""
    if conversion.region or conversion.refusal:
        conversion.refusal = conversion.refusal or refusal or Refusal(conversion.refused[site])
        raise conversion.refusal
    reason = refusal.cause if refusal else conversion.refused[site]
    # What does not fit in a loop's first trip may well fit in the others.
    if not (isinstance(refusal, SoftRefusal) and conversion.peeling):
        conversion.refused[site] = reason
    if not site.is_first_trip:
        conversion.note(site, reason)
    return bool(predicate)


def branch(scope: Locals, site: Fork, predicate: object, arms: Sequence[Block]) -> Outcome | None:
    """`arms` are for true, then for false."""
    conversion, refusal, raising = scope.conversion, None, None
    if arithmetic.is_traced(predicate):
        if site.raising is not None and _may_assume(conversion):
            return _without(scope, site, predicate, arms, site.raising)
        if (
            site.raising is not None
            and not conversion.region
            and assumptions.are_possible(conversion)
        ):
            return arms[not predicate]()
        if site not in conversion.refused:
            try:
                with conversion.attempting():
                    return _stage(scope, site, predicate, arms)
            except _ArmRaises as caught:
                drop_frames(caught)
                raising = caught.args[0]
            except Refusal as caught:
                drop_frames(refusal := caught)
        if raising is not None:
            return _without(scope, site, predicate, arms, raising)
        predicate = guard(conversion, site, predicate, refusal)
    return arms[not predicate]()


class _ArmRaises(BaseException):
    """Its argument is that arm's position."""


def _may_assume(conversion: Conversion) -> bool:
    """Outside a loop or an arm, a guard does as well."""
    is_batched = context.is_batched()
    return bool(conversion.region) and assumptions.are_possible(conversion) and not is_batched


def _without(
    scope: Locals, site: Fork, predicate: Any, arms: Sequence[Block], raising: int
) -> Outcome | None:
    """Assume that the arm which raises is not taken."""
    scope.conversion.decisions.append(arithmetic.verdict(scope.conversion, predicate).since)
    assumptions.assume(scope.conversion, predicate if raising else ~predicate)
    return arms[not raising]()


def choose(scope: Locals, site: Fork, predicate: object, *arms: Callable[[], Any]) -> Any:
    """`branch` for expressions."""
    if not arithmetic.is_traced(predicate):
        return arms[not predicate]()
    blocks: Any = [lambda arm=arm: only(Exit.RETURN, arm()) for arm in arms]
    return (branch(scope, site, predicate, blocks) or NEXT).value


def split(outcome: Outcome, kinds: Collection[Exit]) -> tuple[Any, Outcome]:
    """Whether the outcome is one of `kinds`, and what it is otherwise."""
    chosen = [flag for kind, flag in outcome.exits.items() if kind in kinds]
    others = {kind: flag for kind, flag in outcome.exits.items() if kind not in kinds}
    if not (chosen and others):
        return bool(chosen), outcome
    flags = dict.fromkeys(others, True) if len(others) == 1 else others
    return chosen[0] if len(chosen) == 1 else chosen[0] | chosen[1], Outcome(flags, outcome.value)


def renamed(outcome: Outcome, kinds: Collection[Exit], name: Exit) -> Outcome:
    is_one, otherwise = split(outcome, kinds)
    if is_one is False:
        return outcome
    others = {kind: flag for kind, flag in outcome.exits.items() if kind not in kinds}
    return Outcome({**others, name: is_one}, otherwise.value)


def then(
    scope: Locals, site: Fork, outcome: Outcome | None, kinds: Collection[Exit], rest: Block
) -> Outcome | None:
    """Go on with `rest` if the outcome is one of `kinds`."""
    goes_on, otherwise = split(outcome or NEXT, kinds)
    return branch(scope, site, goes_on, [rest, lambda: otherwise])


def _is_cheap(site: Fork, end: End) -> bool:
    """XLA fuses a row of selects into one slow-compiling kernel, so only an exit gets much work."""
    elements = 0
    for equation in jaxprs.equations_in(end.jaxpr.eqns):
        if equation.primitive.name in _COSTLY or jaxprs.may_hang(equation):
            return False
        if equation.effects or "callback" in equation.primitive.name:
            return False
        types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
        if not all(map(forms.is_sized, types)):
            return False
        sizes = sorted(math.prod(getattr(each, "shape", ())) for each in types)
        if sizes[-1] > 1 and not site.leaves_loop:
            return False
        elements += sizes[-1] * (sizes[0] if equation.primitive.name == "dot_general" else 1)
    return elements <= _CHEAP_ELEMENTS


def _stage(scope: Locals, site: Fork, predicate: Any, arms: Sequence[Block]) -> Outcome:
    conversion, ends = scope.conversion, []
    known = arithmetic.verdict(conversion, predicate)
    conversion.decisions.append(known.since)
    if len(conversion.decisions) > _MAX_BRANCHES:
        raise Refusal(Reason.TOO_MANY_BRANCHES(count=_MAX_BRANCHES))
    for arm, bounds in zip(arms, (known.if_true, known.if_false), strict=True):
        conversion.bounds.append(bounds)
        try:
            ends.append(regions.trace(scope, site, arm))
        except Raises:
            if _may_assume(conversion):
                raise _ArmRaises(len(ends)) from None
            raise
        finally:
            conversion.bounds.pop()
    junction = Junction(scope, site.after, ends, known.since, None)
    outside, is_transformed = conversion.surroundings, conversion.is_transformed
    # The derivative of a select has a NaN wherever that of the other arm has.
    has_floats = any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in junction.avals)
    may_select = not (has_floats and conversion.may_be_differentiated)
    may_be_batched = outside.is_abstract or is_transformed

    def side(end: End, is_reached: object) -> list[Any]:
        return junction.flatten(end, end.run((), is_reached))

    def arm_for(end: End, is_reached: object) -> Callable[[], list[Any]]:
        return lambda: forms.filled(side(end, is_reached), junction.avals)

    with regions.staging():
        if may_select and all(_is_cheap(site, end) for end in ends):
            sides = zip(side(ends[0], None), side(ends[1], None), strict=True)
            arrays = forms.filled([_select(predicate, *pair) for pair in sides], junction.avals)
        else:
            reached = (predicate, ~predicate) if may_be_batched else (None, None)
            arrays = lax.cond(predicate, *map(arm_for, ends, reached))
    if site.kind == "branch":
        conversion.note(site)
    return junction.arrive(arrays)


def _select(predicate: object, first: object, second: object) -> object:
    if first is None or second is None or first is second:
        return second if first is None else first
    return avals.select(predicate, first, second)
