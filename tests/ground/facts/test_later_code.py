"""Code that runs after the trace, and changes that come while XLA compiles."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from support import assert_same

import specjit
from specjit import specialize

x = jnp.arange(1.0, 5.0)
RATE = 2.0


def per_shard(x):
    return x * RATE


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*custom_partitioning rules run only while XLA compiles")
@pytest.mark.parametrize("persist", [False, True])
def test_custom_partitioning_ops_share_no_program(persist, monkeypatch):
    @functools.partial(custom_partitioning, static_argnums=(1,))
    def scale(x, k):
        return x

    def partition(k, mesh, arguments, result):
        sharding = arguments[0].sharding
        return mesh, lambda x: per_shard(x) * k, sharding, (sharding,)

    scale.def_partition(partition=partition, sharding_rule="i -> i")
    rows = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")))
    f = specialize(lambda x, k: scale(x, k), static="k", persist=persist)
    for rate, k in (2.0, 1), (2.0, 5), (3.0, 5), (2.0, 1):
        monkeypatch.setitem(globals(), "RATE", rate)
        assert_same([f(rows, k), f(rows, k)], [x * rate * k] * 2)
    assert (specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (3, 0)


def test_the_rule_of_a_primitive_may_read_an_array_that_changes():
    class Holder:
        pass

    holder, primitive = Holder(), Primitive("scaled")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x * holder.rate, False))
    f = specialize(lambda x: primitive.bind(x) + holder.rate)
    for rate in range(1, 5):
        holder.rate = jnp.full(4, rate, "float32")
        assert_same([f(x), f(x)], [x * rate + rate] * 2)
    assert specjit.stats(f).fallbacks == 0


@pytest.mark.parametrize("make", [list, np.float32])
@pytest.mark.parametrize("moment", ["jaxpr_to_mlir_module_duration", "backend_compile_duration"])
@pytest.mark.filterwarnings("ignore:.*changed (while|after) it was")
def test_another_thread_changes_a_table_after_the_trace(make, moment):
    table = make([2.0] * 100)

    def plain(x):
        return (x[0] * jnp.asarray(table)).sum()

    def change(event, seconds, fun_name="", **_):
        if event.endswith(moment) and fun_name == "jit(plain)":
            (other := threading.Thread(target=table.__setitem__, args=(0, 5.0))).start()
            other.join()

    jax.monitoring.register_event_duration_secs_listener(change)
    try:
        (f := specialize(plain, persist=True))(x)
    finally:
        jax.monitoring.unregister_event_duration_listener(change)
    assert table[0] == 5
    for table[0] in 5.0, 2.0:
        assert f(x) == plain(x)
    for table[0] in 5.0, 2.0:
        jax.clear_caches()  # So that only the store has programs.
        assert specialize(plain, persist=True)(x) == plain(x)
