"""Python that needs a length itself gets one program per shape, and `explain` says where."""

import contextlib
import dataclasses
import functools
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import check

import specjit
from specjit import specialize

pytestmark = pytest.mark.slow


@functools.cache
def cached_weights(n):
    return np.arange(n, dtype=np.float32)


@functools.singledispatch
def sign_for(value):
    return -1


sign_for.register(int, lambda value: 1)


@dataclasses.dataclass
class Size:
    rows: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    x: jax.Array
    rows: int = dataclasses.field(metadata={"static": True})


def struct(shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def halvings(x):
    n, count = len(x), 0
    while n:
        n, count = n // 2, count + 1
    return x * count


def hides_the_refusal(x):
    with contextlib.suppress(Exception):
        return x * float(range(len(x))[-1])
    return x


def hides_jaxs_error(x):
    try:
        return x + jnp.ones(6)
    except (TypeError, ValueError):
        return x


def matches(x):
    match x.shape:
        case (int(),):
            return x
    return -x


CASES = {
    "==": (lambda x: x if len(x) == 6 else -x, "compares a length"),
    "shape !=": (lambda x: x if x.shape != (6,) else -x, "compares a length"),
    ">": (lambda x: x if x.shape[0] > 6 else -x, "compares a length"),
    "min": (lambda x: x * min(len(x), 6), "compares a length"),
    "parity": (lambda x: x if len(x) % 2 else -x, "compares a length"),
    "float ==": (lambda x: x if len(x) == 6.0 else -x, "compares a length"),
    "array ==": (lambda x: jnp.where(len(x) == x * 6, x, -x), "compares a length"),
    "dataclass": (lambda x: x if Size(len(x)) == Size(6) else -x, "compares a length"),
    "while": (halvings, "compares a length"),
    "array_equal": (lambda x: jnp.array_equal(x, np.ones(6)), "compares a length"),
    "float >": (lambda x: x if len(x) * 0.3 > 1.9 else -x, "branches on a length"),
    "set": (lambda x: x if len(x) in {6, 7} else -x, "looks a length up"),
    "a shape that JAX has hashed": (
        lambda x: jnp.ones(jnp.broadcast_shapes(s := x.shape, (1,))) * {(6,): 2}.get(s, 3),
        "looks a length up",
    ),
    "dict": (lambda x: x * {(6,): 2}.get(x.shape, 3), "looks a length up"),
    "cache": (lambda x: x * cached_weights(len(x)), "looks a length up"),
    "isinstance": (lambda x: x if isinstance(x.size, int) else -x, "tests the type"),
    "type": (lambda x: x if type(x.size) is int else -x, "calls `type`"),
    "type among": (lambda x: x if type(x.size) in (tuple, int) else -x, "calls `type`"),
    "two types": (lambda x: x if type(x.size) is type(x.ndim) else -x, "calls `type`"),
    "type's name": (lambda x: (x, type(len(x) / 2).__name__), "calls `type`"),
    "mapped type": (lambda x: x * len({*map(type, (*x.shape, 1))}), "calls `type`"),
    "an int's attribute": (lambda x: x if hasattr(len(x), "bit_length") else -x, "an attribute"),
    "a symbol's attribute": (lambda x: x if hasattr(len(x), "__jax_array__") else -x, "attribute"),
    "a float's attribute": (lambda x: x if hasattr(len(x) / 2, "hex") else -x, "an attribute"),
    "a tracer's attribute": (lambda x: x * len(getattr(len(x) / 2, "shape", "ab")), "an attribute"),
    "typeof ==": (lambda x: x * (jax.typeof(x) == jax.typeof(jnp.zeros(6))), "array types"),
    "typeof !=": (lambda x: x * (jax.typeof(jnp.zeros(6)) != jax.typeof(x)), "array types"),
    "typeof in": (lambda x: x * (jax.typeof(x) in {jax.typeof(jnp.zeros(6))}), "looks a length up"),
    "resize": (lambda x: jax.image.resize(x.at[0].set(np.nan), (6,), "linear"), "`jax.image`"),
    "initial value": (
        lambda x: jax.lax.reduce_window(x, 1.0, jax.lax.add, (3,), (1,), "SAME"),
        "identity",
    ),
    "a float's type": (lambda x: x if isinstance(len(x) / 2, float) else -x, "tests the type"),
    "a float's text": (lambda x: (x, f"{len(x) / 2}"), "in a string"),
    "a type's text": (lambda x: (x, str(jax.typeof(x))), "in a string"),
    "struct ==": (lambda x: x * (struct(x.shape) == struct((6,))), "compares a length"),
    "match": (matches, "tests the type"),
    "singledispatch": (lambda x: x * sign_for(len(x)), "tests the type"),
    "f-string": (lambda x: (x, f"{len(x)} rows"), "in a string"),
    "mapped str": (lambda x: (x, jax.tree.map(str, x.shape)), "in a string"),
    "repr": (lambda x: (x, repr(x.shape)), "in a string"),
    "logging": (lambda x: logging.getLogger(__name__).warning("%s", x.shape) or x, "in a string"),
    "np.sqrt": (lambda x: x / np.sqrt(len(x)), "NumPy is given a length"),
    "np.int32": (lambda x: x.astype("uint8") * (np.int32(60) * len(x)), "NumPy is given"),
    "maybe empty": (lambda x: jnp.cov(x[6:]), "compares a length"),
    "np.ones": (lambda x: x + np.ones(x.shape), "as a number"),
    "math": (lambda x: x / math.sqrt(len(x)), "as a number"),
    "exponent": (lambda x: (2 * x).astype(int) ** (11 * len(x)), "to the power of"),
    "power": (lambda x: jnp.power(3, 11 * len(x)), "to the power of"),
    "integer_pow": (lambda x: jax.lax.integer_pow(x, len(x)), "a length for a parameter"),
    "range": (lambda x: sum(x[i] for i in range(len(x))), "as a number"),
    "rows": (lambda x: sum(row for row in x), "loops over the rows"),
    "suppressed": (hides_the_refusal, "as a number"),
    "caught": (hides_jaxs_error, "catches an error"),
    "complex": (lambda x: (x * 1j).prod(), "on complex numbers"),
    "no rule": (lambda x: jnp.fft.fft(x).real, "`fft` has no padding rule"),
}
NEED_JAX_ARRAYS = "array ==", "resize", "exponent", "type's name", "mapped type"


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right_and_the_line_is_named(name):
    plain, cause = CASES[name]
    f = specialize(plain, dynamic={"x": 0})
    for n in 6, 7:
        check(f, np.ones(n, np.float32) if name not in NEED_JAX_ARRAYS else jnp.ones(n))
    said = specjit.explain(f).partition("one program per shape: ")[2].splitlines()
    assert cause in said[0] and f"at {__file__}:" in said[1]
    lines = {line for *_, line in plain.__code__.co_lines()}
    assert int(said[1].split(":")[1]) in lines
    assert (specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (2, 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda n: str(n) == "6",
        lambda n: format(n, "") == "6",
        lambda n: isinstance(n, int),
        lambda n: hasattr(n, "bit_length"),
        lambda n: type(n) is int,
        lambda n: n in {6},
        lambda n: n == 6,
        lambda n: n % 2,
    ],
)
def test_inside_a_compiled_loop(use):
    def plain(x):
        while x.sum() > 1:
            x = x / (3 if use(len(x)) else 2)
        return x

    f = specialize(plain, dynamic={"x": 0})
    for n in 6, 7:
        check(f, jnp.ones(n))


def test_type_in_a_library(tmp_path):
    source = "def sign(value):\n    return {int: 1}.get(type(value), -1)"
    library = {"__name__": "signs"}
    exec(compile(source, str(tmp_path / "site-packages" / "signs.py"), "exec"), library)
    sign = library["sign"]
    f = specialize(lambda x: x * sign(len(x)), dynamic={"x": 0})
    check(f, jnp.ones(6)), check(f, jnp.ones(7))
    assert "calls `type`" in specjit.explain(f) and "signs.py:2" in specjit.explain(f)
    assert (specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (2, 0)


class Doubler:
    factor = 2

    def __call__(self, x):
        pair = x, x
        if type(pair) not in (tuple, list) or type(x) is np.ndarray or isinstance(x, type):
            raise TypeError(f"it is a {type(x).__name__}")
        return type(pair)(each * type(self).factor for each in pair)


def shrinks(x):
    n, share = len(x), len(x) / 2
    while x.sum() > 1:
        x = x / n if x[0] > 0.5 else x / share
    return x


@pytest.mark.parametrize(
    "plain",
    [
        shrinks,
        lambda x: Doubler()(x),
        lambda x: x * hasattr(len(x), "shape") * hasattr(len(x) / 2, "keys"),
        lambda x: x * (jax.typeof(x) == jax.typeof(-x)),
        lambda x: jax.jit(jnp.multiply)(len(x), len(x) / 2),
        lambda x: jax.image.resize(x, (3,), "linear"),
        lambda x: jax.image.resize(jnp.stack([x, x], 1), (len(x), 3), "nearest"),
    ],
)
def test_what_a_symbol_answers_as_a_number_would_is_padded(plain):
    f = specialize(plain, dynamic={"x": 0})
    check(f, jnp.ones(6)), check(f, jnp.ones(7))
    assert (specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (1, 0)


def test_type_in_a_derivative_rule():
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (g if type(g.size) is int else -g,))
    f = specialize(lambda x: same(x).sum(), dynamic={"x": 0})
    np.testing.assert_array_equal(jax.grad(f)(jnp.ones(6)), np.ones(6))
    assert "calls `type`" in specjit.explain(f)


def test_a_length_in_the_static_part_of_a_result():
    f = specialize(lambda x: Batch(x, len(x)), dynamic={"x": 0})
    assert [f(jnp.ones(n)).rows for n in (6, 7)] == [6, 7]
    assert "static part of a pytree" in specjit.explain(f)


@pytest.mark.parametrize(
    ("use", "length"),
    [
        (lambda n: n * (n - 1) // 2, 50_000),
        (lambda n: n * (n + 1) * (2 * n + 1) // 6, 1101),
        (lambda n: n * 1_000_000 // 44_100, 3000),
        (lambda n: n * 2654435761 % 1000, 6),
        (lambda n: n**7 / 1e20, 3000),
    ],
)
def test_arithmetic_that_overflows_on_the_way(use, length):
    x = jnp.ones(length)
    check(f := specialize(lambda x: x[0] * use(len(x)), dynamic={"x": 0}), x)
    assert "may overflow" in specjit.explain(f)


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_fori_loop_over_a_length_has_a_gradient(is_masked):
    def plain(weight, x):
        x = x[x > 0] if is_masked else x
        return jax.lax.fori_loop(0, len(x), lambda i, total: total * weight + x[i], 0.0)

    f = specialize(plain, dynamic={"x": 0})
    for x in jnp.ones(5), jnp.ones(6):
        check(f, 0.5, x)
    assert specjit.stats(f).compiles == 1
    for x in jnp.ones(5), jnp.ones(6):
        assert jax.grad(f)(0.5, x) == jax.grad(plain)(0.5, x)


def test_no_symbol_is_left_in_the_users_state():
    seen = {"longest": 0, "shapes": []}

    def plain(x):
        seen["longest"] = max(seen["longest"], len(x))
        seen["shapes"].append(x.shape)
        return x

    f = specialize(plain, dynamic={"x": 0})
    f(jnp.ones(6)), f(jnp.ones(7))
    assert seen == {"longest": 7, "shapes": [(6,), (7,)]}
    assert "Python stores a length in seen" in specjit.explain(f)


@pytest.mark.parametrize(
    "plain", [lambda x: x * (2 ** (8 * len(x)) / 3), lambda x: x * (1 / (len(x) - 5))]
)
def test_arithmetic_that_a_program_would_get_wrong(plain):
    f = specialize(plain, dynamic={"x": 0})
    check(f, jnp.ones(6))
    assert "one program per shape" in specjit.explain(f)


def test_a_derivative_rule_that_runs_after_the_trace():
    @jax.custom_vjp
    def scaled(x, scale):
        return x * scale

    scaled.defvjp(lambda x, scale: (x * scale, None), lambda _, g: (g / len(g), g.sum() * len(g)))
    f = specialize(lambda x, scale: scaled(x, scale).sum(), dynamic={"x": 0})
    np.testing.assert_allclose(jax.grad(f)(jnp.ones(5), jnp.ones(())), np.full(5, 0.2))
    assert "per shape" not in specjit.explain(f)


def test_only_the_range_that_needs_the_length_goes_shape_by_shape():
    f = specialize(lambda x: x if len(x) == 6 else -x, dynamic={"x": 0})
    for n in range(5, 17):
        check(f, np.ones(n, np.float32))
    assert specjit.stats(f).compiles == 4 + 1


def test_the_warning_suggests_dynamic_or_says_what_stops_it():
    def run(**options):
        f = specialize(lambda x: x * np.sqrt(len(x)), **options)
        with pytest.warns(specjit.RecompileWarning) as caught:
            for n in range(33, 66):
                f(np.ones(n))
        return str(caught[0].message)

    assert "With dynamic=True" in run()
    assert "`dynamic` cannot pad it: NumPy is given a length" in run(dynamic=True)


def test_symbols_of_the_users_own_are_left_alone():
    (n,) = jax.export.symbolic_shape("n")
    f = specialize(lambda x: x * (n == 6) + len(f"{n}"), dynamic={"x": 0})
    check(f, jnp.ones(6))
    assert "per shape" not in specjit.explain(f)


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize(
    "f",
    [
        specialize(lambda x: x.reshape(2, 3), dynamic={"x": 0}),
        specialize(lambda x: jnp.append(x, 0)[jnp.append(x, 0) > 0].reshape(2, 3)),
    ],
)
def test_a_reshape_that_fits_one_length_raises_for_the_others(f):
    check(f, jnp.ones(6))
    for x in jnp.ones(5), jnp.ones(8):
        with pytest.raises(TypeError, match="cannot reshape"):
            f(x)
