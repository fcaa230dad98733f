"""What Python's meaning costs: stateful code against the functional version under `jax.jit`."""

import itertools
import math
import statistics
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjit

RELEASE = "c601827"
compiled = specjit.specialize(fallback=False)


@pytest.fixture(params=[8, 64])
def data(request):
    """With 8, a step is hardly more than its dispatch."""
    return jnp.linspace(0, 1, request.param**2).reshape(request.param, -1)


def loss(w, x):
    return (jnp.tanh(x @ w) ** 2).mean()


def carrying(step, state, x):
    """The caller of a functional step, which returns its new state first."""

    def call():
        nonlocal state
        state, result = step(state, x)
        return result

    return call


@pytest.mark.parametrize("leaves", [1, 20])
def test_a_hit_against_the_release(leaves, in_new_process, report, tmp_path):
    command = f"git archive {RELEASE} specjit | tar -x -C {tmp_path}"
    subprocess.run(command, shell=True, check=True, cwd=Path(__file__).parents[1])
    ratios = [
        in_new_process("one_hit.py", leaves)
        / in_new_process("one_hit.py", leaves, PYTHONPATH=str(tmp_path))
        for _ in range(5)
    ]
    report(f"{statistics.median(ratios):.2f} x the release")


def test_fifty_nested_dicts(race, data):
    params = {f"layer{n}": {"w": data + n, "b": data[0] + n} for n in range(50)}

    def step(params):
        return sum(layer["w"].sum() + layer["b"].sum() for layer in params.values())

    ours, theirs = compiled(step), jax.jit(step)
    race(lambda: ours(params), jit=lambda: theirs(params))


def test_fifty_nested_dicts_that_come_back(race, data):
    params = {f"layer{n}": {"w": data + n, "b": data[0] + n} for n in range(50)}

    def step(params, x):
        return jax.tree.map(lambda leaf: leaf * 0.5, params), x.sum()

    race(
        carrying(compiled(step), params, data), calls=50, jit=carrying(jax.jit(step), params, data)
    )


def test_a_numpy_batch(race, data):
    rng = np.random.default_rng(0)
    batch = {"features": rng.normal(size=data.shape), "labels": rng.integers(8, size=len(data))}

    def step(w, batch):
        logits = batch["features"] @ w
        return -(jax.nn.one_hot(batch["labels"], len(w)) * jax.nn.log_softmax(logits)).mean()

    ours, theirs = compiled(step), jax.jit(step)
    race(lambda: ours(data, batch), jit=lambda: theirs(data, batch))


def test_updating_a_dict_argument(race, data):
    @compiled
    def ours(state, x):
        value, gradient = jax.value_and_grad(loss)(state["w"], x)
        state["w"] -= 0.1 * gradient
        state["step"] += 1
        return value

    @jax.jit
    def theirs(state, x):
        value, gradient = jax.value_and_grad(loss)(state["w"], x)
        return {"w": state["w"] - 0.1 * gradient, "step": state["step"] + 1}, value

    state = {"w": data, "step": 0}
    race(lambda: ours(state, data), jit=carrying(theirs, dict(state), data))


def test_appending_to_a_history(race, data):
    history, other = [], []

    @compiled
    def ours(w, x):
        value, gradient = jax.value_and_grad(loss)(w, x)
        history.append(value)
        return w - 0.1 * gradient

    @jax.jit
    def step(w, x):
        value, gradient = jax.value_and_grad(loss)(w, x)
        return w - 0.1 * gradient, value

    def theirs():
        w, value = step(data, data)
        other.append(value)
        return w

    race(lambda: ours(data, data), jit=theirs)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_splitting_a_stored_key(race, data, make):
    key = make(0)

    @compiled
    def ours(x):
        nonlocal key
        key, own = jax.random.split(key)
        return x + jax.random.normal(own, x.shape)

    @jax.jit
    def theirs(key, x):
        key, own = jax.random.split(key)
        return key, x + jax.random.normal(own, x.shape)

    race(lambda: ours(data), jit=carrying(theirs, key, data))


def test_a_schedule(race, data):
    def step(w, x, count, xp):
        rate = 0.05 * (1 + xp.cos(xp.pi * count / 1e6)) / (1 - 0.999**count)
        return w - rate * jax.grad(loss)(w, x)

    ours = compiled(lambda w, x, count: step(w, x, count, math))
    theirs = jax.jit(lambda w, x, count: step(w, x, count, jnp))
    mine, other = itertools.count(1), itertools.count(1)
    race(lambda: ours(data, data, next(mine)), jit=lambda: theirs(data, data, next(other)))


def network_loss(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return (x**2).mean()


class Adam:
    def __init__(self, params):
        self.params, self.t = params, 0
        self.m, self.v = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))

    def step(self, x):
        value, gradient = jax.value_and_grad(network_loss)(self.params, x)
        self.t += 1
        self.m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, self.m, gradient)
        self.v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, self.v, gradient)
        rate = 1e-3 * (1 - 0.999**self.t) ** 0.5 / (1 - 0.9**self.t)
        self.params = jax.tree.map(
            lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), self.params, self.m, self.v
        )
        return value


@pytest.mark.parametrize("layers", [1, 6])
def test_an_adam_class(race, data, layers):
    @jax.jit
    def theirs(state, x):
        vars(adam := object.__new__(Adam)).update(state)
        value = adam.step(x)
        return vars(adam), value

    params = [{"w": data / (n + 1), "b": data[0] * n} for n in range(layers)]
    ours = compiled(Adam(params).step)
    race(lambda: ours(data), calls=100, jit=carrying(theirs, vars(Adam(params)), data))
