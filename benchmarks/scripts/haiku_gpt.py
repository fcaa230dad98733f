"""pip: dm-haiku optax. A three-layer GPT in Haiku."""

import dataclasses
import hashlib

import haiku as hk
import jax
import numpy as np
import optax


@dataclasses.dataclass
class Block(hk.Module):
    heads: int

    def __call__(self, h, mask):
        def norm(x):
            return hk.LayerNorm(-1, True, True)(x)

        n = norm(h)
        h = h + hk.MultiHeadAttention(
            self.heads, 16, w_init=hk.initializers.VarianceScaling(0.5), model_size=64
        )(n, n, n, mask)
        m = hk.Linear(256)(norm(h))
        m = jax.nn.gelu(m)  # EDIT -> m = jax.nn.relu(m)
        return h + hk.dropout(hk.next_rng_key(), 0.1, hk.Linear(64)(m))


@hk.transform
def lm(tokens):
    x, y = tokens[:, :-1], tokens[:, 1:]
    h = hk.Embed(96, 64)(x) + hk.get_parameter(
        "pos", (32, 64), init=hk.initializers.TruncatedNormal(0.02)
    )
    for _ in range(3):
        h = Block(4)(h, np.tril(np.ones((1, 1, 32, 32), bool)))
    return optax.softmax_cross_entropy_with_integer_labels(hk.Linear(96)(h), y).mean()


tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


@jax.jit
def init(key, tokens):
    params = lm.init(key, tokens)
    return params, tx.init(params), key


@jax.jit
def update(state, tokens):
    params, opt, key = state
    key, sub = jax.random.split(key)
    loss, grads = jax.value_and_grad(lm.apply)(params, sub, tokens)
    delta, opt = tx.update(grads, opt, params)
    return (optax.apply_updates(params, delta), opt, key), loss


data = np.random.default_rng(0).integers(0, 96, (10, 4, 33))
state = init(jax.random.PRNGKey(0), data[0])
for tokens in data:
    state, loss = update(state, tokens)
print(
    "RESULT",
    hashlib.sha1(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(state[0]))).hexdigest()[
        :12
    ],
    float(loss),
)
