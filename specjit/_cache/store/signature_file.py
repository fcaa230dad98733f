"""Reads and writes the signature file and its journal. `docs/formats.md` describes them."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from specjit._cache.store.byte_store import ByteStore, read_segments, write_segment
from specjit._cache.store.entries import pack
from specjit._ground.errors import CacheFileError

NAME = "signatures.msgpack"
FORMAT, VERSION = "specjit-signatures", 1
MAX_RECORDS = 100_000
MAX_BYTES = 64 << 20

_DAMAGED = "it is damaged; the next save replaces it"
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
    literals: tuple[int, ...] = ()
    guarded: bool = False
    reason: str = ""
    strategies: int = 1
    """The version of the list of strategies that was tried. The first release wrote none."""
    path: str = ""
    """A digest of the path that needs the literals. The first release wrote none."""
    converts: bool = False
    """Whether its loops and branches are converted. Older releases wrote none."""
    breaks: tuple[tuple[str, int, str], ...] = ()
    """Each with its function's digest, its step and its reason. Older releases wrote none."""

    @property
    def key(self) -> tuple[str, str]:
        return self.code, self.signature


Records = dict[tuple[str, str], Record]
_FIELDS = tuple(field.name for field in dataclasses.fields(Record))
_FIELD_TYPES = (str, str, str, bool, tuple, bool, str, int, str, bool, tuple)


def _looks_like_ours(data: bytes) -> bool:
    """Cut short, zeroed by a crash or slightly corrupted, as opposed to someone else's file."""
    wrong = sum(a != b for a, b in zip(data, _OPENING, strict=False))
    return wrong <= (4 if len(data) >= len(_OPENING) else 0) or not data.strip(b"\0")


def _decode(data: bytes) -> Records:
    if len(data) > MAX_BYTES:
        raise CacheFileError(f"it is larger than {MAX_BYTES >> 20} MiB, so it is not ours")
    try:
        document = msgpack.unpackb(data, use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        if _looks_like_ours(data):
            raise DamagedFileError(_DAMAGED)
        raise CacheFileError("it is not a specjit signature file; move it or choose another path")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise CacheFileError(f"it has the newer format version {version}; upgrade specjit")
    try:
        rows = document["records"]
        if version != VERSION or document["checksum"] != zlib.crc32(pack(rows)):
            raise ValueError
        records = [_record(row) for row in rows]
    except (KeyError, TypeError, ValueError):
        raise DamagedFileError(_DAMAGED) from None
    return {record.key: record for record in records}


def _record(row: dict[str, Any]) -> Record:
    row = {"strategies": 1, "path": "", "converts": False, "breaks": (), **row}
    values = [row[name] for name in _FIELDS]
    if tuple(map(type, values)) != _FIELD_TYPES or {*map(type, row["literals"])} - {int}:
        raise ValueError
    if any(tuple(map(type, each)) != (str, int, str) for each in row["breaks"]):
        raise ValueError
    return Record(*values)


def _encode(records: Records) -> bytes:
    rows = [{field: getattr(record, field) for field in _FIELDS} for record in records.values()]
    checksum = zlib.crc32(pack(rows))
    return pack({"format": FORMAT, "version": VERSION, "checksum": checksum, "records": rows})


class FileContents(NamedTuple):
    records: Records
    """Oldest first."""
    journal: list[str]
    """The segments that were read with the file."""
    damage: DamagedFileError | None


def _journal(name: str) -> str:
    return f"{name}.journal"


def read_all(store: ByteStore, name: str) -> FileContents:
    """All that is whole. Raises for a file that is foreign or newer."""
    # In this order, since a segment is deleted only once the file has its records.
    journal, file = read_segments(store, _journal(name), MAX_BYTES + 1), []
    with contextlib.suppress(FileNotFoundError):
        file.append(store.read(name, MAX_BYTES + 1))
    records, damage = {}, None
    for position, data in enumerate([*file, *journal.values()]):
        try:
            records.update(_decode(data))
        except CacheFileError as error:
            if position < len(file) and not isinstance(error, DamagedFileError):
                raise
            damage = DamagedFileError(_DAMAGED)
    return FileContents(records, list(journal), damage)


def read(store: ByteStore, name: str) -> Records:
    """Raises if any of it is damaged. A missing file has none."""
    records, _, damage = read_all(store, name)
    if damage:
        raise damage
    return records


def append(store: ByteStore, name: str, records: Records, replaces: Iterable[str] = ()) -> str:
    """Add a segment to the journal, and return its name."""
    return write_segment(store, _journal(name), lambda _: _encode(records), replaces)


def remove(store: ByteStore, name: str) -> int:
    """Delete the file if it is ours, and return how many records it held."""
    records, journal, _ = read_all(store, name)
    for each in (*journal, name):
        store.delete(each)
    return len(records)


def update(
    store: ByteStore, name: str, change: Callable[[Records], Records], wait: bool = True
) -> int:
    """Rewrite the file with its journal folded in, and return how many records it then holds."""
    with store.lock(name, wait) as is_locked:
        old = read_all(store, name)
        newest = dict(list(change(old.records).items())[-MAX_RECORDS:])
        if not is_locked:  # Another writer may replace the file, but not this.
            append(store, name, newest)
        store.write(name, _encode(newest), durable=True)
        for segment in old.journal:
            store.delete(segment)
    return len(newest)
