"""The processes of a `jax.distributed` job, and the ways in which they exchange small values."""

import contextlib
import functools
import operator
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled

from specjit._ground.jax_api import buffers, context, serialization, stages
from specjit._ground.jax_api.features import GUARDS, PERSISTENCE

Devices = tuple[Any, ...]

_state = PERSISTENCE.need(".distributed:global_state")
PERSISTENCE.need(".lib:_jax.DistributedRuntimeClient.key_value_set_bytes")
PERSISTENCE.need(".lib:_jax.DistributedRuntimeClient.blocking_key_value_get_bytes")
_sharing_binaries = GUARDS.need(".config:share_binary_between_hosts")
_COLLECTIVE = re.compile(r" (all-|ragged-all-|collective-|reduce-scatter|send\b|recv\b)[\w-]*\(")


def is_job() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def ranks_of(devices: Iterable[object]) -> tuple[int, ...]:
    """The processes that own these devices. Empty unless this is one of several."""
    ranks = {device.process_index for device in devices}
    return tuple(sorted(ranks)) if len(ranks) > 1 and jax.process_index() in ranks else ()


def _if_shared(devices: Iterable[object]) -> Devices:
    ordered = tuple(sorted(devices, key=operator.attrgetter("id")))
    return ordered if ranks_of(ordered) else ()


def _devices_in(placement: object) -> Iterable[Any]:
    placement = getattr(placement, "sharding", placement)
    if isinstance(mesh := getattr(placement, "mesh", placement), AbstractMesh):
        mesh = context.concrete_mesh()
    if isinstance(mesh, Mesh):
        return () if mesh.empty else mesh.devices.flat
    return getattr(placement, "device_set", ())


def shared_devices(placements: Iterable[object]) -> Devices:
    """Of shardings, formats and meshes. Empty unless we are one of several owners."""
    return _if_shared({device for each in set(placements) for device in _devices_in(each)})


def ranks_of_placements(placements: Iterable[object]) -> tuple[int, ...]:
    """For shardings and formats, together with the mesh of `jax.set_mesh`."""
    return ranks_of(shared_devices([*placements, context.concrete_mesh()]))


def communicating_devices(compiled: Compiled) -> Devices:
    """Those of a program that spans processes and has a collective."""
    devices = _if_shared(serialization.devices_of(compiled))
    if devices and (text := compiled.as_text()) and not _COLLECTIVE.search(text):
        return ()
    return devices


@functools.cache
def _gatherer(devices: Devices) -> tuple[Any, NamedSharding]:
    mesh = Mesh(np.array(devices), "devices")
    spread, whole = (NamedSharding(mesh, PartitionSpec(axis)) for axis in ("devices", None))
    values = jax.ShapeDtypeStruct((len(devices),), np.int32, sharding=spread)
    with jax.set_mesh(mesh), jax.no_tracing(False), _sharing_binaries(False):
        return stages.jit(lambda x: x, out_shardings=whole).lower(values).compile(), spread


def gather(devices: Devices, value: int) -> dict[int, int]:
    """Each rank's 32-bit value. It is a collective, so it waits for as long as any other would."""
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        gatherer, spread = _gatherer(devices)
        own = np.array([value], np.int32)
        values = gatherer(jax.make_array_from_callback((len(devices),), spread, lambda _: own))
        ranks = (device.process_index for device in devices)
        return dict(zip(ranks, buffers.fetch(values), strict=True))


def offer(key: str, value: bytes) -> None:
    """The first value for a key stays."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        _state.client.key_value_set_bytes(f"specjit/{key}", value)


def wait_for(key: str, seconds: float) -> bytes | None:
    try:
        milliseconds = max(round(seconds * 1000), 1)
        return _state.client.blocking_key_value_get_bytes(f"specjit/{key}", milliseconds)
    except jax.errors.JaxRuntimeError:
        return None
