"""Loops and branches whose conversion could change a result."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same

import specjit
from specjit import FallbackWarning, specialize
from specjit._cache.dispatch import paths

INPUTS = [jnp.array(row) for row in ([3.0, 5.0], [0.1, 0.2], [20.0, 1.0], [3.0, 5.0])]
CASES = []


def because(reason):
    def register(function):
        CASES.append(pytest.param(function, reason, id=function.__name__))
        return function

    return register


@because("changes a shape, type or tree: `x` is float32[")
def grows(x):
    while x.sum() < 30:
        x = jnp.concatenate([x, x + 1])
    return x


@because("changes a shape, type or tree: `x` is int32")
def arms_differ_in_dtype(x):
    if x.sum() > 1:
        x = x.astype(jnp.int32)
    return x


@because("returns what is")
def returns_other_trees(x):
    if x.sum() > 1:
        return x, x
    return x


@because("changes the keys of a dict")
def adds_a_key(x):
    state = {"x": x}
    if x.sum() > 1:
        state["y"] = x
    return state


@because("draws from a Python generator")
def draws_from_numpy(x):
    rng = np.random.default_rng(0)
    while x.sum() > 1:
        x = x * rng.uniform(0.1, 0.5)
    return x


@because("draws from a Python generator")
def draws_from_random(x):
    rng = random.Random(0)
    while x.sum() > 1:
        x = x * rng.random() / 2
    return x


@because("draws from a Python generator")
def steps_an_iterator(x):
    divisors = itertools.count(2)
    while x.sum() > 1:
        x = x / next(divisors)
    return x


@because("draws from a Python generator")
def unpacks_a_generator(x):
    pairs = (n for n in (2, 3))
    if x.sum() > 1:
        a, b = pairs
        x = x * a + b
    return x + sum(pairs)


class Schedule:
    def __init__(self):
        self.steps = 1

    def advance(self):
        self.steps += 1
        return self.steps

    @property
    def next(self):
        self.steps += 1
        return self.steps


@because("changes a Schedule in place")
def changes_an_object(x):
    schedule = Schedule()
    while x.sum() > 1:
        x = x / schedule.advance()
    return x


@because("changes an object in place")
def changes_an_object_in_a_property(x):
    schedule = Schedule()
    while x.sum() > 1:
        x = x / schedule.next
    return x


@because("changes `calls`, which is not its own")
def changes_an_outer_variable(x):
    calls = 1

    def count():
        nonlocal calls
        calls += 1

    while x.sum() > 1:
        count()
        x = x / calls
    return x


@because("changes the length of a list")
def appends_to_a_list_with_two_names(x):
    costs = []
    same = costs
    while x.sum() > 1:
        x = x / 2
        costs.append(x.sum())
    return x, len(same)


@because("changes a dict that may be one object or another")
def changes_one_of_two_dicts(x):
    first, second = {"v": x}, {"v": -x}
    chosen = first if x.sum() > 1 else second
    chosen["v"] = x * 9
    return first, second


@because("changes an ndarray in place")
def changes_a_numpy_array(x):
    scale = np.ones(2, np.float32)
    while x.sum() > 1:
        scale += 1
        x = x / scale.copy()
    return x


@because("may be zero")
def may_divide_by_zero(x):
    k = 0
    while x.sum() > 1:
        x, k = x / 2, k + 1
    return x * (1 / (k - 100))


@because("can leave `y` unbound")
def may_leave_unbound(x):
    if x.sum() > 0:
        y = x
    return y


@because("decides on Python floats alone")
def adds_tenths(x):
    t = 0.0
    while t < 1.0:
        if x.sum() > 1e6:
            break
        x, t = x + 1, t + 0.1
    return x


@because("decides on Python floats alone")
def decides_on_a_float_afterwards(x):
    t = 0.0
    while x.sum() > 1:
        x, t = x / 2, t + 0.1
    return x + 1 if t <= 0.3 else x


@because("a Python int")
def multiplies_an_int(x):
    n = 1
    while x.sum() > 1:
        x, n = x / 2, n * 1000
    return x * (n % 7)


@because("may be too wide")
def adds_a_counter_up(x):
    k = total = 0
    while x.sum() > 1:
        x, k, total = x / 2, k + 1, total + k
    return total


@because("needs the value of a Python number that varies")
def formats_a_counter(x):
    k = 0
    while x.sum() > 1:
        x, k = x / 2, k + 1
    return x, f"{k} trips"


@because("passes a Python number that varies to isinstance")
def asks_a_counters_type(x):
    k = 0
    while x.sum() > 1:
        x, k = x / 2, k + 1
    return x * isinstance(k, int)


@because("asks which object")
def compares_identities(x):
    y = x if x.sum() > 1 else -x
    return x * (y is x)


@because("catches an error")
def looks_a_counter_up(x):
    k = 0
    while x.sum() > 1:
        x, k = x / 2, k + 1
    try:
        return x + {0: 5, 3: 7, 5: 9}[k]
    except TypeError:
        return x


@because("returns what is")
def returns_an_int_or_a_float(x):
    return max(0, x[0] - 1)


@because("among bfloat16 arrays")
def scales_a_narrow_array(x):
    scale = 2.0 if x.sum() > 1 else x[0]
    return x.astype(jnp.bfloat16) * scale


@because("no static bound")
def returns_an_unbounded_list(x):
    costs = []
    while x.sum() > 1:
        x = x / 2
        costs.append(x.sum())
    return costs


class Box:
    def __init__(self, value):
        self.value = value


@because("in what is not a pytree")
def boxes_an_array_in_an_arm(x):
    for _ in range(1):
        if x.sum() > 1:
            box = Box(x * 2)
        elif x.sum() > 0:
            return x
        else:
            return -x
    return box.value


@because("jumps out of a `finally`")
def breaks_in_a_finally(x):
    for _ in range(2):
        try:
            if x.sum() > 1:
                return x
        finally:
            if x[0] > 10:
                break  # noqa: B012
    return -x


@because("draws from a Python generator")
def hands_a_generators_method_on(x):
    rng = np.random.default_rng(0)
    while x.sum() > 1:
        x = x * jax.tree.map(rng.uniform, [0.1])[0]
    return x


@because("changes the length of a list")
def hands_a_lists_method_on(x):
    seen = []
    if x.sum() > 1:
        jax.tree.map(seen.append, [1.0, 2.0])
    return x * len(seen)


@because("can raise ValueError")
def lets_numpy_write_to_an_argument(x):
    weights = np.ones(2, np.float32)
    if x.sum() > 1:
        np.clip(weights, 0, 0.5, weights)
    return x * weights


@because("changes an object in place")
def reads_a_defaultdict(x):
    penalties = collections.defaultdict(float)
    if x.sum() > 1:
        x = x + penalties["size"]
    return x * len(penalties)


@because("passes a Python number that varies to filter")
def filters_a_counter(x):
    k = 0
    while x.sum() > 1:
        x, k = x / 2, k + 1
    return eqx.filter((x, k), eqx.is_array)


@because("passes a Python number that varies to <lambda>")
def differentiates_past_a_python_float(x):
    model = {"w": x, "scale": 2.0 if x.sum() > 1 else 1.0}
    return eqx.filter_grad(lambda model: model["w"].sum() * model["scale"])(model)


@because("passes a Python number that varies to isscalar")
def asks_numpy_for_a_type(x):
    scale = 2.0 if x.sum() > 1 else 1.0
    return x * scale if np.isscalar(scale) else x


@because("passes a Python number that varies to is_array")
def maps_a_library_function_over_a_counter(x):
    k = 0
    while x.sum() > 1:
        x, k = x / 2, k + 1
    return jax.tree.map(eqx.is_array, (x, k))


@because("passes a Python number that varies to add")
def adds_python_bools_by_name(x):
    flags = {"large": not x[0] < 1, "positive": not x[1] < 0}
    return x * functools.reduce(operator.add, flags.values())


@because("raises an array to a Python int")
def raises_integers_to_a_high_power(x):
    return jnp.full(2, 2) ** (64 if x.sum() > 1 else 3)


@because("gives `any` a generator")
def stops_a_generator_early(x):
    schedule = Schedule()
    is_found = any(schedule.advance() > x[0] for _ in range(6))
    return x * schedule.steps, is_found


@because("gives `all` a map")
def skips_a_check_that_would_never_end(x):
    def grown(value):
        while value < 10:
            value = value * 2
        return value

    checks = [lambda: x[0] > 1, lambda: grown(x[0] - 1) < 17]
    return all(map(lambda check: check(), checks))  # noqa: C417


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Point:
    x: jax.Array


@because("attributes outside its pytree")
def carries_a_tagged_pytree(x):
    point = Point(x)
    point.tag = 3.0
    if point.x.sum() > 1:
        point = Point(point.x / 2)
    return point.x * getattr(point, "tag", 0.0)


@because("is recursive")
def recurses(x):
    return x if x.sum() < 1 else recurses(x / 4)


@because("goes over a tuple")
def breaks_out_of_a_tuple(x):
    for scale in (2, 3, math.pi):
        if x.sum() < 1:
            break
        x = x / scale
    return x


@pytest.mark.parametrize(("function", "reason"), CASES)
def test_it_keeps_to_guards_and_says_why(function, reason):
    fast = specialize(function)
    for x in INPUTS:
        assert_same(fast(x), function(x))
    assert reason in specjit.explain(fast)


HALVE = "def halve(x):\n    while x.sum() > 1:\n        x = x / 2\n    return x\n"


@pytest.mark.parametrize("on_disk", [None, HALVE.replace("/ 2", "/ 3"), "\n" + HALVE, "def ("])
def test_source_that_does_not_match_the_code(tmp_path, on_disk):
    path, namespace = tmp_path / "solver.py", {}
    if on_disk:
        path.write_text(on_disk)
    exec(compile(HALVE, str(path), "exec"), namespace)
    fast = specialize(namespace["halve"])
    assert_same(fast(INPUTS[0]), namespace["halve"](INPUTS[0]))
    assert "has no source that matches its code" in specjit.explain(fast)


def test_a_global_that_a_trip_changes_is_not_frozen():
    log = {"trips": 0}

    @specialize
    def f(x):
        while x.sum() > 1:
            log["trips"] += 1
            x = x / 2
        return x

    f(INPUTS[0])
    assert log == {"trips": 3}
    assert "changes a dict that is not its own" in specjit.explain(f)


def test_unrolling_stops_when_its_time_is_up(monkeypatch):
    monkeypatch.setattr(paths, "UNROLLING_SECONDS", 1e-6)
    fast = specialize(steps_an_iterator)
    fast(INPUTS[0]), fast(INPUTS[1])
    line = steps_an_iterator.__code__.co_firstlineno + 3
    with pytest.warns(FallbackWarning, match=rf"(?s)py:{line}: while .* draws from a Python gen"):
        result = fast(INPUTS[0] * 100)
    assert_same(result, steps_an_iterator(INPUTS[0] * 100))
    assert specjit.stats(fast).compiles == 3  # Two paths, and a stretch.


def test_too_many_trips_to_unroll_says_why_the_loop_did_not_convert():
    @specialize
    def f(x):
        scales = itertools.repeat(0.9)
        while x > 1:
            x = x * next(scales)
        return x

    with pytest.warns(FallbackWarning, match="(?s)more than 64 decisions.* draws from a Python"):
        assert f(jnp.float32(1e4)) <= 1


def test_under_an_outer_jit_the_error_says_why_the_loop_did_not_convert():
    def prints(x):
        while x.sum() > 1:
            print("halving")
            x = x / 2
        return x

    with pytest.raises(
        jax.errors.TracerBoolConversionError, match=r"specjit: loop at .*calls print"
    ):
        jax.jit(specialize(prints))(INPUTS[0])
