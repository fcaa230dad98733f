"""Whole programs, moved to `specialize` by changing the decorator. NNX has tests of its own."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_same

import specjit

pytestmark = pytest.mark.slow


def test_an_equinox_and_diffrax_fit():
    times, optimizer = jnp.linspace(0, 1, 5), optax.adam(0.05)

    def loss(field):
        term, saveat = diffrax.ODETerm(lambda t, y, _: field(y)), diffrax.SaveAt(ts=times)
        solution = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, jnp.ones(1), saveat=saveat)
        return jnp.mean((solution.ys[:, 0] - jnp.exp(-times)) ** 2)

    def step(field, state):
        value, grads = eqx.filter_value_and_grad(loss)(field)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(field, updates), state, value

    def fit(step):
        field = eqx.nn.MLP(1, 1, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
        state, losses = optimizer.init(eqx.filter(field, eqx.is_array)), []
        for _ in range(5):
            field, state, value = step(field, state)
            losses.append(value)
        return losses

    losses = fit(ours := specjit.specialize(step))
    assert_same(losses, fit(eqx.filter_jit(step)))
    assert losses[-1] < losses[0]
    assert (specjit.stats(ours).compiles, specjit.stats(ours).fallbacks) == (1, 0)


def test_a_particle_simulation():
    def energy(points, dims):
        gaps = sum((points[:, None, d] - points[None, :, d]) ** 2 for d in range(dims))
        return (points[:, :dims] ** 2).sum() + jnp.exp(-gaps).sum() / len(points)

    def relax(points, rate, tolerance, dims):
        force = -jax.grad(energy)(points, dims)
        if jnp.abs(force).max() < tolerance:
            return points, True
        return points + rate * force, False

    def simulate(relax, dims):
        points, steps, converged = jax.random.normal(jax.random.key(0), (6, 3)), 0, False
        while not converged:
            points, converged = relax(points, 0.3 * 0.999**steps, 0.05, dims=dims)
            steps += 1
        return points, steps

    ours = specjit.specialize(relax, static="dims")
    for dims in 2, 3:
        assert_same(simulate(ours, dims), simulate(relax, dims))
    assert (specjit.stats(ours).compiles, specjit.stats(ours).fallbacks) == (2, 0)
