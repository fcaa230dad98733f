"""A Python number keeps Python's meaning, and a changing one costs no compile."""

import concurrent.futures
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_same, compiles
from twins import Twins

import specjit
from specjit import specialize

X = jnp.arange(1.0, 5.0)


def twins_of(expression, **options):
    return Twins(f"def program(x, n):\n    return {expression}", **options)


def schedule(x, step):
    return x * (1 - 0.99999**step) * (step * 2**31 / 1e5)


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("x * (n * 65_536 / 1e10)", [100_000, 3, -(2**31)]),
        ("x * 2.0**-n * 2 ** -(n + 1)", [3, 0, 20]),
        ("x * (1 - 0.99999**n)", [1, 2, 1000]),
        ("x * (n - 1.7e9)", [1.7e9 + 50, 1.7e9 + 0.25]),
        ("x + n // 3 + n % -3 + divmod(n, 4)[1]", [-7, 7, 0]),
        ("x + (n << 40) % 11 + pow(n, 30) % 5", [3, 4, -9]),
        ("x + n % 1000", [2**40 + 1, 2**70 + 5]),
        ("x + round(n) + math.floor(n) + math.ceil(n) + abs(n)", [2.5, 3.5, -0.5]),
        ("x * math.cos(n) * math.sqrt(n)", [0.5, 1e9 + 0.5, 2.0]),
        ("x * (n + 0.2 == 0.3)", [0.1, 0.3 - 0.2]),
        ("x * abs(n * 1j + 1)", [1 + 2j, 3j]),
        ("x + n.bit_length()", [5, 1000]),
        ("x + isinstance(n, int) + 2 * isinstance(n * 0.5, float)", [1, 2]),
        ("x * (2 if isinstance(n, jax.Array) else 3) + n", [1, 2]),
        ("x, n + 10**9", [2 * 10**9, 2 * 10**9 + 1]),
        ("x.astype('bfloat16') * (n / 2) > 1", [1, 2]),
    ],
)
def test_arithmetic_is_pythons_and_compiles_once(expression, values):
    assert twins_of(expression, fallback=False).calls(*(f"X, {n!r}" for n in values)) == 1


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("x * 2**-n", [3, 0, -2, 4]),
        ("x * min(1.0, n * 65_536 / 1e10)", [100_000, 200_000, 5]),
        ("x if n * 2**31 > 0 else -x", [1, 2, 0]),
        ("x, n * 2**20", [1, 2**20, 2]),
        ("x, f'{n:03d} {n / 3}', str(n)", [1, 2]),
        ("{f'top{n}': x}", [1, 2]),
        ("x, type(n).__name__, type(n + 1) is int", [1, 1.0, True]),
        ("x * {2: 0.5}.get(n, 3.0)", [2, 1]),
        ("x * (2 if (n > 1) is True else 3)", [2, 1]),
        ("x[:n].sum() * (1 - 0.99999**n)", [2, 1]),
    ],
)
def test_a_question_is_answered_as_python_would(expression, values):
    twins = twins_of(expression, fallback=False)
    assert twins.calls(*(f"X, {n!r}" for n in values * 2)) <= len(values)


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("expression", "good", "bad"),
    [("x * (1 / n)", 2, 0), ("x * (10.0**n > 1)", 2, 400), ("x * math.log(n)", 2.0, -1.0)],
)
def test_what_raises_in_python_raises_on_a_hit(expression, good, bad):
    twins = twins_of(expression)
    twins.calls(f"X, {good}")
    twins.call(f"X, {bad}", raises=True)
    hits = specjit.stats(twins.f).hits
    twins.call(f"X, {good}")
    assert specjit.stats(twins.f).hits == hits + 1


@pytest.mark.parametrize("steps", [(0, 2, 4, 0), (2, 0, 4)])
def test_a_caught_error_is_a_path(steps):
    twins = Twins("""
        def program(x, n):
            try:
                return x * (1 / n)
            except ZeroDivisionError:
                return -x
        """)
    assert twins.calls(*(f"X, {n}" for n in steps)) == 2


@pytest.mark.parametrize(
    ("rate", "steps"),
    [(lambda n: 1 / n, (0, 4)), (lambda n: n**-0.5, (4, 0)), (lambda n: 8.0 // n, (0, 4))],
)
def test_an_arm_that_is_not_taken_may_divide_by_zero(rate, steps):
    def warm_up(x, step):
        return jax.lax.cond(step > 0, lambda: x * rate(step), lambda: x * 0)

    f = specialize(warm_up, fallback=False)
    for step in steps:
        assert_same(f(X, step), X * rate(step) if step else X * 0)
    assert compiles(f) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * n.astype(jnp.float32),
        lambda x, n: x.at[n].set(n),
        lambda x, n: jax.lax.fori_loop(0, n, lambda i, v: v + i * n, x),
        lambda x, n: jax.lax.scan(lambda k, v: (k + 1, v * k), n, x),
        lambda x, n: jax.random.key_data(jax.random.key(n)),
    ],
)
def test_what_works_under_jit_still_compiles_once(function):
    f, jitted = specialize(function, fallback=False), jax.jit(function)
    for n in 1, 2, 3:
        assert_same(f(X, n), jitted(X, n))
    assert compiles(f) == 1


