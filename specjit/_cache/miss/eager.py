"""The last strategy: the plain call."""

import jax

from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.outputs import LiteralHoldsTracerError
from specjit._compiler.trace.trials import Trials
from specjit._ground.jax_api import context


def attempt(trials: Trials, earlier: TraceFailure | None) -> TraceFailure | None:
    """Accepts the failure. Only the plain call can tell whether it is in fact the user's bug."""
    call = trials.call
    if earlier is None:
        return None
    if call.lengths:  # It becomes `PerShape`.
        return earlier
    # Under an outer jit, the plain call is compiled as a part of that program.
    is_inlined = isinstance(earlier.error, LiteralHoldsTracerError) and context.is_staging()
    if not (trials.target.fallback or is_inlined):
        return None
    has_values = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves)
    return earlier if not call.abstract or (has_values and earlier.is_refusal()) else None
