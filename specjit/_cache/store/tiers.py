"""The cache directory, and the object store behind it if there is one, as one store."""

import collections
import contextlib
import functools
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from specjit._cache.store import entries, eviction, index, location, object_store
from specjit._cache.store.byte_store import ByteStore, DirectoryStore
from specjit._cache.store.entries import Envelope
from specjit._cache.store.index import Index, Row
from specjit._cache.store.location import Location
from specjit._cache.store.object_store import ObjectStore, StoreError, Url
from specjit._ground.errors import CacheFileError
from specjit._ground.objects.fingerprint import digest
from specjit._ground.reasons import Cause, Reason

T = TypeVar("T")
Upload = Callable[[ByteStore], object]
_READ_ONLY = "If this process is only to read, pass read_only=True to set_cache_dir"
LOCAL = "jax/"
"""What is in this folder is small, and stays out of the object store."""
_UPLOADERS = 4
_SLOW_LINK = 500e3
"""In bytes a second."""


class SharedTier:
    """The object store. Uploads go on in the background, and one failure stops it for good."""

    def __init__(self, url: Url) -> None:
        self.url, self.patience = url, object_store.patience_with(url)
        self._may_upload = True
        self._problem = ""
        """An upload's. A warning belongs in the user's thread, so it waits for one."""
        self._changed = threading.Condition()
        self._queue: collections.deque[Upload] = collections.deque()
        self._uploaders = self._unsent_bytes = 0
        self.outage: Cause | None = None
        """Why it is not read, if it is not."""

    def read(self, action: Callable[[ByteStore], T]) -> T | None:
        """None if what `action` reads is not there, or the store cannot be used."""
        self._report()
        try:
            return None if self.outage else action(ObjectStore(self.url, self.patience))
        except FileNotFoundError:
            return None
        except OSError as error:
            self._may_upload = False
            problem = location.cause(error)
            self.outage = Reason.STORE_UNUSABLE(action="read", place=self.url, problem=problem)
            self.warn(f"Running without {self.url}: {problem}.")
            return None

    def upload(self, action: Upload, size: int = 0) -> None:
        self._report()
        with contextlib.suppress(StoreError):  # The upload meets it again, and reports it.
            object_store.start_client(self.url)  # Now, since it may be too late at exit.
        with self._changed:
            if self._may_upload:
                self._unsent_bytes = size + (self._unsent_bytes if self._uploaders else 0)
                self._queue.append(action)
                if self._uploaders < _UPLOADERS:
                    self._uploaders += 1
                    object_store.start_thread(self._work, "upload")
        if object_store.is_exiting:  # Nobody else will wait for it.
            self.flush()

    def _work(self) -> None:
        while action := self._next_upload():
            try:
                action(ObjectStore(self.url, None))
            except Exception as error:
                cause = location.cause(error) if isinstance(error, OSError) else str(error)
                self._stop(f"{cause}. {_READ_ONLY}")

    def _next_upload(self) -> Upload | None:
        with self._changed:
            if self._queue and self._may_upload:
                return self._queue.popleft()
            self._queue.clear()
            self._uploaders -= 1
            self._changed.notify_all()
            return None

    def _stop(self, problem: str) -> None:
        self._may_upload, self._problem = False, self._problem or problem

    def flush(self) -> None:
        """Wait for the uploads while patience lasts. Unless exiting, wait for large ones too."""
        started = time.monotonic()
        extra = 0 if object_store.is_exiting else self._unsent_bytes / _SLOW_LINK
        with self._changed:
            seconds = self.patience.seconds + (extra if self._may_upload else 0)
            if not self._changed.wait_for(lambda: not self._uploaders, seconds):
                self.patience.seconds -= time.monotonic() - started
                self._stop(
                    "it is down or too slow, and the next run on this machine tries again. To wait "
                    "for large entries, end the program with specjit.set_cache_dir(None)"
                )
        self._report()

    def _report(self) -> None:
        if self._problem:
            self.warn(f"Uploads to {self.url} have stopped: {self._problem}.")

    def warn(self, message: str) -> None:
        location.warn_once(self.url.bucket, message)


