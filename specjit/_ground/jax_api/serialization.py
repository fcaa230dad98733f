"""Turns an executable into parts that can be stored, and back."""

import dataclasses
import importlib
import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Lowered

from specjit._ground.jax_api import persistent_cache
from specjit._ground.jax_api.features import PERSISTENCE

_topology = PERSISTENCE.need(".lib:xla_client.get_topology_for_devices")
_DeviceList = PERSISTENCE.need(".lib:xla_client.DeviceList")
_Unloaded = PERSISTENCE.need(".interpreters.pxla:UnloadedMeshExecutable")
_has_device_option = PERSISTENCE.need(".interpreters.pxla:check_device_backend_on_shardings")
PERSISTENCE.need(".lib:xla_client.Client.serialize_executable")
PERSISTENCE.need(".lib:xla_client.Client.deserialize_executable")


def hardware_fingerprint(devices: Sequence[object]) -> int:
    """Follows the CPU's features, which loading an executable does not check."""
    return _topology(devices).fingerprint()


class Parts(NamedTuple):
    """A `jax.stages.Compiled` of flat arguments, apart from its machine code and its devices."""

    fields: dict[str, Any]
    constants: list[Any]
    arguments: Any
    output_count: int
    moves_inputs: bool
    """Whether it was compiled with `device=` or `backend=`, a mark that pickling drops."""

    @property
    def callbacks(self) -> Sequence[Any]:
        return self.fields["host_callbacks"]


def devices_of(compiled: Compiled) -> list[Any]:
    """In the order that it was compiled for. Loading it in another aborts the process."""
    return [*compiled._executable._unloaded_executable.device_list]


Place = tuple[str, tuple[int, ...]]
"""A platform, and the ids of devices."""


def place_of(devices: Sequence[Any]) -> Place:
    """What `devices_with` takes."""
    return devices[0].platform, tuple(device.id for device in devices)


def devices_with(platform: str, ids: Sequence[int]) -> list[Any]:
    by_id = {device.id: device for device in jax.devices(platform)}
    return [by_id[number] for number in ids]


def parts_of(compiled: Compiled) -> Parts:
    unloaded = compiled._executable._unloaded_executable
    fields = {field.name: getattr(unloaded, field.name) for field in dataclasses.fields(unloaded)}
    del fields["xla_executable"], fields["backend"], fields["device_list"]
    if fields["mut"] and fields["mut"].in_mut:
        raise ValueError("it closes over a mutable jax.Ref")
    # The first only serves profiling, and the second keeps the callbacks alive once more.
    fields.update(pgle_profiler=None, keepalive=())
    constants, outputs = compiled._params.const_args, compiled.out_tree.num_leaves
    moves = _has_device_option(fields["input_shardings"])
    return Parts(fields, constants, compiled.args_info, outputs, moves)


def load(code: bytes, devices: Any, callbacks: Sequence[Any], options: Any = None) -> Any:
    """XLA's executable. The code refers to its callbacks by their position."""
    devices = _DeviceList(tuple(devices))
    return devices[0].client.deserialize_executable(code, devices, options, list(callbacks))


def deserialize(parts: Parts, executable: object, devices: Sequence[object]) -> Any:
    """`executable` is from `load`."""
    for sharding in parts.fields["input_shardings"] if parts.moves_inputs else ():
        sharding._device_backend = True
    unloaded = _Unloaded(
        xla_executable=executable,
        backend=devices[0].client,
        device_list=_DeviceList(tuple(devices)),
        **parts.fields,
    )
    out_tree = jax.tree.structure([0] * parts.output_count)
    return jax.stages.Compiled(unloaded.load(), parts.constants, parts.arguments, out_tree)


_texts: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def program_text(lowered: Lowered) -> tuple[str, list[Any]]:
    """A lowered program, and the constants that its text leaves out.

    It has source locations only if JAX's own key does.
    """
    if (text := _texts.get(lowering := lowered._lowering)) is None:
        text = lowered.as_text(debug_info=persistent_cache.has_source_locations())
        # A callback's address differs in every process.
        text = re.sub(r'backend_config = "\d{9,}"', "", text)
        # The text leaves out the inputs that it does not use, and does not say which those are.
        text = _texts[lowering] = f"{text}\n{sorted(lowering.compile_args['kept_var_idx'])}"
    return text, list(lowering.const_args)


def partitioners(lowered: Lowered) -> list[Any]:
    """The rules and static arguments of the `custom_partitioning` operations that XLA will call."""
    kept = lowered._lowering.compile_args["keepalive"]
    found = (vars(each) for each in kept if type(each).__name__ == "_ShardingCallbackInfo")
    return [
        part for each in found for part in each.values() if callable(part) or type(part) is tuple
    ]


def has_callbacks(lowered: Lowered) -> bool:
    return bool(lowered._lowering.compile_args["host_callbacks"])


_lapack = PERSISTENCE.need(".lib:lapack._lapack")
_gpu_solver = PERSISTENCE.need(".lib:gpu_solver")
PERSISTENCE.need(".lib:gpu_solver.initialize_hybrid_kernels")


def prepare_kernels(code: bytes) -> None:
    """JAX sets some up only as it lowers a call of them. A loaded call would segfault without."""
    if b"lapack_" in code:
        _lapack.initialize()
    if b"hybrid_" in code:  # On a GPU, `eig` and a pivoted `qr` call LAPACK through these.
        _gpu_solver.initialize_hybrid_kernels()
    # These register their kernels on import, which the function may do only when it is traced.
    if b"cpu_csr_sparse" in code:
        importlib.import_module("jax.experimental.sparse")
    if b"mosaic_gpu_v" in code:
        importlib.import_module("jax.experimental.mosaic.gpu")
