"""NumPyro. Its stack of handlers is ordinary state, and so becomes facts."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(has_orderless_sets=True)
