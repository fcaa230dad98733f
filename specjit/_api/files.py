"""`save`, `warm_start` and `set_cache_dir`."""

import os

from specjit._cache import location, records


def save(path: str | os.PathLike[str]) -> int:
    """Merge what this process knows about signatures into a file, and return its record count.

    Raises an OSError that is also a SpecjitError if the file cannot or must not be written.
    """
    return records.save(location.as_path(path))


def warm_start(path: str | os.PathLike[str]) -> int:
    """Read a file written by `save`, and return its record count. A missing file has none."""
    return records.load(location.as_path(path))


def set_cache_dir(
    path: str | os.PathLike[str] | None, *, max_size: int | str | None = None
) -> None:
    """Keep records and stored executables in `path`, in place of `SPECJIT_CACHE_DIR`.

    With None, only `persist=True` functions write anything, to the user's cache directory.
    `max_size` bounds the executables, in bytes or as in "500MB", in place of `SPECJIT_CACHE_SIZE`.
    """
    directory = None if path is None else location.as_path(path)
    location.configure(directory, None if max_size is None else location.parse_size(max_size))
    if directory is not None:
        records.use_directory(directory)
