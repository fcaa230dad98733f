"""What a trace reads from an installed library is a fact, in memory and on disk."""

import concurrent.futures
import importlib
import sys

import jax
import jax.numpy as jnp
import library
import pytest
from jax.interpreters import mlir
from support import Project, assert_same, check

import specjit
from specjit import lax, specialize
from specjit._ground.jax_api import rules
from specjit._ground.python import dict_versions

x = jnp.arange(1.0, 4.0)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def load(source=library.SOURCE):
        project = Project(tmp_path, None)
        for name, text in (library.FILES | {"site-packages/installed.py": source}).items():
            project.write(name, text)
        monkeypatch.syspath_prepend(tmp_path / "site-packages")
        return importlib.import_module("installed")

    yield load
    for name in [name for name in sys.modules if name.startswith("installed")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", library.CHANGES)
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_change_between_calls(install, name, is_warm):
    installed = install()
    plain = eval(f"lambda x: x * installed.{name}()", {"installed": installed})
    inner = specialize(plain)
    outer = specialize(lambda x: inner(x))
    if is_warm:
        plain(x)
    for expected in 2, 3:
        for caller in [inner, outer, lambda x: lax.cond(True, plain, plain, x)] * 3:
            assert_same(caller(x), x * expected)
        if expected == 2:
            assert (specjit.stats(outer).compiles, specjit.stats(outer).fallbacks) == (1, 0)
            exec(library.CHANGES[name], {"installed": installed})


@pytest.mark.parametrize("has_counters", [True, False])
def test_only_what_was_read_counts_and_going_back_is_a_hit(install, monkeypatch, has_counters):
    monkeypatch.setattr(dict_versions, "HAS_COUNTERS", has_counters and dict_versions.HAS_COUNTERS)
    installed = install()
    f = specialize(lambda x: x * installed.constant() * installed.entry())
    for rate in "2", "3", "2":
        installed.RATE, installed.TABLE["unread"], installed.unread = float(rate), rate, rate
        check(f, x)
    assert specjit.stats(f).misses == 2
    assert "installed.RATE: 2.0 -> 3.0" in specjit.explain(f)


def test_settings_that_are_replaced_by_equal_ones_are_still_followed(install):
    installed = install()
    f = specialize(lambda x: x * installed.attribute() * installed.any_entry())
    for change in [
        "config.rate = 2.0",
        "config.__dict__ = {'rate': 3.0}",
        "config.__dict__ = {'rate': 2.0}",
        "config.rate = 3.0",
        "config, _table = Config(), {'k': 2.0}; config.rate = 2.0",
        "_table['k'] = 3.0",
    ]:
        exec(change, vars(installed))
        check(f, x)
    assert specjit.stats(f).misses == 3


def test_an_import_that_fails_for_want_of_another(install, tmp_path, monkeypatch):
    installed = install(library.SOURCE.replace("import installed_extra", "import installed_needs"))
    (tmp_path / "site-packages/installed_needs.py").write_text("import installed_extra")
    check(f := specialize(lambda x: x * installed.optional()), x)
    monkeypatch.syspath_prepend(installed.__file__ + ".extra")
    assert_same(f(x), x * 3)


BOOKKEEPING = """
import itertools, threading
calls, ids, log, local = 0, itertools.count(), [], threading.local()
def scale(x):
    global calls
    calls += 1
    log.append(next(ids))
    if not hasattr(local, "stack"):
        local.stack = [2.0]
    return x * local.stack[-1]
"""


def test_a_librarys_own_bookkeeping_compiles_once_for_all_threads(install):
    installed = install(BOOKKEEPING)
    f = specialize(lambda x: installed.scale(x))
    assert_same(f(x), x * 2)
    for _ in range(3):
        installed.scale(x)
        with concurrent.futures.ThreadPoolExecutor(1) as new_thread:
            assert_same([new_thread.submit(f, x).result(), f(x)], [x * 2] * 2)
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (1, 0)
    installed.local.stack.append(3.0)
    check(f, x)


@pytest.fixture
def lowering_of_cbrt():
    table, primitive = rules.lowering_table(""), jax.lax.cbrt_p
    before = table[primitive]
    yield lambda rule: mlir.register_lowering(primitive, mlir.lower_fun(rule, False))
    table[primitive] = before


def test_a_lowering_rule_and_what_it_reads(lowering_of_cbrt):
    f, settings = specialize(lambda x: jnp.cbrt(x)), {"rate": 2.0}
    check(f, x)
    lowering_of_cbrt(lambda x, **_: x * settings["rate"])
    for settings["rate"] in 2.0, 3.0, 2.0:
        assert_same([f(x), f(x)], [x * settings["rate"]] * 2)
    assert (specjit.stats(f).compiles, specjit.stats(f).fallbacks) == (3, 0)


MAIN = """
    import json, sys, jax, jax.numpy as jnp, specjit, installed, library
    from jax.interpreters import ad, mlir
    x, report = jnp.ones(3), {}
    CASES = {name: eval(f"lambda x: x * installed.{name}()") for name in library.CHANGES}
    CASES["lowering"] = lambda x: jnp.cbrt(8 * x)
    CASES["derivative"] = jax.grad(lambda x: 2 * jnp.log(x).sum())
    if sys.argv[1] == "changed":
        for change in library.CHANGES.values():
            exec(change)
        mlir.register_lowering(jax.lax.cbrt_p, mlir.lower_fun(lambda x, **_: x * 3 / 8, False))
    if sys.argv[1] == "patched":
        ad.defjvp(jax.lax.log_p, lambda g, x, **_: g * 1.5)
    for name, plain in CASES.items():
        f = specjit.specialize(plain, persist=True)
        report[name] = [round(float(f(x)[0]), 3), "loaded from the store" in specjit.explain(f)]
    print(json.dumps(report))
"""


def test_a_change_between_processes(project):
    for name, text in (library.FILES | {"main.py": MAIN}).items():
        project.write(name, text)
    project.write("library.py", f"CHANGES = {library.CHANGES}")

    def run(how, seed):
        path = str(project.directory / "site-packages")
        return project.run("main.py", how, PYTHONPATH=path, PYTHONHASHSEED=seed)

    names = [*library.CHANGES, "lowering", "derivative"]
    assert run("cold", "1") == dict.fromkeys(names, [2, False])  # noqa: RUF024
    assert run("warm", "2") == dict.fromkeys(names, [2, True])  # noqa: RUF024
    changed = run("changed", "3")
    assert changed.pop("derivative")[0] == 2
    assert changed == dict.fromkeys(names[:-1], [3, False])  # noqa: RUF024
    assert run("patched", "4")["derivative"] == [3, False]


DISPATCHER = """
class Dispatcher:
    def __init__(self, function):
        self.__name__ = self.__qualname__ = function.__name__
        self.overloads = [function]

    def __call__(self):
        return self.overloads[-1]()

@Dispatcher
def rate():
    return 2.0

def indirect():
    return rate()
"""


@pytest.mark.parametrize("name", ["rate", "indirect"])
def test_an_object_that_poses_as_a_function_is_state(install, name):
    installed = install(DISPATCHER)
    f = specialize(eval(f"lambda x: x * installed.{name}()", {"installed": installed}))
    for expected in 2, 3:
        assert_same(f(x), x * expected)
        assert_same(f(x), x * expected)
        installed.rate.overloads.append(lambda: 3.0)
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (2, 0)


def test_such_an_object_inside_a_value_that_counts_whole(install):
    installed = install(DISPATCHER)
    table = [installed.rate, *range(2000)]
    f = specialize(lambda x: x * next(iter(table))())
    for expected in 2, 3:
        assert_same(f(x), x * expected)
        installed.rate.overloads.append(lambda: 3.0)
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (2, 0)


def test_such_an_object_as_an_argument(install):
    installed, f = install(DISPATCHER), specialize(lambda x, rate: x * rate())
    for expected in 2, 3:
        assert_same(f(x, installed.rate), x * expected)
        installed.rate.overloads.append(lambda: 3.0)
    assert (specjit.stats(f).misses, specjit.stats(f).fallbacks) == (2, 0)
