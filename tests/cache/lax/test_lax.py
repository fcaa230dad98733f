import concurrent.futures
import gc
import inspect
import os
import random
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, live_executables

import specjit
from specjit import FallbackWarning, lax

NAMES = ["cond", "switch", "fori_loop", "while_loop", "scan", "map"]
x = np.array([1.0, -2.0, 3.0], "float32")


@pytest.fixture(autouse=True)
def no_remembered_failures():
    for name in NAMES:
        getattr(lax, name).success_cache.clear()


@pytest.mark.parametrize("name", NAMES)
def test_metadata(name):
    ours, theirs = getattr(lax, name), getattr(jax.lax, name)
    assert (ours.__name__, ours.__doc__, ours.__wrapped__) == (name, theirs.__doc__, theirs)
    assert inspect.signature(ours) == inspect.signature(theirs)


CALLS = [
    lambda m, g: m.cond(True, g, jnp.negative, x),
    lambda m, g: m.cond(x[1] > 0, jnp.negative, g, operand=x),
    lambda m, g: m.switch(np.uint8(7), [jnp.negative, g], x),
    lambda m, g: m.switch(-3, [g, jnp.negative], operand=x),
    lambda m, g: m.fori_loop(0, jnp.int32(3), lambda i, v: g(v) + i, x, unroll=2),
    lambda m, g: m.while_loop(lambda v: v[0] < 9, g, x),
    lambda m, g: m.scan(lambda c, e: (g(c) + e["a"], (c, None)), 1.0, {"a": x}, reverse=True),
    lambda m, g: m.scan(lambda c, _: (g(c), c), 1.0, length=0),
    lambda m, g: m.map(g, x, batch_size=2),
]


@pytest.mark.parametrize("call", CALLS)
def test_compiled_and_in_python_match_jax(call, events):
    expected = call(jax.lax, lambda v: v * 2)
    for repeat in range(3):
        before = events.compiles()
        assert_same(call(lax, lambda v: v * 2), expected)
        assert repeat == 0 or events.compiles() == before
    with pytest.warns(FallbackWarning) as caught:
        for _ in range(2):
            assert_same(call(lax, lambda v: np.asarray(v) * 2), expected)
    assert (len(caught), specjit.stats().failed_traces, specjit.stats().fallbacks) == (1, 1, 2)


@pytest.mark.parametrize(
    ("body", "upper", "start", "expected"),
    [
        (lambda i, v: v + [1, 2, 4][i], 3, 0, 7),
        (lambda i, v: v + x[:i].sum(), 3, 0.0, 0.0),
        (lambda i, v: jnp.append(v, i), 2, x[:0], np.arange(2.0)),
        (lambda i, v: v + jnp.zeros(0)[i], 0, 5.0, 5.0),
    ],
)
def test_bodies_that_need_python(body, upper, start, expected):
    with pytest.warns(FallbackWarning):
        assert_same(lax.fori_loop(0, upper, body, start), expected)


def test_a_failure_is_not_traced_again_and_other_shapes_stay_compiled():
    traced = []

    def run(v):
        def body(i, v):
            traced.append(isinstance(i, jax.core.Tracer))
            return v + ([1, 2][i] if v.shape == (1,) else 1)

        return lax.fori_loop(0, 2, body, v)

    with pytest.warns(FallbackWarning):
        run(x[:1]), run(x[:1])
    assert_same(run(x), x + 2)
    assert (specjit.stats(lax.fori_loop).failed_traces, traced[-5:]) == (1, [False] * 4 + [True])
    assert list(lax.fori_loop.success_cache.values()) == [False]
    assert "1 signatures run in Python" in specjit.explain(lax.fori_loop)


def test_a_bug_is_raised_and_not_remembered():
    with pytest.raises(TypeError, match="incompatible shapes"):
        lax.fori_loop(0, 2, lambda i, v: v + jnp.ones(2), jnp.ones(3))
    assert not lax.fori_loop.success_cache


SCALE = 1.0


class Scaler:
    def apply(self, v):
        return v * SCALE


def module_level_body(i, v):
    return v * SCALE


def test_changed_closures_and_globals_are_honoured(monkeypatch):
    scaler, table = Scaler(), np.ones(3, "float32")
    for value in 2.0, 3.0, 2.0, 3.0:
        monkeypatch.setitem(globals(), "SCALE", value)
        monkeypatch.setenv("SCALE", str(value))
        table[:] = value
        array, scalar = jnp.full(3, value), jnp.float32(value)
        for body in (
            module_level_body,
            lambda i, v: v * value,
            lambda i, v: v * array,
            lambda i, v: v * scalar,
            lambda i, v: v * table,
            lambda i, v: scaler.apply(v),
            lambda i, v: v * float(os.environ["SCALE"]),
        ):
            assert_same(lax.fori_loop(0, 1, body, x), x * value)


