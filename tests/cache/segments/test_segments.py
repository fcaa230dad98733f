"""Functions with host code in them: what runs in Python, what is compiled, and what is kept."""

import concurrent.futures
import io
import logging
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from support import Events, assert_same
from tqdm import tqdm
from twins import Twins

import specjit
from specjit import FallbackWarning, specialize

pytestmark = pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
X = jnp.arange(1.0, 4.0)

PRELUDE = """
import contextlib, functools, io, threading
LOG, COUNT, TICKETS = [], 0, threading.Semaphore(0)
def note(value):
    LOG.append((type(value).__name__, np.round(np.asarray(value, float), 3).tolist()))
    return value
def work(x):
    return jnp.tanh(x) * 2 + 1
def noisy(x):
    y = work(x) * 3
    note(float(y.sum()))
    return y - x / 2
@functools.cache
def history():
    return []
class Scratch:
    def __init__(self, x): self.x = x
    def __del__(self): LOG.append("closed")
def bump():
    global COUNT
    COUNT += 1
    return COUNT
"""

# Each with the number of programs that it is to have.
CASES = {
    "in an expression": ("return work(x) * float(work(x + 1).sum()) + work(x)", 2),
    "in a helper": ("return work(noisy(work(x)))", 5),
    "in a loop": ("for _ in range(5): x = work(x) / 2; note(x[0].item())\nreturn x", 1),
    "in a test": ("while note(work(x).sum()) > 5: x = x / 2 - 1\nreturn x", 2),
    "in an arm": ("y = work(x)\nif y[0] > 0: note(f'{y[0]:.1f}'[0]); y = work(y)\nreturn y", 3),
    "in a with": (
        "with contextlib.suppress(KeyError):\n y = work(x); note(y); {}[0]; y = x\nreturn y",
        1,
    ),
    "in a try": (
        "for n in 0, 1:\n try: y = work(x) + n; note(y); 1 / n; y = x\n"
        " except ZeroDivisionError: continue\n finally: note(n)\nreturn y",
        1,
    ),
    "in a finally": (
        "note(x)\ntry: y = work(x) * {}[0]\nexcept KeyError: y = work(x) * 2\n"
        "finally: y = y / note(float(y.sum()))\nreturn y",
        4,
    ),
    "a cached helper": (
        "note(x); y = work(x); history().append(y.sum())\nreturn y, len(history())",
        3,
    ),
    "a finalizer": (
        "note(x); scratch = Scratch(work(x)); y = work(scratch.x); note(y)\nreturn y",
        3,
    ),
    "a loop with no break": (
        "while x.sum() > 1: x = x / 2 - 0.1\nnote(x)\nfor _ in range(3): x = work(x)\nreturn x",
        2,
    ),
    "a global that a later operand changes": ("return work(x) * (COUNT + bump()) + note(x)", 2),
    "a count in a helper": (
        "def counted(x): LOG.append(0); return work(x)\nnote(x)\nreturn counted(x) + 1",
        1,
    ),
    "a closure that sees each value": (
        "get = lambda: work(y)\nfor n in 1, 2: y = work(x) * n; note(get() * 2)\nreturn y",
        4,
    ),
    "a closure that writes": (
        "n = 1\ndef double():\n nonlocal n; n *= 2; return n\n"
        "note(x); return work(x * n + double()) * n",
        1,
    ),
    "numbers stay numbers": (
        "r = float(x[0]); y = work(x) * r; k, s = 2**40, r / 3; z = work(y)\n"
        "note(k), note(s)\nreturn z",
        3,
    ),
    "a number on one path": (
        "note(x); best = 9.0; y = work(x)\nif y[0] < 0: best = y[0]\nnote(best)",
        1,
    ),
    "aliases": (
        "a = [work(x)]; b = a; c = {'a': a}; y = work(a[0]); note(y)\n"
        "b.append(1); return a is b, c, y",
        1,
    ),
    "NumPy arrays and their views": (
        "def make(): return np.zeros(3)\n"
        "a = make(); b = a[:2]; y = work(x); note(y); b[0] = 1\nreturn a.tolist()",
        1,
    ),
    "a draw": (
        "rng = np.random.default_rng(0)\n"
        "for _ in range(9): x = work(x) * rng.normal() + rng.normal(size=3); note(x)\nreturn x",
        2,
    ),
    "a generator": (
        "def rows():\n for n in range(3): yield note(n)\n"
        "for n in rows(): x = work(x) + n; note(x)\nreturn x",
        1,
    ),
    "a list of batches": (
        "rows = [x + n for n in range(12)]; note(x)\n"
        "for n in range(12): x = work(rows[n]) - x; note(x)\nreturn x",
        2,
    ),
    "a moving slice": (
        "y = jnp.arange(24.0) + float(x[0])\n"
        "for n in range(0, 24, 2): note(work(y[n : n + 2]).sum())",
        3,
    ),
    "a callback": (
        "seen = []; note(x); y = work(x)\n"
        "jax.debug.callback(lambda v: seen.append(1), y); jax.effects_barrier()\nreturn len(seen)",
        1,
    ),
    "an event": (
        "done = threading.Event(); note(x)\ndef finish(x): done.set(); return work(x)\n"
        "return finish(x), done.is_set()",
        1,
    ),
    "a lone star": (
        "rows = [1]\ndef grow(): rows.append(float(work(x)[0]))\n"
        "return (lambda *a, z: len(a))(*rows, z=grow())",
        1,
    ),
    "a finalizer before the first break": (
        "scratch = Scratch(1); note(float(x[0])); y = work(x); scratch = None; note(y * 2)",
        2,
    ),
    "a semaphore": (
        "release = lambda: TICKETS.release()\n"
        "for _ in range(3): x = work(x); release(); x = work(x); float(x[0])\n"
        "return x, TICKETS._value",
        2,
    ),
    "stars": ("return note(max(*[work(x)[0].item()], *LOG[-1:][:0], work(-x)[0].item()))", 2),
}


