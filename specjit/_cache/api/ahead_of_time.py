"""`jax.jit`'s ahead-of-time methods: `trace`, `lower` and `eval_shape`, and `jax.export`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjit._cache.dispatch.binder import Binder
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.dispatch.paths import BUDGET
from specjit._cache.miss.builder import Builder, UntraceableError
from specjit._cache.miss.lowering import restage
from specjit._cache.miss.replay import replay
from specjit._compiler.trace.trace import JitTarget, ProgramSpec, Trace, abstract_arrays, leaf_names
from specjit._compiler.trace.variants import TraceHint
from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import jaxprs, stages, trees
from specjit._ground.objects.literals import freeze
from specjit._ground.reasons import Reason
from specjit._ground.signatures import variables
from specjit._ground.signatures.signature import Call

Arguments = dict[Any, Any]
"""A call's arguments by position or keyword."""


class Marker:
    """Takes a leaf's place, to show where binding puts it."""

    def __init__(self, leaf: object) -> None:
        self.leaf = leaf
        self.position = -1


def is_baked_in(value: object) -> bool:
    return isinstance(value, Marker) and value.position < 0


def split(arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple(value for key, value in arguments.items() if isinstance(key, int))
    return positional, {key: value for key, value in arguments.items() if isinstance(key, str)}


class Spelling(NamedTuple):
    """The arguments that a program was lowered with."""

    given: Arguments
    marked: Arguments
    """Without the statics, and with a `Marker` for each leaf."""
    kept: Arguments
    """The same without the literals: what the program itself takes."""


def other_path(name: str) -> str:
    return f"{name} was lowered for another path than this call takes."


class CompiledCall:
    """Calls the compiled program with all the arguments, all but the statics, or only its own."""

    def __init__(self, name: str, spec: ProgramSpec, call: Call, spelling: Spelling) -> None:
        spelled, marked, kept = spelling
        self._name, self._spec = name, spec
        self._forms = [list(kept), list(marked), list(spelled)]
        self._statics = {key: freeze(spelled[key]) for key in spelled if key not in marked}
        self._literals = {}
        for key, tree in marked.items():
            markers, structure = trees.flatten(tree)
            baked = {i: freeze(m.leaf) for i, m in enumerate(markers) if is_baked_in(m)}
            if baked:
                self._literals[key] = structure, baked
        self._positions = [marker.position for marker in jax.tree.leaves(split(kept))]
        self._numbers = {i: call.leaves[i] for i, _ in self._spec.prologue.given}
        given = variables.flatten(split({key: spelled[key] for key in kept}))[2]
        self._aliases = variables.aliases(given)
        places = {id(variable): place for place, variable in enumerate(given)}
        updated = [call.variables[position] for position in self._spec.epilogue.updated]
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
        if self._spec.prologue:
            leaves = dict(zip(self._positions, jax.tree.leaves((args, kwargs)), strict=False))
            numbers = [leaves.get(i, lowered) for i, lowered in self._numbers.items()]
            if self._spec.prologue.run_on(jax.device_get(numbers)) is None:
                raise jax.errors.JaxRuntimeError(other_path(self._name))
        if not self._updated:
            return execute(*args, **kwargs)
        given = variables.flatten((args, kwargs))[2]
        if variables.aliases(given) != self._aliases:
            raise TypeError(f"{self._name} was lowered for variables that are shared differently.")
        result, values = execute(*args, **kwargs)
        variables.write_back((given[place] for place in self._updated), values)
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
                # Updates must reach the caller's own NNX variables, not copies.
                given[key] = variables.replace(
                    structure.unflatten(own), variables.flatten(value)[2]
                )
        return split({key: given[key] for key in self._forms[0]})

    def _require(self, expected: object, value: object, key: int | str) -> None:
        if freeze(value) != expected:
            raise TypeError(
                f"{self._name} was lowered for another value than {value!r} in its argument "
                f"{key}, and has that value built in. Lower it again."
            )


def _trace(builder: Builder, call: Call) -> tuple[JitTarget, Trace]:
    target = builder.target(call)._replace(is_handed_out=True)
    try:
        trace = builder.trace(target, call, TraceHint())
    except UntraceableError as error:
        raise error.failure.ahead_of_time(call, builder.name) from None
    if trace.spec.epilogue.cuts:
        raise SpecjitError(f"{builder.name} cannot be compiled ahead: {Reason.DATA_DEPENDENT()}.")
    return target, trace


def eval_shape(builder: Builder, call: Call) -> Any:
    target, trace = _trace(builder, call)
    arrays = abstract_arrays(trace)
    if target.options.out_shardings is not None:
        inputs = (call.leaves[i] for i in trace.spec.inputs)
        arrays = restage(target, trace, call).eval_shape(*inputs)[: len(arrays)]
    return trace.spec.epilogue.build(arrays, call, ())[0]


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

        has_paths = spec.guards or spec.prologue.guards
        caller = CompiledCall(target.name, spec, call, self._spelling)
        return stages.with_caller(self._stage(one_path), caller, for_export if has_paths else None)

    def _stage(self, run: Callable[..., list[Any]]) -> Any:
        target, spec, call = self._target, self._trace.spec, self._call
        markers = split(self._kept)
        positions = [marker.position for marker in jax.tree.leaves(markers)]
        # Only arrays can come out of a program.
        gaps = tuple((at, None) for at, _ in (*spec.epilogue.constants, *spec.epilogue.borrowed))
        epilogue = dataclasses.replace(spec.epilogue, constants=gaps, borrowed=())

        def staged(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(positions, jax.tree.leaves((args, kwargs)), strict=True))
            arrays = run(*(given.get(i, call.leaves[i]) for i in spec.inputs))
            result, values = epilogue.build(arrays, call, ())
            return (result, values) if epilogue.updated else result

        options: dict[str, Any] = {}
        if not spec.guards:
            keys = [key for key in self._kept if self._parameters.is_donated(key, self._count)]
            options["donate_argnums"] = [list(self._kept).index(k) for k in keys if type(k) is int]
            options["donate_argnames"] = [key for key in keys if type(key) is str]
        if (shardings := self._parameters.in_shardings(call.dynamics)) is not None:
            options["in_shardings"] = jax.tree.map(lambda m: shardings[m.position], markers[0])
        if (wanted := target.options.out_shardings) is not None:
            options["out_shardings"] = (wanted, None) if epilogue.updated else wanted
        args, kwargs = jax.tree.map(lambda marker: marker.leaf, markers)
        return target.jit(staged, leaf_names(call, positions), **options).trace(*args, **kwargs)


def _shape_of(trace: Trace) -> Any:
    arrays = [(array.shape, array.dtype) for array in abstract_arrays(trace)]
    return trace.spec.inputs, trace.spec.epilogue, arrays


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
