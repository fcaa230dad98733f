"""What this process has learned about signatures, and what it was told by files."""

import functools
from pathlib import Path
from typing import Any

import cachetools

from specjit._cache.store import background, location, signature_file, tiers
from specjit._cache.store.journals import Journals
from specjit._cache.store.location import Location, Place
from specjit._cache.store.signature_file import Record, Records
from specjit._ground.errors import CacheFileError, CacheWarning, warn
from specjit._ground.python import cleanup
from specjit._ground.signatures.portable import portable_code_key

_lock = cleanup.short_lock()
_learned: cachetools.FIFOCache[tuple[str, str], Record]
_learned = cachetools.FIFOCache(signature_file.MAX_RECORDS)
_loaded: dict[str, Records] = {}
"""By function name, so that a function with no records never has to be fingerprinted."""
_forgotten: set[tuple[str, str]] = set()
_journals: dict[Location, Journals] = {}


def _forget_parents_journals() -> None:
    global _lock
    _lock = cleanup.short_lock()
    _journals.clear()


background.after_fork(_forget_parents_journals)


def _not_forgotten(records: Records) -> Records:
    return {key: record for key, record in records.items() if key not in _forgotten}


def _take_in(records: Records) -> int:
    with _lock:
        for key, record in _not_forgotten(records).items():
            _loaded.setdefault(record.function, {})[key] = record
    return len(records)


def load(place: Place) -> int:
    try:
        return _take_in(signature_file.read(*location.open_file(place)))
    except OSError as error:
        message = f"Starting cold: cannot read {place}: {location.cause(error)}."
    if isinstance(place, Path):
        warn(message, CacheWarning)
    else:
        location.warn_once(place.bucket, message)
    return 0


def save(place: Place) -> int:
    with _lock:
        known = {key: record for table in _loaded.values() for key, record in table.items()}
        known.update(_learned)
    try:
        store, name = location.open_file(place)
        return signature_file.update(store, name, lambda stored: _not_forgotten(stored | known))
    except OSError as error:
        raise CacheFileError(f"Cannot save to {place}: {location.cause(error)}.") from None


def _journals_at(where: Location) -> Journals:
    with _lock:
        if where not in _journals:
            _journals[where] = Journals(tiers.at(where), _not_forgotten)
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

    def __init__(self, name: str, function: Any, persist: bool = False) -> None:
        self._name, self._function, self._persist = name, function, persist

    @functools.cached_property
    def _code(self) -> str:
        return portable_code_key(self._function)

    def _journals(self) -> Journals | None:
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

    def write(
        self,
        signature: str,
        reason: str,
        eager: bool,
        literals: tuple[int, ...] = (),
        guarded: bool = False,
        strategies: int = 1,
        path: str = "",
        converts: bool = False,
    ) -> None:
        ways = eager, literals, guarded
        record = Record(
            self._name, self._code, signature, *ways, reason, strategies, path, converts
        )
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
