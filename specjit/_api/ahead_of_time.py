"""`jax.jit`'s ahead-of-time methods: `trace`, `lower` and `eval_shape`."""

from collections.abc import Callable
from typing import Any

import jax

from specjit._api import export
from specjit._compile.lowering import restage
from specjit._compile.replay import replay
from specjit._dispatch.binder import Binder
from specjit._dispatch.parameters import Parameters
from specjit._errors import SpecjitError
from specjit._jax import jaxprs, stages, trees
from specjit._keys import variables
from specjit._keys.literals import freeze
from specjit._keys.signature import Call
from specjit._strategies.builder import Builder
from specjit._tracing.failure import TraceFailure
from specjit._tracing.trace import JitTarget, Trace, abstract_arrays
from specjit._tracing.trials import TraceHint

Arguments = dict[Any, Any]
"""A call's arguments by position or keyword."""


class _Marker:
    """Takes a leaf's place, to show where binding puts it."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf
        self.position = -1


def _is_baked_in(value: Any) -> bool:
    return isinstance(value, _Marker) and value.position < 0


def _split(arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple(value for key, value in arguments.items() if isinstance(key, int))
    return positional, {key: value for key, value in arguments.items() if isinstance(key, str)}


def _trace(builder: Builder, call: Call) -> tuple[JitTarget, Trace]:
    target = builder.target(call)
    try:
        return target, builder.pipeline.trace(target, call, TraceHint())
    except TraceFailure as failure:
        raise failure.ahead_of_time(call, builder.name) from None


def eval_shape(builder: Builder, call: Call) -> Any:
    target, trace = _trace(builder, call)
    arrays = abstract_arrays(trace)
    if target.out_shardings is not None:
        inputs = (call.leaves[i] for i in trace.spec.inputs)
        arrays = restage(target, trace, call).eval_shape(*inputs)[: len(arrays)]
    return trace.spec.outputs.build(arrays, call)[0]


class AheadOfTime:
    """A program that takes the arguments as they were spelled, without statics and literals."""

    def __init__(
        self, builder: Builder, parameters: Parameters, bind: Binder, call: Call, spelled: Arguments
    ) -> None:
        self._target, self._trace = _trace(builder, call)
        self._pipeline, self._parameters, self._call = builder.pipeline, parameters, call
        self._count = len(_split(spelled)[0])
        dynamic = [key for key in spelled if not parameters.is_static(key, self._count)]
        marked = spelled | {key: jax.tree.map(_Marker, spelled[key]) for key in dynamic}
        args, kwargs = _split(marked)
        # A Bucket's length is None here, and a leaf in the call.
        bound = zip(bind(*args, **kwargs)[1], call.dynamics, strict=True)
        leaves = jax.tree.leaves([actual if own is None else own for own, actual in bound])
        for position in self._trace.spec.inputs:
            if isinstance(leaves[position], _Marker):
                leaves[position].position = position
        self._marked = {key: marked[key] for key in dynamic}
        self._kept = {
            key: jax.tree.map(lambda marker: None if _is_baked_in(marker) else marker, marked[key])
            for key in dynamic
            if not _is_baked_in(marked[key])
        }
        self._spelled = spelled

    def traced(self) -> Any:
        target, spec, call = self._target, self._trace.spec, self._call
        run_trace = replay(*jaxprs.open_trace(self._trace.traced), spec.guards)
        other_path = f"{target.name} was lowered for another path than this call takes."

        def check(observed: Any) -> None:
            if observed.tolist() != [guard.value for guard in spec.guards]:
                raise SpecjitError(other_path)

        def one_path(*inputs: Any) -> list[Any]:
            arrays = run_trace(*inputs)
            if spec.guards:
                jax.debug.callback(check, arrays.pop())
            return arrays

        def for_export() -> Any:
            return self._stage(export.join(self._pipeline, target, call, self._trace))

        has_paths = spec.guards or spec.host.guards
        caller = _Caller(self, other_path)
        return stages.with_caller(self._stage(one_path), caller, for_export if has_paths else None)

    def _stage(self, run: Callable[..., list[Any]]) -> Any:
        target, spec, call = self._target, self._trace.spec, self._call
        markers = _split(self._kept)
        positions = [marker.position for marker in jax.tree.leaves(markers)]
        # Only arrays can come out of a program.
        outputs = spec.outputs
        gaps = sorted((at, None) for at, _ in (*outputs.constants, *outputs.borrowed))

        def staged(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(positions, jax.tree.leaves((args, kwargs)), strict=True))
            return outputs.fill(run(*(given.get(i, call.leaves[i]) for i in spec.inputs)), gaps)

        options = dict(target.jit_options)
        if not spec.guards:
            keys = [key for key in self._kept if self._parameters.is_donated(key, self._count)]
            options["donate_argnums"] = [list(self._kept).index(k) for k in keys if type(k) is int]
            options["donate_argnames"] = [key for key in keys if type(key) is str]
        if (shardings := self._parameters.in_shardings(call.dynamics)) is not None:
            options["in_shardings"] = jax.tree.map(lambda m: shardings[m.position], markers[0])
        if target.out_shardings is not None:
            whole = (target.out_shardings, None) if outputs.updated else target.out_shardings
            options["out_shardings"] = whole
        names = call.leaf_names()
        named_after = target.function, [names[position] for position in positions]
        args, kwargs = jax.tree.map(lambda marker: marker.leaf, markers)
        return stages.fresh_jit(target.name, staged, named_after, **options).trace(*args, **kwargs)


class _Caller:
    """Calls the compiled program with all the arguments, all but the statics, or only its own."""

    def __init__(self, lowered: AheadOfTime, other_path: str) -> None:
        spelled, marked, call = lowered._spelled, lowered._marked, lowered._call
        self._name, self._other_path = lowered._target.name, other_path
        self._spec = lowered._trace.spec
        self._forms = [list(lowered._kept), list(marked), list(spelled)]
        self._statics = {key: freeze(spelled[key]) for key in spelled if key not in marked}
        self._literals = {}
        for key, tree in marked.items():
            markers, structure = trees.flatten(tree)
            baked = {i: freeze(m.leaf) for i, m in enumerate(markers) if _is_baked_in(m)}
            if baked:
                self._literals[key] = structure, baked
        self._positions = [marker.position for marker in jax.tree.leaves(_split(lowered._kept))]
        self._numbers = {i: call.leaves[i] for i in self._spec.host.numbers}
        given = variables.flatten(_split({key: spelled[key] for key in lowered._kept}))[2]
        self._aliases = variables.aliases(given)
        places = {id(variable): place for place, variable in enumerate(given)}
        updated = [call.variables[position] for position in self._spec.outputs.updated]
        if not all(id(variable) in places for variable in updated):
            raise SpecjitError(
                f"{self._name} updates NNX variables that are not in its arguments, which a "
                "lowered program cannot write back. Pass the module as an argument."
            )
        self._updated = [places[id(variable)] for variable in updated]

    def __call__(self, execute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for form in self._forms if self._statics or self._literals else ():
            positions = [key for key in form if isinstance(key, int)]
            if len(positions) == len(args) and kwargs.keys() == {*form} - {*positions}:
                args, kwargs = self._own_arguments(dict(zip(positions, args, strict=True)) | kwargs)
                break
        if self._spec.host.lines:
            leaves = dict(zip(self._positions, jax.tree.leaves((args, kwargs)), strict=False))
            numbers = {i: leaves.get(i, lowered) for i, lowered in self._numbers.items()}
            on_host = {i: jax.device_get(number) for i, number in numbers.items()}
            if not self._spec.host.function()(on_host):  # type: ignore[arg-type]
                raise jax.errors.JaxRuntimeError(self._other_path)
        if not self._updated:
            return execute(*args, **kwargs)
        given = variables.flatten((args, kwargs))[2]
        if variables.aliases(given) != self._aliases:
            raise TypeError(f"{self._name} was lowered for variables that are shared differently.")
        result, values = execute(*args, **kwargs)
        for place, value in zip(self._updated, values, strict=True):
            given[place].set_raw_value(value)
        return result

    def _own_arguments(self, given: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for key, value in given.items():
            if key in self._statics:
                self._require(self._statics[key], value, key)
            elif key in self._literals:
                structure, baked = self._literals[key]
                leaves = structure.flatten_up_to(value)
                for i, expected in baked.items():
                    if leaves[i] is not None:
                        self._require(expected, leaves[i], key)
                own = [None if i in baked else leaf for i, leaf in enumerate(leaves)]
                given[key] = _with_variables_of(value, structure.unflatten(own))
        return _split({key: given[key] for key in self._forms[0]})

    def _require(self, expected: Any, value: Any, key: int | str) -> None:
        if freeze(value) != expected:
            raise TypeError(
                f"{self._name} was lowered for another value than {value!r} in its argument "
                f"{key}, and has that value built in. Lower it again."
            )


def _with_variables_of(original: Any, copy: Any) -> Any:
    """Put the caller's own NNX variables in a copy of their tree, so that updates reach them."""
    own = iter(variables.flatten(original)[2])
    is_variable = variables.is_variable
    return jax.tree.map(lambda x: next(own) if is_variable(x) else x, copy, is_leaf=is_variable)
