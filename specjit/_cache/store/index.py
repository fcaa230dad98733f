"""The manifests of one signature. They are kept together, so that one read gets them all."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgpack

from specjit._cache.store import entries
from specjit._cache.store.byte_store import ByteStore, read_segments, segment_names, write_segment
from specjit._ground.errors import CacheFileError

FOLDER = "index"
MAX_ROWS, MAX_BYTES = 256, 8 << 20
_MERGES = 3


class Row(NamedTuple):
    created: float
    key: str
    """A newer row replaces the one with its key."""
    data: bytes

    def unpack(self) -> entries.Header:
        return msgpack.unpackb(self.data)  # type: ignore[no-any-return]


class Index(NamedTuple):
    rows: Sequence[Row] = ()
    """Newest first."""
    segments: Sequence[str] = ()
    problem: str = ""
    """Why one of the segments was left out."""


def _latest(rows: Iterable[Row], limit: int) -> list[Row]:
    kept: dict[str, Row] = {}
    room = MAX_BYTES
    for row in sorted(rows, reverse=True):
        if room > 0 and len(kept) < limit and kept.setdefault(row.key, row) is row:
            room -= len(row.data)
    return list(kept.values())


def read(store: ByteStore, key: str) -> Index:
    found, problem = read_segments(store, f"{FOLDER}/{key}"), ""
    rows: list[Any] = []
    for name, data in found.items():
        try:
            rows += entries.decode_current(name, data).header["rows"]
        except CacheFileError as error:
            problem = str(error)
    return Index(_latest(map(Row._make, rows), MAX_ROWS), list(found), problem)


def add(store: ByteStore, key: str, rows: Sequence[Row], limit: int = MAX_ROWS) -> int:
    """Replace the segments by one that has `rows` too, and return the size of its rows."""
    folder, merged = f"{FOLDER}/{key}", list(rows)
    for _ in range(_MERGES):
        old = read(store, key)
        merged = _latest([*merged, *old.rows], limit)
        write_segment(
            store,
            folder,
            lambda name: entries.encode(name, {"rows": merged}),  # noqa: B023
            old.segments,
        )
        if len(segment_names(store, folder)) == 1:  # Otherwise others wrote meanwhile.
            break
    return sum(len(row.data) for row in merged)
