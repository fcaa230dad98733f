"""Sixty lengths through one attention block, in a new process."""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import specjit


def attend(weights, x, n=None):
    q, k, v, out = weights
    scores = (x @ q) @ (x @ k).T / 8
    if n is not None:
        scores = jnp.where(jnp.arange(len(x)) < n, scores, -jnp.inf)
    return x + jax.nn.softmax(scores) @ (x @ v) @ out


def bucketed():
    return specjit.specialize(attend, buckets=specjit.Bucket({"x": 0}, length="n", out_axes=0))


def padded_by_hand():
    jitted = jax.jit(attend)

    def call(weights, x):
        n = len(x)
        padded = np.zeros((1 << (n - 1).bit_length(), x.shape[1]), x.dtype)
        padded[:n] = x
        return jax.device_put(np.asarray(jitted(weights, padded, n))[:n])

    return call


def make_inputs():
    rng = np.random.default_rng(0)

    def normal(rows):
        return jax.device_put(rng.normal(0, 0.2, (rows, 64)).astype(np.float32))

    lengths = rng.choice(np.arange(33, 251), 60, replace=False)
    return [normal(64) for _ in range(4)], [normal(n) for n in lengths]


if __name__ == "__main__":
    weights, inputs = make_inputs()
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    function = {"specjit": bucketed, "hand": padded_by_hand, "jit": lambda: jax.jit(attend)}[
        sys.argv[1]
    ]()
    started = time.perf_counter()
    for x in inputs:
        function(weights, x).block_until_ready()
    seconds = time.perf_counter() - started
    compiles = events.count("/jax/core/compile/backend_compile_duration")
    print(json.dumps({"seconds": seconds, "compiles": compiles}))
