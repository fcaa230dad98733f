"""Reads and writes the fallback-signature file. `docs/formats.md` describes it."""

import dataclasses
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import msgpack

from specjit._cache import location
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

    @property
    def key(self) -> tuple[str, str]:
        return self.code, self.signature


Records = dict[tuple[str, str], Record]
_FIELDS = tuple(field.name for field in dataclasses.fields(Record))
_FIELD_TYPES = (str, str, str, bool, tuple, bool, str)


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
    values = [row[name] for name in _FIELDS]
    if tuple(map(type, values)) != _FIELD_TYPES or {*map(type, row["literals"])} - {int}:
        raise ValueError
    return Record(*values)


def read(path: Path) -> Records:
    """The records in a file, oldest first. A missing file has none."""
    try:
        if path.exists() and not path.is_file():
            raise CacheFileError("it is not a regular file; give the path of a file")
        if path.stat().st_size > MAX_BYTES:
            raise CacheFileError(f"it is larger than {MAX_BYTES >> 20} MiB, so it is not ours")
        return _decode(path.read_bytes())
    except FileNotFoundError:
        return {}


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{path}.lock", timeout=location.LOCK_TIMEOUT)


def _read_or_discard(path: Path) -> Records:
    try:
        return read(path)
    except DamagedFileError:
        return {}


def remove(path: Path) -> int:
    """Delete the file if it is ours, and return how many records it held."""
    count = len(_read_or_discard(path))
    if path.exists():
        with _lock(path):
            path.unlink(missing_ok=True)
    return count


def update(path: Path, change: Callable[[Records], Records]) -> int:
    """Rewrite the file under its lock, and return how many records it then holds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock(path):
        newest = list(change(_read_or_discard(path)).values())[-MAX_RECORDS:]
        rows = [{name: getattr(record, name) for name in _FIELDS} for record in newest]
        checksum = zlib.crc32(_pack(rows))
        document = {"format": FORMAT, "version": VERSION, "checksum": checksum, "records": rows}
        location.write_atomically(path, _pack(document), sync=True)
    return len(rows)
