"""Primitives that call a jaxpr. Under a transformation, their derivative rules are kept.

A rule is traced with the symbolic lengths too, and runs by the same table.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from specjit._compiler.shapes import arrays
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.shapes.table import Kind, Operation, opened, rule, unordered
from specjit._ground import origins
from specjit._ground.jax_api import dimension_hooks, jaxprs
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.reasons import Reason

Moving = tuple[int, ...]
"""The positions of the operands that a derivative is taken along."""


def inlined(op: Operation) -> Any:
    """The jaxpr to run in this equation's place, if no more than that is needed."""
    name, params = op.equation.primitive.name, op.params
    if name == "jit":
        return jaxprs.inlinable(op.equation)
    if name == jaxprs.EITHER:
        return params["differentiable" if op.differentiable else "quick"]
    if name in ("closed_call", "eval_jaxpr"):
        return params.get("call_jaxpr", params.get("jaxpr"))
    if name == "custom_vmap_call":
        return None if op.differentiable else params["call"]
    if op.differentiable and any(arrays.is_inexact(each.aval) for each in op.equation.outvars):
        return None
    if name == "call_hi_primitive":
        return _trace(jaxprs.expansion(op.equation), *_avals(op.equation.invars))[0]
    return params["call_jaxpr"] if name in ("custom_jvp_call", "custom_vjp_call") else None


@rule("remat2", unordered, Kind.KEEPS_APART)
def _remat(op: Operation, *operands: Array) -> Any:
    if op.params["differentiated"] and op.params["prevent_cse"]:
        operands = lax.optimization_barrier(operands)
    if not op.differentiable:
        return op.call(op.params["jaxpr"], operands)
    options = {"policy": op.params["policy"], "prevent_cse": bool(op.params["prevent_cse"])}
    return jax.checkpoint(lambda: op.call(op.params["jaxpr"], operands), **options)()


@rule("custom_linear_solve", unordered, Kind.KEEPS_APART)
def _linear_solve(op: Operation, *operands: Array) -> Any:
    counts, bodies = op.params["const_lengths"], op.params["jaxprs"]
    own = []
    for count in counts:
        own.append(operands[:count])
        operands = operands[count:]

    def body(at: int) -> Callable[..., Any]:
        return lambda *arguments: op.call(bodies[at], [*own[at], *arguments[-1]])

    if not op.differentiable:
        return body(2)(operands)
    if len(op.equation.outvars) != len(operands):
        raise NoRuleError(Reason.PADDING_IN_DERIVATIVE())
    transposed = None if bodies[3] is None else body(3)
    return lax.custom_linear_solve(body(0), list(operands), body(2), transposed)


