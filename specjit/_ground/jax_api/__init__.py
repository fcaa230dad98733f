"""All that touches JAX's private API. `tests/ground/jax_api/` pins what it assumes."""
