"""Rewrites a function's source so that its branches, loops and calls go through a frame object."""
