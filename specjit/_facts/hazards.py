"""The ways that code can get values which no fact accounts for: clocks, files and so on."""

import builtins
import datetime
import importlib
import io
import os
import pickle
import random
import socket
import subprocess
import sys
import time
from types import CodeType
from typing import Any

import jax
import numpy as np

CLOCK, RANDOM, FILES = "reads a clock", "reads a random source", "reads the file system"
LOOKUP = "looks names up as it runs"
_CLOCKS = "time monotonic perf_counter process_time thread_time clock_gettime"


def _named(module: Any, names: str, what: str) -> dict[int, tuple[str, str]]:
    found = [name for name in names.split() if hasattr(module, name)]
    return {id(getattr(module, n)): (n, f"{what} ({module.__name__}.{n})") for n in found}


_ANYWHERE = {
    **_named(time, _CLOCKS + " localtime gmtime strftime ctime asctime", CLOCK),
    **_named(time, " ".join(f"{name}_ns" for name in _CLOCKS.split()), CLOCK),
    **_named(os, "urandom getrandom", RANDOM),
    **_named(os, "stat lstat access read readlink listdir scandir", FILES),
    **_named(os, "open", "opens a file"),
    **_named(io, "open open_code FileIO", "opens a file"),
    **_named(np, "fromfile", "opens a file"),
    **_named(os, "system", "runs a command"),
    **_named(subprocess, "Popen", "runs a command"),
    **_named(socket, "socket", "uses the network"),
    **_named(pickle, "load loads Unpickler", "unpickles an object"),
    **_named(builtins, "input", "reads input"),
}
# Libraries use these for their own bookkeeping all the time.
_IN_USER_CODE = {
    **_named(os, "getcwd", FILES),
    **_named(os, "getpid getppid getuid cpu_count times uname", "reads the state of the process"),
    **_named(sys, "modules stdin", "reads the state of the process"),
    **_named(importlib, "import_module", LOOKUP),
    **_named(builtins, "eval exec globals __import__", LOOKUP),
    **_named(jax.ffi, "ffi_call", "calls native code"),
    id(hash): ("hash", "calls hash(), which differs between processes for strings"),
}
MODULE_LOOKUPS = sys.modules, importlib.import_module
DATE_ATTRIBUTES = frozenset({"now", "utcnow", "today"})
LOOKUP_ATTRIBUTES = frozenset(
    {
        "__globals__",
        "__subclasses__",
        "f_globals",
        "f_locals",
        "getmodule",
        "locate",
        "resolve_name",
    }
)
BYPASSES = frozenset({"__getattribute__", "__getstate__", "__reduce_ex__", "__reduce__"})
"""Through `object`, these read an instance's attributes and no hook hears of it."""
GLOBAL_GENERATORS: tuple[Any, Any] = (
    getattr(random.random, "__self__"),  # noqa: B009
    getattr(np.random.rand, "__self__"),  # noqa: B009
)
READ_VARIABLE = type(os.environ).__getitem__.__code__
LIST_VARIABLES = type(os.environ).__iter__.__code__
SEED = random.Random.seed.__code__

_NAMES = frozenset(name for name, _ in _ANYWHERE.values()) | DATE_ATTRIBUTES | {"connect"}


def hazard_of(value: Any, in_library: bool = False) -> str | None:
    if found := _ANYWHERE.get(id(value)) or (not in_library and _IN_USER_CODE.get(id(value))):
        return found[1]
    if type(value).__name__ not in ("builtin_function_or_method", "method"):
        return None
    owner, name = value.__self__, getattr(value, "__name__", "")
    if any(owner is generator for generator in GLOBAL_GENERATORS):
        return f"{RANDOM} (random.{name})"
    if getattr(value, "__module__", None) == "_sqlite3":
        return "opens a database"
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
    return f"{CLOCK} (datetime.{name})" if is_date and name in DATE_ATTRIBUTES else None


def may_name_hazard(code: CodeType, namespace: dict[str, Any]) -> bool:
    names = code.co_names
    return not _NAMES.isdisjoint(names) or any(id(namespace.get(n)) in _ANYWHERE for n in names)


def may_matter(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether this code of the standard library may read something behind our back."""
    return (
        code in (READ_VARIABLE, LIST_VARIABLES, SEED)
        or "__getattribute__" in code.co_names
        or may_name_hazard(code, namespace)
    )
