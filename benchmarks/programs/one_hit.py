"""Prints the time of a hit on so many arrays, as a ratio to `jax.jit`'s."""

import statistics
import sys
import timeit

import jax
import jax.numpy as jnp

import specjit


def step(arrays):
    return sum(arrays)


arrays = [jnp.ones(4) + n for n in range(int(sys.argv[1]))]
both = specjit.specialize(step), jax.jit(step)
rounds = [[timeit.timeit(lambda f=f: f(arrays), number=200) for f in both] for _ in range(150)]
print(statistics.median(ours / theirs for ours, theirs in rounds))
