"""Eviction, freeing, threads and the warnings about recompiles."""

import concurrent.futures
import gc
import threading
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_same, check, live_executables

import specjit
from specjit import specialize
from specjit._ground.objects.walk import Walk


def ones(n):
    return np.ones(n, "float32")


def test_the_least_recently_used_goes_first(events):
    @specialize(maxsize=2)
    def f(x):
        return x + 1

    for n in 1, 1, 1, 2, 2, 2, 1, 1, 1, 3, 1:
        f(ones(n))
    assert events.compiles("f") == 3
    f(ones(2))
    assert (events.compiles("f"), specjit.stats(f).evictions, f.cache_info()) == (
        4,
        2,
        (8, 4, 2, 2),
    )


@pytest.mark.parametrize(
    "make", [lambda: lambda x: x + 1, lambda: lambda x: x + 1 if x[0] > 0 else x]
)
def test_executables_are_freed(make):
    def use(f):
        for n in range(1, 9):
            for _ in range(4):
                f(ones(n))

    use(specialize(make()))  # JAX keeps the programs of single operations for itself.
    before, f = live_executables(), specialize(make(), maxsize=3)
    use(f)
    assert live_executables() == before + 3
    f.cache_clear()
    assert (live_executables(), f.cache_info()) == (before, (0, 0, 3, 0))
    use(f)
    del f
    assert live_executables() == before


def test_the_cache_keeps_neither_self_nor_its_class_alive():
    class Model:
        def __init__(self):
            self.gain = 2

        @specialize
        def apply(self, x):
            return x * self.gain

    model = Model()
    check(model.apply, ones(2))
    jax.grad(model.apply)(1.0)
    instance, cls = weakref.ref(model), weakref.ref(Model)
    del model
    gc.collect()
    assert instance() is None
    del Model
    gc.collect()
    assert cls() is None


def test_threads_compile_once_and_count_exactly(events):
    @specialize
    def f(x):
        return x * 2

    start = threading.Barrier(8)

    def work(_):
        start.wait()
        return [float(f(ones(1 + i % 2)).tolist()[0]) for i in range(200)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[2.0] * 200] * 8
    assert (events.compiles("f"), f.cache_info()[:2]) == (2, (1598, 2))


def test_a_slow_compile_blocks_no_other_signature():
    tracing, release = threading.Event(), threading.Event()

    @specialize(auto=False)  # So the trace itself waits.
    def f(x):
        if len(x) == 9:
            tracing.set()
            assert release.wait(60)
        return x * 2

    f(ones(1))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(f, ones(9))
        tracing.wait(60)
        check(f, ones(1)), check(f, ones(2))
        assert not slow.done()
        release.set()
        assert_same(slow.result(), ones(9) * 2)


def only_warning(calls):
    with pytest.warns(specjit.RecompileWarning) as caught:
        calls()
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def test_a_changing_static_warns_once():
    f = specialize(lambda x, step: x + step, static="step")
    message = only_warning(lambda: [f(1.0, step) for step in range(40)])
    assert "step keeps changing" in message and "take it out of `static`" in message


def test_cycling_past_maxsize_warns_once():
    f = specialize(lambda x: x + 1, maxsize=2)
    assert "maxsize=2" in only_warning(lambda: [f(ones(n)) for n in (1, 2, 3) * 4])


@pytest.mark.slow
def test_a_changing_axis_gets_a_bucket_that_works():
    def plain(w, batch):
        return {"total": w.sum(), "rows": batch["x"].T * 2}

    f, inputs = specialize(plain), [{"x": ones((n, 3))} for n in range(1, 36)]
    message = only_warning(lambda: [f(ones(3), batch) for batch in inputs])
    suggestion = 'specjit.Bucket({"batch": 0}, out_axes={"total": None, "rows": 1})'
    assert suggestion in message
    check(specialize(plain, buckets=eval(suggestion)), ones(3), inputs[4])


def program(x, n, mode):
    if mode == "mask":
        return jnp.repeat(x, (x > 0) * 1)
    return x[:n] if x.sum() > 0 else x * n


steps = st.sampled_from(["clear", "reload"]) | st.tuples(
    st.sampled_from([1, 2]),
    st.sampled_from([-1, 1]),
    st.integers(0, 1),
    st.sampled_from(["mask", "a"]),
)


@pytest.mark.falls_back
@settings(
    derandomize=True,
    deadline=None,
    max_examples=8,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(steps, min_size=8, max_size=20))
@pytest.mark.slow
def test_any_history_gives_the_plain_results(tmp_path, history):
    f = specialize(program, maxsize=2)
    with warnings.catch_warnings(action="ignore"):
        for step in history:
            if step == "clear":
                f.cache_clear()
            elif step == "reload":
                specjit.save(tmp_path / "file")
                specjit.warm_start(tmp_path / "file")
                f = specialize(program, maxsize=2)
            else:
                size, sign, n, mode = step
                check(f, jnp.full(size, float(sign)), n, mode)
                assert f.cache_info().currsize <= 2


@pytest.mark.parametrize(
    "body",
    [lambda x, n: x + n, lambda x, n: x[:n] if x[0] > 0 else x, lambda x, n: x if n > 1 else -x],
)
def test_a_dropped_function_is_freed_without_the_collector(body):
    def use():
        f = specialize(body)
        for _ in range(4):
            f(ones(3), 2)
        return weakref.ref(f)

    use()
    before, backend = live_executables(), jax.extend.backend.get_backend()
    gc.disable()
    try:
        assert use()() is None
        assert len(backend.live_executables()) == before
    finally:
        gc.enable()


def test_returning_many_objects_walks_each_a_few_times(monkeypatch):
    class Tag:
        def __init__(self, number):
            self.number = number

    def walks(count):
        tags, before = [Tag(i) for i in range(count)], len(finished)
        assert specialize(lambda tags, x: (tags, x))(tags, 1.0)[0] == tags
        return len(finished) - before

    finished, finish = [], Walk.finish
    monkeypatch.setattr(Walk, "finish", lambda walk: finished.append(None) or finish(walk))
    assert walks(100) < 6 * walks(20)


def test_a_cycle_after_the_first_call_leaves_the_interpreter_whole(project):
    project.write(
        "main.py",
        """
        import json, jax.numpy as jnp, specjit
        from flax import nnx

        def depth(n=0):
            try:
                return max(map(depth, [n + 1]))
            except RecursionError:
                return n

        before, errors = depth(), []
        model, items, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), [1.0], jnp.ones(2)
        f, g = specjit.specialize(lambda m: m(x)), specjit.specialize(lambda items: items[0])
        for _ in range(4):
            f(model), g(items)
        model.me = nnx.data(model)
        items.append(items)
        for call in [lambda: f(model), lambda: g(items)] * 3:
            try:
                call()
            except specjit.SpecjitError as error:
                errors.append("contains itself" in str(error))
        print(json.dumps([errors, float(g([2.0])), abs(depth() - before) < 50]))
        """,
    )
    assert project.run() == [[True] * 6, 2, True]


def test_mutual_recursion_in_two_threads(project):
    project.write(
        "main.py",
        """
        import concurrent.futures, time, specjit

        @specjit.specialize
        def even(x, n):
            time.sleep(0.05)
            return x if n == 0 else odd(x + 1, n - 1)

        @specjit.specialize
        def odd(x, n):
            time.sleep(0.05)
            return x if n == 0 else even(x + 1, n - 1)

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            print([float(y) for y in pool.map(lambda f: f(1.0, 4), (even, odd), timeout=60)])
        """,
    )
    assert project.run() == [5, 5]
