"""A progress bar that moved only when tracing would be of no use."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(has_effects=True)
