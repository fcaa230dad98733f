"""Errors that only tracing raises, and that somebody catches."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import check

import specjit
from specjit import FallbackWarning, specialize

x = jnp.array([1.0, 2.0, 3.0, 4.0])


def tolerant(attempt):
    def plain(x, n):
        try:
            return attempt(x, n)
        except Exception:
            return x * 100

    return plain


@pytest.mark.parametrize(
    "plain",
    [
        tolerant(lambda x, n: x * 2 if x[0] > 0 else x),
        tolerant(lambda x, n: statistics.median([x[0], x[2], x[1]])),
        tolerant(lambda x, n: x[:n]),
        tolerant(lambda x, n: jnp.zeros(n)),
        tolerant(lambda x, n: x * np.sqrt(n)),
        lambda x, n: x * 2 if np.array_equal((n, 3), (2, 3)) else x,
    ],
)
def test_the_value_is_supplied(plain):
    f = specialize(plain, fallback=False)
    check(f, x, 2), check(f, -x, 3)


@pytest.mark.parametrize("auto", [True, False])
@pytest.mark.parametrize(
    ("plain", "catcher"),
    [
        (tolerant(lambda x, n: x * float(x[1])), "plain"),
        (tolerant(lambda x, n: x[np.asarray(x) > 2]), "plain"),
        (lambda x, n: x * 2 if np.array_equal(x, abs(x)) else x, "array_equal"),
    ],
)
def test_or_the_call_runs_eagerly(plain, catcher, auto):
    f = specialize(plain, auto=auto)
    with pytest.warns(FallbackWarning, match=f"{catcher} catches the error"):
        check(f, x, 2), check(f, -x, 2)


TRACER_ERRORS = (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError)


def by_name(x, n):
    try:
        return x * int(n)
    except jax.errors.ConcretizationTypeError:
        return x * n


def by_constant(x, n):
    try:
        return x * np.asarray(n, "float32")
    except TRACER_ERRORS:
        return x * n


@pytest.mark.parametrize(
    "plain",
    [
        by_name,
        by_constant,
        lambda x, n: jax.lax.cond(n > 2, lambda: x, lambda: -x),
        lambda x, n: jax.jit(lambda v: v * np.array_equal(v, v))(x),  # A tracer in any case.
    ],
)
def test_code_that_copes_on_purpose_is_one_program(plain):
    f = specialize(plain)
    check(f, x, 2), check(f, x, 3)
    assert (specjit.stats(f).compiles, specjit.stats(f).failed_traces) == (1, 0)
