"""Keras keeps the counters that name its layers among its settings."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(
    sees_tracers=True,
    has_orderless_sets=True,
    cache_entries={
        "object_name_uids": "keras.src.backend.common.global_state.GLOBAL_STATE_TRACKER"
    },
)
