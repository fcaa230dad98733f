"""The only module that touches JAX's private API. `tests/base/test_jax_private.py` pins it."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import operator
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax._src import (
    ad_util,
    api,
    api_util,
    array,
    compilation_cache,
    config,
    core,
    mesh,
    pjit,
    source_info_util,
    tree_util,
    xla_bridge,
)
from jax._src.interpreters import ad, pxla
from jax._src.interpreters import partial_eval as pe
from jax._src.lib import _jax, xla_client
from jax.experimental.layout import Format

# Keeps our frames out of the source locations in JAX's errors and profiles.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)

# ---- Settings and trace state ----

jit: Callable[..., Any] = api.jit
"""The real `jax.jit`, even while a fake stands in for it."""

ConcreteArray: Any = array.ArrayImpl
NanError: type[Exception] = api_util.InternalFloatingPointError
aval_of: Callable[[Any], Any] = core.shaped_abstractify
zeros_of: Callable[[Any], Any] = ad_util.zeros_like_aval
concrete_value: Callable[[Any], Any] = core.to_concrete_value
at_top_level: Callable[[], bool] = core.trace_state_clean
eval_context: Callable[[], contextlib.AbstractContextManager[Any]] = core.eval_context

prng_setting: Any = config.default_prng_impl
"""Changes a trace, yet JAX's own caches leave it out. Read it with `.value`."""


def trace_context() -> tuple[Any, ...]:
    """JAX's settings, and the devices of the mesh from `jax.set_mesh`, which those leave out."""
    return (*config.trace_context(), mesh.get_concrete_mesh())


def trace_context_names() -> tuple[str, ...]:
    return (*config.trace_context_names(), "jax.set_mesh")


def needs_jit_dispatch() -> bool:
    """Whether a feature is on that `jax.jit`'s call has, and a compiled executable's has not."""
    profiles = config.enable_pgle.value and config.pgle_profiling_runs.value > 0
    return bool(profiles or config.debug_key_reuse.value)


def checks_values() -> bool:
    """Whether running a program can raise because of the values that it computes or consumes."""
    return config.debug_nans.value or config.debug_infs.value or config.debug_key_reuse.value


def jit_is_disabled() -> bool:
    return config.disable_jit.value


def set_jit_disabled_everywhere(disabled: bool) -> bool:
    """Set the flag for all threads, and return what it was, whatever this thread has set."""
    previous = config.disable_jit.get_global()
    jax.config.update("jax_disable_jit", disabled)
    return previous


def tracing_is_forbidden() -> bool:
    return config.no_tracing.value


def _is_under(*kinds: type) -> bool:
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, kinds):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_staging() -> bool:
    """Whether operations go into a program now, as under `jit` and unlike under `grad`."""
    return _is_under(pe.DynamicJaxprTrace)


def may_be_transposed() -> bool:
    """Whether a reverse derivative is being taken, or may yet be of the program being staged."""
    return _is_under(pe.DynamicJaxprTrace, pe.JaxprTrace, ad.LinearizeTrace)


def is_trace_marker(value: object) -> bool:
    """Whether `value` only notes which trace an object was made in, as Flax's objects do."""
    return isinstance(value, core.OpaqueTraceState)


def is_primitive(value: object) -> bool:
    return isinstance(value, core.Primitive)


def backend_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def pytree_rules(cls: type) -> tuple[Any, ...]:
    """The flatten and unflatten functions registered for `cls`, if any."""
    entry = tree_util._registry.get(cls)
    return () if entry is None else (entry.to_iter, entry.from_iter)


def tree_node(node_data: Any, children: Sequence[Any]) -> Any:
    """The inverse of a tree definition's `node_data()` and `children()`."""
    build = tree_util.PyTreeDef.from_node_data_and_children
    return build(tree_util.default_registry, node_data, children)


def jit_options(function: Any) -> tuple[Any, ...] | None:
    """The options of a `jax.jit` function, or None for anything else."""
    if not isinstance(function, _jax.PjitFunction):
        return None
    info: Any = getattr(function, "_jit_info")  # noqa: B009 - the stubs do not list it
    return tuple(info._replace(fun_sourceinfo=None, fun_signature=None))


