"""Runs a call for comparison only: it donates nothing, prints nothing and changes nothing."""

import time
from collections.abc import Sequence
from typing import Any

import jax

from specjit._cache.miss.builder import Builder
from specjit._cache.miss.replay import replay
from specjit._compiler.trace.variants import TraceHint
from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import buffers, context, jaxprs, stages
from specjit._ground.observe import events
from specjit._ground.signatures.signature import Call


class NotRepeatableError(SpecjitError):
    """The result depends on a callback or an effect, which must not be repeated."""


def _only_reports(equation: Any) -> bool:
    return not equation.outvars and equation.primitive.name.endswith(("callback", "print"))


class UnpaddedRun:
    """Raises UntraceableError if the call cannot be traced."""

    def __init__(self, builder: Builder, call: Call, why: str) -> None:
        started, target = time.perf_counter(), builder.target(call)
        with context.constants_listed():
            trace = builder.trace(target, call, TraceHint(), undo=True)
        jaxpr, constants = jaxprs.open_trace(trace.traced)
        jaxpr = jaxprs.without_equations(jaxpr, _only_reports)
        if any(map(jaxprs.runs_python, jaxpr.eqns)):
            raise NotRepeatableError
        self.constants = [buffers.concrete_value(constant) for constant in constants]
        """The arrays that the function closes over."""
        self._call, self.spec = call, trace.spec
        run_trace = replay(jaxpr, [], trace.spec.guards)
        self._jitted = stages.fresh_jit(target.name, run_trace, **target.jit_options)
        builder.monitor.report(events.Compile(why, seconds=time.perf_counter() - started))

    def run(self, leaves: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """The result, and the new values of the call's NNX variables by position."""
        spec = self.spec
        with jax.debug_key_reuse(False):
            arrays = self._jitted(*constants, *(leaves[i] for i in spec.inputs))
        result, values = spec.outputs.build(arrays[: -1 if spec.guards else None], self._call)
        return result, dict(zip(spec.outputs.updated, values, strict=True))
