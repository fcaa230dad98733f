"""What this process has learned about signatures, and what it was told by files."""

import atexit
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cachetools

from specjit._cache.store import location, object_store, signature_file, tiers
from specjit._cache.store.byte_store import ByteStore
from specjit._cache.store.location import Location, PathOrUrl
from specjit._cache.store.signature_file import NAME, Record, Records
from specjit._cache.store.tiers import Tiers
from specjit._ground.errors import CacheFileError, CacheWarning, warn
from specjit._ground.python import cleanup
from specjit._ground.signatures.portable import portable_code_key

_SEGMENT_RECORDS = 64
_SEGMENTS_BEFORE_FOLDING = 4


def _rewrite(store: ByteStore, wait: bool = True) -> None:
    signature_file.update(store, NAME, _not_forgotten, wait)


class _Appender:
    """Each segment repeats and replaces the last, up to a size, so that a process leaves few."""

    def __init__(self) -> None:
        self._lock = cleanup.short_lock()
        self._records: Records = {}
        self._segment: list[str] = []

    def add(self, store: ByteStore, records: Records) -> None:
        with self._lock:
            if len(self._records) >= _SEGMENT_RECORDS:
                self._records, self._segment = {}, []
            self._records = _not_forgotten(self._records | records)
            self._segment = [signature_file.append(store, NAME, self._records, self._segment)]


class _Journals:
    """The records of one location: read from its tiers, and added to them one at a time."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._local, self._shared = _Appender(), _Appender()
        self._local_keys: set[tuple[str, str]] = set()
        self._shared_keys: set[tuple[str, str]] = set()
        self._may_write = not tiers.read_only
        self._has_appended = False
        self.has_unread_tier = tiers.shared is not None

    @contextlib.contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            directory = self._tiers.local.directory
            message = f"Running without the records in {directory / NAME}: {location.cause(error)}."
            location.warn_once(directory, message)

    def read_local(self) -> Records:
        records: Records = {}
        with self._warning_of_errors():
            records, journal, damage = signature_file.read_all(self._tiers.local, NAME)
            self._local_keys.update(records)
            if len(journal) > _SEGMENTS_BEFORE_FOLDING:
                self._fold()
            if damage:
                raise damage
        return records

    def read_shared(self) -> Records:
        shared = self._tiers.shared
        contents = shared and shared.read(lambda store: signature_file.read_all(store, NAME))
        self.has_unread_tier = False
        if not (shared and contents):
            return {}
        self._shared_keys.update(contents.records)
        if contents.damage or len(contents.journal) > _SEGMENTS_BEFORE_FOLDING:
            self._tiers.upload(_rewrite)
        if contents.damage:
            shared.warn(f"Some records in {shared.url} are damaged, and will be learned again.")
        return contents.records

    def add(self, records: Records) -> None:
        self._add_locally(records)
        for record in records.values():
            self._share(record, again=True)

    def note_used(self, record: Record) -> None:
        """See that both tiers have it."""
        if self._tiers.shared:
            if record.key not in self._local_keys:
                self._add_locally({record.key: record})
            if record.key in self._shared_keys:
                self._tiers.note_shared(repr(record.key))
            self._share(record)

    def _add_locally(self, records: Records) -> None:
        if self._may_write:
            with self._warning_of_errors():
                self._tiers.create_directory()
                self._local.add(self._tiers.local, records)
                if not self._tiers.local.last_used(NAME):  # So that its path can be used at once.
                    with contextlib.suppress(TimeoutError):
                        _rewrite(self._tiers.local, wait=False)
                self._local_keys.update(records)
                if not self._has_appended:
                    self._has_appended = True
                    atexit.register(self.close)

    def _share(self, record: Record, again: bool = False) -> None:
        records = {record.key: record}
        self._tiers.share(repr(record.key), lambda store: self._shared.add(store, records), again)

    def rewrite(self) -> None:
        """Take the forgotten records out."""
        self._tiers.upload(_rewrite)
        if self._may_write:
            with self._warning_of_errors():
                self._tiers.create_directory()
                _rewrite(self._tiers.local)

    def _fold(self) -> None:
        """If this cannot be done now, the journal serves until it can."""
        with contextlib.suppress(OSError):
            if self._may_write and self._tiers.local.directory.is_dir():
                _rewrite(self._tiers.local, wait=False)

    def close(self) -> None:
        """Leave the file whole by itself, since users copy it."""
        if self._has_appended:
            self._has_appended = False
            atexit.unregister(self.close)
            self._fold()


_lock = cleanup.short_lock()
_learned: cachetools.FIFOCache[tuple[str, str], Record]
_learned = cachetools.FIFOCache(signature_file.MAX_RECORDS)
_loaded: dict[str, Records] = {}
"""By function name, so that a function with no records never has to be fingerprinted."""
_forgotten: set[tuple[str, str]] = set()
_journals: dict[Location, _Journals] = {}


def _forget_parents_journals() -> None:
    global _lock
    _lock = cleanup.short_lock()
    _journals.clear()


object_store.after_fork(_forget_parents_journals)


def _not_forgotten(records: Records) -> Records:
    return {key: record for key, record in records.items() if key not in _forgotten}


def _take_in(records: Records) -> int:
    with _lock:
        for key, record in _not_forgotten(records).items():
            _loaded.setdefault(record.function, {})[key] = record
    return len(records)


def load(place: PathOrUrl) -> int:
    try:
        return _take_in(signature_file.read(*location.open_file(place)))
    except OSError as error:
        message = f"Starting cold: cannot read {place}: {location.cause(error)}."
    if isinstance(place, Path):
        warn(message, CacheWarning)
    else:
        location.warn_once(place.bucket, message)
    return 0


def save(place: PathOrUrl) -> int:
    with _lock:
        known = {key: record for table in _loaded.values() for key, record in table.items()}
        known.update(_learned)
    try:
        store, name = location.open_file(place)
        return signature_file.update(store, name, lambda stored: _not_forgotten(stored | known))
    except OSError as error:
        raise CacheFileError(f"Cannot save to {place}: {location.cause(error)}.") from None


def _journals_at(where: Location) -> _Journals:
    with _lock:
        if where not in _journals:
            _journals[where] = _Journals(tiers.at(where))
            _take_in(_journals[where].read_local())
        return _journals[where]


def use_location(where: Location) -> None:
    """Read a cache's records, and add those learned before it was chosen."""
    with _lock:
        journals, learned = _journals_at(where), dict(_learned)
    if learned:
        journals.add(learned)