def put_like(values: np.ndarray[Any, Any], model: Any) -> Any:
    """Put host values where the single-device array `model` is, with its weak type."""
    aval = model.aval.update(shape=values.shape)
    devices = list(model.devices())
    return pxla.batched_device_put(aval, model.sharding, [values], devices, model.committed)


def placement_of(committed: Any) -> Any:
    """The sharding of a committed array or a ShapeDtypeStruct, or its Format if that says more."""
    if type(committed) is ConcreteArray and committed.ndim > 1 and not committed.is_deleted():
        key = committed._pjrt_layout, committed.sharding, committed.aval
        if (placement := _placements.get(key)) is None:
            if len(_placements) > 1024:
                _placements.clear()
            placement = _placements[key] = _shortest_placement(committed)
        return placement
    return _shortest_placement(committed) if committed.ndim > 1 else committed.sharding


_placements: dict[Any, Any] = {}


def _shortest_placement(committed: Any) -> Any:
    layout, sharding = getattr(committed, "format", Format()).layout, committed.sharding
    is_default = not hasattr(layout, "major_to_minor") or pxla.is_default_layout(
        layout, sharding, aval_of(committed)
    )
    return sharding if is_default else Format(layout, sharding)


def name_arguments(wrapper: Any, function: Any, names: Sequence[str]) -> None:
    """Make JAX's errors and programs speak of `function` and `names` when it traces `wrapper`."""
    source = api_util.fun_sourceinfo(function).partition(" ")[2]
    info = api_util.debug_info("jit", wrapper, (), {}, sourceinfo=f"{wrapper.__name__} {source}")
    wrapper.__fun_debug_info__ = info._replace(arg_names=tuple(names))


# ---- The recursion counter ----

leave_recursive_call: Callable[[], None] = ctypes.PYFUNCTYPE(None)(
    ("Py_LeaveRecursiveCall", ctypes.pythonapi)
)
"""Gives this thread back one level of recursion."""


def _levels_left() -> int:
    nested: list[Any] = []
    for depth in range(0, 20_000, 25):
        try:
            repr(nested)
        except RecursionError:
            return depth
        for _ in range(25):
            nested = [nested]
    return depth


def restore_recursion_levels() -> None:
    """Give back the levels that JAX's flatten keeps when it raises. On a cycle that is all."""
    for _ in range(50):  # Enough to measure with.
        leave_recursive_call()
    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        full = fresh_thread.submit(_levels_left).result()
    in_use = sum(1 for _ in traceback.walk_stack(sys._getframe()))
    for _ in range(full - in_use - _levels_left()):
        leave_recursive_call()


# ---- Dispatch in C++ ----


class Deferred(NamedTuple):
    """A tree node that becomes `finish(arrays)` whenever its tree is rebuilt."""

    finish: Callable[[Sequence[Any]], Any]
    arrays: Sequence[Any]


class Tick(NamedTuple):
    """A tree node that becomes `next(iterator)` whenever its tree is rebuilt."""

    iterator: Iterator[Any]


_register: Callable[..., None] = jax.tree_util.register_pytree_node
_register(Deferred, lambda node: (node[1], node[0]), operator.call)
_register(Tick, lambda node: ((), node[0]), next)


class Registry:
    """Says how a C++ dispatcher takes arguments apart. It starts with the builtin containers."""

    def __init__(self) -> None:
        self.raw: Any = type(tree_util.dispatch_registry)()

    def add(self, cls: type, flatten: Callable[[Any], Any]) -> None:
        self.raw.register_node(cls, flatten, operator.call)

    @staticmethod
    def jax_flatten_for(cls: type) -> Callable[[Any], Any] | None:
        """JAX's own way to open a `cls`, which also unwraps typed PRNG keys."""
        theirs = tree_util.dispatch_registry
        return theirs.flatten_one_level if theirs.is_node(cls) else None


