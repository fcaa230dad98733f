"""An array on an object or in a global becomes an input once it is seen to change."""

import collections
import concurrent.futures
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, check

import specjit
from specjit import Bucket, specialize

x = jnp.arange(1.0, 4.0)


class Model:
    def __init__(self):
        self.params = {"w": x * 1, "b": x * 0}

    def apply(self, x):
        return x * self.params["w"] + self.params["b"]

    def train(self):
        self.params = jax.tree.map(lambda p: p + 1, self.params)


@pytest.mark.parametrize(
    "options",
    [{}, {"persist": True}, {"donate_argnames": "x"}, {"out_shardings": x.sharding}],
)
def test_new_parameters_on_every_step_cost_two_compiles(events, options):
    f, model = specialize(Model.apply, **options), Model()
    for _ in range(10):
        assert_same(f(model, x + 0), model.apply(x))
        model.train()
    assert events.compiles("apply") == 2
    assert "as arguments" in specjit.explain(f)


def test_a_user_dict_batch(events):
    @specialize
    def total(batch):
        return batch["ids"].sum() + batch["mask"].sum()

    for n in range(6):
        check(total, collections.UserDict(ids=x + n, mask=x * n))
    assert events.compiles("total") == 2


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w,
        lambda w: float(w[0]),
        lambda w: np.asarray(w)[0],
        lambda w: np.sum(np.array(w)),
        lambda w: w.tolist()[0],
        lambda w: len(str(w)) + sum(str(w).encode()),
        lambda w: w.tobytes()[2],
        pytest.param(lambda w: np.from_dlpack(w)[0], marks=pytest.mark.cpu),
        lambda w: jax.device_get(w)[0],
        lambda w: np.asarray(w.addressable_shards[0].data)[0],
        lambda w: jax.jit(lambda: w * 2)(),
        lambda w: jax.lax.cond(True, lambda: w, lambda: -w),
        lambda w: jax.lax.scan(lambda c, _: (c + w, None), x, length=2)[0],
        lambda w: jax.ensure_compile_time_eval()(lambda: w * 2)(),
        lambda w: jax.ensure_compile_time_eval()(lambda: int(w.sum()))(),
        lambda w: 2 if w[0] > 3 else 5,
        lambda w: jax.pure_callback(lambda: np.asarray(w), x),
        lambda w: jnp.asarray(w, "float16"),
    ],
)
@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_each_use_follows_the_array(read):
    holder = types.SimpleNamespace()
    f = specialize(lambda x: x * read(holder.w))
    for n in range(6):
        holder.w = x + n
        check(f, x)


def test_a_new_shape_and_shared_arrays():
    holder = types.SimpleNamespace()
    f = specialize(lambda x: x * holder.a.sum() - holder.b.sum() * 2)
    for holder.a, holder.b in [[x + 1] * 2, [x + 2] * 2, (x + 3, x), (x[:2], x), (x, x[:1] + 1)]:
        check(f, x)


@pytest.mark.parametrize("around", [jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
@pytest.mark.parametrize("options", [{}, {"buckets": Bucket({"x": 0}, out_axes=0)}])
def test_with_transformations_buckets_and_guards(around, options):
    model, rows = Model(), jnp.stack([x] * 3)
    plain = lambda x, n: x * model.params["w"][0] if n > 0 else x - model.params["b"][0]
    f = specialize(plain, **options)
    for n in 1, 1, -1, 1, -1, -1:
        check(f, rows, n)
        assert_same(around(lambda x: f(x, n))(rows), around(lambda x: plain(x, n))(rows))
        model.train()


@pytest.mark.cpu
def test_an_array_that_moves_to_a_mesh():
    f, model = specialize(Model.apply), Model()
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:3], ("d",)), jax.P("d"))
    for place in None, None, None, sharding, sharding, jax.devices()[1], None:
        model.params = jax.device_put(
            jax.tree.map(lambda p: np.asarray(p) + 1, model.params), place
        )
        check(f, model, x)


def test_lower_keeps_its_arguments_and_others_see_no_tracer():
    model, seen = Model(), []

    def peek():
        return type(model.params["w"])

    @specialize
    def apply(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(peek).result())
        return model.apply(x)

    for _ in range(3):
        model.train(), apply(x)
    assert_same(apply.lower(x).compile()(x), model.apply(x))
    assert set(seen) == {type(x)}


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: jax.jit(lambda x: jax.jit(lambda: w)() * x)(x),
        lambda w, x: x if jnp.isnan(w).any() else w * x,
        lambda w, x: eqx.filter_jit(lambda x: w * x)(x),
    ],
)
@pytest.mark.parametrize("wraps_again", [False, True])
def test_inside_helpers_and_decisions(events, use, wraps_again):
    def step(x):
        return use(holder.w, x)

    holder, f = types.SimpleNamespace(), specialize(step)
    for n in range(5):
        holder.w = x + n
        check(specialize(step) if wraps_again else f, x)
    assert events.compiles("step") == 2
    holder.w = x * jnp.nan
    check(f, x)


def test_an_array_that_is_also_a_donated_argument():
    holder, expected = types.SimpleNamespace(), 3.0
    f = specialize(lambda w: w * 2 + holder.w, donate_argnums=0)
    for is_shared in False, False, False, False, True, True, False, True:
        w = jnp.ones(3)
        holder.w = w if is_shared else w + 0
        assert f(w).tolist() == [expected] * 3


@pytest.mark.parametrize("keeps_first", [False, True])
@pytest.mark.parametrize("use", [jnp.sum, float])
def test_tied_arrays(keeps_first, use):
    holder = types.SimpleNamespace(a=jnp.float32(1))
    f = specialize(lambda x: x * (holder.a is holder.b) + use(holder.a) + use(holder.b))
    for is_tied in False, False, False, True, True, False:
        holder.a = holder.a if keeps_first else jnp.float32(1)
        holder.b = holder.a if is_tied else jnp.float32(1)
        check(f, x)


def test_a_new_scalar_with_the_old_value_that_the_trace_needs(events):
    holder = types.SimpleNamespace()
    f = specialize(lambda x: x * float(holder.eps))
    for eps in 1, 1, 1, 1, 2:
        holder.eps = jnp.float32(eps)
        check(f, x)
    assert specjit.stats(f).misses == 3
