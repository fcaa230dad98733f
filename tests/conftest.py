import os
import sys
import threading

import jax
import pytest
import s3
from support import Events, Project

import specjit
from specjit._cache.miss import shelf
from specjit._cache.run import misses
from specjit._cache.store import object_store, records
from specjit._ground.facts import other_threads
from specjit._ground.jax_api import features
from specjit._ground.observe import costs

specjit.set_n_cpu_devices(4)


def pytest_collection_modifyitems(items):
    for item in items:
        if "project" in item.fixturenames:  # Each of its processes imports JAX.
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("needs CPU devices as the default")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Each test starts with no records or programs, and with a cache directory of its own."""
    for name in "CACHE_DIR", "CACHE_KEY", "CACHE_SIZE", "DISABLE", "VERIFY":
        monkeypatch.delenv(f"SPECJIT_{name}", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    specjit.set_cache_dir(None)
    for table in records._learned, records._loaded, records._forgotten, object_store._patience:
        table.clear()
    specjit.reset_stats()
    specjit.disable()
    costs.spans.clear()
    misses._earlier.clear()
    shelf._shelves.cache_clear()


@pytest.fixture(autouse=True, scope="session")
def the_runners_threads_do_not_count():
    """A trace is not kept if it wrote while another thread ran, and pytest-xdist has one."""
    runners, others = (
        sys._current_frames().keys() - {threading.get_ident()},
        other_threads.positions,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            other_threads,
            "positions",
            lambda: {n: at for n, at in others().items() if n not in runners},
        )
        yield


def _may_fall_back(item):
    filters = [text for mark in item.iter_markers("filterwarnings") for text in mark.args]
    return bool(item.get_closest_marker("falls_back")) or "FallbackWarning" in str(filters)


@pytest.fixture(autouse=True)
def nothing_falls_back(isolated, request, monkeypatch):
    """An eager call is right and compiles nothing, so it would pass most tests unnoticed.

    A test that means to make one expects its warning, filters that, or is marked `falls_back`.
    """
    expected, warns = [], pytest.warns

    def noting(category=Warning, *args, **kwargs):
        expected.extend(category if isinstance(category, tuple) else [category])
        return warns(category, *args, **kwargs)

    monkeypatch.setattr(pytest, "warns", noting)
    yield
    if specjit.FallbackWarning not in expected and not _may_fall_back(request.node):
        eager = [row.name for row in specjit.stats().functions if row.fallbacks]
        assert not eager, f"These ran eagerly: {eager}"


@pytest.fixture(scope="session")
def s3_server():
    with s3.Server() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket, behind a proxy that subprocesses reach too."""
    with s3.Bucket(s3_server) as made:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in made.environment.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture
def events():
    with Events() as listening:
        yield listening


@pytest.fixture
def unconverted(monkeypatch):
    """For tests of guards, on loops and branches that would be converted."""
    monkeypatch.setattr(features.LOOPS, "is_on", lambda: False)


@pytest.fixture
def project(tmp_path, request):
    return Project(tmp_path / "project", tmp_path / "cache", _may_fall_back(request.node))
