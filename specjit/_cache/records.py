"""What this process has learned about signatures, and what it was told by files."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cachetools

from specjit._cache import location, signature_file
from specjit._cache.byte_store import DirectoryStore
from specjit._cache.signature_file import Record, Records
from specjit._errors import CacheFileError, CacheWarning, warn
from specjit._keys.portable import portable_code_key

_lock = threading.RLock()
_learned: cachetools.FIFOCache[tuple[str, str], Record]
_learned = cachetools.FIFOCache(signature_file.MAX_RECORDS)
_loaded: dict[str, Records] = {}
"""By function name, so that a function with no records never has to be fingerprinted."""
_forgotten: set[tuple[str, str]] = set()
_directories_read: set[Path] = set()


def _take_in(path: Path) -> int:
    records = signature_file.read(DirectoryStore(path.parent), path.name)
    with _lock:
        for key, record in records.items():
            if key not in _forgotten:
                _loaded.setdefault(record.function, {})[key] = record
    return len(records)


def _merge_into(path: Path, new: Records) -> int:
    def merge(stored: Records) -> Records:
        with _lock:
            return {key: r for key, r in {**stored, **new}.items() if key not in _forgotten}

    return signature_file.update(DirectoryStore(path.parent), path.name, merge)


def load(path: Path) -> int:
    try:
        return _take_in(path)
    except OSError as error:
        warn(f"Starting cold: cannot read {path}: {location.cause(error)}.", CacheWarning)
        return 0


def save(path: Path) -> int:
    with _lock:
        known = {key: record for table in _loaded.values() for key, record in table.items()}
        known.update(_learned)
    try:
        return _merge_into(path, known)
    except OSError as error:
        raise CacheFileError(f"Cannot save to {path}: {location.cause(error)}.") from None


def _in_directory(directory: Path, action: Callable[[Path], object]) -> None:
    path = directory / signature_file.NAME
    try:
        action(path)
    except OSError as error:
        message = f"Running without the records in {path}: {location.cause(error)}."
        location.warn_once(directory, message)


def _store(directory: Path, new: Records) -> None:
    def write(path: Path) -> None:
        DirectoryStore.private(directory)
        _merge_into(path, new)

    _in_directory(directory, write)


def use_directory(directory: Path) -> None:
    """Read a cache directory's records, and add those learned before it was chosen."""
    with _lock:
        _directories_read.add(directory)
        _in_directory(directory, _take_in)
        learned = dict(_learned)
    if learned:
        _store(directory, learned)


class FunctionRecords:
    """The records of one function."""

    def __init__(self, name: str, function: Any, persist: bool = False) -> None:
        self._name, self._function, self._persist = name, function, persist

    @functools.cached_property
    def _code(self) -> str:
        return portable_code_key(self._function)

    def _directory(self) -> Path | None:
        return location.directory() if self._persist else location.chosen_directory()

    def has_records(self) -> bool:
        with _lock:
            directory = self._directory()
            if directory is not None and directory not in _directories_read:
                _directories_read.add(directory)
                _in_directory(directory, _take_in)
            return bool(_loaded.get(self._name))

    def find(self, signature: str) -> Record | None:
        """The record that a file gave for this signature. Ask `has_records` first."""
        return _loaded.get(self._name, {}).get((self._code, signature))

    def write(
        self,
        signature: str,
        reason: str,
        eager: bool,
        literals: tuple[int, ...] = (),
        guarded: bool = False,
        strategies: int = 1,
        path: str = "",
    ) -> None:
        record = Record(
            self._name, self._code, signature, eager, literals, guarded, reason, strategies, path
        )
        with _lock:
            _forgotten.discard(record.key)
            _learned[record.key] = record
        if (directory := self._directory()) is not None:
            _store(directory, {record.key: record})

    def forget(self) -> None:
        """Drop this function's records, also from each file that is saved from now on."""
        has_loaded = self.has_records()
        if not has_loaded and "_code" not in vars(self):
            return
        codes = {self._code}
        del self._code  # A helper may have been redefined, which is the usual reason to forget.
        codes.add(self._code)
        del self._code
        with _lock:
            keys = [k for k in (*_learned, *_loaded.get(self._name, ())) if k[0] in codes]
            _forgotten.update(keys)
            for key in keys:
                _learned.pop(key, None)
                _loaded.get(self._name, {}).pop(key, None)
        if keys and (directory := self._directory()) is not None:
            _store(directory, {})
