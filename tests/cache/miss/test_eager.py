import concurrent.futures
import dataclasses
import enum
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.experimental import checkify
from support import assert_same, check, compiles

import specjit
from specjit import FallbackWarning, specialize

x = jnp.array([1.0, -2.0, 3.0, 4.0])


def write_in_place(x, n):
    x = x.copy()
    x[0] = 1
    return x


UNTRACEABLE = [
    lambda x, n: x if x[0] > 0 else -x,
    lambda x, n: int(x[0]),
    lambda x, n: x[0].item(),
    lambda x, n: x.tolist(),
    lambda x, n: list(range(n)),
    lambda x, n: [1, 2, 3][n],
    lambda x, n: {2: 5}[n],
    lambda x, n: jnp.arange(n),
    lambda x, n: jnp.nonzero(x),
    lambda x, n: jnp.unique(x),
    lambda x, n: jnp.sum(x, axis=n - 2),
    lambda x, n: jax.lax.top_k(x, n),
    lambda x, n: jax.lax.scan(lambda c, _: (c + 1, c), 0, length=n),
    lambda x, n: np.sin(x),
    lambda x, n: scipy.special.erf(x),
    lambda x, n: x[x > 0],
    lambda x, n: jnp.zeros(n),
    lambda x, n: x.reshape(n, -1),
    lambda x, n: f"{x[0]:.3f}",
    lambda x, n: [0] * n,
    lambda x, n: x[:n],
    lambda x, n: jnp.sort(x, axis=n - 2),
    write_in_place,
]


@pytest.mark.parametrize("plain", UNTRACEABLE)
def test_each_pattern_falls_back_once(events, plain):
    f = specialize(plain, auto=False)
    with pytest.warns(FallbackWarning, match=r"test_eager\.py:\d+") as caught:
        check(f, np.array(x), 2)
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["support.py"]
    stats = specjit.stats(f)
    assert (stats.failed_traces, stats.fallbacks, stats.hits, stats.compiles) == (1, 4, 3, 0)
    assert events.traces(plain.__name__) == 1


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize(
    ("plain", "kind"),
    [(plain, np.array) for plain in UNTRACEABLE]
    + [(plain, jnp.array) for plain in UNTRACEABLE if plain is not write_in_place],
)
def test_each_pattern_is_right_with_help(plain, kind):
    f = specialize(plain)
    check(f, kind(x), 2), check(f, kind(-x), 2)


def test_a_wide_int_falls_back_without_auto():
    f = specialize(lambda n: n % 7, auto=False)
    check(f, 5)
    with pytest.warns(FallbackWarning, match="OverflowError"):
        check(f, 2**40)


def test_other_signatures_stay_compiled_and_eviction_forgets_nothing():
    f = specialize(lambda x, mode: jnp.repeat(x, (x > 0) * 1) if mode == "mask" else x, maxsize=1)
    with pytest.warns(FallbackWarning):
        check(f, x, "mask")
    check(f, x, "all"), check(f, x, "mask")
    stats = specjit.stats(f)
    assert (stats.failed_traces, stats.compiles, stats.fallbacks) == (4, 1, 8)


def test_a_bug_is_the_users_own_error_and_is_not_remembered(tmp_path):
    f = specialize(lambda a, b: a + b)
    for _ in range(2):
        with pytest.raises(TypeError, match="incompatible shapes") as caught:
            f(jnp.ones(2), jnp.ones(3))
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert sum("/specjit/" in frame.filename for frame in frames) <= 6
    shown = "".join(traceback.format_exception(caught.value))
    assert "During handling" not in shown and "TraceFailure" not in shown
    assert (specjit.stats(f).size, specjit.stats(f).fallbacks, specjit.save(tmp_path / "f")) == (
        0,
        0,
        0,
    )


def test_a_failure_that_an_outer_transformation_caused_is_not_remembered(tmp_path):
    f = specialize(lambda x, n: x[:n])
    with pytest.raises(IndexError):
        jax.jit(f)(x, 2)
    assert specjit.save(tmp_path / "file") == 0
    assert_same(jax.jit(lambda x: f(x, 2))(x), x[:2])  # The same signature, but with a value.
    assert specjit.stats(f).fallbacks == 0


def test_grad_through_a_fallback():
    f = specialize(lambda x: (jnp.repeat(x, (x > 0) * 1) ** 2).sum())
    with pytest.warns(FallbackWarning):
        for sign in 1, -1:
            assert_same(jax.grad(f)(x * sign), jax.grad(f.__wrapped__)(x * sign))


def test_without_fallback_the_error_is_jaxs():
    with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
        specialize(lambda x: x[x > 0], auto=False, fallback=False)(x)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        specialize(lambda x: x[0] > 0 and x, auto=False, fallback=False)(x)


def test_a_new_mutable_result_is_never_shared():
    f = specialize(lambda x: (x, {1}))
    with pytest.warns(FallbackWarning, match="returns a set"):
        assert f(x)[1] is not f(x)[1]


