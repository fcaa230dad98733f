import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loop_programs import ONE_PROGRAM, RETURN_LISTS
from support import Events, assert_same

import specjit

INPUTS = [
    jnp.array(row, jnp.float32)
    for row in (
        [1.5, 2.5, 3.5, 4.5],
        [90, 3, 70, 0.3],
        [0.2, 0.1, 0.3, 0.15],
        [7, 8, 0.4, 60],
        [3.1, 1.2, 1.7, 0.6],
    )
]


@pytest.mark.parametrize("function", ONE_PROGRAM + RETURN_LISTS, ids=lambda f: f.__name__)
def test_new_data_compiles_nothing(function):
    expected = [function(x) for x in INPUTS]
    fast = specjit.specialize(function)
    first = fast(INPUTS[0])
    with Events() as events:
        results = [first, *map(fast, INPUTS[1:])]
    assert_same(results, expected)
    assert events.compiles() == 0
    report = specjit.explain(fast)
    assert "(converted)" in report and "guard" not in report, report


@pytest.mark.parametrize("function", ONE_PROGRAM, ids=lambda f: f.__name__)
def test_under_jit_and_vmap(function):
    batched = jax.jit(jax.vmap(specjit.specialize(function)))(jnp.stack(INPUTS))
    for at, x in enumerate(INPUTS):
        assert_same(jax.tree.map(lambda rows, at=at: np.asarray(rows)[at], batched), function(x))


def compares_a_python_clock_with_an_array(x):
    t, trips = 0.0, 0
    while t < x[0] / x[0]:
        t, trips = t + 0.1, trips + 1
    return trips


def starts_a_clock_late(x):
    t = 1.7e9
    while x.sum() > 1:
        x, t = x / 2, t + 1.0
    return t - 1.7e9


def divides_by_a_small_difference(x):
    for k in range(1, 9):
        if x.sum() < 1:
            break
        x = x / 2 + 1e-9 / (1 - 0.99999999**k) * x
    return x


def scales_by_a_tiny_float(x):
    scale = 1e-60 if x.sum() > 1 else 1e-50
    return x * (scale * 1e55)


@pytest.mark.parametrize(
    "function",
    [
        compares_a_python_clock_with_an_array,
        starts_a_clock_late,
        divides_by_a_small_difference,
        scales_by_a_tiny_float,
    ],
)
def test_a_python_float_keeps_its_digits(function):
    fast = specjit.specialize(function)
    for x in jnp.array([[3.0, 5.0], [0.1, 0.2], [20.0, 1.0]]):
        assert_same(fast(x), function(x))
    assert "(converted)" in specjit.explain(fast) and specjit.stats(fast).compiles == 1


def test_a_print_in_a_loop_on_arrays_happens_on_each_trip(capsys):
    @specjit.specialize
    def halve(x):
        while x > 1:
            print("halving")
            x = x / 2
        return x

    with pytest.warns(specjit.FallbackWarning, match="prints or logs after a decision"):
        assert halve(jnp.float32(8)) == halve(jnp.float32(4)) == 1
    assert capsys.readouterr().out == "halving\n" * 5
