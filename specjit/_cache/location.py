"""Where the cache is, and how large it may grow."""

import os
import re
from pathlib import Path

import platformdirs

from specjit._errors import CacheFileError, CacheWarning, OptionError, warn

DEFAULT_MAX_SIZE = 2 << 30

_directory: Path | None = None
_max_size: int | None = None
_is_set = False
_warned: set[Path] = set()


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"Expected a path, as a str or a pathlib.Path, but got {path!r}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def parse_size(size: int | str) -> int:
    pattern = r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*"
    if not (match := re.fullmatch(pattern, str(size), re.IGNORECASE)):
        raise OptionError(f"{size!r} is not a size. Give a number of bytes, or say 500MB or 2GiB.")
    number, unit, binary = match.groups()
    power = "_kmgt".index((unit or "_").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)


def configure(directory: Path | None, max_size: int | None) -> None:
    global _directory, _max_size, _is_set
    _directory, _max_size, _is_set = directory, max_size, True
    _warned.clear()


def chosen_directory() -> Path | None:
    """The directory that the user asked for, if any."""
    if _is_set:
        return _directory
    return as_path(path) if (path := os.environ.get("SPECJIT_CACHE_DIR")) else None


def directory() -> Path:
    return chosen_directory() or platformdirs.user_cache_path("specjit")


def max_size() -> int:
    if _max_size is not None:
        return _max_size
    try:
        return parse_size(os.environ.get("SPECJIT_CACHE_SIZE") or DEFAULT_MAX_SIZE)
    except OptionError as error:
        warn_once(directory() / "size", f"SPECJIT_CACHE_SIZE is ignored: {error}")
        return DEFAULT_MAX_SIZE


def cause(error: OSError) -> str:
    return str(error) if isinstance(error, CacheFileError) else error.strerror or str(error)


def warn_once(path: Path, message: str) -> None:
    if path not in _warned:
        _warned.add(path)
        warn(message, CacheWarning)
