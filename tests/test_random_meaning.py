"""Random functions on Python numbers, NumPy arrays and shared state, against their plain twins.

After each call the result and all the state are compared: types, values, order and aliasing.

`SPECJIT_TEST_EXAMPLES=600 pytest -m slow tests/test_random_meaning.py` runs it long.
"""

import textwrap
import warnings

import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from support import Events
from test_random_functions import blocks, seeded
from twins import Twins

import specjit

MODULE = """
TOTAL, COUNT, HISTORY, TABLE = jnp.zeros(3), 0, [], {{"w": X * 3, "k": 0}}
D, E = {{"w": X, "k": 1}}, {{"w": -X, "k": 2}}
TURNED, ITEMS, OTHERS = {{"k": 3, "w": X * 2}}, [X[0], 1], [X[1], 2]
TIMES, PIXELS = 1.7e9 + np.arange(3.0), np.array([250, 3, 128], "uint8")
IDS = np.array([1700000000123, -5, 7])

import contextlib, itertools
SEEN, RNG, STREAM = [], np.random.default_rng(0), itertools.count()

def see(value):
    copy = lambda leaf: leaf if type(leaf) is str else np.array(leaf, "f4")
    SEEN.append(jax.tree.map(copy, value))
    SEEN.append(str(jax.tree.map(lambda leaf: type(leaf).__name__, value)))
    return value

def noisy(x):
    see(x := jnp.cos(x) + 1)
    return x * 2 - 1

def make():
    mean, calls = jnp.zeros(3), 0

    class Model:
        made = 0

        def __init__(self):
            self.w, self.t, self.rate, self.is_on = X, 0, 0.5, False
            self.key, self.recent = jax.random.key(0), collections.deque(maxlen=2)

        def program(self, x, y, n, r, flag, ids, times, pixels, d, e, items, others):
            global TOTAL, COUNT
            nonlocal mean, calls
            out = None
{body}
            return x, out

    return Model().program

program = make()
"""

NUMBERS = [
    "x = x * r + n",
    "x = x + n * 2**30 / 1e9",
    "x = x * 2**-n",
    "x = x + 1e4 * (1 - 0.99999**n)",
    "x = x + ((r + 1.7e9) - 1.7e9)",
    "x = x + (n * 10**12 + 5) % 7",
    "x = x + (-n // 2 + flag + flag)",
    "x = x + isinstance(n, int) + isinstance(r / 1, float) + isinstance(flag, bool)",
    "x = x + round(r * 3) + math.floor(r)",
    "n = (n + 1) % 4",
    "r = r / 4 - n",
    "flag = n > r",
    "out = n * 2**40 + 2**41, r / 3, n < 2",
]
NUMPY = [
    "x = x + ids % 1000",
    "x = x + (times - times[0])",
    "x = x + (pixels + 10)",
    "x = x * (pixels / 255)",
    "x = x + (pixels * ids[2] + n)",
    "x = x + pixels.sum() / 100 + (ids > 2**33).sum()",
    "x = x + pixels[n % 3]",
    "x = x + np.diff(times).mean() + isinstance(ids, np.ndarray)",
    "ids = ids[::-1] // 3 + n",
    "times = times + r",
    "pixels = pixels * 2",
    "out = ids + 2**40, times[1:], pixels.astype('float32') * r",
]
WRITES = [
    "d['w'] = d['w'] * 0.5 + x",
    "d['k'] += 1",
    "x = x + e['w'] * e['k']",
    "items[0] = items[0] + x[0]",
    "items[1] = n",
    "x = x + others[0] + others[1]",
    "self.w = self.w * 0.5 - x",
    "self.t += 1",
    "x = x * 0.9**self.t + self.w",
    "self.rate = self.rate * 0.9 + r",
    "x = x * self.rate",
    "self.last = {'z': x, 'a': n}",
    "self.key, key = jax.random.split(self.key); x = x + jax.random.normal(key, (3,))",
    "TOTAL = TOTAL + x",
    "COUNT += 1; x = x + COUNT",
    "HISTORY.append(x.sum())",
    "HISTORY.append((n, r, x[0]))",
    "mean = 0.5 * mean + x",
    "calls += n; x = x - calls",
]
ALIASES = [
    "x = x + (1 if d is e else 2)",
    "x = x + (1 if items is others else 2)",
    "x = x * (2 if x is y else 1)",
    "x = x + [name for name in d].index('w')",
    "out = {'z': d, 'a': [items, items]}",
    "d, e = e, d",
]
STRAIGHT = NUMBERS + NUMPY + WRITES + ALIASES

