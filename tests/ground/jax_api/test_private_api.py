"""Each thing that we assume of JAX's internals."""

import dataclasses
import enum
import functools
import operator
import pickle
import platform
import threading
import types

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries import optimizers
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import ad

from specjit._ground import origins
from specjit._ground.jax_api import (
    array_reads,
    buffers,
    context,
    cpp_dispatch,
    dimension_hooks,
    jaxpr_digests,
    jaxprs,
    rules,
    serialization,
    stages,
    tracer_hooks,
    trees,
    xla_compile,
)
from specjit._ground.python import cleanup


def compile_flat(function, *arguments):
    return jax.jit(lambda *inputs: [function(*inputs)]).lower(*arguments).compile()


@pytest.fixture
def dispatcher():
    """A C++ dispatcher that doubles its first argument, and the list of its misses."""
    compiled, misses = compile_flat(lambda x: x * 2, jnp.ones(2)), []

    def on_miss(key, world, *arguments):
        misses.append(key)
        if not context.at_top_level() or arguments[0].shape != (2,):
            return None, None, False
        taken = [True] + [False] * (len(arguments) - 1)
        run = cpp_dispatch.run(compiled, arguments, taken)
        result = cpp_dispatch.Deferred(tuple, run.outputs), cpp_dispatch.Tick(iter(range(100)))
        return "missed", cpp_dispatch.make_row(run, result), False

    return cpp_dispatch.cpp_dispatcher("double", on_miss, cpp_dispatch.Registry(), 64), misses


def test_cpp_runs_a_row_and_rebuilds_its_tree_on_each_hit(dispatcher):
    route, misses = dispatcher
    assert route(0, 0, jnp.ones(2), jnp.ones(5)) == "missed"
    for count in range(3):
        (doubled,), tick = route(0, 0, jnp.full(2, 3.0, "float32"), jnp.ones(5))
        assert (doubled.tolist(), tick) == ([6, 6], count)
    assert len(misses) == 1


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.default_device(jax.devices()[0]),
        lambda: jax.make_user_context(0)(1),
    ],
)
def test_settings_are_in_both_keys(dispatcher, setting):
    (route, misses), x, entered = dispatcher, jnp.ones(2), setting()
    route(0, 0, x)
    before = context.trace_context()
    with entered:
        route(0, 0, x)
        assert context.trace_context() != before
    assert len(misses) == 2
    assert len(context.trace_context_names()) == len(before)


def test_cpp_says_when_jit_is_disabled(dispatcher):
    with jax.disable_jit():
        assert context.jit_is_disabled()
        assert dispatcher[0](0, 0, jnp.ones(2)) == (None, "disabled")
    assert context.set_jit_disabled_everywhere(False) is False


def test_cpp_tells_apart_statics_shapes_weak_types_and_transformations(dispatcher):
    (route, misses), x = dispatcher, jnp.ones(2)
    for key, other in (0, x), (1, x), (0, jnp.ones(3)), (0, jnp.full(2, 1.0)), (0, x):
        route(key, 0, x, other)
    jax.eval_shape(lambda: route(0, 0, x, x))
    route(0, 1, x, x)
    assert len(misses) == 6


def test_cpp_confuses_enums_with_ints_and_ignores_the_default_prng(dispatcher):
    (route, misses), x = dispatcher, jnp.ones(2)
    route(0, 0, x, 1)
    route(0, 0, x, enum.IntEnum("Level", "LOW").LOW)
    with jax.default_prng_impl("rbg"):
        route(0, 0, x, 1)
        assert jax.default_prng_impl.value == "rbg"
    assert len(misses) == 1


def test_a_converted_numpy_array_is_kept_by_identity_until_we_drop_it():
    table = np.ones(2)
    held = jax.make_jaxpr(lambda x: x * table)(1.0)
    table[0] = 5
    assert jax.jit(lambda x: x * table)(1.0).tolist() == [1, 1]
    buffers.forget_stale_conversion(table)
    assert jax.jit(lambda x: x * table)(1.0).tolist() == [5, 1]
    assert jax.extend.core.jaxpr_as_fun(held)(1.0)[0].tolist() == [1, 1]


def test_a_named_tuple_with_its_own_rules_is_built_again():
    tree = jax.tree.structure(optimizers.adam(0.1)[0](1.0))
    assert trees.tree_node(tree.node_data(), tree.children()) == tree


@pytest.mark.parametrize("read", [np.asarray, memoryview, np.from_dlpack, float, str])
@pytest.mark.cpu
def test_each_way_to_an_arrays_value_is_noticed(read):
    array, other = jnp.ones(()), jnp.zeros(())
    with array_reads.watching() as noticed:
        read(array), other.shape
    read(other)
    assert (id(array) in noticed, id(other) in noticed) == (True, False)


