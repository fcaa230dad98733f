"""The package's shape: its layers, its one private door, and what importing it does."""

import re

import pytest
from support import ROOT

FOLDERS = [
    "_jax",
    "_observe",
    "_keys",
    "_facts",
    "_cache",
    "_padding",
    "_rewrite",
    "_loops",
    "_tracing",
    "_compile",
]
FOLDERS += ["_strategies", "_dispatch", "_shapes"]
BASE = ["_origins", "_errors", "_metadata", "_cleanup", "_holds"]
LAYERS = [*BASE, *FOLDERS, "_jit", "_lax", "_api", "_testing", "_cli"]
SOURCES = sorted((ROOT / "specjit").rglob("*.py"))


def test_imports_run_one_way():
    for path in SOURCES:
        if path.parent.name in LAYERS:
            imported = set(re.findall(r"from specjit(?:\.| import )(_\w+)", path.read_text()))
            assert imported <= set(LAYERS[: LAYERS.index(path.parent.name) + 1]), path


def test_one_folder_touches_jaxs_private_api():
    private = re.compile(r"(from|import) (jax\._src|jaxlib\.[^v])|\.need\(")
    assert {path.parent.name for path in SOURCES if private.search(path.read_text())} == {"_jax"}


def test_a_guard_knows_each_lock_and_thread_local_of_a_miss():
    """Use `short_lock` and `ThreadState` from `_cleanup.py`."""
    unknown = re.compile(r"threading\.Lock\(\)(?!\))|\(threading\.local\):")
    found = {path.name for path in SOURCES if unknown.search(path.read_text())}
    assert found <= {"_cleanup.py", "enabling.py", "fakes.py", "small_programs.py"}


@pytest.mark.cpu
def test_importing_and_decorating_start_no_backend(project):
    project.write(
        "main.py",
        """
        import jax, specjit
        bucket = specjit.Bucket({"x": 0}, out_axes=0)
        specjit.specialize(lambda x, n=1.0: x, persist=True, buckets=bucket)
        specjit.warm_start("missing")
        jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
        print(jax.device_count())
        """,
    )
    assert project.run() == 3
