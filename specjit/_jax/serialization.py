"""Turns an executable into parts that can be stored, and back."""

import dataclasses
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from specjit._jax.features import PERSISTENCE
from specjit._jax.patch import Patch

_jax_cache = PERSISTENCE.need(".compilation_cache")
_topology = PERSISTENCE.need(".lib:xla_client.get_topology_for_devices")
_DeviceList = PERSISTENCE.need(".lib:xla_client.DeviceList")
_Unloaded = PERSISTENCE.need(".interpreters.pxla:UnloadedMeshExecutable")
_has_device_option = PERSISTENCE.need(".interpreters.pxla:check_device_backend_on_shardings")
PERSISTENCE.need(".compilation_cache:is_cache_used")
PERSISTENCE.need(".lib:xla_client.Client.serialize_executable")
PERSISTENCE.need(".lib:xla_client.Client.deserialize_executable")


class _ThreadState(threading.local):
    skips_jax_cache = False


_thread = _ThreadState()


def _unless_skipped(is_used: Any) -> Any:
    return lambda backend: not _thread.skips_jax_cache and is_used(backend)


_cache_patch = Patch((_jax_cache, "is_cache_used", _unless_skipped))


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
    return _topology(devices).fingerprint()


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


def serialize(compiled: Any) -> Parts:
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
    moves = _has_device_option(fields["input_shardings"])
    arguments = compiled.args_info
    return Parts(code, devices, backend.platform, fields, constants, arguments, outputs, moves)


def deserialize(parts: Parts) -> Any:
    by_id = {device.id: device for device in jax.devices(parts.platform)}
    devices = _DeviceList(tuple(by_id[number] for number in parts.device_ids))
    backend = devices[0].client
    if b"lapack_" in parts.machine_code:
        # JAX does this when it lowers linear algebra. Without it, the first run segfaults.
        from jaxlib.cpu import _lapack

        _lapack.initialize()
    for sharding in parts.fields["input_shardings"] if parts.moves_inputs else ():
        sharding._device_backend = True
    callbacks = list(parts.fields["host_callbacks"])
    executable = backend.deserialize_executable(parts.machine_code, devices, None, callbacks)
    unloaded = _Unloaded(
        xla_executable=executable, backend=backend, device_list=devices, **parts.fields
    )
    out_tree = jax.tree.structure([0] * parts.output_count)
    return jax.stages.Compiled(unloaded.load(), parts.constants, parts.arguments, out_tree)


def program_text(lowered: Any) -> tuple[str, list[Any]]:
    """A lowered program without source locations, and the constants that its text leaves out."""
    # A callback's address differs in every process.
    text = re.sub(r'backend_config = "\d{9,}"', "", lowered.as_text())
    # The text leaves out the inputs that it does not use, and does not say which those are.
    text += f"\n{sorted(lowered._lowering.compile_args['kept_var_idx'])}"
    return text, list(lowered._lowering.const_args)


def has_callbacks(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args["host_callbacks"])
