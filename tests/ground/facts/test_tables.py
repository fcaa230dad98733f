"""Tables go by their contents at any size, and nothing with hidden state goes by identity."""

import array
import collections
import functools
import gc
import io
import itertools
import sqlite3
import sys
import threading
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from support import assert_same, check
from twins import Twins

import specjit
from specjit import lax, specialize
from specjit._ground.objects import tables

x, N, AT = jnp.arange(1.0, 4.0), 40_000, 5001
quiet = pytest.mark.filterwarnings("ignore::specjit.SlowCheckWarning")


class Box:
    def __init__(self, value):
        self.value = value


def through_a_view():
    (view := np.ones(N)[:]).flags.writeable = False
    return view


def numbered(kind=dict, key=lambda i: i, value=lambda: 1.0):
    return lambda: kind({key(i): value() for i in range(N // 4)})


TABLES = {
    "array": (lambda: np.ones(N, "float32"), "t[AT]", "t[AT] = v"),
    "64 bits": (lambda: np.ones(N), "t[AT]", "t[AT] = v"),
    "bfloat16": (lambda: np.ones(N, jnp.bfloat16), "float(t[AT])", "t[AT] = v"),
    "columns": (lambda: np.ones((200, 200), order="F"), "t[7][9]", "t[7, 9] = v"),
    "strided": (lambda: np.ones(2 * N)[::2], "t[AT]", "t[AT] = v"),
    "dates": (lambda: np.ones(N, "M8[s]"), "int(t[AT].astype(int))", "t[AT] = int(v)"),
    "objects": (lambda: np.ones(N, object), "t[AT]", "t[AT] = int(v)"),
    "read-only view": (through_a_view, "t[AT]", "t.base[AT] = v"),
    "slice": (lambda: np.ones(N), "t[2:5]", "t[3] = v"),
    "list": (lambda: [1.0] * N, "t[AT]", "t[AT] = v"),
    "deque": (lambda: collections.deque([1.0] * N), "t[AT]", "t[AT] = v"),
    "bytearray": (lambda: bytearray([1] * N), "t[AT]", "t[AT] = int(v)"),
    "set": (lambda: set(range(2, N)) - {5}, "1 + (5 in t)", "(t.add if v > 1 else t.discard)(5)"),
    "dict": (numbered(key=str), "t[str(AT)]", "t[str(AT)] = v"),
    "float keys": (numbered(key=float), "t[AT]", "t[AT] = v"),
    "ordered": (numbered(collections.OrderedDict), "t[AT]", "t[AT] = v"),
    "nested": (
        numbered(value=lambda: [(0, {"a": 1.0})]),
        "t[AT][0][1]['a']",
        "t[AT][0][1]['a'] = v",
    ),
    "of objects": (lambda: [Box(1.0) for _ in range(1500)], "t[AT % 99].value", "t[51].value = v"),
    "of arrays": (lambda: [np.ones(3) for _ in range(1500)], "t[AT % 99]", "t[51][:] = v"),
}


@quiet
@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("place", ["global", "argument"])
def test_a_change_in_place_misses_and_going_back_hits(kind, place):
    make, read, write = TABLES[kind]
    names = {"t": make(), "AT": AT}
    if place == "global":
        f, arguments = specialize(eval(f"lambda x: x * ({read})", names)), [x]
    else:
        f = specialize(eval(f"lambda x, box: (lambda t: x * ({read}))(box.value)", names))
        arguments = [x, Box(names["t"])]
    results = []
    for value in "1", "2", "1":
        exec(write, names | {"v": float(value)})
        results.append(check(f, *arguments).tolist())
    assert results[0] == results[2] != results[1]
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (2, 0)


@quiet
@pytest.mark.parametrize("make", [list, lambda items: dict(enumerate(items))])
@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [v]])
def test_equal_items_of_another_type_are_a_change(make, wrap):
    table = make([wrap(1)] * 2000)
    f = specialize(lambda x: x * len(repr(table[AT % 99])))
    for item in 1, 1.0, True, 0.0, -0.0:
        table[51] = wrap(item)
        check(f, x)


@quiet
@pytest.mark.parametrize(
    "call",
    [
        lambda f: specialize(f, persist=True),
        lambda f: specialize(f, dynamic={"x": 0}),
        lambda f: jax.vmap(specialize(f)),
        lambda f: jax.grad(lambda x, inner=specialize(f): inner(x).sum()),  # noqa: B008
        lambda f: specialize(lambda x, inner=specialize(f): inner(x)),  # noqa: B008
        lambda f: specialize(lambda x: f(x) if x.sum() > 0 else x),
        lambda f: lambda x: lax.cond(True, f, f, x),
    ],
)
def test_a_table_with_other_features(call):
    table, words = np.ones(N, "float32"), dict.fromkeys(range(N), 1.0)
    f = call(lambda x: x * table[AT] + x * words[AT])
    before = f(x)
    table[AT], words[AT] = 2, 2.0
    assert_same([f(x), f(x)], [before * 2] * 2)


@quiet
def test_a_large_dict_that_the_trace_adds_to_is_still_followed():
    words = dict.fromkeys(map(str, range(N)), 1.0)
    f = specialize(lambda x, word: x * words.setdefault(word, 3.0) * words[str(AT)])
    for key in str(AT), "new":
        check(f, x, "new")
        words[key] = 2.0
        check(f, x, "new")


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[1:], lambda a: np.frombuffer(bytes(a))])
def test_a_read_only_array_is_neither_copied_nor_compared(view, monkeypatch):
    (owner := np.ones(1 << 18)).flags.writeable = False
    table = view(owner)
    monkeypatch.setattr(tables.Copy, "__init__", None)
    f = specialize(lambda x: x * table[AT])
    check(f, x)
    assert specjit.stats(f).misses == 1


