"""The `specjit` command."""
