"""Lengths that depend on data, against the plain call."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from support import Events, assert_same, check

import specjit
from specjit import FallbackWarning, specialize

pytestmark = pytest.mark.slow

THREE, NONE, ONE, ALL, OTHER_THREE = DATA = [
    jnp.array(values, np.float32)
    for values in (
        [1.5, -1, 2.5, -2, 3, -0.5],
        [-1, -2, -3, -4, -5, -6],
        [-1, -2, 3, -4, -5, -6],
        [0.5, 2, 3, 4, 5, 6],
        [2, -1, -3, 1.2, -1, 4],
    )
]
KEY = jax.random.key(0)


def function_of(source):
    """Of a vector `x`, its positive entries `s`, and a matrix `m`."""
    inner = eval(f"lambda x, s, m: ({source})", {"jax": jax, "jnp": jnp, "lax": lax, "KEY": KEY})
    return lambda x: inner(x, x[x > 0], jnp.stack([x, x[::-1] / 2, x + 1], 1))


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        return repr(error)


def check_all(function, data=DATA):
    for x in data:
        assert_same(outcome(function, x), outcome(function.__wrapped__, x))


def slow(*sources):
    return [pytest.param(source, marks=pytest.mark.libraries) for source in sources]


@pytest.mark.parametrize(
    "source",
    [
        "s, s.mean(), s.sum() / len(s), s.size, 'label'",
        "x.at[x > 0].set(0), x.at[x > 0].add(s * 2), m.at[x > 0].multiply(m[x > 0])",
        "jnp.nonzero(m > 0), jnp.where(x > 0), m[jnp.nonzero(m > 0)]",
        "jax.grad(lambda x: jnp.log(x[x > 0]).sum())(x)",
        *slow(
            "jnp.unique(jnp.round(x), True, True, True), jnp.unique(jnp.round(m), axis=0)",
            "m[x > 0].mean(0), m.T[:, x > 0], m[x > 0, 1], m[x > 0][:, m[0] > 0]",
            "jnp.argwhere(m > 0), jnp.flatnonzero(m > 0), (x > 0).nonzero()",
            "s[1:], s[:2], jnp.sort(s), jnp.cumsum(s), jnp.concatenate([s, x, s])",
            "jax.nn.softmax(s), s.std(ddof=1), m[x > 0].T @ m[x > 0], jnp.outer(s, s)",
            "x.at[x > 0].max(1.5), x.at[x > 0].set(jnp.sort(s)), s.at[1:].set(1.0)",
            "x.at[jnp.nonzero(m > 0)[0]].add(m[m > 0]), x[jnp.nonzero(m > 0)[1]]",
            "m.T.at[jnp.nonzero(m > 0)[::-1]].set(m[m > 0]), m.T[jnp.nonzero(m > 0)[::-1]]",
            "x.at[x > 0].apply(jnp.sqrt), x.at[x > 0].power(2), (x > 2).at[x > 0].set(True)",
            "jnp.take_along_axis(m[x > 0], (s > 2)[:, None] * 2, 1)",
            "m[x > 0, None] @ m[x > 0, :, None]",
            "jax.vmap(lambda row: row[row.argmax()])(m[x > 0])",
            "jax.vmap(lambda column: column[x > 0].mean())(m.T)",
            "lax.scan(lambda total, each: (total + each, total), 0.0, s)",
            "jax.random.normal(KEY, s.shape), jnp.arange(len(s)) * s",
        ),
    ],
)
def test_one_program_serves_every_length(source):
    f = specialize(function_of(source))
    f(NONE)
    with Events() as events:
        results = [f(x) for x in DATA]
    assert_same(results, [*map(f.__wrapped__, DATA)])
    assert (events.compiles(), specjit.stats(f).misses) == (0, 1)
    assert "guard" not in specjit.explain(f)


@pytest.mark.parametrize(
    "source",
    [
        "s.max()",
        "s.mean() if len(s) else 0.0",
        "s * x[x > 1]",
        "x.at[x > 0].set(jnp.array([1.0, 2, 3]))",
        "x * (1 / len(s))",
        *slow(
            "s[-1], s.argmax()",
            "s.at[0].set(1.0)",
            "s[s > 1], s[::-1]",
            "jnp.median(s)",
            "jnp.diff(s)",
            "jnp.cov(m[x > 0].T)",
            "jnp.convolve(s, jnp.ones(2))",
            "jnp.array_equal(s, x[-x < 0])",
            "jnp.extract(x > 0, x), jnp.setdiff1d(x, x[:2])",
            "lax.top_k(s, 2)",
            "m[x > 0].reshape(len(s), -1)",
            "s + jnp.ones(3)",
            "s * 2 if s.sum() > 3 else s",
            "x[: int(s.sum()) % 2]",
        ),
    ],
)
def test_guards_give_the_plain_results_and_errors(source):
    f = specialize(function_of(source))
    check_all(f)
    before = specjit.stats(f)
    check_all(f, DATA[::-1] * 2)
    after = specjit.stats(f)
    assert (after.compiles, after.failed_traces) == (before.compiles, before.failed_traces)
    assert after.fallbacks == 0  # A call that raises the plain call's error is none.


def test_an_error_on_the_first_call_is_not_remembered():
    f = specialize(function_of("s.max()"))
    check_all(f, [NONE, THREE, NONE, ONE])
    assert specjit.stats(f).compiles == 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("jnp.fft.fft(s).real", "`fft` has no padding rule"),
        ("sum(each for each in s)", "loops over the rows"),
        ("x * len(f'{len(s) * 5}')", "in a string"),
        ("x[: int(0.7 * len(s))]", "branches on a length"),
    ],
)
def test_what_has_no_rule_runs_eagerly_and_says_why(source, reason):
    f = specialize(function_of(source))
    with pytest.warns(FallbackWarning, match=reason):
        check_all(f, [THREE, ONE])
    assert reason in specjit.explain(f)


def test_a_guard_on_a_length_does_not_overflow():
    f = specialize(lambda x: x if len(x[x > 0]) ** 3 // 12 > 1000 else -x)
    with pytest.warns(FallbackWarning, match="may overflow"):
        check_all(f, [jnp.ones(2000)])


@pytest.mark.slow
def test_lengths_that_jax_cannot_compare_in_time():
    def loss(x):
        s = x[x > 0][None, None]
        return lax.conv_general_dilated(s, s[..., :3], (2,), "SAME", rhs_dilation=(2,)).sum()

    with pytest.warns(FallbackWarning, match="too long to compare"):
        check_all(specialize(jax.grad(loss)), [jnp.arange(9.0) - 1])


def test_a_selection_is_not_padded_past_memory():
    f = specialize(lambda x: jnp.abs(x[x < 3][:, None] - x[x < 3]).sort().sum())
    with pytest.warns(FallbackWarning, match="10,000,000,000 entries"):
        check(f, jnp.arange(100_000.0))


def test_a_mask_made_under_an_inner_transformation_raises_as_in_the_plain_call():
    for inner in jax.jit, jax.vmap:
        f = specialize(lambda m: inner(lambda x: x[x > 0].sum())(m))
        with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
            f(jnp.ones((2, 3)))


def loss(logits, labels):
    chosen = jax.nn.log_softmax(logits[labels >= 0])
    return -jnp.take_along_axis(chosen, labels[labels >= 0][:, None], 1).mean()


def test_no_gradient_sees_what_is_left_out():
    labels = jnp.array([0, -1, 2, -1])
    logits = jnp.where(labels[:, None] < 0, np.nan, jnp.arange(12.0).reshape(4, 3) ** 0.5)
    expected = jax.value_and_grad(loss)(logits, labels)
    assert_same(jax.value_and_grad(specialize(loss))(logits, labels), expected)
    assert_same((step := specialize(jax.value_and_grad(loss)))(logits, labels), expected)
    check(step, logits, -jnp.ones_like(labels))
    assert "guard" not in specjit.explain(step)
    assert np.isfinite(expected[1]).all()


@pytest.mark.parametrize("source", ["jnp.log(s)", *slow("jnp.sqrt(jnp.sort(s))", "1 / s.max()")])
def test_under_grad(source):
    f = specialize(function_of(source))
    for x in THREE, ONE, ALL:
        ours, theirs = (jax.grad(lambda x: (g(x) ** 2).sum())(x) for g in (f, f.__wrapped__))
        assert_same(ours, theirs)
    assert (specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (1, 0)


def test_under_vmap_and_jit_what_has_one_shape_works():
    f = specialize(lambda x: (x[x > 0].mean(), x.at[x > 0].set(jnp.sort(x[x > 0]))))
    expected = jax.tree.map(lambda *rows: jnp.stack(rows), *map(f.__wrapped__, DATA))
    assert_same(jax.jit(jax.vmap(f))(jnp.stack(DATA)), expected)
    for source in "s", "s.max()":
        with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
            jax.vmap(specialize(function_of(source)))(jnp.stack(DATA))


def test_an_exported_program_has_the_right_derivative():
    f = specialize(lambda x: (jnp.log(x[x > 0]) * x[1]).sum())
    exported = jax.export.export(f)(THREE)
    assert_same(jax.grad(exported.call)(ONE), jax.grad(f.__wrapped__)(ONE))


@pytest.mark.falls_back  # The helpers become a part of the outer program.
def test_specialized_helpers_take_and_give_selections():
    positive, mean = specialize(lambda x: x[x > 0]), specialize(lambda x: x[x > 1].mean())
    f = specialize(lambda x: mean(x) + positive(x) * mean(positive(x)))
    for x in THREE, ALL:
        assert_same(f(x), x[x > 1].mean() * (1 + x[x > 0]))
    assert (specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (1, 0)


def kmeans(x):
    centres, shift = jnp.array([-1.5, 3.5]), jnp.inf
    while shift > 1e-3:
        label = jnp.abs(x[:, None] - centres).argmin(1)
        members = x[label == 0]
        moved = jnp.nan_to_num(jnp.stack([members.sum() / len(members), x[label == 1].mean()]))
        centres, shift = moved, jnp.abs(moved - centres).max()
    return centres


def selects_in_an_arm(x):
    loss, is_large = x.sum(), x > 1
    if x[0] > 0:
        loss = jnp.log(x[x > 0]).mean() + jnp.sort(x[x > 2]).sum()
    elif x[2] > 0:
        loss = x[is_large].sum()
    return loss


def selects_around_a_loop(x):
    s = x[x > 0]
    while s.sum() > 1:
        s = s / 2
    return s


def clips_until_calm(x):
    while (x > 1).any():
        is_large = x > 1
        if x[0] > 0:
            x = x.at[is_large].divide(2)
        else:
            x = x.at[is_large].set(jnp.sqrt(x[is_large]) - 0.5)
    return x


@pytest.mark.parametrize(
    "plain", [kmeans, *slow(selects_in_an_arm, selects_around_a_loop, clips_until_calm)]
)
def test_in_converted_loops_and_branches(plain):
    check_all(f := specialize(plain))
    assert (specjit.stats(f).compiles, "guard" in specjit.explain(f)) == (1, False)


def test_the_gradient_of_an_arm_that_selects():
    for x in THREE, ONE:
        expected = jax.grad(selects_in_an_arm)(x)
        assert_same(jax.grad(specialize(selects_in_an_arm))(x), expected)
        assert_same(specialize(lambda x: jax.grad(selects_in_an_arm)(x))(x), expected)


def passes_a_selection_on(x):
    while x.sum() > 4:
        s, x = x[x > 0], x / 2
        if x.sum() <= 4:
            return s
    return x


def shrinks(x):
    while x.sum() > 4:
        x = x[x < x.mean()]
    return x


def needs_a_guard_in_an_arm(x):
    return x[x > 0].max() if x[0] > 0 else x[0]


def counts_in_an_arm(x):
    count = 0
    if x[0] > 0:
        count = len(x[x > 2])
    return x * count


def compares_in_an_arm(x):
    if x[0] > 0:
        x = x * 2 if len(x[x > 2]) == 2 else x
    return x


@pytest.mark.parametrize(
    "plain",
    [
        needs_a_guard_in_an_arm,
        *slow(passes_a_selection_on, shrinks, counts_in_an_arm, compares_in_an_arm),
    ],
)
def test_a_body_whose_selection_matters_outside_it_keeps_to_guards(plain):
    check_all(f := specialize(plain))
    assert specjit.stats(f).fallbacks == 0


def test_with_literals():
    f = specialize(lambda x, n, least: x[:n][x[:n] > least])
    check(f, THREE, 3, 0.0), check(f, ALL, 3, 2.0), check(f, THREE, 5, 2.0)
    assert specjit.stats(f).compiles == 2


def test_equal_thresholds_that_come_apart():
    class Limits:
        low, high = jnp.array(1.0), jnp.array(1.0)

    f = specialize(lambda x: (x[x > Limits.low], x[x > Limits.high]))
    for step in range(4):
        Limits.low, Limits.high = jnp.array(step // 3 + 0.0), jnp.array(step % 3 + 0.0)
        check(f, ALL)


def test_a_mask_on_a_global_array_follows_it():
    held = {}
    f = specialize(lambda scale: held["x"][held["x"] > 0].max() * scale)
    for held["x"] in THREE, ONE, ALL, OTHER_THREE:
        check(f, 2.0)
    held["x"] = NONE
    with pytest.raises(ValueError, match="zero-size"):
        f(2.0)


def test_a_callback_fires_once_and_only_on_the_right_path():
    seen = []

    @specialize
    def f(x):
        jax.debug.callback(seen.append, x[x > 0].mean() if len(x[x > 0]) > 1 else -1)

    for x in THREE, ONE, THREE:
        f(x)
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [7 / 3, -1, 7 / 3])


def test_no_symbol_is_left_in_a_global():
    seen = {"count": 0}
    with pytest.warns(FallbackWarning, match="stores a length"):
        specialize(lambda x: seen.update(count=x[x > 0].size))(THREE)
    assert seen == {"count": 3}


def test_a_variable_is_written_back():
    @specialize
    def keep(kept, x):
        kept.set_value(x[x > 0])

    keep(kept := nnx.Variable(jnp.zeros(1)), THREE)
    assert_same(kept[...], THREE[THREE > 0])


def test_with_dynamic_lengths():
    f = specialize(lambda x: (x[x > 0], x * x[x > 0].max()), dynamic={"x": 0})
    for length in range(33, 40):
        check(f, np.sin(np.arange(length, dtype=np.float32)))
    assert specjit.stats(f).compiles == 1


def test_threads_share_one_program_and_leave_jax_as_it_was():
    functions = [specialize(function_of(source)) for source in ("s", "jnp.nonzero(x > 0)")]
    calls, nonzero = [(f, x) for x in DATA * 2 for f in functions], jnp.nonzero.__code__
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call[0](call[1]), calls))
    assert_same(results, [f.__wrapped__(x) for f, x in calls])
    assert [specjit.stats(f).misses for f in functions] == [1, 1]
    assert jnp.nonzero.__code__ is nonzero


@pytest.mark.cpu
def test_on_a_mesh():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
    f = specialize(function_of("s, s.max(), x.at[x > 0].set(0)"))
    check_all(f, [jax.device_put(x, sharding) for x in DATA])


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    f = specialize(lambda x: x.at[x > 0].get(out_sharding=jax.P()))
    with jax.set_mesh(mesh):
        check(f, jax.device_put(THREE, jax.P("rows"))), check(f, jax.device_put(ONE, jax.P()))


def test_with_buckets_a_mask_runs_eagerly_and_unpadded():
    bucket = specjit.Bucket({"x": 0}, out_axes=None)
    f = specialize(lambda x, least: x[x > least].mean(), buckets=bucket)
    with pytest.warns(FallbackWarning, match="a bucket's padding"):
        check(f, THREE, 0.0), check(f, THREE, -1.5)


def test_under_debugging_modes():
    f = specialize(function_of("jnp.log(s), s.max()"))
    with jax.debug_nans(), jax.checking_leaks(), jax.enable_checks(), jax.enable_x64():
        check(f, THREE)


def test_a_later_process_loads_it(project):
    project.write(
        "main.py",
        """
        import json, sys, jax.numpy as jnp, specjit

        @specjit.specialize(persist=True)
        def f(x):
            return jnp.nonzero(x > 0)[0], x[x > 0].max()

        found, largest = f(jnp.array(json.loads(sys.argv[1])))
        stats = specjit.stats(f)
        print(json.dumps([found.tolist(), int(largest), stats.compiles, stats.failed_traces]))
        """,
    )
    assert project.run("main.py", [1, -1, 2]) == [[0, 2], 2, 1, 1]
    assert project.run("main.py", [-1, 5, -2]) == [[1], 5, 0, 0]
    assert project.run("main.py", [3, 4, 5], SPECJIT_VERIFY="1")[:3] == [[0, 1, 2], 5, 0]


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize("method", ["linear", *slow("nearest")])
def test_resizing_a_selection_that_is_empty_or_has_that_size(method):
    f = specialize(lambda x: jax.image.resize(x[~(x < 0)], (3,), method))
    check_all(f, [ALL, ONE, THREE.at[0].set(np.nan)])
    assert specjit.stats(f).fallbacks == 0
    check_all(f, [NONE])
