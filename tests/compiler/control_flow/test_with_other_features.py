import operator
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from loop_programs import history_in_a_for, infinite_error_and_a_counter, newton
from support import Events, assert_same, check, compiles

import specjit
from specjit import SpecjitError, specialize

X = jnp.array([4.0, 9.0, 30.0, 2.0])
FACTOR = 2.0


def halve(x):
    while x.sum() > 1:
        x = x / FACTOR
    return x


def test_donation_and_no_wait_for_the_device():
    fast = specialize(halve, donate_argnums=0)
    for _ in range(3):
        with jax.transfer_guard_device_to_host("disallow"):
            result = fast(x := X + 1)
        assert x.is_deleted()
    assert_same(result, halve(X + 1))


def test_in_a_scan():
    fast, rows = specialize(newton), jnp.stack([X, X * 50])
    results = jax.lax.scan(lambda _, x: (None, fast(x)), None, rows)[1]
    assert_same(list(results), list(map(newton, rows)))


def test_a_helper_under_a_transformation_inside_the_function():
    @specialize(fallback=False)
    def f(x):
        return jax.vmap(halve)(x), jax.lax.map(halve, x)

    assert_same(f(X), (jnp.stack(list(map(halve, X))),) * 2)


def test_a_python_int_as_the_bound_of_a_range_is_a_literal():
    @specialize
    def f(x, n):
        for _ in range(n):
            if x.sum() < 1:
                break
            x = x / 2
        return x

    check(f, X, 3), check(f, X, 30), check(f, X * 9, 30)
    assert specjit.stats(f).compiles == 2
    assert "literals n" in specjit.explain(f)


def test_tolerances_and_limits_are_arguments_of_one_program():
    @specialize(donate_argnums=0)
    def f(x, tolerance, limit, every):
        k = 0
        while x.sum() > tolerance and k < limit:
            x, k = x / 2 + (0.001 if k % every == 0 else 0.0), k + 1
        return x, k

    for arguments in (1.0, 50, 2), (0.1, 3, 5), (0.01, 40, 3):
        assert_same(f(X + 0, *arguments), f.__wrapped__(X, *arguments))
    assert specjit.stats(f).compiles == 1


@pytest.mark.falls_back
def test_python_floats_from_an_outer_function_keep_pythons_count():
    @specialize
    def inner(x, end):
        t = 0.0
        while t < end:
            x, t = x + 1, t + 0.1
        return x

    outer = specialize(lambda x, end: inner(x, end))
    assert outer(jnp.zeros(()), 1.0) == 11


def test_a_guard_beside_a_converted_loop():
    @specialize
    def f(x):
        if x.min() < 0:
            raise ValueError("negative")
        root = newton(x)
        return root[: int(jnp.argmax(root))]

    check(f, X), check(f, X * 100), check(f, X[::-1])
    assert specjit.stats(f).compiles == 2
    with pytest.raises(ValueError, match="negative"):
        f(-X)  # On which the loop would never end.


def test_a_first_trip_that_needs_a_guard_leaves_the_others_converted():
    @specialize
    def f(x):
        best, best_x = float("inf"), None
        for _ in range(30):
            x = x - 1.5
            if (loss := abs(x.sum())) < best:
                best, best_x = loss, x
            elif loss > 2 * best:
                break
        return best_x

    check(f, X), check(f, X * 2), check(f, X * 3)
    assert specjit.stats(f).compiles == 1


def test_under_grad_a_loop_keeps_to_guards():
    fast = specialize(halve)
    for x in X, X * 10:
        assert_same(*(jax.grad(lambda x, f=f: (f(x) ** 2).sum())(x) for f in (fast, halve)))
    assert "no reverse derivative" in specjit.explain(fast)
    assert_same(jax.jvp(fast, [X], [X]), jax.jvp(halve, [X], [X]))


def test_a_gradient_inside_the_function():
    check(specialize(lambda x: jax.grad(lambda x: (halve(x) ** 2).sum())(x)), X)


