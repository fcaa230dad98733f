"""Gives the trace the values that it asks for, and checks them on later calls.

This comes after the plain trace, since libraries try `int(x)` and have a better way if it raises.
"""

import jax

from specjit._strategies.as_traced import known_literals
from specjit._tracing.failure import TraceFailure
from specjit._tracing.trace import Trace
from specjit._tracing.trials import Trials


def attempt(trials: Trials, earlier: TraceFailure | None) -> Trace | None:
    asked = earlier is None or isinstance(earlier.error, jax.errors.JAXTypeError)
    if not (trials.target.auto and asked):
        return None
    return trials.concretizing(known_literals(trials))
