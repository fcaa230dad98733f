"""Results that the program returns padded, with their lengths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Events, assert_same

import specjit
from specjit._compiler.shapes.resizing import Trimmed


def heads(x, n):
    rows = Trimmed({"row": x, "sum": x.sum(1)}, {0: n}, as_list=True)
    return x, "label", Trimmed(x * 2, {0: n, 1: n % 3}), rows, x.sum()


def expected(x, n):
    rows = [{"row": row, "sum": row.sum()} for row in x[:n]]
    return x, "label", x[:n, : n % 3] * 2, rows, x.sum()


@pytest.mark.parametrize("persist", [False, True])
def test_each_length_comes_from_one_program(persist):
    x, function = np.arange(12, dtype=np.float32).reshape(4, 3), specjit.specialize(persist=persist)
    function = function(heads)
    function(x, 1)
    with Events() as events:
        results = [function(x, n) for n in range(5)]
    assert events.compiles() == 0
    assert_same(results, [expected(x, n) for n in range(5)])


def test_a_gradient_passes_through_the_cut():
    def loss(function, x):
        _, _, cut, rows, _ = function(x, 2)
        return (cut**2).sum() + rows[-1]["sum"]

    x, gradient = jnp.arange(12.0).reshape(4, 3), jax.grad(loss, 1)
    assert_same(gradient(specjit.specialize(heads), x), gradient(expected, x))


def test_such_a_result_has_no_shape_ahead_of_time():
    with pytest.raises(specjit.SpecjitError, match="depends on data"):
        specjit.specialize(heads).eval_shape(jnp.ones((4, 3)), 2)
