"""JAX's settings, and the transformations that surround a call."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from specjit._ground import origins
from specjit._ground.jax_api.features import COMPILING, DIAGNOSTICS, LOOPS
from specjit._ground.python import cleanup

_config, _core = COMPILING.need(".config"), COMPILING.need(".core")
_Setting = COMPILING.need(".config:config_ext.Config")
_UNSET = COMPILING.need(".config:config_ext.unset")
_source_info = COMPILING.need(".source_info_util:_source_info_context", otherwise=None)
_members = *vars(_config).values(), *vars(_core).values()
_local_settings = [member for member in _members if isinstance(member, _Setting)]


def _put_back_after_interrupts(user_context: object) -> None:
    """For what `jax.make_user_context` gave."""
    _local_settings.extend(
        each for each in vars(user_context).values() if isinstance(each, _Setting)
    )


def _save_settings() -> cleanup.Undo:
    values = [setting.get_local() for setting in _local_settings]
    return functools.partial(
        _restore_settings, values, _source_info.context, contextvars.copy_context()
    )


def _restore_settings(
    values: list[Any], source_info: object, variables: contextvars.Context
) -> None:
    for setting, value in zip(_local_settings, values, strict=False):
        if setting.get_local() is not value:
            # Some settings have a copy in C++.
            if hook := getattr(setting, "_update_thread_local_hook", None):
                hook(None if value is _UNSET else value)
            setting.set_local(value)
    _source_info.context = source_info
    np.seterr(**variables.run(np.geterr))


if _source_info is not None:
    cleanup.preserve(_save_settings)


# Keeps our frames out of the source locations in JAX's errors and profiles.
for _folder in origins.SPECJIT_FOLDERS:
    source_info_util.register_exclusion(_folder)

at_top_level: Callable[[], bool] = COMPILING.need(".core:trace_state_clean")
NanError: type[Exception] = COMPILING.need(
    ".api_util:InternalFloatingPointError", otherwise=FloatingPointError
)
TraceMarker: type = COMPILING.need(".core:OpaqueTraceState")
"""Only notes which trace an object was made in, as Flax's objects do."""

staging_in: Callable[[Any], contextlib.AbstractContextManager[Any]] = COMPILING.need(
    ".core:set_current_trace"
)
_trace_context = COMPILING.need(".config:trace_context")
_trace_context_names = COMPILING.need(".config:trace_context_names")
concrete_mesh = COMPILING.need(".mesh:get_concrete_mesh")
_buries_constants = None
if "jax_use_simplified_jaxpr_constants" in jax.config.values:  # Later versions never do.
    _buries_constants = COMPILING.need(".config:use_simplified_jaxpr_constants")
_traces = COMPILING.need(".core:trace_ctx")
_STAGING = COMPILING.need(".interpreters.partial_eval:DynamicJaxprTrace")
_PARTIAL_EVAL = COMPILING.need(".interpreters.partial_eval:JaxprTrace")
_LINEARIZE = COMPILING.need(".interpreters.ad:LinearizeTrace")
_BATCH = COMPILING.need(".interpreters.batching:BatchTrace")
LOOPS.need(".interpreters.partial_eval:JaxprStackFrame.get_eqns")
_backends_are_initialized = DIAGNOSTICS.need(".xla_bridge:backends_are_initialized")
_disabled_for_all_threads = DIAGNOSTICS.need(".config:disable_jit.get_global")


class OneOff:
    """A value of a setting that no trace has been made under."""


_one_off = jax.make_user_context(None)
_put_back_after_interrupts(_one_off)


def afresh(occasion: OneOff | None = None) -> contextlib.AbstractContextManager[Any]:
    """Makes JAX run functions again, unless it has their traces from the same `occasion`."""
    return _one_off(occasion or OneOff())


def occasion() -> OneOff | None:
    return _one_off.value


def as_usual() -> contextlib.AbstractContextManager[Any]:
    """Suspends `afresh`, for operations that run rather than being traced."""
    return _one_off(None)