@quiet
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_mapped_file_compiles(tmp_path, mode):
    np.save(tmp_path / "table.npy", np.ones(N))
    table = np.load(tmp_path / "table.npy", mmap_mode=mode)
    check(f := specialize(lambda x: x * table[AT], fallback=False), x)
    if mode == "r+":
        table[AT] = 2
    check(f, x)
    assert specjit.stats(f).misses == len(mode)


@quiet
def test_a_read_only_array_that_is_made_writable_counts_again():
    (table := np.ones(N)).flags.writeable = False
    check(f := specialize(lambda x: x * table[AT]), x)
    table.flags.writeable = True
    table[AT] = 2
    check(f, x)


@quiet
def test_signatures_share_one_copy_and_it_keeps_no_table_alive():
    box = Box(np.full(N + 1, 7.0))
    f, table = specialize(lambda x, box: x * box.value[AT]), weakref.ref(box.value)
    for length in 1, 2, 3:
        check(f, x[:length], box)
    sizes = [each.nbytes for each in gc.get_objects() if type(each) is tables.Copy]
    assert sizes.count(box.value.nbytes) == 1
    del box
    gc.collect()
    assert table() is None


def test_one_warning_names_a_table_that_costs_more_than_the_program():
    box = Box(np.ones((1024, 1024), "float32"))
    little = specialize(lambda x, box: x * box.value[len(x)][0])
    with pytest.warns(specjit.SlowCheckWarning, match=r"box\.value .*read-only NumPy") as caught:
        check(little, x, box), check(little, x[:2], box)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        specialize(lambda x, box: x @ box.value)(jnp.ones((64, 1024)), box)
        box.value.flags.writeable = False
        specialize(little.__wrapped__)(x, box)


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
def test_a_native_object_that_the_trace_fills_in_is_still_followed():
    rates = array.array("d", [2.0, 0.0])

    def plain(x):
        rates[1] = 1.0
        return x * rates[0]

    f = specialize(plain)
    for rates[0] in 2.0, 3.0:
        assert_same([f(x), f(x), f(x)], [x * rates[0]] * 3)
    assert rates[1] == 1 and specjit.stats(f).compiles == 2


@pytest.mark.parametrize("read", [lambda a: a.sum(), lambda a: a.max()])
def test_a_matrix_that_scipy_sorts_in_place_is_still_followed(read):
    def unsorted(scale):
        return scipy.sparse.csr_array(([scale, 2 * scale], [1, 0], [0, 2, 2]), (2, 2))

    held = Box(unsorted(1.0))
    f = specialize(lambda x: x * read(held.value))
    for change in "pass", "held.value.data *= 2", "held.value = unsorted(5.0)":
        exec(change)
        assert_same([f(x), f(x)], [x * read(held.value)] * 2)
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (3, 0)


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("write", ["A *= 2", "A.setdiag(A.diagonal() + 1)", "A.data[0] += 1"])
def test_a_write_to_a_sparse_matrix_happens_once_a_call(layout, write):
    twins = Twins(f"""
import scipy.sparse
A = scipy.sparse.csr_array(([1.0, 2.0], [1, 0], [0, 2, 2]), (2, 2)).asformat("{layout}")
def program(x):
    global A
    {write}
    return x * A.sum()
""")
    for _ in range(3):
        twins.call("X")
    assert specjit.stats(twins.f).fallbacks == 3


class Strict(np.ndarray):
    def tobytes(self):
        raise NotImplementedError


@quiet
@pytest.mark.libraries
def test_a_table_that_holds_a_pybind11_function_is_stored():
    import optree

    table = [optree._C.flatten] + [1.0] * 2000
    check(f := specialize(lambda x: x * table[len(x)], persist=True), x)
    assert "stored for later runs; " in specjit.explain(f)