class Sampler:
    def __init__(self):
        self.key, self.log, self.counts = jax.random.key(0), {"calls": []}, np.zeros(1)
        self.rng = np.random.default_rng(0)

    def split(self, x):
        self.key, k = jax.random.split(self.key)
        return x + jax.random.normal(k)

    def append(self, x):
        self.log["calls"].append(x)
        return x * len(self.log["calls"])

    def count(self, x):
        self.counts += 1
        return x * self.counts[0]

    def draw(self, x):
        return x + self.rng.normal()

    def count_then_slice(self, x):
        return jnp.repeat(self.count(x), (x > 0) * 1)


@pytest.mark.parametrize("name", ["append", "count", "draw", "count_then_slice"])
def test_a_change_to_self_is_made_once(name):
    plain, ours, theirs = getattr(Sampler, name), Sampler(), Sampler()
    f, after_first = specialize(plain), 0
    with pytest.warns(FallbackWarning) as caught:
        for call in range(5):
            assert_same(f(ours, x), plain(theirs, x))
            after_first = after_first if call else specjit.stats(f).failed_traces
    assert not any(isinstance(v, jax.core.Tracer) for v in jax.tree.leaves(vars(ours)))
    assert len(caught) == 1 and specjit.stats(f).failed_traces == after_first


def test_splitting_a_key_on_self_compiles():
    ours, theirs = Sampler(), Sampler()
    f = specialize(Sampler.split)
    for _ in range(5):
        assert_same(f(ours, x), theirs.split(x))
        assert ours.key == theirs.key
    assert compiles(f) == 1


def test_a_change_to_a_pytree_self_is_made():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Total:
        value: jax.Array

        @specialize
        def add(self, x):
            self.value += x

    total = Total(jnp.zeros(()))
    total.add(1.0), total.add(2.0)
    assert (total.value, compiles(Total.add)) == (3, 1)


def test_lazy_initialization_compiles_before_and_afterwards():
    class Lazy:
        def __init__(self):
            self.w = None

        @specialize
        def apply(self, x):
            if self.w is None:
                self.w = jnp.ones_like(x)
            return x * self.w

    lazy = Lazy()
    for _ in range(6):
        assert_same((lazy.apply(x), lazy.w), (x, jnp.ones_like(x)))
    assert compiles(Lazy.apply) == 2


def test_numpys_own_functions_fall_back():
    for function in np.sin, np.array:
        with pytest.warns(FallbackWarning):
            check(specialize(function), x)


def test_a_thread_that_overtakes_the_first_plain_call_does_not_warn_too():
    started, overtaken = threading.Event(), threading.Event()

    def plain(x):
        if x.tolist()[0] > 0:
            started.set(), overtaken.wait(60)
        return x

    f = specialize(plain)
    with pytest.warns(FallbackWarning) as caught, concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = pool.submit(f, jnp.ones(2))
        assert started.wait(60)
        f(-jnp.ones(2)), overtaken.set(), first.result()
    assert (len(caught), specjit.stats(f).fallbacks, specjit.stats(f).misses) == (1, 2, 1)


def test_threads_share_one_failed_trace():
    f = specialize(lambda x: jnp.repeat(x, (x > 0) * 1))
    inputs = [x * sign for sign in (1, -1) * 20]
    with pytest.warns(FallbackWarning) as caught, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(f, inputs)), list(map(f.__wrapped__, inputs)))
    assert (len(caught), specjit.stats(f).fallbacks, specjit.stats(f).size) == (1, 40, 1)


Side = enum.Enum("Side", "LEFT RIGHT")


@pytest.mark.parametrize("keys", [(Side.LEFT, Side.RIGHT), (1, "a")])
@pytest.mark.parametrize("buckets", [None, specjit.Bucket({"x": 0}, out_axes=None)])
@pytest.mark.parametrize("warm_calls", [0, 4])
def test_a_dict_whose_keys_do_not_sort(keys, buckets, warm_calls):
    f = specialize(lambda x, t: x.sum() * sum(t[0].values()) if t else x.sum(), buckets=buckets)
    for _ in range(warm_calls):
        f(x[:3], ())
    with pytest.warns(FallbackWarning, match="argument t holds a dict") as caught:
        for _ in range(1000):  # JAX loses some stack each time that it fails to flatten.
            assert f(x[:3], [dict.fromkeys(keys, 2)]) == 8
    assert len(caught) == 1
    check(f, x[:3], ())
    with pytest.raises(ValueError, match="keys that sort"):
        specialize(lambda t: 0, fallback=False)(dict.fromkeys(keys))


def test_a_returned_ref():
    with pytest.warns(FallbackWarning, match=r"returns a jax\.Ref"):
        assert_same(specialize(lambda x: jax.new_ref(x + 1))(x)[...], x + 1)


def test_a_masked_array_is_a_literal_that_reading_does_not_change():
    f = specialize(lambda x, masked: x * masked.filled().sum() * masked.mean(), fallback=False)
    for mask in [0, 1], [1, 0]:
        check(f, x, np.ma.array([1, 2], mask=mask))
        f(x, np.ma.array([1, 2], mask=mask))
    assert specjit.stats(f).compiles == 2


def test_a_bare_checkify_check():
    f = specialize(lambda x: checkify.check(jnp.min(x[:1]) > 0, "negative") or x)
    with pytest.warns(FallbackWarning, match=r"checkify\.checkify"):
        check(f, x)
    with pytest.raises(ValueError, match="negative"):
        f(-x)
    assert "negative" in checkify.checkify(f)(-x)[0].get()
