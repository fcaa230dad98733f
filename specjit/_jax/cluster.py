"""The processes of a `jax.distributed` job, and the key-value store that they share."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax

from specjit._jax import context
from specjit._jax.features import PERSISTENCE

_state = PERSISTENCE.need(".distributed:global_state")
PERSISTENCE.need(".lib:_jax.DistributedRuntimeClient.key_value_set_bytes")
PERSISTENCE.need(".lib:_jax.DistributedRuntimeClient.blocking_key_value_get_bytes")


def is_job() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def ranks_of(devices: Iterable[Any]) -> tuple[int, ...]:
    """The processes that own these devices. Empty unless this is one of several."""
    ranks = {device.process_index for device in devices}
    return tuple(sorted(ranks)) if len(ranks) > 1 and jax.process_index() in ranks else ()


def ranks_of_placements(placements: Iterable[Any]) -> tuple[int, ...]:
    """For shardings and formats, together with the mesh of `jax.set_mesh`."""
    devices = set() if (mesh := context.concrete_mesh()).empty else set(mesh.devices.flat)
    for placement in set(placements):
        with contextlib.suppress(AttributeError, ValueError):  # It names no devices.
            devices |= getattr(placement, "sharding", placement).device_set
    return ranks_of(devices)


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
