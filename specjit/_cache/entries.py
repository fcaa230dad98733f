"""The directory of stored executables: files of bytes, checked and bounded. Nothing is run here."""

import contextlib
import hashlib
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import msgpack

from specjit._cache import location
from specjit._errors import CacheFileError

MAGIC, VERSION = b"SPECJITX", 1
_PREAMBLE = struct.Struct("<8sI32sI")
"""Magic, format version, SHA-256 of all that follows the preamble, and the header's length."""
_ENTRY = re.compile(r"[0-9a-f]{16}-([0-9a-f]{32})-[0-9a-f]{16}\.sjx")

Header = dict[str, Any]


class DamagedEntryError(CacheFileError):
    pass


def _split(preamble: bytes) -> tuple[bytes, int]:
    if len(preamble) < _PREAMBLE.size:
        raise DamagedEntryError("it is cut short")
    magic, version, checksum, header_length = _PREAMBLE.unpack_from(preamble)
    if magic != MAGIC:
        raise DamagedEntryError("it is damaged")
    if version != VERSION:
        raise CacheFileError(f"it has format version {version}")
    return checksum, header_length


def _decode_header(data: bytes | memoryview) -> Header:
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        header = msgpack.unpackb(data)
        if isinstance(header, dict) and isinstance(header.get("parts"), dict):
            return header
    raise DamagedEntryError("it is damaged")


def read(path: Path) -> tuple[Header, memoryview]:
    """An entry's header and payload, checked before any of it is decoded."""
    data = path.read_bytes()
    checksum, header_length = _split(data)
    body = memoryview(data)[_PREAMBLE.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise DamagedEntryError("it is damaged")
    return _decode_header(body[:header_length]), body[header_length:]


def read_header(path: Path) -> Header:
    """An entry's header alone, unchecked: good for telling a person about it."""
    with open(path, "rb") as file:
        _, header_length = _split(file.read(_PREAMBLE.size))
        return _decode_header(file.read(min(header_length, os.fstat(file.fileno()).st_size)))


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def open(self) -> None:
        """Make the directory if need be, and refuse one whose code anyone could replace."""
        location.make_directory(self.directory)
        if os.name == "posix" and self.directory.stat().st_mode & stat.S_IWOTH:
            raise CacheFileError(
                "any user can write to it, and entries are executable code; "
                "run `chmod o-w` on it or choose another"
            )

    def _files(self, prefix: str, suffix: str) -> list[Path]:
        names = (name for name in os.listdir(self.directory) if name.startswith(prefix))
        ours = (n for n in names if n.endswith(suffix) and _ENTRY.fullmatch(n.removesuffix(suffix)))
        return [self.directory / name for name in ours]

    def entries(self, prefix: str = "") -> list[tuple[Path, os.stat_result]]:
        """The entries whose names start with `prefix`, most recently used first."""
        found = []
        for path in self._files(prefix, ""):
            with contextlib.suppress(FileNotFoundError):  # Another process may be pruning.
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append((path, status))
        return sorted(found, key=lambda entry: entry[1].st_mtime_ns, reverse=True)

    @contextlib.contextmanager
    def lock(self, key: str, timeout: float = location.LOCK_TIMEOUT) -> Iterator[None]:
        """The system releases this when its holder dies. Keys share 4,096 lock files."""
        (self.directory / "locks").mkdir(exist_ok=True)
        with filelock.FileLock(self.directory / "locks" / f"{key[:3]}.lock", timeout=timeout):
            yield

    def write(self, name: str, header: Header, payload: bytes) -> None:
        packed = msgpack.packb(header, unicode_errors="backslashreplace")
        body, limit = packed + payload, location.max_size()
        if len(body) + _PREAMBLE.size > limit:
            raise CacheFileError(
                f"an entry of {len(body):,} bytes exceeds the size limit of {limit:,}; "
                "raise SPECJIT_CACHE_SIZE"
            )
        preamble = _PREAMBLE.pack(MAGIC, VERSION, hashlib.sha256(body).digest(), len(packed))
        location.write_atomically(self.directory / name, preamble + body, sync=False)
        self.prune(limit)

    def mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # A read-only directory still serves its entries.
            os.utime(path)

    def prune(self, max_size: int, unused_since: float = 0) -> list[Path]:
        """Remove the least recently used entries until the rest fit, and return their paths."""
        removed, total = [], 0
        for path, status in self.entries():
            total += status.st_size
            if total > max_size or status.st_mtime < unused_since or not max_size:
                path.unlink(missing_ok=True)
                removed.append(path)
        for leftover in self._files("", location.TEMPORARY_SUFFIX):
            # Whoever is still writing it holds its lock.
            with contextlib.suppress(OSError), self.lock(leftover.name.split("-")[1], timeout=0):
                leftover.unlink()
        return removed
