"""gin-config. Its bindings are ordinary state, and so become facts."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(has_orderless_sets=True, caches=["gin.config._ARG_SPEC_CACHE"])