_RECEIPT_SECONDS = 24 * 3600
"""The object store may be pruned, so a receipt is not believed for longer."""


def _write_if_missing(name: str, data: bytes, store: ByteStore) -> None:
    try:
        store.read(name, 1)
    except FileNotFoundError:
        store.write(name, data)


class Tiers:
    """A tier that cannot be used gives one warning, and the other goes on."""

    def __init__(self, where: Location) -> None:
        self.local, self.read_only = DirectoryStore(where.directory), where.read_only
        self.shared = SharedTier(where.url) if where.url else None
        self.problem = ""
        """Why the directory could not be used, when it last could not."""
        self._on_the_way: set[str] = set()
        self._receipts_since = 0.0

    def create_directory(self) -> None:
        if location.lacks_home(self.local.directory):
            raise CacheFileError(location.NO_HOME)
        if not self.read_only:
            self.local.directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _trusted(self) -> DirectoryStore:
        self.create_directory()
        with contextlib.suppress(FileNotFoundError):
            if os.name == "posix" and self.local.directory.stat().st_mode & stat.S_IWOTH:
                raise CacheFileError(
                    "any user can write to it, and entries are executable code; "
                    "run `chmod o-w` on it or choose another"
                )
        return self.local

    @contextlib.contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place, problem = self.local.directory, location.cause(error)
            self.problem = Reason.STORE_UNUSABLE(action="use", place=place, problem=problem)
            where = " locally" if self.shared else ""
            message = f"Executables are not stored{where}: {self.problem}."
            if isinstance(error, PermissionError) and not self.read_only:
                message += f" {_READ_ONLY}."
            location.warn_once(place, message)

    def read(self, name: str, local_only: bool = False) -> Envelope:
        """Raises CacheFileError if no tier has it whole."""
        try:
            entry, data = self._read_locally(name)
        except CacheFileError as error:
            problem = functools.partial(type(error), *error.args)  # Kept, it would be a cycle.
        else:
            self.share(name, functools.partial(_write_if_missing, name, data), size=len(data))
            return entry
        if not self.shared or local_only or name.startswith(LOCAL):
            raise problem()
        if (fetched := self.shared.read(lambda store: store.read(name))) is None:
            raise problem()
        try:
            entry = entries.decode_current(name, fetched)
        except CacheFileError as error:
            self._warn_of_damage(str(error))
            raise
        self.shared.patience.credit(entry.header.get("seconds", 0))
        self._write_locally(name, fetched)
        self.note_shared(name)
        return entry

    def _read_locally(self, name: str) -> tuple[Envelope, bytes]:
        data = None
        with self._warning_of_errors(), contextlib.suppress(FileNotFoundError):
            data = self._trusted().read(name)
        if data is None:
            raise CacheFileError("a part of it has been evicted")
        entry = entries.decode_current(name, data)
        self._touch(name)
        return entry, data

    def write(self, name: str, header: entries.Header, payload: bytes) -> bool:
        """Whether it was stored, or is on its way."""
        data = entries.encode(name, header, payload)
        self.share(name, lambda store: store.write(name, data), again=True, size=len(data))
        is_sent = bool(self.shared and not self.read_only and not name.startswith(LOCAL))
        return self._write_locally(name, data) or is_sent

    def _write_locally(self, name: str, data: bytes) -> bool:
        def write(store: ByteStore) -> int:
            if len(data) > (limit := location.max_size()):
                raise CacheFileError(
                    f"an entry of {len(data):,} bytes exceeds the size limit of {limit:,}; "
                    "raise SPECJIT_CACHE_SIZE"
                )
            store.write(name, data)
            return len(data)

        return self._add_locally(write)

    def _add_locally(self, write: Callable[[ByteStore], int]) -> bool:
        if not self.read_only:
            with self._warning_of_errors():
                eviction.note_written(self.local, write(self._trusted()), location.max_size())
                return True
        return False

    def local_index(self, key: str) -> Index:
        with self._warning_of_errors():
            return index.read(self._trusted(), key)
        return Index()

    def shared_index(self, key: str) -> Index:
        found = self.shared and self.shared.read(lambda store: index.read(store, key))
        if found and found.problem:
            self._warn_of_damage(found.problem)
            self.upload(lambda store: index.add(store, key, ()))
        return found or Index()

    def add_row(self, key: str, row: Row, limit: int = index.MAX_ROWS) -> None:
        self.share(row.key, lambda store: index.add(store, key, [row], limit), again=True)
        self._add_locally(lambda store: index.add(store, key, [row], limit))

    def note_used(self, key: str, found: Index, rows: Sequence[Row], is_local: bool) -> None:
        """Keep the `rows` of the index that was `found` in both tiers."""
        if not is_local:
            self._add_locally(lambda store: index.add(store, key, rows))
            self.note_shared(*(row.key for row in rows))
            return
        self._touch(*found.segments)
        for row in rows:
            self.share(row.key, lambda store, row=row: index.add(store, key, [row]))  # type: ignore[misc]

    def _touch(self, *names: str) -> None:
        for name in () if self.read_only else names:
            self.local.touch(name)

    def _warn_of_damage(self, problem: str) -> None:
        assert self.shared is not None
        self.shared.warn(f"An entry in {self.shared.url} is built again, since {problem}.")

    def upload(self, action: Upload) -> None:
        if self.shared and not self.read_only:
            self.shared.upload(action)

    def _receipt(self, subject: str) -> str:
        return f"receipts/{digest(self.shared and self.shared.url.text, subject)}.sent"

    def distrust_receipts(self) -> None:
        """What is used from now on is looked for in the object store, and sent if it has gone."""
        self._receipts_since = self._receipts_since or time.time()

    def share(self, subject: str, action: Upload, again: bool = False, size: int = 0) -> None:
        """Upload unless a receipt says that it is there. So an upload that failed is made up."""
        if not self.shared or self.read_only or subject.startswith(LOCAL):
            return
        receipt = self._receipt(subject)
        since = max(time.time() - _RECEIPT_SECONDS, self._receipts_since)
        if not again and (subject in self._on_the_way or self.local.last_used(receipt) > since):
            return
        with contextlib.suppress(OSError):
            self.local.delete(receipt)

        def upload(store: ByteStore) -> None:
            action(store)
            self.note_shared(subject)

        self._on_the_way.add(subject)
        self.shared.upload(upload, size)

    def note_shared(self, *subjects: str) -> None:
        for subject in () if self.read_only else subjects:
            with contextlib.suppress(OSError):
                self._trusted().write(self._receipt(subject), b"")

    @contextlib.contextmanager
    def lock(self, key: str) -> Iterator[bool]:
        """Only saves work, so the block runs without it too. Keys share 4,096 locks."""
        with contextlib.ExitStack() as held:
            is_held = False
            with contextlib.suppress(OSError):
                if not self.read_only:
                    is_held = held.enter_context(self._trusted().lock(f"locks/{key[:3]}"))
            yield is_held


_open: dict[Location, Tiers] = {}


def at(where: Location) -> Tiers:
    return _open.get(where) or _open.setdefault(where, Tiers(where))


def forget_uploads() -> None:
    """Call this before deleting from an object store, so that this machine fills it again."""
    local = DirectoryStore(location.default_directory())
    for receipt in local.list("receipts"):
        local.delete(receipt.name)


def close_all() -> None:
    """Finish the uploads."""
    while _open:
        if shared := _open.popitem()[1].shared:
            shared.flush()


def _begin_exit() -> None:
    object_store.begin_exit()
    close_all()


object_store.after_fork(_open.clear)
try:
    # A child of `multiprocessing` runs these hooks, and not those of `atexit`.
    threading._register_atexit(_begin_exit)  # type: ignore[attr-defined]
except RuntimeError:  # They have run already.
    _begin_exit()
