"""Prints how many MB the process grows over four signatures with a 100 MB constant. Linux only."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from memory import megabytes

import specjit

mode, kind = sys.argv[1:]
table = np.random.default_rng(0).random((100_000, 250), np.float32)
table = jnp.asarray(table).block_until_ready() if kind == "jax" else table


def look_up(rows):
    return jnp.take(table, rows, axis=0).sum()


function = {"specjit": specjit.specialize, "jit": jax.jit}[mode](look_up)
jnp.ones(1).block_until_ready()
before = megabytes()
for count in range(1, 5):
    function(np.arange(count)).block_until_ready()
print(megabytes() - before)
