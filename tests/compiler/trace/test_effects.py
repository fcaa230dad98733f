"""Draws, reads of the outside world, prints and log lines: on each call, or only when tracing."""

import logging
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, compiles
from twins import Twins

import specjit
from specjit import FallbackWarning, specialize

X = jnp.arange(1.0, 4.0)
SOURCES = """
import itertools, random
RNG, PYTHONS, NUMBERS = np.random.default_rng(0), random.Random(0), itertools.count()
ROWS, SQUARES = iter([1.0, 5.0, 2.0, 7.0] * 9), (n * n for n in range(99))
"""
log = logging.getLogger(__name__)


def seeded(f, *args):
    for generator in random, np.random:
        generator.seed(0)
    return [f(*args) for _ in range(3)]


@pytest.mark.parametrize(
    "draw",
    [
        "np.random.normal()",
        "random.random()",
        "jnp.array((random.shuffle(order := [1, 2, 3]), order)[1])",
        "RNG.normal(size=3)",
        "PYTHONS.random()",
        "next(NUMBERS)",
        "next(ROWS)",
        "next(SQUARES)",
    ],
)
def test_a_draw_happens_on_each_call(draw):
    twins = Twins(f"{SOURCES}def program(x): return x + {draw}")
    with pytest.warns(FallbackWarning):
        twins.call("X", seeded)


@pytest.mark.libraries
def test_a_loop_draws_from_a_library_on_each_trip():
    lines = "while x.sum() < 9:", "    x = x + scipy.stats.uniform.rvs(size=3)", "return x"
    with pytest.warns(FallbackWarning):
        Twins("\n    ".join(["import scipy.stats\ndef program(x):", *lines])).call("X", seeded)


def test_a_generator_that_the_function_seeds_is_no_effect():
    source = "def program(x): return x + np.random.default_rng(0).normal(size=3)"
    assert Twins(source, fallback=False).calls("X", "-X") == 1


def test_a_clock_is_read_on_each_call():
    f = specialize(lambda x: (x * 2, str(time.perf_counter_ns())))
    with pytest.warns(FallbackWarning):
        assert len({f(X)[1] for _ in range(3)}) == 3


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_a_file_is_read_on_each_call(tmp_path):
    path = tmp_path / "scale"
    f = specialize(lambda x: x * float(path.read_text()))
    for scale in 2, 3, 4:
        path.write_text(str(scale))
        assert_same(f(X), X * scale)


@pytest.mark.parametrize("start", ["count = 0", "count = [0]"])
def test_a_trace_counter_counts_traces(events, start):
    name = "count[0]" if "[" in start else "count"
    twins = Twins(
        f"{start}\ndef program(x, n):\n    global count\n    {name} += 1\n    return x * n"
    )
    for x, n in (X, 1), (X, 2), (X[:2], 3), (X, 4), (X[:2], 5):
        assert_same(twins.f(x, n), x * n)
    assert eval(name, twins.ours) == events.traces("program") == compiles(twins.f) == 2


def test_a_trace_counter_in_a_closure_counts_traces():
    count, shapes = 0, []

    def function(x):
        nonlocal count
        count += 1
        shapes.append(x.shape)
        return x * 2

    f = specialize(function, fallback=False)
    for x in X, X, X[:2], X, X[:2]:
        f(x)
    assert (count, shapes, compiles(f)) == (2, [(3,), (2,)], 2)


@pytest.fixture
def shown(capsys, caplog):
    caplog.set_level(logging.INFO, __name__)

    def take():
        lines = [*capsys.readouterr().out.splitlines(), *caplog.messages]
        caplog.clear()
        return lines

    return take


@pytest.mark.parametrize(
    "show",
    [
        lambda x, n: print(x),
        lambda x, n: print({"loss": x.sum()}),
        lambda x, n: print(f"loss {x.sum():.2f}"),
        lambda x, n: print("step", n),
        lambda x, n: print(f"step {n + 1}"),
        lambda x, n: log.info("loss %s", x.sum()),
        lambda x, n: log.info("step %d", n),
        lambda x, n: log.info(f"step {n}"),
    ],
)
def test_a_line_with_a_traced_value_is_shown_on_each_call(shown, show):
    function = lambda x, n: show(x, n) or x * 2
    f = specialize(function)
    with pytest.warns(FallbackWarning):
        for x, n in (X, 1), (X, 1), (-X, 2):
            f(x, n)
            ours = shown()
            function(x, n)
            assert ours == shown() != []


@pytest.mark.parametrize("show", [lambda text: print(text), log.info], ids=["print", "log"])
def test_a_plain_line_is_shown_once_though_it_takes_several_traces(shown, show):
    def function(x, n):
        show(f"tracing for {x.shape}")
        return x[:n]

    f = specialize(function, fallback=False)
    for _ in range(3):
        f(X, 2)
    assert shown() == ["tracing for (3,)"]


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize("head", ["if x.sum() > 2:", "while x.sum() > 2:"])
@pytest.mark.parametrize("effect", ["print('halving')", "COUNT += 1", "SEEN.append('halved')"])
def test_a_plain_effect_under_a_decision_on_arrays_happens_each_time(shown, head, effect):
    lines = "global COUNT", head, f"    {effect}; x = x / 2", "return x"
    twins = Twins("\n    ".join(["COUNT, SEEN = 0, []\ndef program(x):", *lines]))
    for arguments in "X", "-X", "X", "X":
        twins.call(arguments, lambda f, x: (f(x), shown()))


def test_a_log_line_below_the_level_compiles_until_it_is_wanted(shown, caplog):
    f = specialize(lambda x: log.debug("sum %s", x.sum()) or x * 2)
    f(X), f(X)
    assert (shown(), compiles(f)) == ([], 1)
    caplog.set_level(logging.DEBUG, __name__)
    with pytest.warns(FallbackWarning):
        f(X), f(-X)
    assert shown() == ["sum 6.0", "sum -6.0"]


def test_jaxs_own_print_compiles(shown):
    f = specialize(lambda x, n: jax.debug.print("step {}", n) or x, fallback=False)
    for n in 1, 2:
        f(X, n)
        jax.effects_barrier()
    assert (shown(), compiles(f)) == (["step 1", "step 2"], 1)


def noisy(x):
    print("sum", x.sum())
    return x * np.random.normal()


def test_under_grad_effects_happen_on_each_call():
    f = specialize(lambda x: (x * np.random.normal()).sum())
    with pytest.warns(FallbackWarning):
        assert_same(seeded(jax.grad(f), X), seeded(jax.grad(f.__wrapped__), X))


def test_under_jit_effects_happen_when_tracing(shown):
    f = specialize(noisy, fallback=False)
    assert_same(seeded(jax.jit(f), X), seeded(jax.jit(noisy), X))
    assert len(shown()) == 2


def test_without_auto_effects_happen_when_tracing(shown):
    f = specialize(noisy, auto=False)
    assert_same(seeded(f, X), seeded(jax.jit(lambda x: noisy(x)), X))
    assert (len(shown()), specjit.stats(f).compiles) == (2, 1)
