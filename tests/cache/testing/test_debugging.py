import concurrent.futures

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same

import specjit
from specjit import fake_jit, fake_pmap, fake_pmap_and_jit, specialize

x = np.arange(16, dtype="float32").reshape(4, 4)


def is_traced(v):
    return isinstance(v, jax.core.Tracer)


def state():
    return jax.jit, jax.pmap, jax.lax.psum, jax.config.jax_disable_jit


def test_given_a_function():
    assert fake_jit(is_traced, static_argnums=0, maxsize=3) is is_traced
    for fake in fake_pmap, fake_pmap_and_jit:
        assert fake(lambda v: jax.lax.psum(v, "i"), "i", donate_argnums=0)(np.ones(7))[0] == 7
    for call in (
        lambda: fake_jit(abs, static_argnum=0),
        lambda: fake_pmap(abs, in_axis=0),
        lambda: fake_pmap(jit_results=True),
        lambda: fake_pmap_and_jit(True, True, True),
    ):
        with pytest.raises(TypeError):
            call()


def test_functions_from_before_and_from_inside():
    earlier = [jax.jit(is_traced), specialize(is_traced)]
    assert all(f(x) for f in earlier * 4)
    with fake_jit():
        inside = [jax.jit(is_traced), jax.jit(keep_unused=True)(is_traced), specialize(is_traced)]
        assert not any(f(x) for f in earlier + inside)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert not pool.submit(earlier[1], x).result()
    assert all(f(x) for f in earlier) and not any(f(x) for f in inside)


def test_contexts_restore_jax():
    before, both, groups = state(), fake_pmap_and_jit(), fake_pmap(True, False, True)
    assert state() == before
    with pytest.raises(KeyError), both:
        with both:
            pass
        assert jax.jit is not before[0]
        raise KeyError
    assert state() == before
    both.start(), groups.start(), both.stop()
    assert (jax.jit is before[0], jax.pmap is before[1]) == (True, False)
    groups.stop(), groups.stop()
    with fake_jit(False), fake_pmap(enable_patching=False), fake_pmap_and_jit(False, False):
        assert state() == before
    with jax.disable_jit(), fake_jit(False):
        assert jax.config.jax_disable_jit


@pytest.mark.parametrize("fake", [fake_jit, fake_pmap, chex.fake_jit])
def test_calls_under_a_fake_leave_nothing(fake, tmp_path):
    functions = specialize(lambda v: v[v > 0]), specialize(lambda v: v + 1)
    with fake():
        for f in functions:
            f(x)
        specjit.lax.fori_loop(0, 2, lambda i, v: v + [1, 2][i], 0)
    assert [f.cache_info() for f in functions] == [(0, 0, 128, 0)] * 2
    assert specjit.save(tmp_path / "file") == 0


def collectives(v):
    ring = [(i, (i + 1) % 4) for i in range(4)]
    return (
        jax.lax.pmean(v, "i") + jax.lax.axis_index("i"),
        jax.lax.all_gather(v, "i"),
        jax.lax.ppermute(v, "i", ring),
        jax.lax.all_to_all(v, "i", 0, 0),
    )


def keywords(a, b=0, *, c, **more):
    return a + b * 2 + c * 3 + more["d"] * 4


@pytest.mark.parametrize(
    ("function", "options", "args", "kwargs"),
    [
        (collectives, {}, (x,), {}),
        (lambda a, b: a * b["k"], {"in_axes": (1, None)}, (x, {"k": x[0]}), {}),
        (lambda a: (a, jax.lax.psum(a, "i")), {"out_axes": (1, None)}, (x,), {}),
        (lambda i, t: t[i], {"axis_size": 4, "in_axes": (0, None)}, (np.arange(4), x), {}),
        (
            lambda n, a: a[: n[0]],
            {"static_broadcasted_argnums": 0, "in_axes": (0, 1)},
            ((2,), x),
            {},
        ),
        (keywords, {"in_axes": 1}, (x,), {"b": x, "c": x + 1, "d": x + 2}),
    ],
)
@pytest.mark.parametrize("jit_result", [False, True])
@pytest.mark.cpu
def test_the_fake_pmap_gives_what_the_real_one_gives(function, options, args, kwargs, jit_result):
    expected = jax.pmap(function, "i", **options)(*args, **kwargs)
    with fake_pmap(jit_result=jit_result):
        assert_same(jax.pmap(function, "i", **options)(*args, **kwargs), expected)


def test_the_fake_pmaps_own_options():
    assert fake_pmap(lambda a, n: a * n[0], static_broadcasted_argnums=[1])(x, [2])[0, 1] == 2
    with fake_pmap(ignore_axis_index_groups=True):
        grouped = lambda v: jax.lax.psum(v, "i", axis_index_groups=[[0, 1], [2, 3]])
        assert jax.pmap(grouped, "i")(jnp.ones(4))[0] == 4
    with fake_pmap(fake_parallel_axis=True):
        assert_same(jax.pmap(lambda v: v @ v)(x), x @ x)


def test_the_environment_can_disable_specjit(monkeypatch):
    monkeypatch.setenv("SPECJIT_DISABLE", "1")
    f = specialize(is_traced)
    assert (f(x), f.cache_info().misses) == (False, 0)


@pytest.mark.cpu
def test_cpu_devices_before_the_backend_starts(project):
    project.write(
        "main.py",
        """
        import json, os, jax, specjit
        specjit.set_n_cpu_devices()
        kept = specjit.get_n_cpu_devices_from_xla_flags()
        specjit.set_n_cpu_devices(5), specjit.set_n_cpu_devices(6)
        print(json.dumps([kept, jax.device_count(), os.environ["XLA_FLAGS"].split()]))
        """,
    )
    other, flag = "--xla_cpu_enable_fast_math=false", "--xla_force_host_platform_device_count"
    result = project.run(XLA_FLAGS=f"{other} {flag}=2", JAX_NUM_CPU_DEVICES="3")
    assert result == [3, 6, [f"{flag}=6", other]]


def test_cpu_devices_afterwards(monkeypatch):
    jax.devices()
    specjit.set_n_cpu_devices(4), specjit.set_n_cpu_devices()
    with pytest.raises(RuntimeError, match=r"^Attempted to set 8 devices, but 4 CPUs"):
        specjit.set_n_cpu_devices(8)
    for count in 0, -1, 2.0, True, "4":
        with pytest.raises(ValueError, match="positive int"):
            specjit.set_n_cpu_devices(count)
    for flags, count in ("", 1), ("--a=1 --xla_force_host_platform_device_count=12 --b", 12):
        monkeypatch.setenv("XLA_FLAGS", flags)
        assert specjit.get_n_cpu_devices_from_xla_flags() == count
