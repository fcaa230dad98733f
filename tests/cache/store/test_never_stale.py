"""Each kind of edit, in real processes, against plain `jax.jit`.

Starting a process is slow, so one program holds a function for each kind. It runs cold, then
moved and with harmless edits, then with every value changed.
"""

import shutil

import pytest
from support import Project

HELPERS = """
    import functools, os, jax

    FACTOR = __VALUE__

    def scale(x):
        return x * __VALUE__

    @jax.jit
    def jitted(x):
        return x * __VALUE__

    @functools.lru_cache
    def remembered():
        return float(os.environ["READ_EARLY"])

    @functools.cache
    def not_run_yet(n):
        return n * __VALUE__

    def unrelated():
        return "harmless"
"""

LIBRARY = """
    import dataclasses
    import jax.numpy as jnp

    @dataclasses.dataclass
    class Options:  # Its generated docstring holds an address.
        norm: object = lambda x: x

    SETTING, OPTION, TABLE = 1.0, None, {"k": 1.0}

    def reads_option(x):
        return x if OPTION is None else x * OPTION

    def reads_table(x):
        return x * TABLE["k"]

    def calls_helper(x):
        return helper(x)

    def helper(x):
        return x

    def calls_jax(x):
        return jnp.cbrt(x)

    def reads_module(module):
        return module.SCALE

    def reads_setting(x):
        return x * SETTING

    class Layer:
        def method(self, x):
            return x

    def makes_layer(x):
        return Layer().method(x)
"""

SETTINGS = """
    SCALE = __VALUE__
    if SCALE != 2:
        NEW = True

    def scale(x):
        return x * __VALUE__
"""

MAIN = """
    import dataclasses, enum, functools, json, operator, os, types
    import jax, jax.numpy as jnp, numpy as np, specjit
    import edited_library, helpers, library, settings

    CASES = {}

    def case(function):
        CASES[function.__name__] = function
        return function

    GLOBAL = __VALUE__
    TABLE = np.ones(5000, "float32")
    TABLE[4321] = __VALUE__
    DEVICE_TABLE = jnp.asarray(TABLE)
    REGISTRY = {"op": helpers.scale, "tags": {"a", "b", "c"}}

    @case
    def body(x): return x * __VALUE__
    @case
    def helper(x): return helpers.scale(x)
    @case
    def jitted_helper(x): return helpers.jitted(x)
    @case
    def memoized_helper(x): return x * helpers.remembered()
    @case
    def memoized_helper_not_run_yet(x): return x * helpers.not_run_yet(2)
    @case
    def a_global(x): return x * GLOBAL
    @case
    def default(x, k=__VALUE__): return x * k
    @case
    def array_changed_in_place(x): return (x[0] * TABLE).sum()
    @case
    def device_array(x): return (x[0] * DEVICE_TABLE).sum()
    @case
    def registry(x): return REGISTRY["op"](x)
    @case
    def module_passed_around(x): return (lambda module: x * module.FACTOR)(helpers)
    @case
    def module_has_attribute(x): return x * (2 if hasattr(settings, "NEW") else 3)
    @case
    def module_dict(x): return x * settings.__dict__.get("SCALE", 1)
    @case
    def module_listed(x): return x * len([name for name in dir(settings) if name.isupper()])
    GET = operator.attrgetter("scale")
    @case
    def module_through_getter(x): return GET(settings)(x)
    @case
    def module_read_by_library(x): return x * library.reads_module(settings)

    def make_class(k):
        class Layer:
            def __call__(self, x): return x * k + 1
        return Layer
    FIRST, SECOND = make_class(2), make_class(3)
    LAYERS = [FIRST, SECOND, FIRST if __VALUE__ == 2 else SECOND]
    @case
    def classes_from_one_factory(x):
        return functools.reduce(lambda x, layer: layer()(x), LAYERS, x)
    @case
    def imported_inside(x):
        from late import FACTOR
        return x * FACTOR
    @case
    def environment(x): return x * float(os.environ["READ_IN_TRACE"])

    def make(k):
        def closure(x): return x * k
        return closure
    case(make(__VALUE__))

    class Base:
        rate = __VALUE__
    class Model(Base):
        def __init__(self): self.gain = 1.0
        @property
        def total(self): return self.gain * self.rate
    class Plain:
        pass
    model, instance = Model(), Plain()
    instance.gain = __VALUE__
    class Mode(enum.Enum):
        FAST = __VALUE__

    @case
    def class_attribute(x): return x * model.total
    @case
    def instance_attribute(x): return x * instance.gain
    @case
    def enum_value(x): return x * Mode.FAST.value

    class Node:
        def __init__(self, value): self.value = value
    jax.tree_util.register_pytree_node(
        Node, lambda n: ([n.value * __VALUE__], None), lambda _, c: Node(*c)
    )
    @case
    def pytree_rule(x): return jax.tree.leaves(Node(x))[0]

    @jax.custom_vjp
    def backward(x): return x.sum()
    backward.defvjp(lambda x: (x.sum(), x), lambda x, g: (x * g * __VALUE__,))
    @case
    def vjp_rule(x): return jax.grad(backward)(x)

    @jax.custom_jvp
    def forward(x): return x.sum()
    forward.defjvp(lambda p, t: (p[0].sum(), t[0].sum() * __VALUE__))
    @case
    def jvp_rule(x): return jax.grad(forward)(x)

    @case
    def patched_function(x): return jnp.sinh(x)
    @case
    def patched_inside_library(x): return library.calls_helper(x)
    @case
    def patched_with_library_function(x): return library.calls_jax(x)
    @case
    def patched_method(x): return library.makes_layer(x)
    @case
    def library_setting(x): return library.reads_setting(x)
    @case
    def library_option(x): return library.reads_option(library.Options().norm(x))
    @case
    def library_table(x): return library.reads_table(x)
    @case
    def patched_and_found_by_name(x): return getattr(jax.nn, "soft" + "_sign")(x)
    @case
    def patched_rule(x): return jax.grad(lambda x: jax.nn.relu(x).sum())(x)
    @functools.singledispatch
    def overloaded(value): return 0
    overloaded.register(int, lambda value: __VALUE__)
    @case
    def single_dispatch(x): return x * overloaded(1)
    @case
    def installed_file(x): return edited_library.scale(x)

    if __VALUE__ != 2.0:
        jnp.sinh = lambda x: x
        library.helper = lambda x: x * 9
        jnp.cbrt = jnp.sqrt
        library.Layer.method = lambda self, x: x * 9
        library.SETTING = library.OPTION = library.TABLE["k"] = 9.0
        jax.nn.soft_sign = jnp.negative
        jax.nn.relu.defjvps(lambda g, answer, x: g * 9)

    x = jnp.arange(1.0, 3.0) + float(os.environ.get("SHIFT", 0))
    helpers.jitted(x), helpers.remembered()
    report = {}
    for name, plain in CASES.items():
        f = specjit.specialize(plain, persist=True)
        with jax.no_tracing(bool(os.environ.get("MUST_HIT"))):
            try:
                ours = f(x).tolist()
            except RuntimeError:
                ours = None
        why = specjit.explain(f)
        report[name] = dict(ours=ours, loaded="loaded from the store" in why, why=why)
    for name, plain in CASES.items():
        report[name]["jit"] = jax.jit(plain)(x).tolist()
    print(json.dumps(report))
"""

