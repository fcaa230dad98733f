"""The usual idioms of heavy libraries."""

import pytest
from support import ROOT

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize(
    "workload", ["diffrax", "keras", "numpyro", "optimistix", "equinox", "nnx", "blackjax"]
)
def test_it_loads_in_a_second_process(project, workload):
    project.write("empty.py", "")
    script = ROOT / "benchmarks/programs/first_result.py"
    expected = project.run(script, workload, "jit", PYTHONHASHSEED="1")["checksum"]
    runs = [project.run(script, workload, "specjit", PYTHONHASHSEED=seed) for seed in "12"]
    assert [(run["skipped"], run["checksum"]) for run in runs] == [(0, expected), (1, expected)]


def test_a_keras_model_is_followed_and_not_traced_in_vain(project):
    main = """
        import json, jax, numpy as np, specjit, workloads
        keras, model = workloads.keras_model()
        def call(function):
            variables = model.trainable_variables, model.non_trainable_variables
            values = ([v.value for v in part] for part in variables)
            return function(*values, workloads.features)[0]
        f, same = specjit.specialize(model.stateless_call), []
        for activation in jax.nn.relu, jax.nn.relu, jax.nn.tanh, jax.nn.relu:
            model.layers[0].activation = activation
            keras.layers.Dense(1)  # Keras counts the names that it gives.
            model.layers[0].kernel.assign(model.layers[0].kernel + 0.1)
            same.append(bool(np.allclose(call(f), call(model.stateless_call), atol=1e-4)))
        print(json.dumps([same, specjit.stats(f).misses, specjit.stats(f).fallbacks]))
    """
    project.write("main.py", main)
    assert project.run(PYTHONPATH=str(ROOT / "benchmarks/programs")) == [[True] * 4, 2, 0]


@pytest.mark.parametrize("solver", ["GaussNewton", "Dogleg"])
def test_an_optimistix_state_that_holds_a_jaxpr(project, solver):
    main = """
        import json, sys, equinox, jax, jax.numpy as jnp, numpy as np, optimistix, specjit
        solver, y = getattr(optimistix, sys.argv[1])(1e-5, 1e-5), jnp.array([2.0, 3.0])
        fn, shape = lambda y, _: (y**2 - 2, None), jax.ShapeDtypeStruct((2,), "float32")
        step = lambda y, state: solver.step(fn, y, None, {}, state, frozenset())[:2]
        f, same = specjit.specialize(step, fallback=False), []
        state = solver.init(fn, y, None, {}, shape, None, frozenset())
        for _ in range(5):
            expected, (y, state) = step(y, state)[0], f(y, state)
            same.append(bool(np.allclose(y, expected)))
        traces, state = [], solver.init(fn, y, None, {}, shape, None, frozenset())
        theirs = equinox.filter_jit(lambda *args: (traces.append(None), step(*args))[1])
        for _ in range(5):
            y, state = theirs(y, state)
        print(json.dumps([same, specjit.stats(f).as_dict(), len(traces)]))
    """
    project.write("main.py", main)
    same, stats, traces = project.run("main.py", solver)
    assert all(same) and 1 <= stats["compiles"] <= traces
    assert stats["misses"] <= traces + 1  # Its first state has NumPy arrays
    assert stats["fallbacks"] == stats["failed_traces"] == 0


def test_a_notebook_follows_redefined_globals_and_helpers(project):
    main = """
        import json
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        def cell(text):
            (outcome := shell.run_cell(text, store_history=True)).raise_error()
            return outcome.result
        cell("import specjit\\nLR = 2.0\\ndef helper(x): return x + 1")
        cell("class Model:\\n    def scale(self): return 1\\nmodel = Model()")
        cell("@specjit.specialize\\ndef step(x): return helper(x) * LR * model.scale()")
        edits = ["unrelated = 1", "LR = 10.0", "def helper(x): return x + 2"]
        edits += ["class Model:\\n    def scale(self): return 2\\nmodel = Model()"]
        edits += ["def helper(x):\\n    # Only a comment is new.\\n    return x + 2", "LR = 2.0"]
        results = [(cell(edit), cell("float(step(1.0))"))[1] for edit in ["pass", *edits]]
        seen = cell("specjit.stats(step).misses, specjit.explain(step)")
        print(json.dumps([results, *seen]))
    """
    project.write("main.py", main)
    results, misses, explained = project.run(IPYTHONDIR=str(project.directory))
    assert (results, misses) == ([4, 4, 20, 30, 60, 60, 12], 4)
    assert "LR: 2.0 -> 10.0" in explained
