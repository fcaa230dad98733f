"""Sixty lengths through a Flax transformer encoder, in a new process."""

import json
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import specjit

LAYERS, WIDTH, HEADS, VOCABULARY, LONGEST = 2, 128, 4, 1000, 256


class Encoder(nn.Module):
    """Gives a vector for each token, and their mean. Only padding by hand passes `valid`."""

    @nn.compact
    def __call__(self, tokens, valid=None):
        positions = self.param("positions", nn.initializers.normal(), (LONGEST, WIDTH))
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + positions[: tokens.shape[1]]
        for _ in range(LAYERS):
            mask = None if valid is None else valid[None, None, None]
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return x, x.mean(1, where=None if valid is None else valid[:, None])


def encode(weights, tokens):
    return Encoder().apply(weights, tokens)


def padded_by_hand():
    @jax.jit
    def masked(weights, tokens, n):
        return Encoder().apply(weights, tokens, jnp.arange(tokens.shape[1]) < n)

    def call(weights, tokens):
        n = tokens.shape[1]
        padded = np.zeros((len(tokens), 1 << (n - 1).bit_length()), tokens.dtype)
        padded[:, :n] = tokens
        vectors, mean = masked(weights, padded, n)
        return jax.device_put(np.asarray(vectors)[:, :n]), mean

    return call


WAYS = {
    "specjit": lambda: specjit.specialize(encode, dynamic=True),
    "by hand": padded_by_hand,
    "jax.jit": lambda: jax.jit(encode),
}


def make_inputs():
    rng = np.random.default_rng(0)
    lengths = rng.choice(np.arange(33, 251), 60, replace=False)
    inputs = [
        jax.device_put(rng.integers(VOCABULARY, size=(1, n), dtype=np.int32)) for n in lengths
    ]
    shapes = jax.eval_shape(Encoder().init, jax.random.key(0), np.zeros((1, 1), np.int32))
    weights = jax.tree.map(lambda each: rng.normal(0, 0.1, each.shape).astype(each.dtype), shapes)
    return jax.device_put(weights), inputs


if __name__ == "__main__":
    weights, inputs = make_inputs()
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    function = WAYS[sys.argv[1]]()
    started = time.perf_counter()
    for tokens in inputs:
        jax.block_until_ready(function(weights, tokens))
    seconds = time.perf_counter() - started
    compiles = events.count("/jax/core/compile/backend_compile_duration")
    print(json.dumps({"seconds": seconds, "compiles": compiles}))
