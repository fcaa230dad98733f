"""Steps in where a `jax.jit` function leaves C++ for Python, before it traces.

The jitted functions stay JAX's own, so their attributes, errors and hits are as they were.
"""

import os
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import jax

from specjit._ground import origins
from specjit._ground.jax_api import buffers, context, stages
from specjit._ground.jax_api.features import INTERCEPTION
from specjit._ground.jax_api.jaxpr_digests import digest_of
from specjit._ground.jax_api.patch import Patch
from specjit._ground.python.trace_state import current

_parse_arguments = INTERCEPTION.need(".lib:jax_jit.parse_arguments")
_registry = INTERCEPTION.need(".tree_util:tracing_registry")
_jit_trace = INTERCEPTION.need(".pjit:jit_trace")
_leave_out_of_tracebacks = INTERCEPTION.need(".traceback_util:register_exclusion")
_INFER = INTERCEPTION.place(".pjit:_infer_params")
_RUN = INTERCEPTION.place(".pjit:_run_python_pjit")
_LOWER_AND_RUN = INTERCEPTION.place(".pjit:_pjit_call_impl_python")
_CALLER = "cache_miss"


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
    effects: Collection[object] = ()


class FlatTrace(NamedTuple):
    """A finished trace with the options of `jax.jit`, and the arrays to run it on."""

    params: dict[str, Any]
    leaves: Sequence[Any]

    @property
    def jaxpr(self) -> Any:
        return self.params["jaxpr"]

    @property
    def name(self) -> str:
        return self.params["name"]

    def stage(self) -> Any:
        """A `jax.stages.Traced`. With trees, JAX would rebuild them around placeholders."""
        in_tree = jax.tree.structure(((0,) * len(self.leaves), {}))
        out_tree = jax.tree.structure([0] * len(self.jaxpr.out_avals))
        params = SimpleNamespace(params=self.params, consts=[], in_tree=in_tree, out_tree=out_tree)
        info = SimpleNamespace(fun_sourceinfo=self.name)
        return _jit_trace(SimpleNamespace(_fun=JitTrace(params, [*self.leaves]), _jit_info=info))

    def without_hijax(self) -> "FlatTrace":
        """Runs the `expand` method of each such operation."""
        is_high = getattr(self.jaxpr, "jaxpr", self.jaxpr).is_high
        return self._replace(params=self.stage().lojax._params) if is_high else self

    def key(self) -> Hashable:
        """With the jaxpr and JAX's settings, all that selects an executable."""
        options = tuple(pair for pair in self.params.items() if pair[0] != "jaxpr")
        return options, tuple(map(buffers.aval_and_placement, self.leaves))

    def digest(self) -> str | None:
        return None if self.jaxpr.effects else digest_of(self.jaxpr, self.key())


class JitTrace(NamedTuple):
    """What JAX needs to go on with a call."""

    params: Any
    leaves: list[Any]

    @property
    def out_tree(self) -> Any:
        return self.params.out_tree

    def with_out_tree(self, tree: object) -> "JitTrace":
        return self._replace(params=self.params._replace(out_tree=tree))

    @property
    def flat(self) -> FlatTrace:
        return FlatTrace(self.params.params, self.leaves)

    @property
    def is_plain(self) -> bool:
        """Whether it takes just arrays, and returns them."""
        avals = *self.flat.jaxpr.in_avals, *self.flat.jaxpr.out_avals
        return not (self.params.consts or any(aval.is_high for aval in avals))


def arguments_key(info: Any, args: Any, kwargs: Any) -> tuple[Hashable, list[Any]]:
    """For the static arguments and the trees of the others. Also gives the leaves."""
    named = tuple(kwargs.values()), tuple(kwargs), info.static_argnums, info.static_argnames
    return _parse_arguments(args, *named, _registry)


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

    @property
    def given_shardings(self) -> tuple[Any, ...]:
        return *self.info.in_shardings_leaves, *self.info.out_shardings_leaves

    @property
    def roots(self) -> tuple[Any, ...]:
        """The function, its static arguments, and the others."""
        arguments = sorted(self.named_arguments(), key=lambda each: not each[2])
        return self.function, *(value for _, value, _ in arguments)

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


