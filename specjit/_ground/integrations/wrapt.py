"""The proxies of wrapt are native, and some releases name their module `_wrappers`."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(pure_native=["wrapt", "_wrappers"])
