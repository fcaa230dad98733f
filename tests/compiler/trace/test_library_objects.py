"""Objects of libraries that expect no traces: what they hold is followed, and they move on."""

import concurrent.futures
import ctypes
import operator
import threading

import jax
import jax.numpy as jnp
import pytest
from support import assert_same
from twins import Twins

import specjit

pytestmark = pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
heavy = pytest.mark.libraries
URN = "from scipy.stats.sampling import DiscreteGuideTable as Urn\n"
CONFIG = "from omegaconf import OmegaConf\nit = OmegaConf.create({'rate': 1.0, 'n': 0})"
MODEL = """
import pydantic
class Model(pydantic.BaseModel, validate_assignment=True):
    rate: float = 1.0
    n: int = 0
it = Model()"""
PAIR = "class A: pass\na, b = A(), A()\na.rate, b.rate = 1.0, 0.5"
SORTER = "import graphlib\nit = graphlib.TopologicalSorter({n + 1: [n] for n in range(9)})\n"
DATASET = "import h5py, io\nit = h5py.File(io.BytesIO(), 'w').create_dataset('a', data=[1.0])"
WINDOW = "import pandas\nframe = pandas.DataFrame({'a': [1.0, 2.0]})\nit = frame.rolling(2)"


@pytest.mark.parametrize(
    ("source", "body", "is_compiled"),
    [
        (f"{URN}it = Urn([0.1] * 10, random_state=0)", "return x + it.rvs(3)", False),
        (f"{SORTER}it.prepare()", "n, = it.get_ready(); it.done(n); return x * n", True),
        ("it = np.zeros(1)", "it[0] += 0.5; return x + 1", False),
        (
            "import threading\nit = threading.Event()",
            "was = it.is_set(); it.set(); it.clear(); return x + was",
            False,
        ),
        ("import threading\nit = threading.Lock().locked", "return x + it()", False),
        ("import types\nit = types.SimpleNamespace(n=0, k=2)", "it.n += 1; return x * it.k", True),
        pytest.param(
            MODEL, "it.rate *= 0.5; it.n += 1; return x * it.rate + it.n", True, marks=heavy
        ),
        ("it = []", "it.append(0.5); return x + 1", True),
        ("it = []", "it.append({'rate': 0.5}); return x + 1", True),
        (PAIR, "a.__dict__ = b.__dict__; return x * a.rate", False),
        pytest.param(CONFIG, "it.rate *= 0.5; return x * it.rate", True, marks=heavy),
        pytest.param(CONFIG, "it['n'] += 1; return x * it.n", True, marks=heavy),
    ],
)
def test_a_change_happens_once_a_call(source, body, is_compiled):
    twins = Twins(f"{source}\ndef program(x):\n    {body}")
    for _ in range(4):
        twins.call("X")
    assert (specjit.stats(twins.f).fallbacks < 4) == is_compiled, specjit.explain(twins.f)


def test_a_trace_that_changes_a_native_object_is_not_used_again():
    count = ctypes.c_double(0)

    @specjit.specialize
    def f(x):
        count.value += 1
        return x * count.value

    assert [float(f(jnp.ones(()))) for _ in range(3)] == [1, 2, 3]
    assert specjit.stats(f).hits == 0


@pytest.mark.parametrize(
    ("source", "read", "change"),
    [
        (f"{URN}it = None", "it.ppf(0.5)", "it = Urn([1.0 + 20 * (j == N) for j in range(4)])"),
        ("import scipy.sparse\nit = scipy.sparse.dok_array(np.eye(2))", "it[0, 1]", "it[0, 1] = N"),
        pytest.param(WINDOW, "it.sum().iloc[1, 0]", "frame.iloc[0, 0] = N", marks=heavy),
        pytest.param(DATASET, "it[:]", "it[0] = N", marks=heavy),
    ],
)
def test_a_change_between_calls_is_followed(source, read, change):
    twins = Twins(f"{source}\ndef program(x):\n    return x * {read}")
    for n in range(4):
        twins.run(f"N = {n}; {change}")
        twins.call("X")
    if isinstance(twins.ours["it"], dict):
        assert len(twins.ours["it"]) == len(twins.theirs["it"])
    assert specjit.stats(twins.f).fallbacks == (4 if "Urn" in source or source == DATASET else 0)


def test_a_number_under_any_key_becomes_an_input():
    twins = Twins("it = {0.5: 1.0, 1.5: 2.0}\ndef program(x): return x * it[1.5] + len(it)")
    for n in range(5):
        twins.run(f"it[1.5] = {n / 2}")
        assert twins.calls("X") <= 2


def test_what_a_native_descriptor_reads_is_a_fact():
    class Model:
        rate, _rate = property(operator.attrgetter("_rate")), 1.0

    model, x = Model(), jnp.ones(2)
    f = specjit.specialize(lambda x: x * model.rate, fallback=False)
    for model._rate in 2.0, 3.0, 4.0:
        assert_same(f(x), x * model._rate)


def test_a_lock_is_held_on_each_call():
    class Meter:
        lock, count, total = threading.Lock(), 0, jnp.zeros(())

        @specjit.specialize
        def add(self, x):
            with self.lock:
                self.count, self.total = self.count + 1, self.total + x

    meter = Meter()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(meter.add, [jnp.ones(())] * 200))
    assert meter.count == meter.total == 200 and "takes a lock" in specjit.explain(Meter.add)


def test_a_lock_that_only_a_callback_takes_is_no_break():
    lock, seen = threading.Lock(), []

    def note(x):
        with lock:
            seen.append(x)

    f = specjit.specialize(lambda x: jax.debug.callback(note, x) or x + 1)
    assert [f(jnp.ones(())) for _ in range(3)] == [2] * 3
    jax.effects_barrier()
    assert len(seen) == 3 and not specjit.stats(f).fallbacks
