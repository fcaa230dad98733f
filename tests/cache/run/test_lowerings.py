"""What is traced in every run, as an eager operation is, is loaded without being lowered."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import Events

import specjit
from specjit._ground.observe import costs

x = np.arange(6, dtype="float32")


@pytest.fixture(autouse=True)
def directory(tmp_path, isolated):
    specjit.set_cache_dir(tmp_path / "cache")
    yield tmp_path / "cache"
    specjit.disable()


def run(program):
    jax.clear_caches()
    with Events() as events:
        leaves = jax.tree.leaves(program())
    return [(repr(each), each.sharding, each.committed) for each in leaves], events.lowerings()


def scan(scale, table=x):
    def step(total, item):
        return total * scale + jax.nn.relu(item) @ table, total

    return jax.lax.scan(step, 0.0, np.outer(x, x))


def under(setting, program):
    with setting:
        return program()


def placed(spec):
    return jax.device_put(np.ones((4, 4)), NamedSharding(Mesh(jax.devices(), "d"), spec)) * 2


@pytest.mark.parametrize(
    "programs",
    [
        [lambda: jnp.cumsum(x), lambda: jnp.cumsum(x.astype("int32")), lambda: jnp.cumsum(x[1:])],
        [lambda: jnp.asarray(2.0) * 3, lambda: jnp.float32(2) * 3, lambda: jnp.sort(-x)],
        [lambda: jnp.linalg.eigh(np.diag(x)), lambda: jnp.interp(x, x, -x)],
        [lambda: scan(0.5), lambda: scan(0.25), lambda: scan(-0.0), lambda: scan(0.5, x + 1)],
        [lambda n=n: jax.grad(jax.jit(lambda y: (jnp.sin(y) * (x + n)).sum()))(x) for n in (1, 2)],
        [lambda n=n: jax.vmap(jax.jit(lambda y: y**n))(x) for n in (2, 3)],
        [lambda n=n: jax.jit(lambda y: y * n * (time.time() > 0))(x) for n in (2, 3)],
        [
            lambda on=on: under(
                jax.threefry_partitionable(on), lambda: jax.random.normal(jax.random.key(0), (5,))
            )
            for on in (True, False)
        ],
        pytest.param(
            [
                *(lambda spec=spec: placed(PartitionSpec(*spec)) for spec in (["d"], [None, "d"])),
                lambda: jax.device_put(x, jax.devices()[1]) * 2,
                lambda: jax.device_put(x, jax.devices()[2]) * 2,
                lambda: under(jax.default_device(jax.devices()[3]), lambda: jnp.sin(x)),
                lambda: jnp.sin(x),
            ],
            marks=pytest.mark.cpu,
        ),
    ],
)
def test_each_of_several_alike_gets_its_own_program(programs):
    expected = [run(program)[0] for program in programs]
    specjit.enable()
    assert [run(program)[0] for program in programs] == expected
    assert [run(program) for program in programs] == [(each, 0) for each in expected]


def test_a_callback_and_a_rule_of_the_users_are_lowered_each_time():
    scaled, counter = Primitive("scaled"), itertools.count(1)
    scaled.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(scaled, mlir.lower_fun(lambda y: y * next(counter), False))
    specjit.enable()
    for n in 1, 2:
        jax.clear_caches()
        assert jax.lax.map(scaled.bind, x)[1] == n
        assert jax.lax.map(lambda y: jax.pure_callback(lambda y: y * n, y, y), x)[1] == n


def test_they_stay_within_the_limit_and_are_signed(directory, monkeypatch):
    specjit.enable()
    assert run(lambda: jnp.cumsum(x))[1] and not run(lambda: jnp.cumsum(x))[1]
    with monkeypatch.context() as signed:
        signed.setenv("SPECJIT_CACHE_KEY", "secret")
        assert run(lambda: jnp.cumsum(x))[1]
    for path in directory.glob("jax/*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert run(lambda: jnp.cumsum(x))[1] and not run(lambda: jnp.cumsum(x))[1]
    specjit.set_cache_dir(directory, max_size=40_000)
    for n in range(20):
        jnp.ones(n + 20)
    assert 0 < sum(path.stat().st_size for path in directory.glob("jax/*")) <= 40_000
    specjit.disable()
    assert run(lambda: jnp.ones(39))[1]


def test_ahead_of_time_compiles_go_through_jaxs_cache():
    hits = []
    jax.monitoring.register_event_listener(listener := lambda event, **_: hits.append(event))
    specjit.enable()
    for _ in range(2):
        run(lambda: jax.jit(jnp.cumsum).lower(x).compile()(x))
    jax.monitoring.unregister_event_listener(listener)
    assert hits.count("/jax/compilation_cache/cache_hits") == 1


def test_a_trace_outside_any_jit_is_counted_and_explained():
    specjit.enable()
    scan(0.5)
    traces = [span for span in costs.spans if span.function.name == "step"]
    assert traces and {span.kind for span in traces} == {"trace"}
    assert "outside any jit\n            Put jax.jit around" in costs.summary(costs.spans)
