"""Loops and branches as people write them. Each takes a vector of four positive floats."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

ONE_PROGRAM, RETURN_LISTS = [], []


def one_program(function):
    ONE_PROGRAM.append(function)
    return function


def returns_list(function):
    RETURN_LISTS.append(function)
    return function


@one_program
def newton(a):
    x = a
    while jnp.abs(x * x - a).max() > 1e-3:
        x = (x + a / x) / 2
    return x


@one_program
def infinite_error_and_a_counter(x):
    error, steps = math.inf, 0
    while error > 1e-2 and steps < 100:
        new = x / 2
        error = jnp.abs(new - x).sum()
        x = new
        steps += 1
    return x, steps, error


@one_program
def for_with_break(x):
    for i in range(50):
        x = x * 0.7
        if x.sum() < 1:
            break
        x = x + 0.01 * i
    return x, i


@one_program
def returns_from_inside(x):
    for step in range(1, 40):
        y = x / step
        if y.max() < 0.5:
            return y, step
    return x, -1


@one_program
def continues_and_has_an_else(x):
    total = 0.0
    for i in range(4):
        if x[i] < 2:
            continue
        if x[i] > 50:
            found = True
            break
        total += x[i]
    else:
        found = False
    return total, found


@one_program
def while_else(x):
    count = 0
    while count < 5:
        x = x / 2
        if x.max() < 1:
            break
        count += 1
    else:
        x = -x
    return x, count


@one_program
def while_true(x):
    while True:
        first_bound_here = x / 3
        if first_bound_here.sum() < 1:
            break
        x = first_bound_here
    return first_bound_here


@one_program
def line_search(x):
    def loss(v):
        return jnp.sum(v**4)

    evaluations = 0
    for _ in range(6):
        gradient, step = jax.grad(loss)(x), 1.0
        while loss(x - step * gradient) > loss(x) - 0.25 * step * gradient @ gradient:
            step *= 0.5
            evaluations += 1
        x = x - step * gradient
    return x, evaluations


@one_program
def nested_with_return(x):
    for i in range(4):
        for j in range(i):
            if x[i] < x[j] / 2:
                return i, j
    return -1, -1


@one_program
def ifs_in_a_row(x):
    if x[0] > 3:
        x = x - 1
    if x[1] > 3:
        x = x * 2
    elif x[2] > 1:
        x = x / 2
    else:
        x = jnp.sqrt(jnp.abs(x))
    return x


@one_program
def early_returns(x):
    if x.sum() > 100:
        return x * 0
    if x[0] > 1:
        if x[1] > 5:
            return x + 1
        x = x * 3
    return x - 1


@one_program
def connectives(x):
    a, b = x[0], x[1]
    if (a > 2 and b > 2) or not (a > 0.5):
        x = -x
    low, high = min(a, b, 3.0), max(x)
    picked = a if 1 < a < b else b
    return x, low, high, picked, (a > 1) and (b > 1), not b > 3, any((a > 9, b > 9))


def _halve_until(x, limit):
    while x.sum() > limit:
        x = x / 2
    return x


class Solver:
    def __init__(self):
        self.__limit = 2.0

    def __call__(self, x):
        return self.solve(x)

    def solve(self, x):
        return _halve_until(x, self.__limit)


class Doubling(Solver):
    def solve(self, x):
        while x.sum() < 8:
            x = x * 2
        return super().solve(x)


_SOLVER, _HALVE = Doubling(), functools.partial(_halve_until, limit=1)


@one_program
def helpers_and_methods(x):
    clip = lambda v: v if v.sum() < 5 else v / 5
    return _SOLVER(x) + _HALVE(x) + clip(x)


class State(NamedTuple):
    x: jax.Array
    steps: int


@one_program
def state_in_tuples(x):
    state, pair = State(x, 0), (x, x.sum())
    while state.x.sum() > 1:
        state = state._replace(x=state.x / 2, steps=state.steps + 1)
        pair = pair[0] + 1, pair[1]
    return state, pair


def _step(state):
    state["x"] = state["x"] / 2
    state["steps"] += 1


@one_program
def state_in_a_dict(x):
    state = {"x": x, "steps": 0, "size": 4}
    while state["x"].sum() > 1:
        _step(state)
        state.update(x=state["x"] + jnp.zeros(state["size"]))
    return state


@one_program
def dict_returned_from_inside(x):
    state = {"x": x, "steps": 0}
    while True:
        state["x"], state["steps"] = state["x"] / 2, state["steps"] + 1
        if state["x"].sum() < 1:
            state["x"] = -state["x"]
            return state


@one_program
def dict_made_anew(x):
    state = {"z": x, "a": x * 2}
    while state["z"].sum() > 1:
        state = {name: value / 2 for name, value in state.items()}
    return jnp.concatenate(list(state.values()))


@one_program
def none_at_first(x):
    previous = None
    for _ in range(60):
        cost = x.sum()
        if previous is not None and abs(previous - cost) < 0.1:
            break
        previous, x = cost, x / 2
    return x


@one_program
def best_so_far(x):
    best, patience = math.inf, 0
    for i in range(30):
        cost = jnp.abs(x[0] - i)
        if cost < best:
            best, patience = cost, 0
        else:
            patience += 1
        if patience >= 3:
            break
    return best, i


@one_program
def set_back_to_its_first_value(x):
    k = 0
    for value in x:
        x, k = x + k, k + 1
        x, k = x + value * k, 0
        if x.sum() > 100:
            break
    return x, k


@one_program
def schedules(x):
    k = 0
    while x.sum() > 1:
        k += 1
        x = x * (1 - 1 / (k + 1)) * 0.9 ** (k % 3) * (0.5 if k % 2 == 0 else 1.0)
    return x


@one_program
def adam_by_hand(x):
    mean = square = jnp.zeros_like(x)
    time = 0.0
    for k in range(1, 30):
        mean, square = 0.9 * mean + 0.1 * x, 0.99 * square + 0.01 * x**2
        x = x - 0.05 * mean / (1 - 0.9**k) / jnp.sqrt(square / (1 - 0.99**k)) * (1 - k / 30)
        time += 0.1
        if x.max() < 4:
            break
    return x.round(3), time


@one_program
def total_starts_as_an_int(x):
    total = 0
    for value in x:
        if value > 2:
            total += value
    return x + total


@one_program
def range_of_an_array(x):
    for i in range(jnp.argmax(x)):
        x = x + i
    return x


@one_program
def static_loop_inside(x):
    scales = {f"layer{i}": 0.9 - 0.1 * i for i in range(3)}
    while x.sum() > 1:
        for i in range(3):
            x = x * scales[f"layer{i}"]
        for name, scale in zip(scales, scales.values(), strict=True):
            x = x * scale ** len(name[5:])
    return x


@one_program
def walrus_and_context(x):
    with jax.named_scope("solve"):
        while (size := jnp.linalg.norm(x)) > 1:
            try:
                if size > 20:
                    continue
            finally:
                x = x / 2
            x = x * 0.9
    return x, size


@one_program
def random_draws(x):
    key, tries = jax.random.key(0), 0
    while True:
        key, draw = jax.random.split(key)
        tries += 1
        if jax.random.uniform(draw) * x.sum() < 2:
            return tries


@one_program
def history_read_at_its_end(x):
    costs = []
    while not costs or costs[-1] > 1:
        x = x / 2
        costs.append(x.sum())
    return x, len(costs), costs[-1]


@one_program
def history_that_may_stay_empty(x):
    costs = []
    while x.sum() > 3:
        x = x / 2
        costs.append(x.sum())
    return costs[-1] if costs else x[0], len(costs)


@returns_list
def history_in_a_for(x):
    costs = []
    for _ in range(20):
        x = x / 2
        costs.append(x.sum())
        if costs[-1] < 1:
            break
    return x, costs


@returns_list
def history_from_a_helper(x):
    return history_in_a_for(x * 2)


@returns_list
def history_in_a_counted_while(x):
    k, log = 0, [(0, x.sum())]
    while k < 8 and x.sum() > 1:
        x = x / 2
        log.append((k, x.sum()))
        if x[0] < 0.05:
            break
        k += 1
    return {"log": log}


@returns_list
def tokens_until_the_end(x):
    tokens = [jnp.argmax(x)]
    while len(tokens) < 12:
        token = jnp.argmax(x)
        if x[token] < 1:
            return tokens
        x = x.at[token].divide(3)
        tokens.append(token)
    return tokens


@returns_list
def ints_from_arrays(x):
    picked = []
    for _ in range(10):
        at = int(jnp.argmax(x))
        if x[at] > 2:
            picked.append(at)
        x = x.at[at].divide(4)
    return picked
