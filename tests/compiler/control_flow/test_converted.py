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
