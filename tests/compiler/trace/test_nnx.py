import gc
import sys
import weakref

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
@pytest.mark.slow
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

    with pytest.warns(specjit.FallbackWarning, match="changes counter"):
        grow(counter := Counter())
    assert not isinstance(counter.extra[...], jax.core.Tracer)


@pytest.mark.slow
def test_a_lowered_step_has_a_cost_and_writes_back():
    ours, theirs, x = make(), make(), jnp.arange(12.0).reshape(4, 3)
    compiled = specialize(step).lower(*ours, x=x).compile()
    assert compiled.cost_analysis()["flops"] > 0
    assert_same([compiled(*ours, x=x) for _ in range(3)], [step(*theirs, x) for _ in range(3)])


def test_state_sharding_is_refused_with_a_cure():
    with pytest.raises(specjit.SpecjitError, match=r"StateSharding.*device_put"):
        specialize(step, in_shardings=(nnx.StateSharding({nnx.Param: None}), None, None))


def state_of(modules):
    return nnx.state(modules, nnx.Not(nnx.RngKey))


def stop_sharing_a_layer(model):
    model.layers[3] = nnx.Linear(3, 3, rngs=nnx.Rngs(1))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model.layers[2], "rate", 0.0),
        lambda model: vars(model.layers[0]).update(bias=None, use_bias=False),
        lambda model: setattr(model.layers[0], "bias", nnx.Param(jnp.ones(3))),
        lambda model: model.layers[0].kernel.set_value(jnp.eye(3, dtype="bfloat16")),
        lambda model: model.layers[0].kernel.set_metadata(gain=2.0),
        lambda model: setattr(model, "extra", 3.0),
        lambda model: model.layers.append(nnx.relu),
        stop_sharing_a_layer,
    ],
)
def test_a_change_is_seen_once_flax_no_longer_flattens(change):
    def apply(model, x):
        kernel = model.layers[0].kernel
        return model(x) * kernel.get_metadata().get("gain", 1) + getattr(model, "extra", 0)

    f, (ours, _), (theirs, _) = specialize(apply), make(), make()
    x, calls = jnp.arange(12.0).reshape(4, 3), []
    for _ in range(18):
        assert_same(f(ours, x), apply(theirs, x))
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_name))
    f(ours, x)
    sys.setprofile(None)
    assert "apply" in calls and "_pytree__flatten" not in calls
    apply(theirs, x), change(ours), change(theirs)
    assert_same([f(ours, x), state_of(ours)], [apply(theirs, x), state_of(theirs)])


def test_the_function_keeps_no_model_alive():
    f, (model, optimizer) = specialize(step), make()
    for _ in range(20):
        f(model, optimizer, jnp.ones((4, 3)))
    references = [weakref.ref(x) for x in (model, model.layers[0], model.layers[0].kernel[...])]
    del model, optimizer
    gc.collect()
    assert [reference() is None for reference in references] == [True] * 3
