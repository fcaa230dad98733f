"""The strategies, in the order that they are tried."""

from collections.abc import Callable, Sequence

from specjit._strategies import as_traced, eager, guards, literals, loop_bounds
from specjit._tracing.failure import TraceFailure
from specjit._tracing.trace import Trace
from specjit._tracing.trials import Trials

Strategy = Callable[[Trials, TraceFailure | None], Trace | TraceFailure | None]
"""Gets the latest failure of those before it. It returns a trace to compile, that failure to run
eagerly, or None if it has nothing to offer. A TraceFailure that it raises goes to the next."""

STRATEGIES: tuple[Strategy, ...] = (
    as_traced.attempt,
    guards.attempt,
    literals.attempt,
    eager.attempt,
)

VERSION = 2
"""Raise this when the list can compile more. Older eager records are then tried once more."""


def choose(trials: Trials, strategies: Sequence[Strategy]) -> Trace | TraceFailure:
    """The first strategy's answer. Raises the last TraceFailure if none has one."""
    failure = None
    try:
        for strategy in strategies:
            try:
                outcome = strategy(trials, failure)
            except TraceFailure as caught:
                failure = caught
                continue
            if isinstance(outcome, Trace):
                trials.accept(outcome := loop_bounds.make_literal(trials, outcome))
            if outcome is not None:
                return outcome
        assert failure is not None
        raise failure
    finally:
        failure = outcome = None  # A failure's traceback leads back to this frame.
