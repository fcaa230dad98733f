"""A `fori_loop` with traced bounds is a `while_loop`, which has no reverse derivative."""

import numpy as np

from specjit._cache.miss.literals import MAX_TRACES
from specjit._compiler.trace.trace import Trace
from specjit._compiler.trace.trials import Trials
from specjit._ground.jax_api import jaxprs


def _while_loops(trace: Trace) -> int:
    equations = jaxprs.equations_in(jaxprs.open_trace(trace.traced)[0].eqns)
    return sum(equation.primitive.name == "while" for equation in equations)


def make_literal(trials: Trials, trace: Trace) -> Trace:
    """The trace again with those ints literal that bound a loop, if a derivative may need that."""
    call, needed = trials.call, trace.spec.literals
    if not (trials.target.auto and call.signature.may_be_transposed):
        return trace
    others = (i for i in trials.scalars if i not in needed)
    bounds = [i for i in others if np.asarray(call.leaves[i]).dtype.kind in "iu"]
    if not bounds or not (loops := _while_loops(trace)):
        return trace
    best = trials.concretizing_or_none([*needed, *bounds])
    if best is None or _while_loops(best) == loops:
        return trace
    for bound in bounds[:MAX_TRACES] if len(bounds) > 1 else ():
        fewer = trials.concretizing_or_none(set(best.spec.literals) - {bound})
        if fewer and _while_loops(fewer) == _while_loops(best):
            best = fewer
    return best
