"""MJX uses the enums of MuJoCo, which are native."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(has_orderless_sets=True, pure_native=["mujoco._enums"])
