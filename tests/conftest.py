import jax
import pytest
from support import Events, Project

import specjit
from specjit._cache import location, records
from specjit._compile import shelf

specjit.set_n_cpu_devices(4)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("needs CPU devices as the default")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Each test starts with no records or programs, and with a cache directory of its own."""
    for name in "SPECJIT_CACHE_DIR", "SPECJIT_CACHE_SIZE", "SPECJIT_DISABLE", "SPECJIT_VERIFY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    location.configure(None, None)
    for table in records._learned, records._loaded, records._forgotten, records._directories_read:
        table.clear()
    specjit.reset_stats()
    shelf._shelves.cache_clear()


@pytest.fixture
def events():
    with Events() as listening:
        yield listening


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", tmp_path / "cache")
