"""Python numbers and NumPy arrays in a trace. Python computes with them until they meet JAX."""