def test_callbacks_that_read_the_world_are_traced_every_time(tmp_path):
    numbers, rng, path = iter(range(100)), np.random.default_rng(), tmp_path / "number"
    sources = [time.perf_counter, random.random, rng.random, lambda: float(next(numbers))]
    for read in *sources, lambda: float(path.read_text()):
        results = set()
        for i in range(3):
            path.write_text(str(i))
            results.add(float(lax.cond(True, lambda: read() % 100, lambda: 0.0)))
        assert len(results) == 3


def test_closed_over_arrays_are_not_kept():
    def run(array):
        assert lax.cond(True, lambda: array.sum(), lambda: 0.0) == array[0] * 3
        return weakref.ref(array)

    run(jnp.full(3, 1.0))
    before, references = live_executables(), []
    for i in range(25):
        references.append(run(jnp.full(3, float(i))))
        gc.collect(1)
    assert live_executables() - before < 10
    assert not any(reference() is not None for reference in references)


def test_a_traced_predicate():
    def plain(x):
        return lax.cond(x[0] > 0, lambda: x[x > 0].sum(), lambda: x.sum())

    with pytest.raises(jax.errors.JAXTypeError, match=r"(?s)cannot run in Python.*NonConcreteBool"):
        jax.jit(plain)(x)
    f = specjit.specialize(plain)
    with pytest.warns(FallbackWarning):
        assert (f(jnp.array(x)), specjit.stats(f).fallbacks) == (4, 0)
    assert_same(jax.grad(plain)(jnp.array(x)), (x > 0) * 1.0)


def test_the_general_wrapper():
    class Nameless:
        def __call__(self, value, *, error=None):
            received.append(value)
            if error:
                raise error("no")
            return "wrapped"

    received, cache, value = [], {}, [object()]
    wrapper = lax.LaxWrapper(Nameless(), lambda *_, **__: "fallback", cache)
    assert (wrapper(value), received[0] is value) == ("wrapped", True)
    with pytest.raises(ValueError, match="no"):
        wrapper(1, error=ValueError)
    with pytest.warns(FallbackWarning):
        assert [wrapper(1, error=jax.errors.JAXIndexError) for _ in range(2)] == ["fallback"] * 2
    assert (len(received), wrapper.success_cache is cache, [*cache.values()]) == (3, True, [False])

    @lax.lax_wrapper(jax.lax.fori_loop)
    def loop(*_):
        return "fallback"

    with pytest.warns(FallbackWarning):
        assert loop(0, 2, lambda i, v: jnp.asarray(x)[:i], 0) == loop.fallback()


def test_a_host_callback_reaches_its_own_closure():
    def run():
        log = []
        lax.fori_loop(0, 2, lambda i, _: jax.debug.callback(lambda i: log.append(int(i)), i), None)
        jax.effects_barrier()
        return sorted(log)

    assert [run() for _ in range(3)] == [[0, 1]] * 3


def test_python_starts_from_the_state_before_the_failed_trace():
    def run(loop):
        rng, history, calls = np.random.default_rng(0), [], 0

        def body(i, v):
            nonlocal calls
            calls += 1
            history.append(v)
            return v + rng.normal() * [1, 2, 4][i]

        return loop(0, 3, body, 0.0), history, calls

    with pytest.warns(FallbackWarning):
        assert run(lax.fori_loop) == run(lax.fori_loop.fallback)


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_threads():
    def work(k):
        compiled = lax.fori_loop(0, 3, lambda i, v: v + k % 3, 0)
        return int(compiled), int(lax.fori_loop(0, 3, lambda i, v: v + [k, 2, 4][i], 0))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == [(3 * (k % 3), k + 6) for k in range(24)]


def test_clear_caches_frees_the_programs():
    lax.map(jnp.tan, x), jax.clear_caches(), lax.map(jnp.tan, x)
    assert specjit.stats(lax.map).compiles == 2


def test_a_swallowed_error_and_unsorted_keys_run_in_python():
    with pytest.warns(FallbackWarning, match="array_equal catches"):
        assert_same(lax.fori_loop(0, 1, lambda i, v: v * np.array_equal(v, v), x), x)
    with pytest.warns(FallbackWarning):
        for _ in range(3):
            assert lax.fori_loop(0, 1, lambda i, v: v, {1: 1, "a": 2}) == {1: 1, "a": 2}
