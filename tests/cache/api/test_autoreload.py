"""After `%autoreload`, a wrapper that was imported earlier does what the plain function does."""

import pytest

pytestmark = pytest.mark.libraries

MAIN = """
    import json, os, pathlib, sys
    from IPython.core.interactiveshell import InteractiveShell
    shell = InteractiveShell.instance()

    def cell(text):
        (outcome := shell.run_cell(text)).raise_error()
        return outcome.result

    def write(version):
        path = pathlib.Path("edited.py")
        path.write_text(pathlib.Path(f"{version}.txt").read_text())
        os.utime(path, (os.path.getmtime(__file__) + 10 * version,) * 2)

    write(1)
    cell(sys.argv[2])
    cell(f"%load_ext autoreload\\n%autoreload {sys.argv[1]}")
    results = [cell(sys.argv[3])]
    for version in range(2, len(sys.argv) - 2):
        write(version)
        results.append(cell(sys.argv[version + 2]))
    print(json.dumps(results))
"""

DECORATED = """
    import jax, specjit
    def scale(x): return x * K
    @specjit.specialize(OPTIONS)
    def fast(x, MORE): return scale(x) + K
    @specjit.generated
    def made(x): return lambda x: scale(x) + K
    assigned = specjit.specialize(lambda x: scale(x) + K)
    LOSES
    def loses(x): return scale(x) + K
    GAINS
    def gains(x): return scale(x) + K
    def body(x): return scale(x) + K
    @specjit.lax.lax_wrapper(jax.lax.map)
    def my_map(f, xs): return f(xs[0]) + K
    class Model:
        @specjit.specialize
        def method(self, x): return scale(x) + K
        @classmethod
        @specjit.specialize
        def of_class(cls, x): return scale(x) + K
"""


def run(project, mode, versions, imports, *cells):
    for number, text in enumerate(versions, 1):
        project.write(f"{number}.txt", text)
    project.write("main.py", MAIN)
    return project.run("main.py", mode, imports, *cells, IPYTHONDIR=str(project.directory))


@pytest.mark.falls_back
@pytest.mark.parametrize("mode", ["2", "3"])
def test_each_kind_of_wrapper_runs_the_new_body(project, mode):
    def version(k, options, more):
        loses, gains = ("@specjit.specialize", "")[:: 1 if k == 2 else -1]
        text = DECORATED.replace("LOSES", loses).replace("GAINS", gains)
        return text.replace("OPTIONS", options).replace("MORE", more).replace("K", str(k))

    imports = """
import jax.numpy as jnp, specjit
from edited import *
model = Model()
held = [fast, made, assigned, loses, gains, model.method, Model.of_class]
held += [specjit.specialize(lambda x, f=fast: f(x)), lambda x: model.method(x)]
held += [lambda x: specjit.lax.cond(True, body, body, x)]
held += [lambda x, f=my_map: f(lambda v: scale(float(v)), jnp.array([x]))]
results = lambda: [float(f(1.0)) for f in held]
"""
    versions = version(2, "", ""), version(3, "", ""), version(4, "maxsize=5", "y=0")
    last = "[*results(), float(held[0](1.0, y=1)), held[0].cache_info().maxsize]"
    results = run(project, mode, versions, imports, "results()", "results()", last)
    assert results == [[4] * 11, [6] * 11, [8] * 12 + [5]]


def test_a_function_that_is_patched_in_place_gets_its_new_parameters(project):
    versions = [
        "def plain(x, n=2): return x * n",
        "def plain(x, n=3): return x * n",
        "def plain(x, n=3, *, plus=0): return x * n + plus",
        "def plain(x): return x",
        "def plain(x, n=3, *, plus=0): return x * n + plus",
    ]
    imports = """
import specjit
from edited import plain
fast = specjit.specialize(plain, static="n")
def result(**more):
    try:
        return float(fast(1.0, **more))
    except specjit.SpecjitError as error:
        return str(error).partition(",")[0]
"""
    cells = "result()", "result()", "result(plus=1)", "result()", "result()"
    assert run(project, "2", versions, imports, *cells) == [2, 3, 4, "static has 'n'", 3]
