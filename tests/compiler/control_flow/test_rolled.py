"""Long loops, slices that move, and what a converted body may raise, print or differentiate."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Events, assert_same, compiles
from twins import Twins, define

import specjit
from specjit import FallbackWarning, specialize
from specjit._compiler.control_flow import loops

X = jnp.linspace(1, 3, 40)


def size_of(function, *arguments):
    return len(specialize(function).lower(*arguments).as_text().splitlines())


def nest(x, n):
    for i in range(n):
        for j in range(i, n):
            x = x.at[j % 7].add(jnp.sin(x[i % 5]) / (1 + j))
    return x


def pairs(x, n):
    total = 0
    for i, (a, b) in enumerate(zip(jnp.resize(x, n), reversed(range(n)), strict=True), 1):
        total += a * b / i
    return total


def history(x, n):
    rows, t = [x], 0.0
    for _ in range(n):
        x, t = 0.9 * x + math.sin(t), t + 0.1
        rows.append(x)
    return jnp.stack(rows)


@pytest.mark.parametrize("function", [nest, pairs, history])
def test_a_program_does_not_grow_with_the_trips(function):
    assert size_of(function, X, 40) == size_of(function, X, 400)
    fast = specialize(function)
    np.testing.assert_allclose(fast(X, 34), function(X, 34), 1e-4)
    assert compiles(fast) == 1 and "guard at" not in specjit.explain(fast)


def test_short_loops_and_loops_over_layers_unroll():
    def layers(x, weights):
        for i in range(len(weights)):
            x = jnp.tanh(x + weights[i])
        return x

    for function, argument in (layers, [X] * 40), (history, 8):
        fast = specialize(function)
        assert "while" not in fast.lower(X, argument).as_text()
        assert_same(fast(X, argument), function(X, argument))


def test_numbers_after_a_rolled_loop_are_pythons():
    def plain(x):
        count = 0
        for i in range(3, 100, 2):  # noqa: B007
            x, count = jnp.cos(x), count + 3
        return x[: i % 7], f"{count} {i}"

    assert_same((fast := specialize(plain))(X), plain(X))
    assert "(converted)" in specjit.explain(fast)


def durbin(r):
    r = r / 100
    y, alpha, beta = jnp.zeros_like(r).at[0].set(-r[0]), -r[0], 1.0
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + jnp.flip(r[:k]) @ y[:k]) / beta
        y = y.at[:k].add(alpha * y[:k][::-1]).at[k].set(alpha)
    return y


def eliminate(x):
    a = jnp.outer(x, x) / 100 + jnp.eye(len(x))
    for k in range(len(x) - 1):
        a = a.at[k + 1 :, k].divide(a[k, k])
        a = a.at[k + 1 :, k + 1 :].subtract(jnp.outer(a[k + 1 :, k], a[k, k + 1 :]))
    return a


def differences(x):
    for i in range(len(x) - 2):
        x = (
            x.at[1 : i + 2].multiply(1 + (x[2 : i + 3] - x[: i + 1]) / 99)
            + x[i : i + 3].mean() / 99
        )
    return x


@pytest.mark.parametrize("function", [durbin, eliminate, differences])
def test_kernels_with_moving_slices_and_their_gradients(function, monkeypatch):
    def both(f):
        return jax.value_and_grad(lambda x: (f(x) @ jnp.cos(x)).sum())

    monkeypatch.setattr(loops, "LONG", 4)  # The unrolled gradient takes long to compile.
    fast, x = specialize(function), X[::6]
    assert_same(fast(x), jax.jit(function)(x))
    assert_same(both(fast)(x), jax.jit(both(function))(x))
    assert compiles(fast) == 2 and "(converted)" in specjit.explain(fast)


@pytest.mark.parametrize("index", ["i:j", "i:i + 3", "i::-1", ":j", "j:i:-1"])
def test_a_traced_slice_has_pythons_edges(index):
    source = f"""
        def program(x, i, j):
            return x[{index}].sum(), x.at[{index}].add(10 * x[{index}])
    """
    fast, x = specialize(define(source)["program"]), np.array([1, 2, 4, 8, 16], "float32")
    for i, j in itertools.product([-7, -5, -2, -1, 0, 3, 4, 5, 8], repeat=2):
        place, expected = eval(f"np.s_[{index}]"), x.copy()
        expected[place] *= 11
        assert_same(fast(jnp.asarray(x), jnp.int32(i), jnp.int32(j)), (x[place].sum(), expected))
    assert compiles(fast) <= 2


def test_rows_of_any_width_in_a_sparse_matrix():
    def row_sums(starts, values):
        out = jnp.zeros(len(starts) - 1)
        for i in range(len(out)):
            out = out.at[i].set(values[starts[i] : starts[i + 1]].sum())
        return out

    fast, values = specialize(row_sums), np.arange(3000, dtype="float32") % 7
    for widest in 3, 100, 2000, 5, 90:
        starts = np.cumsum([0, 0, widest, *[2] * 40])
        expected = [values[a:b].sum() for a, b in itertools.pairwise(starts)]
        assert fast(jnp.asarray(starts), jnp.asarray(values)).tolist() == expected
    assert compiles(fast) == 3


def test_a_slice_that_stops_short_of_the_end():
    def knapsack(weights, values):
        best = jnp.zeros(12)
        for weight, value in zip(weights, values, strict=True):
            best = best.at[weight:].max(best[:-weight] + value)
        return best

    fast, weights = specialize(knapsack), jnp.arange(40) % 8 + 1
    for each in weights, weights[::-1]:
        assert_same(fast(each, X), knapsack(each, X))
    assert compiles(fast) == 1 and "(converted)" in specjit.explain(fast)


def test_a_slice_that_must_keep_its_width_is_checked():
    def plain(x, n):
        total = 0.0
        for i in range(n):
            total += x[i : i + 3] @ x[:3]
        return total

    fast = specialize(plain)
    for n in 5, 38:
        assert_same(fast(X, jnp.int32(n)), plain(X, n))
    assert compiles(fast) == 1
    with pytest.raises(TypeError, match="dot_general"):
        fast(X, jnp.int32(39))


def test_a_numpy_argument_keeps_numpys_errors_and_widths():
    twins = Twins(
        """
        def program(a, n):
            total = 0.0
            for i in range(n):
                total = total + a[i] / 3
            return total
        """
    )
    twins.call("np.arange(40, dtype='int32') + 2**25, 40")
    twins.call("np.arange(40, dtype='float32'), 41", raises=True)


RAISES = """
    def check(x):
        if x[0] > 1e6:
            raise OverflowError(f"{x[0]:.0e} is too large")

    def program(x):
        for k in range(500):
            x = x * x[1]
            assert x[0] >= 0, f"negative after {k}"
            check(x)
            y = x[0]
            while y > 1:  # It would never end for a number that the check keeps from it.
                y = y / 2
            if x[0] < 1e-3:
                break
        return x
