"""What a trace did not read, or what leaves its program the same, compiles nothing."""

import argparse
import functools
import gc
import io
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import assert_same, check, live_executables

import specjit
from specjit import RecompileWarning, SpecjitError, specialize

x = jnp.arange(1.0, 4.0)


class Trainer:
    def __init__(self):
        self.rate, self.losses, self.log = 0.5, [], io.StringIO()
        self.data, self.batches = np.zeros(10**7), iter(range(9))

    def step(self, x):
        return x * self.rate


def test_unread_attributes_are_not_in_the_key(events):
    f, trainer = specialize(Trainer.step), Trainer()
    for _ in range(40):
        trainer.losses.append(f(trainer, x))
    check(f, Trainer(), x)
    assert (events.traces("step"), events.compiles("step")) == (1, 1)


STATE, DEBUG, STEP, TRACES = {"step": 0, "lr": 0.5}, False, 0, 0


def test_unread_entries_and_branches_are_not_in_the_key(events, monkeypatch):
    @specialize
    def step(x):
        if DEBUG:
            print(STEP)
        return x * STATE["lr"]

    for n in range(5):
        monkeypatch.setitem(STATE, "step", n), monkeypatch.setitem(globals(), "STEP", n)
        check(step, x)
    assert events.traces("step") == 1


def test_the_same_program_is_not_compiled_again(events):
    trainer = Trainer()

    @specialize
    def step(x):
        return x * (trainer.rate > 0)

    for trainer.rate in 1, 2, 3, -1, 4:
        check(step, x)
    assert (events.traces("step"), events.compiles("step")) == (3, 2)


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_grad, jax.grad, jax.checkpoint])
def test_a_trace_counter_counts_once(wrap):
    seen, count, before = [], 0, TRACES

    def loss(x):
        global TRACES
        nonlocal count
        TRACES = TRACES + 1
        count += 1
        seen.append("traced")
        return (x * x).sum()

    f = specialize(wrap(loss))
    for _ in range(4):
        f(x), f(x[:2])
    assert (TRACES - before, count, len(seen), specjit.stats(f).misses) == (2, 2, 2, 2)


def test_jaxprs_are_keyed(events):
    @specialize
    def evaluate(jaxpr, x):
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, x)

    for k in 2, 3, 2, 3:
        check(evaluate, jax.make_jaxpr(lambda v: jnp.where(v > 1, v * k, 0))(x), x)
    assert events.traces("evaluate") == 2


class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width)(x)


def test_wrapping_again_finds_the_programs(events):
    def double(x):
        return x * 2 if x[0] > 0 else x[1:]

    params = Net(2).init(jax.random.key(0), x)
    for _ in range(3):
        check(specialize(double), x), check(specialize(double), -x)
        check(specialize(Trainer().step), x), check(specialize(Net(2).apply), params, x)
    assert [events.compiles(name) for name in ("double", "step", "apply")] == [2, 1, 1]


def apply(net, x):
    return net(x)


WRAPPERS = {
    "filter_vmap": lambda net: eqx.filter_vmap(net, in_axes=None, axis_size=2),
    "filter_grad": eqx.filter_grad,
    "filter_value_and_grad": eqx.filter_value_and_grad,
    "filter_checkpoint": eqx.filter_checkpoint,
    "filter_jit": eqx.filter_jit,
    "two of them": lambda net: eqx.filter_checkpoint(eqx.filter_grad(net)),
    "Equinox's Partial": lambda net: eqx.Partial(apply, net),
    "JAX's Partial": lambda net: jax.tree_util.Partial(apply, net),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_wrapping_a_pytree_again_with_new_weights(kind):
    for seed in range(3):
        net = eqx.nn.Linear(3, "scalar", key=jax.random.key(seed))
        wrapper = WRAPPERS[kind](net)
        assert_same(specialize(wrapper)(x), wrapper(x))
    assert (specjit.stats().misses, specjit.stats().compiles) == (1, 1)


class Scaler(Trainer):
    def __call__(self, *arrays):
        return arrays[-1] * self.rate


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: jax.tree_util.Partial(f, x),
        lambda f: jax.tree_util.Partial(functools.partial(f, 1), x),
        lambda f: jax.tree_util.Partial(jax.jit(f), x),
        lambda f: jax.tree_util.Partial(specialize(f), x),
        lambda f: eqx.Partial(f, x),
        lambda f: eqx.filter_jit(jax.jit(f)),
        eqx.filter_jit,
        eqx.filter_vmap,
        eqx.filter_checkpoint,
    ],
)
@pytest.mark.parametrize(
    "take", [lambda s: s, lambda s: s.__call__, lambda s: lambda *a: a[-1] * s.rate]
)
def test_what_a_pytree_wraps_is_still_watched(wrap, take):
    wrapper = wrap(take(scaler := Scaler()))
    f = specialize(wrapper)
    for scaler.rate in 1, 2:
        assert_same((f(x), specialize(wrapper)(x)), (x * scaler.rate,) * 2)


