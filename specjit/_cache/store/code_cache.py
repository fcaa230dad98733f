"""The second level: machine code, found by the hash of the lowered program."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import jax

from specjit._cache.store import entries, location, tiers
from specjit._cache.store.tiers import Tiers
from specjit._ground.jax_api import cluster
from specjit._ground.jax_api.xla_compile import Request
from specjit._ground.objects.fingerprint import digest
from specjit._ground.observe import timeline
from specjit._ground.signatures import stored_key


def name_for(request: Request) -> str:
    # JAX's key leaves out which GPUs, and the CPU's features where several processes take part.
    devices: Sequence[Any] = request.devices
    hardware = [device.id for device in devices], stored_key.describe_hardware(devices)
    tensor_float = os.environ.get("NVIDIA_TF32_OVERRIDE")
    return f"{digest(request.key, hardware, tensor_float, entries.signer())}.sjx"


def is_there(tiers: Tiers, name: str) -> bool:
    try:
        return bool(tiers.read(name))
    except OSError:
        return False


def load(tiers: Tiers, name: str, request: Request) -> tuple[Any, float] | None:
    """XLA's executable, with the callbacks of the trace that was lowered, and its compile time."""
    try:
        header, code = tiers.read(name)
        return request.load(bytes(code)), header["seconds"]
    except (OSError, jax.errors.JaxRuntimeError):
        return None


def save(tiers: Tiers, name: str, code: bytes, function: str, seconds: float) -> bool:
    header = {"function": function, "jax": jax.__version__, "created": time.time()}
    return tiers.write(name, header | {"seconds": seconds}, code)


class SmallPrograms(threading.local):
    """Takes what JAX's own persistent cache keeps, within our directory's size limit."""

    _seconds = 0.0

    def get(self, key: str) -> bytes | None:
        try:
            entry = tiers.at(location.current()).read(_name(key))
        except OSError:
            return None
        timeline.expect_load(entry.header["seconds"])
        return bytes(entry.payload)

    def expect(self, seconds: float) -> None:
        self._seconds = seconds

    def put(self, key: str, value: bytes) -> None:
        header = {"seconds": self._seconds}
        tiers.at(location.current()).write(_name(key), header, value)


def _name(key: str) -> str:
    return f"{tiers.LOCAL}{digest(key)}.sjx"


_place = SmallPrograms()


def place() -> SmallPrograms | None:
    """None with a key, which promises that only what the key has signed is run."""
    return None if entries.signer() or cluster.is_job() else _place
