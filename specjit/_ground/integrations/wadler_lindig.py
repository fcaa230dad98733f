"""It prints the modules of Equinox."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(tests_types_safely=True)
