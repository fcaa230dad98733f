"""Steps in where JAX asks XLA for an executable, so that stored machine code can answer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.stages import Compiled, Lowered

from specjit._ground.jax_api import serialization
from specjit._ground.jax_api.features import PERSISTENCE
from specjit._ground.jax_api.patch import Patch
from specjit._ground.python.trace_state import current

_compile_options = PERSISTENCE.need(".interpreters.pxla:create_compile_options")
_cache_key = PERSISTENCE.need(".compiler:_get_cache_key")
_compile = PERSISTENCE.need(".compiler:compile_or_get_cached")


class Request(NamedTuple):
    """All else about the executable, its constants and trees among it, comes from the trace."""

    key: str | None
    """As in JAX's own cache: the module with its constants, the options and the hardware."""
    devices: list[Any]
    compile: Callable[[], Any]
    """Goes past JAX's own cache: what that loads can be serialized, but then fails to run."""
    load: Callable[[bytes], Any]

    def serialize(self, executable: Compiled) -> bytes:
        """For what `compile` gave, before its first run: afterwards, a sort cannot be."""
        return self.devices[0].client.serialize_executable(executable)


def _with_jax_cache(is_used: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    with current.having(uses_jax_cache=is_used):
        return function(*arguments)


def _unless_overridden(is_used: Any) -> Any:
    return lambda backend: (
        is_used(backend) if current.uses_jax_cache is None else current.uses_jax_cache
    )


def _request(original: Any, arguments: tuple[Any, ...]) -> Request:
    module, _, *layout, callbacks, backend, devices, overrides, _ = arguments
    # Up to jax 0.12.1, these two take an array of devices.
    given = np.array([*devices]) if "devices" in inspect.signature(_compile).parameters else devices
    options = _compile_options(module, *layout, backend, given, dict(overrides))
    return Request(
        _with_jax_cache(True, _cache_key, options, backend, module, given),
        [*devices],
        functools.partial(_with_jax_cache, False, original, *arguments),
        lambda code: serialization.load(code, devices, callbacks, options),
    )


def _through_provider(original: Any) -> Any:
    def compile_module(*arguments: Any) -> Any:
        if current.provider is None or arguments[0] is not current.provider[0]:
            return original(*arguments)
        try:
            request = _request(original, arguments)
        except (AttributeError, TypeError, ValueError) as error:
            PERSISTENCE.switch_off(f"has changed the private API of its compiler ({error})")
            return original(*arguments)
        return current.provider[1](request)

    return compile_module


patch = Patch(
    (*PERSISTENCE.place(".interpreters.pxla:_cached_compilation"), _through_provider),
    (*PERSISTENCE.place(".compilation_cache:is_cache_used"), _unless_overridden),
)
"""It changes nothing outside `compile_with`."""


def compile_with(lowered: Lowered, provide: Callable[[Request], Any]) -> Any:
    """`lowered.compile()`, with the XLA executable that `provide` returns."""
    with current.having(provider=(lowered.compiler_ir(), provide)), patch.held():
        return lowered.compile()
