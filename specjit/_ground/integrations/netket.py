"""NetKet's partials and Hilbert spaces remember their hashes, which differ between processes."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(has_orderless_sets=True, cache_attributes=["_hash"])