def cpp_dispatcher(
    name: str, on_miss: Callable[..., tuple[Any, Any, bool]], registry: Registry, capacity: int
) -> Callable[..., Any]:
    """The C++ half of `jax.jit`, over a table of its own. The first argument is static.

    For a call that is not in the table, it returns the first item of `on_miss(*args)`. The second
    is a row from `returning`, or None to send such calls to `on_miss` for good.
    While jit is disabled, it returns `(None, "disabled")`.
    """

    def disabled(*arguments: Any) -> tuple[None, str]:  # New each time: the table dies with it.
        return None, "disabled"

    table = _jax.PjitFunctionCache(capacity=capacity)
    keys = pxla.JitGlobalCppCacheKeys()
    return _jax.pjit(name, disabled, on_miss, [0], [], keys, registry.raw, pxla.cc_shard_arg, table)


def own_constants(compiled: Any) -> None:
    """Copy the NumPy constants that `compiled` shares with their owner, who may change them."""
    copies = [np.array(c) if isinstance(c, np.ndarray) else c for c in compiled._params.const_args]
    compiled._params = compiled._params._replace(const_args=copies)


def supports_shortcut(compiled: Any) -> bool:
    call = compiled._executable.unsafe_call
    has_effects = call.ordered_effects or call.has_unordered_effects or call.mut
    return not has_effects and not compiled._params.is_high


def run_for_shortcut(
    compiled: Any, offered: Sequence[Any], taken: Sequence[bool]
) -> tuple[Sequence[Any], Any]:
    """Run `compiled` on the `taken` of the arrays `offered`.

    Returns its outputs, and a row with which C++ can do the same, or None.
    """
    executable, params = compiled._executable, compiled._params
    if params.const_args:
        params = params._replace(const_args=executable.shard_const_args(params.const_args))
    inputs = list(itertools.compress(offered, taken))
    outputs, _, _ = jax.stages.Compiled.call(params, *inputs)
    describe: Any = pjit._get_fastpath_data
    row = describe(executable, params.out_tree, inputs, outputs, (), (), None, params.const_args)
    if row is None:
        return outputs, None
    kept = iter(row.kept_var_bitvec)
    mask = [is_taken and next(kept) for is_taken in [*[True] * len(params.const_args), *taken]]
    return outputs, row._replace(kept_var_bitvec=mask)


def returning(row: Any, result: Any) -> Any:
    """The row, changed to return a tree like `result`. None unless its leaves are the outputs."""
    leaves, tree = tree_util.dispatch_registry.flatten(result)
    return row._replace(out_pytree_def=tree) if len(leaves) == len(row.out_avals) else None


# ---- Traces ----


def constants_as_inputs() -> contextlib.AbstractContextManager[Any]:
    """Makes traces list the arrays that they close over, rather than bury them in equations."""
    return config.use_simplified_jaxpr_constants(False)


def closes_over_tracers(traced: Any) -> bool:
    return bool(traced._consts)


def open_trace(traced: Any) -> tuple[Any, list[Any]]:
    """A trace's jaxpr, and the values of all its inputs that are not the function's arguments."""
    return traced.jaxpr, [*traced.jaxpr.consts, *traced._consts]


