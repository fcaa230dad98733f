"""A folder that writers add to with no lock, and lose nothing of each other's.

A segment is written once, under a new name. Only a writer whose own segment holds all of another
deletes that one.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from specjit._cache.store.byte_store import ByteStore

SUFFIX = ".segment"
_ATTEMPTS = 8


def names(store: ByteStore, folder: str) -> list[str]:
    """Oldest first."""
    return sorted(listed.name for listed in store.list(folder) if listed.name.endswith(SUFFIX))


def read(store: ByteStore, folder: str, limit: int = -1) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for _ in range(_ATTEMPTS):
        listed = names(store, folder)
        for name in (name for name in listed if name not in found):
            with contextlib.suppress(FileNotFoundError):  # It has gone into a newer one.
                found[name] = store.read(name, limit)
        if found.keys() >= set(listed):
            break
    return found


def write(
    store: ByteStore, folder: str, encode: Callable[[str], bytes], replaces: Iterable[str] = ()
) -> str:
    """`encode` gets the new segment's name, which is returned."""
    name = f"{folder}/{time.time_ns():016x}{os.urandom(8).hex()}{SUFFIX}"
    store.write(name, encode(name))
    for old in replaces:
        with contextlib.suppress(PermissionError):  # Another user's, which stays true.
            store.delete(old)
    return name