def test_native_routines_sort_keys_and_array_subclasses_compile():
    table, key = np.arange(3.0).view(Strict), functools.cmp_to_key(lambda a, b: b - a)

    def plain(x):
        return x * table[len(x) - 1] * scipy.linalg.eigh(np.eye(3))[0] * sorted([1, 2], key=key)[0]

    check(specialize(plain, fallback=False), x)


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("pragma user_version = 1")
    return connection


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: itertools.count(1), next, next),
        (lambda: io.StringIO("1"), lambda f: len(f.getvalue()), lambda f: f.write("111")),
        (
            database,
            lambda db: db.execute("pragma user_version").fetchone()[0],
            lambda db: db.execute("pragma user_version = 3"),
        ),
    ],
)
@pytest.mark.parametrize("hold", [lambda it: [it], lambda it: [it] + [0] * 2000])
def test_hidden_state_in_a_closure_is_read_on_each_call(make, read, change, hold):
    holder = hold(make())
    f = specialize(lambda x: x * read(holder[len(x) - 3]))
    with pytest.warns(specjit.FallbackWarning, match=r"holder\[0\] is a .*cannot be read"):
        assert_same(f(x), x)
    change(holder[0])
    assert_same(f(x), x * 3)


def test_what_a_trace_can_only_write_to_still_compiles(tmp_path):
    with open(tmp_path / "log", "w") as log:
        held = types.SimpleNamespace(log=log, lock=threading.Lock())

        def plain(x):
            print("tracing", file=held.log)
            return x * 2 * (not jax.config.jax_enable_x64)

        check(specialize(plain, fallback=False), x)


def test_a_dict_at_the_address_of_a_dead_one_keeps_its_facts():
    def write_and_drop():
        state = {"lr": 0}
        specialize(lambda x: state.update(lr=5) or x)(x)
        return id(state)

    address = write_and_drop()
    gc.collect()
    config = min([{} for _ in range(200_000)], key=lambda fresh: id(fresh) != address)
    config.update(lr=1, traces=0)

    def step(x):
        config["traces"] += 1
        return x * dict(config)["lr"]

    f = specialize(step)
    for config["lr"] in 1, 7:
        assert_same(f(x), x * config["lr"])


@pytest.mark.libraries
@quiet
@pytest.mark.parametrize("rows", [3, 20_000])
@pytest.mark.parametrize(
    ("read", "write"),
    [
        ("t['a'].to_numpy()[:3]", "t.loc[1, 'a'] = 5.0"),
        ("t.a.sum()", "t['a'] *= 2"),
        ("len(t.name[1])", "t.loc[1, 'name'] = 'longer'"),
        ("t.kind.cat.codes[1]", "t.loc[1, 'kind'] = 'y'"),
        ("int(t.n[1] % 7)", "t.loc[1, 'n'] += 1"),
        ("t.when[1].day", "t.loc[1, 'when'] += pd.Timedelta(days=1)"),
        ("t.index[1]", "t.index += 1"),
        ("len(t.columns[0])", "t.columns = ['aa', *t.columns[1:]]"),
        ("t.attrs.get('k', 1)", "t.attrs['k'] = 2"),
        ("t.eval('a * @K')[1]", "K = 3.0"),
        ("getattr(t, 'scale', 1)", "t.scale = 3.0"),
        ("series.iloc[1]", "series.iloc[1] = 5.0"),
    ],
)
def test_pandas_objects_go_by_contents(rows, read, write):
    import pandas as pd

    columns = {
        "a": np.ones(rows),
        "name": ["ab"] * rows,
        "kind": pd.Categorical(["x"] * rows, ["x", "y"]),
        "n": pd.array([2**60, 2**60] + [None] * (rows - 2), "Int64"),
        "when": pd.date_range("2020-01-01", periods=rows, freq="s", tz="UTC"),
    }
    names = vars(sys.modules.setdefault("frames", types.ModuleType("frames")))
    names.update(pd=pd, K=2.0, t=pd.DataFrame(columns), series=pd.Series(np.ones(rows)))
    f = specialize(eval(f"lambda x: x * {read}", names))
    before = check(f, x)
    names["t"] = names["t"].copy()
    check(f, x)
    exec(write, names)
    assert check(f, x).tolist() != before.tolist()
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (2, 0)


@pytest.mark.libraries
def test_the_class_of_a_pandas_accessor():
    import pandas as pd

    @pd.api.extensions.register_dataframe_accessor("geo")
    class Geo:
        radius = 2.0

        def __init__(self, frame):
            pass

    frame = pd.DataFrame({"a": [1.0]})
    f = specialize(lambda x: x * frame.geo.radius)
    for Geo.radius in 2.0, 3.0:
        check(f, x)


@pytest.mark.libraries
def test_a_field_that_a_native_objects_pickle_leaves_out():
    import pywt

    wavelet = pywt.ContinuousWavelet("cmor1.0-1.0")
    f = specialize(lambda x: x * wavelet.center_frequency)
    for wavelet.center_frequency in 2.0, 3.0:
        check(f, x)
