"""Guards, literals, control flow and NNX, against what users would write in their place."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import specjit
from specjit import specialize
from specjit._ground.jax_api import features


def loss_fn(params, batch):
    x, y = batch
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return jnp.mean((x @ params[-1][0] + params[-1][1] - y) ** 2)


def clip(grads):
    norm = optax.tree.norm(grads)
    return jax.tree.map(lambda g: g / norm, grads)


def update(params, grads):
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)


def step(params, batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)
    if not jnp.isfinite(loss):
        return params
    if optax.tree.norm(grads) > 1.0:
        grads = clip(grads)
    return update(params, grads)


@jax.jit
def step_with_cond(params, batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)

    def finite():
        clipped = jax.lax.cond(optax.tree.norm(grads) > 1.0, clip, lambda g: g, grads)
        return update(params, clipped)

    return jax.lax.cond(jnp.isfinite(loss), finite, lambda: params)


@pytest.fixture
def unconverted(monkeypatch):
    """Measures guards on programs that have a twin in `lax`, and so would be converted."""
    monkeypatch.setattr(features.LOOPS, "is_on", lambda: False)


@pytest.mark.parametrize("path", ["converted", "steady", "alternating"])
def test_step_with_ifs(race, request, path):
    if path != "converted":
        request.getfixturevalue("unconverted")
    key = jax.random.key(0)
    sizes = itertools.pairwise([32, 64, 64, 1])
    params = [(jax.random.normal(key, shape) * 0.02, jnp.zeros(shape[1])) for shape in sizes]
    x = jax.random.normal(key, (64, 32))
    clipped, unclipped = (x, jnp.full((64, 1), 50.0, "float32")), (x, jnp.zeros((64, 1)))
    batches = [clipped] if path == "steady" else [clipped, unclipped]

    def calling(function):
        upcoming = itertools.cycle(batches)
        return lambda: jax.block_until_ready(function(params, next(upcoming)))

    ours = specialize(step)
    race(
        calling(ours),
        calls=20,
        rounds=40,
        **{"lax.cond": calling(step_with_cond), "eager": calling(step)},
    )
    assert specjit.stats(ours).compiles == (2 if path == "alternating" else 1)


def test_guarded_newton_iteration(race, unconverted):
    def root(a):
        x = a
        while jnp.abs(x * x - a).max() > 1e-4:
            x = (x + a / x) / 2
        return x

    @jax.jit
    def root_with_while(a):
        return jax.lax.while_loop(
            lambda x: jnp.abs(x * x - a).max() > 1e-4, lambda x: (x + a / x) / 2, a
        )

    def calling(function):
        upcoming = itertools.cycle([jnp.full(16, value) for value in (2.0, 9.0, 30.0, 100.0)])
        return lambda: function(next(upcoming)).block_until_ready()

    peers = {"lax.while_loop": calling(root_with_while), "eager": calling(root)}
    race(calling(specialize(root)), calls=20, **peers)


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_over_budget(race, report, unconverted):
    def halve(x):
        while x.max() > 1:
            x = x / 2
        return x

    ours, inputs = specialize(halve), [jnp.full(16, 2.0**trips) for trips in range(1, 41)]
    halve(inputs[1])
    started = time.perf_counter()
    for x in inputs[:16]:
        ours(x)
    report(f"{time.perf_counter() - started:9.1f} s to use up the budget")

    def calling(function):
        upcoming = itertools.cycle(inputs[16:])
        return lambda: function(next(upcoming))

    race(calling(ours), calls=24, rounds=20, eager=calling(halve))


def test_automatic_literal(race):
    x = jnp.ones(16)

    def head(x, n):
        return x[:n] * 2

    ours, theirs = specialize(head), jax.jit(head, static_argnames="n")
    race(lambda: ours(x, 3), **{"jax.jit with n static": lambda: theirs(x, 3)})


def test_lax_with_new_lambdas(race):
    x = jnp.ones(16)

    def new_lambda(scale=2.0):
        return lambda i, v: jnp.sin(v) * scale + i

    def calling(lax, make=new_lambda):
        return lambda: lax.fori_loop(0, 8, make(), x)

    reused = new_lambda()
    peers = {"jax.lax": calling(jax.lax), "reused lambda": calling(jax.lax, lambda: reused)}
    race(calling(specjit.lax), calls=5, rounds=15, **peers)


def test_branch_on_a_python_number(race):
    x = jnp.ones(16)
    ours = specialize(lambda x, rate: x * rate if rate > 0 else x)
    theirs = jax.jit(lambda x, rate: jax.lax.cond(rate > 0, lambda: x * rate, lambda: x))
    race(lambda: ours(x, 0.1), **{"lax.cond": lambda: theirs(x, 0.1)})


def test_nnx_step(race):
    def train(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def calling(bind):
        rngs, x = nnx.Rngs(0), jnp.ones((16, 16))
        layers = [nnx.Linear(16, 16, rngs=rngs) for _ in range(3)]
        model = nnx.Sequential(*layers, nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        return functools.partial(bind(model, optimizer), x)

    def decorated(decorate):
        return calling(lambda *modules: functools.partial(decorate(train), *modules))

    peers = {
        "nnx.jit": decorated(nnx.jit),
        "jit_partial": calling(lambda *modules: nnx.jit_partial(train, *modules, graph=False)),
    }
    race(decorated(specialize), calls=20, rounds=30, **peers)
