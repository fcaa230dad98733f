"""jaxtyping caches each `PyTree[...]` that it makes."""

from specjit._ground.integrations import Integration

INTEGRATION = Integration(is_pure=True, caches=["jaxtyping._pytree_type._MetaPyTree.__getitem__"])
