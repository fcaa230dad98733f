"""The decorators, their settings, and the other public functions."""
