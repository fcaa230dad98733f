"""Each feature once, with only JAX installed. CI runs this on the newest Python and JAX too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, check

import specjit
from specjit import specialize
from specjit._ground.jax_api import features

x = np.array([1.0, -2.0, 3.0], "float32")


def helped(x, n, rate):
    y = x[:n] if x[0] > 0 else -x
    return y * rate if rate > 0 and not np.array_equal(n, 7) else y


def test_literals_guards_and_the_store():
    for compiles in 2, 0:
        f = specialize(helped, persist=True, fallback=False)
        check(f, x, 2, 0.5), check(f, -x, 2, 0.5)
        assert specjit.stats(f).compiles == compiles
    gradient = lambda g: jax.grad(lambda v: g(v, 2, 0.5).sum())(x)
    assert_same(gradient(f), gradient(helped))


def test_fallback_buckets_and_control_flow():
    with pytest.warns(specjit.FallbackWarning):
        check(specialize(lambda x: jnp.repeat(x, (x > 0) * 1)), jnp.asarray(x))
    check(specialize(lambda x: x * 2, buckets=specjit.Bucket({"x": 0}, out_axes=0)), x)
    assert specjit.lax.fori_loop(0, 3, lambda i, v: v + i, jnp.zeros(())) == 3


def test_this_jax_has_every_private_name():
    check(specialize(lambda x: x + 1), x)
    every = [value for value in vars(features).values() if isinstance(value, features.Feature)]
    assert every and all(feature.is_on() for feature in every)
