"""A call of a `jax.jit` function, as the `Call` that facts and stored keys are made from."""

from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import jax

from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import buffers, context
from specjit._ground.jax_api.jit_calls import JitCall
from specjit._ground.signatures.signature import Call, Level, ParameterMap, Signature, key_statics


class _Parameters(NamedTuple):
    """As much of a `ParameterMap` as keys need. JAX itself binds and runs the call."""

    function: Any
    static_names: tuple[str, ...]
    dynamic_names: tuple[str, ...]
    dynamic_state: bool = False


def as_call(jit_call: JitCall) -> Call:
    arguments = jit_call.named_arguments()
    statics = {name: value for name, value, is_static in arguments if is_static}
    dynamics = {name: value for name, value, is_static in arguments if not is_static}
    leaves, tree = jax.tree.flatten(tuple(dynamics.values()))
    kinds = [*map(buffers.aval_and_placement, leaves)]
    if len(statics) + len(dynamics) != len(arguments) or kinds != [
        *map(buffers.aval_and_placement, jit_call.leaves)
    ]:
        raise SpecjitError("JAX flattens its arguments in a way of its own")
    keys: tuple[Hashable, ...] = key_statics(tuple(statics.values()))
    avals, placements = zip(*kinds, strict=True) if kinds else ((), ())
    signature = Signature(
        keys, tree, avals, placements, (), Level.TOP, False, context.trace_context()
    )
    parameters = cast(ParameterMap, _Parameters(jit_call.function, (*statics,), (*dynamics,)))
    return Call(
        parameters, (*statics.values(),), (*dynamics.values(),), leaves, [], signature, False
    )
