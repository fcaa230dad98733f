"""`save`, `warm_start` and `set_cache_dir`."""

import os

from specjit._cache.store import location, records, tiers
from specjit._ground.errors import OptionError


def save(path: str | os.PathLike[str]) -> int:
    """Merge what this process knows about signatures into a file, and return its record count.

    Raises an OSError that is also a SpecjitError if the file cannot or must not be written.
    """
    return records.save(location.as_place(path))


def warm_start(path: str | os.PathLike[str]) -> int:
    """Read a file written by `save`, and return its record count. A missing file has none."""
    return records.load(location.as_place(path))


def set_cache_dir(
    path: str | os.PathLike[str] | None,
    *,
    max_size: int | str | None = None,
    read_only: bool = False,
) -> None:
    """Keep records and stored executables in `path`, in place of `SPECJIT_CACHE_DIR`.

    With a URL such as "s3://bucket/prefix", the user's cache directory is a local tier in front
    of it. With None, only `persist=True` functions write anything, to that directory.
    `max_size` bounds the directory, in bytes or as in "500MB", in place of `SPECJIT_CACHE_SIZE`.
    With `read_only`, nothing is written anywhere. Uploads to the previous URL are finished first.
    """
    if not isinstance(read_only, bool):
        raise OptionError(f"read_only must be True or False, not {read_only!r}.")
    place = None if path is None else location.as_place(path)
    limit = None if max_size is None else location.parse_size(max_size)
    records.close_all()
    tiers.close_all()
    location.configure(place, limit, read_only)
    if place is not None:
        records.use_location(location.current())
