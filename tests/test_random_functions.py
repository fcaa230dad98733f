"""Small random functions, called in random orders and ways, against the plain function.

The first test is of control flow. The second is of state that changes between calls, with `dynamic`
and `persist`. Both assert that the calls ran compiled, by JAX's own counts of traces and compiles.

`SPECJIT_TEST_EXAMPLES=2000 pytest -m slow tests/test_random_functions.py` runs it long.
"""

import functools
import linecache
import math
import os
import sys
import tempfile
import textwrap
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from jax.errors import JAXTypeError
from random_state import CONTEXTS, MODULE, PIECES
from support import Events, assert_same

import specjit
from specjit._cache.dispatch.paths import BUDGET

CONDITIONS = [
    "x.sum() > 0",
    "x[0] < r",
    "n % 2",
    "n > 1 and x.max() > 1",
    "not x[-1] or r > 0",
    "r / 0.001 >= 1000",
    "n * 2**30 > 0",
    "np.array_equal(n, 2)",
]
STATEMENTS = [
    "x = x * 2 - r",
    "x = -x + n",
    "x = x + int(4 * 2**-n)",
    "x = x + (1 if 6 // (n - 1) > 3 else 2)",
    "x = x + int(r / 0.1)",
    "x = x[: n + 1]",
    "x = jnp.concatenate([x, jnp.ones(n)])",
    "x = x * [1, -2, 3][n]",
    "x = x[int(jnp.argmax(x)) :]",
    "x = x + max(x[0], r)",
    "x = x + x[x > 0].sum()",
    "x = x + table(len(x))",
    "x = jax.lax.fori_loop(0, n, lambda i, v: v * 0.5 + i, x)",
    "x = specjit.lax.fori_loop(0, 2, lambda i, v: v * [2, -1][i], x)",
    "x = doubling_rule(x)",
    "x = noisy_rule(x)",
    "report(x[0])",
    "while abs(x).max() > 3: x = x / 4",
    "assert {condition}, 'failed'",
    "if {condition}: return x, 'early'",
]
HEADS = [
    ["if {condition}:"],
    ["if {condition}:", "else:"],
    ["for _ in range(n):"],
    ["try:", "except (AssertionError, IndexError, TypeError, ZeroDivisionError):"],
]


# For functions that are mostly converted. All floats but `t` are exact in 32 bits.
START = "y, k, t, best, flag, log, state = x[0], 0, 0.0, math.inf, False, [], {'v': x, 'k': 0}"
LOOP_CONDITIONS = [
    "x.sum() > 0",
    "x[0] < r",
    "y > x[1]",
    "k % 2 == 0 or x[1] < 1",
    "k < n and x.max() > 1",
    "not (flag or 0 < y < 3)",
    "t > 0.3",
    "best < 1",
    "log and log[-1] > y",
    "len(log) > 1",
    "state['k'] > 1 and state['v'][0] > 0",
]
LOOP_STATEMENTS = [
    "x = x / 2 - 1",
    "x = x[::-1] + k",
    "x, y = x.at[0].set(y), x[0]",
    "y = -y if {condition} else y + 1",
    "y = min(y, x[1], 2.0) + max(k, 1)",
    "y = y + 8 // (k - 2)",
    "k += 1",
    "k = 0",
    "k = k * 3 + 1",
    "t += 0.1",
    "best = min(best, y)",
    "flag = not ({condition})",
    "late = x + 1",
    "x = x + late",
    "log.append(y)",
    "y = y + log[-1]",
    "state['v'] = state['v'] - x",
    "state['k'] += 1",
    "state = dict(state, v=x)",
    "x = shrink(x)",
    "x = x * [1, -1, 1][k % 3]",
    "y = x[: k + 1].sum()",
    "report(y)",
    "if {condition}: return x, k",
    "if {condition}: {jump}",
    "if {condition}: {jump}",
]
LOOP_HEADS = [
    ["if {condition}:"],
    ["if {condition}:", "elif y < 0:", "else:"],
    ["for i in range(3):"],
    ["for i in range(n):", "else:"],
    ["for y in x:"],
    ["fuel{depth} = 0\nwhile (fuel{depth} := fuel{depth} + 1) < 4 and ({condition}):"],
    [
        "fuel{depth} = 0\nwhile {condition}:\n    fuel{depth} += 1\n    if fuel{depth} > 3: break",
        "else:",
    ],
    ["try:", "except (IndexError, ZeroDivisionError):"],
    ["try:", "finally:"],
]
ENDS = "x + y", "x + state['v'] + best", "x + t + flag", "x + len(log) + state['k']", "x + sum(log)"


