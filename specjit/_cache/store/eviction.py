"""Keeps a store within its size limit, without listing it for each write."""

import os
import re
import time

from specjit._cache.store.byte_store import TEMPORARY_SUFFIX, ByteStore, DirectoryStore, Listed

_FOLDERS = "", "index", "jax", "payloads", "receipts"
_EXECUTABLE = re.compile(r"([0-9a-f]{32}|[0-9a-f]{16}-[0-9a-f]{32}-[0-9a-f]{16})\.sjx")
_OURS = re.compile(
    _EXECUTABLE.pattern
    + r"|index/[0-9a-f]{32}/[0-9a-f]{32}\.segment"
    + r"|(jax|payloads|receipts)/[0-9a-f]{32}\.(sjx|sjp|sent)"
)
_TALLY, _BLOCK = "locks/size", 4096
"""That file grows by a byte for each block that is written: appending needs no lock."""
_AFTER_EVICTION = 0.9
"""The share of the limit to get down to, so that the next listing is far off."""
_ABANDONED_SECONDS = 3600


def _latest_first(files: list[Listed]) -> list[Listed]:
    return sorted(files, key=lambda listed: listed.last_used, reverse=True)


def executables(store: ByteStore) -> list[Listed]:
    """The most recently used first."""
    return _latest_first([each for each in store.list("") if _EXECUTABLE.fullmatch(each.name)])


def prune(store: ByteStore, max_size: float, unused_since: float = 0) -> tuple[int, int]:
    """Remove what was used least recently. Returns how many executables went, and the size left."""
    removed = total = left = 0
    files = [listed for folder in _FOLDERS for listed in store.list(folder)]
    for name, size, last_used in _latest_first(files):
        if _OURS.fullmatch(name):
            total += size
            if total > max_size or last_used < unused_since or not max_size:
                store.delete(name)
                removed += bool(_EXECUTABLE.fullmatch(name))
            else:
                left += size
        elif name.endswith(TEMPORARY_SUFFIX) and last_used < time.time() - _ABANDONED_SECONDS:
            store.delete(name)
    return removed, left


def note_written(store: DirectoryStore, size: int, limit: int) -> None:
    """The tally never counts too little, and a listing sets it right."""
    (path := store.directory / _TALLY).parent.mkdir(exist_ok=True)
    with open(path, "ab", buffering=0) as tally:
        is_new = tally.tell() == 0
        tally.write(bytes(size // _BLOCK + 1))
        if (before := tally.tell()) * _BLOCK > limit or is_new:
            _, left = prune(store, limit if is_new else limit * _AFTER_EVICTION)
            meanwhile = max(os.fstat(tally.fileno()).st_size - before, 0)
            tally.truncate(left // _BLOCK + 1 + meanwhile)
