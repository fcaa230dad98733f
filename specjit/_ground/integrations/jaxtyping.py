"""jaxtyping caches each `PyTree[...]` that it makes, and gives each thread a stack of sizes."""

import sys

from specjit._ground.integrations import Integration


def _prepare() -> None:
    storage = getattr(sys.modules.get("jaxtyping._storage"), "_shape_storage", None)
    if storage is not None and not hasattr(storage, "memo_stack"):
        storage.memo_stack = []


INTEGRATION = Integration(
    is_pure=True, caches=["jaxtyping._pytree_type._MetaPyTree.__getitem__"], prepare=_prepare
)
