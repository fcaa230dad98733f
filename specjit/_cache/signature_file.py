"""Reads and writes the fallback-signature file. `docs/formats.md` describes it."""

import dataclasses
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack

from specjit._cache.byte_store import ByteStore
from specjit._errors import CacheFileError

NAME = "signatures.msgpack"
FORMAT, VERSION = "specjit-signatures", 1
MAX_RECORDS = 100_000
MAX_BYTES = 64 << 20

_OPENING: bytes = b"\x84" + msgpack.packb("format") + msgpack.packb(FORMAT)


class DamagedFileError(CacheFileError):
    """The file is ours but unreadable, so it may be replaced."""


@dataclass(frozen=True, slots=True)
class Record:
    """How one signature of one version of a function has to run."""

    function: str
    code: str
    signature: str
    eager: bool
    literals: tuple[int, ...]
    guarded: bool
    reason: str
    strategies: int = 1
    """The version of the list of strategies that was tried. The first release wrote none."""
    path: str = ""
    """A digest of the path that needs the literals. The first release wrote none."""

    @property
    def key(self) -> tuple[str, str]:
        return self.code, self.signature


Records = dict[tuple[str, str], Record]
_FIELDS = tuple(field.name for field in dataclasses.fields(Record))
_FIELD_TYPES = (str, str, str, bool, tuple, bool, str, int, str)


def _pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="backslashreplace")  # type: ignore[no-any-return]


def _looks_like_ours(data: bytes) -> bool:
    """Cut short, zeroed by a crash or slightly corrupted, as opposed to someone else's file."""
    wrong = sum(a != b for a, b in zip(data, _OPENING, strict=False))
    return wrong <= (4 if len(data) >= len(_OPENING) else 0) or not data.strip(b"\0")


def _decode(data: bytes) -> Records:
    try:
        document = msgpack.unpackb(data, use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        if _looks_like_ours(data):
            raise DamagedFileError("it is damaged; the next save replaces it")
        raise CacheFileError("it is not a specjit signature file; move it or choose another path")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise CacheFileError(f"it has the newer format version {version}; upgrade specjit")
    try:
        rows = document["records"]
        if version != VERSION or document["checksum"] != zlib.crc32(_pack(rows)):
            raise ValueError
        records = [_record(row) for row in rows]
    except (KeyError, TypeError, ValueError):
        raise DamagedFileError("it is damaged; the next save replaces it") from None
    return {record.key: record for record in records}


def _record(row: dict[str, Any]) -> Record:
    row = {"strategies": 1, "path": "", **row}
    values = [row[name] for name in _FIELDS]
    if tuple(map(type, values)) != _FIELD_TYPES or {*map(type, row["literals"])} - {int}:
        raise ValueError
    return Record(*values)


def read(store: ByteStore, name: str) -> Records:
    """The records in a file, oldest first. A missing file has none."""
    try:
        data = store.read(name, MAX_BYTES + 1)
    except FileNotFoundError:
        return {}
    if len(data) > MAX_BYTES:
        raise CacheFileError(f"it is larger than {MAX_BYTES >> 20} MiB, so it is not ours")
    return _decode(data)


def _read_or_discard(store: ByteStore, name: str) -> Records:
    try:
        return read(store, name)
    except DamagedFileError:
        return {}


def remove(store: ByteStore, name: str) -> int:
    """Delete the file if it is ours, and return how many records it held."""
    count = len(_read_or_discard(store, name))
    with store.lock(name):
        store.delete(name)
    return count


def update(store: ByteStore, name: str, change: Callable[[Records], Records]) -> int:
    """Rewrite the file under its lock, and return how many records it then holds."""
    with store.lock(name):
        newest = list(change(_read_or_discard(store, name)).values())[-MAX_RECORDS:]
        rows = [{field: getattr(record, field) for field in _FIELDS} for record in newest]
        checksum = zlib.crc32(_pack(rows))
        document = {"format": FORMAT, "version": VERSION, "checksum": checksum, "records": rows}
        store.write(name, _pack(document), durable=True)
    return len(rows)
