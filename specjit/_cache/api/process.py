"""What applies to the whole process: `enable`, the report, the cache's place and its files."""

import atexit
import os
from pathlib import Path

from specjit._cache.run import job, switch
from specjit._cache.store import location, records, tiers
from specjit._ground.errors import CacheFileError, OptionError
from specjit._ground.observe import report as html_report


def enable() -> None:
    """Store and explain every `jax.jit` from now on, also those made earlier and in libraries.

    At exit, a summary goes to standard error.
    """
    switch.enable()
    if not job.is_member:
        atexit.unregister(job.print_summary)
        atexit.register(job.print_summary, os.getpid())


def disable() -> None:
    """Undo `enable`. Programs that have been loaded stay in use."""
    switch.disable()
    atexit.unregister(job.print_summary)


def report(path: str | os.PathLike[str]) -> None:
    """Write one HTML page that says where this process's compile time went, and why."""
    if not isinstance(place := location.as_place(path), Path):
        raise OptionError(f"The report is written to a local file, not to {place}.")
    try:
        html_report.write(job.spans(), place)
    except OSError as error:
        raise CacheFileError(
            f"Cannot write the report to {place}: {location.cause(error)}."
        ) from None


def save(path: str | os.PathLike[str]) -> int:
    """Merge what this process knows about signatures into a file, and return its record count.

    The path may be an fsspec URL. Raises an OSError that is also a SpecjitError if the file
    cannot or must not be written.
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
