"""Trains a classifier on scikit-learn's handwritten digits. Run it twice to see the warm start.

The data is the UCI optical digits set (E. Alpaydin and C. Kaynak), which scikit-learn bundles.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import specjit

SIGNATURES = sys.argv[1] if len(sys.argv) > 1 else "digits-signatures.msgpack"
PIXELS = (1, 2)


def logits(params, images, dims):
    centred = images - images.mean(axis=dims, keepdims=True)
    hidden = jnp.tanh(jnp.tensordot(centred, params["hidden"], axes=(dims, (0, 1))))
    return hidden @ params["output"] + params["bias"]


@specjit.specialize(static=("dims",))
def train_step(params, images, labels, rate, dims):
    def loss(params):
        log_probabilities = jax.nn.log_softmax(logits(params, images, dims))
        return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()

    return jax.tree.map(lambda p, g: p - rate * g, params, jax.grad(loss)(params))


@specjit.specialize(static=("dims",))
def predict(params, images, dims):
    return logits(params, images, dims).argmax(axis=1)


@specjit.specialize
def accuracy_by_class(predictions, labels):
    # A boolean mask gives a shape that depends on the data, which jax.jit refuses.
    return jnp.stack([(predictions[labels == digit] == digit).mean() for digit in range(10)])


def main():
    print(f"Read {specjit.warm_start(SIGNATURES)} records from {SIGNATURES}")
    digits, rng = load_digits(), np.random.default_rng(0)
    order = rng.permutation(len(digits.target))
    images, labels = digits.images[order].astype(np.float32) / 16, digits.target[order]
    train_size, batch_size = 1400, 128  # The last batch has 120.
    params = {
        "hidden": rng.normal(0, 0.2, (8, 8, 64)),
        "output": rng.normal(0, 0.1, (64, 10)),
        "bias": np.zeros(10),
    }
    for epoch in range(40):
        for start in range(0, train_size, batch_size):
            batch = slice(start, min(start + batch_size, train_size))
            rate = 0.97**epoch  # A new float does not recompile.
            params = train_step(params, images[batch], labels[batch], rate, dims=PIXELS)

    predictions = predict(params, images[train_size:], dims=PIXELS)
    print(f"Accuracy: {np.mean(np.asarray(predictions) == labels[train_size:]):.1%}")
    by_class = accuracy_by_class(predictions, jnp.asarray(labels[train_size:]))
    print("By class:", "  ".join(f"{d}: {value:.0%}" for d, value in enumerate(by_class.tolist())))
    print(specjit.stats())
    specjit.save(SIGNATURES)


if __name__ == "__main__":
    main()