@pytest.mark.parametrize("auto", [True, False])
@pytest.mark.parametrize("count", [2, np.array([1, 1])])
def test_a_partial_keeps_the_values_that_jit_would(auto, count):
    plain = jax.tree_util.Partial(lambda w, n, x: (w * x)[: np.sum(n)], x, count)
    assert_same(specialize(plain, auto=auto)(x), jax.jit(plain)(x))


def test_programs_go_with_the_plain_function():
    def triple(x):
        return x * 3

    before, reference = live_executables(), weakref.ref(triple)
    specialize(triple)(x)
    assert live_executables() == before + 1
    del triple
    gc.collect()
    assert (reference(), live_executables()) == (None, before)


def test_an_optimizer_that_is_built_again(events):
    def linen(state):
        return state.apply_gradients(grads=state.params)

    def in_place(model, optimizer):
        optimizer.update(model, nnx.state(model, nnx.Param))

    def make():
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)

    f, g = specialize(linen), specialize(in_place)
    for rate in 0.1, 0.1, 0.2, 0.1:
        state = TrainState.create(apply_fn=Net(2).apply, params={"w": x}, tx=optax.adam(rate))
        assert check(f, state).tx is state.tx
        ours, theirs = make(), make()
        g(*ours), in_place(*theirs)
        assert_same(ours[0].kernel[...], theirs[0].kernel[...])
    assert (events.traces("linen"), events.traces("in_place")) == (2, 2)


@pytest.mark.parametrize("options", [{}, {"persist": True}, {"static": "args"}])
def test_ignore(options, monkeypatch):
    def step(args, batch):
        assert args.run and STATE["step"] >= 0
        return batch["x"] * args.rate, batch["name"]

    f = specialize(step, ignore=("args.run", 'STATE["step"]', "batch['name']"), **options)
    for n in range(6):
        monkeypatch.setitem(STATE, "step", n)
        args = argparse.Namespace(run=f"run {n}", rate=n // 3)
        check(f, args, {"x": x, "name": f"{n}.png"})
    assert specjit.stats(f).misses == 2


@pytest.mark.parametrize("make", [dict, argparse.Namespace])
@pytest.mark.parametrize(
    "pairs",
    [
        [(0, 1), (1, 1), (2, 0)],
        [(None, "a"), ("a", "a"), ("b", None), ("b", "c")],
        [(True, 0.5), (False, 1.5)],
        [(["a"], ["a"]), (["b"], ["c"])],
        [[["a"]] * 2, (["b"], ["c"])],
    ],
)
def test_an_ignored_value_that_is_returned_is_the_calls_own(make, pairs):
    def split(batch):
        a, b = (batch["a"], batch["b"]) if make is dict else (batch.a, batch.b)
        return a, b[0] if isinstance(b, list) else b, "a", 1

    f = specialize(split, ignore=("batch['a']", "batch['b']", "batch.a", "batch.b"))
    for a, b in pairs:
        assert f(make(a=a, b=b)) == split(make(a=a, b=b))


def test_a_bad_path_to_ignore_is_refused():
    with pytest.raises(SpecjitError, match=r"ignore takes paths such as .* not 'a \+ b'"):
        specialize(abs, ignore="a + b")


def test_the_warning_offers_ignore_for_file_names():
    f = specialize(lambda batch: batch["x"])
    with pytest.warns(RecompileWarning, match=r"""ignore="batch\['name'\]\""""):
        for n in range(40):
            f({"x": x, "name": f"{n}.png"})