def _is_debugging() -> bool:
    is_checking = context.checks_values() or jax.config.jax_check_tracer_leaks
    is_logging = jax.config.jax_log_compiles or jax.config.jax_explain_cache_misses
    return is_checking or is_logging or context.needs_jit_dispatch()


def _described(function: Any, info: Any, args: Any, kwargs: Any, trace: Any) -> JitCall | None:
    """None for bad arguments, which JAX has the words for."""
    try:
        if _is_debugging() or info.use_resource_env or is_operation(function):
            return None
        signature, leaves = arguments_key(info, args, kwargs)
        if any(
            isinstance(leaf, jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct) for leaf in leaves
        ):
            return None
        kinds = tuple(map(buffers.aval_and_placement, leaves))
        hash(key := (signature, kinds, info[2:]))
    except Exception:
        return None
    return JitCall(function, info, args, kwargs, leaves, key, trace)


class Hooks(NamedTuple):
    answer: Callable[[JitCall], Executable | JitTrace]
    """For each top-level call that C++ has no answer for."""
    trace: Callable[[JitCall], JitTrace]
    """Goes around each request for a trace, nested ones too. Its key is the `trace_key`."""
    executable: Callable[[FlatTrace], Any]
    """For each trace that JAX is about to lower and run, a `jax.stages.Compiled` or None."""


def trace_key(info: Any, args: Any, kwargs: Any) -> Hashable:
    """With the function and JAX's settings, all that selects a trace. None for bad arguments."""
    try:
        signature, leaves = arguments_key(info, args, kwargs)
        hash(key := (signature, tuple(map(buffers.aval_of, leaves))))
    except Exception:
        return None
    return key


def _run(compiled: Any, leaves: Sequence[Any]) -> tuple[list[Any], Any, None, list[Any]]:
    executable = compiled._executable
    constants = executable.shard_const_args(compiled._params.const_args)
    return executable.unsafe_call(*constants, *leaves), executable, None, constants


def intercepting(hooks: Hooks) -> Patch:
    def infer_with(original: Any) -> Any:
        def infer(function: Any, info: Any, args: Any, kwargs: Any) -> Any:
            if type(function) is JitTrace:
                return function

            def trace_plainly() -> JitTrace:
                # For a new `info`, JAX goes on to its cache of traces, where a watch can see it.
                is_watched = current.jit_watch and context.at_top_level()
                return JitTrace(
                    *original(function, info._replace() if is_watched else info, args, kwargs)
                )

            def trace() -> JitTrace:
                key = None if is_operation(function) else trace_key(info, args, kwargs)
                request = JitCall(function, info, args, kwargs, [], key, trace_plainly)
                return hooks.trace(request) if key else trace_plainly()

            if not (context.at_top_level() and sys._getframe(1).f_code.co_name == _CALLER):
                return trace()
            call = _described(function, info, args, kwargs, trace)
            answer = hooks.answer(call) if call else trace()
            return (answer, call.leaves) if call and type(answer) is Executable else answer

        return infer

    def run_with(original: Any) -> Any:
        def run(params: Any, leaves: Any, *rest: Any) -> Any:
            if type(params) is not Executable:
                return original(params, leaves, *rest)
            outputs, *others = _run(params.compiled, leaves)
            tree, jaxpr = params.out_tree, SimpleNamespace(effects=params.effects, consts=())
            return tree.unflatten(outputs), outputs, tree, leaves, jaxpr, *others

        return run

    def lower_with(original: Any) -> Any:
        def lower_and_run(*leaves: Any, **params: Any) -> Any:
            compiled = None if _is_debugging() else hooks.executable(FlatTrace(params, leaves))
            return _run(compiled, leaves) if compiled else original(*leaves, **params)

        return lower_and_run

    for folder in origins.SPECJIT_FOLDERS:
        for name in ("_cache", "run"), ("_ground", "jax_api"):
            _leave_out_of_tracebacks(os.path.join(folder, *name))
    return Patch((*_INFER, infer_with), (*_RUN, run_with), (*_LOWER_AND_RUN, lower_with))
