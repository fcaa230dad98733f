"""dm-tree flattens trees in native code."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(pure_native=["tree"])
