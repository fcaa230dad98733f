import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import gc
import io
import pathlib
import re
import struct
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjit
from specjit._ground.objects.literals import freeze


@dataclasses.dataclass
class Box:
    value: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


Pair = collections.namedtuple("Pair", "a b")
Colour = enum.IntEnum("Colour", "RED GREEN")

atoms = st.sampled_from([0, 1, 0.0, -0.0, 1.0, float("nan"), True, False, None, "", "1", b"1", 1j])
atoms |= st.sampled_from([np.float32(1), np.int32(1), np.zeros(2), np.zeros((1, 2)), Colour.RED])
literals = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(st.sampled_from([1, 1.0, "a", "("]), inner, max_size=2),
        st.builds(Box, inner),
        st.builds(Slotted, inner),
        st.builds(Pair, inner, inner),
        st.builds(slice, inner),
    ),
    max_leaves=4,
)


def observe(value):
    """All that a function could learn about a value, written independently of the walker."""
    if isinstance(value, list | tuple):
        return type(value), [observe(item) for item in value]
    if isinstance(value, dict):
        return dict, [observe(item) for item in value.items()]
    if isinstance(value, Box | Slotted | slice):
        return type(value), observe(value.stop if isinstance(value, slice) else value.value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return type(value), struct.pack("d", value) if isinstance(value, float) else repr(value)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(literals, min_size=2, max_size=12))
def test_only_indistinguishable_literals_share_a_key(values):
    observed_by_key = {}
    for value in values:
        assert observed_by_key.setdefault(freeze(value), observe(value)) == observe(value)
        assert freeze(copy.deepcopy(value)) == freeze(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {n},
        lambda n: frozenset([n]),
        lambda n: collections.OrderedDict(a=n),
        lambda n: collections.defaultdict(list, a=n),
        lambda n: collections.deque([n]),
        lambda n: types.SimpleNamespace(a=n),
        lambda n: types.MappingProxyType({"a": n}),
        lambda n: bytearray([n]),
        lambda n: range(n),
        lambda n: decimal.Decimal(n),
        lambda n: fractions.Fraction(1, n),
        lambda n: datetime.date(2000, 1, n),
        lambda n: pathlib.Path(str(n)),
        lambda n: re.compile("a" * n),
        lambda n: np.array(["a" * n]),
        lambda n: np.array([[n], None], dtype=object),
        lambda n: np.ma.array([1, 2], mask=[n == 1, False]),
        lambda n: np.random.default_rng(n),
        lambda n: np.dtype(f"i{n}"),
        lambda n: functools.partial(jnp.sum, axis=n),
        lambda n: lambda x: x + n,
        lambda n: lambda x, n=n: x + n,
        lambda n: Box(n).__eq__,
        lambda n: [jnp.sin, jnp.cos][n - 1],
        lambda n: [np.sin, np.cos][n - 1],
        lambda n: [jnp.float16, jnp.float32][n - 1],
        lambda n: jax.sharding.PartitionSpec("ab"[n - 1]),
        lambda n: jax.tree.structure([0] * n),
    ],
)
def test_kinds_are_keyed_by_value(make):
    assert freeze(make(1)) == freeze(make(1)) != freeze(make(2))


def test_sentinels_are_keyed_by_identity():
    class Sentinel:
        pass

    for make in object, Sentinel:
        first, second = make(), make()
        assert freeze(first) == freeze(first) != freeze(second)


def test_a_key_keeps_nothing_alive_and_is_never_reissued():
    keys = set()
    for _ in range(20):
        box = Box(jnp.ones(2))
        keys.add(freeze(box))
        references = weakref.ref(box), weakref.ref(box.value)
        del box
        gc.collect(0)
        assert [reference() for reference in references] == [None, None]
    assert len(keys) == 20


def nested(depth, width=1):
    value = ()
    for _ in range(depth):
        value = (value,) * width
    return value


def test_cycles_and_inert_attributes_are_accepted():
    box = Box([threading.Lock()])
    box.value.append(box)
    assert freeze(box) == freeze(box)
    assert freeze(nested(100)) != freeze(nested(99))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [(i for i in ())], r"config\[0\] is a generator"),
        (lambda: iter([]), "config is a list_iterator"),
        (lambda: nested(5000), "nested more than 100"),
        (lambda: nested(60, width=2), "more than 100,000 items"),
        (lambda: [Box(i) for i in range(60_000)], "more than 100,000 items"),
        (lambda: np.zeros(5 << 30, "i1"), "more than 4 GiB"),  # No page of it is touched.
    ],
)
def test_what_cannot_be_keyed_runs_eagerly_and_is_named(make, message):
    def plain(x, config):
        return x + (config is None)

    function = specjit.specialize(plain, static="config")
    with pytest.warns(specjit.FallbackWarning, match=f"{message}.*Pass only"):
        assert [function(1.0, config) for config in (None, make(), None, make())] == [2, 1, 2, 1]
    with pytest.raises(specjit.SpecjitError, match=f"{message}.*Pass only"):
        specjit.specialize(plain, static="config", fallback=False)(1.0, make())


def test_a_bad_dynamic_argument_is_refused_by_name():
    function, cycle = specjit.specialize(lambda tree: 0, fallback=False), []
    cycle.append(cycle)
    with pytest.raises(specjit.SpecjitError, match="argument tree contains itself"):
        function(cycle)
    for _ in range(4):
        with pytest.raises(specjit.SpecjitError, match=r"tree\['a'\]"):
            function({"a": io.StringIO()})
        function([1.0])
