"""Where the cache is, and how large it may grow."""

import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import platformdirs

from specjit._cache.store.byte_store import ByteStore, DirectoryStore
from specjit._cache.store.object_store import ObjectStore, Patience, Url, parse_url, patience_with
from specjit._ground.errors import CacheFileError, CacheWarning, OptionError, logger, warn

DEFAULT_MAX_SIZE = 2 << 30
NO_HOME = "this user has no home directory; set HOME or XDG_CACHE_HOME, or name another directory"

PathOrUrl = Path | Url


class Location(NamedTuple):
    directory: Path
    url: Url | None
    """The store that `directory` is the local tier of."""
    read_only: bool
    is_chosen: bool
    """Whether the user asked for it. If not, only `persist=True` functions use it."""


class _Configured(NamedTuple):
    place: PathOrUrl | None
    max_size: int | None
    read_only: bool


_choice: _Configured | None = None
_warned: set[Hashable] = set()


def as_place(path: str | os.PathLike[str]) -> PathOrUrl:
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)):
        raise OptionError(f"Expected a path or a URL, as a str or a Path, but got {path!r}.")
    text = text.removeprefix("file://")
    if url := parse_url(text):
        return url
    if lacks_home(expanded := os.path.expanduser(text)):
        raise OptionError(f"Cannot find {text}: {NO_HOME}.")
    return Path(os.path.realpath(expanded))


def lacks_home(expanded: str | Path) -> bool:
    """Using such a path would make a folder named "~" in the working directory."""
    return os.fspath(expanded).partition(os.sep)[0] == "~"


def open_file(place: PathOrUrl, patience: Patience | None = None) -> tuple[ByteStore, str]:
    """The store that holds a file, and its name there."""
    if isinstance(place, Path):
        return DirectoryStore(place.parent), place.name
    folder, name = place.split()
    return ObjectStore(folder, patience or patience_with(place)), name


def parse_size(size: int | str) -> int:
    pattern = r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*"
    if not (match := re.fullmatch(pattern, str(size), re.IGNORECASE)):
        raise OptionError(f"{size!r} is not a size. Give a number of bytes, or say 500MB or 2GiB.")
    number, unit, binary = match.groups()
    power = "_kmgt".index((unit or "_").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)


def configure(place: PathOrUrl | None, max_size: int | None, read_only: bool = False) -> None:
    global _choice
    _choice = _Configured(place, max_size, read_only)
    _warned.clear()


def default_directory() -> Path:
    try:
        return platformdirs.user_cache_path("specjit")
    except RuntimeError:  # There is no home. Older versions of platformdirs answer as we do.
        return Path("~/.cache/specjit")


def current() -> Location:
    if _choice is not None:
        place = _choice.place
    else:
        place = as_place(path) if (path := os.environ.get("SPECJIT_CACHE_DIR")) else None
    if isinstance(place, Path):
        return Location(place, None, is_read_only(), True)
    return Location(default_directory(), place, is_read_only(), bool(place))


def is_read_only() -> bool:
    return bool(_choice and _choice.read_only)


def max_size() -> int:
    if _choice and _choice.max_size is not None:
        return _choice.max_size
    try:
        return parse_size(os.environ.get("SPECJIT_CACHE_SIZE") or DEFAULT_MAX_SIZE)
    except OptionError as error:
        warn_once("SPECJIT_CACHE_SIZE", f"SPECJIT_CACHE_SIZE is ignored: {error}")
        return DEFAULT_MAX_SIZE


def cause(error: OSError) -> str:
    return str(error) if isinstance(error, CacheFileError) else error.strerror or str(error)


def warn_once(subject: Hashable, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        if is_read_only():
            logger.warning("%s", message)
        else:
            warn(message, CacheWarning)
