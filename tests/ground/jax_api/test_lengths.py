"""What the padding rules and masks assume of JAX's internals."""

import operator
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjit._ground.jax_api import dimensions, jaxprs, selection_hooks

(N,) = jax.export.symbolic_shape("n")
x = np.array([1.0, -2.0, 3.0], np.float32)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def test_a_dimension_comes_apart():
    size = 3 - N * N + N // 2 * (N % 3) + jax.core.max_dim(N, 6) + jax.core.min_dim(N, 6)
    operations = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}
    assert dimensions.evaluate(size, {"n": 7}, operations) == 3 - 49 + 3 + 7 + 6
    assert dimensions.symbols_in(size) == {"n"}


def test_a_scan_says_which_operands_it_carries():
    def run(scale, carry, rows):
        return jax.lax.scan(lambda c, row: ((c[1] * scale, row), None), (carry, carry), rows)

    assert jaxprs.scan_sizes(jax.make_jaxpr(run)(x[0], x[0], x).eqns[-1]) == (1, 2)


def strided(x):
    return jax.lax.conv(x, jnp.ones((1, 1, 3)), (2,), "SAME").sum()


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (jax.grad(strided), floats(1, 1, N + 4)),
        (jax.vmap(lambda row: jnp.take(row, row.argmax())), floats(N - 1, 3)),
    ],
)
def test_a_shape_check_refuses_until_it_is_relaxed(function, argument):
    with pytest.raises((ValueError, jax.errors.InconclusiveDimensionOperation)):
        jax.eval_shape(function, argument)
    with dimensions.relaxed_checks.held():
        jax.eval_shape(function, argument)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x.at[x > 0].set(0),
        jnp.nonzero,
        jnp.where,
        jnp.unique,
        lambda x: jnp.setdiff1d(x, x[:1], assume_unique=True),
    ],
)
def test_each_selection_comes_to_the_hooks(function):
    masks = []

    def select(mask):
        masks.append(jax.typeof(mask).str_short())
        return [jnp.arange(2)]

    with selection_hooks.selecting(select):
        jax.eval_shape(lambda x: function(x), x)
    assert masks == ["bool[3]"]
    with pytest.raises((jax.errors.JAXTypeError, jax.errors.JAXIndexError)):
        jax.eval_shape(lambda x: function(x), x)


def test_array_types_are_equal_only_if_their_shapes_are():
    """So it is enough to hear of `==` and `hash` on the types themselves."""
    first, same, other = (jax.core.ShapedArray((size,), np.float32) for size in (N, N + 0, 3))
    assert first == same and hash(first) == hash(same) and first != other
    assert "__ne__" not in vars(jax.core.ShapedArray)


@pytest.mark.parametrize(
    ("method", "name"), [("linear", "_resize"), ("nearest", "_resize_nearest")]
)
def test_resize_compares_each_size_with_the_new_one(method, name, monkeypatch):
    askers, original = set(), dimensions.Dimension.__eq__

    def equal(dimension, other):
        if type(other) is int and other == 5:
            askers.update(frame.name for frame in traceback.extract_stack(limit=4))
        return original(dimension, other)

    with monkeypatch.context() as patch:
        patch.setattr(dimensions.Dimension, "__eq__", equal)
        jax.eval_shape(lambda x: jax.image.resize(x, (5,), method), floats(N))
    assert {name, "definitely_equal"} <= askers