def trace_context() -> tuple[Any, ...]:
    """JAX's settings, and the devices of the mesh from `jax.set_mesh`, which those leave out."""
    settings = _trace_context()
    if (one_off := _one_off.value) is not None:
        settings = [None if value is one_off else value for value in settings]
    return (*settings, concrete_mesh())


def trace_context_names() -> tuple[str, ...]:
    return (*_trace_context_names(), "jax.set_mesh")


def constants_listed() -> contextlib.AbstractContextManager[Any]:
    """Makes traces list the arrays that they close over, rather than bury them in equations."""
    return contextlib.nullcontext() if _buries_constants is None else _buries_constants(False)


def needs_jit_dispatch() -> bool:
    """Whether a feature is on that `jax.jit`'s call has, and a compiled executable's has not."""
    profiles = jax.config.jax_enable_pgle and jax.config.jax_pgle_profiling_runs > 0
    return bool(profiles or jax.debug_key_reuse.value)


def checks_values() -> bool:
    """Whether running a program can raise because of the values that it computes or consumes."""
    return jax.debug_nans.value or jax.debug_infs.value or jax.debug_key_reuse.value


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit


def set_jit_disabled_everywhere(disabled: bool) -> bool:
    """Set the flag for all threads, and return what it was, whatever this thread has set."""
    previous = _disabled_for_all_threads() if DIAGNOSTICS.is_on() else jit_is_disabled()
    jax.config.update("jax_disable_jit", disabled)
    return previous


def backend_has_started() -> bool:
    return DIAGNOSTICS.is_on() and _backends_are_initialized()


def current_trace() -> Any:
    return _traces.trace


def traces_around() -> list[Any]:
    """The current one, and those of the transformations that surround it."""
    traces, trace = [], getattr(_traces, "trace", None)
    while trace is not None:
        traces.append(trace)
        trace = getattr(trace, "parent_trace", None)
    return traces


def is_live(tracer: Any, traces: Sequence[object] = ()) -> bool:
    """Whether its transformation surrounds this call. A jaxpr may keep those of a finished one."""
    return any(tracer._trace is trace for trace in traces or traces_around())


def _is_under(*kinds: type) -> bool:
    return any(isinstance(trace, kinds) for trace in traces_around())


def is_staging() -> bool:
    """Whether operations go into a program now, as under `jit` and unlike under `grad`."""
    return _is_under(_STAGING)


def may_be_transposed() -> bool:
    """Whether a reverse derivative is being taken, or may yet be of the program being staged."""
    return _is_under(_STAGING, _PARTIAL_EVAL, _LINEARIZE)


def is_differentiated() -> bool:
    """Whether a reverse derivative is being taken."""
    return _is_under(_PARTIAL_EVAL, _LINEARIZE)


def is_batched() -> bool:
    return _is_under(_BATCH)


def is_transformed_since(outer: object) -> bool:
    """Whether anything but staging lies between the trace `outer` and the current one."""
    trace = _traces.trace
    while trace is not outer and isinstance(trace, _STAGING):
        trace = trace.parent_trace
    return trace is not outer


def closed_over_so_far() -> list[Any]:
    """The constants and outer tracers of the program that is being staged."""
    return list(_traces.trace.frame.constvar_to_val.values())


def staged_so_far() -> list[Any]:
    """The equations of the program that is being staged."""
    return list(_traces.trace.frame.get_eqns())


def count_staged() -> int:
    """How many equations the nearest program that is being staged has so far."""
    staging = (trace for trace in traces_around() if isinstance(trace, _STAGING))
    return next((len(trace.frame.get_eqns()) for trace in staging), 0)


faking = jax.make_user_context(frozenset())
"""The names that fakes stand in for. As a JAX context, it also keeps their traces apart."""


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    return switched_on("SPECJIT_DISABLE") or not COMPILING.is_on()


def running_plain() -> bool:
    return jit_is_disabled() or bool(faking.value)
