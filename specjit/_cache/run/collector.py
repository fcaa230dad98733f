"""Spares a program the work of Python's cycle collector, where the program cannot notice.

Libraries make a million lasting objects as they are imported. The collector goes through those
again and again as they come, and at exit it takes them apart one by one. No setting is changed
here, and nothing stays frozen while the program runs.
"""

import contextlib
import gc
import importlib._bootstrap
import io
import opcode
import os
import stat
import sys
from types import FrameType, GeneratorType
from typing import Any

_imports_under_way = getattr(importlib._bootstrap, "_module_locks", {})
_HANDLER = opcode.opmap["PUSH_EXC_INFO"]
_ONLY_FREE_MEMORY = "jaxlib.", "llvmlite."
"""The packages whose `__del__` methods do no more."""
_inherited: set[tuple[int, int]] = set()
_STDLIB = os.path.dirname(contextlib.__file__), "<frozen "
_PYTHONS_OWN_FROZEN = 2000
"""Python 3.12 freezes a few hundred objects itself. `gc.freeze` takes over 5,000."""


def _is_importing_a_library(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return False
    file = frame.f_code.co_filename
    return "site-packages" in file or "dist-packages" in file or file.startswith(_STDLIB)


def _before_collection(phase: str, details: dict[str, int]) -> None:
    is_young = phase == "start" and not details["generation"]
    if is_young and _imports_under_way and _is_importing_a_library(sys._getframe().f_back):
        if gc.get_freeze_count() > _PYTHONS_OWN_FROZEN:  # We would thaw what the program froze.
            gc.callbacks.remove(_before_collection)
            return
        try:  # Together, these move all young objects to the oldest generation without a look.
            gc.freeze()
        finally:
            gc.unfreeze()


def _written_files() -> set[tuple[int, int]]:
    """The files, pipes and sockets that are open for writing, whether by Python or native code."""
    import fcntl

    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # One was that of the listing.
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            kinds = stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK
            if stat.S_IFMT(status.st_mode) in kinds and flags & os.O_ACCMODE != os.O_RDONLY:
                found |= {(descriptor, status.st_ino)} if descriptor > 2 else set()
    return found


def note_inherited_files() -> None:
    """Call this before the program starts. A shell or a scheduler may have left some open."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            _inherited.update(_written_files())


def spare_imports() -> None:
    has_generations = getattr(sys, "_is_gil_enabled", lambda: True)()
    if has_generations and _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)


def _has_work_left(value: Any) -> bool:
    """Whether the `__del__` that it has may do anything."""
    if type(value) is GeneratorType:  # Closing it runs its `finally` and `except` blocks.
        return value.gi_suspended and _HANDLER in value.gi_code.co_code[::2]
    if type(value).__module__ == "_io":
        return not (value.closed or isinstance(value, io.BytesIO | io.StringIO) or _is_std(value))
    return True


def _is_std(stream: Any) -> bool:
    """Python flushes these itself."""
    streams = sys.__stdin__, sys.__stdout__, sys.__stderr__
    buffers = [getattr(each, "buffer", None) for each in streams]
    raws = [getattr(each, "raw", None) for each in buffers]
    return any(stream is each for each in (*streams, *buffers, *raws))


def spare_exit() -> None:
    """Leaves the objects to the operating system, unless taking them apart may have an effect."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError, ValueError):
        if _written_files() - _inherited:
            return
        objects = gc.get_objects()
        classes = {cls for cls in set(map(type, objects)) if _has_finalizer(cls)}
        doomed = [each for each in objects if type(each) in classes] if classes else []
        if not any(map(_has_work_left, doomed)):
            gc.freeze()


def _has_finalizer(cls: type) -> bool:
    has_one = any("__del__" in vars(base) for base in type.mro(cls))
    return has_one and not str(cls.__module__).startswith(_ONLY_FREE_MEMORY)
