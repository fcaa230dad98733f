"""The object store behind the local directory. Uploads go on in the background."""

import collections
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from specjit._cache import location, object_store
from specjit._cache.byte_store import ByteStore
from specjit._cache.object_store import ObjectStore
from specjit._cache.urls import Url

T = TypeVar("T")
Upload = Callable[[ByteStore], object]


class SharedTier:
    """After one failure, it stops reading or uploading for the rest of the process."""

    def __init__(self, url: Url) -> None:
        self.url, self.patience = url, object_store.patience_with(url)
        self._may_read = self._may_upload = True
        self._problem = ""
        """An upload's. A warning belongs in the user's thread, so it waits for one."""
        self._changed = threading.Condition()
        self._queue: collections.deque[Upload] = collections.deque()
        self._uploaders = 0

    def read(self, action: Callable[[ByteStore], T]) -> T | None:
        """None if what `action` reads is not there, or the store cannot be used."""
        self._report()
        try:
            return action(ObjectStore(self.url, self.patience)) if self._may_read else None
        except FileNotFoundError:
            return None
        except OSError as error:
            self._may_read = self._may_upload = False
            self.warn(f"Running without {self.url}: {location.cause(error)}.")
            return None

    def upload(self, action: Upload) -> None:
        self._report()
        object_store.start_client(self.url)
        with self._changed:
            if self._may_upload:
                self._queue.append(action)
                if self._uploaders < object_store.UPLOADERS:
                    threading.Thread(target=self._work, name="specjit upload", daemon=True).start()
                    self._uploaders += 1

    def _work(self) -> None:
        while action := self._next_upload():
            try:
                action(ObjectStore(self.url, None))
            except Exception as error:
                self._stop(location.cause(error) if isinstance(error, OSError) else str(error))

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
        """Wait for the uploads, for as long as patience lasts."""
        started = time.monotonic()
        with self._changed:
            if not self._changed.wait_for(lambda: not self._uploaders, self.patience.seconds):
                self.patience.seconds -= time.monotonic() - started
                self._stop("it is down or too slow; the next run on this machine tries again")
        self._report()

    def _report(self) -> None:
        if self._problem:
            self.warn(
                f"Uploads to {self.url} have stopped: {self._problem}. "
                "If this process is only to read, pass read_only=True to set_cache_dir."
            )

    def warn(self, message: str) -> None:
        location.warn_once(self.url.bucket, message)
