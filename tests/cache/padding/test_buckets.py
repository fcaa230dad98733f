import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_same

import specjit
from specjit import Bucket, SpecjitError, specialize

pytestmark = pytest.mark.slow

ROWS = Bucket({"x": 0}, length="n", out_axes=0)


def data(*shape):
    return jax.device_put(np.random.default_rng(0).uniform(1, 2, shape).astype("float32"))


def centre(x, n):
    return x - jnp.mean(x, where=jnp.arange(len(x)) < n)


def test_many_lengths_compile_once_a_size(events):
    f = specialize(centre, buckets=ROWS)
    for n in range(5, 33):
        x = np.asarray(data(n))
        assert_same(f(jax.device_put(x)), x - x.mean())
    assert events.compiles() == 4  # 8, 16, 32 and the check.
    assert specjit.stats(f).padding == pytest.approx(
        1 - sum(range(5, 33)) / (4 * 8 + 8 * 16 + 16 * 32)
    )
    assert "padding" in str(specjit.stats())


def test_grad_compiles_nothing_for_a_new_length(events):
    f, lengths = specialize(centre, buckets=ROWS), (9, 10, 11, 13)
    for n in lengths:
        x, weights, before = data(n), data(n), events.compiles()
        (gradient,) = jax.vjp(f, x)[1](weights)
        assert n == lengths[0] or events.compiles() == before
        assert_same(gradient, np.asarray(weights) - np.asarray(weights).mean())


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.jacfwd, lambda f: lambda x: jax.vmap(f)(x[None])]
)
def test_under_other_transformations(transform):
    expected = transform(lambda x: centre(x, 5))(data(5))
    assert_same(transform(specialize(centre, buckets=ROWS))(data(5)), expected)


def test_two_dimensions_of_a_tree():
    def plain(batch, mask):
        return {"rows": (batch["x"] * mask).sum(1), "same": batch["ids"], "tag": batch["tag"]}

    buckets = [
        Bucket({"batch": 0, "mask": 0}, out_axes=0, sizes=[4, 8]),
        Bucket(
            {"batch": 1, "mask": -1},
            out_axes={"rows": None, "same": 1, "tag": None},
            fill={"batch": 7},
        ),
    ]
    f = specialize(plain, buckets=buckets)
    for shape in (3, 5), (4, 7), (2, 8):
        batch = {"x": data(*shape), "ids": np.ones(shape, "int8"), "tag": "t"}
        assert_same(result := f(batch, np.ones(shape, bool)), plain(batch, np.ones(shape, bool)))
        assert result["same"].dtype == "int8"
    assert specjit.stats(f).size == 1


@pytest.mark.cpu
def test_dtype_device_and_weak_type_are_kept():
    f = specialize(lambda x: x, buckets=Bucket({"x": 0}, out_axes=0))
    halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("d",)), jax.P("d"))
    for x in (
        jax.device_put(jnp.ones(3, "bfloat16"), jax.devices()[2]),
        jnp.full(3, 1.0),
        jax.device_put(data(6), halves),
        jax.random.split(jax.random.key(0), 3),
    ):
        result = f(x)
        assert (jax.typeof(result), result.sharding) == (jax.typeof(x), x.sharding)
        assert (result == x).all()


@pytest.mark.cpu
def test_a_leak_is_an_error_until_it_is_mended():
    plain = lambda x: {"fine": x * 2, "mean": x.mean()}
    out_axes = {"fine": 0, "mean": None}
    f = specialize(plain, buckets=Bucket({"x": 0}, out_axes=out_axes))
    f(data(4))
    for n in 3, 255:
        with pytest.raises(SpecjitError, match=r"output \['mean'\] differs.*where=mask"):
            f(data(n))
    unchecked = specialize(plain, buckets=Bucket({"x": 0}, out_axes=out_axes, check=False))
    assert unchecked(jnp.ones(3))["mean"] == 0.75


def test_a_leak_into_batch_statistics_is_an_error():
    f = specialize(lambda norm, x: norm(x) * 0, buckets=Bucket({"x": 0}, out_axes=0))
    with pytest.raises(SpecjitError, match="updated BatchStat"):
        f(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), data(3, 2))


def test_nan_gradients_from_padding_are_an_error():
    def normalize(w, x):
        return x * w / jnp.linalg.norm(x * w, axis=1, keepdims=True)

    def gradient(f):
        return jax.grad(lambda w: f(w, data(3, 2))[:, 0].sum())(data(2))

    f = specialize(normalize, buckets=Bucket({"x": 0}, out_axes=0))
    f(data(2), data(3, 2))
    with pytest.raises(SpecjitError, match=r"gradient of normalize with respect to w.*nan"):
        gradient(f)
    mended = specialize(normalize, buckets=Bucket({"x": 0}, out_axes=0, fill=1))
    assert_same(gradient(mended), gradient(normalize))


