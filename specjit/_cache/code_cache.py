"""The second level: machine code, found by the hash of the lowered program."""

import os
import time
from collections.abc import Sequence
from typing import Any

import jax

from specjit._cache import entries
from specjit._cache.tiers import Tiers
from specjit._jax.xla_compile import Request
from specjit._keys import environment
from specjit._keys.fingerprint import digest


def name_for(request: Request) -> str:
    # JAX's key leaves out which GPUs, and the CPU's features where several processes take part.
    devices: Sequence[Any] = request.devices
    hardware = [device.id for device in devices], environment.describe_hardware(devices)
    tensor_float = os.environ.get("NVIDIA_TF32_OVERRIDE")
    return f"{digest(request.key, hardware, tensor_float, entries.signer())}.sjx"


def read(tiers: Tiers, name: str) -> bytes | None:
    try:
        return bytes(tiers.read(name).payload)
    except OSError:
        return None


def load(tiers: Tiers, name: str, request: Request) -> Any:
    """XLA's executable, with the callbacks of the trace that was lowered. None for a miss."""
    try:
        return (code := read(tiers, name)) and request.load(code)
    except jax.errors.JaxRuntimeError:
        return None


def save(tiers: Tiers, name: str, code: bytes, function: str, seconds: float) -> bool:
    header = {"function": function, "jax": jax.__version__, "created": time.time()}
    return tiers.write(name, header | {"seconds": seconds}, code)
