"""All that touches JAX's private API. `tests/jax_api/` pins what it assumes."""