FILES = {
    "main.py": MAIN,
    "helpers.py": HELPERS,
    "settings.py": SETTINGS,
    "late.py": "FACTOR = __VALUE__",
    "site-packages/library.py": LIBRARY,
    "site-packages/edited_library.py": "def scale(x): return x * __VALUE__",
}
KINDS = [line.split()[1].partition("(")[0] for line in MAIN.split("@case\n")[1:]] + ["closure"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = tmp_path_factory.mktemp("stale")
    project = Project(base / "project", base / "cache")

    def run(value, comment="", **variables):
        for name, text in FILES.items():
            text = text.replace("__VALUE__", value).replace("harmless", f"harmless{len(comment)}")
            project.write(name, text if "site-packages" in name else comment + text)
        path = str(project.directory / "site-packages")
        return project.run(READ_EARLY=value, READ_IN_TRACE=value, PYTHONPATH=path, **variables)

    cold = run("2.0", PYTHONHASHSEED="1")
    project.move()
    control = run("2.0", "    # A comment.\n\n", PYTHONHASHSEED="2", SHIFT="1", MUST_HIT="1")
    return cold, control, run("3.0")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_misses_and_the_control_hits(runs, kind):
    cold, control, edited = (run[kind] for run in runs)
    assert [run["loaded"] for run in (cold, control, edited)] == [0, 1, 0], control["why"]
    assert all(run["ours"] == run["jit"] for run in (cold, control, edited))
    assert edited["jit"] != cold["jit"]


def test_explain_names_what_changed(runs):
    edited = runs[2]
    assert "helpers.scale changed" in edited["helper"]["why"]
    assert "variable READ_IN_TRACE changed" in edited["environment"]["why"]
    assert "library.helper was replaced" in edited["patched_inside_library"]["why"]
    assert "edited_library.py changed" in edited["installed_file"]["why"]


def test_an_edit_is_named_before_what_tells_the_stored_calls_apart(project):
    for factor in 2, 3:
        project.write(
            "main.py",
            f"""
            import jax.numpy as jnp, specjit
            def helper(x):
                return x * {factor}
            f = specjit.specialize(lambda p: helper(sum(p.values())), persist=True)
            for keys in "ab", "ba":
                f({{key: jnp.ones(2) for key in keys}})
            print(specjit.explain(f))
            """,
        )
        _, said = project.output("main.py")
    assert said.count("built anew: helper changed") == 2, said


SMALL = """
    import json, jax, specjit, hidden
    f = specjit.specialize(lambda x: x * hidden.read(), persist=True)
    try:
        result = float(f(jax.device_put(1.0)))
    except specjit.SpecjitError as error:
        result = str(error)
    print(json.dumps([result, "loaded from the store" in specjit.explain(f), specjit.explain(f)]))
"""
HIDDEN = """
    import os
    def read():
        return float(read.__doc__)
    read.__doc__ = os.environ.get("HIDDEN", "2")
"""


@pytest.mark.cpu
def test_the_process_is_in_the_key_and_verify_finds_the_rest(project):
    project.write("main.py", SMALL)
    project.write("site-packages/hidden.py", HIDDEN)

    def run(**variables):
        return project.run(PYTHONPATH=str(project.directory / "site-packages"), **variables)

    assert [run()[:2], run(SPECJIT_VERIFY="1")[:2]] == [[2, 0], [2, 1]]
    assert "differs from a fresh trace" in run(SPECJIT_VERIFY="1", HIDDEN="3")[0]
    for variables, cause in [
        ({"JAX_DEFAULT_MATMUL_PRECISION": "highest"}, "jax_default_matmul_precision"),
        (
            {"XLA_FLAGS": "--xla_force_host_platform_device_count=4 --xla_cpu_max_isa=AVX"},
            "XLA_FLAGS",
        ),
        ({"JAX_NUM_CPU_DEVICES": "2"}, "devices"),
    ]:
        _, loaded, why = run(**variables)
        assert (loaded, cause in why) == (0, True)


def test_an_entry_depends_on_the_packages_that_were_imported(project):
    def install(name):
        project.write(f"site-packages/{name}.dist-info/top_level.txt", name.partition("-")[0])

    def run():
        return project.run(PYTHONPATH=str(project.directory / "site-packages"))

    project.write("main.py", SMALL)
    project.write("site-packages/hidden.py", HIDDEN)
    install("hidden-1"), install("unused-1")
    assert run()[1] == 0
    for name, loaded in ("unused", 1), ("hidden", 0):
        shutil.rmtree(project.directory / f"site-packages/{name}-1.dist-info")
        install(f"{name}-2")
        assert (last := run())[1] == loaded
    assert "the package hidden-1 is no longer installed" in last[2]


def test_an_installed_package_that_uses_specjit_is_user_code(project):
    project.write("main.py", "import app")
    app = """
        import os, jax, specjit
        SETTINGS = {"k": float(os.environ["K"])}
        f = specjit.specialize(lambda x: x * SETTINGS["k"], persist=True)
        print([float(f(jax.device_put(1.0))), specjit.stats(f).disk_hits])
    """
    project.write("site-packages/app/__init__.py", app)
    path = str(project.directory / "site-packages")
    assert [project.run(PYTHONPATH=path, K=k) for k in "223"] == [[2, 0], [2, 1], [3, 0]]


def test_a_trace_that_cannot_be_watched_is_not_stored(project):
    project.write(
        "main.py",
        """
        import json, os, sys, specjit
        f = specjit.specialize(lambda x: x * float(os.environ["GAIN"]), persist=True)
        if "debugger" in sys.argv:  # Its prompt runs inside a trace function.
            sys.settrace(lambda *_: sys.settrace(None) or f(1.0) is None)
            (lambda: None)()
        print(json.dumps([float(f(1.0)), "not stored" in specjit.explain(f)]))
        """,
    )
    assert project.run("main.py", "debugger", GAIN="2") == [2, True]
    assert project.run(GAIN="5") == [5, False]


def test_a_python_whose_prefix_is_a_symlink(project):
    project.write(
        "main.py",
        """
        import os, sys
        os.symlink(sys.base_prefix, "opt")  # As Homebrew's sitecustomize does.
        sys.base_prefix = sys.base_exec_prefix = os.path.abspath("opt")
        sys.modules.pop("sysconfig", None)
        import specjit
        specjit.specialize(lambda x: x * 2, persist=True)(1.0)
        print(len(os.listdir(os.environ["SPECJIT_CACHE_DIR"])))
        """,
    )
    project.run()
    assert len(list(project.cache.glob("*.sjx"))) == 1
