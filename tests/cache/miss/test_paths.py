"""Automatic literals and guarded branches."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from support import assert_same, check

import specjit
from specjit import FallbackWarning, specialize
from specjit._cache.dispatch import paths

x = jnp.array([1.0, 2.0, 3.0, 4.0])
pytestmark = pytest.mark.usefixtures("unconverted")


@pytest.mark.parametrize("kind", [int, np.int32, np.array, jnp.asarray])
def test_only_the_needed_leaf_is_promoted(events, kind):
    @specialize(fallback=False)
    def f(x, c):
        return x[: c["keep"]] * c["rate"] + c["shift"]

    for keep, rate, shift in (2, 0.1, 3), (2, 0.2, 2), (3, 0.2, 2), (2, 0.3, 7):
        check(f, x, {"keep": kind(keep), "rate": rate, "shift": shift})
    assert events.compiles("f") == 2
    assert "with the literals c['keep']\n" in specjit.explain(f)


def test_a_comparison_is_a_guard_not_a_literal(events):
    @specialize
    def f(x, step):
        return x * 2 if step % 100 == 0 else x

    for step in range(250):
        assert_same(f(x, step), x * (2 if step % 100 == 0 else 1))
    assert events.compiles("f") == 2


@pytest.mark.parametrize(
    ("plain", "needed"),
    [
        (lambda x, c: x[: c[150]] * sum(c), [150]),
        (lambda x, c: jnp.zeros((c[7], c[90], c[199])) + c[3], [7, 90, 199]),
        (lambda x, c: x * {2: 5}[c[123]], [123]),
        (lambda x, c: x * len([i for n in c for i in range(n)]), range(200)),
    ],
)
def test_few_traces_find_the_leaves_among_200(plain, needed):
    f = specialize(plain, fallback=False)
    check(f, x, [2] * 200)
    assert specjit.stats(f).failed_traces <= 14
    assert f"literals {', '.join(f'c[{i}]' for i in needed)}\n" in specjit.explain(f)


def test_each_path_may_need_other_literals():
    f = specialize(lambda x, a, b: x[:a] if x[0] > 0 else x[:b], fallback=False)
    for sign, a, b in [(1, 1, 2), (-1, 1, 2), (-1, 1, 3), (1, 2, 3), (1, 1, 1)] * 2:
        check(f, sign * x, a, b)


def test_a_new_path_is_one_compile_and_may_return_another_tree(events):
    @specialize(fallback=False)
    def f(x):
        if x[0] > 0 and x[1] > 0 and max(x[2], x[3]) > 0:
            return {"all": x}
        while x.sum() < 0:
            x = x + 4
        return x[: int(jnp.argmax(x)) + 1], "other"

    for value in [x, -x] * 6:
        assert_same(f(value), f.__wrapped__(value))
    assert events.compiles("f") == 2
    assert "if x[0] > 0 and x[1] > 0" in specjit.explain(f)
    assert "(missed 6 times)" in specjit.explain(f)


def test_the_shortcut_follows_a_path_that_has_changed():
    f = specialize(lambda x: x if x[0] > 0 else -x)
    for value in [x] + [-x] * 4 + [x] * 40:
        assert_same(f(value), x)
    assert "(missed 9 times)" in specjit.explain(f)
    assert f.cache_info()[:2] == (44, 1)


def test_guards_inside_and_under_grad():
    def loss(x):
        total = (x**2).sum()
        return total if total > 40 or x[0] else 3 * total

    inside, outside = specialize(jax.grad(loss), fallback=False), specialize(loss, fallback=False)
    for value in [x, x - 1, 3 * x] * 2:
        check(inside, value)
        assert_same(jax.grad(outside)(value), jax.grad(loss)(value))


def test_a_wrong_guess_fires_no_callback():
    fired = []

    def note(label):
        return lambda value: fired.append(label) or np.float32(0)

    @specialize(fallback=False)
    def f(x):
        jax.debug.callback(note("before"), x, ordered=True)
        if x[0] > 0:
            return x + io_callback(note("io"), x[0], x[0], ordered=True)
        return x + jax.pure_callback(note("pure"), x[0], x[0])

    for sign in 1, -1, 1, 1, -1:
        fired.clear()
        f(sign * x).block_until_ready()
        jax.effects_barrier()
        assert sorted(fired) == ["before", "io" if sign > 0 else "pure"]


def test_a_decision_from_a_callback_runs_eagerly():
    fired = []
    read = lambda v: io_callback(lambda v: fired.append(1) or v, v, v)
    f = specialize(lambda x: x if read(x[0]) > 0 else -x)
    with pytest.warns(FallbackWarning, match="comes from a callback"):
        f(x), f(-x)
    assert len(fired) == 2


def test_a_wrong_guess_consumes_no_buffer():
    @specialize(donate_argnums=0)
    def f(x):
        assert x[0] != 0, "zero"
        return x + 1 if x[0] > 0 else x - 1

    for sign in 1, 1, 1, -1, 1, -1:
        assert_same(f(jnp.asarray(sign * x)), sign * (x + 1))
    with pytest.raises(AssertionError, match="zero"):
        f(zeros := jnp.zeros(4))
    assert not zeros.is_deleted()


def test_a_wrong_guess_does_not_hang(project):
    project.write(
        "main.py",
        """
        import jax, specjit

        @specjit.specialize(fallback=False)
        def f(step):
            if step <= 0:
                return -1.0
            total = jax.lax.while_loop(lambda v: v < 10, lambda v: v + step, 0.0)
            if total > 10:
                return total
            return jax.lax.while_loop(lambda v: v < 20, lambda v: v + step, total)

        print([float(f(step)) for step in (5.0, 5.0, 5.0, 0.0, 3.0, 0.0, 5.0)])
        """,
    )
    assert project.run() == [20, 20, 20, -1, 12, -1, 20]


@pytest.mark.parametrize("first", [1, -1])
def test_a_path_that_raises_leaves_the_others_compiled(first):
    @specialize
    def f(x):
        if x[0] < 0:
            raise KeyError("negative")
        return x

    for sign in first, 1, -1, -1, 1, -1:
        if sign > 0:
            check(f, x)
        else:
            with pytest.raises(KeyError, match="negative"):
                f(-x)
    assert specjit.stats(f).compiles == 1
    assert specjit.stats(f).failed_traces <= 6


def test_a_path_that_needs_python_runs_eagerly_alone():
    f = specialize(lambda x: x if x[0] > 0 else jnp.repeat(x, (x < -1) * 1))
    check(f, x)
    with pytest.warns(FallbackWarning) as caught:
        check(f, -x), check(f, x), check(f, -2 * x)
    assert (len(caught), specjit.stats(f).fallbacks) == (1, 8)


def test_a_guarded_int_notices_nan_and_huge_values():
    f = specialize(lambda v: int(v[0]) + 1)
    check(f, x * 0)
    with pytest.raises(ValueError, match="NaN"):
        f(x * np.nan)
    with pytest.warns(FallbackWarning, match="too large"):
        check(f, x * 1e12)
    check(f, x * 0)


@pytest.mark.parametrize(
    "inner",
    [
        jax.jit,
        lambda g: lambda v: jax.vmap(g)(v[None]),
        lambda g: lambda v: jax.lax.scan(lambda c, _: (g(c), None), v, length=1),
    ],
)
def test_inner_traces_behave_as_before(inner):
    branch = lambda v: v if v > 0 else -v
    f = specialize(lambda x: inner(branch)(x[1]) if x[0] > 0 else x)
    check(f, -x)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        f(x)


def halve(x, n):
    while x[0] > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("plain", "cause"),
    [(halve, r"the branch at .*while x\[0\] > 1"), (lambda x, n: jnp.ones(n), "value of n")],
)
def test_the_budget(plain, cause, monkeypatch):
    monkeypatch.setattr(paths, "UNROLLING_SECONDS", 1e6)  # A busy machine would reach it first.
    f = specialize(plain)
    with pytest.warns(FallbackWarning, match=cause) as caught:
        for n in range(24):
            assert_same(f(x * 2**n, n), plain(x * 2**n, n))
    check(f, x * 8, 3)
    # One compile is of a stretch.
    assert (len(caught), specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (1, 17, 8)


def test_a_very_long_loop_is_not_unrolled():
    with pytest.warns(FallbackWarning, match="more than 64 decisions"):
        check(specialize(halve), x * 2.0**100, 0)


def tapped(log, kind):
    def note(v):
        jax.debug.callback(lambda v: log.append(float(v)), v)
        return v

    if kind == "jvp":
        tap = jax.custom_jvp(lambda v: v)
        tap.defjvp(lambda primals, tangents: (note(*primals), *tangents))
    else:
        tap = jax.custom_vjp(lambda v: v)
        tap.defvjp(lambda v: (note(v), v), lambda v, g: (g + 0 * note(v),))
    return tap


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize(
    "body",
    [
        lambda tap, v: tap(v) * 3 if v > 0 else v * 2,
        lambda tap, v: v * 3 if tap(v) > 0 else v * 2,
        lambda tap, v: jax.jit(tap)(v) if v > 0 else v * 2,
    ],
)
def test_a_wrong_guess_fires_no_callback_in_a_custom_rule(kind, body):
    def run(decorate):
        log = []
        f = decorate(functools.partial(body, tapped(log, kind)))
        gradients = [jax.grad(f)(jnp.float32(v)) for v in (1, -1, 2, -2)]
        jax.effects_barrier()
        return gradients, log

    (ours, our_log), (theirs, their_log) = run(specialize), run(lambda f: f)
    assert ours == theirs
    assert set(our_log) == set(their_log) and len(our_log) <= len(their_log)


def test_a_wrong_guess_does_not_hang_in_a_custom_rule(project):
    project.write(
        "main.py",
        """
        import jax, jax.numpy as jnp, specjit

        root = jax.custom_jvp(jnp.sqrt)

        @root.defjvp
        def newton(primals, tangents):
            (x,), (t,) = primals, tangents
            y = jax.lax.while_loop(lambda y: ~(abs(y * y - x) < 1e-5), lambda y: (y + x / y) / 2, x)
            return y, t / (2 * y)

        f = specjit.specialize(lambda x: root(x) if x > 0 else -x)
        print([round(float(jax.grad(f)(v)), 3) for v in (4.0, -1.0, 4.0)])
        """,
    )
    assert project.run() == [0.25, -1, 0.25]


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
@pytest.mark.parametrize("checking", [jax.debug_nans, jax.debug_infs])
def test_a_wrong_guess_raises_nothing_under_debug_nans(transform, checking):
    plain = lambda v: jnp.log(v - 1) if v > 0 else v * 0
    f = specialize(plain, fallback=False)
    with checking(True):
        for v in map(jnp.float32, [2, 2, 2, -2, -jnp.finfo("float32").max, 2, -2]):
            assert_same(transform(f)(v), transform(plain)(v))
        with pytest.raises(FloatingPointError):
            transform(f)(jnp.float32(0.5 if checking is jax.debug_nans else 1))


def test_threads_on_different_paths():
    @specialize(fallback=False)
    def f(x, n, rate):
        y = x[:n] if x[0] > 0 else -x
        return y * rate if rate > 0 else y

    calls = [(x * sign, n, r) for sign in (1, -1) for n in (1, 2) for r in (-1.0, 2.0)] * 12
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda arguments: f(*arguments), calls))
    assert_same(results, [f.__wrapped__(*arguments) for arguments in calls])
    assert specjit.stats(f).compiles == 6
