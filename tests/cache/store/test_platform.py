"""The store in processes that fork, outlive their main thread, lack a home or have no sources."""

import compileall
import os
import pwd
import shutil

import fsspec
import numpy as np
import pytest
from support import ROOT, check

import specjit
from specjit import CacheWarning, specialize
from specjit._cache.cli.main import main

x = np.ones(3, "float32")


def double(x):
    return x * 2


@pytest.fixture
def homeless(monkeypatch, tmp_path):
    """As in a container that runs under an arbitrary user id."""

    def no_such_user(uid):
        raise KeyError(uid)

    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", no_such_user)
    monkeypatch.chdir(tmp_path)
    yield
    specjit.set_cache_dir(None)
    assert not os.listdir(tmp_path)


def test_with_no_home_calls_compile_and_one_warning_has_the_cure(homeless, capsys):
    check(plain := specialize(double, fallback=False), x)
    with pytest.warns(CacheWarning, match="no home directory; set HOME") as caught:
        check(stored := specialize(lambda x, n: x[:n], persist=True, fallback=False), x, 2)
    assert len(caught) == specjit.stats(plain).compiles == specjit.stats(stored).compiles == 1
    with pytest.raises(specjit.SpecjitError, match="no home directory"):
        specjit.set_cache_dir("~/cache")
    assert main(["clear"]) == 1 and "no home directory" in capsys.readouterr().err


def test_with_no_home_an_object_store_still_serves(homeless):
    for way in "stored", "loaded from the store":
        specjit.set_cache_dir("memory://homeless/prefix")
        with pytest.warns(CacheWarning, match="not stored locally.*no home directory"):
            check(f := specialize(double, persist=True), x)
        assert way in specjit.explain(f)


class Failing(fsspec.AbstractFileSystem):
    def find(self, *arguments, **options):
        self.fail()

    cat_file = pipe_file = info = ls = find


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "access is denied"), (403, "access is denied"), (500, "failed with HttpError")],
)
def test_the_errors_of_gcsfs(monkeypatch, status, message):
    retry = pytest.importorskip("gcsfs.retry")
    fail = lambda _: retry.validate_response(status, b"secret", "b/bucket")
    monkeypatch.setattr(Failing, "fail", fail, raising=False)
    fsspec.register_implementation("failing", Failing, clobber=True)
    specjit.set_cache_dir("failing://bucket/prefix")
    with pytest.warns(CacheWarning, match=message) as caught:
        check(specialize(double, persist=True), x)
    assert ["secret" in str(each.message) for each in caught] == [False]


REMOTE = """
    import json, multiprocessing, os, sys, threading, warnings
    import fsspec, jax, specjit
    from fsspec.implementations.local import LocalFileSystem

    may_finish, parent = threading.Event(), os.getpid()

    class Remote(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("remote://"))

        def pipe_file(self, *args, **kwargs):
            assert os.getpid() != parent or may_finish.wait(300)
            return super().pipe_file(*args, **kwargs)

    fsspec.register_implementation("remote", Remote)

    def call(n):
        f = specjit.specialize(lambda x, n: x * n, static="n", persist=True)
        assert f(jax.device_put(1.0), n) == n
        print(json.dumps(specjit.stats(f).compiles))
"""


@pytest.fixture
def remote(project):
    def run(script):
        project.write("main.py", REMOTE + script)
        store = project.directory / "store"
        compiles = project.run(SPECJIT_CACHE_DIR=f"remote://{store}")
        assert "CacheWarning" not in project.errors and "Traceback" not in project.errors
        return compiles, len(list(store.glob("*.sjx")))

    return run


def test_a_forked_child_waits_for_its_own_uploads_and_not_its_parents(remote):
    # JAX cannot compile in a child of a process that has, so this one only stores bytes.
    script = """
    from specjit._cache.store import location
    from specjit._cache.store import tiers

    call(2)
    write = lambda: tiers.at(location.current()).write("child.sjx", {}, b"code")
    for target in int, write:
        (child := multiprocessing.get_context("fork").Process(target=target)).start()
        child.join()
    may_finish.set()
    """
    assert remote(script) == (1, 2)


@pytest.mark.parametrize(
    "start",
    [
        "call(2); threading.Thread(target=work).start()",
        "threading.Thread(target=work).start()",
        "import jax, atexit; specjit.stats(); atexit.register(call, 3)",
    ],
)
def test_a_call_after_the_main_thread_has_ended_is_uploaded(remote, start):
    script = f"""
    def work():
        threading.main_thread().join()
        call(3)

    import jax
    may_finish.set()
    {start}
    """
    assert remote(script) == (1, 1 + start.count("call(2)"))


SOURCELESS = """
    import json, warnings, jax.numpy as jnp, specjit
    warnings.simplefilter("error")
    assert specjit.__file__.endswith(".pyc")

    class Settings:
        scale = 2

    def mean(x):
        return x.sum() / len(x) * Settings.scale

    padded, stored = (
        specjit.specialize(mean, dynamic={"x": 0}), specjit.specialize(mean, persist=True)
    )
    for length in 5, 6, 7, 8:
        assert padded(jnp.ones(length)) == 2
    assert stored(jnp.ones(3)) == 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        specjit.specialize(lambda x: x.tolist())(jnp.ones(2))
    assert caught[0].filename == __file__
    print(json.dumps([specjit.stats(padded).compiles, specjit.explain(stored)]))
"""


def test_an_install_of_pyc_files_from_another_folder(project, tmp_path):
    built = tmp_path / "build"
    shutil.copytree(ROOT / "specjit", built / "specjit", ignore=lambda *_: ["__pycache__"])
    compileall.compile_dir(built, quiet=1, legacy=True)
    for source in list(built.rglob("*.py")):
        source.unlink()
    folder = built.rename(tmp_path / "app")
    archive = shutil.make_archive(folder, "zip", folder)
    project.write("main.py", SOURCELESS)
    compiles, explanation = project.run(PYTHONPATH=str(folder))
    assert compiles == 1 and "stored for later runs;" in explanation
    compiles, explanation = project.run(PYTHONPATH=archive)
    assert compiles == 1 and "loaded from the store" in explanation
    with open(folder / "specjit/_ground/errors.pyc", "ab") as file:
        file.write(b"another version")
    assert "specjit changed" in project.run(PYTHONPATH=str(folder))[1]
