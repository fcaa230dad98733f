"""A decision on Python numbers gets Python's answer."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, check

import specjit
from specjit import specialize

x = np.array([1.0, 2.0, 3.0], "float32")
PAIRS = [(1.0, 0.001), (0.3, 0.1), (2.0, 0.002), (1.0, 0.01)]


@pytest.mark.parametrize("kind", [float, np.float64, np.float32, np.array])
@pytest.mark.parametrize(
    "count",
    [
        lambda t, dt: int(t / dt),
        lambda t, dt: int(t // dt),
        lambda t, dt: int(divmod(t, dt)[0]),
        lambda t, dt: math.floor(t / dt),
        lambda t, dt: int(jnp.floor(t / dt)),
        lambda t, dt: 2 if t / dt >= 1000 else 1,
        lambda t, dt: 2 if t + 1e-9 > t else 1,
        lambda t, dt: 2 if 3 * dt == t else 1,
        lambda t, dt: int(jnp.asarray(t) / dt),
        lambda t, dt: 2 if round(t * 9) ** 12 > 0 else 1,
        lambda t, dt: 2 if sum([dt] * 100) == t else 1,
        lambda t, dt: 2 if np.round(t, 12) + 1e-9 > t else 1,
        lambda t, dt: 2 if (np.array([0.3 - 1e-9, 9.0]) < t).any() else 1,
    ],
)
def test_a_decision_gets_pythons_answer(count, kind):
    f = specialize(lambda t, dt: jnp.zeros(count(t, dt)), fallback=False)
    for pair in PAIRS * 2:
        check(f, *map(kind, pair))


def test_a_branch_on_a_rate_compiles_once_a_path_and_donates(events):
    @specialize(donate_argnums=0)
    def f(x, lr):
        return x * lr if lr > 0 else x + 1

    for lr in 0.1, 0.2, 0.0, 1e-60, -3.0, 0.3, 0.4:
        assert_same(f(donated := jnp.array(x), lr), f.__wrapped__(x, lr))
        assert donated.is_deleted()
    assert events.compiles("f") == 2
    assert "(checked in Python)" in specjit.explain(f)


def test_the_same_branch_on_an_array_gets_the_devices_answer():
    f = specialize(lambda t, dt: jnp.zeros(int(t / dt)), fallback=False)
    numbers, arrays = (1.0, 0.001), (jnp.asarray(1.0), jnp.asarray(0.001))
    for order in (numbers, arrays), (arrays, numbers):
        f.cache_clear()
        assert sorted(len(check(f, *pair)) for pair in order * 2) == [999, 999, 1000, 1000]


@pytest.mark.parametrize(
    ("scale", "oracle"),
    [
        (lambda t: jax.lax.cond(t > 0, lambda: 1 / t, lambda: 0.0), jax.jit),
        (lambda t: (t * 1000003 * 4096) & 0xFFFF, lambda f: f),
        (lambda t: functools.reduce(lambda h, _: h * h + 3, range(9), t + 2) % 7, lambda f: f),
    ],
)
def test_arithmetic_that_decides_nothing_compiles_once(scale, oracle):
    f = specialize(lambda x, t: x * scale(t) if x[0] > 0 else x)
    for t in range(6):
        assert_same(f(x, t), x * oracle(scale)(t))
    assert specjit.stats(f).compiles == 1


def test_pythons_errors_are_raised():
    f = specialize(lambda x, n: x * 2 if x[0] > 0 and 6 // n else x)
    check(f, x, 2)
    with pytest.raises(ZeroDivisionError):
        f(x, 0)
    check(f, -x, 0), check(f, x, 3)


def test_a_check_does_not_compute_what_a_branch_keeps_from_the_plain_call():
    f = specialize(lambda x, n: x * 2 if x[0] > 0 and 7**n > 5 else x, fallback=False)
    check(f, x, 2), check(f, -x, 2**30)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda v, t: f(v, t).sum()),
        lambda f: lambda v, t: jax.vmap(lambda e: f(e, t))(v),
        lambda f: lambda v, t: jax.jit(lambda e: f(e, t))(v),
    ],
)
def test_under_transformations(transform):
    plain = lambda v, t: v * t if t / 0.001 >= 1000 else -v
    f = specialize(plain, fallback=False)
    for t in 1.0, 0.5, 2.0, 1.0:
        assert_same(transform(f)(x, t), transform(plain)(x, t))
    assert specjit.stats(f).compiles == 2


def test_stored_paths_are_checked_too(tmp_path):
    specjit.set_cache_dir(tmp_path)
    plain = lambda t, dt: jnp.ones(int(t / dt)) * dt
    for compiles in 3, 0:
        f = specialize(plain, persist=True)
        for pair in PAIRS:
            check(f, *pair)
        assert specjit.stats(f).compiles == compiles


@pytest.mark.parametrize("outer", [lambda g: g, lambda g: jax.jit(g, static_argnums=(1, 2))])
def test_grad_through_a_loop_bound(outer):
    plain = lambda v, n, shift: jax.lax.fori_loop(0, n, lambda i, c: c * v + shift, 1.0)
    f = specialize(plain, fallback=False)
    for n, shift in (3, 1), (3, 2), (2, 2):
        assert_same(outer(jax.grad(f))(2.0, n, shift), jax.grad(plain)(2.0, n, shift))
    assert specjit.stats(f).compiles == 2


def test_a_loop_bound_stays_dynamic_without_a_reverse_derivative():
    f = specialize(lambda v, n: jax.lax.fori_loop(0, n, lambda i, c: c * v, 1.0))
    for n in 1, 2, 3:
        check(f, 2.0, n), jax.vmap(f, (0, None))(x, n)
    assert specjit.stats(f).compiles == 2


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
def test_inverting_a_bool_argument_warns():
    def helper(batch):
        return ~batch["done"]

    for plain, argument in (lambda done: ~done, True), (lambda b: helper(b), {"done": False}):
        with pytest.warns(UserWarning, match=r"`~done` at .*test_host_guards.*logical_not"):
            specialize(plain)(argument)


@pytest.mark.filterwarnings("error")
def test_inverting_an_array_does_not():
    specialize(lambda done, mask: ~mask & done)(True, x > 1)
