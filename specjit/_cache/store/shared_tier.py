"""The object store behind the local directory. Uploads go on in the background."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from specjit._cache.store import background, location, object_store
from specjit._cache.store.byte_store import ByteStore
from specjit._cache.store.object_store import ObjectStore, StoreError
from specjit._cache.store.urls import Url
from specjit._ground.reasons import Cause, Reason

T = TypeVar("T")
Upload = Callable[[ByteStore], object]
_UPLOADERS = 4
_SLOW_LINK = 500e3
"""In bytes a second."""


class SharedTier:
    """After one failure, it stops reading or uploading for the rest of the process."""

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
                self._unsent_bytes = self._unsent_bytes * bool(self._uploaders) + size
                self._queue.append(action)
                if self._uploaders < _UPLOADERS:
                    self._uploaders += 1
                    background.start(self._work, "upload")
        if background.is_exiting:  # Nobody else will wait for it.
            self.flush()

    def _work(self) -> None:
        while action := self._next_upload():
            try:
                action(ObjectStore(self.url, None))
            except Exception as error:
                cause = location.cause(error) if isinstance(error, OSError) else str(error)
                self._stop(
                    f"{cause}. If this process is only to read, give set_cache_dir read_only=True"
                )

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
        extra = 0 if background.is_exiting else self._unsent_bytes / _SLOW_LINK
        with self._changed:
            seconds = self.patience.seconds + extra * self._may_upload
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