def test_jitted_functions_run_once_for_each_occasion():
    runs, occasion = [], context.OneOff()
    jitted = jax.jit(lambda: runs.append(None))
    for each in None, None, occasion, occasion:
        with context.afresh(each):
            jitted()
    assert len(runs) == 3


def test_registry_opens_nodes_and_keys():
    assert cpp_dispatch.Registry.jax_flatten_for(str) is None
    (data,), _ = cpp_dispatch.Registry.jax_flatten_for(type(jax.random.key(0)))(jax.random.key(0))
    assert data.dtype == np.uint32


def test_effects_have_no_shortcut_and_nans_a_private_error():
    x = jnp.zeros(2)
    assert not cpp_dispatch.can_run(compile_flat(lambda x: jax.debug.print("") or x, x))
    with jax.debug_nans(True), pytest.raises(context.NanError):
        compile_flat(lambda x: x / x, x)(x)


def test_a_tracer_is_live_only_inside_its_transformation():
    tracers, seen = [], []

    def look(x):
        tracers.append(x)
        seen.append([*map(context.is_live, tracers)])
        return x

    jax.jit(look)(1.0), jax.jit(lambda x: jax.vmap(jax.grad(look))(look(x)))(jnp.ones(2))
    assert seen == [[True], [False, True], [False, True, True]]
    assert not any(map(context.is_live, tracers))


def test_the_id_of_an_array_that_was_read_goes_with_it():
    kept, dropped = jnp.ones(2), jnp.ones(3)
    with array_reads.watching() as read:
        kept.tolist(), dropped.tolist()
        del dropped
    assert read == {id(kept), 0}


def test_trace_state():
    seen = []

    def look(x):
        seen.append((context.at_top_level(), context.is_staging(), buffers.concrete_value(x)))
        with jax.core.eval_context():
            assert context.at_top_level()
        return x

    look(1.0), jax.grad(look)(1.0), jax.jit(jax.grad(look))(1.0)
    assert seen == [(True, False, 1), (False, False, 1), (False, True, None)]
    with jax.no_tracing(True):
        assert jax.no_tracing.value


def test_a_trace_in_progress_leads_back_to_arguments_and_constants():
    def look(x):
        trace, table = context.current_trace(), np.arange(2000.0)
        (added := x + table).shape  # noqa: B018
        assert tracer_hooks.staged_in(trace, added) is added
        assert tracer_hooks.staged_in(object(), added) is None
        jax.grad(lambda y: found.append(tracer_hooks.staged_in(trace, y)) or y.sum())(x)
        assert found[0] is x
        equation = tracer_hooks.origin_of(added).equation
        ours, constant = map(tracer_hooks.origin_of, tracer_hooks.inputs_of(equation))
        assert (ours.equation, ours.constant) == (None, None)
        with jax.core.eval_context():
            assert jaxprs.bind(equation, [jnp.ones(2000), constant.constant])[0][5] == 6

    found = []
    jax.jit(look).trace(jnp.ones(2000))


def test_answers_reach_only_this_thread_and_this_block():
    def convert(x):
        return [bool(x), int(x), x.item(), [0, 1][x]]

    def elsewhere():
        with pytest.raises(jax.errors.TracerBoolConversionError):
            jax.eval_shape(lambda x: convert(x), 0)
        refused.append(True)

    class Listener:
        def answer(self, tracer, wanted, code):
            return asked.append(code.co_filename) or wanted(1)

    asked, refused, original = [], [], jax.core.ShapedArray._bool
    with tracer_hooks.listening(Listener()):
        jax.eval_shape(lambda x: convert(x), 0)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
    elsewhere()
    assert asked == [__file__] * 4
    assert refused == [True, True]
    assert jax.core.ShapedArray._bool is original


@pytest.mark.parametrize(
    "ask", [bool, int, float, np.asarray, range, jnp.arange, lambda x: jnp.ones(1)[x[None] > 0]]
)
def test_each_refusal_is_reported_once(ask):
    frames = []
    listener = types.SimpleNamespace(answer=lambda *_: None, refused=lambda _, f: frames.append(f))
    with tracer_hooks.listening(listener), pytest.raises((TypeError, IndexError)):
        jax.eval_shape(lambda x: ask(x), 0)
    assert frames and all("jax" in frame.f_code.co_filename for frame in frames)


def test_a_number_tracer_reports_operators_and_is_a_tracer_to_jax():
    seen = []
    recorder = types.SimpleNamespace(record=lambda name, _, result: seen.append(name) or result)

    def use(n):
        n = tracer_hooks.NumberTracer.of(n, recorder, 0)
        return 7 - n, divmod(n, 2), jnp.ones(2) * n, jax.lax.cond(n > 0, abs, abs, n), n

    assert jax.tree.map(np.sum, jax.jit(use)(3)) == (4, (1, 1), 6, 3, 3)
    assert seen == ["sub", "floordiv", "mod", "mul", "gt"]


