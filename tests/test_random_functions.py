"""Small random functions, called in random orders and ways, against the plain function.

`SPECJIT_TEST_EXAMPLES=2000 pytest tests/test_random_functions.py` runs it long.
"""

import functools
import os
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from support import assert_same

import specjit

CONDITIONS = [
    "x.sum() > 0",
    "x[0] < r",
    "n % 2",
    "n > 1 and x.max() > 1",
    "not x[-1] or r > 0",
    "r / 0.001 >= 1000",
    "n * 2**30 > 0",
    "np.array_equal(n, 2)",
]
STATEMENTS = [
    "x = x * 2 - r",
    "x = -x + n",
    "x = x + int(4 * 2**-n)",
    "x = x + (1 if 6 // (n - 1) > 3 else 2)",
    "x = x + int(r / 0.1)",
    "x = x[: n + 1]",
    "x = jnp.concatenate([x, jnp.ones(n)])",
    "x = x * [1, -2, 3][n]",
    "x = x[int(jnp.argmax(x)) :]",
    "x = x + max(x[0], r)",
    "x = x + x[x > 0].sum()",
    "x = x + table(len(x))",
    "x = jax.lax.fori_loop(0, n, lambda i, v: v * 0.5 + i, x)",
    "x = specjit.lax.fori_loop(0, 2, lambda i, v: v * [2, -1][i], x)",
    "x = doubling_rule(x)",
    "x = noisy_rule(x)",
    "report(x[0])",
    "while abs(x).max() > 3: x = x / 4",
    "assert {condition}, 'failed'",
    "if {condition}: return x, 'early'",
]
HEADS = [
    ["if {condition}:"],
    ["if {condition}:", "else:"],
    ["for _ in range(n):"],
    ["try:", "except (AssertionError, IndexError, TypeError, ZeroDivisionError):"],
]


@st.composite
def blocks(draw, depth=2):
    lines = []
    for _ in range(draw(st.integers(1, 3))):
        condition = draw(st.sampled_from(CONDITIONS))
        if depth and draw(st.booleans()):
            for head in draw(st.sampled_from(HEADS)):
                lines.append(head.format(condition=condition))
                lines += [f"    {line}" for line in draw(blocks(depth - 1))]
        else:
            lines.append(draw(st.sampled_from(STATEMENTS)).format(condition=condition))
    return lines


def define(lines, log):
    def report(value):
        jax.debug.callback(lambda value: log.append(round(float(value), 2)), value)

    doubling_rule = jax.custom_jvp(lambda x: x + 1)
    doubling_rule.defjvp(lambda primals, tangents: (primals[0] + 1, tangents[0] * 2))
    noisy_rule = jax.custom_vjp(lambda x: x)
    noisy_rule.defvjp(lambda x: (report(x[0]) or x, None), lambda _, g: (g * 3,))
    namespace = {"jax": jax, "jnp": jnp, "np": np, "specjit": specjit, "report": report}
    namespace |= {"doubling_rule": doubling_rule, "noisy_rule": noisy_rule}
    namespace["table"] = functools.cache(lambda n: jnp.arange(n) * 0.5)
    body = [*lines, "return x, 'last'"]
    exec("\n    ".join(["def program(x, n, r):", *body]), namespace)
    return namespace["program"]


WAYS = {
    "call": lambda f, x, n, r: f(x, n, r),
    "keywords": lambda f, x, n, r: f(r=r, n=n, x=x),
    "grad": lambda f, x, n, r: jax.grad(lambda x: f(x, n, r)[0].sum())(x),
    "vmap": lambda f, x, n, r: jax.vmap(lambda x: f(x, n, r)[0])(x[None]),
    "jit": lambda f, x, n, r: jax.jit(lambda x: f(x, n, r)[0])(x),
}
OPTIONS = [{}, {"maxsize": 1}, {"auto": False}, {"static": "n"}, {"persist": True}]

values = st.sampled_from([-2.0, 0.0, 0.5, 4.0])
calls = st.tuples(
    st.sampled_from([*WAYS, "call", "call", "call", "grad", "clear", "restart"]),
    st.lists(values, min_size=2, max_size=2),
    st.integers(0, 3),
    st.sampled_from([-2.0, 0.0, 0.3, 1.0]),
)


def outcome(way, function, arguments, log):
    log.clear()
    try:
        result = jax.block_until_ready(WAYS[way](function, *arguments))
    except (AssertionError, IndexError, ZeroDivisionError, jax.errors.JAXTypeError) as error:
        result = type(error).__name__
    jax.effects_barrier()
    return result, sorted(log)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("SPECJIT_TEST_EXAMPLES", 50)) // len(OPTIONS),
    suppress_health_check=list(HealthCheck),
)
@given(blocks(), st.lists(calls, min_size=5, max_size=8))
def test_a_random_function_matches_the_plain_one(options, lines, history):
    note("\n".join(lines))
    our_log, their_log = [], []
    decorate = functools.partial(specjit.specialize, define(lines, our_log), **options)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        specjit.set_cache_dir(directory)
        f = decorate()
        for way, x, n, r in history * 2:
            if way == "clear":
                f.cache_clear()
            elif way == "restart":
                f = decorate()
            else:
                arguments = jnp.array(x), n, r
                expected = outcome(way, define(lines, their_log), arguments, their_log)
                assert_same(outcome(way, f, arguments, our_log), expected)
                if way == "jit":  # There the plain function, too, leaves a tracer in its cache.
                    f.__wrapped__.__globals__["table"].cache_clear()