def close_all() -> None:
    with _lock:
        while _journals:
            _journals.popitem()[1].close()


class FunctionRecords:
    """The records of one function."""

    def __init__(self, name: str, function: object, persist: bool = False) -> None:
        self._name, self._function, self._persist = name, function, persist

    @functools.cached_property
    def _code(self) -> str:
        return portable_code_key(self._function)

    def _journals(self) -> _Journals | None:
        where = location.current()
        return _journals_at(where) if self._persist or where.is_chosen else None

    def has_unread_tier(self) -> bool:
        return bool((journals := self._journals()) and journals.has_unread_tier)

    def has_records(self, local_only: bool = False) -> bool:
        if (journals := self._journals()) and journals.has_unread_tier and not local_only:
            _take_in(journals.read_shared())
        return bool(_loaded.get(self._name))

    def find(self, signature: str) -> Record | None:
        """The record that a file gave for this signature. Ask `has_records` first."""
        record = _loaded.get(self._name, {}).get((self._code, signature))
        if record and (journals := self._journals()):
            journals.note_used(record)
        return record

    def write(self, signature: str, **how: Any) -> None:
        """`how` has the other fields of a `Record`."""
        record = Record(self._name, self._code, signature, **how)
        with _lock:
            _forgotten.discard(record.key)
            _learned[record.key] = record
        if journals := self._journals():
            journals.add({record.key: record})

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
        if keys and (journals := self._journals()):
            journals.rewrite()
