"""Rewrites a trace so that running it on the wrong path can do no harm."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from specjit._compiler.trace.concretize import MAX_GUARDED_INT
from specjit._compiler.values.prologue import Guard
from specjit._ground.jax_api import jaxprs


def _is_risky(equation: JaxprEqn) -> bool:
    return jaxprs.runs_python(equation) or jaxprs.may_hang(equation)


def has_custom_rules(jaxpr: Any) -> bool:
    """Whether a derivative of this would run code that the jaxpr does not show."""
    return any(
        equation.primitive.name.startswith(("custom_", "call_hi_primitive"))
        for equation in jaxprs.equations_in(jaxpr.eqns)
    )


def _observe(predicate: Any, guard: Guard) -> Any:
    """The decision that a predicate gives, or one that no guard has if Python's would differ."""
    predicate = jax.lax.stop_gradient(jnp.reshape(predicate, ()))
    if guard.is_bool:
        return predicate.astype(bool).astype(jnp.int32)
    in_range = jnp.abs(predicate.astype(jnp.float32)) < MAX_GUARDED_INT
    return jnp.where(in_range, predicate.astype(jnp.int32), MAX_GUARDED_INT)


class _Values(dict[Any, Any]):
    def read(self, atom: Any) -> Any:
        return atom.val if jaxprs.is_literal(atom) else self[atom]

    def run(self, equations: Sequence[JaxprEqn]) -> None:
        for equation in equations:
            outputs = jaxprs.bind(equation, [self.read(atom) for atom in equation.invars])
            self.update(zip(equation.outvars, outputs, strict=True))

    def run_if(
        self, condition: object, equations: Sequence[JaxprEqn], wanted: Sequence[Any]
    ) -> None:
        """Run the equations only if `condition` holds. Otherwise the `wanted` are zeros."""

        def run() -> list[Any]:
            inner = _Values(self)
            inner.run(equations)
            return [inner[variable] for variable in wanted]

        def skip() -> list[Any]:
            return [ad.zeros_like_aval(variable.aval) for variable in wanted]

        self.update(zip(wanted, jax.lax.cond(condition, run, skip), strict=True))


def _variables(atoms: Sequence[object]) -> list[Any]:
    return list(dict.fromkeys(atom for atom in atoms if not jaxprs.is_literal(atom)))


def replay(
    jaxpr: Any, constants: list[Any], guards: Sequence[Guard], decide_only: bool = False
) -> Callable[..., list[Any]]:
    """A function of a trace's inputs. With guards, its last output is the decisions observed.

    What the guards depend on runs first. Anything risky there waits for the guards before it,
    and anything risky in the rest waits for them all.
    """
    outputs = jaxpr.jaxpr.outvars
    count = len(outputs) - len(guards)
    results, predicates = outputs[:count], outputs[count:]
    needed, deciding, rest = set(_variables(predicates)), [], []
    for equation in reversed(jaxpr.eqns):
        if needed.isdisjoint(equation.outvars):
            rest.append(equation)
        else:
            deciding.append(equation)
            needed.update(_variables(equation.invars))
    deciding.reverse()
    rest.reverse()
    if decide_only:
        rest, results = [], []
    variables = jaxprs.jaxpr_inputs(jaxpr)  # `run` must not hold the jaxpr, and its constants.

    def run(*inputs: Any) -> list[Any]:
        values = _Values(zip(variables, [*constants, *inputs], strict=True))
        observed: list[Any] = []

        def guards_so_far_hold() -> Any:
            for atom, guard in list(zip(predicates, guards, strict=True))[len(observed) :]:
                if not jaxprs.is_literal(atom) and atom not in values:
                    break
                observed.append(_observe(values.read(atom), guard))
            held = [seen == guard.value for seen, guard in zip(observed, guards, strict=False)]
            return jnp.stack(held).all() if held else None

        for equation in deciding:
            if _is_risky(equation) and (condition := guards_so_far_hold()) is not None:
                values.run_if(condition, [equation], equation.outvars)
            else:
                values.run([equation])
        condition = guards_so_far_hold()
        if guards and any(map(_is_risky, rest)):
            values.run_if(condition, rest, [v for v in _variables(results) if v not in values])
        else:
            values.run(rest)
        return [*map(values.read, results), *([jnp.stack(observed)] if guards else [])]

    return run
