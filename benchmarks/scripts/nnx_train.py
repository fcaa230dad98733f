"""pip: flax optax. An NNX training loop."""

import numpy as np
import optax
from flax import nnx

RATE = 1.2  # EDIT -> RATE = 1.4


class Model(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x))))) * RATE


@nnx.jit
def step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - x[:, :1]) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


model = Model(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
batches = np.random.default_rng(0).normal(size=(20, 32, 16)).astype("float32")
print([float(step(model, optimizer, x)) for x in batches])
