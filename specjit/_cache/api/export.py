"""Joins all the paths of a guarded function into one program, which `jax.export` can carry."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from specjit._cache.dispatch.paths import BUDGET
from specjit._cache.miss.builder import Builder, UntraceableError
from specjit._cache.miss.replay import replay
from specjit._compiler.trace.trace import JitTarget, Trace, abstract_arrays
from specjit._compiler.trace.variants import TraceHint
from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import jaxprs
from specjit._ground.signatures.signature import Call


def _shape_of(trace: Trace) -> Any:
    arrays = [(array.shape, array.dtype) for array in abstract_arrays(trace)]
    return trace.spec.inputs, trace.spec.outputs, arrays


def _traces(builder: Builder, target: JitTarget, call: Call, first: Trace) -> list[Trace]:
    """Raises ValueError with the reason why the paths cannot be joined."""
    if first.spec.is_rewritten and not first.spec.guards:  # The device may take Python's decisions.
        with contextlib.suppress(UntraceableError):
            trace = builder.trace(target, call, TraceHint(first.spec.literals, converts=True), [])
            if not trace.spec.guards and _shape_of(trace) == _shape_of(first):
                return [trace]
    traces: list[Trace] = []
    pending: list[list[bool]] = [[]]
    while pending:
        if len(traces) == BUDGET:
            raise ValueError(f"it has more than {BUDGET} paths")
        forced = pending.pop()
        try:
            trace = builder.trace(target, call, TraceHint(first.spec.literals, True), forced)
        except UntraceableError as error:
            raise ValueError(f"one path gives {error.failure.cause}") from None
        if not all(guard.is_bool for guard in trace.spec.guards):
            raise ValueError("it takes an int from a value")
        if _shape_of(trace) != _shape_of(first):
            raise ValueError("its paths differ in their results' shapes, or in their literals")
        taken = [bool(guard.value) for guard in trace.spec.guards]
        pending += [[*taken[:i], not taken[i]] for i in range(len(forced), len(taken))]
        traces.append(trace)
    return traces


def join(builder: Builder, target: JitTarget, call: Call, first: Trace) -> Callable[..., Any]:
    """A function from the inputs of `first` to the arrays of whichever path they take."""
    try:
        traces = _traces(builder, target, call, first)
    except ValueError as error:
        raise SpecjitError(
            f"{target.name} branches on values and cannot be exported, since {error}. "
            "Write the branches with jax.lax control flow."
        ) from None

    def run(traces: Sequence[Trace], inputs: Sequence[Any]) -> list[Any]:
        guards = traces[0].spec.guards
        arrays = replay(*jaxprs.open_trace(traces[0].traced), guards)(*inputs)
        if not guards:
            return arrays
        is_right = (arrays.pop() == jnp.array([guard.value for guard in guards])).all()
        if len(traces) == 1:
            return arrays
        return jax.lax.cond(is_right, lambda: arrays, lambda: run(traces[1:], inputs))  # type: ignore[no-any-return]

    return lambda *inputs: run(traces, inputs)
