"""A stored key: the call's signature, and the process's versions, settings and hardware."""

import contextlib
import functools
import hashlib
import importlib.resources
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.resources.abc import Traversable
from typing import Any

import jax
import jaxlib.version
import numpy as np

from specjit._ground import origins
from specjit._ground.errors import UnkeyableError
from specjit._ground.integrations import INTEGRATIONS
from specjit._ground.jax_api import context, persistent_cache, serialization
from specjit._ground.objects.fingerprint import Digest, digest
from specjit._ground.objects.literals import is_keyed_by_type
from specjit._ground.signatures.portable import portable_key
from specjit._ground.signatures.signature import LENGTHS_PARAMETER, Call, Literal

# These decide where JAX logs and caches, never what it computes.
_IRRELEVANT_SETTINGS = re.compile(
    r"compilation_cache|persistent_cache|_log|logging|dump|explain_cache|traceback|no_tracing"
    r"|transfer_guard|captured_constants|pprint|coordinator|_timeout"
)
_IMPORT_TIME_VARIABLES = (
    *("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32", "TF_XLA"),
    *(prefix for each in INTEGRATIONS.values() for prefix in each.environment_prefixes),
)


def _code_files(folder: Traversable) -> Iterator[bytes]:
    for item in sorted(folder.iterdir(), key=lambda item: item.name):
        if item.name.endswith((".py", ".pyc")):
            yield item.read_bytes()
        elif item.is_dir() and item.name != "__pycache__":
            yield from _code_files(item)


@functools.cache
def _own_code() -> str:
    """Entries hold our pickled classes, so any change to specjit makes them miss."""
    with contextlib.suppress(OSError):
        if code := b"".join(_code_files(importlib.resources.files("specjit"))):
            return hashlib.sha256(code).hexdigest()[:32]
    raise UnkeyableError("specjit's own code cannot be read; install it as .py or .pyc files")


def _setting(value: object) -> object:
    return value if isinstance(value, int | str | None) else portable_key("setting", value)


def describe_process(trace_context: Sequence[object]) -> dict[str, str]:
    """Also the settings that only a trace can read."""
    of_libraries = (entry for each in INTEGRATIONS.values() for entry in each.settings().items())
    return {
        **describe_jax(trace_context),
        **{name: digest(value) for name, value in of_libraries},
        "NumPy's error or print options": digest(np.geterr(), np.get_printoptions()),
    }


def describe_jax(trace_context: Sequence[object]) -> dict[str, str]:
    """All that is in the key of JAX's own cache, apart from the program and the hardware."""
    if persistent_cache.has_source_locations():
        raise UnkeyableError(
            "jax_compilation_cache_include_metadata_in_key is on, and only a trace shows the "
            "source locations; turn it off unless you are profiling"
        )
    devices = jax.devices()
    settings = {
        name: value
        for name, value in jax.config.values.items()
        if not _IRRELEVANT_SETTINGS.search(name) or "logistic" in name
    }
    # The context adds what has no flag, such as the mesh and users' own contexts.
    traced_under = zip(context.trace_context_names(), trace_context, strict=True)
    flagless = [_setting(value) for name, value in traced_under if name not in settings]
    variables = {
        n: digest(n, v) for n, v in os.environ.items() if n.startswith(_IMPORT_TIME_VARIABLES)
    }
    additions = persistent_cache.key_additions(devices[0].client)
    return {
        **{f"the setting {name}": digest(_setting(value)) for name, value in settings.items()},
        **{f"the environment variable {name}": value for name, value in variables.items()},
        **{name: digest(value) for name, value in additions.items()},
        "specjit": _own_code(),
        "JAX's trace context": digest(flagless),
        "the Python version": digest(sys.version_info[:3], sys.flags.optimize),
        "the JAX version": digest(jax.__version__, jaxlib.version.__version__, np.__version__),
        "the set of devices": digest(
            [(device.id, device.device_kind, device.process_index) for device in devices],
            devices[0].client.platform_version,
            jax.process_index(),
        ),
    }


def describe_hardware(devices: Sequence[Any]) -> str:
    """Of an executable's devices, which need not be the default backend's."""
    own = [device for device in devices if device.process_index == device.client.process_index()]
    return digest(
        platform.machine(),
        devices[0].client.platform_version,
        serialization.hardware_fingerprint(own or devices),
    )


class StoredSignature(Digest):
    """Raises UnkeyableError."""

    def __init__(self, call: Call, options: object) -> None:
        super().__init__()
        signature = call.signature
        # Facts cover the code too. This keeps apart the entries of functions with one name.
        self.add("the function", origins.code_of(call.parameters.function))
        self.add("the options", options)
        for name, value in zip(call.parameters.static_names, call.statics, strict=True):
            self.begin(f"the argument {name}")
            self._literal(value)
        leaves = zip(call.leaf_names(), signature.leaves, call.leaves, strict=True)
        for name, tree in zip(
            call.parameters.dynamic_names, signature.tree.children(), strict=True
        ):
            is_lengths = name == LENGTHS_PARAMETER
            self.add("the padded lengths" if is_lengths else f"the argument {name}", tree)
            for _, (path, kind, leaf) in zip(range(tree.num_leaves), leaves, strict=False):
                self.begin("the padded lengths" if is_lengths else f"the argument {path}")
                self._literal(leaf) if type(kind) is Literal else self.tokens.append(repr(kind))
        placed = [(at, each) for at, each in enumerate(signature.placements) if each is not None]
        self.add("the arguments' devices or shardings", placed)
        self.add("which arguments share a variable", signature.aliases)
        self.finish()

    def _literal(self, value: object) -> None:
        if is_keyed_by_type(value) or isinstance(value, type):
            self.tokens.append((value if isinstance(value, type) else type(value)).__qualname__)
        else:
            self.tokens.append(Digest(value, shallow=True).digest)
