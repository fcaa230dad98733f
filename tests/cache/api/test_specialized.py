"""The decorators' options, the object that they return, and the reports about it."""

import copy
import dataclasses
import inspect
import json
import logging
import pickle
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_same, check

import specjit
from specjit import SpecjitError, specialize

x = np.arange(6, dtype="float32").reshape(2, 3)
spec = jax.ShapeDtypeStruct(x.shape, x.dtype)


@specialize(static="dims")
def total(x: jax.Array, dims: tuple = (0,)) -> jax.Array:
    """Adds up."""
    return x.sum(dims)


class Model:
    @specialize
    def apply(self, x):
        """Doubles."""
        return x * 2


def test_it_looks_like_the_function():
    assert isinstance(total, specjit.Specialized)
    assert (total.__name__, total.__doc__) == ("total", "Adds up.")
    assert inspect.signature(total) == inspect.signature(total.__wrapped__)
    assert pickle.loads(pickle.dumps(total)) is total is copy.deepcopy(total)
    assert_same(pickle.loads(pickle.dumps(specialize(abs)))(-x), x)


def test_it_binds_as_a_method(events):
    model = Model()
    assert (model.apply.__name__, model.apply.__doc__) == ("apply", "Doubles.")
    assert list(inspect.signature(model.apply).parameters) == ["x"]
    assert model.apply == model.apply != Model().apply
    model.apply.precompile(spec)
    check(model.apply, x)
    assert events.compiles("apply") == specjit.stats(model.apply).compiles == 1
    assert_same(model.apply.lower(x).compile()(x), pickle.loads(pickle.dumps(model.apply))(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static": "dim"}, r"'dim'.*'x' \(0\), 'dims' \(1\)"),
        ({"static": 2}, "not a parameter"),
        ({"static": [1.0]}, "names or positions"),
        ({"donate_argnames": "y"}, "not a parameter"),
        ({"static": "x", "donate_argnums": 0}, "both static and donated"),
        ({"statics": "x"}, "Did you mean 'static'.*donate_argnames"),
        ({"maxsize": 0}, "positive int"),
        ({"maxsize": True}, "positive int"),
        ({"persist": "yes"}, "True or False"),
        ({"buckets": {"x": 0}}, "specjit.Bucket"),
    ],
)
@pytest.mark.parametrize("decorator", [specialize, specjit.generated])
def test_bad_options_fail_at_decoration(decorator, options, message):
    with pytest.raises(SpecjitError, match=message):
        decorator(total.__wrapped__, **options)


def test_an_option_given_by_position_is_explained():
    with pytest.raises(SpecjitError, match="Options go by keyword"):
        specialize("dims")


def test_generated_calls_its_factory_once_a_signature_outside_any_trace():
    seen = []

    @specjit.generated(static="n")
    def f(tree, n, k=3):
        seen.append((tree, n, isinstance(jnp.ones(1) + 1, jax.core.Tracer)))
        return lambda tree, n, k: tree["x"][:n] * k * tree["x"].ndim

    for _ in range(3):
        assert_same(f({"x": x}, 1), x[:1] * 6)
    assert_same(jax.jit(lambda v: f({"x": v}, 2))(x), x * 6)
    assert seen == [({"x": spec}, 1, False), ({"x": spec}, 2, False)]
    with pytest.raises(SpecjitError, match="must return the implementation"):
        specjit.generated(lambda x: 3)(x)


def test_ahead_of_time_methods(events):
    @specialize(static="dims", donate_argnames="y")
    def f(x, dims, n, flag, y):
        return x.sum(dims)[:n], y + flag

    f.precompile(spec, 0, 2, True, y=spec)
    expected = f(x, 0, 2, True, x)
    assert (events.compiles("f"), f.cache_info()[:2]) == (1, (1, 0))
    assert [s.shape for s in f.eval_shape(spec, 0, 2, True, spec)] == [(2,), (2, 3)]
    assert "reduce_sum" in str(f.trace(spec, 0, 2, True, spec).jaxpr)
    compiled = f.lower(spec, 0, 2, flag=True, y=spec).compile()
    assert_same(compiled(x, y=(donated := jnp.array(x))), expected)
    assert donated.is_deleted()


@pytest.mark.parametrize("method", ["precompile", "lower", "trace", "eval_shape"])
def test_ahead_of_time_methods_say_when_they_need_a_value(method, unconverted):
    for plain in lambda x, n: x if x[0, 0] > 0 else -x, lambda x, n: x[:n]:
        with pytest.raises(SpecjitError, match="Pass real values"):
            getattr(specialize(plain), method)(spec, jax.ShapeDtypeStruct((), "int32"))


