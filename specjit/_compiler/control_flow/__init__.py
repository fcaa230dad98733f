"""Runs rewritten functions, and stages their loops and branches as `lax` control flow."""
