"""The records of one cache location: read from its tiers, and added to them one at a time."""

import atexit
import contextlib
from collections.abc import Callable, Iterator

from specjit._cache.store import location, signature_file
from specjit._cache.store.byte_store import ByteStore
from specjit._cache.store.signature_file import NAME, Record, Records
from specjit._cache.store.tiers import Tiers
from specjit._ground.python import cleanup

_SEGMENT_RECORDS = 64
_SEGMENTS_BEFORE_FOLDING = 4

Filter = Callable[[Records], Records]


class _Appender:
    """Each segment repeats and replaces the last, up to a size, so that a process leaves few."""

    def __init__(self) -> None:
        self._lock = cleanup.short_lock()
        self._records: Records = {}
        self._segment: list[str] = []

    def add(self, store: ByteStore, records: Records, keep: Filter) -> None:
        with self._lock:
            if len(self._records) >= _SEGMENT_RECORDS:
                self._records, self._segment = {}, []
            self._records = keep(self._records | records)
            self._segment = [signature_file.append(store, NAME, self._records, self._segment)]


class Journals:
    """`keep` drops the records that this process has been told to forget."""

    def __init__(self, tiers: Tiers, keep: Filter) -> None:
        self._tiers, self._keep = tiers, keep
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
        def read(store: ByteStore) -> signature_file.Contents:
            return signature_file.read_all(store, NAME)

        shared = self._tiers.shared
        contents = shared and shared.read(read)
        self.has_unread_tier = False
        if not (shared and contents):
            return {}
        self._shared_keys.update(contents.records)
        if contents.damage or len(contents.journal) > _SEGMENTS_BEFORE_FOLDING:
            self._rewrite_shared()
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
                self._local.add(self._tiers.local, records, self._keep)
                if not self._tiers.local.last_used(NAME):  # So that its path can be used at once.
                    with contextlib.suppress(TimeoutError):
                        signature_file.update(self._tiers.local, NAME, self._keep, wait=False)
                self._local_keys.update(records)
                if not self._has_appended:
                    self._has_appended = True
                    atexit.register(self.close)

    def _share(self, record: Record, again: bool = False) -> None:
        def upload(store: ByteStore) -> None:
            self._shared.add(store, {record.key: record}, self._keep)

        self._tiers.share(repr(record.key), upload, again)

    def rewrite(self) -> None:
        """Take the forgotten records out."""
        self._rewrite_shared()
        if self._may_write:
            with self._warning_of_errors():
                self._tiers.create_directory()
                signature_file.update(self._tiers.local, NAME, self._keep)

    def _rewrite_shared(self) -> None:
        if self._tiers.shared and self._may_write:
            self._tiers.shared.upload(lambda store: signature_file.update(store, NAME, self._keep))

    def _fold(self) -> None:
        """If this cannot be done now, the journal serves until it can."""
        with contextlib.suppress(OSError):
            if self._may_write and self._tiers.local.directory.is_dir():
                signature_file.update(self._tiers.local, NAME, self._keep, wait=False)

    def close(self) -> None:
        """Leave the file whole by itself, since users copy it."""
        if self._has_appended:
            self._has_appended = False
            atexit.unregister(self.close)
            self._fold()
