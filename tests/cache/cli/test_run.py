"""`specjit run` against `python`, on unmodified programs."""

import py_compile
import re
import signal

import pytest
from support import ROOT

RUN = "-m", "specjit", "run"

MAIN = """
    import atexit, os, pickle, signal, sys
    print(sys.argv, sys.path[0], __name__, __file__, "jax" in sys.modules, sorted(globals()))
    os.environ["JAX_ENABLE_X64"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
    if "first" in sys.argv:
        import specjit.lax
    import jax

    class Own:
        pass

    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))) is Own))
    print(repr(jax.jit(lambda x: x * 2)(1.5)), len(jax.devices("cpu")), flush=True)
    exec(os.environ.get("END", ""))
"""


@pytest.mark.parametrize(
    "command",
    [["app/main.py", "--report", "-h", "--", "-m"], ["-m", "app.main", "first"], ["app", "é"]],
)
def test_the_program_sees_what_python_would_show_it(project, command):
    project.write("app/main.py", MAIN), project.write("app/__main__.py", MAIN)
    assert project.output(*RUN, *command) == project.output(*command)
    assert project.output(*RUN, "--report", "out/page.html", *command)[0] == 0
    assert re.search(
        r"0.00 s compiling.*\n.*<lambda> \(app/.*: 0 compiled, 1 loaded", project.errors
    )
    assert "&lt;lambda&gt;" in (project.directory / "out/page.html").read_text()


def test_a_compiled_script_and_its_annotations(project):
    source = project.write(
        "main.py",
        """
        x: int = 1
        import __main__
        print(sorted(globals()), __main__.__annotations__, type(__loader__).__name__)
        """,
    )
    for name in "main.pyc", "no_suffix":
        py_compile.compile(source, project.directory / name)
    for name in "main.py", "main.pyc", "no_suffix":
        code, output = project.output(*RUN, name)
        assert (code, output) == project.output(name) and "{'x': <class 'int'>}" in output
    project.write("other.pyc", "from another version of Python")
    assert project.output(*RUN, "other.pyc")[0] == 1 and "magic number" in project.errors


@pytest.mark.parametrize(
    ("end", "code"),
    [
        ("sys.exit(3)", 3),
        ("jax.jit(lambda x: 1 / 0)(1)", 1),
        ("os.kill(os.getpid(), signal.SIGINT); signal.pause()", -signal.SIGINT),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
    ],
)
def test_exit_codes_signals_and_tracebacks(project, end, code):
    project.write("main.py", MAIN)
    expected, errors = project.output("main.py", END=end), project.errors
    assert project.output(*RUN, "main.py", END=end) == expected and expected[0] == code
    assert project.errors.partition("specjit: ")[0] == errors


def test_bad_input(project):
    project.write("main.py", "import jax; print(jax.jit(lambda x: x)(1))")
    for arguments, message in [
        ([], "give a script"),
        (["missing.py"], "no file missing.py"),
        (["--report", "main.py", "main.py"], "HTML file to write"),
        (["-m", "missing"], "No module named missing"),
    ]:
        assert project.output(*RUN, *arguments)[0] != 0 and message in project.errors
    unusable = {"SPECJIT_CACHE_DIR": "s4://bucket"}
    assert project.output(*RUN, "--report", "main.py/page.html", "main.py", **unusable) == (
        0,
        "1\n",
    )
    assert "without the cache" in project.errors and "no report" in project.errors


def test_the_programs_own_jax_cache_wins(project):
    project.write(
        "main.py",
        """
        import jax
        jax.config.update("jax_compilation_cache_dir", "own")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.numpy.ones(3)
        """,
    )
    project.output(*RUN, "main.py")
    assert any(project.directory.glob("own/*")) and not (project.cache / "jax").exists()


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("script", "function"),
    [
        ("optimistix_fit", "least_squares"),
        ("keras_fit", "Trainer.train_step"),
        ("nnx_train", "step"),
    ],
)
def test_a_librarys_own_api(project, script, function):
    def loads(expected):
        assert (
            project.output(*RUN, "--report", "page.html", "main.py", PYTHONHASHSEED="0") == expected
        )
        rows = (project.directory / "page.html").read_text().split("<tr id")
        return "loaded from the store" in next(row for row in rows if f"<b>{function}</b>" in row)

    project.write("main.py", (ROOT / f"benchmarks/scripts/{script}.py").read_text())
    plain = project.output("main.py", PYTHONHASHSEED="0")
    assert plain[0] == 0 and [loads(plain), loads(plain)] == [False, True]
    project.edit("main.py", "RATE = 1.2", "RATE = 1.4")
    edited = project.output("main.py", PYTHONHASHSEED="0")
    assert edited != plain and not loads(edited)


LIBRARY_STATE = """
    import os, sys
    os.environ["KERAS_BACKEND"] = "jax"
    import jax, keras, numpyro
    from numpyro import distributions, handlers

    k = int(sys.argv[1])
    keras.config.set_dtype_policy(["float32", "mixed_bfloat16"][k])
    print(jax.jit(lambda x: keras.layers.ReLU()(x))(jax.numpy.ones(2)).dtype)
    with handlers.substitute(data={"a": k + 2.0}):
        print(jax.jit(lambda x: x * numpyro.param("a", 1.0))(1.0))
    with handlers.trace() as seen:
        jax.jit(lambda x: numpyro.deterministic("b", x))(1.0)
    numpyro.enable_validation(bool(k))
    print(list(seen), jax.jit(lambda x: distributions.Exponential(1.0).log_prob(x))(-1.0))
"""


@pytest.mark.libraries
def test_a_librarys_handlers_policies_and_switches_are_followed(project):
    project.write("main.py", LIBRARY_STATE)
    expected = {k: project.output("main.py", k) for k in "01"}
    assert expected["0"][0] == 0 and expected["0"] != expected["1"]
    assert [project.output(*RUN, "main.py", k) for k in "010"] == [expected[k] for k in "010"]


HIDDEN = """
    import os
    def read():
        return float(read.__doc__)
    read.__doc__ = os.environ["HIDDEN"]
"""


def test_verify_finds_what_a_library_hides_and_a_new_pytree_misses(project):
    project.write("site-packages/hidden.py", HIDDEN)
    project.write(
        "main.py",
        """
        import sys, jax, hidden
        class Pair:
            pass
        if "register" in sys.argv:
            jax.tree_util.register_pytree_node(Pair, lambda _: ((1, 2), None), lambda *_: Pair())
        pair = Pair()
        print(jax.jit(lambda x: x * hidden.read() * len(jax.tree.leaves(pair)))(1.0))
        """,
    )
    path = {"PYTHONPATH": str(project.directory / "site-packages")}
    assert project.output(*RUN, "main.py", HIDDEN="2", **path) == (0, "2.0\n")
    assert project.output(*RUN, "main.py", HIDDEN="2", SPECJIT_VERIFY="1", **path) == (0, "2.0\n")
    assert project.output(*RUN, "main.py", HIDDEN="3", SPECJIT_VERIFY="1", **path) == (1, "")
    assert "differs from a fresh trace" in project.errors
    assert project.output(*RUN, "main.py", "register", HIDDEN="2", **path) == (0, "4.0\n")