def test_the_check_repeats_no_callback_and_donates_nothing():
    fired = []

    @specialize(buckets=Bucket({"x": 0}, out_axes=(None, 0)), donate_argnames="state")
    def f(state, x):
        jax.lax.fori_loop(0, 2, lambda i, _: jax.debug.callback(fired.append, i), None)
        return state + x.sum(), x

    total, _ = f(state := jnp.zeros(()), jnp.ones(3))
    jax.effects_barrier()
    assert (total, len(fired), state.is_deleted()) == (3, 2, True)

    def through_host(x):
        return jax.pure_callback(lambda v: fired.append(v) or v, x, x)

    with pytest.warns(specjit.CacheWarning, match="not checked"):
        specialize(through_host, buckets=Bucket({"x": 0}, out_axes=0))(jnp.ones(3))
    assert len(fired) == 3


def test_with_literals_guards_and_fallback():
    plain = lambda x, k: x[:, :k] if x.sum() > 0 else -x
    f = specialize(plain, buckets=Bucket({"x": 0}, out_axes=0), fallback=False)
    for n, sign, k in (5, 1, 1), (6, -1, 1), (7, 1, 2), (6, 1, 1):
        assert_same(f(sign * data(n, 3), k), plain(sign * data(n, 3), k))
    eager = specialize(lambda x: x[x < 5].mean(), buckets=Bucket({"x": 0}, out_axes=None))
    with pytest.warns(specjit.FallbackWarning):
        assert [eager(jnp.ones(3)), eager(jnp.ones(3))] == [1, 1]


def test_calls_that_do_not_fit():
    f = specialize(
        lambda x, y, n=None: x + y,
        buckets=Bucket({"x": 0, "y": 0}, out_axes=0, sizes=[4], length="n"),
    )
    assert f(data(0), data(0)).shape == (0,)
    for arguments, message in [
        ((data(5), data(5)), "length 5, beyond the largest bucket, 4"),
        ((data(2), data(3)), "x has 2 on axis 0, but y has 3"),
        ((data(2), {"a": data()}), r"y\['a'\] has shape \(\), with no axis 0"),
        ((1.0, 2.0), "no array to pad"),
        ((data(2), data(2), 2), "Leave 'n' out"),
    ]:
        with pytest.raises(SpecjitError, match=message):
            f(*arguments)
    with pytest.raises(SpecjitError, match="axis 0 is not the padded dimension"):
        specialize(lambda x: x.sum(0), buckets=Bucket({"x": 0}, out_axes=0))(data(3, 5))
    with pytest.raises(SpecjitError, match="fill=-inf does not fit x"):
        specialize(lambda x: x, buckets=Bucket({"x": 0}, out_axes=0, fill=-np.inf))(np.arange(3))


@pytest.mark.parametrize(
    "options",
    [
        {"axes": ["x"]},
        {"axes": {"x": "0"}},
        {"axes": {"y": 0}},
        {"out_axes": "rows"},
        {"sizes": [0]},
        {"sizes": 8},
        {"fill": {"y": 1}},
        {"length": "x"},
        {"length": "m"},
    ],
)
def test_bad_buckets_fail_at_decoration(options):
    with pytest.raises(SpecjitError):
        specialize(centre, buckets=Bucket(**{"axes": {"x": 0}, "out_axes": 0, **options}))


