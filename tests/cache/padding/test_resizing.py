"""Padding and trimming go through the host until a length is common, then use the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import specjit
from specjit._compiler.shapes import resizing

pytestmark = pytest.mark.cpu
TRIPS = resizing.TRIPS_BEFORE_COMPILING
WAYS = {
    "dynamic": {"dynamic": {"x": 0}},
    "bucket": {"buckets": specjit.Bucket({"x": 0}, out_axes=0, fill=1)},
}


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(resizing, "TRIPS_BEFORE_COMPILING_ON_CPU", TRIPS)
    resizing._routes.clear()


@pytest.fixture
def host_trips(monkeypatch):
    trips, real = [], resizing._resize_numpy
    monkeypatch.setattr(resizing, "_resize_numpy", lambda *args: trips.append(0) or real(*args))
    return trips


@pytest.mark.parametrize("way", WAYS)
def test_a_length_that_keeps_coming_back_moves_to_the_device(way, events, host_trips):
    f = specjit.specialize(lambda x: x * 2, **WAYS[way])
    x, rare = jax.device_put(np.arange(5.0)), jax.device_put(np.arange(6.0))
    for _ in range(TRIPS - 1):
        f(x), f(rare)
    assert not events.compiles("resize")
    f(x), f(x)
    assert events.compiles("resize") == 2
    host_trips.clear()
    with specjit.no_compiles():
        assert f(x).tolist() == [0, 2, 4, 6, 8] and not host_trips
        for _ in range(2 * TRIPS):
            assert f(rare).tolist() == [0, 2, 4, 6, 8, 10]
    assert events.compiles("resize") == 2 and host_trips
    f(rare)
    assert events.compiles("resize") == 4


def on_mesh(kind, spec):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    return jax.device_put(np.ones((6, 4), np.float32), NamedSharding(mesh, spec))


ARRAYS = {
    "uncommitted": lambda: jnp.ones((6, 4), jnp.bfloat16),
    "weak": lambda: jnp.full((6, 4), 2.0),
    "bool": lambda: jnp.zeros((6, 4), bool),
    "another device": lambda: jax.device_put(np.ones((6, 4), np.int8), jax.devices()[1]),
    "split rows": lambda: on_mesh(AxisType.Auto, P("d")),
    "explicit rows": lambda: on_mesh(AxisType.Explicit, P("d")),
    "explicit columns": lambda: on_mesh(AxisType.Explicit, P(None, "d")),
}


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("length", [8, 5])
def test_the_device_gives_what_the_host_gives(name, length, host_trips):
    x = ARRAYS[name]()
    first, *_, last = (resizing.resize(x, (length, 4), 1) for _ in range(TRIPS + 2))
    assert len(host_trips) == TRIPS
    np.testing.assert_array_equal(last, first, strict=True)
    assert (last.aval, last.committed) == (first.aval, first.committed)
    assert last.sharding == first.sharding


def test_the_device_path_works_under_grad_and_inside_a_mesh():
    f = specjit.specialize(lambda x: x * x.mean(), dynamic={"x": 0})
    x = jnp.arange(5.0)
    for _ in range(TRIPS + 2):
        np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(x), np.full(5, 4), rtol=1e-6)
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        for _ in range(TRIPS + 2):
            assert resizing.resize(x, (3,)).tolist() == [0, 1, 2]
