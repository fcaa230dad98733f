"""optree flattens trees in native code, for Keras among others."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(pure_native=["optree"])
