"""Lowers a trace, and gets its executable: from the store, from the first rank, or from XLA."""

import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax.stages import Lowered

from specjit._cache.miss import agreement
from specjit._cache.miss.replay import replay
from specjit._cache.store import code_cache
from specjit._cache.store.tiers import Tiers
from specjit._compiler.trace.trace import JitTarget, Trace, abstract_arrays, input_names
from specjit._ground.facts.checks import CHECKS
from specjit._ground.facts.recorder import Recorder
from specjit._ground.jax_api import cluster, jaxprs, serialization, stages, xla_compile
from specjit._ground.jax_api.trees import broadcast
from specjit._ground.jax_api.xla_compile import Request
from specjit._ground.objects.fingerprint import digest
from specjit._ground.objects.literals import freeze
from specjit._ground.observe import timeline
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


class CodeOrigin(NamedTuple):
    """Where an executable's machine code came from, and went."""

    name: str = ""
    """In the store, if it is there."""
    is_loaded: bool = False
    problem: str = ""
    """Why XLA could not hand it over."""
    seconds: float = 0.0
    """How long the compile took, whenever that was."""

    def after_miss(self, why: object) -> str:
        """For `explain`: what came of a call whose trace could not be skipped."""
        return f"{'traced, and its machine code loaded' if self.is_loaded else 'not loaded'}: {why}"


def compile_here(lowered: Lowered) -> Any:
    stages.own_constants(executable := lowered.compile())
    return executable


def compile_or_load(
    tiers: Tiers, lowered: Lowered, function: str, call: Call
) -> tuple[Any, CodeOrigin]:
    if serialization.partitioners(lowered):  # What they compute is in no key.
        problem = "its custom_partitioning rules run only while XLA compiles"
        return compile_here(lowered), CodeOrigin(problem=problem)
    origin = CodeOrigin(problem="JAX has no key for the program")

    def provide(request: Request) -> Any:
        nonlocal origin
        if request.key is None:
            return request.compile()
        executable, origin = _obtain(tiers, request, lowered, function, call)
        return executable

    stages.own_constants(compiled := xla_compile.compile_with(lowered, provide))
    return compiled, origin


def _obtain(
    tiers: Tiers, request: Request, lowered: Lowered, function: str, call: Call
) -> tuple[Any, CodeOrigin]:
    try:
        name = code_cache.name_for(request)
    except jax.errors.JaxRuntimeError as error:
        return request.compile(), CodeOrigin(problem=f"the devices cannot be identified ({error})")
    started = time.perf_counter()
    loaded, sharing = code_cache.load(tiers, name, request), None
    if (ranks := cluster.ranks_of(request.devices)) and name not in agreement.settled:
        agreement.settled.add(name)
        ballot = agreement.open_ballot(agreement.topic_of("code", function, call), ranks)
        if not agreement.held_by_all(ballot, ranks, ["code"] if loaded else []):
            loaded, sharing = None, agreement.sharing_for(ballot, ranks, lowered)
    if loaded:
        timeline.add_load(time.perf_counter() - started, loaded[1])
        return loaded[0], CodeOrigin(name, is_loaded=True, seconds=loaded[1])
    started, problem = time.perf_counter(), ""
    if code := sharing and sharing.receive():
        executable = request.load(code)
    else:
        executable, code = request.compile(), b""
        try:
            code = request.serialize(executable) if sharing or not tiers.read_only else b""
        except jax.errors.JaxRuntimeError as error:
            problem = str(error)
        if sharing:
            sharing.send(code)
    seconds = time.perf_counter() - started
    is_saved = code and code_cache.save(tiers, name, code, function, seconds)
    return executable, CodeOrigin(name if is_saved else "", problem=problem, seconds=seconds)
