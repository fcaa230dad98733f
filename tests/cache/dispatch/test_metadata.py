"""Tree metadata keeps its type, though JAX compares it with `==`."""

import collections
import dataclasses
import enum
import sys
from fractions import Fraction
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, struct
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from support import compiles

import specjit
from specjit import specialize

x = jnp.arange(1.0, 4.0)
Level = enum.IntEnum("Level", "LOW")
Pair = collections.namedtuple("Pair", "first second")
EQUAL = [
    [1, 1.0, True, Fraction(1), Level.LOW],
    [0.0, -0.0, 0, False],
    [("a", (1, 2)), ("a", (1.0, 2)), ("a", (True, 2)), ("a", (1, 2.0))],
]


@jax.tree_util.register_pytree_node_class
class Custom:
    def __init__(self, x, n):
        self.x, self.box, self.decoy = x, [n], 1

    def tree_flatten(self):
        return (self.x,), ("n", self.box[0])

    @classmethod
    def tree_unflatten(cls, metadata, children):
        return cls(*children, metadata[1])


@struct.dataclass
class Struct:
    x: Any
    n: Any = struct.field(pytree_node=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    n: Any


class Equinox(eqx.Module):
    x: Any
    decoy: int = eqx.field(static=True)
    n: Any = eqx.field(static=True)


class Nnx(nnx.Module):
    def __init__(self, x, n):
        self.x, self.n = nnx.Param(x), nnx.static(n)


def only_key(mapping):
    return next(iter(mapping))


TREES = {
    "dict": (lambda n: {n: x}, only_key),
    "nested": (lambda n: {"a": [Pair(x, {n: x})]}, lambda t: only_key(t["a"][0].second)),
    "OrderedDict": (lambda n: collections.OrderedDict({n: x}), only_key),
    "FrozenDict": (lambda n: FrozenDict({"a": {n: x}}), lambda t: only_key(t["a"])),
    "custom": (lambda n: Custom(x, n), lambda t: t.box[0]),
    "struct": (lambda n: Struct(x, n), lambda t: t.n),
    "config": (lambda n: Struct(x, Config(n)), lambda t: t.n.n),
    "static": (lambda n: (x, Config(n)), lambda t: t[1].n),
    "equinox": (lambda n: Equinox([Equinox(x, 1, n)], 1, 1), lambda t: t.x[0].n),
    "nnx": (lambda n: nnx.List([Nnx(x, n)]), lambda t: t[0].n),
    "variable": (lambda n: nnx.Param(x, n=n), lambda t: t.n),
    "beside a variable": (lambda n: (nnx.Param(x), {n: x}), lambda t: only_key(t[1])),
    "state": (lambda n: nnx.State({"a": {n: x}}), lambda t: only_key(t["a"])),
}


@pytest.mark.parametrize("values", EQUAL, ids=str)
@pytest.mark.parametrize("kind", TREES)
def test_equal_numbers_of_other_types_are_other_signatures(kind, values):
    make, read = TREES[kind]
    f = specialize(lambda tree: (repr(read(tree)), tree))
    for value in values * 2:
        tree = make(value)
        for _ in range(18):  # Enough for the reader of NNX modules to take over.
            text, returned = f(tree)
            assert text == repr(read(returned)) == repr(value)
    assert specjit.stats(f).misses == specjit.stats(f).size == len(values)


def test_metadata_that_is_only_passed_on():
    f = specialize(lambda tree: tree)
    for n in 1, 1.0, True, 1:
        assert f(Struct(x, Config(n))).n.n is n
    assert "tree.n: Config -> another Config" in specjit.explain(f)


def test_explain_names_the_field():
    f = specialize(lambda tree, table: tree.x)
    f(Struct(x, 1), {1: x}), f(Struct(x, 1.0), {1: x}), f(Struct(x, 1), {True: x})
    assert "tree.n: 1 -> 1.0" in specjit.explain(f)
    assert "table: the keys [1] -> the keys [True]" in specjit.explain(f)


@pytest.mark.parametrize("options", [{}, {"persist": True}, {"dynamic": {"tree": 0}}], ids=str)
@pytest.mark.parametrize("kind", ["dict", "custom", "equinox"])
def test_on_the_shelf_on_disk_and_padded(kind, options):
    make, read = TREES[kind]
    plain = lambda tree: repr(read(tree))
    for _ in range(2):
        kept = specialize(plain, **options)
        for n in [1, 1.0, True] * 2:
            assert kept(make(n)) == specialize(plain, **options)(make(n)) == repr(n)
        jax.clear_caches()
    assert not options.get("persist") or (compiles(kept), specjit.stats(kept).disk_hits) == (0, 3)


def test_a_shelved_result_gets_the_metadata_of_the_right_argument():
    second = lambda a, b: b
    for _ in range(2):
        assert type(specialize(second)(Struct(x, (abs, 1)), Struct(x, (abs, 1.0))).n[1]) is float


@pytest.mark.parametrize("kind", ["dict", "struct"])
def test_under_a_transformation_and_in_lax(kind):
    make, read = TREES[kind]
    size = lambda tree: x * len(repr(read(tree)))
    f = specialize(size)
    for n in [1, 1.0, True] * 2:
        assert jax.vmap(f)(make(n))[0, 0] == len(repr(n))
        assert specjit.lax.cond(True, size, size, make(n))[0] == len(repr(n))
    assert compiles(f) == compiles(specjit.lax.cond) == 3


def python_calls(function, *arguments):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {str(i): x for i in range(n)},
        lambda n: dict.fromkeys(range(n), x),
        lambda n: TrainState.create(apply_fn=abs, params=[x] * n, tx=optax.adam(0.1)),
        lambda n: eqx.nn.Sequential([eqx.nn.Conv1d(1, 1, 3, key=jax.random.key(0))] * n),
    ],
)
def test_a_hit_on_an_ordinary_tree_calls_no_more_python_than_jit_does(make):
    extra, first = [], lambda tree: jax.tree.leaves(tree)[0]
    for tree in make(2), make(6):
        ours, theirs = specialize(first), jax.jit(first)
        for _ in range(3):
            ours(tree), theirs(tree)
        extra.append(python_calls(ours, tree) - python_calls(theirs, tree))
    assert extra[0] == extra[1]
