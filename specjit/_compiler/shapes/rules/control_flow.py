"""Loops and branches. Their bodies run by the same rules, and never on a row of padding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.table import Kind, Operation, rule, unordered
from specjit._ground.jax_api import jaxprs
from specjit._ground.jax_api.dimensions import is_symbolic


@rule("cond", unordered, Kind.KEEPS_APART)
def _cond(op: Operation, index: Any, *operands: Any) -> Any:
    branches = [functools.partial(op.call, branch, operands) for branch in op.params["branches"]]
    if (platforms := op.params.get("branches_platforms")) is None:
        return lax.switch(index, branches)
    pairs = zip(platforms, branches, strict=True)
    by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
    return lax.platform_dependent(**by_name)


@rule("while", unordered, Kind.KEEPS_APART)
def _while(op: Operation, *operands: Any) -> Any:
    first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
    batch = op.params["cond_jaxpr"].out_avals[0].shape

    def goes_on(carry: list[Any]) -> Any:
        return op.mask(op.call(op.params["cond_jaxpr"], [*operands[:first], *carry])[0], batch, 0)

    def step(carry: list[Any]) -> list[Any]:
        results = op.call(op.params["body_jaxpr"], [*operands[first:second], *carry])
        if not batch:
            return results
        # Under `vmap` the loop goes on while any row does, and the other rows keep their values.
        running, axes = goes_on(carry), range(len(batch))
        return [
            lax.select(lax.broadcast_in_dim(running, new.shape, axes), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, list(operands[second:]))


@rule("scan", lambda op: [op.params["length"]], Kind.KEEPS_APART)
def _scan(op: Operation, *operands: Any) -> Any:
    constants, carried = jaxprs.scan_sizes(op.equation)
    initial, xs = list(operands[constants : constants + carried]), operands[constants + carried :]
    length, reverse = op.params["length"], op.params["reverse"]
    padded, true = op.lengths.padded(length), op.lengths.true(length)
    stacked = [variable.aval for variable in op.equation.outvars[carried:]]

    def step(carry: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = op.call(op.params["jaxpr"], [*operands[:constants], *carry, *rows])
        return results[:carried], results[carried:]

    def blank(first_axis: int) -> list[Any]:
        return [lax.full(op.lengths.shape(y.shape[first_axis:]), 0, y.dtype) for y in stacked]

    def step_if_true(carry: list[Any], rows: Any) -> Any:
        return lax.cond(rows[0] < true, lambda: step(carry, rows[1]), lambda: (carry, blank(1)))

    def trip(count: Any, state: Any) -> Any:
        at = true - 1 - count if reverse else count
        carry, rows = step(state[0], [lax.dynamic_index_in_dim(x, at, 0, False) for x in xs])
        pairs = zip(state[1], rows, strict=True)
        return carry, [lax.dynamic_update_index_in_dim(y, row, at, 0) for y, row in pairs]

    if not is_symbolic(length):
        carry, ys = lax.scan(step, initial, xs, length, reverse, op.params["unroll"])
    elif op.differentiable:  # A loop with a traced number of trips has no reverse derivative.
        carry, ys = lax.scan(step_if_true, initial, (arrays.positions(padded), xs), padded, reverse)
    else:
        carry, ys = lax.fori_loop(jnp.int32(0), true, trip, (initial, blank(0)))
    return [*carry, *ys]
