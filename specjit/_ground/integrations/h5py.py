"""An object of h5py's is a handle, which does not show what its file holds now."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(has_effects=True)
