"""The debugging modes in which specialized functions run as plain Python."""

import os

import jax

from specjit._ground.jax_api import context
from specjit._ground.jax_api.features import COMPILING

faking = jax.make_user_context(frozenset())
"""The names that fakes stand in for. As a JAX context, it also keeps their traces apart."""


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    return switched_on("SPECJIT_DISABLE") or not COMPILING.is_on()


def running_plain() -> bool:
    return context.jit_is_disabled() or bool(faking.value)
