"""Splits the CPU into several JAX devices, for testing parallel code."""

import os
import re

import jax

from specjit._ground.errors import OptionError
from specjit._ground.jax_api import context
from specjit._ground.objects.kinds import is_int

_FLAG = "--xla_force_host_platform_device_count"
_COUNT = re.compile(rf"""(?<!\S){_FLAG}=["']?(\d+)["']?(?!\S)""")


def get_n_cpu_devices_from_xla_flags() -> int:
    """The device count in `XLA_FLAGS`, or 1. Of several, the last counts, as it does for XLA."""
    return int([1, *_COUNT.findall(os.environ.get("XLA_FLAGS", ""))][-1])


def set_n_cpu_devices(n: int | None = None) -> None:
    """Ask for `n` CPU devices, before JAX first computes anything. None keeps the count.

    The last call counts, and wins over `jax_num_cpu_devices`. Other `XLA_FLAGS` are kept.
    Once JAX has started, asking for another count raises RuntimeError.
    """
    if n is not None and not (is_int(n) and n > 0):
        raise OptionError(f"The number of CPU devices must be a positive int, not {n!r}.")
    if context.backend_has_started():
        available = jax.local_device_count("cpu")
        if n not in (None, available):
            raise RuntimeError(
                f"Attempted to set {n} devices, but {available} CPUs already available: "
                "call set_n_cpu_devices before any JAX operation, say at the top of conftest.py."
            )
        return
    configured = jax.config.values["jax_num_cpu_devices"]
    overrides_flag = configured is not None and configured > 0
    count = int(n or (configured if overrides_flag else get_n_cpu_devices_from_xla_flags()))
    others = _COUNT.sub("", os.environ.get("XLA_FLAGS", "")).strip()
    os.environ["XLA_FLAGS"] = f"{_FLAG}={count} {others}".rstrip()
    if overrides_flag:
        jax.config.update("jax_num_cpu_devices", count)
    if "JAX_NUM_CPU_DEVICES" in os.environ:  # It would win in a subprocess.
        os.environ["JAX_NUM_CPU_DEVICES"] = str(count)