@pytest.mark.parametrize("kind", [np.array, jnp.array])
def test_a_lowered_path_refuses_another(unconverted, kind):
    compiled = specialize(lambda x: x if x.sum() > 0 else -x).lower(kind(x)).compile()
    assert_same(compiled(kind(x)), x)
    with pytest.raises(Exception, match="lowered for another path"):
        jax.block_until_ready(compiled(kind(-x)))


def test_stats():
    f = specialize(lambda x: x + 1)
    check(f, x), check(specialize(abs), x)
    one, everything = specjit.stats(f), specjit.stats()
    assert (one.hits, one.misses, one.compiles, one.size) == (
        3,
        1,
        1,
        1,
    ) and one.compile_seconds > 0
    assert json.loads(json.dumps(everything.as_dict()))["hits"] == everything.hits == 6
    assert str(everything).splitlines()[-1].split()[:3] == ["total", "6", "2"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.hits = 0
    specjit.reset_stats()
    f(x)
    assert (specjit.stats(f).hits, specjit.stats(f).compiles, specjit.stats(f).size) == (1, 0, 1)
    with pytest.raises(SpecjitError, match="Expected a function from specialize"):
        specjit.stats(abs)


@dataclasses.dataclass
class Config:
    gain: float


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"x": x[:1]}, "batch['x']: f32[2,3] -> f32[1,3]"),
        ({"x": x.astype("int32")}, "batch['x']: f32[2,3] -> i32[2,3]"),
        ({"k": np.float32(1)}, "batch['k']: f32[] (weak type) -> f32[]"),
        ({"mode": "b"}, "batch['mode']: 'a' -> 'b'"),
        ({"config": Config(2.0)}, "batch['config'].gain: 1.0 -> 2.0"),
        ({"more": 1}, "batch (tree): "),
    ],
)
def test_explain_names_the_change(change, text, caplog):
    f, batch = (
        specialize(lambda batch: batch["x"] * batch["config"].gain + ord(batch["mode"])),
        {"x": x, "k": 1.0, "mode": "a", "config": Config(1.0)},
    )
    f(batch)
    with caplog.at_level(logging.INFO, "specjit"):
        f(batch | change)
    assert specjit.explain(f).splitlines()[-1].strip().startswith(text)
    assert ";" not in specjit.explain(f) and text in caplog.text


def test_max_compiles_explains_a_changed_setting():
    f = specialize(lambda x: x @ x.T)
    with specjit.max_compiles(1):
        f(x), f(x)
    with (
        pytest.raises(AssertionError, match="jax_default_matmul_precision: None -> highest"),
        specjit.max_compiles(0),
        jax.default_matmul_precision("highest"),
    ):
        f(x)


def test_a_compiled_program_takes_each_form_of_the_arguments():
    @specialize(static="dims")
    def f(tree, dims, flag):
        return getattr(tree["x"], tree["how"])(dims) * flag

    tree = {"x": x, "how": "sum"}
    compiled, expected = f.lower(tree, 0, True).compile(), f(tree, 0, True)
    assert isinstance(compiled, jax.stages.Compiled)
    for arguments in (tree, 0, True), (tree, True), ({"x": x, "how": None},):
        assert_same(compiled(*arguments), expected)
    for arguments in (tree, 1, True), (tree, False), (tree | {"how": "max"}, 0, True):
        with pytest.raises(TypeError, match="lowered for another value"):
            compiled(*arguments)
    with pytest.raises(TypeError, match=r"tree\['x'\]"):
        compiled(tree | {"x": x[:1]}, 0, True)


def test_arguments_keep_their_names_in_jaxs_errors():
    f = specialize(lambda n, batch: batch["x"][0, 0] > 0 and n, auto=False, fallback=False)
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"argument batch\['x'\]"):
        f(1, {"x": x})


def test_a_lowered_path_refuses_other_numbers():
    compiled = specialize(lambda x, t: x * t if t / 0.001 >= 1000 else x).lower(x, 1.0).compile()
    assert_same([compiled(x, 1.0), compiled(x, jnp.asarray(2.0))], [x, x * 2])
    with pytest.raises(jax.errors.JaxRuntimeError, match="lowered for another path"):
        compiled(x, 0.5)


def test_eval_shape_has_the_out_shardings():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("d",)), jax.P("d"))
    assert specialize(lambda x: x * 2, out_shardings=split).eval_shape(spec).sharding == split


def test_an_exported_function_has_all_its_paths():
    def plain(x, rate):
        if x.sum() > 0 and rate > 1:
            return x * rate
        return -x if x.min() < 0 else x + 1

    exported = jax.export.export(specialize(plain))(x, 2.0)
    for arguments in (x, 2.0), (x, 0.5), (-x, 2.0):
        assert_same(exported.call(*arguments), plain(*arguments))
    with pytest.raises(SpecjitError, match="cannot be exported, since its paths differ"):
        jax.export.export(specialize(lambda x: x if x.sum() > 0 else x[0]))(x)


