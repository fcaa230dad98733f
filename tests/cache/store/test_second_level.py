"""When the facts miss, the lowered program is looked up by its hash."""

import shutil
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import assert_same, check

import specjit
from specjit import CacheWarning, specialize
from specjit._cache.store import entries

x = jnp.arange(4, dtype="float32")


@pytest.fixture(autouse=True)
def directory(tmp_path, isolated):
    specjit.set_cache_dir(tmp_path / "cache")
    return tmp_path / "cache"


def costs(events, plain, *arguments, **options):
    """How many traces and compiles a new process would make, as JAX counts them."""
    jax.clear_caches()
    name = plain.__name__
    traces, compiles = events.traces(name), events.compiles(name)
    check(specialize(plain, persist=True, **options), *arguments or [x])
    return int(events.traces(name) > traces), events.compiles(name) - compiles


def edited(body):
    namespace = {}
    exec(f"def f(x): {body}", globals(), namespace)
    return namespace["f"]


def test_an_edit_that_keeps_the_program_costs_one_trace(events):
    first, second = edited("return jnp.sort(x) * 2"), edited("y = jnp.sort(x); return y * 2")
    assert [costs(events, f) for f in (first, second, second)] == [(1, 1), (1, 0), (0, 0)]
    assert costs(events, edited("return jnp.sort(x) * 3")) == (1, 1)


def test_it_holds_for_each_guarded_path(events):
    first = edited("return x * 2 if x[1] > 0 else x")
    second = edited("y = x[1] > 0; return x * 2 if y else x")
    for f, expected in (first, (1, 1)), (second, (1, 0)), (second, (0, 0)):
        assert [costs(events, f, x), costs(events, f, -x)] == [expected] * 2


@pytest.mark.parametrize("size", [1, 4, 100_000])
def test_what_reads_a_file_is_stored_and_follows_the_file(events, tmp_path, size):
    def f(x):
        return x + jnp.asarray(np.load(tmp_path / "table.npy"))[x.astype(int) + size // 2]

    table = np.zeros(size, "float32")
    np.save(tmp_path / "table.npy", table)
    with pytest.warns(CacheWarning, match="traced in every process.*opens a file"):
        assert [costs(events, f, auto=False) for _ in range(2)] == [(1, 1), (1, 0)]
        table[size // 2] = 7
        np.save(tmp_path / "table.npy", table)
        assert costs(events, f, auto=False)[0] == 1


def test_callbacks_trees_and_literals_come_from_the_trace(events):
    seen = []

    def make(tag, factor):
        def f(x):
            time.time()
            jax.debug.callback(lambda _: seen.append(tag), x)
            y = jax.pure_callback(
                lambda v: np.asarray(v) * factor, jax.ShapeDtypeStruct((4,), "float32"), x
            )
            return y, tag

        return specialize(f, persist=True, auto=False)

    with warnings.catch_warnings(action="ignore"):
        results = [jax.block_until_ready(make(*given)(x)) for given in [("a", 2), ("b", 3)]]
    jax.effects_barrier()
    assert_same(results, [(x * 2, "a"), (x * 3, "b")])
    assert (seen, events.compiles("f")) == (["a", "b"], 1)
    tree, other = edited("return (x + 1,)"), edited("return [x + 1]")
    assert [costs(events, tree), costs(events, other)] == [(1, 1), (1, 0)]


@pytest.mark.cpu
def test_devices_and_their_order_are_told_apart(directory):
    for order in [0, 1], [1, 0], [2, 3], [1, 0]:
        mesh = Mesh(np.array(jax.devices())[order], "d")
        argument = jax.device_put(x, NamedSharding(mesh, PartitionSpec("d")))
        shutil.rmtree(directory / "index", ignore_errors=True)
        jax.clear_caches()
        result = check(f := specialize(edited("return jnp.cumsum(x)"), persist=True), argument)
        assert list(result.sharding.mesh.devices) == list(mesh.devices)
    assert "machine code loaded" in specjit.explain(f)


def test_a_hit_is_a_load_in_the_statistics():
    for body in "return x * 2", "y = x * 2; return y":
        (f := specialize(edited(body), persist=True))(x)
    assert (specjit.stats(f).compiles, specjit.stats(f).disk_hits) == (0, 1)


def test_with_a_key_only_what_it_signed_under_that_name_is_used(events, directory, monkeypatch):
    honest, forged = edited("return x * 2"), edited("return x * 3")
    monkeypatch.setenv("SPECJIT_CACHE_KEY", "team secret\n")
    assert [costs(events, honest), costs(events, honest)] == [(1, 1), (0, 0)]
    (victim,) = directory.glob("*.sjx")
    costs(events, forged)
    (other,) = set(directory.glob("*.sjx")) - {victim}
    header, code = entries.decode(other.name, other.read_bytes())
    with monkeypatch.context() as attacker:
        attacker.setenv("SPECJIT_CACHE_KEY", "a guess")
        assert costs(events, honest) == (1, 1)
        signed_wrongly = entries.encode(victim.name, header, code)
        attacker.delenv("SPECJIT_CACHE_KEY")
        unsigned = entries.encode(victim.name, header, code)
    for data in other.read_bytes(), signed_wrongly, unsigned:
        victim.write_bytes(data)
        with monkeypatch.context() as strict, pytest.raises(OSError):
            strict.delattr(entries.msgpack, "unpackb")
            entries.decode(victim.name, data)
        assert [costs(events, honest), costs(events, honest)] == [(1, 1), (0, 0)]
