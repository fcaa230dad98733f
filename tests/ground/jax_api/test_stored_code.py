"""What JAX does around a compile, which a process that loads with no trace must do itself."""

import inspect
import logging
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import cache_key, compiler
from jaxlib import gpu_solver
from support import check

import specjit
from specjit import specialize
from specjit._ground.jax_api import xla_compile

x = np.ones(3, "float32")


def double(x):
    return x * 2


def explain(plain=double):
    """Of a new function, as in a new process."""
    check(f := specialize(plain, persist=True, fallback=False), x)
    return specjit.explain(f)


def test_jaxs_key_has_no_part_that_we_do_not_know(caplog):
    with caplog.at_level(logging.DEBUG, cache_key.logger.name):
        xla_compile.compile_with(jax.jit(lambda x: x).lower(x), lambda request: request.compile())
    assert set(re.findall(r"hash of serialized (.*):", caplog.text)) == {
        *("computation", "jax_lib version", "backend version", "XLA flags", "compile_options"),
        *("accelerator_config", "compression", "custom_hook"),
    }
    reads = re.findall(r"""config\.(\w+)\.value|getenv\("(\w+)""", inspect.getsource(cache_key))
    assert {"".join(each) for each in reads} == {
        "compilation_cache_include_metadata_in_key",
        "XLA_FLAGS",
        "LIBTPU_INIT_ARGS",
    }


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (cache_key, "custom_hook", lambda: "new", "custom_hook"),
        (sys, "argv", ["main.py", "--xla_cpu_use_fast=1"], "XLA flag on the command line"),
        (sys, "argv", ["main.py", "--own_flag=1"], "XLA flag on the command line"),
        (compiler, "get_latest_profile_version", lambda backend: 7, "profile version"),
    ],
)
def test_what_changes_jaxs_key_compiles_again(monkeypatch, events, owner, name, value, cause):
    monkeypatch.setattr(cache_key, "_extra_flag_prefixes", [])
    cache_key.add_flag_prefixes(["--own_"])
    explain()
    monkeypatch.setattr(sys, "argv", ["main.py", "--epochs=3"])
    assert "loaded from the store" in explain()
    monkeypatch.setattr(owner, name, value)
    jax.clear_caches()
    assert cause in explain() and events.compiles("double") == 2
    assert "loaded from the store" in explain()


def test_with_metadata_in_jaxs_key_a_program_has_its_own_lines(events):
    def compiled_at(line):
        exec(compile("\n" * line + "def moved(x): return x * 2", "moved.py", "exec"), names := {})
        with pytest.warns(specjit.CacheWarning, match="include_metadata_in_key is on"):
            return explain(names["moved"])

    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    try:
        *_, again = [compiled_at(line) for line in (10, 20, 10)]
    finally:
        jax.config.update("jax_compilation_cache_include_metadata_in_key", False)
    assert "its machine code was loaded" in again and events.compiles("moved") == 2


def test_no_other_kernels_are_set_up_late():
    late = re.compile(r"\b(?:lapack|[cg]pu_\w+)\.((?:_lapack\.)?(?:init|prepare)\w*)\(")
    registers = re.compile(
        r"^\s*(?:ffi|xla_client|xc)\.register_(?:ffi|custom_call)_target\(", re.M
    )
    root = Path(jax.__file__).parent
    texts = {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}
    assert {name for text in texts.values() for name in late.findall(text)} == {
        "_lapack.initialize",
        "prepare_lapack_call",
        "initialize_hybrid_kernels",
    }
    # Importing JAX runs those in `_src`.
    outside = {
        name for name, text in texts.items() if registers.search(text) and "_src" not in name
    }
    assert outside == {"experimental/sparse/_lowerings.py"}
    names = re.findall(r'"\{\w+\}(hybrid\w+)"', texts["_src/lax/linalg.py"])
    assert names and all(name.startswith("hybrid_") for name in names)
    assert 'call_target_name="mosaic_gpu_v' in texts["experimental/mosaic/gpu/core.py"]


def test_loading_a_gpu_kernel_that_calls_lapack_initializes_it():
    def cuhybrid_geqp3(x):  # On CPU, only a function's name can put that into the machine code.
        return x + 1

    explain(cuhybrid_geqp3), explain()
    with mock.patch.object(gpu_solver, "initialize_hybrid_kernels") as initialize:
        assert "loaded from the store" in explain() and not initialize.called
        assert "loaded from the store" in explain(cuhybrid_geqp3) and initialize.called


SPARSE = """
    import sys, jax, numpy as np
    from specjit._ground.jax_api import serialization

    def product(x):
        from jax.experimental import sparse

        return [sparse.BCSR.fromdense(x, nse=2) @ x]

    x, (device,) = np.eye(2, dtype="float32") * 3, jax.devices("cpu")[:1]
    if "store" in sys.argv:
        compiled = jax.jit(product).lower(x).compile()
        code = device.client.serialize_executable(compiled.runtime_executable())
        assert b"cpu_csr_sparse" in code
        open("code", "wb").write(code)
    else:
        parts = serialization.parts_of(jax.jit(lambda x: [x @ x]).lower(x).compile())
        serialization.prepare_kernels(code := open("code", "rb").read())
        loaded = serialization.load(code, [device], ())
        compiled = serialization.deserialize(parts, loaded, [device])
    print(compiled(x)[0].sum())
"""


@pytest.mark.cpu
def test_a_kernel_whose_module_only_the_trace_imports(project):
    project.write("main.py", SPARSE)
    assert project.run("main.py", "store") == project.run("main.py") == 18