class Scaler:
    def __init__(self):
        self.gain, self.bound, self.wrapped = 2.0, self.decorated, specialize(self.plain)

    def plain(self, x):
        return x * self.gain

    @specialize
    def decorated(self, x):
        return self.plain(x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_copy_of_an_object_computes_with_its_own_state(clone):
    original = Scaler()
    twin = clone(original)
    twin.gain = 5.0
    assert [twin.bound(1.0), twin.wrapped(1.0), original.wrapped(1.0)] == [5, 5, 2]
    assert [clone(f)(1.0) for f in (twin.bound, twin.wrapped)] == [5, 5]
    assert copy.copy(twin.bound)(1.0) == 5


def test_a_function_of_main_goes_to_a_worker(project):
    project.write(
        "main.py",
        """
        import pickle, joblib, specjit

        GAIN = 3

        @specjit.specialize(static="n")
        def power(x, n=2):
            return GAIN * x if n == 1 else x * power(x, n - 1)

        class Model:
            @specjit.specialize
            def apply(self, x):
                return power(x)

        assert pickle.loads(pickle.dumps(power)) is power
        jobs = [joblib.delayed(f)(2.0) for f in (power, Model().apply)]
        print([float(result) for result in joblib.Parallel(2)(jobs)])
        """,
    )
    assert project.run() == [12, 12]


@pytest.mark.parametrize("release", [1, 2])
def test_a_pickle_from_a_release_loads(project, release):
    sample = ROOT / f"tests/samples/functions-v{release}.pickle"
    source = f"f, method, wrapper, bucket, stats, error = pickle.load(open({str(sample)!r}, 'rb'))"
    calls = "float(f(np.ones(3))), float(method(-2.0)), wrapper(-3)"
    result = f"[{calls}, bucket.fill, stats.hits, len(error.args)]"
    project.write("main.py", f"import pickle, numpy as np\n{source}\nprint({result})")
    assert project.run() == [3, 2, 3, 7, 5, 1]


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_a_pickle_names_public_paths_only(module):
    bucket = specjit.Bucket({"x": 0}, out_axes=0)
    f = specjit.specialize(jax.lax.stop_gradient, buckets=bucket, maxsize=3)
    with pytest.raises(ValueError) as error:
        specjit.specialize(maxsize=0)
    wrapper = specjit.lax.lax_wrapper(abs)(abs)
    values = [f, f.__get__(jnp.ones(3)), f.cache_info(), specjit.stats(f), error.value, wrapper]
    values += [specjit.specialize, specjit.lax.lax_wrapper, specjit.fake_jit]
    values += [specjit.lax.scan, specjit.FallbackWarning("a"), specjit.Event("miss", "f", "new")]
    data = module.dumps(values)
    assert b"specjit._" not in data
    again = pickle.loads(data)
    assert [*map(type, again)] == [*map(type, values)]
    assert again[1]().tolist() == [1, 1, 1] and again[0].cache_info().maxsize == 3
    assert again[4].args == error.value.args


def test_a_jitted_function_that_was_unpickled():
    f = specjit.specialize(pickle.loads(cloudpickle.dumps(jax.jit(lambda x: x * 2))))
    assert [float(f(x)) for x in (1.0, 2.0)] == [2, 4]
    assert specjit.stats(f).compiles == 1


def test_a_faked_pmap_opens_from_a_release_and_needs_no_private_module(project):
    sample = ROOT / "tests/samples/fake-pmap-v2.pickle"
    data = cloudpickle.dumps(specjit.fake_pmap(lambda x: x + 1, jit_result=True))
    # Its globals are labelled with their module, but nothing is taken from there.
    assert data.count(b"specjit._") == data.count(b"specjit._cache.testing") == 2
    assert pickle.loads(data)(jnp.ones(2)).tolist() == [2, 2]
    if sys.version_info[:2] == (3, 12):  # The sample holds bytecode.
        source = f"print(pickle.load(open({str(sample)!r}, 'rb'))(np.ones(2)).tolist())"
        project.write("main.py", f"import pickle, numpy as np\n{source}")
        assert project.run() == [2, 2]


def test_what_a_call_raises_or_reports_pickles_by_public_paths_too():
    f, heard = specjit.specialize(lambda x: sum(row for row in x[x > 0]), fallback=False), []
    specjit.add_listener(heard.append)
    with pytest.raises(specjit.SpecjitError) as error:
        f(jnp.ones(3))
    specjit.remove_listener(heard.append)
    values = [error.value, specjit.explain(f), *heard]
    data = pickle.dumps(values)
    assert b"specjit._" not in data
    assert [*map(str, pickle.loads(data))] == [*map(str, values)]
