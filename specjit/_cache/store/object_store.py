"""A ByteStore over fsspec, for which nobody waits long, and whose errors quote no credentials."""

import contextlib
import datetime
import functools
import importlib.util
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from specjit._cache.store.byte_store import Listed
from specjit._ground.errors import CacheFileError, OptionError

is_exiting = False
"""Whether the last wait for uploads has begun. A worker or an exit handler may yet store more."""


def start_thread(action: Callable[[], Any], name: str) -> futures.Future[Any]:
    """Run `action` in a thread that can be left behind, or here if Python starts no more."""
    future: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=f"specjit {name}", daemon=True).start()
    except RuntimeError:  # Python 3.12.0 to 3.12.2, once the main thread has ended.
        run()
    return future


def after_fork(action: Callable[[], None]) -> None:
    """A forked child has its parent's queues and locks, but not the threads that serve them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class _LastingPool(futures.ThreadPoolExecutor):
    """Takes the place of a pool of Python's own, which refuses work once the main thread ends."""

    def submit(
        self, fn: Callable[..., Any], /, *args: object, **kwargs: object
    ) -> futures.Future[Any]:
        return start_thread(functools.partial(fn, *args, **kwargs), "helper")


_SCHEME = r"([A-Za-z][\w+.-]+)"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@dataclass(frozen=True, repr=False)
class Url:
    """It may hold credentials, so it prints without them."""

    text: str

    def __repr__(self) -> str:
        start, _, rest = self.text.partition("://")
        user, _, place = rest.rpartition("@")
        # A "?" before the "@" is in a password, or else the "@" is in a query: neither is safe.
        return f"{start}://{'...' if '?' in user else place.partition('?')[0]}"

    @property
    def bucket(self) -> str:
        return "/".join(repr(self).split("/")[:3])

    def split(self) -> tuple["Url", str]:
        """Its folder, and its last name."""
        folder, _, name = self.text.rpartition("/")
        if "://" not in folder or "@" in name or "?" in name:
            raise OptionError(f"{self} names no file. Add one, as in {self}/signatures.msgpack.")
        return Url(folder), name


def parse_url(text: str) -> Url | None:
    """None for a local path. Raises OptionError if nothing that is installed can open the URL."""
    if match := re.match(_SCHEME + ":/(?!/)", text):
        raise OptionError(
            f"A URL starts with {match[1]}://, and pathlib drops one of those slashes. "
            "Pass the URL as a str."
        )
    if not (match := re.match(rf"(?:{_SCHEME}::)*{_SCHEME}://(.*)", text, re.DOTALL)):
        return None
    scheme = match[2].lower()
    _require_package(scheme)
    if not match[3].strip("/"):
        raise OptionError(f"The URL {scheme}:// needs a place, as in {scheme}://bucket/prefix.")
    place = match[3].rstrip("/")
    if scheme in _EXTRAS:
        if "?" in place or "@" in place.partition("/")[0]:
            raise OptionError(
                f"A {scheme}:// URL takes no query, user or password. Give credentials as the "
                "provider's own tools take them, such as AWS_ACCESS_KEY_ID or AWS_PROFILE."
            )
        place = re.sub("//+", "/", place)
    return Url(f"{text[: match.start(2)]}{scheme}://{place}")


def _require_package(scheme: str) -> None:
    """Imports little, since a process that finds all in its local tier never needs the client."""
    cure = f'Run `pip install "specjit[{_EXTRAS[scheme]}]"`.' if scheme in _EXTRAS else ""
    if not importlib.util.find_spec("fsspec"):
        raise OptionError(f"{scheme}:// needs fsspec. {cure or 'Run `pip install fsspec`.'}")
    from fsspec.registry import known_implementations, registry

    if scheme in registry:
        return
    if (known := known_implementations.get(scheme)) is None:
        raise OptionError(
            f"The scheme {scheme}:// is unknown. Use s3://, gs://, another that "
            "fsspec.available_protocols() lists, or a local path."
        )
    if not importlib.util.find_spec(package := re.split("[.:]", known["class"])[0]):
        raise OptionError(f"{scheme}:// needs {package}. {cure or f'Run `pip install {package}`.'}")


# ---- Requests ----

PATIENCE = 8.0
_FREE_SECONDS, _FREE_BYTES_PER_SECOND = 0.1, 20e6
"""What a healthy store takes for a request, which is not held against it."""
_CHUNK = 32 << 20
_TIME_FIELDS = "LastModified", "mtime", "last_modified", "created"
_STATUS_FIELDS = "code", "status", "status_code"
_NO_BUCKET = "there is no such bucket; create it, or check the URL and the endpoint"


class StoreError(CacheFileError):
    """A request failed, as opposed to what it gave being of no use."""


class Patience:
    """How much longer a process will wait for one bucket, or for each request if it `renews`."""

    def __init__(self, seconds: float = PATIENCE, renews: bool = False) -> None:
        self.seconds, self._most, self._renews = seconds, seconds, renews

    def wait(self, action: Callable[[], Any]) -> object:
        """Run a request in a thread that can be left behind: clients retry for minutes."""
        started, future = time.monotonic(), None
        if self.seconds > 0:
            future = start_thread(action, "request")
            futures.wait([future], self.seconds + _FREE_SECONDS)
        self.seconds -= max(time.monotonic() - started - _FREE_SECONDS, 0)
        if not (future and future.done()):
            raise StoreError("it is down or too slow; check the endpoint and the network")
        self.credit(self._most if self._renews else 0)
        return future.result()

    def credit(self, seconds: float) -> None:
        """The store has earned this much, as by saving a compile."""
        self.seconds = min(self.seconds + seconds, self._most)


