"""The package's shape: its layers, its one private door, and what importing it does."""

import ast
import graphlib
import re

import pytest
from support import ROOT

LAYERS = {
    "": ["_ground", "_compiler", "_cache"],
    "_ground": [
        "origins",
        "reasons",
        "errors",
        "python",
        "jax_api",
        "observe",
        "integrations",
        "objects",
        "signatures",
        "facts",
    ],
    "_compiler": ["shapes", "values", "rewrite", "control_flow", "trace"],
    "_cache": [
        "store",
        "miss",
        "dispatch",
        "padding",
        "segments",
        "run",
        "lax",
        "api",
        "testing",
        "cli",
    ],
}
"""What each folder holds, from the bottom up."""
SOURCES = sorted((ROOT / "specjit").rglob("*.py"))
MODULES = {path.relative_to(ROOT / "specjit").with_suffix("").parts: path for path in SOURCES}


def imports_of(path):
    for node in ast.parse(path.read_text()).body:  # What only annotations need may lie above.
        if isinstance(node, ast.ImportFrom) and node.module.startswith("specjit."):
            owner = tuple(node.module.split(".")[1:])
            for name in node.names:
                inner = *owner, name.name
                yield inner if inner in MODULES or (*inner, "__init__") in MODULES else owner


def test_imports_run_one_way():
    graph = {module: set(imports_of(path)) for module, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # Raises if there is a cycle, in any folder.
    for module in (each for each in graph if len(each) > 1 and each[1] != "__init__"):
        for imported in graph[module]:
            depth = int(module[0] == imported[0])
            order = LAYERS[module[0] if depth else ""]
            assert order.index(imported[depth]) <= order.index(module[depth]), (module, imported)


def test_one_folder_touches_jaxs_private_api():
    private = re.compile(r"(from|import) (jax\._src|jaxlib\.[^v])|\.need\(")
    assert {path.parent.name for path in SOURCES if private.search(path.read_text())} == {"jax_api"}


def test_recovery_knows_each_lock_and_thread_local_of_a_miss():
    """Use `cleanup.short_lock`, and `TraceState`."""
    unknown = re.compile(r"threading\.Lock\(\)(?!\))|\(threading\.local\):")
    found = {path.name for path in SOURCES if unknown.search(path.read_text())}
    assert found <= {"cleanup.py", "trace_state.py", "switch.py", "fakes.py", "code_cache.py"}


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
