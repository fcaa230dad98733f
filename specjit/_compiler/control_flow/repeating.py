"""Stages a loop that may end early, with a reverse derivative if its trips have a bound."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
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
    # A custom rule must not close over tracers.
    opened, first, second = (test.jaxpr, body.jaxpr), len(test.consts), len(body.consts)

    def run(loop: Callable[..., State], inputs: State) -> State:
        def call(which: int, constants: State) -> Trip:
            return lambda state: jaxprs.evaluate(opened[which], [*constants, *state], jaxprs.bind)

        passes = call(0, inputs[:first])
        again = call(1, inputs[first : first + second])
        return loop(lambda state: passes(state)[0], again, inputs[first + second :])

    @jax.custom_jvp
    def loop(inputs: State) -> State:
        return run(lax.while_loop, inputs)

    def derivative(primals: Sequence[State], tangents: Sequence[State]) -> Any:
        given = {
            at: each
            for at, each in enumerate(tangents[0])
            if not isinstance(each, SymbolicZero) and each.dtype != jax.dtypes.float0
        }

        def along(*moving: Array) -> State:
            inputs = dict(enumerate(primals[0])) | dict(zip(given, moving, strict=True))
            return run(functools.partial(as_scan, most=most), [*inputs.values()])

        return jax.jvp(along, [primals[0][at] for at in given], [*given.values()])

    loop.defjvp(derivative, symbolic_zeros=True)
    return loop([*test.consts, *body.consts, *state])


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
