"""Programs with boolean masks, against `jax.jit` of the same ones written with `where`."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Events

from specjit import specialize

CLUSTERS, CUTOFF = 8, 0.3


def mean(x):
    return x[x > 0].mean()


def mean_with_where(x):
    return x.mean(where=x > 0)


def median(x):
    return jnp.median(x[x > 0])


def median_with_where(x):
    return jnp.nanmedian(jnp.where(x > 0, x, jnp.nan))


def update(x):
    return x.at[x > 0].set(jnp.sqrt(x[x > 0]))


def update_with_where(x):
    return jnp.where(x > 0, jnp.sqrt(x), x)


def _losses(logits, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1)[:, 0]


@jax.value_and_grad
def loss(logits, y):
    return _losses(logits[y >= 0], y[y >= 0]).mean()


@jax.value_and_grad
def loss_with_where(logits, y):
    return _losses(logits, jnp.maximum(y, 0)).mean(where=y >= 0)


def _nearest(x, centres):
    return ((x[:, None] - centres) ** 2).sum(-1).argmin(1)


def kmeans(x, centres):
    label = _nearest(x, centres)
    return jnp.stack([x[label == k].mean(0) for k in range(CLUSTERS)])


def kmeans_with_where(x, centres):
    label = _nearest(x, centres)
    return jnp.stack([x.mean(0, where=(label == k)[:, None]) for k in range(CLUSTERS)])


def _distances(points):
    return jnp.sqrt(((points[:, None] - points) ** 2).sum(-1))


def pairs(points, charges):
    d = _distances(points)
    i, j = jnp.nonzero(d < CUTOFF)
    return (charges[i] * charges[j] * jnp.exp(-d[i, j])).sum()


def pairs_with_where(points, charges):
    d = _distances(points)
    return jnp.where(d < CUTOFF, charges[:, None] * charges * jnp.exp(-d), 0).sum()


def _vector(random):
    return [random.normal(size=100_000)]


PROGRAMS = {
    "mean": (mean, mean_with_where, _vector),
    "median": (median, median_with_where, _vector),
    "update": (update, update_with_where, _vector),
    "loss": (
        loss,
        loss_with_where,
        lambda r: [r.normal(size=(2048, 64)), r.integers(-20, 64, 2048)],
    ),
    "kmeans": (kmeans, kmeans_with_where, lambda r: [x := r.normal(size=(8192, 16)), x[:CLUSTERS]]),
    "pairs": (pairs, pairs_with_where, lambda r: [r.random((512, 3)), r.random(512)]),
}


@pytest.fixture(scope="module")
def ratios():
    return {}


@pytest.mark.parametrize("name", PROGRAMS)
def test_mask(race, benchmark, report, ratios, name):
    plain, with_where, draw = PROGRAMS[name]
    random = np.random.default_rng(0)
    batches = [[*map(jnp.asarray, draw(random))] for _ in range(8)]
    ours, theirs = specialize(plain), jax.jit(with_where)
    pair = (jax.tree.leaves(function(*batches[0])) for function in (ours, theirs))
    for result, expected in zip(*pair, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-6)

    def calling(function):
        upcoming = itertools.cycle(batches)
        return lambda: jax.block_until_ready(function(*next(upcoming)))

    with Events() as events:
        race(calling(ours), calls=8, rounds=30, where=calling(theirs))
    assert events.compiles() == 0
    ratios[name] = benchmark.extra_info["where"]
    if len(ratios) == len(PROGRAMS):
        report(
            f"geometric mean of all six: {statistics.geometric_mean(ratios.values()):.2f} x where"
        )
