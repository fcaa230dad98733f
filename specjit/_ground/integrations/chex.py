"""Chex only checks what it is given."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(is_pure=True)
