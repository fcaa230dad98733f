"""The first strategy: the trace that `jax.jit` would make, with the literals known to be needed."""

from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.trace import Mode, Trace
from specjit._compiler.trace.trials import Trials
from specjit._ground.signatures.signature import WIDE_INT


def attempt(trials: Trials, earlier: TraceFailure | None) -> Trace | None:
    target = trials.target
    if not target.auto:
        return trials.attempt((), Mode.REFUSE if target.fallback else Mode.JIT)
    is_hopeless = trials.hint.guarded or trials.hint.converts
    return None if is_hopeless else trials.attempt(known_literals(trials), Mode.REFUSE)


def known_literals(trials: Trials) -> list[int]:
    kinds = trials.call.signature.leaves
    return [i for i in trials.scalars if i in trials.hint.literals or kinds[i] is WIDE_INT]
