"""Stages a loop that may end early, with a reverse derivative if its trips have a bound."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from specjit._compiler.rewrite.rewriter import Fork
from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import jaxprs

State = list[Any]
Test = Callable[[State], Any]
Trip = Callable[[State], State]


def as_scan(goes_on: Test, trip: Trip, state: State, most: int) -> State:
    """The trips after the last do nothing."""

    def step(state: State, _: None) -> tuple[State, None]:
        return lax.cond(goes_on(state), trip, lambda state: state, state), None

    return lax.scan(step, state, length=most)[0]


def as_scan_if_differentiated(goes_on: Test, trip: Trip, state: State, most: int) -> State:
    """A `while_loop`, unless some later transformation takes its derivative."""
    test, body = jax.make_jaxpr(goes_on)(state), jax.make_jaxpr(trip)(state)
    if test.effects or body.effects:
        return lax.while_loop(goes_on, trip, state)
    first, second = len(test.consts), len(test.consts) + len(body.consts)

    def run(loop: Callable[..., State], *inputs: Any) -> State:
        return loop(
            lambda state: jaxprs.evaluate(test, [*inputs[:first], *state], jaxprs.bind)[0],
            lambda state: jaxprs.evaluate(body, [*inputs[first:second], *state], jaxprs.bind),
            [*inputs[second:]],
        )

    loops = lax.while_loop, functools.partial(as_scan, most=most)
    return _either(
        [functools.partial(run, it) for it in loops], [*test.consts, *body.consts, *state]
    )


# Not a `custom_jvp`: `vmap` would batch its derivative, and JAX cannot transpose a `cond` then.
either = core.Primitive(jaxprs.EITHER)
"""Runs the first of two jaxprs that agree, and has the derivative of the second."""
either.multiple_results = True


def _either(functions: Sequence[Callable[..., State]], inputs: Sequence[Any]) -> State:
    quick, differentiable = (jax.make_jaxpr(each)(*inputs) for each in functions)
    return either.bind(*inputs, quick=quick, differentiable=differentiable)  # type: ignore[no-any-return]


def _run_quick(*inputs: Any, quick: Any, differentiable: Any) -> State:
    return core.jaxpr_as_fun(quick)(*inputs)  # type: ignore[no-any-return]


def _jvp(primals: State, tangents: State, *, quick: Any, differentiable: Any) -> Any:
    given = {at: each for at, each in enumerate(tangents) if type(each) is not ad.Zero}

    def along(*moving: Array) -> Any:
        inputs = dict(enumerate(primals)) | dict(zip(given, moving, strict=True))
        return core.jaxpr_as_fun(differentiable)(*inputs.values())

    results, pushed = jax.jvp(along, [primals[at] for at in given], [*given.values()])
    is_zero = (each.dtype == jax.dtypes.float0 for each in pushed)
    pairs = zip(results, pushed, is_zero, strict=True)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) if z else t for x, t, z in pairs]


def _batch(axis: Any, inputs: State, axes: Sequence[int | None], **both: Any) -> Any:
    options = {"axis_name": axis.name, "axis_size": axis.size}
    functions = (core.jaxpr_as_fun(both[name]) for name in ("quick", "differentiable"))
    results = _either([jax.vmap(each, tuple(axes), **options) for each in functions], inputs)
    return results, [0] * len(results)


either.def_impl(_run_quick)
either.def_abstract_eval(lambda *_, quick, differentiable: quick.out_avals)
mlir.register_lowering(either, mlir.lower_fun(_run_quick, multiple_results=True))
ad.primitive_jvps[either], batching.fancy_primitive_batchers[either] = _jvp, _batch


def size_of(state: State) -> int:
    """In bytes, roughly."""
    shapes = (each.shape for each in state if all(type(n) is int for n in each.shape))
    return sum(4 * int(np.prod(shape)) for shape in shapes)


# ---- Naming the loop in the error for its reverse derivative, which an outer `jit` hid ----


# The identity, on tangents alone. Transposition goes backwards, so it comes here before the loop.
_tangent = core.Primitive("loop_tangent")
_tangent.def_impl(lambda tangent, place: tangent)
_tangent.def_abstract_eval(lambda tangent, place: tangent)
mlir.register_lowering(_tangent, lambda context, tangent, place: [tangent])
batching.defvectorized(_tangent)


def _transpose(cotangent: Array, tangent: object, place: str) -> NoReturn:
    raise SpecjitError(
        f"The loop at {place} runs as a lax.while_loop, which has no reverse derivative. "
        "Take the gradient outside any jit or vmap, where the loop is unrolled, "
        "or give the loop a bound, or a jax.custom_vjp."
    )


ad.deflinear2(_tangent, _transpose)


def naming(site: Fork, results: Sequence[Any]) -> list[Any]:
    @jax.custom_jvp
    def identity(result: object) -> Any:
        return result

    identity.defjvps(lambda tangent, *_: _tangent.bind(tangent, place=f"{site.file}:{site.line}"))
    return [identity(each) if jnp.issubdtype(each.dtype, jnp.inexact) else each for each in results]
