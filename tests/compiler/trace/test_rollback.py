"""A trace that is thrown away leaves no marks, and none leaves a tracer in a cache."""

import functools
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, check

from specjit import FallbackWarning, specialize

x = np.array([1.0, -2.0, 3.0], "float32")


def in_cache(decorator):
    return decorator(lambda: {"table": jnp.arange(3) * 2.0})


def in_dict():
    memo = {}
    return lambda: memo.setdefault("key", {"table": jnp.arange(3) * 2.0})


def in_cell():
    table = None

    def get():
        nonlocal table
        table = jnp.arange(3) * 2.0 if table is None else table
        return {"table": table}

    return get


def in_property():
    class Tables:
        @functools.cached_property
        def table(self):
            return jnp.arange(3) * 2.0

    tables = Tables()
    return lambda: {"table": tables.table}


MEMOS = [
    lambda: in_cache(functools.cache),
    lambda: in_cache(functools.lru_cache(4)),
    in_dict,
    in_cell,
    in_property,
]


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize("make", MEMOS)
@pytest.mark.parametrize(
    "finish", [lambda y, n: y if y.sum() > 0 else -y, lambda y, n: y[:n], lambda y, n: y[y > 0]]
)
def test_a_memo_keeps_no_tracer(make, finish):
    memo = make()
    f = specialize(lambda x, n: finish(x * memo()["table"], n))
    results = [f(x, 2), f(-x, 1)]
    assert_same(results, [f.__wrapped__(x, 2), f.__wrapped__(-x, 1)])


def test_a_cache_behind_a_method_survives_a_plain_trace():
    table = functools.cache(lambda n: jnp.arange(n) * 2.0)

    class Model:
        def scale(self, x):
            return x * table(len(x))

    f = specialize(lambda model, x: model.scale(x))
    f(Model(), x), f(Model(), x.astype("int32"))
    check(f, Model(), x)


def test_the_eager_call_starts_from_the_state_before_the_trace():
    def run(decorate):
        rng, seen = np.random.default_rng(0), []
        np.random.seed(0)

        def plain(x):
            seen.append(len(x))
            return jnp.repeat(x + rng.normal() + np.random.rand(), (x > 0) * 1)

        return decorate(plain)(x), seen

    with pytest.warns(FallbackWarning):
        assert_same(run(specialize), run(lambda f: f))


COUNTER = """
    import numpy as np, specjit

    x, traces = np.array([1.0, -2.0, 3.0], "float32"), []
    f = specjit.specialize(lambda x, n: traces.append(1) or (x[:n] if x[0] > 0 else x))
    f(x, 2), f(x, 2), f(-x, 2)
    print(len(traces))
"""


def test_a_trace_counter_counts_programs(project):
    """In a process of its own, since nothing is undone if the test runner's thread has moved."""
    project.write("main.py", COUNTER)
    assert project.run() == 2


def test_under_jits_conventions_a_trace_keeps_its_marks():
    seen = {}
    specialize(lambda x: seen.update(x=x), auto=False)(x)
    assert isinstance(seen["x"], jax.core.Tracer)


def test_another_threads_write_to_a_global_is_kept():
    state = {"step": 0, "memo": None}

    def plain(x):
        if isinstance(x, jax.core.Tracer):
            state["memo"] = x
            go.set(), done.wait(60)
        return x[x > 0]

    go, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (go.wait(60), state.update(step=1), done.set()))
    thread.start()
    with pytest.warns(FallbackWarning):
        specialize(plain, auto=False)(x)
    thread.join()
    assert state == {"step": 1, "memo": None}


@pytest.mark.parametrize("maxsize", [None, 8])
@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_a_cache_stays_in_step_with_its_side_effects_and_keeps_its_old_entries(maxsize):
    def run(decorate):
        rng, registry = np.random.default_rng(0), {}

        @functools.lru_cache(maxsize)
        def draw(n):
            registry[n] = 2.0
            return jnp.asarray(rng.normal(size=n)) if n < 4 else rng.normal()

        def plain(x):
            y = x * draw(4) * registry[4]
            return y if y[0] > 0 else -y

        before, result = draw(2), decorate(plain)(x)
        following = rng.normal()
        decorate(lambda x: x * draw(3))(x)
        assert draw(2) is before and not isinstance(draw(3), jax.core.Tracer)
        return result, following

    assert_same(run(specialize), run(lambda f: f))


def test_what_an_import_registered_stays(project):
    project.write("registry.py", "SCALES = {}")
    project.write("plugin.py", "import registry; registry.SCALES['plugin'] = 2")
    project.write(
        "main.py",
        """
        import registry, specjit

        @specjit.specialize
        def f(x):
            import plugin
            return x * registry.SCALES["plugin"] if x > 0 else x

        print(float(f(1.0)))
        """,
    )
    assert project.run() == 2


def halving_a_large_table():
    table, state = np.full(1 << 19, 8.0), {"done": False}

    def once():
        if not state["done"]:
            table[:] /= 2
            state["done"] = True
        return table[0]

    return once


def numbering_in_a_large_vocabulary():
    ids, state = dict.fromkeys(range(20_000)), {"next": 1}

    def once():
        if "word" not in ids:
            ids["word"] = state["next"]
            state["next"] += 1
        return state["next"]

    return once


def registering_a_node():
    @functools.cache
    def once():
        jax.tree_util.register_pytree_node(node, lambda _: ((), None), lambda *_: node())
        return 2

    node = type("Node", (), {})
    return once


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            halving_a_large_table,
            marks=pytest.mark.filterwarnings("ignore::specjit.FallbackWarning"),
        ),
        numbering_in_a_large_vocabulary,
        registering_a_node,
    ],
)
def test_code_that_runs_once_is_never_half_undone(make):
    def run(decorate):
        helper = make()
        return decorate(lambda x: x * helper() if x[0] * helper() > 0 else -x)(x), helper()

    assert_same(run(specialize), run(lambda f: f))


def test_a_signal_handlers_flag_stays():
    state = {"stop": False, "scale": 2}

    def plain(x):
        if not raised:
            raised.add(signal.raise_signal(signal.SIGUSR1))
        return x * state["scale"] if x[0] > 0 else x

    raised, previous = set(), signal.signal(signal.SIGUSR1, lambda *_: state.update(stop=True))
    try:
        specialize(plain)(x)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert state["stop"]


def test_what_comes_before_an_iterator_is_not_done_twice():
    items, state = iter(range(9)), {"taken": 0}

    def plain(x):
        state["taken"] += 1
        return x * (state["taken"] - next(items))

    f = specialize(plain)
    with pytest.warns(FallbackWarning, match="items is a range_iterator"):
        assert_same([f(x), f(x), f(x)], [x] * 3)
    assert state == {"taken": 3}
