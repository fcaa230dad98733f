"""beartype only checks what it is given, and remembers the code that it wrote for each hint."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(
    is_stateless=True, has_orderless_sets=True, checkers_files=["<@beartype("]
)
