"""Under `vmap` all lanes run every arm and trip. A loop must not spin for one that is elsewhere."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from specjit._ground.jax_api import jaxprs


def evaluate(closed: Any, inputs: Sequence[Any], is_reached: Any = None) -> list[Any]:
    """Stage a jaxpr. Unless `is_reached` is None, its loops only go on while that holds."""
    jaxpr = getattr(closed, "jaxpr", closed)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*getattr(closed, "consts", ()), *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if jaxprs.is_literal(atom) else values[atom]

    for equation in jaxpr.eqns:
        operands = [*map(read, equation.invars)]
        if is_reached is None or not jaxprs.may_hang(equation):
            outputs = jaxprs.bind(equation, operands)
        else:
            with jaxprs.context_of(equation):
                outputs = _gated(equation, operands, is_reached)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]


def _gated(equation: Any, operands: list[Any], is_reached: Any) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params

    def run(jaxpr: Any, *inputs: Any) -> list[Any]:
        return evaluate(jaxpr, inputs, is_reached)

    if name == "while":
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: run(params["cond_jaxpr"], *operands[:start], *carry)[0] & is_reached,
            lambda carry: run(params["body_jaxpr"], *operands[start:end], *carry),
            operands[end:],
        )
    if name == "cond":
        arms = [lambda arm=arm: run(arm, *operands[1:]) for arm in params["branches"]]
        return lax.switch(operands[0], arms)  # type: ignore[no-any-return]
    if name == "scan":
        fixed, carried = jaxprs.scan_sizes(equation)

        def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = run(params["jaxpr"], *operands[:fixed], *carry, *rows)
            return outputs[:carried], outputs[carried:]

        options = {option: params[option] for option in ("length", "reverse", "unroll")}
        initial, stacked = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, results = lax.scan(step, initial, stacked, **options)
        return [*carry, *results]
    if (inner := jaxprs.inlinable(equation)) is not None:
        return run(inner, *operands)
    if name in jaxprs.MAY_HANG:  # These iterate until they converge, which they do on ones.
        operands = [
            jnp.where(is_reached, each, 1) if jnp.issubdtype(each.dtype, jnp.inexact) else each
            for each in map(jnp.asarray, operands)
        ]
    return jaxprs.bind(equation, operands)
