"""`enable` keeps the meaning of `jax.jit`. Clearing JAX's caches stands for a new process."""

import builtins
import contextlib
import dataclasses
import functools
import io
import logging
import math
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import absl.logging
import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import Events, assert_same, check

import specjit
from specjit._cache.store.executable_cache import ExecutableCache
from specjit._ground.facts.recorder import Recorder
from specjit._ground.observe import costs

x = np.arange(4, dtype="float32")
SETTINGS, COUNTS = {"scale": 2.0}, []


@pytest.fixture(autouse=True)
def directory(tmp_path, isolated):
    specjit.set_cache_dir(tmp_path / "cache")
    yield tmp_path / "cache"
    specjit.disable()


def observed(program):
    """All that a program prints, returns or raises."""
    jax.clear_caches()
    SETTINGS.update(scale=2.0), COUNTS.clear()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = repr(program())
        except Exception as error:
            result = f"{type(error)}: {error}"
        jax.effects_barrier()
    return printed.getvalue(), result, len(COUNTS)


def compare(program, runs=3):
    """Returns how many traces and compiles of `f` each run made."""
    expected, counts = observed(program), []
    specjit.enable()
    for _ in range(runs):
        with Events() as events:
            assert observed(program) == expected
        counts.append((events.traces("f"), events.compiles("f")))
    return counts


@dataclasses.dataclass(frozen=True)
class Config:
    depth: int


def f(x, config=Config(1), *, flag=True):
    return {"y": jnp.where(flag, jnp.sort(x) * config.depth * SETTINGS["scale"], 0), "n": 1}


@pytest.mark.parametrize(
    "program",
    [
        lambda: jax.jit(f)(x),
        lambda: [jax.jit(f)(x, flag=flag) for flag in (True, False)],
        lambda: jax.jit(f, static_argnums=-1)(x, Config(3)),
        lambda: jax.jit(f, static_argnames=("config", "flag"))(flag=False, x=x, config=Config(2)),
        lambda: jax.jit(functools.partial(f, config=Config(5)))(x),
        lambda: (jax.jit(f, donate_argnums=0)(y := jnp.array(x)), y.is_deleted()),
        lambda: jax.jit(jax.grad(lambda x: f(x)["y"].sum()))(x),
        lambda: eqx.filter_jit(f)(x, Config(4), flag=False),
        lambda: jax.jit(lambda key: (jax.random.normal(key), jax.random.split(key)))(
            jax.random.key(0)
        ),
        lambda: jax.jit(lambda x: (jnp.interp(x, x, x), jnp.nonzero(x, size=2)))(x),
        lambda: jax.jit(lambda x: jax.scipy.linalg.expm(jnp.diag(x)) @ jnp.searchsorted(x, x))(x),
        lambda: [jitted := jax.jit(f), jitted(x), jitted(jax.device_put(x, jax.devices()[0]))][1:],
        lambda: [jax.jit(lambda x: jax.debug.print("{}", x, ordered=True))(x) for _ in range(2)],
    ],
)
def test_a_later_run_skips_the_trace(program):
    assert compare(program)[1:] == [(0, 0)] * 2
    assert specjit.explain().endswith("loaded from the store")
    assert "SingleDeviceSharding" not in specjit.explain()


def test_a_cold_run_traces_and_compiles_once_and_hits_stay_in_cpp():
    assert compare(lambda: [jitted := jax.jit(f), jitted(x), jitted(jnp.array(x))][1:], 2) == [
        (1, 1),
        (0, 0),
    ]
    (jitted := jax.jit(f))(x)
    with jax.no_tracing():
        assert jitted(x + 1)["y"].tolist() == [2, 4, 6, 8]
    assert type(jitted) is type(jnp.sum.__globals__["_reduce_sum"]) and jitted.__wrapped__ is f


def test_facts_are_checked_at_a_load_and_never_after(monkeypatch):
    specjit.enable()
    for scale in 2.0, 3.0, 2.0:
        jax.clear_caches()
        monkeypatch.setitem(SETTINGS, "scale", scale)
        jitted = jax.jit(f)
        assert jitted(x)["y"][1] == scale
        monkeypatch.setitem(SETTINGS, "scale", 7.0)
        assert jitted(x)["y"][1] == scale
    jitted.clear_cache()
    assert jitted(x)["y"][1] == 7


