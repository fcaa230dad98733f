"""Stored executables as bytes: checksummed, named and bounded. Nothing is run here."""

import contextlib
import hashlib
import re
import struct
from typing import Any

import msgpack

from specjit._cache import location
from specjit._cache.byte_store import TEMPORARY_SUFFIX, ByteStore, Listed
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


def decode(data: bytes) -> tuple[Header, memoryview]:
    """An entry's header and payload, checked before any of it is decoded."""
    checksum, header_length = _split(data)
    body = memoryview(data)[_PREAMBLE.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise DamagedEntryError("it is damaged")
    return _decode_header(body[:header_length]), body[header_length:]


def read_header(store: ByteStore, name: str) -> Header:
    """An entry's header alone, unchecked: good for telling a person about it."""
    _, header_length = _split(store.read(name, _PREAMBLE.size))
    return _decode_header(store.read(name, _PREAMBLE.size + header_length)[_PREAMBLE.size :])


def find(store: ByteStore, prefix: str = "") -> list[Listed]:
    """The entries whose names start with `prefix`, most recently used first."""
    ours = (listed for listed in store.list(prefix) if _ENTRY.fullmatch(listed.name))
    return sorted(ours, key=lambda listed: listed.last_used, reverse=True)


def lock(store: ByteStore, key: str, wait: bool = True) -> contextlib.AbstractContextManager[Any]:
    return store.lock(f"locks/{key[:3]}", wait)  # Keys share 4,096 locks.


def write(store: ByteStore, name: str, header: Header, payload: bytes) -> None:
    packed = msgpack.packb(header, unicode_errors="backslashreplace")
    body, limit = packed + payload, location.max_size()
    if len(body) + _PREAMBLE.size > limit:
        raise CacheFileError(
            f"an entry of {len(body):,} bytes exceeds the size limit of {limit:,}; "
            "raise SPECJIT_CACHE_SIZE"
        )
    preamble = _PREAMBLE.pack(MAGIC, VERSION, hashlib.sha256(body).digest(), len(packed))
    store.write(name, preamble + body, durable=False)
    prune(store, limit)


def prune(store: ByteStore, max_size: int, unused_since: float = 0) -> int:
    """Remove the least recently used entries until the rest fit, and return how many."""
    removed = total = 0
    for name, size, last_used in sorted(store.list(""), key=lambda listed: -listed.last_used):
        if _ENTRY.fullmatch(name):
            total += size
            if total > max_size or last_used < unused_since or not max_size:
                store.delete(name)
                removed += 1
        elif leftover := _ENTRY.fullmatch(name.removesuffix(TEMPORARY_SUFFIX)):
            # Whoever is still writing it holds its lock.
            with contextlib.suppress(OSError), lock(store, leftover[1], wait=False):
                store.delete(name)
    return removed
