"""Abseil's flags also list themselves by module, for their help text."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(
    has_orderless_sets=True,
    cache_attributes=["__flags_by_module", "__flags_by_module_id", "__key_flags_by_module"],
)
