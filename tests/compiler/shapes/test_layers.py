"""Unmodified layers of Flax and Equinox, and their gradients, on padded arrays."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from padded import LENGTHS, Padded

pytestmark = pytest.mark.libraries
KEY = jax.random.key(0)


def flax_layer(module, **options):
    variables = module.init(KEY, jnp.ones((2, 5, 4)))
    return variables, lambda variables, x: module.apply(variables, x, **options)


def equinox_layer(module, call):
    weights, rest = eqx.partition(module, eqx.is_array)
    return weights, lambda weights, x: jax.vmap(lambda x: call(eqx.combine(weights, rest), x))(x)


def recur(cell, x):
    return jax.lax.scan(lambda state, row: (cell(row, state), state), jnp.zeros(3), x)


LAYERS = {
    "flax attention": lambda: flax_layer(nn.MultiHeadDotProductAttention(2)),
    "flax GRU": lambda: flax_layer(nn.RNN(nn.GRUCell(3))),
    "flax BatchNorm": lambda: flax_layer(nn.BatchNorm(False), mutable=["batch_stats"]),
    "flax convolution": lambda: flax_layer(nn.Conv(3, (3,), strides=2)),
    "flax dropout": lambda: flax_layer(
        nn.Sequential([nn.Dense(3), nn.Dropout(0.5, deterministic=False)]), rngs={"dropout": KEY}
    ),
    "equinox attention": lambda: equinox_layer(
        eqx.nn.MultiheadAttention(2, 4, key=KEY), lambda attend, x: attend(x, x, x)
    ),
    "equinox GRU": lambda: equinox_layer(eqx.nn.GRUCell(4, 3, key=KEY), recur),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(name):
    weights, apply = LAYERS[name]()

    def loss(weights, x):
        results = apply(weights, x)
        return sum(jnp.sin(each).mean() for each in jax.tree.leaves(results)), results

    gradient = Padded(lambda x: jax.grad(loss, has_aux=True)(weights, x), "m,n,4")
    gradient.check(LENGTHS[:2], odd_values=[])
    if "convolution" not in name:  # Its rule refuses a derivative from outside.
        Padded(lambda x: apply(weights, x), "m,n,4").check_derivatives(odd_values=[])
