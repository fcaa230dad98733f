"""Optax is written for JAX, and keeps no state."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(is_pure=True, tests_types_safely=True, rebound_constants=["decay_steps"])
