"""Gives the trace the values that it asks for, and checks them on later calls.

The same trace gives a symbolic length to what a mask selects, since that may need guards too.
This comes after the plain trace, since libraries try `int(x)` and have a better way if it raises.
"""

import jax

from specjit._cache.miss.as_traced import known_literals
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.trace import Trace
from specjit._compiler.trace.trials import Trials


def attempt(trials: Trials, earlier: TraceFailure | None) -> Trace | None:
    refusals = jax.errors.JAXTypeError, jax.errors.NonConcreteBooleanIndexError
    asked = earlier is None or isinstance(earlier.error, refusals)
    if not (trials.target.auto and asked):
        return None
    return trials.concretizing(known_literals(trials))
