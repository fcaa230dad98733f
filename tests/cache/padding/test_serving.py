"""After `precompile`, live traffic compiles nothing, and `no_compiles` refuses what would."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_same, check

import specjit
from specjit import Bucket, CacheWarning, SpecjitError, no_compiles, specialize

rng = np.random.default_rng(0)


def data(length):
    return rng.normal(size=length).astype("float32")


def centre(x, n=None):
    return x - jnp.mean(x, where=jnp.arange(len(x)) < n)


def served(plain=centre, sizes=(8, 16, 64), **options):
    bucket = Bucket({"x": 0}, length="n", out_axes=0, sizes=sizes)
    return specialize(plain, buckets=bucket, **options)


def traffic(f, lengths=range(1, 65)):
    inputs = [data(n) for n in lengths]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(f, inputs)), [x - x.mean() for x in inputs])


@pytest.mark.parametrize(
    ("sizes", "length"), [((8, 16, 64), 5), ((64,), 64), ((64,), 63), (None, 64)]
)
def test_real_arrays_leave_nothing_for_live_traffic(events, sizes, length):
    (f := served(sizes=sizes)).precompile(data(length))
    before = events.compiles()
    with no_compiles():
        traffic(f)
    assert events.compiles() == before


def test_the_verdict_is_stored_and_serves_a_read_only_cache(events, tmp_path):
    specjit.set_cache_dir(tmp_path)
    served(persist=True).precompile(data(20))
    specjit.set_cache_dir(tmp_path, read_only=True)
    jax.clear_caches()
    before = events.compiles()
    with no_compiles():
        (f := served(persist=True)).precompile(jax.ShapeDtypeStruct((20,), "float32"))
        traffic(f)
    assert events.compiles() == before


def test_the_check_fires_no_callback_and_changes_nothing():
    def step(model, x, n=None):
        jax.debug.callback(seen.append, x)
        model.total[...] += x.sum()
        return x * 2

    seen, x, model = [], jnp.asarray(data(5)), nnx.Module()
    model.total = nnx.Variable(jnp.zeros(()))
    (f := served(step, donate_argnames="x")).precompile(model, x)
    jax.effects_barrier()
    assert (seen, x.is_deleted(), float(model.total[...])) == ([], False, 0)
    with no_compiles():
        f(model, jnp.ones(3))
    assert float(model.total[...]) == 3


def test_precompile_finds_a_leak():
    with pytest.raises(SpecjitError, match="Padding leaks"):
        served(lambda x, n=None: x - x.mean()).precompile(data(64) + 1)


@pytest.mark.parametrize(
    ("given", "word"),
    [(jax.ShapeDtypeStruct((20,), "float32"), "only shapes"), (np.zeros(20, "float32"), "zeros")],
)
def test_otherwise_it_says_so_and_one_thread_checks_once(given, word):
    with pytest.warns(CacheWarning, match=f"{word}.*still to come"):
        (f := served()).precompile(given)
    with no_compiles(), pytest.raises(SpecjitError, match="padding changes nothing"):
        f(data(5))
    before = specjit.stats(f).compiles
    traffic(f, [5, 9, 33, 40] * 4)
    assert specjit.stats(f).compiles == before + 1


def test_each_guarded_path_is_checked_by_data_that_takes_it():
    def plain(x, n=None):
        return centre(x, n) if x[0] > 0 else x

    f = served(plain)
    for sign in 1, -1:
        f.precompile(sign * abs(data(20)))
    with no_compiles():
        assert_same(f(x := -abs(data(7))), x)
        assert_same(f(x := abs(data(40))), x - x.mean())


def test_no_compiles_refuses_only_what_is_new(events):
    def plain(x, n):
        return x[:n] if x[0] > 0 else x

    x, f, eager = jnp.ones(3), specialize(plain), specialize(lambda x: x.tolist())
    check(f, x, 1)
    with pytest.warns(specjit.FallbackWarning):
        eager(x)
    before = events.traces("plain")
    with no_compiles():
        check(f, x, 1), check(eager, x)
        for refused in (
            lambda: f(x[:2], 1),
            lambda: f(x, 2),
            lambda: f(-x, 1),
            lambda: f.lower(x, 1),
            lambda: f.precompile(x[:2], 1),
            lambda: jax.grad(lambda x: f(x, 1).sum())(x),
        ):
            with pytest.raises(SpecjitError, match=r"no_compiles.*plain"):
                refused()
    assert events.traces("plain") == before
    check(f, x[:2], 1), check(f, -x, 1)


def test_blocks_of_no_compiles_may_end_in_any_order():
    f, first, second = specialize(lambda x: x + 1), no_compiles(), no_compiles()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    with pytest.raises(SpecjitError, match="no_compiles"):
        f(1.0)
    second.__exit__(None, None, None)
    assert f(1.0) == 2


def test_a_refusal_waits_for_no_compile_and_binds_only_its_own_worker():
    def slow(x):
        started.set()
        assert finish.wait(60)
        return x + 1

    def handle():
        with no_compiles(), pytest.raises(SpecjitError, match="no_compiles"):
            try:
                f(1.0)
            finally:
                assert pool.submit(specialize(lambda x: x * 2), 1.0).result() == 2

    started, finish, f = (
        threading.Event(),
        threading.Event(),
        specialize(slow, ignore=("started", "finish")),
    )
    with ThreadPoolExecutor(3) as pool:
        compiling = pool.submit(f, 1.0)
        assert started.wait(60)
        pool.submit(handle).result()
        finish.set()
        assert compiling.result() == 2


def test_the_main_thread_binds_all_but_a_background_precompile():
    f = specialize(lambda x: x + 1)
    with no_compiles(), ThreadPoolExecutor(1) as pool:
        with pytest.raises(SpecjitError, match="first call"):
            pool.submit(f, 1.0).result()
        pool.submit(f.precompile, 1.0).result()
        assert f(1.0) == 2