def twins_of(body, **options):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return Twins(f"{PRELUDE}\ndef program(x):\n{lines}", **options)


@pytest.mark.parametrize(("body", "programs"), CASES.values(), ids=CASES)
def test_the_plain_calls_results_and_effects_from_few_programs(body, programs):
    twins = twins_of(body)
    for arguments in "X", "X * 2", "X / 4", "X + 1":
        twins.call(arguments)
    stats = specjit.stats(twins.f)
    assert stats.fallbacks == 4 and 1 <= stats.compiles <= programs, specjit.explain(twins.f)


@pytest.mark.libraries
def test_a_librarys_keys_and_handlers_move_on_as_in_the_plain_call():
    import haiku as hk
    import numpyro
    from numpyro.distributions import Normal

    def draws(x, seed):
        with numpyro.handlers.trace() as sites, numpyro.handlers.seed(rng_seed=int(seed)):
            for name in "abc":
                x = jnp.tanh(x) * 2 + numpyro.sample(name, Normal())
                numpyro.deterministic(f"{name}2", x * 2)
                x = jnp.sin(x * float(x[0])) + 1
        return x, [*sites]

    def layers(x):
        for _ in range(2):
            x = hk.Linear(3)(x) + jax.random.normal(hk.next_rng_key(), (3,))
            x = jnp.sin(x * float(x[0])) + 1
        return x

    fast_draws, fast_layers = specialize(draws), specialize(layers)
    for seed in range(3):
        assert_same(fast_draws(X, jnp.array(seed)), draws(X, jnp.array(seed)))
        ours, theirs = hk.transform(lambda x: fast_layers(x)), hk.transform(layers)
        params = theirs.init(key := jax.random.key(seed), X)
        assert_same(ours.init(key, X), params)
        assert_same(ours.apply(params, key, X), theirs.apply(params, key, X))
    assert specjit.stats(fast_draws).compiles and specjit.stats(fast_layers).compiles


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        ("scipy.stats.qmc.Sobol(1, scramble=False)", "it.random(1)[0]"),
        ("scipy.integrate.RK45(lambda t, y: -y, 0, [1.0], 99)", "(it.step(), it.y)[1]"),
        ("np.random.SeedSequence(0)", "it.spawn(1)[0].generate_state(1) % 9"),
    ],
)
@pytest.mark.parametrize("call", ["X", "X, IT"])
def test_a_sampler_or_a_solver_moves_on_once_a_call(make, draw, call):
    head = f"import scipy.integrate, scipy.stats\nIT = {make}\ndef program(x, it=IT):\n"
    twins = Twins(f"{head}    return jnp.tanh(x + {draw}) * 2")
    for _ in range(3):
        twins.call(call)
    assert specjit.stats(twins.f).fallbacks == 3