@pytest.mark.parametrize(
    "program",
    [
        lambda: jax.jit(lambda x: x if x[0] else -x)(x),
        lambda: jax.jit(lambda x, on: x if on else -x)(x, True),
        lambda: jax.jit(f)(x, "text"),
        lambda: jax.jit(f, static_argnums=1)(x, [1]),
        lambda: jax.jit(f)(2**70),
        lambda: jax.jit(lambda x: "text")(x),
        lambda: jax.jit(f)(),
        lambda: [y := jnp.array(x), y.delete(), jax.jit(f)(y)],
        lambda: jax.debug_nans(True)(jax.jit(jnp.log.__call__))(-x),
        lambda: jax.jit(f).lower(x).as_text(),
        lambda: jax.vmap(jax.jit(f))(x[None]),
        lambda: [ref := jax.new_ref(jnp.zeros(4)), jax.jit(lambda: ref.__setitem__(..., x))()][0][
            ...
        ],
    ],
)
def test_errors_and_other_uses_are_jaxs(program):
    compare(program)


class Counter:
    flag = False


def prints(x):
    print("tracing")
    return x + 1


def assigns(x):
    Counter.flag = True
    return x + 1


@pytest.mark.parametrize(
    ("plain", "why"),
    [
        (assigns, "Counter.flag"),
        (lambda x: COUNTS.append(1) or x + 1, "COUNTS"),
        (lambda x: logging.getLogger("app").error("tracing") or x + 1, "logs"),
        (lambda x: x + 0 * np.random.rand() * 0, "random"),
        (lambda x: logging.getLogger("app").debug("tracing") or x + 1, "logs"),
        (lambda x: x + (time.time() > 0), "clock"),
    ],
)
def test_a_trace_with_an_effect_runs_every_time_and_its_compile_is_stored(plain, why):
    def f(x):
        return plain(x)

    assert compare(lambda: jax.jit(f)(x)) == [(1, 1), (1, 0), (1, 0)]
    assert why in specjit.explain().splitlines()[-1]


def says_much(x):
    print("shape", x.shape, file=sys.stderr, flush=True)
    sys.stdout.write(f"scale {SETTINGS['scale']}\n")
    jax.lax.scan(lambda total, item: (print("body") or total + item, None), 0.0, x)
    return x


@pytest.mark.parametrize("plain", [prints, says_much])
def test_what_a_trace_printed_is_printed_again_with_no_trace(plain, capsys):
    def f(x):
        return plain(x)

    assert compare(lambda: jax.jit(f)(x)) == [(1, 1), (0, 0), (0, 0)]
    assert capsys.readouterr().err == ("shape (4,)\n" * 4 if plain is says_much else "")
    jax.clear_caches()
    SETTINGS["scale"] = 3.0
    jax.jit(f)(x)
    assert capsys.readouterr().out == ("scale 3.0\nbody\n" if plain is says_much else "tracing\n")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [jax.eval_shape, lambda g, x: jax.grad(lambda x: g(x).sum())(x)])
def test_a_print_comes_once_if_the_function_is_also_traced(other, order):
    def program():
        jitted = jax.jit(prints)
        return [call(x) for call in (jitted, functools.partial(other, jitted))[::order]]

    compare(program)


def warns(x):
    warnings.warn("tracing", DeprecationWarning, stacklevel=1)
    with warnings.catch_warnings(action="ignore"):
        warnings.warn("its own business", stacklevel=1)
    return x.astype("float64").sum()


def test_a_traces_warnings_and_jaxs_meet_the_filters_of_each_run():
    def run(action):
        jax.clear_caches()
        with warnings.catch_warnings(record=True) as given, Events() as events:
            warnings.simplefilter(action)
            filters = [*warnings.filters]
            jax.jit(warns, donate_argnums=0)(jnp.array(x))
            assert warnings.filters == filters
        return [(it.category, str(it.message), it.lineno) for it in given], events.traces("warns")

    expected, _ = run("always")
    assert len(expected) == 3 and "donated" in expected[-1][1]
    specjit.enable()
    assert [run("ignore"), run("always"), run("ignore")] == [([], 1), (expected, 0), ([], 0)]
    with pytest.raises(DeprecationWarning, match="tracing"):
        run("error")


def test_a_warning_that_is_an_error_is_raised_in_the_first_run_too():
    specjit.enable()
    with warnings.catch_warnings(action="error"), pytest.raises(DeprecationWarning):
        jax.jit(warns)(x)


def new_state(key):
    net = flax.linen.Dense(2)
    params, tx = net.init(key, x), optax.adam(SETTINGS["scale"])
    return TrainState.create(apply_fn=net.apply, params=params, tx=tx)


