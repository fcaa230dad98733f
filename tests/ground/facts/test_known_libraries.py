"""Each cache that is left out of the facts exists, and changes nothing that a trace computes."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import check

import specjit
from specjit._ground.facts import hazards
from specjit._ground.facts.library_reads import CACHES, LibraryReads, find

pytestmark = pytest.mark.libraries
x, key = jnp.ones((2, 3)), jax.random.key(0)


def with_concurrent():
    from concurrent.futures import ThreadPoolExecutor

    return lambda x: x * ThreadPoolExecutor(1).submit(abs, -2).result()


def with_chex():
    import chex

    @chex.dataclass
    class Pair:
        first: jax.Array

    return lambda x: Pair(first=x).first


def with_omegaconf():
    from omegaconf import OmegaConf, grammar_parser

    vars(grammar_parser._grammar_cache).clear()  # So that the trace makes a parser.
    config = OmegaConf.create({"rate": 2.0, "same": "${rate}"})
    return lambda x: x * config.same


def with_einops():
    import einops

    return lambda x: einops.rearrange(x, "a b -> b a")


def with_equinox():
    import equinox as eqx

    class Net(eqx.Module):
        scale: jax.Array

        def __call__(self, x):
            return x * self.scale

    return lambda x: eqx.filter_vmap(Net(x[0]))(x)


def with_flax():
    import flax.linen as nn
    from flax import nnx, serialization

    class Unrelated(nnx.Module):
        pass

    def plain(x):
        variables = nn.Dense(2).init(key, x)
        variables = serialization.from_state_dict(variables, serialization.to_state_dict(variables))
        model = nnx.merge(*nnx.split({"layers": [nnx.Linear(2, 2, rngs=nnx.Rngs(0))]}))
        return model["layers"][0](nn.Dense(2).apply(variables, x))

    return plain


def with_gin():
    import gin

    with gin.config.interactive_mode():
        return gin.configurable("scaled")(lambda x, rate=2.0: x * rate)


def with_haiku():
    import haiku as hk

    net = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(2)(x)))
    params = net.init(key, x)
    return lambda x: net.apply(params, x)


def with_jaxtyping():
    from jaxtyping import PyTree

    return lambda x: x * (PyTree[int] is not None)


@pytest.mark.parametrize("name", sorted(CACHES))
def test_a_known_cache(name, monkeypatch):
    make = globals()[f"with_{name.partition('.')[0]}"]
    plain, met = make(), []
    assert (cache := find(name)) is not None
    is_cache = LibraryReads.is_cache
    spy = lambda self, value: met.append(value) or is_cache(self, value)
    monkeypatch.setattr(LibraryReads, "is_cache", spy)
    persist = make is not with_concurrent  # A trace that starts a thread is never skipped.
    (f := specjit.specialize(plain, persist=persist))(x)
    before = check(f, x)
    assert any(value is cache for value in met)
    make()(jnp.ones((3, 3)))  # Other work fills it further.
    np.testing.assert_array_equal(check(f, x), before)
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (1, 0)
    assert ("stored for later runs; " in specjit.explain(f)) == persist


@pytest.mark.parametrize(
    ("name", "is_pure"),
    [
        ("math:sqrt", True),
        ("numpy:sin", True),
        ("scipy.special:gamma", True),
        ("optree._C:flatten", True),
        ("pandas.api.types:is_scalar", True),
        ("os:getcwd", False),
        ("mmap:mmap", False),
        ("sqlite3:connect", False),
        ("h5py.h5f:open", False),
        ("h5py.h5f:FileID", False),
        ("msgpack._cmsgpack:Packer", False),
    ],
)
def test_native_code_is_pure_only_if_it_is_listed(name, is_pure):
    module, attribute = name.split(":")
    value = getattr(importlib.import_module(module), attribute)
    assert (hazards.hazard_of(value) is None) == is_pure


HIDDEN = """
    import json, sys, gin, h5py, jax, specjit
    value = float(sys.argv[1])
    with h5py.File("stats.h5", "w") as file:
        file["std"] = [value]
    @gin.configurable
    def configured(x, rate=0.0): return x * rate
    gin.parse_config(f"configured.rate = {value}")
    def from_file(x):
        with h5py.File("stats.h5") as file:
            return x * file["std"][0]
    specjit.enable()
    results = [float(jax.jit(f)(1.0)) for f in (from_file, lambda x: configured(x))]
    print(json.dumps([results, specjit.explain()]))
"""


def test_an_hdf5_file_and_a_gin_binding(project):
    project.write("main.py", HIDDEN)
    assert project.run("main.py", 2)[0] == [2, 2]
    results, explained = project.run("main.py", 3)
    assert results == [3, 3]
    assert "not known to be pure (h5py." in explained
    assert "loaded from the store" in project.run("main.py", 3)[1]
