"""From a trace to a lowered program, and from that to an executable."""

from typing import Any

import jax

from specjit._compile.replay import replay
from specjit._jax import jaxprs, serialization, stages
from specjit._jax.trees import broadcast
from specjit._keys.signature import Call
from specjit._tracing.trace import JitTarget, Trace, abstract_arrays, input_names


def _out_shardings(target: JitTarget, trace: Trace, call: Call) -> list[Any]:
    shapes = abstract_arrays(trace)
    result, _ = trace.spec.outputs.build(shapes, call)
    shardings = broadcast(target.out_shardings, result, "out_shardings")
    by_array = dict(zip(map(id, jax.tree.leaves(result)), shardings, strict=True))
    return [by_array.get(id(shape)) for shape in shapes] + [None] * bool(trace.spec.guards)


def restage(target: JitTarget, trace: Trace, call: Call) -> Any:
    """A jitted function that replays a trace, and holds no argument."""
    options = {**trace.input_options, **target.jit_options}
    if trace.spec.guards:  # A wrong guess must leave the buffers for the right path.
        del options["donate_argnums"]
    if target.out_shardings is not None:
        options["out_shardings"] = _out_shardings(target, trace, call)
    run = replay(*jaxprs.open_trace(trace.traced), trace.spec.guards)
    names = target.function, input_names(call, trace.spec.inputs)
    return stages.fresh_jit(target.name, run, names, **options)


def lower(target: JitTarget, trace: Trace, call: Call) -> Any:
    if not trace.spec.guards and target.out_shardings is None:
        return trace.traced.lower()
    return restage(target, trace, call).lower(*(call.leaves[i] for i in trace.spec.inputs))


def compile_lowered(lowered: Any, for_store: bool) -> Any:
    executable = serialization.compile_afresh(lowered) if for_store else lowered.compile()
    stages.own_constants(executable)
    return executable