@st.composite
def blocks(draw, conditions, statements, heads, depth=2, in_loop=False):
    lines = []
    for _ in range(draw(st.integers(1, 3))):
        jump = draw(st.sampled_from(["break", "continue"])) if in_loop else "pass"
        words = {"condition": draw(st.sampled_from(conditions)), "jump": jump, "depth": depth}
        if depth and draw(st.booleans()):
            for head in draw(st.sampled_from(heads)):
                lines += head.format(**words).splitlines()
                is_loop = in_loop or head.startswith(("for", "fuel"))
                inner = draw(blocks(conditions, statements, heads, depth - 1, is_loop))
                lines += [f"    {line}" for line in inner]
        else:
            lines.append(draw(st.sampled_from(statements)).format(**words))
    return lines


@st.composite
def bodies_with_loops(draw):
    lines = draw(blocks(LOOP_CONDITIONS, LOOP_STATEMENTS, LOOP_HEADS, depth=3))
    return [START, *lines, f"return {draw(st.sampled_from(ENDS))}, k"]


BODIES = {
    "guards": blocks(CONDITIONS, STATEMENTS, HEADS).map(lambda b: [*b, "return x, 'last'"]),
    "loops": bodies_with_loops(),
}


def shrink(x):
    while abs(x).max() > 3:
        x = x / 4
    return x


def define(lines, log):
    def report(value):
        jax.debug.callback(lambda value: log.append(round(float(value), 2)), value)

    doubling_rule = jax.custom_jvp(lambda x: x + 1)
    doubling_rule.defjvp(lambda primals, tangents: (primals[0] + 1, tangents[0] * 2))
    noisy_rule = jax.custom_vjp(lambda x: x)
    noisy_rule.defvjp(lambda x: (report(x[0]) or x, None), lambda _, g: (g * 3,))
    namespace = {"jax": jax, "jnp": jnp, "np": np, "specjit": specjit, "report": report}
    namespace |= {"doubling_rule": doubling_rule, "noisy_rule": noisy_rule}
    namespace["table"] = functools.cache(lambda n: jnp.arange(n) * 0.5)
    namespace |= {"math": math, "shrink": shrink}
    source = "\n    ".join(["def program(x, n, r):", *lines]) + "\n"
    name = f"<program {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # As a notebook does.
    exec(compile(source, name, "exec"), namespace)
    return namespace["program"]


WAYS = {
    "call": lambda f, x, n, r: f(x, n, r),
    "keywords": lambda f, x, n, r: f(r=r, n=n, x=x),
    "grad": lambda f, x, n, r: jax.grad(lambda x: f(x, n, r)[0].sum())(x),
    "vmap": lambda f, x, n, r: jax.vmap(lambda x: f(x, n, r)[0])(jnp.stack([x, -x]))[0],
    "jit": lambda f, x, n, r: jax.jit(lambda x: f(x, n, r)[0])(x),
}
OPTIONS = [{}, {"maxsize": 1}, {"auto": False}, {"static": "n"}, {"persist": True}]

values = st.sampled_from([-2.0, 0.0, 0.5, 4.0])
calls = st.tuples(
    st.sampled_from([*WAYS, "call", "call", "call", "grad", "clear", "restart"]),
    st.lists(values, min_size=2, max_size=2),
    st.integers(0, 3),
    st.sampled_from([-2.0, 0.0, 0.3, 1.0]),
)


def outcome(way, function, arguments, log):
    log.clear()
    try:
        result = jax.block_until_ready(WAYS[way](function, *arguments))
    except (AssertionError, IndexError, NameError, ZeroDivisionError, JAXTypeError) as error:
        result = type(error).__name__
    jax.effects_barrier()
    return result, sorted(log)


def assert_compiled(f, fallbacks, events, call_again):
    """Any of these functions compiles for a call that does not raise, up to its limit of paths."""
    if specjit.stats(f).fallbacks > fallbacks:
        assert events.traces("program") >= BUDGET, specjit.explain(f)
        return
    counts, hits = (events.traces("program"), events.compiles("program")), specjit.stats(f).hits
    assert min(counts) > 0
    jax.block_until_ready(call_again())
    jax.effects_barrier()
    assert (events.traces("program"), events.compiles("program")) == counts
    assert (specjit.stats(f).hits, specjit.stats(f).fallbacks) == (hits + 1, fallbacks)


def seeded(share):
    return settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=int(os.environ.get("SPECJIT_TEST_EXAMPLES", 30)) // share,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.falls_back
