"""Stores and explains the calls of `jax.jit`, with no change to what they mean."""