def update(w, x):
    loss, slope = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(x * w) ** 2))(w)
    return w - 0.1 * slope, loss


def step(w, x):
    w, loss = update(w, x)
    logging.getLogger("segments").warning("loss %.3f", float(loss))
    return w * 2 - 1


def test_no_operation_runs_by_itself():
    fast, w, x = specialize(step), jnp.ones(7), jnp.ones(7) / 3
    with Events() as events:
        results = [fast(w, x), fast(x, w)]
    assert events.compiles() == events.compiles("step") == specjit.stats(fast).compiles == 2
    assert_same(results, [step(w, x), step(x, w)])


def test_one_warning_explain_and_the_report_name_the_break(tmp_path):
    fast = specialize(step)
    with pytest.warns(FallbackWarning) as caught:
        fast(X, X), fast(X, X)
    specjit.report(tmp_path / "report.html")
    line = f"test_segments.py:{step.__code__.co_firstlineno + 2}: "
    (warning,) = caught
    for text in str(warning.message), specjit.explain(fast), (tmp_path / "report.html").read_text():
        assert "in segments" in text and "break at" in text and line in text
        assert "which only Python can do. If that is needless" in text
    with pytest.raises(jax.errors.ConcretizationTypeError):
        specialize(step, fallback=False)(X, X)


def test_a_traceback_is_the_plain_calls():
    def fail(x):
        y = jnp.tanh(x) + 1
        return float(y[0]) + y @ jnp.ones(5)

    def outer(x):
        print(x, file=io.StringIO())
        return fail(x * 2 + 1)

    def own_frames(function):
        with pytest.raises(TypeError, match="dot_general") as caught:
            function(X)
        assert not caught.value.__context__
        frames = traceback.extract_tb(caught.value.__traceback__)
        return [(f.name, f.lineno, f.colno) for f in frames if f.filename == __file__][1:]

    assert own_frames(specialize(outer)) == own_frames(outer)


def test_a_bug_leaves_no_break_behind():
    def plain(a, b):
        float(a[0])
        return jnp.tanh(a) @ b * 2

    fast = specialize(plain)
    with pytest.raises(TypeError):
        fast(X, X[:2])
    fast(X, X)
    assert specjit.explain(fast).count("break at") == 1


def test_a_progress_bar_moves_on_each_call():
    def plain(x, file):
        for _ in tqdm(range(3), file=file):
            x = jnp.tanh(x) + 1
        return x

    def with_own_file(x):
        plain(x, file := io.StringIO())
        return file.getvalue().count("3/3")

    assert [specialize(with_own_file)(X) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("transformed", [False, True])
def test_scipys_objective_is_compiled(transformed):
    def loss(w):
        return jnp.sum((w - X) ** 2) + jnp.sum(jnp.cos(w))

    def fit(start):
        if transformed:
            return scipy.optimize.minimize(jax.value_and_grad(loss), start, jac=True).x
        return scipy.optimize.minimize(loss, start, method="Nelder-Mead").x

    fast = specialize(fit)
    np.testing.assert_allclose(fast(np.zeros(3)), fit(np.zeros(3)), 1e-2)
    assert specjit.stats(fast).compiles == 1, specjit.explain(fast)


def test_shapes_that_keep_changing_stay_eager_and_the_rest_compiled():
    def plain(x):
        grown = x
        for _ in range(14):
            x = jnp.tanh(x) + float(x[0])
            grown = jnp.append(grown * 2, x[0])
        return grown

    fast = specialize(plain)
    assert_same(fast(X), plain(X))
    before = specjit.stats(fast).compiles
    fast(X)
    assert before == specjit.stats(fast).compiles <= 12
    assert "the shape of grown keeps changing" in specjit.explain(fast)


def test_dynamic_lengths_share_a_stretchs_programs():
    def plain(x):
        return float((x - x.mean()).std()) + 1

    fast = specialize(plain, dynamic=True)
    for length in range(17, 31):
        x = np.arange(length, dtype="float32")
        assert fast(jnp.asarray(x)) == pytest.approx(x.std() + 1, 1e-5)
    assert specjit.stats(fast).compiles <= 3


def test_under_grad():
    def plain(x):
        y = jnp.sin(x) * x
        seen.append(jax.lax.stop_gradient(y).sum().item())
        return (y * y).sum() + y[0]

    seen, fast = [], specialize(plain)
    for x in X, X / 2:
        assert_same(jax.grad(fast)(x), jax.grad(plain)(x))
    assert seen[::2] == pytest.approx(seen[1::2]) and specjit.stats(fast).compiles == 2


def test_threads_share_the_stretches():
    def plain(x, log):
        for n in range(20):
            x = jnp.tanh(x) + n
            log(float(x[0]))
        return x

    def run(function, start):
        barrier.wait(60) if function is fast else None
        return function(X * start, (log := []).append), log

    fast, barrier = specialize(plain), threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [fast] * 4, range(4)))
    assert_same(results, [run(plain, start) for start in range(4)])
    assert specjit.stats(fast).compiles == 1


