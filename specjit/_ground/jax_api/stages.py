"""`jax.jit` and its stages: traced, lowered and compiled."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from specjit._ground.jax_api.features import COMPILING, DIAGNOSTICS

jit: Callable[..., Any] = COMPILING.need(".api:jit", otherwise=jax.jit)
"""The real `jax.jit`, even while a fake stands in for it."""
_JitFunction = COMPILING.need(".lib:_jax.PjitFunction")
_debug_info = DIAGNOSTICS.need(".api_util:debug_info")
_source_of = DIAGNOSTICS.need(".api_util:fun_sourceinfo")
COMPILING.need("jax.stages:Compiled._params")
COMPILING.need("jax.stages:Traced._params")
COMPILING.need(".stages:CompiledCallParams.const_args")
COMPILING.need(".pjit:PjitInfo.fun_sourceinfo")
COMPILING.need(".pjit:PjitInfo.fun_signature")


def fresh_jit(
    name: str,
    function: Callable[..., Any],
    named_after: tuple[Any, Sequence[str]] | None = None,
    **options: Any,
) -> Any:
    """`jax.jit` of a new function, so that JAX drops all it caches for it when we do.

    `named_after` is the user's function and a name for each input, for JAX's messages.
    """

    def fresh(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    fresh.__name__ = fresh.__qualname__ = name.rpartition(".")[2]
    if named_after and DIAGNOSTICS.is_on():
        source = f"{fresh.__name__} {_source_of(named_after[0]).partition(' ')[2]}"
        info = _debug_info("jit", fresh, (), {}, sourceinfo=source)
        vars(fresh)["__fun_debug_info__"] = info._replace(arg_names=tuple(named_after[1]))
    return jit(fresh, **options)


def jit_options(function: object) -> tuple[Any, ...] | None:
    """The options of a `jax.jit` function, or None for anything else."""
    if not (isinstance(function, _JitFunction) and hasattr(function, "_jit_info")):
        return None  # An unpickled one has lost them, and is keyed by its pickled state.
    return options_in(function._jit_info)


def options_in(jit_info: object) -> tuple[Any, ...]:
    return tuple(jit_info._replace(fun_sourceinfo=None, fun_signature=None))


_SHARED_BYTES = 64 << 10
_shared: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def _own_copy(constant: object) -> Any:
    """A large one goes to the device, once for all the programs that have it."""
    array = np.asarray(constant)
    if array.nbytes <= _SHARED_BYTES or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return np.array(array)
    summary = hashlib.sha256(repr((array.dtype, array.shape, jax.default_device.value)).encode())
    summary.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    if (copy := _shared.get(summary.digest())) is None:
        with jax.core.eval_context(), jax.transfer_guard("allow"):
            copy = _shared[summary.digest()] = jax.device_put(np.array(array))
    return copy


def own_constants(compiled: Compiled) -> None:
    """Copy the NumPy constants that `compiled` shares with their owner, who may change them."""
    copies = [_own_copy(c) if isinstance(c, np.ndarray) else c for c in compiled._params.const_args]
    compiled._params = compiled._params._replace(const_args=copies)


Caller = Callable[..., Any]
"""Given an executable's own call and then the user's arguments, returns the result."""


def _copy_as(cls: type, stage: object, **extra: Any) -> Any:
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
