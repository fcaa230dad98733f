"""Diffrax is written for JAX, and keeps no state."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(ignores_values=[("diffrax._integrate", "diffeqsolve")], is_pure=True)