def _avals(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _trace(function: Callable[..., Any], *avals: Any) -> tuple[Any, Any]:
    try:
        with dimension_hooks.watched(avals):
            return jax.make_jaxpr(function, return_shape=True)(*avals)
    except Exception as error:
        raise NoRuleError.after(error) from error


def _along(op: Operation, moving: Moving, operands: Sequence[Array]) -> Callable[..., Any]:
    """The equation as a function of the moving operands, which gives its inexact results first."""

    def function(*values: object) -> tuple[list[Any], list[Any]]:
        given = dict(enumerate(operands)) | dict(zip(moving, values, strict=True))
        results = list(jaxprs.bind(op.equation, list(given.values())))
        return [results[at] for at in _inexact(op.equation.outvars)], results

    return function


def _inexact(atoms: Sequence[Any], start: int = 0) -> Moving:
    return tuple(at for at in range(start, len(atoms)) if arrays.is_inexact(atoms[at].aval))


def _runner(op: Operation) -> Callable[..., list[Any]]:
    """Runs a jaxpr with the lengths as arguments, since a rule may outlive this trace."""
    lengths = op.lengths.nested()

    def run(jaxpr: Any, traced_lengths: object, operands: Sequence[Array]) -> list[Any]:
        scope = lengths.with_arrays(traced_lengths)
        return dataclasses.replace(op, lengths=scope).call(jaxpr, operands)

    return run


def _check_ahead(op: Operation, derivative: Callable[[Moving], Sequence[Any]]) -> None:
    """A rule that cannot run padded must be found now, while the call can still fall back."""
    info = opened(op.params["call_jaxpr"]).debug_info
    if origins.is_jax(info.func_filename or ""):
        return
    for jaxpr in derivative(_inexact(op.equation.invars, op.params["num_consts"])):
        shapes = [jax.ShapeDtypeStruct(op.lengths.shape(a.shape), a.dtype) for a in jaxpr.in_avals]
        # Not differentiable, or the check would never end for a rule that calls its own function.
        once = dataclasses.replace(op, differentiable=False)
        jax.eval_shape(functools.partial(once.call, jaxpr), shapes)


@rule("custom_jvp_call", unordered, Kind.KEEPS_APART)
def _custom_jvp(op: Operation, *operands: Any) -> Any:
    run, avals = _runner(op), _avals(op.equation.invars)

    @functools.cache
    def derivative(moving: Moving) -> list[Any]:
        def push(primals: list[Any], tangents: list[Any]) -> Any:
            along, at = _along(op, moving, primals), [primals[i] for i in moving]
            _, pushed, results = jax.jvp(along, at, tangents, has_aux=True)
            return results, pushed

        return [_trace(push, avals, [avals[i].to_tangent_aval() for i in moving])[0]]

    @jax.custom_jvp
    def call(lengths: object, operands: Sequence[Array]) -> list[Array]:
        return run(op.params["call_jaxpr"], lengths, operands)

    def jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        given = {at: t for at, t in enumerate(tangents[1]) if not isinstance(t, SymbolicZero)}
        moving = tuple(at for at in _inexact(op.equation.invars) if at in given)
        inputs = [*primals[1], *(given[at] for at in moving)]
        outputs, count = run(*derivative(moving), primals[0], inputs), len(op.equation.outvars)
        pushed = dict(zip(_inexact(op.equation.outvars), outputs[count:], strict=True))
        return outputs[:count], [
            pushed[at] if at in pushed else np.zeros(result.shape, jax.dtypes.float0)
            for at, result in enumerate(outputs[:count])
        ]

    _check_ahead(op, derivative)
    call.defjvp(jvp, symbolic_zeros=True)
    return call(op.lengths.arrays(), operands)


@rule("custom_vjp_call", unordered, Kind.KEEPS_APART)
def _custom_vjp(op: Operation, *operands: Any) -> Any:
    run, avals, count = _runner(op), _avals(op.equation.invars), len(op.equation.outvars)
    inexact = _inexact(op.equation.outvars)

    @functools.cache
    def derivative(moving: Moving) -> list[Any]:
        def forward(primals: list[Any]) -> Any:
            along, at = _along(op, moving, primals), [primals[i] for i in moving]
            _, pull, results = jax.vjp(along, *at, has_aux=True)
            return results, pull

        there, (_, pull) = _trace(forward, avals)
        cotangents = [op.equation.outvars[at].aval.to_tangent_aval() for at in inexact]
        return [there, _trace(lambda pull, cotangents: pull(cotangents), pull, cotangents)[0]]

    @jax.custom_vjp
    def call(lengths: object, operands: Sequence[Array]) -> list[Array]:
        return run(op.params["call_jaxpr"], lengths, operands)

    def forward(lengths: object, operands: Any) -> tuple[list[Any], Any]:
        moving = tuple(at for at in _inexact(op.equation.invars) if operands[at].perturbed)
        lengths, operands = jax.custom_derivatives.custom_vjp_primal_tree_values(
            (lengths, operands)
        )
        outputs = run(derivative(moving)[0], lengths, operands)
        return outputs[:count], (lengths, outputs[count:], dict.fromkeys(moving))

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[None, Any]:
        lengths, saved, moving = residuals
        given = [cotangents[at] for at in inexact]
        given = [lax.full(c.shape, 0, c.dtype) if isinstance(c, SymbolicZero) else c for c in given]
        pulled = run(derivative(tuple(moving))[1], lengths, [*saved, *given])
        by_position = dict(zip(moving, pulled, strict=True))
        return None, tuple(by_position.get(at) for at in range(len(avals)))

    _check_ahead(op, derivative)
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(op.lengths.arrays(), operands)


# ---- Loops and branches. Their bodies never run on a row of padding ----


@rule("cond", unordered, Kind.KEEPS_APART)
def _cond(op: Operation, index: Array, *operands: Array) -> Any:
    branches = [functools.partial(op.call, branch, operands) for branch in op.params["branches"]]
    if (platforms := op.params.get("branches_platforms")) is None:
        return lax.switch(index, branches)
    pairs = zip(platforms, branches, strict=True)
    by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
    return lax.platform_dependent(**by_name)


@rule("while", unordered, Kind.KEEPS_APART)
def _while(op: Operation, *operands: Array) -> Any:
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
def _scan(op: Operation, *operands: Array) -> Any:
    constants, carried = jaxprs.scan_sizes(op.equation)
    initial, xs = list(operands[constants : constants + carried]), operands[constants + carried :]
    length, reverse = op.params["length"], op.params["reverse"]
    padded, true = op.lengths.padded(length), op.lengths.true(length)
    stacked = [variable.aval for variable in op.equation.outvars[carried:]]

    def step(carry: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = op.call(op.params["jaxpr"], [*operands[:constants], *carry, *rows])
        return results[:carried], results[carried:]

    def blank(first_axis: int) -> list[Array]:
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
