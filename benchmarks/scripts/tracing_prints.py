"""Its trace can never be skipped."""

import flax.linen as nn
import jax
import numpy as np
from stopwatch import timed

RATE = 1.2


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        print("tracing", x.shape)
        for _ in range(3):
            x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
        return (x**2).mean() * RATE


with timed():
    x = np.ones((4, 8, 16), "float32")
    variables = jax.jit(Encoder().init)(jax.random.key(0), x)
    print(jax.jit(jax.value_and_grad(Encoder().apply))(variables, x)[0])
