"""Runs a jaxpr with symbolic lengths on padded arrays, by a rule for each primitive."""