def jaxpr_inputs(jaxpr: Any) -> list[Any]:
    return [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def bind(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Apply one equation, of a jaxpr or of a trace in progress, to new inputs."""
    primitive, source = equation.primitive, equation.source_info
    scope = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scope), equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def equations_in(equations: Iterable[Any]) -> Iterator[Any]:
    """The equations, and all those nested in them."""
    pending, seen = list(equations), set()
    while pending:
        yield (equation := pending.pop())
        for jaxpr in core.jaxprs_in_params(equation.params):
            if id(jaxpr) not in seen:
                seen.add(id(jaxpr))
                pending += jaxpr.eqns


def primitives_in(equation: Any) -> Iterator[str]:
    return (inner.primitive.name for inner in equations_in([equation]))


def files_behind(equation: Any) -> list[str]:
    """The files on the stack when an equation was traced, innermost first."""
    traceback = equation.source_info.traceback
    return [code.co_filename for code in traceback.raw_frames()[0]] if traceback else []


def without_equations(value: Any, unwanted: Callable[[Any], bool]) -> Any:
    """Copy a jaxpr without the `unwanted` equations and their effects, at any depth."""
    if type(value) is tuple:
        return tuple(without_equations(item, unwanted) for item in value)
    if not hasattr(value, "eqns"):
        return value
    if not isinstance(value, core.Jaxpr):  # Older versions wrap a jaxpr with its constants.
        return value.replace(jaxpr=without_equations(value.jaxpr, unwanted))
    kept = []
    for equation in value.eqns:
        if unwanted(equation):
            continue
        if equation.effects and any(core.jaxprs_in_params(equation.params)):
            params = {k: without_equations(v, unwanted) for k, v in equation.params.items()}
            inner = {effect for jaxpr in core.jaxprs_in_params(params) for effect in jaxpr.effects}
            equation = equation.replace(params=params, effects=equation.effects & inner)
        kept.append(equation)
    return value.replace(eqns=kept, effects={effect for e in kept for effect in e.effects})


def current_trace() -> Any:
    return core.trace_ctx.trace


def staged_in(trace: Any, value: Any) -> Any:
    """The tracer of `trace` that `value` is, or wraps for a derivative. None if there is none."""
    while isinstance(value, ad.JVPTracer | ad.LinearizeTracer):
        value = value.primal
    return value if isinstance(value, pe.DynamicJaxprTracer) and value._trace is trace else None


class Origin(NamedTuple):
    """Where a staged tracer comes from: an equation, a constant, or else an argument."""

    variable: Any
    equation: Any
    constant: Any


def origin_of(tracer: Any) -> Origin:
    if is_literal(tracer.val):
        return Origin(None, None, tracer.val.val)
    return Origin(tracer.val, tracer.parent, tracer._trace.frame.constvar_to_val.get(tracer.val))


def inputs_of(tracing_equation: Any) -> Sequence[Any]:
    return tracing_equation.in_tracers


class NumberTracer(pe.DynamicJaxprTracer):
    """Stands for a Python number, and tells `recorder.record` of each operator applied to it."""

    __slots__ = ("recorder", "step")
    recorder: Any
    step: int

    @classmethod
    def of(cls, tracer: Any, recorder: Any, step: int) -> Any:
        number = cls(tracer._trace, tracer.aval, tracer.val, tracer._line_info, tracer.parent)
        number.recorder, number.step = recorder, step
        return number


def _record_operator(name: str, reflected: bool) -> None:
    method = f"__{'r' * reflected}{name}__"
    stage = getattr(core.Tracer, method)

    def apply(*operands: Any) -> Any:
        result = stage(*operands)
        if not isinstance(result, pe.DynamicJaxprTracer):
            return result
        return operands[0].recorder.record(name, operands[::-1] if reflected else operands, result)

    setattr(NumberTracer, method, apply)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    _record_operator(_name, False)
    _record_operator(_name, True)
for _name in "lt le gt ge eq ne neg pos abs invert round".split():  # noqa: SIM905
    _record_operator(_name, False)
setattr(NumberTracer, "__divmod__", lambda a, b: (a // b, a % b))  # noqa: B010
setattr(NumberTracer, "__rdivmod__", lambda b, a: (a // b, a % b))  # noqa: B010
core.pytype_aval_mappings[NumberTracer] = operator.attrgetter("aval")


class TracerListener(Protocol):
    def answer(self, tracer: Any, wanted: type, asker: CodeType) -> Any:
        """The value for a conversion that JAX is about to refuse, or None to let it."""

    def refused(self, tracer: Any, frame: FrameType) -> None:
        """`frame` is about to raise, since `tracer` has no value. It may be only an aval."""


class _ThreadState(threading.local):
    listeners: tuple[TracerListener, ...] = ()
    skips_jax_cache = False


_thread = _ThreadState()


class _Patch:
    """Wraps some attributes of JAX's for as long as any thread is inside a `with` block."""

    def __init__(self, *targets: tuple[Any, str, Callable[[Any], Any]]) -> None:
        self._targets, self._lock, self._users = targets, threading.Lock(), 0
        self._originals: list[Any] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._originals = [getattr(owner, name) for owner, name, _ in self._targets]
                for (owner, name, wrap), old in zip(self._targets, self._originals, strict=True):
                    setattr(owner, name, functools.wraps(old)(wrap(old)))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for (owner, name, _), old in zip(self._targets, self._originals, strict=True):
                    setattr(owner, name, old)


def _ask(tracer: Any, wanted: type, asker: CodeType) -> Any:
    for listener in reversed(_thread.listeners):
        if (value := listener.answer(tracer, wanted, asker)) is not None:
            return value
    return None


def _answering(wanted: type, refuse: Any) -> Any:
    def convert(aval: Any, tracer: Any) -> Any:
        # One frame up is the tracer's own `__bool__`, `__int__` and so on.
        value = _ask(tracer, wanted, sys._getframe(2).f_code)
        return refuse(aval, tracer) if value is None else value

    return convert


def _answering_item(refuse: Any) -> Any:
    def item(tracer: Any, *index: int) -> Any:
        wanted = {"b": bool, "i": int, "u": int, "f": float}.get(getattr(tracer.dtype, "kind", ""))
        if wanted and tracer.size == 1 and not index:
            value = _ask(tracer, wanted, sys._getframe(1).f_code)
            if value is not None:
                return value
        return refuse(tracer, *index)

    return item


def _reporting(initialize: Any) -> Any:
    def report(error: Any, tracer: Any, *args: Any, **kwargs: Any) -> None:
        for listener in _thread.listeners:
            listener.refused(tracer, sys._getframe(1))
        initialize(error, tracer, *args, **kwargs)

    return report


_tracer_patch = _Patch(
    (core.ShapedArray, "_bool", functools.partial(_answering, bool)),
    (core.ShapedArray, "_int", functools.partial(_answering, int)),
    (core.ShapedArray, "_index", functools.partial(_answering, int)),
    (core.ShapedArray, "_float", functools.partial(_answering, float)),
    (core.Tracer, "item", _answering_item),
    (jax.errors.ConcretizationTypeError, "__init__", _reporting),
    (jax.errors.NonConcreteBooleanIndexError, "__init__", _reporting),
    (jax.errors.TracerArrayConversionError, "__init__", _reporting),
    (jax.errors.TracerBoolConversionError, "__init__", _reporting),
    (jax.errors.TracerIntegerConversionError, "__init__", _reporting),
)


@contextlib.contextmanager
def listening(listener: TracerListener) -> Iterator[None]:
    """On this thread, tell `listener` whenever something asks a tracer for its value."""
    outer = _thread.listeners
    _thread.listeners = (*outer, listener)
    try:
        with _tracer_patch:
            yield
    finally:
        _thread.listeners = outer


# ---- Stored executables ----


def missing_for_persistence() -> str | None:
    """The name of a private API that storing executables needs and this JAX lacks."""
    needed = [
        (xla_client, "get_topology_for_devices"),
        (xla_client, "DeviceList"),
        (xla_client.Client, "serialize_executable"),
        (xla_client.Client, "deserialize_executable"),
        (pxla, "UnloadedMeshExecutable"),
        (compilation_cache, "is_cache_used"),
    ]
    return next((name for owner, name in needed if not hasattr(owner, name)), None)


def _unless_skipped(is_used: Any) -> Any:
    return lambda backend: not _thread.skips_jax_cache and is_used(backend)


_cache_patch = _Patch((compilation_cache, "is_cache_used", _unless_skipped))


def compile_afresh(lowered: Any) -> Any:
    """Compile past JAX's persistent cache: what that loads can be serialized, but not run."""
    _thread.skips_jax_cache = True
    try:
        with _cache_patch:
            return lowered.compile()
    finally:
        _thread.skips_jax_cache = False


def hardware_fingerprint(devices: Sequence[Any]) -> int:
    """Follows the CPU's features, which loading an executable does not check."""
    return xla_client.get_topology_for_devices(devices).fingerprint()


class Parts(NamedTuple):
    """A `jax.stages.Compiled` of flat arguments, in pieces that can be stored."""

    machine_code: bytes
    device_ids: list[int]
    platform: str
    fields: dict[str, Any]
    constants: list[Any]
    arguments: Any
    output_count: int
    moves_inputs: bool
    """Whether it was compiled with `device=` or `backend=`, a mark that pickling drops."""


def take_apart(compiled: Any) -> Parts:
    """Call this before the first run: afterwards, XLA cannot serialize a sort."""
    unloaded = compiled._executable._unloaded_executable
    fields = {field.name: getattr(unloaded, field.name) for field in dataclasses.fields(unloaded)}
    executable, backend = fields.pop("xla_executable"), fields.pop("backend")
    devices = [device.id for device in fields.pop("device_list")]
    if fields["mut"] and fields["mut"].in_mut:
        raise ValueError("it closes over a mutable jax.Ref")
    # The first only serves profiling, and the second keeps the callbacks alive once more.
    fields.update(pgle_profiler=None, keepalive=())
    code = backend.serialize_executable(executable)
    constants, outputs = compiled._params.const_args, compiled.out_tree.num_leaves
    moves = pxla.check_device_backend_on_shardings(fields["input_shardings"])
    arguments = compiled.args_info
    return Parts(code, devices, backend.platform, fields, constants, arguments, outputs, moves)


def put_together(parts: Parts) -> Any:
    by_id = {device.id: device for device in jax.devices(parts.platform)}
    devices = xla_client.DeviceList(tuple(by_id[number] for number in parts.device_ids))
    backend = devices[0].client
    if b"lapack_" in parts.machine_code:
        # JAX does this when it lowers linear algebra. Without it, the first run segfaults.
        from jaxlib.cpu import _lapack

        _lapack.initialize()
    for sharding in parts.fields["input_shardings"] if parts.moves_inputs else ():
        sharding._device_backend = True
    callbacks = list(parts.fields["host_callbacks"])
    executable = backend.deserialize_executable(parts.machine_code, devices, None, callbacks)
    unloaded = pxla.UnloadedMeshExecutable(
        xla_executable=executable, backend=backend, device_list=devices, **parts.fields
    )
    out_tree = jax.tree.structure([0] * parts.output_count)
    return jax.stages.Compiled(unloaded.load(), parts.constants, parts.arguments, out_tree)


def program_text(lowered: Any) -> tuple[str, list[Any]]:
    """A lowered program without source locations, and the constants that its text leaves out."""
    # A callback's address differs in every process.
    text = re.sub(r'backend_config = "\d{9,}"', "", lowered.as_text())
    return text, list(lowered._lowering.const_args)


# ---- Ahead-of-time stages ----

Caller = Callable[..., Any]
"""Given an executable's own call and then the user's arguments, returns the result."""


def _copy_as(cls: type, stage: Any, **extra: Any) -> Any:
    copy: Any = object.__new__(cls)
    vars(copy).update(getattr(stage, "__dict__", {}), **extra)
    for name in type(stage).__slots__:
        setattr(copy, name, getattr(stage, name))
    return copy


class _Compiled(jax.stages.Compiled):
    caller: Caller

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.caller(super().__call__, *args, **kwargs)


class _Lowered(jax.stages.Lowered):
    caller: Caller

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        return _copy_as(_Compiled, super().compile(*args, **kwargs), caller=self.caller)


class _Traced(jax.stages.Traced):
    caller: Caller
    for_export: Callable[[], Any] | None

    def lower(self, **options: Any) -> Any:
        if self.for_export and getattr(options.get("_private_parameters"), "for_export", False):
            exportable = self.for_export()
            self._params = exportable._params  # `jax.export` goes on to read our jaxpr.
            return exportable.lower(**options)
        return _copy_as(_Lowered, super().lower(**options), caller=self.caller)


def with_caller(traced: Any, caller: Caller, for_export: Callable[[], Any] | None) -> Any:
    """A `jax.stages.Traced` whose executable is called through `caller`.

    `for_export` makes the trace that `jax.export` gets in its place.
    """
    return _copy_as(_Traced, traced, caller=caller, for_export=for_export)
