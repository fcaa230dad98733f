"""Steps in where a `jax.jit` function leaves C++ for Python, before it traces.

The jitted functions stay JAX's own, so their attributes, errors and hits are as they were.
"""

import sys
from collections.abc import Callable, Hashable
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import jax

from specjit._ground import origins
from specjit._ground.jax_api import buffers, context, stages
from specjit._ground.jax_api.features import INTERCEPTION
from specjit._ground.jax_api.patch import Patch

_parse_arguments = INTERCEPTION.need(".lib:jax_jit.parse_arguments")
_registry = INTERCEPTION.need(".tree_util:tracing_registry")
_jit_trace = INTERCEPTION.need(".pjit:jit_trace")
_leave_out_of_tracebacks = INTERCEPTION.need(".traceback_util:register_exclusion")
_INFER = INTERCEPTION.place(".pjit:_infer_params")
_RUN = INTERCEPTION.place(".pjit:_run_python_pjit")
_CALLER = "cache_miss"
_NO_JAXPR = SimpleNamespace(effects=(), consts=())


def is_operation(function: Any) -> bool:
    """Whether this is one of JAX's own, such as `jnp.add`, or one that specjit has made."""
    if hasattr(origins.unbound(function), "_apply_primitive"):
        return True
    if (code := origins.code_of(function)) is None:
        return False
    is_jaxs = origins.is_jax(code.co_filename) and "<locals>" not in code.co_qualname
    return is_jaxs or origins.is_specjit(code.co_filename)


def function_called_in(frame: FrameType) -> Any:
    """The function that was jitted, if this is the frame of its call."""
    code = frame.f_code
    is_call = code.co_name == _CALLER and origins.is_jax(code.co_filename)
    return frame.f_locals.get("fun") if is_call else None


class Executable(NamedTuple):
    """Answers a call in place of a trace."""

    compiled: Any
    out_tree: Any


class JitTrace(NamedTuple):
    """What JAX needs to go on with a call."""

    params: Any
    leaves: list[Any]

    @property
    def out_tree(self) -> Any:
        return self.params.out_tree

    @property
    def jaxpr(self) -> Any:
        return self.params.params["jaxpr"]

    @property
    def is_plain(self) -> bool:
        """Whether it takes just arrays, and returns them."""
        return not (self.params.consts or getattr(self.jaxpr, "jaxpr", self.jaxpr).is_high)

    def as_stage(self, info: object) -> Any:
        """A `jax.stages.Traced`. JAX keeps its lowering and executable for the call."""
        # Flat, since JAX would else rebuild the user's trees around placeholders.
        in_tree = jax.tree.structure(((0,) * len(self.leaves), {}))
        out_tree = jax.tree.structure([0] * self.out_tree.num_leaves)
        flat = self._replace(params=self.params._replace(in_tree=in_tree, out_tree=out_tree))
        return _jit_trace(SimpleNamespace(_fun=flat, _jit_info=info))


class JitCall(NamedTuple):
    function: Any
    info: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    key: Hashable
    """With the function and JAX's settings, all that selects an executable."""
    trace: Callable[[], JitTrace]

    @property
    def options(self) -> tuple[Any, ...]:
        return stages.options_in(self.info)

    def named_arguments(self) -> list[tuple[str, Any, bool]]:
        """In the order of the leaves, each with whether it is static."""
        signature, count = self.info.fun_signature, len(self.args)
        parameters = signature.parameters.values() if signature else ()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL][:count]
        names += [f"args[{i}]" for i in range(count - len(names))]
        static = {i + count * (i < 0) for i in self.info.static_argnums}
        return [(names[i], value, i in static) for i, value in enumerate(self.args)] + [
            (name, self.kwargs[name], name in self.info.static_argnames)
            for name in sorted(self.kwargs)
        ]


def _is_ordinary(function: object, info: object) -> bool:
    is_debugging = context.checks_values() or jax.config.jax_check_tracer_leaks
    return not (
        is_debugging
        or context.needs_jit_dispatch()
        or info.use_resource_env
        or is_operation(function)
    )


def _described(function: Any, info: Any, args: Any, kwargs: Any, trace: Any) -> JitCall | None:
    """None for bad arguments, which JAX has the words for."""
    try:
        if not _is_ordinary(function, info):
            return None
        named = tuple(kwargs.values()), tuple(kwargs), info.static_argnums, info.static_argnames
        signature, leaves = _parse_arguments(args, *named, _registry)
        if any(
            isinstance(leaf, jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct) for leaf in leaves
        ):
            return None
        kinds = tuple(map(buffers.aval_and_placement, leaves))
        hash(key := (signature, kinds, info[2:]))
    except Exception:
        return None
    return JitCall(function, info, args, kwargs, leaves, key, trace)


def intercepting(handle: Callable[[JitCall], Executable | JitTrace], *own_files: str) -> Patch:
    """Inside this, `handle` gets each top-level call that C++ has no answer for."""

    def infer_with(original: Any) -> Any:
        def infer(function: Any, info: Any, args: Any, kwargs: Any) -> Any:
            if type(function) is JitTrace:
                return function
            if not (context.at_top_level() and sys._getframe(1).f_code.co_name == _CALLER):
                return original(function, info, args, kwargs)

            def trace() -> JitTrace:
                return JitTrace(*original(function, info, args, kwargs))

            call = _described(function, info, args, kwargs, trace)
            answer = handle(call) if call else trace()
            return (answer, call.leaves) if call and type(answer) is Executable else answer

        return infer

    def run_with(original: Any) -> Any:
        def run(params: Any, leaves: Any, *rest: Any) -> Any:
            if type(params) is not Executable:
                return original(params, leaves, *rest)
            executable, tree = params.compiled._executable, params.out_tree
            constants = executable.shard_const_args(params.compiled._params.const_args)
            outputs = executable.unsafe_call(*constants, *leaves)
            result = tree.unflatten(outputs)
            return result, outputs, tree, leaves, _NO_JAXPR, executable, None, constants

        return run

    for file in intercepting.__code__.co_filename, *own_files:
        _leave_out_of_tracebacks(file)
    return Patch((*_INFER, infer_with), (*_RUN, run_with))
