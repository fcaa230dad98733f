"""What converted loops assume of JAX's internals."""

import jax
import jax.numpy as jnp
import numpy as np

from specjit._ground.jax_api import avals, context


def test_a_value_takes_an_exact_type():
    weak, strong = jax.typeof(1.0), jax.typeof(jnp.ones(()))
    assert jax.typeof(avals.conformed(jnp.int32(2), weak)) == weak
    assert jax.typeof(avals.conformed(2, strong)) == avals.widest([weak, strong]) == strong
    for aval in weak, jax.typeof(jax.random.key(0)):
        assert jax.typeof(avals.zeros(aval)) == aval


def test_a_trace_in_progress_shows_its_equations_and_constants():
    table, seen = jnp.arange(3.0), []

    def function(x):
        y = jnp.sin(x)
        jax.lax.add(y, table)
        seen.extend([context.staged_so_far(), context.closed_over_so_far()])
        return y

    jax.make_jaxpr(function)(np.ones(3, np.float32))
    assert [equation.primitive.name for equation in seen[0]] == ["sin", "add"]
    assert any(np.array_equal(constant, table) for constant in seen[1])


def test_staging_is_told_from_other_transformations():
    seen = []

    def function(x):
        outer = context.current_trace()

        def look(y):
            seen.append((context.is_transformed_since(outer), context.is_differentiated()))
            return y.sum()

        for transform in jax.make_jaxpr, jax.vmap, jax.grad:
            transform(lambda y: jax.make_jaxpr(lambda: look(y))() and y.sum())(x)

    jax.make_jaxpr(function)(jnp.ones(3))
    assert seen == [(False, False), (True, False), (True, True)]


def test_differentiating_a_scan_moves_a_constant_callback_out_of_it():
    ticks = []

    def trip(x, _):
        jax.debug.callback(lambda: ticks.append(1))
        return jnp.sin(x), None

    jax.grad(lambda x: jax.lax.scan(trip, x, length=3)[0])(1.0)
    jax.effects_barrier()
    assert len(ticks) == 1


def test_the_array_behind_at_and_the_lanes_of_vmap_can_be_seen():
    x, seen = jnp.ones(3), []
    assert avals.array_behind_at(x.at) is x and avals.array_behind_at(x) is None
    jax.vmap(lambda _: seen.append(context.is_batched()))(x)
    assert seen == [True] and not context.is_batched()
