"""Lineax is written for JAX, and keeps no state."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(is_pure=True)
