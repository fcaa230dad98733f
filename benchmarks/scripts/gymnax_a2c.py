"""pip: gymnax flax optax six. Actor-critic on CartPole in one jit, with a callback."""

import hashlib

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

CFG = {"lr": 3e-3, "envs": 8, "horizon": 32, "updates": 20}
CFG["gamma"] = 0.99  # EDIT -> CFG["gamma"] = 0.9


class Net(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(1.4))(x))
        return nn.Dense(self.actions)(x), nn.Dense(1)(x)[..., 0]


def build(cfg):
    env, ep = gymnax.make("CartPole-v1")

    def train(key):
        net = Net(env.action_space(ep).n)
        k1, k2, k3 = jax.random.split(key, 3)
        tx = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(cfg["lr"]))
        ts = TrainState.create(apply_fn=net.apply, params=net.init(k1, jnp.zeros(4)), tx=tx)
        obs, st = jax.vmap(env.reset, (0, None))(jax.random.split(k2, cfg["envs"]), ep)

        def update(carry, key):
            ts, obs, st = carry

            def act(c, key):
                obs, st = c
                ka, ks = jax.random.split(key)
                a = jax.random.categorical(ka, net.apply(ts.params, obs)[0])
                nxt, st, r, done, _ = jax.vmap(env.step, (0, 0, 0, None))(
                    jax.random.split(ks, cfg["envs"]), st, a, ep
                )
                return (nxt, st), (obs, a, r, done)

            (obs, st), (o, a, r, d) = jax.lax.scan(
                act, (obs, st), jax.random.split(key, cfg["horizon"])
            )

            def back(g, x):
                return (x[0] + cfg["gamma"] * g * (1 - x[1]),) * 2

            _, ret = jax.lax.scan(back, net.apply(ts.params, obs)[1], (r, d), reverse=True)

            def loss(p):
                logits, v = net.apply(p, o)
                nll = optax.softmax_cross_entropy_with_integer_labels(logits, a)
                return (nll * jax.lax.stop_gradient(ret - v)).mean() + 0.25 * (
                    (ret - v) ** 2
                ).mean()

            value, grads = jax.value_and_grad(loss)(ts.params)
            jax.debug.callback(lambda v: print("loss", v), value)
            return (ts.apply_gradients(grads=grads), obs, st), value

        (ts, _, _), losses = jax.lax.scan(
            update, (ts, obs, st), jax.random.split(k3, cfg["updates"])
        )
        return ts, losses

    return train


state, losses = jax.jit(build(CFG))(jax.random.key(0))
jax.effects_barrier()
print("RESULT", hashlib.sha1(np.asarray(losses).tobytes()).hexdigest()[:12], float(losses[-1]))