@pytest.mark.parametrize("hide", [lambda f: jax.grad(jax.jit(f)), lambda f: jax.jit(jax.grad(f))])
def test_the_error_for_a_hidden_gradient_names_the_loop(hide):
    fast = specialize(halve)
    with pytest.raises(SpecjitError, match=f"py:{halve.__code__.co_firstlineno + 1} "):
        hide(lambda x: fast(x).sum())(X)


def safe_roots(x):
    for _ in range(3):
        if x > 0:
            x = jnp.sqrt(x) - 1.1
    return jnp.log(x) if x > 0 else x


@pytest.mark.parametrize(
    "gradients",
    [
        lambda f, xs: jnp.stack([jax.grad(f)(x) for x in xs]),
        lambda f, xs: jax.vmap(jax.grad(f))(xs),
        lambda f, xs: jax.grad(lambda xs: jax.jit(jax.vmap(f))(xs).sum())(xs),
    ],
)
def test_an_arm_that_is_not_taken_puts_no_nan_in_a_gradient(gradients):
    xs = jnp.array([0.0, -1.0, 0.5, 900.0])
    expected = jnp.stack([jax.grad(safe_roots)(x) for x in xs])
    assert_same(gradients(specialize(safe_roots), xs), expected)


@pytest.mark.parametrize("power", [operator.pow, jnp.power])
def test_a_python_exponent_that_varies_has_finite_derivatives_at_zero(power):
    def plain(x, choice):
        k = 1 if choice > 0 else 2
        return (x**k if power is operator.pow else power(x, k)).sum()

    f, x = specialize(plain), jnp.array([0.0, -2.0])
    for choice in jnp.array([1, -1]):
        assert_same(jax.hessian(f)(x, choice), jax.hessian(plain)(x, choice))
        assert_same(jax.jit(jax.value_and_grad(f))(x, choice), jax.value_and_grad(plain)(x, choice))
    assert "guard" not in specjit.explain(f)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("rate", "steps"),
    [
        (lambda k: (1 - k / 20) ** 0.9, 20),
        (lambda k: jnp.sqrt(1 - k * 0.1), 10),
        (lambda k: 0.1 ** jnp.floor(k / 41), 41),
        (lambda k: (-jnp.ones((), jnp.bfloat16)) ** k, 257),
    ],
)
@pytest.mark.slow
def test_a_schedule_ends_where_pythons_does(rate, steps, x64):
    def plain(x):
        last = jnp.float32(5)
        for k in range(1, steps + 1):
            last = jnp.float32(rate(k))
            if x > k:
                break
        return last

    with jax.enable_x64(x64):
        assert_same((f := specialize(plain))(jnp.zeros(())), plain(jnp.zeros(())))
        assert "(converted)" in specjit.explain(f) and "guard" not in specjit.explain(f)


def test_a_counter_with_no_bound_is_divided_exactly():
    def plain(x):
        k = 0
        while x > 0:
            x, k = x - 1, k + 1
        return jnp.floor(k / 41)

    xs = jnp.array([40.0, 41.0, 82.0])
    assert [*map(specialize(plain), xs)] == jax.vmap(specialize(plain))(xs).tolist() == [0, 1, 2]


def test_any_and_all_of_lists_convert():
    def plain(x):
        while not all([each < 1 for each in x]) or any((x[0] > 0.5, x[1] > 0.9)):  # noqa: C419
            x = x / 2
        return x

    xs = jnp.array([[9.0, 1.0], [0.1, 0.2], [0.7, 0.1]])
    assert_same(jax.vmap(specialize(plain))(xs), jnp.stack([*map(plain, xs)]))


def doubled_past_ten(x):
    return jax.lax.while_loop(lambda x: x < 10, lambda x: x * 2, x)


def spins_unless_positive(x):
    if x > 0:
        while x < 5:
            x = x * 2
        x = jax.lax.scan(lambda x, _: (jax.jit(doubled_past_ten)(x), None), x, length=2)[0]
    while x > 1:
        y = x - 1
        while y < 3:
            y = y * 2
        x = x - y / 4
    return x


def test_a_loop_does_not_spin_in_a_lane_that_is_elsewhere():
    xs = jnp.array([-1.0, 0.0, 3.0, 40.0])
    expected = jnp.stack(list(map(spins_unless_positive, xs)))
    assert_same(jax.vmap(specialize(spins_unless_positive))(xs), expected)