def test_precompile_builds_every_bucket_with_a_bar_on_a_terminal(events, monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    f = specialize(
        centre, buckets=Bucket({"x": 0}, length="n", out_axes=0, sizes=[4, 9], check=False)
    )
    f.precompile(jax.ShapeDtypeStruct((3,), "float32"))
    assert (events.compiles(), capsys.readouterr().err) == (2, "")
    f(data(2)), f(data(7))
    assert events.compiles() == 2
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    f.precompile(data(3))
    assert "2/2" in terminal.getvalue()
    assert f.eval_shape(data(3)).shape == f.lower(data(3)).compile()(data(3)).shape == (3,)
    with jax.disable_jit():
        assert_same(f(data(3)), centre(data(3), 3))


def test_the_check_sees_small_values_and_each_flag():
    f = specialize(
        lambda x, mean: x.mean() if mean else x.sum(), buckets=Bucket({"x": 0}, out_axes=None)
    )
    f(data(5) * 1e-6, False)
    with pytest.raises(SpecjitError, match="Padding leaks"):
        f(data(5) * 1e-6, True)


WHOLE = Bucket({"x": 0}, out_axes=None)


class Pool:
    def __init__(self, offset):
        self.offset = offset

    def __call__(self, x):
        return (x + self.offset).sum()


ones, zeros = np.ones(5, "float32"), np.zeros(5, "float32")


@pytest.mark.parametrize(
    ("plain", "harmless", "leaking"),
    [
        (lambda x, how: getattr(x, how)(), [(ones, "sum")], (ones, "mean")),
        (lambda pool, x: pool(x), [(Pool(0), ones)], (Pool(1), ones)),
        (lambda x: x.sum() if x[0] > 0 else x.mean(), [(ones,)] * 4, (-ones,)),
        (lambda x, k: (x + [0, 1][k]).sum(), [(ones, 0)] * 4, (ones, 1)),
        (lambda x, k: (x + k).sum() if k > 0 else x.sum(), [(ones, 0.0)] * 4, (ones, 1.0)),
        (lambda x: x.mean(), [(np.ones(8, "float32"),)] * 4, (ones,)),
        (lambda x: x.mean(), [(zeros,)] * 4, (ones,)),
        (lambda x, w: (x * w).mean(), [(ones, 0.0)] * 4, (ones, 1.0)),
        (lambda x: bool(x.min() > 0), [], (ones,)),
        (lambda x: f"{len(x)} rows", [], (ones,)),
        (lambda x: (x**2).mean() * 1e-9, [], (ones,)),
        (lambda x: (x**2).mean() * 1e-9, [], (np.arange(5),)),
        (lambda x: jnp.stack([x.sum() * 1e6, x.mean()]), [], (ones,)),
    ],
)
def test_a_pass_covers_no_other_program_and_zeros_prove_nothing(plain, harmless, leaking):
    f = specialize(plain, buckets=WHOLE)
    for arguments in harmless:
        assert_same(f(*arguments), plain(*arguments))
    with pytest.raises(SpecjitError, match="Padding leaks"):
        f(*leaking)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_is_no_leak(dtype):
    def plain(x, w, n):
        mask = (jnp.arange(len(x)) < n)[:, None]
        centred = jnp.where(mask, x - x.mean(0, where=mask), 0)
        return (
            centred.sum(0),
            (centred.T @ centred) @ w,
            jax.nn.softmax(x @ w, 0, where=mask).sum(0),
        )

    rng = np.random.default_rng(0)
    for n in 3, 37, 1000:
        f = specialize(plain, buckets=Bucket({"x": 0}, length="n", out_axes=None))
        x, w = (jnp.asarray(rng.normal(3, 1, shape), dtype) for shape in ((n, 40), (40, 40)))
        assert f(x, w)[0].shape == (40,)


def test_warming_up_on_zeros_checks_once(events):
    f = specialize(lambda x: x.sum(), buckets=WHOLE)
    for n in 5, 6, 7:
        f(np.zeros(n, "float32"))
    assert events.compiles() == 2


def test_the_users_error_leaves_buckets_on(events):
    @specialize(buckets=WHOLE)
    def total(x):
        if jnp.isnan(x).any():
            raise ValueError("bad batch")
        return x.sum()

    with pytest.raises(ValueError, match="bad batch"):
        total(ones * np.nan)
    assert [total(np.ones(n, "float32")) for n in range(33, 43)] == list(range(33, 43))
    assert events.compiles("total") == 2


def test_an_eager_path_gets_the_true_lengths():
    f = specialize(lambda x: x.sum() if x[0] > 0 else x[x < 5].mean(), buckets=WHOLE)
    assert f(ones) == 5
    with pytest.warns(specjit.FallbackWarning):
        assert [f(-ones), f(-ones)] == [-1, -1]


SETTINGS = {"offset": 0}


def test_a_stored_verdict_lapses_with_its_executable(tmp_path, monkeypatch):
    plain = lambda x: (x + SETTINGS["offset"]).sum()
    for compiles in 2, 0:
        specjit.set_cache_dir(tmp_path)  # Reads the records, as a new process would.
        assert (f := specialize(plain, persist=True, buckets=WHOLE))(ones) == 5
        assert specjit.stats(f).compiles == compiles
    monkeypatch.setitem(SETTINGS, "offset", 1)
    with pytest.raises(SpecjitError, match="Padding leaks"):
        specialize(plain, persist=True, buckets=WHOLE)(ones)


def test_a_nearly_full_batch_proves_little():
    f = specialize(lambda x: x.mean(), buckets=WHOLE)
    f(jnp.ones(127, "bfloat16"))
    with pytest.raises(SpecjitError, match="Padding leaks"):
        f(jnp.ones(65, "bfloat16"))


def test_a_masked_array_keeps_its_mask():
    masked = np.ma.array(np.ones(3), mask=[0, 1, 0])
    assert specialize(lambda x: x.mean() * x.sum(), buckets=WHOLE)(masked) == 2


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_result_that_is_not_finite_proves_nothing(poison):
    f = specialize(lambda x: x - x.mean(), buckets=Bucket({"x": 0}, out_axes=0))
    f(np.array([1, 2, poison], "float32"))
    with pytest.raises(SpecjitError, match="Padding leaks"):
        f(np.array([1, 2, 3], "float32"))


def test_the_same_operation_on_another_axis_gets_its_own_check():
    def plain(x):
        return x - x.mean(axis=1 if len(x) <= 8 else 0, keepdims=True)

    f, x = specialize(plain, buckets=Bucket({"x": 0}, out_axes=0)), np.arange(40.0).reshape(20, 2)
    f(x[:5])
    with pytest.raises(SpecjitError, match="Padding leaks"):
        f(x)