def test_which_transformations_may_transpose():
    def look(x):
        seen.append(context.may_be_transposed())
        return x

    seen = []
    jax.vmap(look)(jnp.ones(1)), jax.jvp(look, [1.0], [1.0])
    jax.grad(lambda x: jax.vmap(look)(x[None])[0])(jnp.ones(())), jax.jit(look)(1.0)
    assert seen == [False, False, True, True]


@pytest.mark.cpu
def test_the_hardware_fingerprint_follows_the_instruction_set(project):
    source = "import jax; from specjit._ground.jax_api import serialization as p"
    project.write("main.py", f"{source}; print(p.hardware_fingerprint(jax.devices()))")
    flags = "", "", "--xla_cpu_max_isa=SSE4_2"
    first, again, older = (project.run(XLA_FLAGS=flag) for flag in flags)
    assert first == again and (older != first or platform.machine() != "x86_64")


def test_jaxprs_can_be_searched_and_stripped():
    def noisy(x):
        return jax.lax.while_loop(lambda v: v < 3, lambda v: jax.debug.print("") or v + 1, x)

    jaxpr, _ = jaxprs.open_trace(jax.jit(noisy).trace(0))
    assert {"while", "debug_print"} <= {n for e in jaxpr.eqns for n in jaxprs.primitives_in(e)}
    quiet = jaxprs.without_equations(jaxpr, lambda e: e.primitive.name == "debug_print")
    assert __file__ in jaxprs.files_behind(jaxpr.eqns[-1])[:20]
    assert jaxpr.effects and not quiet.effects
    assert len(jaxprs.jaxpr_inputs(quiet)) == 1


def test_closed_over_arrays_can_be_listed():
    table = jnp.arange(3.0)
    with context.constants_listed():
        traced = jax.jit(lambda x: jax.lax.map(lambda v: v * table, x)).trace(table)
    assert [c is table for c in jaxprs.open_trace(traced)[1]] == [True]
    assert not jaxprs.closes_over_tracers(traced)
    found = []

    def look(w):
        found.append(jaxprs.closes_over_tracers(jax.jit(lambda: w * 2).trace()))
        return w

    jax.grad(look)(1.0)
    assert found == [True]


def test_an_executable_survives_being_taken_apart():
    x, table = jnp.array([3.0, 1.0, 2.0]), np.arange(3000, dtype="float32")
    lowered = jax.jit(lambda x: [jnp.sort(x) + jnp.asarray(table)[x.astype(int)]]).lower(x)
    codes = []

    def provide(request):
        codes.append(request.serialize(executable := request.compile()))
        return executable

    stages.own_constants(compiled := xla_compile.compile_with(lowered, provide))
    parts = serialization.parts_of(compiled)
    parts = parts._replace(constants=pickle.loads(pickle.dumps(parts.constants)))
    table[:] = 0
    devices = serialization.devices_of(compiled)
    loaded = serialization.deserialize(parts, serialization.load(*codes, devices, ()), devices)
    assert loaded(x)[0].tolist() == compiled(x)[0].tolist() == [4, 3, 5]


def test_the_compile_key_follows_the_program_and_its_options():
    def key(factor, **options):
        keys, lowered = [], jax.jit(lambda x: x * np.float32(factor), **options).lower(1.0)
        xla_compile.compile_with(
            lowered, lambda request: keys.append(request.key) or request.compile()
        )
        return keys[0]

    slow = {"xla_backend_optimization_level": 0}
    with jax._src.config.enable_compilation_cache(False):
        assert key(2) == key(2) and len({key(2), key(3), key(2, compiler_options=slow)}) == 3


def test_program_text_and_constants_identify_a_program():
    def identify(table):
        text, constants = serialization.program_text(jax.jit(lambda x: x + table).lower(1.0))
        return text, [np.asarray(constant).tobytes() for constant in constants]

    table = np.arange(50_000, dtype="float32")
    assert identify(table) == identify(table.copy()) != identify(np.where(table == 7777, 0, table))


@pytest.mark.cpu
def test_small_accessors():
    tree = jax.tree.structure({"a": (1, 2)})
    assert trees.tree_node(tree.node_data(), tree.children()) == tree
    assert trees.pytree_rules(list) == trees.pytree_rules(str) == ()
    assert stages.jit_options(jax.jit(abs)) != stages.jit_options(jax.jit(abs, keep_unused=True))
    assert stages.jit_options(abs) is None
    assert jax.devices() and context.backend_has_started()
    assert isinstance(jax.extend.core.get_opaque_trace_state(), context.TraceMarker)
    model = jax.device_put(jnp.full(2, 1.0), jax.devices()[2])
    put = buffers.put_like(np.ones(5, "float32"), model)
    assert (put.shape, put.weak_type, put.committed, put.device) == ((5,), True, True, model.device)
    assert ad.zeros_like_aval(buffers.aval_of(put)).tolist() == [0] * 5