# Each of these may take a program for each value, or run eagerly.
OTHERS = [
    "x = x + len(f'{n}') + len(str(r))",
    "out = f'{n:03d} {r:.2f} {flag}', type(r).__name__",
    "x = x + {0: 1.0, 2: 0.5}.get(n, 3.0)",
    "x = x + (flag is True)",
    "x = x + math.sqrt(r)",
    "x = x + 6 // (n - 1)",
    "x = x + ids[n] % 3",
    "ids += n",
    "times[0] = r",
    "pixels[1:] += 100",
    "pixels = pixels.copy(); pixels.sort()",
    "x = x + (pixels + n * 100)",
    "self.seen = ids",
    "self.seen = [times * r, d]",
    "d['new'] = x",
    "d.pop('new', None)",
    "d['w'] = d.pop('w')",
    "items.append(r)",
    "others.reverse()",
    "x = x + len(others)",
    "TABLE['w'] = TABLE['w'] + x",
    "TABLE['k'] += 1; x = x + TABLE['k']",
    "x = x + TABLE['w'] + (d is TABLE)",
    "x = x + len(HISTORY)",
    "self.recent.append(x[0]); x = x + self.recent[0]",
    "self.is_on = not self.is_on",
    "self.t = 0",
    "self.t = n",
    "self.rate = x[0]",
    "self.w, d['w'] = d['w'], self.w",
    "self.t, d['k'] = d['k'], self.t + 1",
    "setattr(self, 'extra', getattr(self, 'extra', 0) + r)",
    "vars(self).pop('extra', None)",
    "x = x + hasattr(self, 'extra')",
    "self.held = d",
    "getattr(self, 'held', e)['k'] += 1",
    "Model.made += 1; x = x + Model.made",
    "COUNT = n; x = x + COUNT",
    "TABLE.setdefault(n, x)",
    "HISTORY[-2:] = [x[1]]",
    "x = x + PIXELS",
    "PIXELS[0] += 1; x = x + PIXELS[0]",
    "ITEMS[1] += 1; x = x + ITEMS[1]",
    "x = x + D['w'] * E['k']",
    "items += [n]; del items[0]",
    "items[0], items[1] = items[1], items[0]",
    "d = dict(d)",
    "e.update(d)",
    "x = x + max(n, r, flag) + sorted([n, r])[0]",
    "x = x + (n in (1, 3)) + [1, 2, 3][n % 3]",
    "x = jax.lax.cond(x[0] > 0, lambda: x + r / 3, lambda: x - self.t)",
    "x = jax.lax.fori_loop(0, 2, lambda i, v: v + n * r + d['k'], x)",
    "x = jax.jit(lambda v: v + self.rate)(x)",
    "while abs(x).max() > 4: x = x / 4; n += 1; r *= 0.5",
    "assert {condition}",
    "if {condition}: return x, 'early'",
    "if {condition}: {jump}",
]
# Each leaves a mark in SEEN, so that the twins differ unless it ran once, in order, on real values.
HOST = [
    "see(float(x.sum()))",
    "see(x[0].item() + n)",
    "see(f'{x.max():.1f} {r} {flag}')",
    "x = x * see(float(jnp.tanh(x).mean())) + see(n)",
    "x = x + RNG.normal(size=3) * see(RNG.uniform())",
    "x = jnp.asarray(np.sort(see(x * 2))) + r",
    "x = noisy(x * 0.5) + x",
    "self.w = self.w + see(x)[0]",
    "see((n, r, flag, d['k'], self.t))",
    "see([ids, pixels])",
    "r = see(float(x[1] / 8))",
    "n = see(int(x[0] > 0)) + 1",
    "with contextlib.suppress(IndexError): x = x / 2; see([0][n]); x = x + 1",
    "x = x + next(STREAM)",
]
CONDITIONS = [
    "n % 2",
    "flag",
    "r > 0.2",
    "n * 2**31 > 2**32",
    "x.sum() > 0",
    "x[0] < r",
    "d['k'] % 2",
    "self.t > 1",
    "self.is_on",
    "times[1] - times[0] > 0.75",
    "pixels.max() > 200",
    "d is e",
]
HEADS = [
    ["if {condition}:"],
    ["if {condition}:", "else:"],
    ["for _ in range(2):"],
    ["try:", "except (AssertionError, IndexError, ZeroDivisionError):"],
    ["try:", "finally:"],
]