"""


def test_a_loop_that_can_raise_is_compiled_and_raises_as_the_plain_call_does():
    fast = specialize(plain := define(RAISES)["program"])
    for start in [1.0, 0.5], [9.0, 0.99]:
        assert_same(fast(jnp.array(start)), plain(jnp.array(start)))
    assert compiles(fast) == 1
    with pytest.raises(AssertionError, match="negative after 0"):
        fast(jnp.array([1.0, -1.0]))
    with pytest.raises(OverflowError, match="inf is too large"):
        fast(jnp.array([3e38, 9.0]))
    with Events() as events:
        fast(jnp.array([2.0, 0.1]))
    assert not events.compiles("program")


def test_a_raise_that_the_function_catches():
    def plain(x):
        try:
            while x.sum() > 1:
                if x[0] > 50:
                    raise ValueError
                x = x / 2
        except ValueError:
            return -x
        return x

    fast = specialize(plain)
    with pytest.warns(FallbackWarning, match="comes to a `raise`"):
        for x in X, X * 100, X * 2:
            assert_same(fast(x), plain(x))


def test_callbacks_fire_once_a_trip_and_in_order():
    def plain(x, note):
        for i in range(40):
            x = x / 2
            jax.debug.callback(note, i)
            if x < 1e-11:
                jax.debug.callback(note, -i)
        return x

    ours, theirs = [], []
    (fast := specialize(plain))(jnp.float32(1), ours.append), plain(jnp.float32(1), theirs.append)
    jax.effects_barrier()
    assert [*map(int, ours)] == [*map(int, theirs)]
    assert compiles(fast) == 1 and "not converted" not in specjit.explain(fast)


def root(a):
    x = a
    for _ in range(20):
        if abs(x * x - a) < 1e-3:
            break
        x = (x + a / x) / 2
    return x


def counted_root(a):
    x, k = a, 0
    while k < 20 and abs(x * x - a) > 1e-3:
        x, k = (x + a / x) / 2, k + 1
    return x


@pytest.mark.parametrize("function", [root, counted_root])
def test_a_bounded_loop_has_a_gradient(function):
    values, fast = jnp.array([3.0, 10.0, 1.0]), specialize(function)
    expected = jnp.stack([jax.grad(function)(a) for a in values])
    assert_same(jnp.stack([jax.grad(fast)(a) for a in values]), expected)
    assert compiles(fast) == 1
    assert_same(jax.vmap(jax.grad(fast))(values), expected)
    assert_same(jax.jit(jax.vmap(jax.jacfwd(fast)))(values), expected)
    assert_same(jax.grad(lambda v: jax.jit(jax.vmap(fast))(v).sum())(values), expected)


NUMBERS = {
    "early stopping": """
        best, bad = math.inf, 0
        for _ in range(300):
            x = 0.9 * x
            if x.sum() < best - 1e-3:
                best, bad = x.sum(), 0
            else:
                bad += 1
            if bad >= 5:
                break
        return x, bad
    """,
    "an int that sums bfloat16": """
        total = 0
        for v in x.astype(jnp.bfloat16):
            if v > 1.5:
                total = total + v
        return total
    """,
    "a counter in a dict": """
        state = {"n": 0, "x": x}
        while state["x"].sum() > 1:
            state["x"] /= 2
            state["n"] += 1
        return state
    """,
}


@pytest.mark.parametrize("body", NUMBERS.values(), ids=NUMBERS)
def test_python_numbers_in_textbook_loops(body):
    twins = Twins(f"def program(x):{body}")
    assert twins.calls("X", "X * 3", "X + 1") == 1
    assert "not converted" not in specjit.explain(twins.f)
    twins.call("X / 99")


def test_an_int_zero_under_vmap():
    hinge = specialize(lambda margin: max(0, 1 - margin))
    assert jax.vmap(hinge)(jnp.array([0.5, 3.0])).tolist() == [0.5, 0]


def test_a_lists_buffer_starts_small_and_grows():
    def plain(x):
        rows = []
        for _ in range(50_000):
            rows.append(x := x - 1)
            if x[0] < 0:
                break
        return jnp.stack(rows).sum(0)[0], len(rows)

    fast = specialize(plain)
    for start in 5, 300, 7:
        assert fast(jnp.full(1024, float(start))) == (start * (start - 1) / 2 - 1, start + 1)
    assert compiles(fast) == 2


def test_a_long_loop_that_cannot_be_rolled_runs_in_segments():
    def plain(x):
        rng = np.random.default_rng(0)
        for _ in range(1000):
            proposal = x + rng.normal()
            if proposal.sum() < x.sum():
                x = proposal
        return x

    with pytest.warns(FallbackWarning, match=r"(?s)in segments.*1,000 trips.*draws from"):
        assert_same(specialize(plain)(X), plain(X))


def test_many_early_returns():
    tests = "".join(f"    if x[0] < {n}:\n        return x * {n}\n" for n in range(120))
    twins = Twins(f"def program(x):\n{tests}    return x")
    assert twins.calls("X", "X * 70", "X * 200") == 1


def logs_distances(x):
    y, total, distances = x, 0.0, []
    for _ in range(40):
        last = jnp.linalg.norm(y - x)  # On the first trip, its derivative is infinite.
        distances.append(last)
        total += jnp.sqrt(y - x).sum()
        y = y * 0.9 + 1
    return last, total + jnp.stack(distances).sum()


@pytest.mark.parametrize("options", [{}, {"dynamic": True}])
def test_a_value_that_nothing_uses_stays_out_of_the_gradient(options):
    fast, x = specialize(logs_distances, **options), X[:5]
    slope = jax.grad(logs_distances, has_aux=True)(x)[0]
    inside = specialize(lambda x: jax.grad(logs_distances, has_aux=True)(x), **options)
    batched = jax.grad(lambda rows: jax.vmap(fast)(rows)[0].sum())(x[None])
    for ours in jax.grad(fast, has_aux=True)(x)[0], inside(x)[0], batched[0]:
        np.testing.assert_allclose(ours, slope, 1e-4, equal_nan=False)
    assert "(converted)" in specjit.explain(fast) and "(converted)" in specjit.explain(inside)
    twice = (jax.jacrev(jax.grad(lambda x, f=f: f(x)[0]))(x) for f in (fast, logs_distances))
    np.testing.assert_allclose(*twice, 1e-3, 1e-4, equal_nan=False)
    assert not np.isfinite(jax.grad(lambda x: fast(x)[1])(x)).any()


@pytest.mark.cpu
@pytest.mark.parametrize("check_vma", [True, False])
def test_it_stays_out_inside_shard_map_too(check_vma):
    def slope(f):
        specs = {"in_specs": jax.P("rows"), "out_specs": jax.P("rows"), "check_vma": check_vma}
        by_shard = jax.shard_map(lambda x: f(x)[0][None], **specs)
        return jax.jit(jax.grad(lambda x: by_shard(x).sum()))

    fast = specialize(logs_distances)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        x = jax.device_put(X[:4], jax.P("rows"))
        np.testing.assert_allclose(slope(fast)(x), slope(logs_distances)(x), 1e-4, equal_nan=False)
    assert "(converted)" in specjit.explain(fast)


def test_a_second_derivative_where_the_first_is_zero():
    def squared(x):
        for _ in range(33):
            x = 2 * jnp.sqrt(x) - 1
        return (x - 1) ** 2

    second = [jax.grad(jax.grad(f))(jnp.float32(1)) for f in (specialize(squared), squared)]
    np.testing.assert_allclose(*second, 1e-4, equal_nan=False)


def test_an_array_of_appended_numbers_is_not_weak():
    def counts(x):
        numbers = []
        for i in range(40):
            numbers.append(i * 10)
            x = x + 1
        return jnp.asarray(numbers) + x

    assert_same(specialize(counts)(x := jnp.ones(40, "int8")), counts(x))


def test_what_a_scan_would_get_wrong_under_grad_is_unrolled():
    ticks = []

    def ticking(x):
        for _ in range(33):
            x = jnp.sin(x)
            jax.debug.callback(lambda: ticks.append(1))
        return x

    def repeating(x):
        for i in range(33):
            x = jax.lax.fori_loop(0, i % 2, lambda _, x: jnp.sin(x), x)
        return x

    for function in ticking, repeating:
        assert_same(*(jax.grad(wrap(function))(X[0]) for wrap in (specialize, jax.jit)))
    jax.effects_barrier()
    assert len(ticks) == 66


def test_a_loop_that_is_far_quicker_with_a_constant_counter_is_unrolled():
    def series(x, n):
        for i in range(n):
            x = x + 0.1 * jnp.tanh(x) ** i
        return x

    def chunks(x, n):
        total = 0.0
        for i in range(n):
            total += x[i * len(x) // n : (i + 1) * len(x) // n].sum()
        return total

    for function in series, chunks:
        assert size_of(function, x := jnp.ones(5003), 40) > size_of(function, x, 400)