_patience: dict[str, Patience] = {}


def patience_with(url: Url) -> Patience:
    return _patience.setdefault(url.bucket, Patience())


_loops: list[Any] = []
"""fsspec's event loop, once a client of ours runs in it."""


@functools.cache
def start_client(url: Url) -> None:
    """Imports it and starts its thread, with no request."""
    import fsspec.asyn

    try:
        client = fsspec.get_filesystem_class(url.text.partition("://")[0].rpartition("::")[2])
    except ImportError as error:
        raise OptionError(f"{url} needs a package: {error}") from None
    if not client.async_impl or _loops:
        return
    try:
        threading.Thread().start()  # If fsspec's own thread fails to start, it waits for ever.
    except RuntimeError:
        raise StoreError(
            "this Python starts no thread once the main thread has ended; "
            "join the worker threads before it ends"
        ) from None
    _loops.append(fsspec.asyn.get_loop())
    if is_exiting:
        begin_exit()


def begin_exit() -> None:
    """Clients look up host names in their event loop's pool, which must go on working."""
    global is_exiting
    is_exiting = True
    for loop in _loops:
        loop.set_default_executor(_LastingPool())


def _forget_parents_loop() -> None:
    global is_exiting
    is_exiting = False
    _loops.clear()
    start_client.cache_clear()


after_fork(_forget_parents_loop)


class ObjectStore:
    """Without `patience`, a request takes as long as it takes."""

    def __init__(self, url: Url, patience: Patience | None) -> None:
        self._url, self._patience = url, patience

    def _request(self, action: Callable[[Any, str], Any]) -> Any:
        import fsspec

        start_client(self._url)

        def run() -> Any:
            return action(*fsspec.url_to_fs(self._url.text, use_listings_cache=False))

        try:
            return self._patience.wait(run) if self._patience else run()
        except StoreError:
            raise
        except Exception as error:  # Each client has errors of its own, which may quote a secret.
            problem = _without_details(error)
        raise problem

    def read(self, name: str, limit: int = -1) -> bytes:
        """In chunks, so that a large object is not taken for a slow store."""
        data = bytearray()
        while len(data) != limit:
            start = max(len(data) - 1, 0)  # A range that starts at the end is an error.
            end = start + _CHUNK if limit < 0 else min(start + _CHUNK, limit)
            data[start:] = chunk = self._read_range(name, start, end)
            if self._patience:
                self._patience.credit(len(chunk) / _FREE_BYTES_PER_SECOND)
            if len(data) < end:
                break
        return bytes(data)

    def _read_range(self, name: str, start: int, end: int) -> bytes:
        def read(fs: Any, root: str) -> Any:
            try:
                return fs.cat_file(f"{root}/{name}", start=start, end=end)
            except OSError as error:
                if type(error) is OSError and fs.size(f"{root}/{name}") == 0:
                    return b""  # An empty object has no range at all.
                raise

        return self._request(read)  # type: ignore[no-any-return]

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        def write(fs: Any, root: str) -> None:
            if not fs.async_impl:  # Cloud stores have no folders, and this would make a bucket.
                fs.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
            fs.pipe_file(f"{root}/{name}", data)

        self._request(write)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda fs, root: fs.rm_file(f"{root}/{name}"))

    def list(self, folder: str) -> list[Listed]:
        def find(fs: Any, root: str) -> list[Listed]:
            path, depth = (f"{root}/{folder}", None) if folder else (root, 1)
            try:
                found = fs.find(path, maxdepth=depth, detail=True)
            except FileNotFoundError:
                # A write makes a missing folder, but never a bucket.
                if fs.async_impl and not fs.exists(root.partition("/")[0]):
                    raise StoreError(_NO_BUCKET) from None
                return []
            return [
                Listed(name.removeprefix(root).lstrip("/"), details["size"], _written(details))
                for name, details in found.items()
                if details["type"] == "file"
            ]

        return self._request(find)  # type: ignore[no-any-return]

    def lock(self, name: str, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)


def _written(details: dict[str, Any]) -> float:
    when = next(filter(None, map(details.get, _TIME_FIELDS)), time.time())
    return when.timestamp() if isinstance(when, datetime.datetime) else float(when)


def _is_denial(error: BaseException) -> bool:
    """Only s3fs raises PermissionError. gcsfs has a plain OSError for 403, and a status for 401."""
    return (
        isinstance(error, PermissionError)
        or any(word in type(error).__name__ for word in ("Credential", "Authentication", "Refresh"))
        or any(getattr(error, field, None) in (401, 403) for field in _STATUS_FIELDS)
        or (isinstance(error, OSError) and str(error).startswith("Forbidden"))
    )


def _without_details(error: Exception) -> OSError:
    kind = type(error.__cause__ or error).__name__
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError("there is no such bucket or object")
    if _is_denial(error) or _is_denial(error.__cause__ or error):
        return StoreError("access is denied; check the credentials and their rights")
    return StoreError(f"the request failed with {kind}; check the URL and the endpoint")