def escaped(statement):
    text = statement.replace("{", "{{").replace("}", "}}")
    return text.replace("{{condition}}", "{condition}").replace("{{jump}}", "{jump}")


def one_of(text):
    return st.sampled_from(text.split("; "))


ARRAYS = "X, X; X, -X; -X, X; X / 8, X"
SCALARS = st.tuples(st.integers(0, 3), st.sampled_from([-2.0, 0.0, 0.3, 1.0]), st.booleans()).map(
    lambda values: str(values)[1:-1]
)
HOSTS = "IDS, TIMES, PIXELS; IDS // 7, TIMES / 2, PIXELS // 2"
CONTAINERS = "D, E, ITEMS, OTHERS; D, D, ITEMS, ITEMS; TURNED, D, OTHERS, ITEMS"


def calls(containers):
    return st.tuples(one_of(ARRAYS), SCALARS, one_of(HOSTS), one_of(containers)).map(", ".join)


def twins_of(lines, **options):
    note(body := "\n".join(lines))
    return Twins(MODULE.format(body=textwrap.indent(body, " " * 12)), **options)


@pytest.mark.slow
@seeded(3)
@given(
    st.lists(st.sampled_from(STRAIGHT), min_size=3, max_size=7),
    st.tuples(one_of(ARRAYS), one_of(CONTAINERS)),
    st.lists(st.tuples(SCALARS, one_of(HOSTS)), min_size=7, max_size=7),
)
def test_straight_code_compiles_and_then_takes_any_numbers(lines, objects, history):
    """Each number that it keeps may be a constant at first, until a call has changed it."""
    twins, (arrays, containers) = twins_of(lines), objects
    with Events() as events:
        counts = [twins.calls(f"{arrays}, {n}, {hosts}, {containers}") for n, hosts in history]
    assert 1 <= events.compiles("program") <= counts[-1] <= 3, specjit.explain(twins.f)


@pytest.mark.slow
@seeded(4)
@given(
    blocks(CONDITIONS, [*map(escaped, STRAIGHT)], HEADS[:3], depth=1),
    st.lists(calls(CONTAINERS), min_size=5, max_size=5),
)
def test_code_with_branches_compiles(lines, history):
    assert twins_of(lines).calls(*history) <= len(history)


@pytest.mark.falls_back
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"maxsize": 1, "persist": True}], ids=str)
@seeded(7)
@given(
    st.lists(
        blocks(CONDITIONS, [*map(escaped, STRAIGHT + OTHERS * 2)], HEADS), min_size=2, max_size=2
    ),
    st.lists(calls(f"{CONTAINERS}; TABLE, E, ITEMS, OTHERS"), min_size=3, max_size=4),
)
def test_any_code_leaves_what_the_plain_call_leaves(options, parts, history):
    twins = twins_of([line for lines in parts for line in lines], **options)
    with warnings.catch_warnings(action="ignore"):
        for arguments in history * 2:
            twins.call(arguments, raises=None)


@pytest.mark.falls_back
@pytest.mark.slow
@seeded(6)
@given(
    st.lists(
        blocks(CONDITIONS, [*map(escaped, STRAIGHT + OTHERS + HOST * 5)], HEADS),
        min_size=2,
        max_size=2,
    ),
    st.lists(calls(CONTAINERS), min_size=2, max_size=3),
)
def test_host_lines_run_once_and_in_order_between_compiled_stretches(parts, history):
    twins = twins_of(["x = noisy(x)", *(line for lines in parts for line in lines)])
    with warnings.catch_warnings(action="ignore"):
        for arguments in history * 2:
            twins.call(arguments, raises=None)
    assert specjit.stats(twins.f).compiles, specjit.explain(twins.f)
