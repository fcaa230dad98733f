"""What the cache and the compiler both stand on: keys, facts, events, JAX and Python."""
