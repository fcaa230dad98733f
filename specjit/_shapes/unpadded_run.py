"""Runs a call for comparison only: it donates nothing, prints nothing and changes nothing."""

import time
from collections.abc import Sequence
from typing import Any

import jax

from specjit._compile import replay as gating
from specjit._errors import SpecjitError
from specjit._jax import jax_private
from specjit._keys.signature import Call
from specjit._strategies.builder import Builder
from specjit._strategies.search import Lesson
from specjit._tracing.concretize import runs_python
from specjit._tracing.trace import fresh_jit


class NotRehearsableError(SpecjitError):
    """The result depends on a callback or an effect, which must not be repeated."""


def _only_reports(equation: Any) -> bool:
    return not equation.outvars and equation.primitive.name.endswith(("callback", "print"))


class Rehearsal:
    """Raises TraceFailure if the call cannot be traced."""

    def __init__(self, builder: Builder, call: Call, why: str) -> None:
        started, subject = time.perf_counter(), builder.subject(call)
        with jax_private.constants_as_inputs():
            trace = builder.compiler.trace(subject, call, Lesson(), keep_writes=lambda _: False)
        jaxpr, constants = jax_private.open_trace(trace.traced)
        jaxpr = jax_private.without_equations(jaxpr, _only_reports)
        if any(map(runs_python, jaxpr.eqns)):
            raise NotRehearsableError
        self.constants = [jax_private.concrete_value(constant) for constant in constants]
        """The arrays that the function closes over."""
        self._call, self._recipe = call, trace.recipe
        replay = gating.replay(jaxpr, [], trace.recipe.guards)
        self._jitted = fresh_jit(subject.name, replay, **subject.jit_options)
        builder.compiler.counters.compiled(time.perf_counter() - started, why)

    def run(self, leaves: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """The result, and the new values of the call's NNX variables by position."""
        recipe = self._recipe
        with jax.debug_key_reuse(False):
            arrays = self._jitted(*constants, *(leaves[i] for i in recipe.inputs))
        result, values = recipe.outputs.build(arrays[: -1 if recipe.guards else None], self._call)
        return result, dict(zip(recipe.outputs.updated, values, strict=True))