@pytest.mark.parametrize("shapes_first", [False, True])
def test_a_result_that_holds_the_traces_own_objects(shapes_first):
    def program(shapes_first):
        key = jax.random.key(0)
        early = shapes_first and jax.eval_shape(new_state, key)
        with Events() as events:
            state = jax.jit(new_state)(key)
        traces.append(events.traces("new_state"))
        jax.tree.map(lambda *_: None, state, early or jax.eval_shape(new_state, key))
        grads = jax.grad(lambda params: state.apply_fn(params, x).sum())(state.params)
        net = state.apply_fn.__self__
        return state.apply_gradients(grads=grads).params, net == flax.linen.Dense(2)

    traces = []
    compare(functools.partial(program, False), 1)
    specjit.disable()
    compare(functools.partial(program, shapes_first), 1)
    assert traces[-1] == shapes_first
    jax.clear_caches()
    SETTINGS["scale"] = 0.0
    state = jax.jit(new_state)(jax.random.key(0))
    assert_same(state.apply_gradients(grads=state.params).params, state.params)


def test_a_change_between_a_load_and_a_trace_is_told_and_mended():
    def program(scale):
        jax.clear_caches()
        SETTINGS["scale"], jitted = 2.0, jax.jit(lambda x: x * SETTINGS["scale"])
        jitted(1.0)
        SETTINGS["scale"] = scale
        return jax.grad(jitted)(1.0)

    assert program(3.0) == 2
    specjit.enable()
    assert program(2.0) == 2
    with pytest.warns(specjit.CacheWarning, match=r"after SETTINGS\['scale'\] has changed"):
        program(3.0)
    assert program(3.0) == 2


@pytest.mark.parametrize("later", ["alone", "in another jit", "in a scan"])
def test_a_helper_keeps_the_trace_that_it_got_inside_a_stored_one(later):
    def body(total, item):
        return total + item * SETTINGS["scale"], None

    helper = jax.jit(lambda x: x * SETTINGS["scale"])
    uses = {
        "alone": helper,
        "in another jit": jax.jit(lambda x: helper(x) - 1),
        "in a scan": lambda x: jax.lax.scan(body, x[0], x)[0],
    }

    def program():
        first = jax.jit(lambda x: helper(x) + jax.lax.scan(body, x[0], x)[0])(x)
        SETTINGS["scale"] = 10.0
        return first, uses[later](x)

    compare(program)


def test_a_helper_that_an_edit_has_traced_earlier():
    helper = jax.jit(lambda x: x * SETTINGS["scale"])

    def program(is_edited):
        if is_edited:
            jax.eval_shape(helper, x)
        SETTINGS["scale"] = 10.0
        return jax.jit(lambda x: helper(x) + 1)(x)

    expected = observed(lambda: program(True))
    compare(lambda: program(False))
    assert observed(lambda: program(True)) == expected


def test_an_object_that_a_helper_made_is_one_object():
    create = jax.jit(new_state)

    def program():
        key = jax.random.key(0)
        return jax.tree.map(jnp.subtract, jax.jit(lambda key: create(key))(key), create(key)).params

    compare(program)


@pytest.mark.parametrize(
    "change",
    [
        lambda: jax.config.update("jax_numpy_rank_promotion", "warn"),
        lambda: np.seterr(under="warn"),
        lambda: warnings.filterwarnings("ignore", "noise"),
    ],
)
def test_a_trace_that_changes_a_setting_is_not_skipped(change):
    def program():
        with warnings.catch_warnings(), np.errstate():
            jax.jit(lambda x: (change(), x)[1])(x)
            settings = jax.config.jax_numpy_rank_promotion, np.geterr(), len(warnings.filters)
        jax.config.update("jax_numpy_rank_promotion", "allow")
        return settings

    compare(program)


def test_numpys_settings_and_a_caught_warning_are_followed():
    def f(x):
        try:
            warnings.warn("old", stacklevel=1)
            return x + np.log(np.zeros(1))
        except (UserWarning, FloatingPointError) as error:
            return x + len(type(error).__name__)

    def program():
        results = []
        for action, divide in ("ignore", "ignore"), ("error", "ignore"), ("ignore", "raise"):
            jax.clear_caches()
            with warnings.catch_warnings(action=action), np.errstate(divide=divide):
                results.append(jax.jit(f)(x))
        return results

    compare(program)


def collects_warnings(x):
    with warnings.catch_warnings(record=True) as given:
        warnings.warn("old", stacklevel=1)
    return x + len(given)


def in_a_thread(name):
    def run(call):
        with ThreadPoolExecutor(1, name) as pool:
            return pool.submit(call).result()

    return run


def under(context):
    def run(call):
        with context():
            return call()

    return run


@contextlib.contextmanager
def verbosity(level):
    old = absl.logging.get_verbosity()
    absl.logging.set_verbosity(level)
    yield
    absl.logging.set_verbosity(old)


