"""A write compiles, and happens on every call with real values."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_same, compiles
from twins import Twins, assert_alike

import specjit
from specjit import specialize

X = jnp.arange(1.0, 5.0)
STATE = """
import types
TOTAL, COUNT, HISTORY, TABLE, BOX = X, 0, [], {{"w": X}}, types.SimpleNamespace(w=-X)
D, ITEMS = {{"w": X, "step": 0}}, [X, 1]

class Model:
    made = 0

    def __init__(self):
        self.w, self.t, self.key, self.layers = X, 0, jax.random.key(0), [{{"w": X}}]
        self.is_odd, self.rate, self.recent = False, 0.1, collections.deque([X, X], 2)

def make(mean=X, key=jax.random.key(1), calls=0):
    def program(self, d, items, x):
        global TOTAL, COUNT
        nonlocal mean, key, calls
        {body}
        return x
    return program

program, M = make(), Model()
"""
CALLS = [f"M, D, ITEMS, {x}" for x in ("X", "-X", "X * 2", "X", "-X")]


def twins_of(*lines, **options):
    return Twins(STATE.format(body="\n        ".join(lines)), **options)


@pytest.mark.parametrize(
    ("write", "most"),
    [
        ("d['step'] += 1; d['w'] = d['w'] - x / d['step']", 1),
        ("d.update(w=x, step=d['step'] + 2**20)", 1),
        ("d['loss'] = x.sum()", 2),
        ("items[0], items[1] = items[0] + x, items[1] * 3", 1),
        ("self.w = self.w - x", 1),
        ("self.t += 1; x = x * (1 - 0.99999**self.t)", 2),
        ("self.rate *= 0.99; x = x * self.rate", 2),
        ("self.is_odd = not self.is_odd; x = x * self.is_odd", 2),
        ("self.layers[0]['w'] += x", 1),
        ("self.last = {'z': x, 'a': [1.5, 'text', None]}", 2),
        ("self.recent.append(x)", 1),
        ("self.key, new = jax.random.split(self.key); x = jax.random.key_data(new)", 1),
        ("key, new = jax.random.split(key); x = jax.random.key_data(new)", 1),
        ("Model.made += 1; x = x * Model.made", 2),
        ("TOTAL = TOTAL + x", 1),
        ("COUNT += 1; x = x * COUNT", 2),
        ("HISTORY.append(x.sum())", 1),
        ("HISTORY.append({'step': d['step'], 'loss': x.sum()}); d['step'] += 1", 1),
        ("TABLE['w'] -= x; BOX.w = BOX.w * x", 1),
        ("mean = 0.5 * mean + x; calls += 1; x = mean / calls", 2),
    ],
)
def test_a_write_happens_on_every_call(events, write, most):
    assert twins_of(write, fallback=False).calls(*CALLS) <= most
    assert 1 <= events.compiles("program") <= most


@pytest.mark.parametrize(
    ("write", "change"),
    [
        ("self.t = 0", "M.t = 7"),
        ("d['step'] = 0", "D['step'] = 7"),
        ("self.t += 1", "M.t = 2**40 + M.t"),
        ("del d['step']", "D['step'] = 7"),
        ("del self.rate", "M.rate = 0.1"),
        ("self.w = self.w + x", "M = Model()"),
        ("HISTORY.append(x)", "OLD, HISTORY = HISTORY, []"),
        ("items.append(x)", "ITEMS.pop()"),
    ],
)
def test_the_caller_may_change_the_state_between_calls(write, change):
    twins = twins_of(write, fallback=False)
    for arguments in CALLS[:4]:
        assert twins.calls(arguments) <= 2
        twins.run(change)


def test_a_list_argument_that_grows_is_not_compiled_for_each_length():
    twins = twins_of("items.append(x.sum())")
    with pytest.warns(specjit.FallbackWarning):
        for arguments in CALLS * 2:
            twins.call(arguments)
    assert specjit.stats(twins.f).compiles <= 5


class Adam:
    def __init__(self, params):
        self.params, self.t = params, 0
        self.m, self.v = (jax.tree.map(jnp.zeros_like, params) for _ in "mv")

    def step(self, x):
        loss, grads = jax.value_and_grad(lambda p: ((p["w"] * x + p["b"]) ** 2).sum())(self.params)
        self.t += 1
        for name, grad in grads.items():
            self.m[name] = 0.9 * self.m[name] + 0.1 * grad
            self.v[name] = 0.999 * self.v[name] + 0.001 * grad**2
            scale = jnp.sqrt(self.v[name] / (1 - 0.999**self.t)) + 1e-8
            self.params[name] -= 0.01 * self.m[name] / (1 - 0.9**self.t) / scale
        return loss


@pytest.mark.slow
def test_an_optimizer_class_compiles_twice_for_all_its_objects(events):
    step = specialize(Adam.step, fallback=False)
    for start in X, -X:
        ours, theirs = Adam({"w": start, "b": X}), Adam({"w": start, "b": X})
        for _ in range(4):
            assert_same(step(ours, X), theirs.step(X))
            assert_alike(vars(ours), vars(theirs), is_result=False)
    assert events.compiles("step") == compiles(step) <= 2


def test_a_write_under_a_guard_happens_only_on_its_path():
    lines = "self.w = self.w + x", "if x.sum() > 0:", "    HISTORY.append(x); self.t += 1"
    assert twins_of(*lines, fallback=False).calls(*CALLS * 2) <= 4


def test_paths_that_write_to_different_places_all_compile():
    lines = "if x.sum() > 0: COUNT += 1; x = x + COUNT", "else: HISTORY.append(x)"
    twins = twins_of(*lines, fallback=False)  # Only one path depends on what `items` is.
    twins.run("A, B = [X], [-X]")
    assert twins.calls("M, A, B, X", "M, A, A, -X", "M, A, A, X", "M, A, B, -X") <= 4


def test_a_counter_on_a_class_is_no_trace_counter_if_it_is_read():
    source = (
        "class Model: made = 0\ndef program(x):\n    Model.made += 1\n    return x * Model.made"
    )
    assert Twins(source, fallback=False).calls(*"XXXX") <= 2


def test_a_write_in_a_loop_on_arrays_happens_on_each_trip():
    lines = "while abs(x).max() > 2:", "    x = x / 2; self.t += 1; HISTORY.append(x)"
    twins_of(*lines, fallback=False).calls(*CALLS)


@pytest.mark.parametrize(
    "lines",
    [
        ["k = d['step']", "if x[0] > 0: k += 1", "d['step'] = k"],
        ["t = 1.7e9", "while abs(x).max() > 2: x, t = x / 2, t + 0.1", "HISTORY.append(t)"],
        ["self.is_odd = bool(x[0] > 0)"],
    ],
    ids=["int", "float", "bool"],
)
def test_a_number_that_arrays_decided_is_written_as_a_number(lines):
    assert twins_of(*lines, fallback=False).calls(*CALLS) <= 3


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("failure", "is_caught"),
    [("assert x.sum() > 0", False), ("1 / (d['step'] - 3)", False), ("assert x.sum() > 0", True)],
)
def test_an_exception_leaves_the_writes_that_came_before_it(failure, is_caught):
    before = "d['step'] += 1; self.w = self.w + x; HISTORY.append(x)"
    end = "except Exception: x = -x" if is_caught else "finally: TOTAL = TOTAL + 1"
    twins = twins_of(before, f"try: {failure}; self.t += 1", end, "mean = mean + x")
    for arguments in CALLS:
        twins.call(arguments, raises=None)
    stats = specjit.stats(twins.f)
    assert stats.compiles and stats.fallbacks <= (0 if is_caught else 2)


def test_a_call_that_may_not_fall_back_leaves_nothing_behind():
    twins = twins_of("d['w'] += x; self.w += x; HISTORY.append(x); x.tolist()", fallback=False)
    with pytest.raises(jax.errors.ConcretizationTypeError):
        eval(f"f({CALLS[0]})", twins.ours, {"f": twins.f})
    for name in "M", "D", "HISTORY":
        assert_alike(twins.ours[name], twins.theirs[name], name, is_result=False)


def test_precompiling_writes_nothing():
    state, history = {"w": X}, []

    def step(state, x):
        state["w"] += x
        history.append(x.sum())

    f = specialize(step, fallback=False)
    f.precompile(state, X)
    assert state["w"] is X and not history
    f(state, X)
    assert_same((state, history), ({"w": X * 2}, [X.sum()]))
    assert compiles(f) == 1


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["self", "closure"])
def test_an_nnx_variable_is_written_wherever_it_is_held(holder):
    class Trainer:
        def __init__(self):
            self.norm, self.rngs = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Rngs(1)

        def step(self, x):
            return self.norm(x) + jax.random.uniform(self.rngs(), x.shape)

    ours, theirs, x = Trainer(), Trainer(), jnp.stack([X, X * X])
    norm, rngs = ours.norm, ours.rngs
    closure = lambda x: norm(x) + jax.random.uniform(rngs(), x.shape)
    f = specialize(ours.step if holder == "self" else closure, fallback=False)
    for _ in range(3):
        assert_same(f(x), theirs.step(x))
        assert_same(nnx.state(ours.norm), nnx.state(theirs.norm))
    assert (ours.rngs.default.count[...], compiles(f)) == (3, 1)


def test_a_specialized_function_writes_inside_another():
    source = """
        import specjit
        HISTORY, D = [], {"step": 0}
        def inner(d, x):
            d["step"] += 1
            HISTORY.append(x * d["step"])
        def program(d, x):
            inner(d, x), inner(d, -x)
        """
    twins = Twins(source, fallback=False)
    twins.ours["inner"] = specialize(twins.ours["inner"], fallback=False)
    for _ in range(3):
        twins.f(twins.ours["D"], X), twins.theirs["program"](twins.theirs["D"], X)
    for name in "D", "HISTORY":
        assert_alike(twins.ours[name], twins.theirs[name], name, is_result=False)
    assert compiles(twins.f) == 1


def test_writes_happen_on_each_call_under_grad():
    twins = twins_of("self.t += 1; d['step'] += 1; self.w = self.w * 2; x = x * self.w * self.t")
    for arguments in CALLS:
        twins.call(arguments, lambda f, *args: jax.grad(lambda x: f(*args[:3], x).sum())(args[3]))
    assert twins.calls() <= 2


def test_under_vmap_a_write_to_an_argument_reaches_the_mapped_function():
    def step(state):
        state["w"] = state["w"] * 2

    f = specialize(step, fallback=False)
    assert_same(jax.vmap(lambda w: f(state := {"w": w}) or state["w"])(X), X * 2)


def test_a_padded_call_writes_true_values():
    lines = "self.t += 1; d['w'] = d['w'] + x.mean(); HISTORY.append(x.sum()); TOTAL = x * 2"
    twins = twins_of(lines, dynamic={"x": 0}, fallback=False)
    assert twins.calls(*(f"M, D, ITEMS, jnp.ones({n})" for n in (5, 7, 6, 5))) <= 2


def test_a_donated_dict_is_left_with_live_arrays():
    def step(state, x):
        state["w"] = state["w"] + x * state["scale"]

    f, state = specialize(step, donate_argnums=0, fallback=False), {"w": X + 0, "scale": X + 0}
    for n in 1, 2, 3:
        old = state["w"]
        f(state, X)
        assert_same(state, {"w": X + n * X * X, "scale": X})
        assert old.is_deleted()
    assert compiles(f) == 1


@pytest.mark.cpu
def test_a_written_array_keeps_its_sharding():
    rows, history = NamedSharding(jax.make_mesh((4,), "d"), PartitionSpec("d")), []

    def step(state, x):
        state["w"] = state["w"] + x
        history.append(x.sum())
        return x * 2

    f = specialize(step, in_shardings=rows, out_shardings=rows, fallback=False)
    state = {"w": (x := jax.device_put(X, rows))}
    for _ in range(3):
        assert f(state, x).sharding == state["w"].sharding == rows
    assert_same((state, history), ({"w": X * 4}, [X.sum()] * 3))
    assert compiles(f) == 1


def test_threads_write_each_to_its_own_state():
    class Counter:
        def __init__(self):
            self.t, self.total = 0, X * 0

    def step(counter, state, x):
        counter.t += 1
        counter.total += x * counter.t
        state["step"] += 1

    def work(n):
        counter, state = Counter(), {"step": n}
        for _ in range(10):
            f(counter, state, X * n)
        return vars(counter), state

    f = specialize(step, fallback=False)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    expected = [({"t": 10, "total": X * n * 55}, {"step": n + 10}) for n in range(4)]
    assert_alike(results, expected, is_result=False)
    assert compiles(f) <= 2


def test_without_auto_a_dict_argument_is_a_copy():
    def step(state):
        state["step"] += 1
        return state

    f, state = specialize(step, auto=False), {"step": 0}
    assert_same(f(state), jax.jit(step)(state))
    assert (state, compiles(f)) == ({"step": 0}, 1)


def test_a_second_process_loads_the_epilogue(project):
    project.write(
        "main.py",
        """
        import json, jax, jax.numpy as jnp, specjit
        history = []

        class Model:
            def __init__(self):
                self.w, self.t, self.key = jnp.ones(2), 0, jax.random.key(0)

            @specjit.specialize(persist=True, fallback=False)
            def step(self, state, x):
                self.t += 1
                self.key, _ = jax.random.split(self.key)
                self.w = self.w + x * self.t
                state["seen"] += len(x)
                history.append(self.w.sum())

        model, state = Model(), {"seen": 0}
        for _ in range(4):
            model.step(state, jnp.ones(2))
        key = jax.random.key_data(model.key).tolist()
        print(json.dumps([specjit.stats().compiles, model.t, state, [*map(float, history)], key]))
        """,
    )
    key = jax.random.key(0)
    for _ in range(4):
        key, _ = jax.random.split(key)
    expected = [4, {"seen": 8}, [4, 8, 14, 22], np.asarray(jax.random.key_data(key)).tolist()]
    count, *state = project.run()
    assert (count in (1, 2), state) == (True, expected)
    assert project.run() == [0, *expected]