def test_tracebacks_and_programs_show_the_users_lines():
    @specialize
    def f(x):
        while x.sum() > 1:
            x = x @ jnp.ones(7)
        return x

    with pytest.raises(TypeError) as caught:
        f(X)
    assert "x = x @ jnp.ones(7)" in [frame.line for frame in traceback.extract_tb(caught.tb)]
    text = specialize(halve).lower(X).as_text(debug_info=True)
    assert "stablehlo.while" in text and f'{__file__}":{halve.__code__.co_firstlineno + 2}:' in text


def test_other_threads_never_see_rewritten_code():
    codes, original = [], halve.__code__

    @specialize
    def f(x):
        x = halve(x)
        inner = lambda: codes.append((halve.__code__, inner.__code__, repr(halve(np.ones(4)))))
        (thread := threading.Thread(target=inner)).start()
        thread.join()
        return x

    f(X)
    outer, inner, result = codes[-1]
    assert outer is original and any(inner is c for c in f.__wrapped__.__code__.co_consts)
    assert result == repr(halve(np.ones(4)))


def test_threads_that_convert_at_once():
    results, functions = {}, [newton, halve, infinite_error_and_a_counter, history_in_a_for]
    threads = [
        threading.Thread(target=lambda f=f: results.update({f: specialize(f)(X)}))
        for f in functions
    ]
    for method in threading.Thread.start, threading.Thread.join:
        list(map(method, threads))
    for function in functions:
        assert_same(results[function], function(X))


def test_what_a_converted_function_reads_is_keyed(monkeypatch):
    class Solver:
        def __init__(self):
            self.options = {"limit": 1.0}

        @specialize
        def solve(self, x):
            if x[0] > 100:
                x = x * shift
            return halve(x * self.options["limit"])

    solver, shift = Solver(), 2.0
    for change in range(4):
        for x in X, X * 100:
            assert_same(solver.solve(x), Solver.solve.__wrapped__(solver, x))
        if change == 0:
            monkeypatch.setitem(globals(), "FACTOR", 3.0)
        elif change == 1:
            solver.options["limit"] = 5.0
        else:
            shift = 7.0


def test_an_array_that_changes_on_an_object_compiles_twice_at_most():
    class Solver:
        @specialize
        def solve(self, x):
            x = x if self.weights.sum() > 1000 else x + 1
            while (x * self.weights).sum() > 1:
                x = x / 2
            return x

    solver = Solver()
    for scale in 1, 10, 100, 1000:
        solver.weights = X * scale
        assert_same(solver.solve(X), Solver.solve.__wrapped__(solver, X))
    assert compiles(Solver.solve) <= 2


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2,), ("rows",), (kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("rows")))
        check(fast := specialize(infinite_error_and_a_counter), x)
        assert "guard" not in specjit.explain(fast)
        by_shard = jax.shard_map(lambda x: fast(x)[0], in_specs=P("rows"), out_specs=P("rows"))
        result = by_shard(x)
    halves = [infinite_error_and_a_counter(half)[0] for half in (X[:2], X[2:])]
    assert_same(result, jnp.concatenate(halves))


def test_export():
    def f(x, tolerance):
        error = float("inf")
        while error > tolerance:
            x = x / 2
            error = x.sum()
        return x

    exported = jax.export.export(specialize(f))(X, 0.1)
    assert_same(exported.call(X * 9, 0.5), f(X * 9, 0.5))


def test_with_a_bucket_it_keeps_to_guards():
    fast = specialize(halve, buckets=specjit.Bucket({"x": 0}, out_axes=0))
    for size in 3, 4, 3:
        assert_same(fast(X[:size] ** size), halve(X[:size] ** size))
    assert "guard at" in specjit.explain(fast)


