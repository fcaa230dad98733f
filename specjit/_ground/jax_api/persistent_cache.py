"""JAX's own persistent cache: what its key holds, and a place for it if the user has given none."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.stages import Compiled

from specjit._ground.jax_api.features import INTERCEPTION, PERSISTENCE
from specjit._ground.jax_api.patch import Patch

_GET_CACHE = INTERCEPTION.place(".compilation_cache:_get_cache")
_WRITE = INTERCEPTION.place(".compiler:_cache_write")
_put = INTERCEPTION.need(".compilation_cache:put_executable_and_time")
_partitioners = INTERCEPTION.need(".custom_partitioning:_sharding_callbacks")
_DEFAULT_MIN_SECONDS = 1.0


class CacheBackend(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...

    def expect(self, seconds: float) -> None:
        """The next `put` in this thread is for a compile that took this long."""


def is_left_to_us() -> bool:
    """Whether the program has neither given JAX's cache a place nor turned it off."""
    return jax.config.jax_enable_compilation_cache and not jax.config.jax_compilation_cache_dir


def keeping_in(find_place: Callable[[], CacheBackend | None]) -> Patch:
    """No setting changes, so the program can still make its own, and those win."""

    def ours() -> CacheBackend | None:
        # JAX's key has only an address for a `custom_partitioning` rule.
        return find_place() if is_left_to_us() and not _partitioners else None

    def with_our_place(original: Any) -> Any:
        return lambda backend: ours() or original(backend)

    def with_small_programs(original: Any) -> Any:
        def write(
            key: str, seconds: float, name: str, backend: Any, executable: Compiled, *rest: Any
        ) -> None:
            least = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
            has_callbacks = any(rest)  # Older versions cannot load those.
            if (place := ours()) is None or least != _DEFAULT_MIN_SECONDS or has_callbacks:
                original(key, seconds, name, backend, executable, *rest)
                return
            place.expect(seconds)
            try:
                _put(key, name, executable, backend, int(seconds))
            except jax.errors.JaxRuntimeError:  # XLA cannot serialize it.
                return

        return write

    return Patch((*_GET_CACHE, with_our_place), (*_WRITE, with_small_programs))


_cache_key = PERSISTENCE.need(".cache_key")
_compiler = PERSISTENCE.need(".compiler")
PERSISTENCE.need(".cache_key:custom_hook")
PERSISTENCE.need(".cache_key:get_flag_prefixes")
PERSISTENCE.need(".compiler:get_latest_profile_version")


def key_additions(backend: object) -> dict[str, Any]:
    """By the name that `explain` gives each. Programs replace the two hooks in their modules."""
    prefixes = "--xla", *_cache_key.get_flag_prefixes()
    return {
        "an XLA flag on the command line": [arg for arg in sys.argv if arg.startswith(prefixes)],
        "the result of cache_key.custom_hook": _cache_key.custom_hook(),
        "XLA's profile version": _compiler.get_latest_profile_version(backend),
    }


def has_source_locations() -> bool:
    """Whether programs that differ only in their source locations are to be told apart."""
    return bool(jax.config.values.get("jax_compilation_cache_include_metadata_in_key"))
