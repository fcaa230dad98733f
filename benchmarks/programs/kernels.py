"""Classic numerical kernels, each as NumPy has it, as ported to `jax.numpy`, and by hand in `lax`.

The port changes only the assignments, from `a[i] = v` to `a = a.at[i].set(v)`. Numba gets NumPy's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Kernel(NamedTuple):
    numpy: Callable
    ported: Callable
    by_hand: Callable
    inputs: Callable


KERNELS = {}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def definite(n):
    a = normal(n, n)
    return a @ a.T / n + np.eye(n, dtype="float32")


def kernel(inputs):
    def register(make):
        KERNELS[make.__name__] = Kernel(*make(), inputs)

    return register


@kernel(lambda: [normal(2000)])
def jacobi_1d():
    def numpy(u):
        for _ in range(4000):
            u[1:-1] = (u[:-2] + u[1:-1] + u[2:]) / 3
        return u

    def ported(u):
        for _ in range(4000):
            u = u.at[1:-1].set((u[:-2] + u[1:-1] + u[2:]) / 3)
        return u

    def by_hand(u):
        return lax.fori_loop(
            0, 4000, lambda _, u: u.at[1:-1].set((u[:-2] + u[1:-1] + u[2:]) / 3), u
        )

    return numpy, ported, by_hand


@kernel(lambda: [normal(128, 128)])
def heat_2d():
    def numpy(u):
        for _ in range(500):
            u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        return u

    def sweep(u):
        return u.at[1:-1, 1:-1].set((u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4)

    def ported(u):
        for _ in range(500):
            u = sweep(u)
        return u

    return numpy, ported, lambda u: lax.fori_loop(0, 500, lambda _, u: sweep(u), u)


@kernel(lambda: [normal(64, 64)])
def gauss_seidel():
    def numpy(u):
        for _ in range(5):
            for i in range(1, 63):
                for j in range(1, 63):
                    u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
        return u

    def ported(u):
        for _ in range(5):
            for i in range(1, 63):
                for j in range(1, 63):
                    u = u.at[i, j].set((u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4)
        return u

    def by_hand(u):
        def row(i, u):
            def point(left, others):
                return (new := (left + others) / 4), new

            others = u[i - 1, 1:-1] + u[i + 1, 1:-1] + u[i, 2:]
            return u.at[i, 1:-1].set(lax.scan(point, u[i, 0], others)[1])

        return lax.fori_loop(0, 5, lambda _, u: lax.fori_loop(1, 63, row, u), u)

    return numpy, ported, by_hand


@kernel(lambda: [np.tril(normal(4000, 4000)) / 4000 + np.eye(4000, dtype="float32"), normal(4000)])
def forward_substitution():
    def numpy(a, b):
        x = np.zeros_like(b)
        for i in range(len(b)):
            x[i] = (b[i] - a[i, :i] @ x[:i]) / a[i, i]
        return x

    def ported(a, b):
        x = jnp.zeros_like(b)
        for i in range(len(b)):
            x = x.at[i].set((b[i] - a[i, :i] @ x[:i]) / a[i, i])
        return x

    def by_hand(a, b):
        def row(i, x):
            return x.at[i].set((b[i] - jnp.where(jnp.arange(len(b)) < i, a[i], 0) @ x) / a[i, i])

        return lax.fori_loop(0, len(b), row, jnp.zeros_like(b))

    return numpy, ported, by_hand


@kernel(lambda: [definite(384)])
def lu():
    def numpy(a):
        for k in range(len(a) - 1):
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return a

    def ported(a):
        for k in range(len(a) - 1):
            a = a.at[k + 1 :, k].divide(a[k, k])
            a = a.at[k + 1 :, k + 1 :].subtract(jnp.outer(a[k + 1 :, k], a[k, k + 1 :]))
        return a

    def by_hand(a):
        def step(k, a):
            later = jnp.arange(len(a)) > k
            column = jnp.where(later, a[:, k] / a[k, k], 0)
            updated = a - jnp.outer(column, jnp.where(later, a[k], 0))
            return jnp.where(later[:, None] & (jnp.arange(len(a)) == k), column[:, None], updated)

        return lax.fori_loop(0, len(a) - 1, step, a)

    return numpy, ported, by_hand


@kernel(lambda: [definite(128)])
def cholesky():
    def numpy(a):
        for i in range(len(a)):
            for j in range(i):
                a[i, j] -= a[i, :j] @ a[j, :j]
                a[i, j] /= a[j, j]
            a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
        return a

    def ported(a):
        for i in range(len(a)):
            for j in range(i):
                a = a.at[i, j].subtract(a[i, :j] @ a[j, :j])
                a = a.at[i, j].divide(a[j, j])
            a = a.at[i, i].set(jnp.sqrt(a[i, i] - a[i, :i] @ a[i, :i]))
        return a

    def by_hand(a):
        places = jnp.arange(len(a))

        def row(i, a):
            def entry(j, r):
                return r.at[j].set((r[j] - jnp.where(places < j, r, 0) @ a[j]) / a[j, j])

            r = lax.fori_loop(0, i, entry, a[i])
            return a.at[i].set(r.at[i].set(jnp.sqrt(r[i] - jnp.where(places < i, r, 0) @ r)))

        return lax.fori_loop(0, len(a), row, a)

    return numpy, ported, by_hand


@kernel(lambda: [normal(256, 96)])
def gram_schmidt():
    def numpy(a):
        for k in range(a.shape[1]):
            a[:, k] /= np.sqrt((a[:, k] * a[:, k]).sum())
            for j in range(k + 1, a.shape[1]):
                a[:, j] -= (a[:, k] * a[:, j]).sum() * a[:, k]
        return a

    def ported(a):
        for k in range(a.shape[1]):
            a = a.at[:, k].divide(jnp.sqrt((a[:, k] * a[:, k]).sum()))
            for j in range(k + 1, a.shape[1]):
                a = a.at[:, j].subtract((a[:, k] * a[:, j]).sum() * a[:, k])
        return a

    def by_hand(a):
        def step(k, a):
            q = a[:, k] / jnp.linalg.norm(a[:, k])
            a = a - jnp.outer(q, jnp.where(jnp.arange(a.shape[1]) > k, q @ a, 0))
            return a.at[:, k].set(q)

        return lax.fori_loop(0, a.shape[1], step, a)

    return numpy, ported, by_hand


@kernel(lambda: [normal(68, 68), normal(5, 5, seed=1)])
def convolution():
    def numpy(image, weights):
        out = np.zeros((64, 64), np.float32)
        for i in range(64):
            for j in range(64):
                out[i, j] = (image[i : i + 5, j : j + 5] * weights).sum()
        return out

    def ported(image, weights):
        out = jnp.zeros((64, 64))
        for i in range(64):
            for j in range(64):
                out = out.at[i, j].set((image[i : i + 5, j : j + 5] * weights).sum())
        return out

    def by_hand(image, weights):
        return lax.conv(image[None, None], weights[None, None], (1, 1), "VALID")[0, 0]

    return numpy, ported, by_hand


@kernel(lambda: [normal(30_000)])
def recursive_filter():
    def numpy(x):
        y = np.zeros_like(x)
        for i in range(2, len(x)):
            y[i] = x[i] + 0.5 * y[i - 1] - 0.25 * y[i - 2]
        return y

    def ported(x):
        y = jnp.zeros_like(x)
        for i in range(2, len(x)):
            y = y.at[i].set(x[i] + 0.5 * y[i - 1] - 0.25 * y[i - 2])
        return y

    def by_hand(x):
        def step(last, value):
            new = value + 0.5 * last[0] - 0.25 * last[1]
            return (new, last[0]), new

        return jnp.pad(lax.scan(step, (0.0, 0.0), x[2:])[1], (2, 0))

    return numpy, ported, by_hand


def _sparse(rows=5000):
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, *rng.integers(0, 20, rows)], dtype="int32")
    return [starts, rng.integers(0, rows, starts[-1], "int32"), normal(starts[-1]), normal(rows)]


@kernel(_sparse)
def sparse_product():
    def numpy(starts, columns, values, x):
        y = np.zeros_like(x)
        for i in range(len(y)):
            y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
        return y

    def ported(starts, columns, values, x):
        y = jnp.zeros_like(x)
        for i in range(len(y)):
            row = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
            y = y.at[i].set(row)
        return y

    def by_hand(starts, columns, values, x):
        rows = jnp.repeat(jnp.arange(len(x)), jnp.diff(starts), total_repeat_length=len(values))
        return jax.ops.segment_sum(values * x[columns], rows, len(x), indices_are_sorted=True)

    return numpy, ported, by_hand


@kernel(lambda: [np.abs(normal(320, 320))])
def floyd_warshall():
    def numpy(d):
        for k in range(len(d)):
            d = np.minimum(d, d[:, k : k + 1] + d[k])
        return d

    def ported(d):
        for k in range(len(d)):
            d = jnp.minimum(d, d[:, k : k + 1] + d[k])
        return d

    def by_hand(d):
        return lax.fori_loop(0, len(d), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), d)

    return numpy, ported, by_hand


@kernel(lambda: [normal(2048, 500)])
def covariance():
    def numpy(x):
        out = np.zeros((500, 500), np.float32)
        for i in range(500):
            out[i, i:] = x[:, i] @ x[:, i:] / len(x)
        return out

    def ported(x):
        out = jnp.zeros((500, 500))
        for i in range(500):
            out = out.at[i, i:].set(x[:, i] @ x[:, i:] / len(x))
        return out

    def by_hand(x):
        def row(i):
            return jnp.where(jnp.arange(500) >= i, x[:, i] @ x / len(x), 0)

        return lax.map(row, jnp.arange(500))

    return numpy, ported, by_hand
