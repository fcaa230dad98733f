"""A miss: reuse, load, trace, lower, compile and save."""
