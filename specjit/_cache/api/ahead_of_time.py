"""`jax.jit`'s ahead-of-time methods: `trace`, `lower` and `eval_shape`, and `jax.export`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from specjit._cache.api.compiled_call import (
    Arguments,
    CompiledCall,
    Marker,
    Spelling,
    is_baked_in,
    other_path,
    split,
)
from specjit._cache.dispatch.binder import Binder
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.dispatch.paths import BUDGET
from specjit._cache.miss.builder import Builder, UntraceableError
from specjit._cache.miss.lowering import restage
from specjit._cache.miss.replay import replay
from specjit._compiler.trace.trace import JitTarget, Trace, abstract_arrays, leaf_names
from specjit._compiler.trace.variants import TraceHint
from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import jaxprs, stages
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import Call


def _trace(builder: Builder, call: Call) -> tuple[JitTarget, Trace]:
    target = builder.target(call)._replace(is_handed_out=True)
    try:
        trace = builder.trace(target, call, TraceHint())
    except UntraceableError as error:
        raise error.failure.ahead_of_time(call, builder.name) from None
    if trace.spec.outputs.cuts:
        raise SpecjitError(f"{builder.name} cannot be compiled ahead: {Reason.DATA_DEPENDENT()}.")
    return target, trace


def eval_shape(builder: Builder, call: Call) -> Any:
    target, trace = _trace(builder, call)
    arrays = abstract_arrays(trace)
    if target.options.out_shardings is not None:
        inputs = (call.leaves[i] for i in trace.spec.inputs)
        arrays = restage(target, trace, call).eval_shape(*inputs)[: len(arrays)]
    return trace.spec.outputs.build(arrays, call)[0]


class AheadOfTime:
    """A program that takes the arguments as they were spelled, without statics and literals."""

    def __init__(
        self, builder: Builder, parameters: Parameters, bind: Binder, call: Call, spelled: Arguments
    ) -> None:
        self._target, self._trace = _trace(builder, call)
        self._builder, self._parameters, self._call = builder, parameters, call
        self._count = len(split(spelled)[0])
        dynamic = [key for key in spelled if not parameters.is_static(key, self._count)]
        marked = spelled | {key: jax.tree.map(Marker, spelled[key]) for key in dynamic}
        args, kwargs = split(marked)
        # A Bucket's length is None here, and a leaf in the call.
        bound = zip(bind(*args, **kwargs)[1], call.dynamics, strict=True)
        leaves = jax.tree.leaves([actual if own is None else own for own, actual in bound])
        for position in self._trace.spec.inputs:
            if isinstance(leaves[position], Marker):
                leaves[position].position = position
        self._kept = {
            key: jax.tree.map(lambda marker: None if is_baked_in(marker) else marker, marked[key])
            for key in dynamic
            if not is_baked_in(marked[key])
        }
        self._spelling = Spelling(spelled, {key: marked[key] for key in dynamic}, self._kept)

    def traced(self) -> Any:
        target, spec, call = self._target, self._trace.spec, self._call
        run_trace = replay(*jaxprs.open_trace(self._trace.traced), spec.guards)

        def check(observed: Any) -> None:
            if observed.tolist() != [guard.value for guard in spec.guards]:
                raise SpecjitError(other_path(target.name))

        def one_path(*inputs: Any) -> list[Any]:
            arrays = run_trace(*inputs)
            if spec.guards:
                jax.debug.callback(check, arrays.pop())
            return arrays

        def for_export() -> Any:
            return self._stage(_join_paths(self._builder, target, call, self._trace))

        has_paths = spec.guards or spec.host.guards
        caller = CompiledCall(target.name, spec, call, self._spelling)
        return stages.with_caller(self._stage(one_path), caller, for_export if has_paths else None)

    def _stage(self, run: Callable[..., list[Any]]) -> Any:
        target, spec, call = self._target, self._trace.spec, self._call
        markers = split(self._kept)
        positions = [marker.position for marker in jax.tree.leaves(markers)]
        # Only arrays can come out of a program.
        outputs = spec.outputs
        gaps = sorted((at, None) for at, _ in (*outputs.constants, *outputs.borrowed))

        def staged(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(positions, jax.tree.leaves((args, kwargs)), strict=True))
            return outputs.fill(run(*(given.get(i, call.leaves[i]) for i in spec.inputs)), gaps)

        options: dict[str, Any] = {}
        if not spec.guards:
            keys = [key for key in self._kept if self._parameters.is_donated(key, self._count)]
            options["donate_argnums"] = [list(self._kept).index(k) for k in keys if type(k) is int]
            options["donate_argnames"] = [key for key in keys if type(key) is str]
        if (shardings := self._parameters.in_shardings(call.dynamics)) is not None:
            options["in_shardings"] = jax.tree.map(lambda m: shardings[m.position], markers[0])
        if target.options.out_shardings is not None:
            whole = (
                (target.options.out_shardings, None)
                if outputs.updated
                else target.options.out_shardings
            )
            options["out_shardings"] = whole
        args, kwargs = jax.tree.map(lambda marker: marker.leaf, markers)
        return target.jit(staged, leaf_names(call, positions), **options).trace(*args, **kwargs)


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


def _join_paths(
    builder: Builder, target: JitTarget, call: Call, first: Trace
) -> Callable[..., Any]:
    """A function from the inputs of `first` to the arrays of whichever path they take."""
    try:
        traces = _traces(builder, target, call, first)
    except ValueError as error:
        raise SpecjitError(
            f"{target.name} branches on values and cannot be exported, since {error}. "
            "Write the branches with jax.lax control flow."
        ) from None

    def run(traces: Sequence[Trace], inputs: Sequence[object]) -> list[Any]:
        guards = traces[0].spec.guards
        arrays = replay(*jaxprs.open_trace(traces[0].traced), guards)(*inputs)
        if not guards:
            return arrays
        is_right = (arrays.pop() == jnp.array([guard.value for guard in guards])).all()
        if len(traces) == 1:
            return arrays
        return jax.lax.cond(is_right, lambda: arrays, lambda: run(traces[1:], inputs))  # type: ignore[no-any-return]

    return lambda *inputs: run(traces, inputs)
