"""A NumPy argument keeps NumPy's meaning until it meets JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_same, compiles
from twins import Twins

import specjit
from specjit import specialize

IDS, TIMES = "np.array([1700000000123, -5, 2**53 + 1])", "1.7e9 + np.arange(3.0) / 4"
PIXELS, FLOATS = "np.array([250, 3, 128], 'uint8')", "np.array([3, 9, 1], 'float32')"
MATRIX = "np.matrix([[1, 2], [3, 4]], 'float32')"
X = jnp.arange(1.0, 5.0)

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


def twins_of(array, *lines, **options):
    body = "\n    ".join(lines)
    return Twins(f"A = {array}\nB = A[::-1].copy()\ndef program(x, a):\n    {body}", **options)


@pytest.mark.parametrize(
    ("array", "expression"),
    [
        (IDS, "x + a % 1000"),
        (IDS, "x + (a > 2**33) + a.argmax()"),
        (IDS, "{'y': x * 2, 'id': a, 'next': a + 1, 'first': a.max()}"),
        (TIMES, "x + (a - a[0])"),
        (TIMES, "x + np.diff(a).mean(), a * 2"),
        (PIXELS, "x + (a + 10), a * a, -a"),
        (PIXELS, "x * (a / 255), a.sum() % 256 + x"),
        (PIXELS, "x + (a - np.int8(100)), a.astype('int8')"),
        ("np.array([2**30, 2**30, 5], 'int32')", "x * a.sum(), x * (a * 0.5 + 0.25 - a // 2)"),
        ("np.array([True, True, False])", "x * (a + a), x * a.sum(), ~a"),
        (FLOATS, "x * isinstance(a, np.ndarray) + isinstance(a[0], np.float32)"),
        (FLOATS, "x + np.sort(a) + np.median(a) + np.linalg.norm(a)"),
        (FLOATS, "x + a[[2, 0, 0]] + a[-1]"),
        (TIMES, "x * a.dtype.itemsize, str(a.dtype)"),
        (MATRIX, "x[:2] + jnp.asarray(a * a)"),
    ],
)
def test_numpy_computes_and_the_call_compiles_once(array, expression):
    twins = twins_of(array, f"return {expression}", fallback=False)
    assert twins.calls("X, A", "X, B", "X, A") == 1


def test_a_numpy_scalar_keeps_its_width():
    twins = Twins("def program(x, t, k): return x * (t - 1.7e9) + (k + k)", fallback=False)
    assert twins.calls(*(f"X, np.float64(1.7e9 + {n}), np.uint8({n})" for n in (1, 100))) == 1


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize(
    ("array", "expression"),
    [
        (MATRIX, "a * a, a[0].shape"),
        ("np.array([1, 2, 3], '>f4')", "x + a.astype('float32') * 2"),
        ("np.array([1, 2, 3], '>i2')", "x + (a + 1)"),
        ("np.ma.array([1, 2, 30], 'float32', mask=[0, 0, 1])", "x * a.sum()"),
        ("np.array(['2020-01-01', '2020-03-01'], 'M8[D]')", "x * int((a[1] - a[0]).astype(int))"),
        (FLOATS, "x * len(a.tolist()) * a[0].item(), type(a).__name__"),
    ],
)
def test_an_unusual_array_is_not_misread_after_a_usual_one(array, expression):
    twins = twins_of(array, f"return {expression}")
    if "M8" not in array:
        twins.call("X, np.array(A, A.dtype.newbyteorder('='))")
    for arguments in "X, A", "X, B", "X, A":
        twins.call(arguments)


def test_promotion_is_numpys_with_x64():
    twins = Twins("def program(c, w): return c.mean(), c * w", fallback=False)
    with jax.enable_x64(True):
        assert twins.calls(*["np.full(3, 2**25 + 1, 'int32'), np.ones(3, 'float32')"] * 2) == 1


@pytest.mark.falls_back
@pytest.mark.parametrize("index", ["n", "[0, n]", "np.array([0, 1]) * n"])
def test_an_index_out_of_range_raises_on_a_hit(index):
    twins = Twins(f"def program(x, a, n): return x * a[{index}].sum()")
    assert twins.calls(f"X, {FLOATS}, 1", f"X, {FLOATS}, -2") == 1
    twins.call(f"X, {FLOATS}, 3", raises=True)


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("array", "expression"),
    [(FLOATS, "a[3]"), (PIXELS, "a + 300"), (IDS, "a**-1"), (FLOATS, "a + a[:2]")],
)
def test_numpys_errors_are_raised(array, expression):
    twins_of(array, f"return x + ({expression})").call("X, A", raises=True)


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize(
    "write",
    [
        "a += 1",
        "a[0] = a[1]",
        "view = a[1:]; view *= 2",
        "a.sort()",
        "a.fill(2)",
        "np.add(a, 1, out=a)",
        "np.add.at(a, [0, 0], 1)",
        "np.copyto(a, a * 2)",
        "np.asarray(a)[0] += 1",
        "a.flat[0] += 1",
        "a = a.copy(); a.sort()",
        "b = a * 2; c = b; b += 1; a = c",
        "b = a * 2; c = b[:]; b += 1; a = c",
        "A[0] += 1",
    ],
)
def test_a_write_reaches_whoever_has_the_array(write):
    twins = twins_of(FLOATS, "y = x + a.copy()", write, "return y, x + a")
    for arguments in "X, A", "X, B", "X, A":
        twins.call(arguments)


def test_an_update_of_the_functions_own_array_compiles():
    twins = twins_of(TIMES, "b = a - a[0]", "b *= 2", "return x + b", fallback=False)
    assert twins.calls("X, A", "X, B") == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_buffer_counts_as_it_was_when_it_met_jax(dtype):
    def prefix_sums(x):
        mask, sums = np.zeros(4, dtype), []
        for i in range(4):
            mask[i] = 1
            sums.append((x * mask).sum())
        return jnp.stack(sums)

    assert specialize(prefix_sums, fallback=False)(X).tolist() == [1, 3, 6, 10]


def test_a_returned_constant_is_new_on_each_call():
    f = specialize(lambda x: (x, np.array([2**40])), fallback=False)
    for _ in range(3):
        ids = f(X)[1]
        assert ids.tolist() == [2**40]
        ids += 1


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_a_newton_loop_on_float64_ends():
    twins = Twins("""
        def program(a):
            x, trips = a, 0
            while abs(x * x - a).max() > 1e-10 and trips < 50:
                x, trips = (x + a / x) / 2, trips + 1
            return x, trips
        """)
    for arguments in "np.array([2.0, 3.0])", "np.array([200.0, 5.0])":
        twins.call(arguments)


def loss(w, batch):
    logits = batch["features"] @ w
    return jnp.take_along_axis(jax.nn.log_softmax(logits), batch["labels"][:, None], 1).mean()


def batch_of(rows, seed):
    random = np.random.default_rng(seed)
    return {"features": random.normal(size=(rows, 4)), "labels": random.integers(2, size=rows)}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dynamic": {"batch": 0}}], ids=str)
def test_a_batch_of_64_bits_compiles_once(events, options):
    f, w = specialize(loss, fallback=False, **options), jnp.arange(8.0).reshape(4, 2) / 8
    for seed, rows in enumerate([5, 7, 6] if options else [5, 5, 5]):
        assert_same(
            f(w, batch_of(rows, seed)), jax.jit(lambda *a: loss(*a))(w, batch_of(rows, seed))
        )
    assert compiles(f) == events.compiles("loss") == 1


def test_a_branch_on_64_bits_is_guarded():
    twins = twins_of(TIMES, "return x if a[1] > a[0] else -x", fallback=False)
    assert twins.calls("X, A", "X, B", "X, A + 1", "X, B + 1") == 2


def test_a_padded_array_keeps_its_width():
    twins = Twins(
        "def program(t): return jnp.asarray(t - t[0]).mean(), jnp.asarray(t % 7)",
        dynamic={"t": 0},
        fallback=False,
    )
    assert twins.calls(*(f"1.7e9 + np.arange({n}.0)" for n in (5, 7, 6))) == 1


@pytest.mark.parametrize(
    "way",
    [
        lambda f, x, a: jax.grad(lambda x: f(x, a).sum())(x),
        lambda f, x, a: jax.vmap(lambda x: f(x, a))(jnp.stack([x, -x])),
    ],
    ids=["grad", "vmap"],
)
def test_width_is_kept_under_a_transformation(way):
    twins = twins_of(TIMES, "return x * (a - a[0])", fallback=False)
    for arguments in "X, A", "X, B":
        twins.call(arguments, way)


@pytest.mark.cpu
def test_width_is_kept_with_shardings_and_donation():
    rows = NamedSharding(jax.make_mesh((4,), "d"), PartitionSpec("d"))
    f = specialize(lambda x, t: x + (t - t[0]), in_shardings=rows, donate_argnums=0, fallback=False)
    for gap in 1, 2:
        result = f(jax.device_put(X + 0, rows), 1.7e9 + np.arange(4.0) * gap)
        assert_same(result, X + np.arange(4.0) * gap)
    assert (compiles(f), result.sharding) == (1, rows)


def test_a_jax_array_in_its_place_has_jaxs_meaning():
    twins = twins_of(PIXELS, "return x + a.sum() * 2**24 / 1e9", fallback=False)
    assert twins.calls("X, A", "X, jnp.asarray(A)", "X, B", "X, jnp.asarray(B)") == 2


def test_code_that_was_written_for_jit_still_compiles():
    f = specialize(lambda a: a.at[0].set(5), fallback=False)
    assert f(np.zeros(2, "float32")).tolist() == [5, 0]


def test_without_auto_an_array_is_jits():
    function = lambda t, ids: (t - t[0], ids[5], isinstance(t, np.ndarray))
    f, arguments = specialize(function, auto=False), (1.7e9 + np.arange(3.0), np.arange(3))
    assert_same(f(*arguments), jax.jit(function)(*arguments))
    assert specjit.stats(f).compiles == 1
