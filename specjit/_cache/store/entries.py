"""The envelope around all that may lead to running code: a checksum, and perhaps a signature."""

import contextlib
import hashlib
import hmac
import os
import struct
from typing import Any, NamedTuple

import msgpack

from specjit._cache.store.byte_store import ByteStore
from specjit._ground.errors import CacheFileError

MAGIC, VERSION = b"SPECJITX", 2
_PREAMBLE = struct.Struct("<8sI32sI")
"""Magic, format version, checksum, and the header's length."""
_SEAL = struct.Struct("32s32s")
"""The signature, and the payload's digest. Version 1 has neither."""

Header = dict[str, Any]


class Envelope(NamedTuple):
    header: Header
    payload: memoryview


class DamagedEntryError(CacheFileError):
    pass


def sign(message: bytes) -> bytes:
    """Empty unless `SPECJIT_CACHE_KEY` is set."""
    secret = os.environ.get("SPECJIT_CACHE_KEY", "").strip()  # Secret files end in a newline.
    return hmac.digest(os.fsencode(secret), message, "sha256") if secret else b""


def signer() -> str:
    """Goes into entries' names, so that holders of different keys never replace each other's."""
    return sign(b"signer").hex()[:16]


def pack(value: object) -> bytes:
    return msgpack.packb(value, unicode_errors="backslashreplace")  # type: ignore[no-any-return]


def _checksum(name: str, payload_digest: bytes, header: bytes | memoryview) -> bytes:
    return hashlib.sha256(pack([name, payload_digest, header])).digest()


def encode(name: str, header: Header, payload: bytes = b"") -> bytes:
    packed, payload_digest = pack(header), hashlib.sha256(payload).digest()
    checksum = _checksum(name, payload_digest, packed)
    preamble = _PREAMBLE.pack(MAGIC, VERSION, checksum, len(packed))
    return b"".join([preamble, _SEAL.pack(sign(checksum), payload_digest), packed, payload])


def decode(name: str, data: bytes, *, header_only: bool = False) -> Envelope:
    """Checks `data` before any of it is decoded. With `header_only`, the payload is unchecked."""
    if len(data) < _PREAMBLE.size + _SEAL.size:
        raise DamagedEntryError("it is damaged")
    magic, version, checksum, length = _PREAMBLE.unpack_from(data)
    body, signature = memoryview(data)[_PREAMBLE.size :], b""
    if magic != MAGIC:
        raise DamagedEntryError("it is damaged")
    if version == VERSION:
        (signature, payload_digest), body = _SEAL.unpack_from(body), body[_SEAL.size :]
        is_whole = checksum == _checksum(name, payload_digest, body[:length]) and (
            header_only or payload_digest == hashlib.sha256(body[length:]).digest()
        )
    elif version == 1:
        is_whole = header_only or checksum == hashlib.sha256(body).digest()
    else:
        raise CacheFileError(f"it has format version {version}")
    if not is_whole:
        raise DamagedEntryError("it is damaged")
    if (expected := sign(checksum)) and not hmac.compare_digest(signature, expected):
        raise CacheFileError("it is not signed with this SPECJIT_CACHE_KEY")
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        if isinstance(header := msgpack.unpackb(body[:length]), dict):
            return Envelope(header, body[length:])
    raise DamagedEntryError("it is damaged")


def decode_current(name: str, data: bytes) -> Envelope:
    """For loading. The checksum of version 1 does not cover the name."""
    if not data.startswith(MAGIC + VERSION.to_bytes(4, "little")):
        raise DamagedEntryError("it is damaged")
    return decode(name, data)


def read_header(store: ByteStore, name: str) -> Header:
    data = store.read(name, guess := 64 << 10)
    if len(data) == guess:
        needed = _PREAMBLE.size + _SEAL.size + _PREAMBLE.unpack_from(data)[-1]
        data = store.read(name, needed) if needed > guess else data
    return decode(name, data, header_only=True).header