def test_the_registry_shows_each_class_its_rules():
    def registered(data, meta):
        cls = dataclasses.make_dataclass("Pair", ["a", "b"])
        return trees.pytree_rules(jax.tree_util.register_dataclass(cls, data, meta))

    assert registered(["a"], ["b"]) == registered(["a"], ["b"]) != registered(["a", "b"], [])
    node, flatten, unflatten = type("Node", (), {}), lambda _: ((), None), lambda *_: None
    jax.tree_util.register_pytree_node(node, flatten, unflatten)
    assert trees.pytree_rules(node)[:2] == (flatten, unflatten)


def test_what_a_symbolic_dimension_does_unwatched_and_watched():
    scope = dimension_hooks.bounded_scope({"n": (5, 8)})
    (n,) = dimension_hooks.symbols(["n"], scope)
    members = dict(vars(type(n)))
    assert n != 6 and bool(n % 2) and not hasattr(n, "__index__")
    assert [dimension_hooks.decided(operator.eq, n - k) for k in (4, 6)] == [False, None]
    assert [dimension_hooks.decided(operator.ge, n - k) for k in (5, 6, 9)] == [True, None, False]
    size = 3 - n * n + n // 2 * (n % 3) + jax.core.max_dim(n, 6) + jax.core.min_dim(n, 6)
    names = {"n": 7, "floordiv": operator.floordiv, "mod": operator.mod}
    assert eval(dimension_hooks.source_of(size), names) == 3 - 49 + 3 + 7 + 6

    heard = []
    listener = types.SimpleNamespace(
        compare=lambda how, *_: heard.append(how),
        used=lambda use, _: heard.append(use),
        looked_up=lambda name, _: heard.append(name),
    )
    with dimension_hooks.listening(scope, listener):
        bool(n), isinstance(n, int), np.asarray(n), f"{n}", hash(n)
        jax.eval_shape(lambda x: x[n - 1], jax.ShapeDtypeStruct((n,), np.float32))
    assert {operator.ne, "type", "numpy", "text", "hash"} <= set(heard)
    assert vars(type(n)) == members


@pytest.mark.parametrize(
    "make",
    [
        context.afresh,
        context.constants_listed,
        functools.partial(jax.debug_nans, True),
        functools.partial(jax.transfer_guard_host_to_device, "disallow"),
        functools.partial(jax.extend.core.set_current_trace, None),
        functools.partial(jax.extend.source_info_util.extend_name_stack, "scope"),
        functools.partial(np.errstate, divide="raise"),
    ],
)
def test_a_guard_ends_a_context_that_was_never_left(make):
    def now():
        names = jax.extend.source_info_util.current_name_stack()
        return context.trace_context(), context.occasion(), names, np.geterr()

    before = now(), context.current_trace(), jax.debug_nans.value
    with pytest.raises(KeyboardInterrupt), cleanup.Recovery():
        make().__enter__()
        raise KeyboardInterrupt
    assert (now(), context.current_trace(), jax.debug_nans.value) == before
    assert jnp.isnan(jnp.log(np.float32(-1)))


@pytest.mark.cpu
def test_watching_arrays_leaves_their_buffers_as_they_were():
    array = jnp.arange(3)
    with array_reads.watching():
        view = memoryview(array)
    assert np.asarray(view).tolist() == [0, 1, 2]
    assert memoryview(array).obj is array


def test_lowering_rules_sit_in_tables_by_primitive():
    assert rules.platforms()[0] == "" and "cpu" in rules.platforms()
    assert rules.primitives_named(["cbrt", "no such"]) == [jax.lax.cbrt_p]
    assert callable(rules.lowering_rule("", "cbrt"))
    holders, tables = rules.own_holders()
    assert jax.core.Tracer in holders
    assert any(table is jax.interpreters.ad.primitive_jvps for table in tables)
    sine_rules = rules.parts_of([jax.interpreters.ad.primitive_jvps[jax.lax.sin_p]])
    assert types.FunctionType in map(type, sine_rules)


def test_every_rule_of_jaxs_own_has_a_digest():
    """Otherwise that operation would be lowered in every run."""
    tables = map(rules.lowering_table, rules.platforms())
    own = {each for table in tables for each in table if origins.is_library_primitive(each)}
    assert len(own) > 200 and all(map(jaxpr_digests._Texts()._primitive, own))


def test_a_digest_follows_the_settings_of_each_equation():
    def digest(**metadata):
        def f(x):
            with set_xla_metadata(**metadata):
                return jnp.sin(x)

        return jaxpr_digests.digest_of(jax.make_jaxpr(f)(1.0))

    assert digest(a="1") == digest(a="1") != digest(a="2")
