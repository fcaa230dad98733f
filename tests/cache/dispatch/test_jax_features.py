"""Transformations, sharding, donation, debugging flags and other libraries' trees."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, check

import specjit
from specjit import specialize

x = np.arange(8, dtype="float32")


def mesh():
    return jax.sharding.Mesh(jax.devices(), ("d",))


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.vmap,
        jax.jacfwd,
        jax.checkpoint,
        lambda f: jax.grad(lambda v: f(v).sum()),
        lambda f: lambda v: jax.lax.scan(lambda c, e: (c + f(e), c), 0.0, v),
        lambda f: jax.shard_map(f, mesh=mesh(), in_specs=P("d"), out_specs=P("d")),
    ],
)
def test_under_transformations(transform):
    plain = lambda v, act: act(v) * 2
    f = specialize(plain, fallback=False)
    check(f, x, jnp.sin)
    for _ in range(2):
        assert_same(
            transform(lambda v: f(v, jnp.sin))(x), transform(lambda v: plain(v, jnp.sin))(x)
        )


def test_tracers_in_closures_and_literals():
    class Holder:
        @specialize
        def apply(self, v):
            return v * self.w

    def loss(w):
        held[0], holder.w = w, w
        return closed(2.0) + holder.apply(3.0)

    held, holder, closed = [None], Holder(), specialize(lambda v: v * held[0])
    with pytest.warns(specjit.FallbackWarning, match="holds a tracer"):
        assert [jax.value_and_grad(loss)(w) for w in (1.0, 2.0)] == [(5, 5), (10, 5)]


def test_placement_follows_jit():
    plain = lambda v: v * 2
    f, sharded = specialize(plain), NamedSharding(mesh(), P("d"))
    inputs = [jnp.asarray(x), *(jax.device_put(x, to) for to in (sharded, *jax.devices()[:2]))]
    for value in inputs * 3:
        ours, theirs = f(value), jax.jit(plain)(value)
        assert (ours.sharding, ours.committed) == (theirs.sharding, theirs.committed)
    assert "sharding" in specjit.explain(f).partition("Recent")[2]


def test_sharding_options():
    split, whole = NamedSharding(mesh(), P("d")), NamedSharding(mesh(), P())
    f = specialize(
        lambda a, n, b: {"a": a * n, "b": b["v"], "tag": "t"},
        static="n",
        in_shardings=(split, whole),
        out_shardings={"a": whole, "b": split, "tag": None},
    )
    result = check(f, x, 2, {"v": x})
    assert (result["a"].sharding, result["b"].sharding) == (whole, split)
    assert f.lower(x, 2, {"v": x}).compile().input_shardings[0] == (split, {"v": whole})
    with pytest.raises(specjit.SpecjitError, match="in_shardings has more entries"):
        specialize(lambda a: a, in_shardings=(split, split))(x)


@pytest.mark.parametrize("option", [{"donate_argnums": 2}, {"donate_argnames": "b"}])
def test_donation(option):
    f = specialize(lambda a, mode, b: (a + 1, b + 1), **option)
    for _ in range(4):
        a, b = jnp.ones(3), jnp.ones(3)
        assert_same(f(a, "mode", b=b), (np.full(3, 2.0), np.full(3, 2.0)))
        assert (a.is_deleted(), b.is_deleted()) == (False, True)


def test_typed_keys_and_refs():
    f = specialize(lambda key: (jax.random.split(key)[0], jax.random.normal(key)))
    for impl in ["threefry2x32"] * 4 + ["rbg"] * 4:
        key = jax.random.key(3, impl=impl)
        (ours, draw), (theirs, expected) = f(key), f.__wrapped__(key)
        assert ours == theirs
        assert_same(draw, expected)

    @specialize(fallback=False)
    def increment(ref):
        ref[...] += 1

    ref = jax.new_ref(jnp.zeros(()))
    for _ in range(4):
        increment(ref)
    assert ref[...] == 4


def test_an_equinox_model_with_optax(events):
    model, optimizer = eqx.nn.MLP(8, 1, 4, 1, key=jax.random.key(0)), optax.adam(0.1)

    def step(model, state):
        grads = eqx.filter_grad(lambda m: m(x).sum() ** 2)(model)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state

    f = specialize(step, fallback=False)
    ours = theirs = model, optimizer.init(eqx.filter(model, eqx.is_array))
    for _ in range(4):
        ours = f(*ours)
    assert events.compiles("step") == 1
    for _ in range(4):
        theirs = eqx.filter_jit(step)(*theirs)
    assert_same(ours, theirs)
    check(specialize(model, fallback=False), x)


def test_an_optax_schedule_as_a_static(events):
    @specialize(static="optimizer", fallback=False)
    def f(grads, state, optimizer):
        return optimizer.update(grads, state, grads)[0]

    for _ in range(3):
        optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0.1, 1.0, 5, 10))
        f(x, optimizer.init(x), optimizer)
    assert events.compiles("f") == 1


def test_disable_jit_runs_plain_and_leaves_nothing():
    f = specialize(lambda v: isinstance(v, jax.core.Tracer))
    assert [f(x) for _ in range(4)] == [True] * 4
    before = specjit.stats(f)
    with jax.disable_jit():
        assert not f(x) and not f(x[:2])
    assert specjit.stats(f) == before


@pytest.mark.parametrize("warm_calls", [0, 4])
def test_debug_nans(warm_calls):
    f = specialize(lambda v: jnp.log(v))
    for _ in range(warm_calls):
        f(x + 1)
    with jax.debug_nans(True):
        for _ in range(4):
            with pytest.raises(FloatingPointError, match="log"):
                f(-x)
            f(x + 1)
    assert specjit.stats(f).fallbacks == 0


def test_no_tracing():
    f = specialize(lambda v: v + 1)
    f(x)
    with jax.no_tracing(True):
        f(x), f(x), f(x)
        with pytest.raises(RuntimeError, match="no_tracing"):
            f(x[:2])


def test_a_committed_array_is_moved_to_meet_in_shardings():
    whole = NamedSharding(mesh(), P())
    f = specialize(lambda v: v * 2, in_shardings=whole)
    assert check(f, jax.device_put(x, jax.devices()[0])).sharding == whole


def test_a_callback_reaches_its_own_calls_object():
    @specialize(static="log")
    def f(v, log):
        jax.debug.callback(lambda v: log.append(float(v)), v)

    logs = [[] for _ in range(4)]
    for i, log in enumerate(logs):
        f(float(i), log)
        jax.effects_barrier()
    assert logs == [[0], [1], [2], [3]]


@pytest.mark.parametrize("persist", [False, True])
@pytest.mark.cpu
def test_each_mesh_gets_its_own_devices(persist):
    plain = lambda seed: jax.lax.with_sharding_constraint(jnp.arange(8.0) * seed, P("d"))
    functions = [specialize(plain, persist=persist) for _ in range(2)]
    for f, order in zip(functions, [(0, 2, 0), (2, 0)], strict=True):
        for first in order:
            devices = jax.devices()[first : first + 2]
            with jax.set_mesh(jax.sharding.Mesh(devices, ("d",))):
                assert all(f(1.0).devices() == set(devices) for _ in range(4))
    assert specjit.stats(f).disk_hits == persist


@pytest.mark.parametrize("persist", [False, True])
def test_each_layout_gets_its_own_program(persist):
    rows = jax.device_put(x.reshape(2, 4), jax.devices()[0])
    columns = jax.device_put(rows, Format(Layout((1, 0)), rows.sharding))
    for _ in range(2):
        f = specialize(lambda v: v * 2, persist=persist)
        f.precompile(jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=rows.format))
        check(f, rows), check(f, columns), check(f, rows)
        assert specjit.stats(f).size == 2


def test_clear_caches_frees_and_traces_again():
    gain = 1.0
    f = specialize(lambda v: v * gain)
    check(f, x)
    gain = 2.0
    jax.clear_caches()
    assert specjit.stats(f).size == 0
    check(f, x)


@pytest.mark.parametrize(
    "plain", [jax.random.normal, lambda k: 1 if jax.random.normal(k) > 0 else 2]
)
def test_key_reuse_is_noticed(plain):
    f = specialize(lambda key: plain(key), fallback=False)
    with jax.debug_key_reuse(True):
        for seed in range(6):
            f(key := jax.random.key(seed))
        with pytest.raises(jax.errors.KeyReuseError):
            f(key)


def test_guards_make_no_implicit_transfer():
    f, on_device = specialize(lambda v: v * 2 if v.sum() > 0 else v), jnp.asarray(x)
    with jax.transfer_guard("disallow"):
        results = [f(on_device) for _ in range(4)]
    assert_same(results, [x * 2] * 4)


def test_pgle_profiles_as_it_does_for_jit(project):
    project.write(
        "main.py",
        """
        import jax, jax.numpy as jnp, specjit
        from jax._src import profiler

        x, runs, trace = jnp.ones(3), [], profiler.PGLEProfiler.trace
        profiler.PGLEProfiler.trace = lambda runner: runs.append(runner) or trace(runner)
        jax.config.update("jax_enable_pgle", True)
        counts = []
        for jit in jax.jit, specjit.specialize:
            f = jit(lambda x: x * 2)
            runs.clear(), [f(x) for _ in range(3)]
            counts.append(sum(runner is not None for runner in runs))
        print(counts)
        """,
    )
    theirs, ours = project.run()
    assert ours == theirs > 0


@pytest.mark.filterwarnings("ignore:backend and device:DeprecationWarning")
@pytest.mark.cpu
def test_a_loaded_executable_moves_its_input_to_its_device():
    plain, (_, second, third, _) = lambda v: v * 2, jax.devices()
    for loaded in 0, 1:
        f = specialize(plain, device=second, persist=True)
        assert check(f, jax.device_put(x, third)).device == second
        assert specjit.stats(f).disk_hits == loaded


def test_a_ref_argument_is_stored():
    def increment(ref):
        ref[...] += 1

    ref = jax.new_ref(jnp.zeros(()))
    for loaded in 0, 1:
        (f := specialize(increment, persist=True))(ref)
        assert (specjit.stats(f).disk_hits, ref[...]) == (loaded, loaded + 1)
