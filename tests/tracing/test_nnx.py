import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support import assert_same

import specjit
from specjit import specialize


def make():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    model = nnx.Sequential(*layers, layers[0], layers[2])  # Two of them are shared.
    return model, nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)


def step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1)}])
def test_a_training_step_is_compiled_and_written_back(events, options):
    f, ours, theirs = specialize(step, **options), make(), make()
    x = jnp.arange(12.0).reshape(4, 3)
    losses = [f(*ours, x) for _ in range(4)]
    assert (events.compiles("step"), specjit.stats(f).fallbacks) == (1, 0)
    assert_same(losses, [nnx.jit(step)(*theirs, x) for _ in range(4)])
    without_keys = nnx.Not(nnx.RngKey)
    assert_same(nnx.state(ours, without_keys), nnx.state(theirs, without_keys))


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(()))

    @specialize
    def add_if_positive(self, x):
        if x > 0:
            self.count[...] += x
        return self


def test_only_the_path_taken_is_written_back():
    counter = Counter()
    for x in 1.0, -1.0, 2.0, -5.0, 4.0:
        assert counter.add_if_positive(x).count is counter.count
    assert counter.count[...] == 7


def test_sharing_is_part_of_the_signature():
    @specialize
    def f(a, b):
        a.count[...] += 1
        return b.count[...]

    first, second = Counter(), Counter()
    assert [f(first, second), f(first, first), f(first, second), f(first, first)] == [0, 2, 0, 4]


def test_a_change_of_structure_runs_eagerly():
    @specialize
    def grow(counter):
        counter.extra = nnx.Variable(jnp.ones(()))

    with pytest.warns(specjit.FallbackWarning, match="changes a Counter"):
        grow(counter := Counter())
    assert not isinstance(counter.extra[...], jax.core.Tracer)


def test_a_lowered_step_has_a_cost_and_writes_back():
    ours, theirs, x = make(), make(), jnp.arange(12.0).reshape(4, 3)
    compiled = specialize(step).lower(*ours, x=x).compile()
    assert compiled.cost_analysis()["flops"] > 0
    assert_same([compiled(*ours, x=x) for _ in range(3)], [step(*theirs, x) for _ in range(3)])


def test_state_sharding_is_refused_with_a_cure():
    with pytest.raises(specjit.SpecjitError, match=r"StateSharding.*device_put"):
        specialize(step, in_shardings=(nnx.StateSharding({nnx.Param: None}), None, None))
