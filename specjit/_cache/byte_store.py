"""Named bytes: all that the cache needs from the place where it lives."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import filelock

from specjit._errors import CacheFileError

LOCK_TIMEOUT = 600
TEMPORARY_SUFFIX = ".specjit-tmp"


class Listed(NamedTuple):
    name: str
    size: int
    last_used: float


class ByteStore(Protocol):
    """Its methods raise OSError, and FileNotFoundError for reading a name that is not there."""

    def read(self, name: str, limit: int = -1) -> bytes:
        """All the bytes, or the first `limit`."""

    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        """Readers see all of it or none. Hold a lock that covers the name."""

    def delete(self, name: str) -> None: ...

    def list(self, prefix: str) -> list[Listed]: ...

    def touch(self, name: str) -> None:
        """Note a use, if the store can be written to."""

    def lock(self, name: str, wait: bool = True) -> contextlib.AbstractContextManager[object]:
        """Keeps other processes out, until it is left or its holder dies."""


class DirectoryStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @classmethod
    def private(cls, directory: Path) -> Self:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return cls(directory)

    @classmethod
    def for_executables(cls, directory: Path) -> Self:
        store = cls.private(directory)
        if os.name == "posix" and directory.stat().st_mode & stat.S_IWOTH:
            raise CacheFileError(
                "any user can write to it, and entries are executable code; "
                "run `chmod o-w` on it or choose another"
            )
        return store

    def read(self, name: str, limit: int = -1) -> bytes:
        path = self._directory / name
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise CacheFileError("it is not a regular file; give the path of a file")
        with open(path, "rb") as file:
            return file.read(limit if limit < status.st_size else -1)

    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        temporary = self._directory / (name + TEMPORARY_SUFFIX)
        try:
            with open(temporary, "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(temporary, self._directory / name)
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise

    def delete(self, name: str) -> None:
        (self._directory / name).unlink(missing_ok=True)

    def list(self, prefix: str) -> list[Listed]:
        found = []
        for name in (name for name in os.listdir(self._directory) if name.startswith(prefix)):
            with contextlib.suppress(FileNotFoundError):  # Another process may be pruning.
                if stat.S_ISREG((status := (self._directory / name).lstat()).st_mode):
                    found.append(Listed(name, status.st_size, status.st_mtime))
        return found

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):  # A read-only directory still serves its entries.
            os.utime(self._directory / name)

    @contextlib.contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[None]:
        path, timeout = self._directory / f"{name}.lock", LOCK_TIMEOUT * wait
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file, contextlib.ExitStack() as held:
            if _lock_descriptor(file.fileno(), str(path), timeout):
                held.callback(filelock.unlock_descriptor, file.fileno())
            else:
                held.enter_context(filelock.SoftFileLock(f"{path}.soft", timeout=timeout))
            yield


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
