"""Flax's and Equinox's own layers, unmodified, with `dynamic=True`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import specjit

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4, strict=True)


def assert_one_program_serves(function, arguments_for, reference=jax.jit):
    f = specjit.specialize(function, dynamic={"x": 0})
    f(*arguments_for(16))
    assert_close(f(*arguments_for(11)), reference(function)(*arguments_for(11)))
    assert specjit.stats(f).compiles == 1, specjit.explain(f)


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3,))(x[None])
        x += nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(x[..., 0]))
        x = nn.BatchNorm(use_running_average=False)(x)
        return nn.Bidirectional(nn.RNN(nn.GRUCell(4)), nn.RNN(nn.GRUCell(4)))(x)[0]


def test_linen_attention_batch_norm_and_gru_with_their_gradients():
    shapes = jax.eval_shape(Tagger().init, KEY, normal(3, 4))
    variables = jax.tree.map(lambda each: normal(*each.shape) / 2, shapes)

    def step(variables, x):
        def loss(params):
            y, stats = Tagger().apply({**variables, "params": params}, x, mutable="batch_stats")
            return jnp.mean(y**2), (y, stats)

        return jax.grad(loss, has_aux=True)(variables["params"])

    assert_one_program_serves(step, lambda n: (variables, normal(n, 4)))


def test_equinox_attention_and_gru_with_their_gradients():
    layers = eqx.nn.MultiheadAttention(2, 4, key=KEY), eqx.nn.GRUCell(4, 4, key=KEY)

    @eqx.filter_value_and_grad
    def loss(layers, x):
        attention, cell = layers
        x = attention(x, x, x, mask=jnp.tri(len(x), dtype=bool), inference=True)
        return jax.lax.scan(lambda h, row: (cell(row, h), None), jnp.zeros(4), x)[0].sum()

    def step(layers, x):
        return loss(layers, x)

    assert_one_program_serves(step, lambda n: (layers, normal(n, 4)), eqx.filter_jit)


def test_equinox_batch_norm_over_a_named_axis():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")

    def step(norm, state, x):
        return jax.vmap(norm, (0, None), (0, None), axis_name="batch")(x, state)

    assert_one_program_serves(step, lambda n: (norm, state, normal(n, 4)), eqx.filter_jit)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.attention(x)))


def test_an_nnx_training_step_updates_its_variables():
    def step(model, optimizer, batch):
        def loss(model):
            logits = model(batch["x"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    def train(step):
        model = Classifier(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        batches = [{"x": normal(n, 4), "y": np.arange(n) % 4} for n in (9, 11, 9, 11)]
        losses = [step(model, optimizer, batch) for batch in batches]
        return losses, nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))

    f = specjit.specialize(step, dynamic=True)
    assert_close(train(f), train(nnx.jit(step)))
    assert "[9..16" in specjit.explain(f)
    assert "per shape" not in specjit.explain(f)


def test_variables_beside_a_padded_array_are_still_updated():
    def accumulate(*arguments):
        total, x = arguments
        total[...] += x.mean(0)

    f, total = specjit.specialize(accumulate, dynamic=True), nnx.Variable(jnp.zeros(4))
    for n in 5, 6, 7:
        f(total, np.ones((n, 4), np.float32))
    np.testing.assert_allclose(total[...], 3, rtol=1e-6)
    assert specjit.stats(f).compiles == 2
