"""SymPy remembers the expressions that it has built."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(has_pure_memos=True, has_orderless_sets=True)
