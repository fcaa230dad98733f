"""Prints the seconds from a function's first call to its result, in this new process."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import specjit


def diffrax_gradient():
    import diffrax

    def predator_prey(t, y, rates):
        prey, predators = y
        a, b, c, d = rates
        return jnp.stack([a * prey - b * prey * predators, d * prey * predators - c * predators])

    def loss(rates, start):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(predator_prey),
            diffrax.Tsit5(),
            t0=0.0,
            t1=10.0,
            dt0=0.1,
            y0=start,
            args=rates,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 20)),
            stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
        )
        return jnp.mean(solution.ys**2)

    return jax.grad(loss), (np.float32([1.0, 0.4, 1.2, 0.3]), np.float32([4.0, 2.0]))


def transformer_step():
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(256, 64)(tokens)
            for _ in range(4):
                x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x))
                x += nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
            return nn.Dense(256)(nn.LayerNorm()(x))

    def step(state, tokens):
        def loss_fn(params):
            logits = state.apply_fn(params, tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), loss

    rng, model = np.random.default_rng(0), Transformer()
    tokens = rng.integers(0, 256, (8, 33), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens[:, :-1])
    params = jax.tree.map(lambda s: jnp.asarray(rng.normal(0, 0.02, s.shape), s.dtype), shapes)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
    return step, (state, tokens)


def flat(function, arguments):
    """By hand, the trees are the user's problem: store a program from leaves to leaves."""
    tree = jax.tree.structure(arguments)
    return jax.jit(lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves))))


def exported(*arguments):
    leaves = jax.tree.leaves(arguments)
    if not stored.exists():
        stored.write_bytes(jax.export.export(flat(function, arguments))(*leaves).serialize())
    return jax.export.deserialize(bytearray(stored.read_bytes())).call(*leaves)


def serialized(*arguments):
    leaves = jax.tree.leaves(arguments)
    if not stored.exists():
        compiled = flat(function, arguments).lower(*leaves).compile()
        stored.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    return serialize_executable.deserialize_and_load(*pickle.loads(stored.read_bytes()))(*leaves)


workload, mode = sys.argv[1:]
function, arguments = {"diffrax": diffrax_gradient, "transformer": transformer_step}[workload]()
stored = Path(os.environ["SPECJIT_CACHE_DIR"]).with_suffix(f".{mode}")
compiled = {
    "specjit": specjit.specialize(function, persist=True),
    "jit": jax.jit(function),
    "export": exported,
    "serialize": serialized,
}[mode]
jax.block_until_ready(jax.device_put(arguments))
started = time.perf_counter()
result = jax.block_until_ready(compiled(*arguments))
seconds = time.perf_counter() - started
checksum = float(sum(np.abs(leaf).sum() for leaf in jax.tree.leaves(result)))
print(json.dumps({"seconds": seconds, "checksum": checksum, "loaded": specjit.stats().disk_hits}))