@pytest.mark.parametrize(
    ("start", "change", "read"),
    [
        ("RATE = 0.5", "RATE = RATE / 3", "RATE"),
        ("RATES = [0.5, 2]", "RATES[0] /= 3", "RATES[0] * RATES[1]"),
        ("CONFIG = {'step': 1}", "CONFIG['step'] += 1", "(1 - 0.99999 ** CONFIG['step'])"),
        ("class Config: rate = 0.5", "Config.rate /= 3", "Config.rate"),
        ("class C: pass\nc = C(); c.on = True", "c.on = not c.on", "c.on"),
        ("BETAS = 0.9, 0.5", "BETAS = BETAS[0] / 2, 0.5", "BETAS[0] * BETAS[1]"),
    ],
)
def test_a_held_number_that_changes_becomes_an_input(start, change, read):
    twins = Twins(f"{start}\ndef program(x): return x * {read}", fallback=False)
    for _ in range(5):
        assert twins.calls("X") <= 2
        twins.run(change)


def test_a_held_number_may_change_its_type():
    twins = Twins("RATE = 1\ndef program(x): return x.astype(int) * RATE // 2", fallback=False)
    for rate in "2", "1.5", "np.float32(3)", "4":
        twins.calls("X")
        twins.run(f"RATE = {rate}")
    twins.calls("X")


@pytest.mark.parametrize(
    ("start", "update", "end"),
    [
        ("1", "k * 1000", "k % 7"),
        ("1.7e9", "k + 0.25", "k - 1.7e9"),
    ],
)
def test_a_number_in_a_loop_keeps_its_range_and_digits(start, update, end):
    twins = Twins(f"""
        def program(x):
            k = {start}
            while x.sum() > 1:
                x, k = x / 2, {update}
            return x + ({end})
        """)
    twins.calls("X * 8", "X * 7")


class Scaled(eqx.Module):
    w: jax.Array
    scale: float


def test_equinox_leaves_a_float_field_alone():
    def step(model, x):
        grads = eqx.filter_grad(lambda m: (m.w * x).sum() * m.scale)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))

    f = specialize(step, fallback=False)
    for scale in 0.5, 0.25, 2.0:
        assert_same(f(Scaled(X, scale), X), step(Scaled(X, scale), X))
    assert compiles(f) == 1


@pytest.mark.libraries
def test_a_solver_with_changing_floats_compiles_once():
    import diffrax

    def solve(y, rate, end):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, end, 0.125, y, args=rate).ys

    f = specialize(solve, fallback=False)
    results = [f(X, rate, end) for rate, end in [(0.5, 1.0), (0.7, 2.0), (0.9, 1.5)]]
    assert_same(results[-1], solve(X, 0.9, 1.5))
    assert compiles(f) == 1


def test_without_auto_arithmetic_is_jits():
    function = lambda x, n: (x * (n * 65_536), isinstance(n, int))
    f = specialize(function, auto=False)
    for n in 100_000, 3:
        assert_same(f(X, n), jax.jit(function)(X, n))
    assert compiles(f) == 1


@pytest.mark.parametrize(
    "way",
    [
        lambda f, n: jax.grad(lambda x: f(x, n).sum())(X),
        lambda f, n: jax.vmap(lambda x: f(x, n))(jnp.stack([X, -X])),
        lambda f, n: jax.jit(lambda x: f(x, n))(X),
    ],
    ids=["grad", "vmap", "jit"],
)
def test_a_number_keeps_its_meaning_under_a_transformation(way):
    f = specialize(schedule, fallback=False)
    for step in 1, 3:
        assert_same(way(f, step), way(schedule, step))


def test_a_float_that_is_differentiated_is_an_array():
    function = lambda x, rate: (x * rate**2).sum()
    f = specialize(function, fallback=False)
    f(X, 0.5)
    assert_same(jax.grad(f, 1)(X, 0.5), jax.grad(function, 1)(X, 0.5))


def test_a_number_meets_a_dynamic_length():
    def mean(x, step):
        return x.sum() / len(x) * (len(x) * step * 2**31 / 1e10)

    f = specialize(mean, dynamic={"x": 0}, fallback=False)
    for length, step in (5, 1), (7, 1000), (6, 3):
        assert_same(f(x := np.ones(length, "float32"), step), mean(x, step))
    assert compiles(f) == 1


def test_a_number_goes_beside_a_donated_array():
    f = specialize(schedule, donate_argnums=0, fallback=False)
    for step in 1, 2, 3:
        assert_same(f(x := X + 0, step), schedule(X, step))
        assert x.is_deleted()
    assert compiles(f) == 1


@pytest.mark.cpu
def test_a_number_goes_beside_a_sharded_array():
    rows = NamedSharding(jax.make_mesh((4,), "d"), PartitionSpec("d"))
    f = specialize(schedule, in_shardings=(rows, None), fallback=False)
    for step in 1, 2, 3:
        assert_same(result := f(jax.device_put(X, rows), step), schedule(X, step))
        assert result.sharding == rows
    assert compiles(f) == 1


def test_each_thread_gets_its_own_number():
    f = specialize(schedule, fallback=False)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda step: f(X, step), range(40)))
    assert_same(results, [schedule(X, step) for step in range(40)])
    assert compiles(f) == 1


def test_a_second_process_loads_the_prologue(project):
    project.write(
        "main.py",
        """
        import json, math, sys, jax.numpy as jnp, numpy as np, specjit

        @specjit.specialize(persist=True, fallback=False)
        def f(x, step, ids):
            return x * math.cos(step) + ids % np.array([10, 7]) if step * 2**31 > 2**32 else -x

        ids, steps = np.array([2**40, 2**41]) + int(sys.argv[1]), json.loads(sys.argv[2])
        results = [f(jnp.ones(2), step, ids).tolist() for step in steps]
        print(json.dumps([results, specjit.stats(f).compiles]))
        """,
    )
    assert project.run("main.py", 0, [1, 3, 4])[1] == 2
    results, count = project.run("main.py", 1, [9, 0])
    assert count == 0
    np.testing.assert_allclose(results, [[7 + math.cos(9), 5 + math.cos(9)], [-1, -1]], rtol=1e-5)
