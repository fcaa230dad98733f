"""`dynamic=`: an unmodified function gives `jax.jit`'s results from a few padded programs."""

import concurrent.futures
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, check, compiles

import specjit
from specjit import SpecjitError, specialize
from specjit._ground.jax_api import features

TABLE = np.linspace(0, 1, 300, dtype=np.float32).reshape(100, 3)


def rows(n, width=3):
    return jax.device_put(np.random.default_rng(n).normal(size=(n, width)).astype(np.float32))


def agrees(function, *arguments):
    """With `jax.jit`, which makes one small compile where the plain call would make many."""
    expected = jax.jit(function.__wrapped__)(*arguments)
    for _ in range(3):
        assert_same(result := function(*arguments), expected)
    assert [*map(jax.typeof, jax.tree.leaves(result))] == [
        *map(jax.typeof, jax.tree.leaves(expected))
    ]


def centre(x):
    return x - x.mean(0), x.sum(0) / len(x)


PROGRAMS = {
    "mean and len": centre,
    "ends": lambda x: (x[-1], x[1:] - x[:-1], x[::-1], x[len(x) // 2]),
    "softmax": lambda x: jax.nn.softmax(x @ x.T) @ x,
    "positions": lambda x: (jnp.arange(x.shape[0]), x + TABLE[0], x + jnp.asarray(TABLE)[: len(x)]),
    "joined and sorted": lambda x: (jnp.concatenate([x, x]), jnp.sort(x, 0), jnp.median(x, 0)),
    "gather and scatter": lambda x: (x[jnp.array([0, 45, 99])], x.at[jnp.array([1, 45])].add(1)),
    "scan": lambda x: jax.lax.scan(lambda carry, row: (carry / 2 + row, carry), x[0], x),
    "gradient": jax.grad(lambda x: jnp.log(jnp.linalg.norm(x, axis=1)).mean()),
    "a named axis": jax.vmap(lambda x: x - jax.lax.pmean(x, "rows"), axis_name="rows"),
    "sizes as results": lambda x: (x.shape, x.size, len(x) / 2),
    "lengths given to JAX": lambda x: x / jnp.sqrt(len(x)) + jnp.maximum(x.shape[0], 45),
    "Python's floats": lambda x: (jnp.arange(len(x)) < 0.3 * len(x), len(x) ** -0.5 * 2 + 1),
    "what the range decides": lambda x: x if 8 < len(x) != 100 and len(x) / 2 < 50 else -x,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_program_serves_a_range_of_lengths(name):
    f = specialize(PROGRAMS[name], dynamic={"x": 0})
    for n in 33, 50:
        agrees(f, rows(n))
    assert compiles(f) == 1 and "per shape" not in specjit.explain(f)


def test_slices_of_keys():
    f = specialize(lambda keys: jax.random.key_data(jnp.roll(keys[::-1], 1)[1:]), dynamic=True)
    for n in 5, 6, 7:
        agrees(f, jax.random.split(jax.random.key(0), n))
    assert compiles(f) == 2


def test_the_first_shape_is_exact_and_stays_so(events):
    f = specialize(centre, dynamic=True)
    inputs = [rows(n) for n in (40, 41, 33, 64, 40, 50)]
    results = [f(x) for x in inputs]
    assert events.compiles() == 2
    assert "(x: f32[40,3])" in specjit.explain(f) and "(x: f32[33..64,3])" in specjit.explain(f)
    assert specjit.stats(f).padded_elements == 3 * (23 + 31 + 14)
    for x, (centred, _) in zip(map(np.asarray, inputs), results, strict=True):
        np.testing.assert_allclose(centred, x - x.mean(0), atol=1e-5)


def test_the_default_is_one_program_per_shape():
    f = specialize(centre)
    f(rows(5)), f(rows(6)), f(rows(7))
    assert compiles(f) == 3


def test_without_jaxs_private_names_each_shape_has_a_program(monkeypatch):
    monkeypatch.setattr(features.PADDING, "is_on", lambda: False)
    f = specialize(centre, dynamic={"x": 0})
    f.precompile(rows(5)), agrees(f, rows(5)), agrees(f, rows(6))
    assert compiles(f) == 2


def test_each_length_has_one_of_a_few_sizes():
    f = specialize(lambda x: x[::-1], dynamic={"x": 0})
    for n in range(400):
        np.testing.assert_array_equal(f(np.arange(n, dtype=np.int32)), np.arange(n)[::-1])
    assert compiles(f) == len([0, 1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512])


def test_lengths_0_and_1_keep_their_meaning():
    f = specialize(lambda x, y: (jnp.squeeze(x[:1]), (x + y).sum(0)), dynamic=True)
    for n, m in (5, 5), (6, 6), (1, 1), (0, 0), (7, 1), (1, 7):
        agrees(f, rows(n), rows(m))
    before = compiles(f)
    agrees(f, rows(8), rows(8))
    assert compiles(f) == before
    with pytest.raises(ValueError, match="zero-size"):
        specialize(lambda x: x.max(0), dynamic={"x": 0})(rows(0))


def test_axes_that_change_together_and_apart():
    def attend(w, batch, memory):
        scores = batch["x"] @ w @ memory.T + batch["edges"][1:, :1]
        return jax.nn.softmax(scores) @ memory, scores

    f = specialize(attend, dynamic=True)

    def call(n, m):
        agrees(f, rows(3), {"x": rows(n), "edges": rows(n + 1), "tag": None}, rows(m))

    call(10, 20), call(11, 25), call(16, 17)
    assert compiles(f) == 2
    assert "w: f32[3,3], batch['edges']: f32[10..17,3], batch['x']: f32[9..16,3]" in (
        specjit.explain(f)
    )


def test_lengths_that_were_equal_may_part():
    f = specialize(lambda x, y: x @ y.T, dynamic={"x": 0, "y": 0})
    for n, m in (5, 5), (6, 7), (8, 8), (7, 5):
        agrees(f, rows(n), rows(m))
    assert compiles(f) == 2


def test_lengths_that_must_agree_are_tied_again():
    f = specialize(lambda x, y: x[1:] * y, dynamic={"x": 0, "y": 0})
    for n in 10, 11, 12:
        agrees(f, rows(n + 1), rows(n))
    assert compiles(f) == 1


def test_a_bad_call_raises_jaxs_error_and_teaches_nothing():
    f = specialize(lambda x, y: x + y, dynamic=True)
    f(rows(10), rows(10)), f(rows(11), rows(11))
    with pytest.raises(TypeError, match=r"\(12, 3\), \(16, 3\)"):
        f(rows(12), rows(16))
    agrees(f, rows(13), rows(13))
    assert compiles(f) == 2


def test_names_reach_through_a_wrapper():
    f = specialize(jax.grad(lambda w, x: (x @ w).mean()), dynamic={"x": 0})
    agrees(f, rows(3), rows(5))
    assert "args[0]: f32[3,3], args[1]: f32[5..8,3]" in specjit.explain(f)
    check(f, rows(3), x=rows(5))
    assert "kwargs['x']: f32[5..8,3]" in specjit.explain(f)


def test_a_square_mask_and_negative_axes():
    f = specialize(lambda x, mask: jnp.where(mask, x[:, :1], 0), dynamic={"x": -2, "mask": (0, 1)})
    for n in 5, 7:
        agrees(f, rows(n), np.tri(n, dtype=bool))
    assert compiles(f) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": "x"}, "dynamic takes True, False, or the axes"),
        ({"dynamic": {"x": 0.5}}, "dynamic takes"),
        ({"dynamic": {"y": 0}}, "'y', which is not a parameter. The parameters are: 'x'"),
        ({"dynamic": {"x": 0}, "static": "x"}, "both static and dynamic"),
        ({"dynamic": {"x": 2}}, r"axis 2 of x, which has the shape \(5, 3\)"),
        ({"dynamic": True, "buckets": specjit.Bucket({"x": 0}, out_axes=0)}, "cannot be combined"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SpecjitError, match=message):
        specialize(centre, **options)(rows(5))


def test_a_factory_cannot_have_dynamic_axes():
    with pytest.raises(SpecjitError, match="given exact shapes"):
        specjit.generated(lambda x: centre, dynamic=True)


def test_trees_that_jax_cannot_flatten():
    f, cycle = specialize(lambda tree: 1, dynamic=True), []
    cycle.append(cycle)
    with pytest.raises(SpecjitError, match="contains itself"):
        f(cycle)
    with pytest.warns(specjit.FallbackWarning, match="cannot flatten"):
        assert f({1: rows(5), "a": rows(5)}) == 1


@pytest.mark.parametrize("sample", [rows(12), jax.ShapeDtypeStruct((12, 3), np.float32)])
def test_precompile_covers_every_shorter_length(sample, events):
    f = specialize(centre, dynamic={"x": 0})
    f.precompile(sample)
    before = events.compiles()
    with specjit.no_compiles():
        assert [len(f(rows(n))[0]) for n in range(1, 17)] == list(range(1, 17))
        with pytest.raises(SpecjitError, match=r"f32\[17..32,3\]"):
            f(rows(17))
    assert events.compiles() == before


def test_precompile_of_a_function_that_needs_the_length():
    f = specialize(lambda x: x / np.sqrt(len(x)), dynamic={"x": 0}, fallback=False)
    f.precompile(jax.ShapeDtypeStruct((6, 3), np.float32))
    assert "NumPy is given a length" in specjit.explain(f)
    with specjit.no_compiles():
        check(f, rows(6))


def test_ahead_of_time_methods_describe_the_exact_call():
    f = specialize(centre, dynamic={"x": 0})
    assert f.eval_shape(rows(5))[0].shape == (5, 3)
    assert_same(f.lower(rows(5)).compile()(rows(5)), f(rows(5)))


def test_guards_see_only_true_entries():
    def plain(x, repeats, rate):
        x = x if x.min() > 0 and rate > 0 else -x[1:]
        return jnp.tile(x.sum(0), repeats), x

    f = specialize(plain, dynamic={"x": 0})
    for n in 5, 7:
        for sign in 1, -1:
            check(f, np.full((n, 3), sign, np.float32), 2, 0.5)
    assert compiles(f) == 2 and "behind guards" in specjit.explain(f)


def test_one_path_may_need_a_program_per_shape(unconverted):
    f = specialize(lambda x: x if x.sum() > 0 else x / np.sqrt(len(x)), dynamic={"x": 0})
    for n, sign in (5, 1), (6, -1), (7, 1), (6, 1):
        check(f, np.full(n, sign, np.float32))
    assert "Some calls get one program per shape: NumPy" in specjit.explain(f)
    assert not specjit.stats(f).fallbacks


def test_a_branch_that_cannot_convert_keeps_its_padded_programs():
    f = specialize(lambda x: x[1:] if x.min() > 0 else x, dynamic={"x": 0})
    for n in 5, 7:
        check(f, np.ones(n, np.float32))
    assert compiles(f) == 1


def test_masks_on_padded_arguments():
    f = specialize(lambda x: (x[x < 1].mean(), x[x[:, 0] < 1], x * 2), dynamic={"x": 0})
    for n in 5, 7:
        check(f, rows(n))
    assert compiles(f) == 1


def test_what_cannot_compile_runs_eagerly_on_the_real_arguments():
    f = specialize(lambda x: np.asarray(x).mean(0), dynamic={"x": 0})
    with pytest.warns(specjit.FallbackWarning):
        check(f, rows(5))


def test_facts_and_methods():
    class Scaler:
        scale = 2.0

        @specialize(dynamic=True)
        def apply(self, x):
            return x.mean(0) * self.scale

    scaler = Scaler()
    for n in 5, 6, 7:
        check(scaler.apply, rows(n))
    scaler.scale = 3.0
    check(scaler.apply, rows(7))
    assert compiles(scaler.apply) == 3


def test_grad_and_vmap_share_programs_too():
    def loss(w, x):
        unit = x / jnp.linalg.norm(x, axis=1, keepdims=True)  # NaN in a row of zeros.
        return jnp.tanh(unit @ w).mean(), unit

    def transformed(function):
        grad = jax.grad(lambda w, x: function(w, x)[0] + function(w, x)[1][-1].sum(), (0, 1))
        return lambda w, x: (grad(w, x), jax.vmap(function, (None, 0))(w, jnp.stack([x, -x])))

    f = specialize(loss, dynamic={"x": 0})
    for n in 5, 7:
        assert_same(transformed(f)(rows(3), rows(n)), jax.jit(transformed(loss))(rows(3), rows(n)))
    assert compiles(f) == 2


def test_nothing_is_padded_inside_a_program():
    inner = specialize(centre, dynamic={"x": 0})
    assert "pad" not in str(jax.make_jaxpr(inner)(rows(5)))
    outer = specialize(lambda x: inner(x)[0] * jax.jit(centre)(x)[1], dynamic={"x": 0})
    for n in 5, 7:
        agrees(outer, rows(n))
    assert compiles(outer) == 1


def test_callbacks_and_random_draws_see_no_padding():
    seen = []

    def noisy(key, x):
        jax.debug.callback(lambda x: seen.append(x.shape), x)
        return x + jax.random.uniform(key, x.shape)

    f = specialize(noisy, dynamic={"x": 1})
    agrees(f, jax.random.key(0), rows(2, 5))
    jax.effects_barrier()
    assert set(seen) == {(2, 5)}


def test_donation_debug_nans_and_the_transfer_guard():
    f = specialize(lambda x: x / x, dynamic={"x": 0}, donate_argnames="x")
    with jax.debug_nans(True):
        assert f(rows(5)).shape == (5, 3)
    x = rows(6)
    with jax.transfer_guard("disallow"):
        assert f(x).shape == (6, 3)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        specialize(lambda x: x / x, dynamic={"x": 0})(jnp.zeros(5))


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    f = specialize(centre, dynamic=True)
    for spec in P(None, "d"), P("d"):
        for n in 10, 12, 14:
            x = jax.device_put(rows(n, 4), NamedSharding(mesh, spec))
            with jax.set_mesh(mesh):
                agrees(f, x)
                assert f(x)[0].sharding.is_equivalent_to(x.sharding, 2)
    assert "f32[9..16,4] with sharding" in specjit.explain(f)


def test_threads():
    f = specialize(centre, dynamic=True)
    inputs = [np.asarray(rows(n)) for n in range(9, 33)] * 4
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, (centred, mean) in zip(inputs, pool.map(f, inputs), strict=True):
            np.testing.assert_allclose(centred + np.asarray(mean), x, atol=1e-5)
            np.testing.assert_allclose(mean, x.mean(0), atol=1e-5)
    assert compiles(f) <= 2 + 4  # Each thread's first call may be taken for the first.
    assert type(len).__name__ == "builtin_function_or_method"


def test_it_pickles_clears_and_holds_no_argument():
    f = pickle.loads(pickle.dumps(specialize(jnp.mean, dynamic=True)))
    x = rows(6)
    f(rows(5)), f(x)
    gone = weakref.ref(x)
    del x
    gc.collect()
    assert gone() is None and "5..8" in specjit.explain(f)
    f.cache_clear()
    f(rows(6))
    assert "5..8" not in specjit.explain(f)


def test_a_later_process_neither_traces_nor_compiles(project):
    project.write(
        "main.py",
        """
        import json, sys
        import jax, numpy as np, specjit

        @specjit.specialize(dynamic={"x": 0}, persist=True)
        def f(x):
            return (x[1:] if x.min() > 0 else x) * 2 / len(x)

        @specjit.specialize(dynamic={"x": 0}, persist=True)
        def g(x):
            return x / np.sqrt(len(x))

        x = np.ones(int(sys.argv[1]), np.float32)
        result, _ = f(x), g(x[:5])
        stats = specjit.stats()
        print(json.dumps([result.tolist(), stats.compiles, stats.failed_traces]))
        """,
    )
    assert project.run("main.py", 5)[:2] == [pytest.approx([0.4] * 4), 2]
    assert project.run("main.py", 8) == [[0.25] * 7, 0, 0]
