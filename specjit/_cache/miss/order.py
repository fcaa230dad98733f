"""The strategies, in the order that they are tried."""

import contextlib
from collections.abc import Callable, Sequence

from specjit._cache.miss import as_traced, control_flow, eager, guards, literals, loop_bounds
from specjit._cache.miss.variants import hint_for_record
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.trace import Trace
from specjit._compiler.trace.trials import Trials

Strategy = Callable[[Trials, TraceFailure | None], Trace | TraceFailure | None]
"""Gets the latest failure of those before it. It returns a trace to compile, that failure to run
eagerly, or None if it has nothing to offer. A TraceFailure that it raises goes to the next."""

STRATEGIES: tuple[Strategy, ...] = (
    as_traced.attempt,
    control_flow.allow,
    guards.attempt,
    literals.attempt,
    control_flow.give_up,
    eager.attempt,
)

VERSION = 4
"""Raise this when the list can compile more. Older eager records are then tried once more."""


def choose(trials: Trials, strategies: Sequence[Strategy]) -> Trace | TraceFailure:
    """The first strategy's answer. Raises the last TraceFailure if none has one."""
    if (hint := trials.hint).path is not None:
        with contextlib.suppress(TraceFailure):
            outcome = _first_answer(trials, strategies)
            if isinstance(outcome, Trace) and hint_for_record(outcome.spec, trials.call) == hint:
                return outcome
        trials.hint = hint.for_another_path()
    return _first_answer(trials, strategies)


def _first_answer(trials: Trials, strategies: Sequence[Strategy]) -> Trace | TraceFailure:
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
