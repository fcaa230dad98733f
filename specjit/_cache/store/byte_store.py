"""Named bytes: all that the cache needs from the place where it lives."""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import filelock

from specjit._ground.errors import CacheFileError
from specjit._ground.python import cleanup

LOCK_TIMEOUT = 600
TEMPORARY_SUFFIX, _SEGMENT_SUFFIX = ".specjit-tmp", ".segment"
_ATTEMPTS = 8


class Listed(NamedTuple):
    name: str
    size: int
    last_used: float


class ByteStore(Protocol):
    """Its methods raise OSError, and FileNotFoundError for reading a name that is not there."""

    def read(self, name: str, limit: int = -1) -> bytes:
        """All the bytes, or the first `limit`."""

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        """Readers see all of it or none."""

    def delete(self, name: str) -> None: ...

    def list(self, folder: str) -> list[Listed]:
        """All that is below a folder, if it exists. For "", only the files at the top."""

    def lock(self, name: str, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
        """Keeps other processes out, until it is left or its holder dies.

        Gives False where there are no locks. Raises TimeoutError if another process keeps it.
        """


class DirectoryStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read(self, name: str, limit: int = -1) -> bytes:
        path = self.directory / name
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise CacheFileError("it is not a regular file; give the path of a file")
        with open(path, "rb") as file:
            return file.read(limit if limit < status.st_size else -1)

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        temporary = self.directory / f"{name}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}"
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary, "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(temporary, self.directory / name)
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise

    def delete(self, name: str) -> None:
        (path := self.directory / name).unlink(missing_ok=True)
        if "/" in name:
            with contextlib.suppress(OSError):
                path.parent.rmdir()

    def list(self, folder: str) -> list[Listed]:
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.directory / folder) as items:
            for item in items:
                name = f"{folder}/{item.name}" if folder else item.name
                with contextlib.suppress(FileNotFoundError):  # Another process may be pruning.
                    status = item.stat(follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode):
                        found.append(Listed(name, status.st_size, status.st_mtime))
                    elif folder and stat.S_ISDIR(status.st_mode):
                        found += self.list(name)
        return found

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):  # A read-only directory still serves its entries.
            os.utime(self.directory / name)

    def last_used(self, name: str) -> float:
        """Zero if it is not there."""
        try:
            return (self.directory / name).stat().st_mtime
        except OSError:
            return 0

    @contextlib.contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        path = self.directory / f"{name}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file, cleanup.Cleanup(file.close):
            is_held = _lock_descriptor(file.fileno(), str(path), LOCK_TIMEOUT if wait else 0)
            try:
                yield is_held
            finally:
                if is_held:
                    filelock.unlock_descriptor(file.fileno())


def _lock_descriptor(descriptor: int, path: str, timeout: float) -> bool:
    """False if the file system has no such locks.

    `filelock.FileLock` would add an audit hook, which slows all Python in the process for good.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            if filelock.lock_descriptor(descriptor, blocking=False):
                return True
        except OSError:
            return False
        if time.monotonic() >= deadline:
            raise filelock.Timeout(path)
        time.sleep(0.05)


def segment_names(store: ByteStore, folder: str) -> list[str]:
    """Oldest first."""
    return sorted(name for name, _, _ in store.list(folder) if name.endswith(_SEGMENT_SUFFIX))


def read_segments(store: ByteStore, folder: str, limit: int = -1) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for _ in range(_ATTEMPTS):
        listed = segment_names(store, folder)
        for name in (name for name in listed if name not in found):
            with contextlib.suppress(FileNotFoundError):  # It has gone into a newer one.
                found[name] = store.read(name, limit)
        if found.keys() >= set(listed):
            break
    return found


def write_segment(
    store: ByteStore, folder: str, encode: Callable[[str], bytes], replaces: Iterable[str] = ()
) -> str:
    """Add to a folder with no lock. `encode` gets the new segment's name, which is returned.

    A segment is written once, under a new name. Only a writer whose own segment holds all of
    another deletes that one, so writers lose nothing of each other's.
    """
    name = f"{folder}/{time.time_ns():016x}{os.urandom(8).hex()}{_SEGMENT_SUFFIX}"
    store.write(name, encode(name))
    for old in replaces:
        with contextlib.suppress(PermissionError):  # Another user's, which stays true.
            store.delete(old)
    return name