def test_with_dynamic_lengths():
    def f(x):
        k = 0
        while x.mean() > 1 and k < len(x) * 2:
            x, k = x / 2, k + 1
        for i in range(len(x)):
            if x[i] > 0.5:
                break
        return newton(x), k

    fast = specialize(f, dynamic={"x": 0})
    for size in 5, 6, 7, 8:
        assert_same(fast(x := jnp.arange(size) * 10.0**size + 1), f(x))
    assert specjit.stats(fast).compiles == 1, specjit.explain(fast)


SCRIPT = """
import json, jax.numpy as jnp, specjit, solver

fast = specjit.specialize(solver.solve, persist=True)
results = [fast(jnp.array([value])) for value in (5.0, 500.0)]
print(json.dumps([[len(costs) for _, costs in results], specjit.stats(fast).compiles]))
"""
SOLVER = """
def step(x):
    return x / 2 if x[0] < 100 else x / 10

def solve(x):
    costs = []
    for _ in range(40):
        x = step(x)
        costs.append(x.sum())
        if x.sum() < 1:
            break
    return x, costs
"""


def test_a_loaded_program_still_says_why_it_did_not_convert(project):
    project.write(
        "main.py",
        """
        import json, jax.numpy as jnp, specjit

        @specjit.specialize(persist=True)
        def f(x):
            return (x, x) if x.sum() > 1 else x

        f(jnp.ones(2))
        is_told = "not converted: it returns what is" in specjit.explain(f)
        print(json.dumps([is_told, specjit.stats(f).compiles]))
        """,
    )
    assert [project.run(), project.run()] == [[True, 1], [True, 0]]


def test_it_is_stored_until_a_helper_is_edited(project):
    project.write("main.py", SCRIPT), project.write("solver.py", SOLVER)
    assert project.run() == [[3, 7], 1]
    assert project.run() == [[3, 7], 0]
    project.edit("solver.py", "x / 10", "x / 100")
    assert project.run() == [[3, 4], 1]


NOTEBOOK = '''
import json
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell("""
import jax.numpy as jnp, specjit
%config InteractiveShell.xmode = "Plain"
def halve(x):
    while jnp.sum(x) > 1:
        x = x / 2
    return x
""")
shell.run_cell("fast = specjit.specialize(lambda x: halve(x))")
shell.run_cell("results = [fast(jnp.array(value)).item() for value in (3.0, 40.0)]")
print(json.dumps(shell.ev("results, specjit.stats(fast).compiles")))
'''


@pytest.mark.libraries
def test_in_notebook_cells(project):
    project.write("main.py", NOTEBOOK)
    assert project.run() == [[0.75, 0.625], 1]


def test_a_list_that_is_stacked_compiles_once():
    @specialize
    def f(x):
        costs = []
        for _ in range(20):
            x = x / 2
            costs.append(x.sum())
            if x.sum() < 1:
                break
        return jnp.stack(costs), jnp.array(costs).mean()

    check(f, X)
    expected = f.__wrapped__(x := X * 100)
    with Events() as events:
        result = f(x)
    assert_same(result, expected)
    assert events.compiles() == 0


def test_flax_and_optax():
    import flax.linen as nn
    import optax

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.tanh(nn.Dense(4)(x)))

    model, optimizer = Model(), optax.adam(0.05)

    @specialize(fallback=False)
    def fit(params, x, target):
        state, steps = optimizer.init(params), 0
        while True:
            loss, gradients = jax.value_and_grad(
                lambda p: ((model.apply(p, x) - target) ** 2).sum()
            )(params)
            if loss < 0.1 or steps == 200:
                return steps
            updates, state = optimizer.update(gradients, state)
            params, steps = optax.apply_updates(params, updates), steps + 1

    params = model.init(jax.random.key(0), X)
    for target in 1.0, 2.0:
        assert fit(params, X / 30, target) == fit.__wrapped__(params, X / 30, target)
    assert "guard" not in specjit.explain(fit)


def test_nnx_state_that_a_trip_changes():
    from flax import nnx

    def f(dropout, x):

        while x.sum() > 10:
            x = dropout(x) / 3
        return x

    ours, theirs = (nnx.Dropout(0.3, rngs=nnx.Rngs(1)) for _ in range(2))
    fast = specialize(f)
    for _ in range(3):
        assert_same(fast(ours, X * 9), f(theirs, X * 9))
