"""A JAX that has lost or changed a private name costs one feature and one warning."""

import re

import jax
import pytest
from support import ROOT

MAIN = """
    import json, pkgutil, sys, warnings
    import jax, jax.extend, jax.numpy as jnp

    # JAX itself still needs the names, so they are gone only for specjit's lookups.
    resolve = pkgutil.resolve_name
    def without(name):
        if name in sys.argv or "all" in sys.argv:
            raise AttributeError(name)
        return resolve(name)
    pkgutil.resolve_name = without
    import specjit.lax
    specjit.specialize
    pkgutil.resolve_name = resolve
    if "changed" in sys.argv:
        x = jnp.ones(3)
        jax._src.pjit._get_fastpath_data = (lambda old: lambda *args: old(*args)
            if "specjit" not in sys._getframe(1).f_code.co_filename else old())(
            jax._src.pjit._get_fastpath_data)

    x, bucket = jnp.ones(3), specjit.Bucket({"x": 0}, out_axes=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        functions = {
            "plain": specjit.specialize(lambda x, n: x * n, persist=True),
            "literal": specjit.specialize(lambda x, n: x[:n]),
            "guarded": specjit.specialize(lambda x, n: x if x[0] > 0 else -x),
            "padded": specjit.specialize(lambda x, n: x + n, buckets=bucket),
        }
        for f in functions.values():
            for v in x, x, x, -x:
                assert f(v, 2).tolist() == f.__wrapped__(v, 2).tolist()
        assert specjit.lax.fori_loop(0, 2, lambda i, v: v + i, 1) == 2
        with specjit.fake_jit():
            assert functions["plain"](1, 2) == 2
    compiled = [name for name, f in functions.items() if specjit.stats(f).compiles]
    notices = [str(w.message) for w in caught if jax.__version__ in str(w.message)]
    print(json.dumps([compiled, notices]))
"""
ALL = ["plain", "literal", "guarded", "padded"]


@pytest.mark.parametrize(
    ("name", "compiled", "consequence"),
    [
        ("jax._src.config:trace_context", [], "run as plain Python"),
        ("jax._src.lib:_jax.pjit", ALL, "go through Python"),
        ("changed", ALL, "go through Python"),
        (
            "jax._src.interpreters.partial_eval:DynamicJaxprTracer",
            ["plain", "literal", "padded"],
            "branch on arrays run eagerly",
        ),
        ("jax._src.interpreters.pxla:UnloadedMeshExecutable", ALL, "not stored"),
        ("jax._src.api_util:debug_info", ALL, "say less"),
    ],
)
def test_one_feature_switches_off(project, name, compiled, consequence):
    project.write("main.py", MAIN)
    still_compiled, (notice,) = project.run("main.py", name)
    assert still_compiled == compiled
    assert consequence in notice and f"jax {jax.__version__}" in notice
    if name != "changed":  # That patch is code of the user's, which the key does not lead to.
        assert any(project.cache.glob("*.sjx")) == bool(compiled and consequence != "not stored")


def test_without_the_indexer_masks_run_eagerly(project):
    project.write("main.py", MAIN.replace("x if x[0] > 0 else -x", "x[x > 0]"))
    compiled, (notice,) = project.run("main.py", "jax._src.numpy.indexing:NDIndexer")
    assert "guarded" not in compiled and "select with a mask run eagerly" in notice


def test_with_no_private_name_at_all(project):
    project.write("main.py", MAIN)
    assert project.run("main.py", "all")[0] == []


def test_every_private_name_is_looked_up_that_way():
    for path in (ROOT / "specjit").rglob("*.py"):
        assert not re.search(r"^(from|import) jax\._src", path.read_text(), re.M), path
