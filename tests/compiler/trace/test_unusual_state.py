"""State in places that are easy to overlook, and numbers that pass through other people's code."""

import pytest
from twins import Twins

import specjit

pytestmark = pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
DECORATED = """
import specjit
def count(x):
    count.calls += 1
    count.last = x * 2
    return x * count.calls
count = specjit.specialize(count) if IS_OURS else count
count.calls = 0
"""
NODE = """
import dataclasses
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    w: object
    def __post_init__(self):
        self.calls, self.log = 0, []
S = Node(X)
"""


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("def program(x, own={'n': 0}): own['n'] += 1; return x * own['n']", "X"),
        (
            "import types; S = types.SimpleNamespace(inner=types.SimpleNamespace(n=0))\n"
            "def program(s, x): s.inner.n += 1; return x * s.inner.n if x[0] > 0 else x",
            "S, X",
        ),
        (
            "D = {'w': X, 'steps': 0}\ndef program(x): D['steps'] += 1; D['w'] = x * 2",
            "X",
        ),
        (
            "def make(n=0):\n"
            "    def tick(): nonlocal n; n += 1\n"
            "    return lambda x: tick() or x * n\n"
            "program = make()",
            "X",
        ),
        (
            "class Counter:\n    def step(self, x): self.n += 1\n"
            "C = Counter(); C.n = 0\ndef program(x): C.step(x)",
            "X",
        ),
        ("RATE = 1.0\ndef program(x): global RATE; RATE *= 0.5", "X"),
        ("H = collections.defaultdict(list)\ndef program(x): H['a'].append(x)", "X"),
        (NODE + "D = {}\ndef program(x): D['a'] = S; D['a'].w = x", "X"),
        ("def program(a, x): y = a * 2; y += x; return y", "np.ones(3), X"),
        ("def program(t): return jnp.asarray(t, jnp.float32)", "np.array([1_700_000_000_000])"),
        ("def program(a): return a.astype(jnp.bfloat16) * X", "np.ones(3)"),
        ("def program(x, mask): return x[mask].sum()", "X, np.array([True, False, True])"),
        ("def program(t, dt): return jnp.zeros(int(jnp.asarray(t) / dt))", "1.0, 0.001"),
        ("def program(x, m): return x * m.filled().sum()", "X, np.ma.array([1, 2], mask=[0, 1])"),
    ],
)
def test_it_compiles(source, arguments):
    assert Twins(source).calls(*[arguments] * 5) <= 2


def test_the_attributes_of_a_specialized_function():
    twins = Twins("def program(x): return x")
    for namespace in twins.ours, twins.theirs:
        exec(DECORATED, namespace := {**namespace, "IS_OURS": namespace is twins.ours})
        count, x = namespace["count"], namespace["X"]
        assert [count(x + n)[0] for n in range(4)] == [1, 4, 9, 16]
        assert (count.calls, count.last.tolist()) == (4, [8, 10, 12])
        assert not namespace["IS_OURS"] or specjit.stats(count).hits == 3


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (NODE + "def program(s, x): s.calls += 1; return x * s.calls", "S, X"),
        (NODE + "def program(s, x): s.log.append(1); return x * len(s.log)", "S, X"),
        (
            "import contextvars; V = contextvars.ContextVar('v', default=0)\n"
            "def program(x): V.set(V.get() + 1); return x * V.get()",
            "X",
        ),
        (
            "import array; A = array.array('d')\n"
            "def program(x): A.append(1); return x * float(x[0]) * len(A)",
            "X",
        ),
        (
            "import types; S = types.SimpleNamespace(k=0)\n"
            "def program(s, x): s.k += 1; return x[: s.k]",
            "S, X",
        ),
        ("D = {'n': 0}\ndef program(d, x): d['n'] += len(x[x > 1])", "D, X"),
        (
            "import types; S = types.SimpleNamespace(n=0)\ndef program(s): s.n += 1; return X",
            "S",
        ),
        ("D = {'name': 'a', 'w': X}\ndef program(d): d['w'] = d['w'] + 1", "D"),
        pytest.param(
            "import pandas; F = pandas.DataFrame({'a': [0.0]})\n"
            "def program(x): F.loc[0, 'a'] += 1; return x * F['a'].sum()",
            "X",
            marks=pytest.mark.libraries,
        ),
    ],
)
def test_what_no_program_can_repeat_happens_once_a_call(source, arguments):
    twins = Twins(source, ignore=["s.n", "d['name']"])
    for _ in range(6):
        twins.call(arguments)
    assert specjit.stats(twins.f).fallbacks >= 3


def test_a_library_that_converts_real_numbers_takes_its_way_for_tracers():
    rate = "optax.warmup_cosine_decay_schedule(0.0, 1.0, 2, 9)(step)"
    twins = Twins(f"import optax\ndef program(x, step): return x * {rate}")
    assert twins.calls(*(f"X, {step}" for step in range(5))) == 1


def test_an_attribute_of_a_librarys_object_that_is_set_once_can_be_changed_later():
    twins = Twins("""
        import textwrap
        W = textwrap.TextWrapper(width=0)
        def program(x):
            if not W.tabsize % 2:
                W.width, W.tabsize = 3, 1
            return x * W.width
    """)
    twins.calls("X", "X")
    twins.run("W.width = 7")
    assert twins.calls("X", "X") == 3  # The trace that changed it is not used again.