@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", BODIES)
@seeded(len(OPTIONS))
@given(st.data(), st.lists(calls, min_size=5, max_size=8))
def test_a_random_function_matches_the_plain_one(kind, options, data, history):
    note("\n".join(lines := data.draw(BODIES[kind])))
    our_log, log = [], []
    decorate = functools.partial(specjit.specialize, define(lines, our_log), **options)
    with (
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="ignore"),
        Events() as events,
    ):
        specjit.set_cache_dir(directory)
        f = decorate()
        for way, x, n, r in history * 2:
            if way == "clear":
                f.cache_clear()
            elif way == "restart":
                f = decorate()
            # Without literals, as under `jax.jit`, a `fori_loop` to `n` has no gradient.
            elif way != "grad" or options.get("auto", True) or "fori_loop(0, n" not in str(lines):
                arguments = jnp.array(x), n, r
                fallbacks = specjit.stats(f).fallbacks
                actual = outcome(way, f, arguments, our_log)
                is_direct = way in ("call", "keywords") and not isinstance(actual[0], str)
                if is_direct and options.get("auto", True):
                    assert_compiled(f, fallbacks, events, lambda: WAYS[way](f, *arguments))
                try:
                    assert_same(actual, outcome(way, define(lines, log), arguments, log))
                except AssertionError:
                    if way not in ("vmap", "jit"):
                        raise
                    # A loop or a mask has compiled where the plain function cannot be traced.
                    expected, _ = outcome("call", define(lines, log), arguments, log)
                    assert_same(actual[0], expected[0])
                if way == "jit":  # There the plain function, too, leaves a tracer in its cache.
                    f.__wrapped__.__globals__["table"].cache_clear()


class Process:
    """Stands for one run of a program: a new module, with its function newly specialized."""

    def __init__(self, path, options, changes):
        self.module = types.ModuleType(path.stem)
        self.module.__file__ = str(path)
        sys.modules[path.stem] = self.module
        exec(compile(path.read_text(), path, "exec"), vars(self.module))
        for change in changes:
            self.change(change)
        self.f = specjit.specialize(self.module.program, **options)

    def change(self, source):
        exec(source, vars(self.module))

    def call(self, x):
        """Check the result, and give JAX's counts of traces and compiles."""
        with Events() as events:
            result, was_traced = self.f(self.module.model, x)
        with jax.disable_jit():  # Or its loops would be compiled on each call.
            expected, _ = self.module.program(self.module.model, x)
        scale = max(1, np.abs(expected).max())
        np.testing.assert_allclose(result, expected, atol=1e-5 * scale, rtol=0, strict=True)
        assert was_traced and specjit.stats(self.f).fallbacks == 0
        return events.traces("program"), events.compiles("program")


def rows(length, seed):
    return jax.device_put(np.random.default_rng(seed).normal(size=(length, 3)).astype(np.float32))


STATE_OPTIONS = [
    {},
    {"dynamic": {"x": 0}},
    {"persist": True},
    {"dynamic": {"x": 0}, "persist": True},
]
PADDED_SIZES = {5: 8, 7: 8, 9: 16}


@pytest.mark.slow
@pytest.mark.parametrize("options", STATE_OPTIONS, ids=str)
@seeded(len(STATE_OPTIONS) + 2)
@given(st.randoms(use_true_random=True))
def test_a_random_function_follows_the_state_that_it_reads(options, random):
    """It never gives a stale result, and is traced again only after a change to what it reads."""
    read = random.sample(sorted(PIECES), 4)
    body = "\n".join(random.choice(CONTEXTS).format(statement=PIECES[n].statement) for n in read)
    note(body)
    with tempfile.TemporaryDirectory() as directory:
        specjit.set_cache_dir(Path(directory, "cache"))
        path = Path(directory, "random_module.py")
        path.write_text(MODULE.format(body=textwrap.indent(body, " " * 8).lstrip()))
        changes, current, compiled = [], set(), set()
        process = Process(path, options, changes)
        for step in range(8):
            action = random.choice(["nothing", "read", "read", "unread", "restart"])
            if action in ("read", "unread"):
                name = random.choice([n for n in PIECES if (n in read) == (action == "read")])
                change = f"k = {random.randint(2, 5)}; {random.choice(PIECES[name].changes)}"
                note(change), changes.append(change), process.change(change)
                current = set() if action == "read" else current
            elif action == "restart":
                note("restart")
                process = Process(path, options, changes)
                if not options.get("persist"):
                    current, compiled = set(), set()
            note(f"call with {(length := random.choice([5, 5, 7, 7, 9]))} rows")
            size = PADDED_SIZES[length] if "dynamic" in options else length
            traces, compiles = process.call(rows(length, step))
            if size in current:
                assert (traces, compiles) == (0, 0), specjit.explain(process.f)
            assert compiles == 1 if size not in compiled else compiles <= 1
            assert process.call(rows(length, step + 10)) == (0, 0)
            current.add(size), compiled.add(size)
