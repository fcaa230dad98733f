"""Lowers a trace, and tells when two lowered programs can share one executable."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.stages import Lowered

from specjit._cache.miss.replay import replay
from specjit._compiler.trace.trace import JitTarget, Trace, abstract_arrays, input_names
from specjit._ground.facts.checks import CHECKS
from specjit._ground.facts.recorder import Recorder
from specjit._ground.jax_api import jaxprs, serialization
from specjit._ground.jax_api.trees import broadcast
from specjit._ground.objects.fingerprint import digest
from specjit._ground.objects.literals import freeze
from specjit._ground.signatures.signature import Call

_MAX_COMPARED_BYTES = 16 << 20


def _out_shardings(target: JitTarget, trace: Trace, call: Call) -> list[Any]:
    shapes = abstract_arrays(trace)
    result, _ = trace.spec.epilogue.build(shapes, call, trace.spec.prologue.run(call) or ())
    shardings = broadcast(target.options.out_shardings, result, "out_shardings")
    by_array = dict(zip(map(id, jax.tree.leaves(result)), shardings, strict=True))
    wanted = [by_array.get(id(shape)) for shape in shapes]
    return [*wanted, None] if trace.spec.guards else wanted


def restage(target: JitTarget, trace: Trace, call: Call) -> Any:
    """A jitted function that replays a trace, and holds no argument."""
    options = dict(trace.input_options)
    if trace.spec.guards:  # A wrong guess must leave the buffers for the right path.
        del options["donate_argnums"]
    if target.options.out_shardings is not None:
        options["out_shardings"] = _out_shardings(target, trace, call)
    run = replay(*jaxprs.open_trace(trace.traced), trace.spec.guards)
    return target.jit(run, input_names(call, trace.spec), **options)


def lower(target: JitTarget, trace: Trace, call: Call, recorder: Recorder | None = None) -> Any:
    """The `recorder` of the trace goes on to hear of the code that runs only now."""
    traced = trace.traced
    if trace.spec.guards or target.options.out_shardings is not None:
        traced = restage(target, trace, call).trace(*trace.spec.arguments(call))
    if recorder is None:
        return traced.lower()
    with recorder.watching_later():
        lowered = traced.lower()
        if partitioners := serialization.partitioners(lowered):
            recorder.will_run_unseen(partitioners)
    return lowered


def lowered_key(lowered: Lowered, trace: Trace, call: Call) -> Hashable | None:
    """Equal for two traces only if one executable does for both. None if that is hard to tell."""
    jaxpr, constants = trace.traced.jaxpr, jaxprs.all_constants(trace.traced)
    is_large = sum(getattr(constant, "nbytes", 0) for constant in constants) > _MAX_COMPARED_BYTES
    runs_python = serialization.has_callbacks(lowered) or serialization.partitioners(lowered)
    if is_large or jaxpr.effects or runs_python:
        return None
    text, hoisted = serialization.program_text(lowered)
    lifted = [CHECKS["input"].expect(source.read(call.roots)) for source in trace.spec.lifted]
    lifted += jaxpr.in_avals
    inputs = (
        trace.spec.inputs,
        *lifted,
        call.signature._replace(statics=(), tree=None, leaves=(), hosts=()),
    )
    avals = tuple(call.signature.leaves[i] for i in trace.spec.inputs)
    results = tuple((out.shape, out.dtype, out.weak_type) for out in trace.traced.out_info)
    return digest(text), freeze(hoisted), inputs, avals, results
