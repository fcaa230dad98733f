"""Fakes for jit and pmap, and CPU devices."""