@pytest.mark.cpu
def test_an_array_is_committed_only_where_the_plain_call_commits_it():
    def plain(x):
        y, z = jnp.tanh(x) * 2, jnp.ones(3) + 1
        return float(y[0]), z.committed, jax.device_put(X, jax.devices()[0]) + z

    fast, x = specialize(plain), jax.device_put(X, jax.devices()[1])
    assert_same(fast(x), plain(x))
    assert specjit.stats(fast).compiles


def test_a_write_to_what_a_cached_helper_first_makes_is_kept():
    twins = twins_of("history().append(x.sum()); return x")
    for _ in range(3):
        twins.call("X")
    assert len(twins.ours["history"]()) == 3


def test_a_changed_global_reaches_a_stretch():
    twins = twins_of("note(x); return work(x) * COUNT + 1")
    for statement in "", "COUNT = 2", "def work(x): return -x * 3", "COUNT = X":
        twins.run(statement)
        twins.call("X")
    assert specjit.stats(twins.f).compiles == 4


def test_a_buffer_may_be_refilled_at_once():
    def plain(x):
        buffer, totals = np.zeros((256, 256), "float32"), []
        for n in range(6):
            buffer[:] = n
            x = jnp.tanh(x @ x)
            totals.append((jnp.array(buffer) + 0 * x).mean())
        return np.asarray(totals).tolist(), float(x[0, 0])

    fast = specialize(plain)
    assert [fast(jnp.ones((256, 256)))[0] for _ in range(3)] == [[*range(6)]] * 3
    assert specjit.stats(fast).compiles


def test_no_compiles_leaves_the_steps_to_python():
    def plain(x):
        return jnp.tanh(x) * 2 if float(x[0]) > 0 else jnp.cos(x) * 3

    (fast := specialize(plain))(X)
    with specjit.no_compiles():
        assert_same(fast(-X), plain(-X))
    assert specjit.stats(fast).compiles <= 1


def test_bools_that_keep_changing_become_inputs():
    counts = specialize(lambda x, done: x * jnp.asarray(done).sum() + sum(done))
    picks = specialize(lambda x, done: sum(x * n for n, flag in enumerate(done) if flag is True))
    for bits in range(1, 20):
        done = [bool(bits >> k & 1) for k in range(5)]
        for f in counts, picks:
            assert_same(f(X, done), f.__wrapped__(X, done))
    assert specjit.stats(counts).compiles == 2
    assert not specjit.stats(counts).fallbacks + specjit.stats(picks).fallbacks


LATER = """
    import json, jax.numpy as jnp, specjit

    def report(y):
        return int(y.argmax()), y * 2

    @specjit.specialize(persist=True)
    def f(x):
        y = jnp.tanh(x) * 3
        first, _ = report(y + x)
        return f"{(y * first).sum():.3f}"

    print(json.dumps([f(jnp.arange(3.0)), specjit.stats(f).as_dict()]))
"""


def test_a_later_process_makes_no_failed_trace_and_loads_the_stretches(project):
    project.write("main.py", LATER)
    (first, cold), (second, warm) = project.run(), project.run()
    assert first == second and cold["failed_traces"] and cold["compiles"]
    assert (warm["failed_traces"], warm["compiles"], warm["fallbacks"]) == (0, 0, 1)
