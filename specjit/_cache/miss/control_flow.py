"""Turns Python's loops and branches into `lax` control flow. What it leaves gets guards.

The function is rewritten only once a trace meets a decision on arrays. So this strategy stands
around the two that trace: `allow` comes before them, and `give_up` after.
"""

from specjit._cache.miss import guards, literals
from specjit._compiler.trace.concretize import MAX_DECISIONS
from specjit._compiler.trace.converting import Converting
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.trace import Trace
from specjit._compiler.trace.trials import Trials
from specjit._ground.jax_api.features import GUARDS, LOOPS


def allow(trials: Trials, earlier: TraceFailure | None) -> None:
    # Forced answers go by their order, which must be the same on every path.
    may_convert = trials.hint.converts or not trials.is_forced
    may_convert &= not trials.target.has_buckets
    if trials.target.auto and may_convert and GUARDS.is_on() and LOOPS.is_on():
        is_needed = earlier.decides_on_arrays if earlier else trials.hint.converts
        trials.converting = Converting.YES if is_needed else Converting.WHEN_NEEDED


def give_up(trials: Trials, earlier: TraceFailure | None) -> Trace | None:
    """The rewritten function failed, perhaps on a value that a guard would have given it."""
    if trials.converting is not Converting.YES or earlier is None or earlier.is_final:
        return None
    if len(earlier.guards) + len(earlier.host.guards) >= MAX_DECISIONS:
        return None  # The plain function takes no fewer.
    if all(note.reason for note in earlier.notes) and earlier.is_raised_by_hand():
        return None  # Nothing was converted, so the plain function would fail alike.
    trials.stop_converting(earlier)
    try:
        return guards.attempt(trials, None)
    except TraceFailure as failure:
        if trace := literals.attempt(trials, failure):
            return trace
        raise
