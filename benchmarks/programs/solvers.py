"""Iterative programs, as plain Python and with `lax` by hand, on inputs that vary their trips."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Program(NamedTuple):
    plain: Callable
    by_hand: Callable
    inputs: Callable
    """Makes a list of argument tuples."""


def _normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _positive_definite(seed, size, shift):
    a = _normal(seed, size, size)
    return jnp.asarray(a @ a.T / size + shift * np.eye(size, dtype=np.float32))


def conjugate_gradients(a, b):
    x, r, p = jnp.zeros_like(b), b, b
    size = r @ r
    for _ in range(500):
        ap = a @ p
        step = size / (p @ ap)
        x, r = x + step * p, r - step * ap
        new_size = r @ r
        if new_size < 1e-6:
            break
        p, size = r + new_size / size * p, new_size
    return x


def conjugate_gradients_by_hand(a, b):
    def trip(state):
        k, x, r, p, size = state
        ap = a @ p
        step = size / (p @ ap)
        x, r = x + step * p, r - step * ap
        new_size = r @ r
        return k + 1, x, r, r + new_size / size * p, new_size

    start = 0, jnp.zeros_like(b), b, b, b @ b
    return lax.while_loop(lambda s: (s[0] < 500) & ~(s[4] < 1e-6), trip, start)[1]


def newton(a):
    x = a
    while jnp.abs(x * x - a).max() > 1e-3:
        x = (x + a / x) / 2
    return x


def newton_by_hand(a):
    return lax.while_loop(lambda x: jnp.abs(x * x - a).max() > 1e-3, lambda x: (x + a / x) / 2, a)


def power_iteration(a):
    v = jnp.ones(len(a))
    for k in range(1000):
        w = a @ v
        w = w / jnp.linalg.norm(w)
        if jnp.linalg.norm(w - v) < 1e-3:
            return w, k
        v = w
    return v, 999


def power_iteration_by_hand(a):
    def trip(state):
        v, k, _ = state
        w = a @ v
        w = w / jnp.linalg.norm(w)
        return w, k + 1, jnp.linalg.norm(w - v) < 1e-3

    return lax.while_loop(lambda s: (s[1] < 999) & ~s[2], trip, (jnp.ones(len(a)), -1, False))[:2]


def ten_ifs(x):
    if x[0] > 0:
        x = x * 1.1
    if x[1] > 0:
        x = x - 0.2
    if x[2] > 0:
        x = jnp.tanh(x)
    if x[3] > 0:
        x = x[::-1]
    if x[4] > 0:
        x = x - x.mean()
    if x[5] > 0:
        x = x * x - 0.5
    if x[6] > 0:
        x = jnp.roll(x, 1)
    if x[7] > 0:
        x = x / jnp.abs(x).max()
    if x[8] > 0:
        x = jnp.sin(3 * x)
    if x[9] > 0:
        x = -x
    return x


def ten_ifs_by_hand(x):
    arms = [
        lambda x: x * 1.1,
        lambda x: x - 0.2,
        jnp.tanh,
        lambda x: x[::-1],
        lambda x: x - x.mean(),
        lambda x: x * x - 0.5,
        lambda x: jnp.roll(x, 1),
        lambda x: x / jnp.abs(x).max(),
        lambda x: jnp.sin(3 * x),
        lambda x: -x,
    ]
    for at, arm in enumerate(arms):
        x = lax.cond(x[at] > 0, arm, lambda x: x, x)
    return x


def sinkhorn(cost):
    kernel, v = jnp.exp(-cost), jnp.ones(len(cost))
    error, trips = math.inf, 0
    while error > 1e-4 and trips < 1000:
        u = 1 / (kernel @ v)
        new = 1 / (u @ kernel)
        error, v = jnp.abs(new / v - 1).max(), new
        trips += 1
    return u[:, None] * kernel * v


def sinkhorn_by_hand(cost):
    kernel, ones = jnp.exp(-cost), jnp.ones(len(cost))

    def trip(state):
        _, v, _, trips = state
        u = 1 / (kernel @ v)
        new = 1 / (u @ kernel)
        return u, new, jnp.abs(new / v - 1).max(), trips + 1

    start = ones, ones, jnp.inf, 0
    u, v, _, _ = lax.while_loop(lambda s: (s[2] > 1e-4) & (s[3] < 1000), trip, start)
    return u[:, None] * kernel * v


def _logistic_loss(w, x):
    return jnp.logaddexp(0, -x @ w).mean() + 0.05 * w @ w


def line_search(x):
    w = jnp.zeros(x.shape[1])
    for _ in range(10):
        loss, gradient = jax.value_and_grad(_logistic_loss)(w, x)
        step = 16.0
        while _logistic_loss(w - step * gradient, x) > loss - 0.1 * step * gradient @ gradient:
            step *= 0.5
        w = w - step * gradient
    return w


def line_search_by_hand(x):
    def descend(_, w):
        loss, gradient = jax.value_and_grad(_logistic_loss)(w, x)

        def is_too_far(step):
            return _logistic_loss(w - step * gradient, x) > loss - 0.1 * step * gradient @ gradient

        return w - lax.while_loop(is_too_far, lambda step: step * 0.5, 16.0) * gradient

    return lax.fori_loop(0, 10, descend, jnp.zeros(x.shape[1]))


def _recenter(points, centers):
    labels = ((points[:, None] - centers) ** 2).sum(-1).argmin(1)
    members = jax.nn.one_hot(labels, len(centers))
    return members.T @ points / members.sum(0)[:, None]


def k_means(points):
    state = {"centers": points[:5], "trips": 0}
    while True:
        moved = _recenter(points, state["centers"])
        shift = jnp.abs(moved - state["centers"]).max()
        state["centers"] = moved
        state["trips"] += 1
        if shift < 1e-2 or state["trips"] == 100:
            return state


def k_means_by_hand(points):
    def trip(state):
        moved = _recenter(points, state[0])
        return moved, state[1] + 1, jnp.abs(moved - state[0]).max()

    start = points[:5], 0, jnp.inf
    centers, trips, _ = lax.while_loop(lambda s: ~(s[2] < 1e-2) & (s[1] < 100), trip, start)
    return {"centers": centers, "trips": trips}


def _heun(y, dt, mu):
    def slope(y):
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    first = slope(y)
    second = slope(y + dt * first)
    return y + dt * (first + second) / 2, jnp.abs(dt * (second - first) / 2).max()


def adaptive_steps(mu):
    y, t, dt = jnp.array([2.0, 0.0]), jnp.zeros(()), jnp.full((), 0.1)
    while t < 2:
        dt = min(dt, 2.0001 - t)
        proposal, error = _heun(y, dt, mu)
        if error < 1e-3:
            y, t, dt = proposal, t + dt, dt * 1.3
        else:
            dt = dt / 2
    return y


def adaptive_steps_by_hand(mu):
    def trip(state):
        y, t, dt = state
        dt = jnp.minimum(dt, 2.0001 - t)
        proposal, error = _heun(y, dt, mu)
        is_good = error < 1e-3
        return (
            jnp.where(is_good, proposal, y),
            jnp.where(is_good, t + dt, t),
            jnp.where(is_good, dt * 1.3, dt / 2),
        )

    start = jnp.array([2.0, 0.0]), jnp.zeros(()), jnp.full((), 0.1)
    return lax.while_loop(lambda s: s[1] < 2, trip, start)[0]


def _each(make):
    return lambda: [jax.tree.map(jnp.asarray, make(seed)) for seed in range(8)]


PROGRAMS = {
    "conjugate gradients": Program(
        conjugate_gradients,
        conjugate_gradients_by_hand,
        _each(lambda seed: (_positive_definite(seed, 128, 0.5**seed), _normal(seed, 128))),
    ),
    "Newton": Program(newton, newton_by_hand, _each(lambda s: (np.full(16, 2.0 * 2**s, "f4"),))),
    "power iteration": Program(
        power_iteration, power_iteration_by_hand, _each(lambda s: (_positive_definite(s, 64, 0),))
    ),
    "ten ifs": Program(ten_ifs, ten_ifs_by_hand, _each(lambda seed: (_normal(seed, 256),))),
    "Sinkhorn": Program(
        sinkhorn, sinkhorn_by_hand, _each(lambda s: (_normal(s, 64, 64) ** 2 * 2**s,))
    ),
    "line search": Program(
        line_search,
        line_search_by_hand,
        _each(lambda seed: ((_normal(seed, 200, 20) + 0.1) * (1 + seed),)),
    ),
    "k-means": Program(k_means, k_means_by_hand, _each(lambda seed: (_normal(seed, 500, 8),))),
    "adaptive steps": Program(
        adaptive_steps, adaptive_steps_by_hand, _each(lambda seed: (np.float32(0.5 + seed),))
    ),
}