def builtin(name, value):
    return under(lambda: mock.patch.object(builtins, name, value, create=True))


@pytest.mark.parametrize(
    ("plain", "first", "second"),
    [
        (lambda x: x * round(1.2), under(contextlib.nullcontext), builtin("round", math.ceil)),
        (lambda x: x * SCALE, builtin("SCALE", 1), builtin("SCALE", 2)),  # noqa: F821
        (prints, under(contextlib.nullcontext), builtin("print", lambda *_: None)),
        (
            lambda x: x * absl.logging.vlog_is_on(1),
            *(under(functools.partial(verbosity, level)) for level in (0, 1)),
        ),
        (lambda x: x * len(threading.current_thread().name), in_a_thread("a"), in_a_thread("ab")),
        (
            collects_warnings,
            under(lambda: warnings.catch_warnings(action="ignore")),
            under(lambda: warnings.catch_warnings(action="always")),
        ),
    ],
)
def test_what_surrounds_a_trace_is_followed(plain, first, second):
    def run(around):
        return observed(lambda: around(lambda: jax.jit(plain)(x)))

    expected = [run(first), run(second)]
    specjit.enable()
    assert [run(first), run(second)] == expected and expected[0] != expected[1]


def test_a_trace_that_follows_a_set_says_so(monkeypatch):
    def f(x):
        return x + sum(map(len, {"a", "bc", str(x.shape)}))

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert compare(lambda: jax.jit(f)(x), 2) == [(1, 1), (1, 0)]
    assert "Set PYTHONHASHSEED" in costs.summary(costs.spans)
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert compare(lambda: jax.jit(f)(x), 1) == [(0, 0)]


@pytest.mark.parametrize("order", [1, -1])
def test_a_jitted_helper_is_traced_as_often_as_without(order):
    def program():
        helper = jax.jit(lambda x: prints(x) * SETTINGS["scale"])
        results = []
        for call in (helper, jax.jit(lambda x: helper(x) + 1))[::order]:
            results.append(call(x))
            SETTINGS["scale"] += 1
        return results

    compare(program)


def test_what_shares_a_helper_is_stored_at_once_and_follows_the_helper(monkeypatch):
    helper = jax.jit(lambda x: x * SETTINGS["scale"])

    def f(x):
        return helper(x) + 1

    assert compare(lambda: (helper(x), jax.jit(f)(x))) == [(1, 1), (0, 0), (0, 0)]
    jax.clear_caches()
    monkeypatch.setitem(SETTINGS, "scale", 5.0)
    assert jax.jit(f)(x)[1] == 6


def test_a_returned_jaxpr_can_be_differentiated():
    @jax.tree_util.register_static
    @dataclasses.dataclass(frozen=True)
    class Holder:
        jaxpr: object

    def f(x):
        return x, Holder(jax.make_jaxpr(lambda x: jax.nn.relu(x).sum())(x))

    def program():
        jaxpr = jax.jit(f)(x)[1].jaxpr
        return jax.grad(lambda x: jax.extend.core.jaxpr_as_fun(jaxpr)(x)[0])(x - 1.5)

    assert compare(program)[-1] == (0, 0), specjit.explain()


@pytest.mark.cpu
def test_shardings_and_threads():
    mesh = Mesh(np.array(jax.devices()), "d")
    split, whole = NamedSharding(mesh, PartitionSpec("d")), NamedSharding(mesh, PartitionSpec())

    def program():
        jitted = jax.jit(f, out_shardings=whole)
        inputs = [jax.device_put(np.ones(4 * n, "float32"), split) for n in (1, 2, 3, 4)]
        with ThreadPoolExecutor(4) as pool:
            return [(each, each["y"].sharding) for each in pool.map(jitted, inputs)]

    assert compare(program)[-1] == (0, 0)


def test_beside_specialized_functions():
    inner = specjit.specialize(lambda x: x * SETTINGS["scale"])
    helper = jax.jit(lambda x: x + SETTINGS["scale"])
    outer = specjit.specialize(lambda x: helper(x) if x[1] > 0 else x, persist=True)
    compare(lambda: (jax.jit(lambda x: inner(x))(x), outer(x)))
    SETTINGS["scale"] = 3.0
    assert_same(outer(x), x + 3), check(inner, x)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(ExecutableCache, "load"), (ExecutableCache, "save"), (Recorder, "_user_started")],
)
def test_a_failure_of_ours_fails_nothing(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    compare(lambda: jax.jit(f)(x))
    assert "ZeroDivisionError" in specjit.explain()
