"""What the key of JAX's own cache takes from the process, apart from settings and variables."""

import sys
from typing import Any

import jax

from specjit._ground.jax_api.features import PERSISTENCE

_cache_key = PERSISTENCE.need(".cache_key")
_compiler = PERSISTENCE.need(".compiler")
PERSISTENCE.need(".cache_key:custom_hook")
PERSISTENCE.need(".cache_key:get_flag_prefixes")
PERSISTENCE.need(".compiler:get_latest_profile_version")


def additions(backend: Any) -> dict[str, Any]:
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
