"""Prints how many MB the process grows over 600 shapes. Linux only."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from memory import megabytes

import specjit


def layer(x, w):
    return jax.nn.softmax(jnp.tanh(x @ w)).sum(0)


warnings.simplefilter("ignore", specjit.RecompileWarning)
function = specjit.specialize(layer, maxsize=16) if sys.argv[1] == "specjit" else jax.jit(layer)
w = np.ones((16, 16), np.float32)
function(np.ones((601, 16), np.float32), w).block_until_ready()
before = megabytes()
for rows in range(1, 601):
    function(np.ones((rows, 16), np.float32), w).block_until_ready()
print(megabytes() - before)
