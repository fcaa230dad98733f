"""Which calls share a specialization, and which must not."""

import dataclasses
import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, check

import specjit
from specjit import specialize

x = np.arange(4, dtype="float32")


@dataclasses.dataclass
class Config:
    gain: float


def test_equal_statics_of_other_types_differ():
    f = specialize(lambda s: jnp.array(s), static="s")
    dtypes = [f(s).dtype.name for s in [(1,), (1.0,), (True,)] * 3]
    assert dtypes == ["int32", "float32", "bool"] * 3


def test_signed_zeros_differ():
    f = specialize(lambda s: jnp.copysign(1.0, s), static=0)
    assert [f(s) for s in [0.0, -0.0] * 3] == [1, -1] * 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: float("nan"),
        lambda: [1, [2]],
        lambda: Config(2.0),
        lambda: np.array([True, False]),
        lambda: functools.partial(jnp.sum, axis=0),
    ],
)
def test_a_new_but_equal_static_compiles_once(events, make):
    @specialize(static="s")
    def f(x, s):
        return x + 1

    for _ in range(4):
        f(x, make())
    assert events.compiles("f") == 1


@pytest.mark.parametrize("size", [4, 4000])
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_a_static_array_changed_in_place_leaves_its_old_program_right(size, transform):
    plain = lambda v, mask: (v * mask).sum()
    f, mask, v = specialize(plain, static="mask"), np.ones(size, "float32"), jnp.ones(size)
    for _ in range(2):
        transform(f)(v, mask)
    mask[:] = 5
    for other in mask, np.ones(size, "float32"), mask, np.ones(size, "float32"):
        assert_same(transform(f)(v, other), transform(plain)(v, other))
        assert_same(jax.vmap(f, (0, None))(v[None], 1.0), jnp.array([size], float))


class Amplifier:
    offset = 0

    def __init__(self):
        self.gain = 2.0

    @specialize
    def decorated(self, x):
        return self(x)

    def __call__(self, x):
        return x * self.gain + self.offset


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: a.decorated,
        lambda a: specialize(a),
        lambda a: specialize(a.__call__),
        lambda a: specialize(functools.partial(Amplifier.__call__, a)),
    ],
)
def test_changes_to_self_and_its_class_are_seen(wrap, monkeypatch):
    f = wrap(amplifier := Amplifier())
    for gain, offset in (2.0, 0), (3.0, 0), (3.0, 1), (2.0, 0):
        amplifier.gain = gain
        monkeypatch.setattr(Amplifier, "offset", offset)
        for _ in range(4):
            assert_same(f(x), x * gain + offset)


def test_spellings_are_one_signature(events):
    @specialize(static="n")
    def f(x, n=2):
        return x * n

    for result in f(x), f(x, 2), f(x, n=2), f(x=x, n=2), f(n=2, x=jnp.asarray(x)):
        assert_same(result, x * 2)
    assert events.compiles("f") == 1


def test_bools_and_omitted_defaults_stay_python_values():
    @specialize
    def f(x, flip=True, n=2):
        return (-x if flip is True else x), type(n) is int

    for _ in range(2):
        check(f, x), check(f, x, True), check(f, x, flip=False), check(f, x, np.True_)


def test_new_numbers_do_not_recompile(events):
    @specialize
    def f(x, rate):
        return x * rate

    for i in range(10):
        assert_same(f(x, i / 7), x * (i / 7))
    f(x, jnp.asarray(0.5))
    assert events.compiles("f") == 1


def test_leaves_that_look_like_numbers_are_not_taken_for_them():
    Level = enum.IntEnum("Level", "LOW HIGH")
    f = specialize(lambda tree: jnp.asarray(-1 if tree["a"] is Level.LOW else tree["a"] % 7))
    for value in 1, Level.LOW, Level.HIGH, 2**40, 2**40 + 1, True, 3:
        check(f, {"a": value})


def test_literal_leaves_go_in_and_come_out():
    f = specialize(lambda t: {"y": t["act"](t["x"]), "name": t["name"] + "!", "act": t["act"]})
    for act, name in (jnp.sin, "a"), (jnp.cos, "a"), (jnp.cos, "b"), (lambda v: v * 2, "b"):
        check(f, {"x": x, "act": act, "name": name})
    assert (specjit.stats(f).misses, specjit.stats(f).compiles) == (4, 3)


def test_a_returned_object_is_the_callers_own():
    f = specialize(lambda x, config: (x * config.gain, config))
    for _ in range(4):
        config = Config(2.0)
        assert f(x, config)[1] is config
    assert specjit.stats(f).compiles == 1


def test_weak_types_differ():
    f = specialize(lambda s: s * jnp.ones(1, "float16"))
    assert [f(s).dtype.name for s in [1.0, np.float32(1)] * 4] == ["float16", "float32"] * 4


@pytest.mark.parametrize(
    "context",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.default_device(jax.devices()[1]),
    ],
)
@pytest.mark.cpu
def test_settings_are_part_of_the_signature(context):
    f = specialize(lambda x: x + jax.random.uniform(jax.random.key(0)))
    check(f, x)
    with context():
        ours, theirs = check(f, x), f.__wrapped__(x)
        assert (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
    check(f, x)
    assert specjit.stats(f).compiles == 2


def test_every_parameter_kind():
    def plain(a, /, b=1, *rest, c, d=2, **more):
        return a + b + c + d + sum(rest) + sum(more.values()), sorted(more)

    for static in (), ("c", "d"), (1, 3), ("rest", "more"), ("e",), (-1,):
        f = specialize(plain, static=static)
        check(f, x, c=3), check(f, x, 2, 3, 4, c=5, e=6), check(f, x, 2, 3, 5, c=5, d=1, e=7, a=1)
    with pytest.raises(TypeError, match=r"plain\(\) missing 1 required keyword-only argument: 'c'"):
        f(x)


def test_statics_in_star_args_and_behind_wrappers():
    f = specialize(lambda *args: args[0][: args[1]], static_argnums=1, auto=False, fallback=False)
    check(f, x, 2), check(f, x, 3)
    g = specialize(jax.grad(lambda x, n: x[:n].sum()), static="n", auto=False, fallback=False)
    check(g, x, 2), check(g, x, n=3)


@pytest.mark.parametrize(
    "function", [abs, jnp.sin, jnp.negative, jax.nn.relu, jax.jit(lambda v: -v)]
)
def test_builtins_and_library_callables(function):
    f = specialize(function, fallback=False)
    check(f, x)
    assert f.cache_info() == (3, 1, 128, 1)


@pytest.mark.falls_back
def test_recursion():
    @specialize(static="n")
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    @specialize
    def count_down(x, n):
        return x if n == 0 else count_down(x + 1, n - 1)

    for n in 3, 2, 3, 3:
        assert_same(power(x, n), x**n)
        assert_same(count_down(x, n), x + n)
    assert specjit.stats(count_down).compiles == 2
