"""Notices installed code changing under its name: patched in memory, or edited in place."""

import enum
import functools
import hashlib
import importlib.metadata
import itertools
import operator
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.errors import UnkeyableError
from specjit._ground.jax_api import rules
from specjit._ground.objects import kinds
from specjit._ground.objects.children import WRAPPERS, children, closure_of
from specjit._ground.python import bytecode
from specjit._ground.python.dict_versions import HAS_COUNTERS, Versions, dict_of

_STARTED_NS = time.time_ns()

Files = dict[str, tuple[list[int], bytes]]
"""For each file, by its path below the install directory, a stamp and a digest."""


def label(value: object, depth: int = 4) -> str:
    """A short text that changes when something else takes the place of a library's object."""
    cls = type(value := rules.unwrapped(value))
    if cls in kinds.ATOMS or issubclass(cls, enum.Enum | np.dtype | np.generic | re.Pattern):
        return _short(ascii(value))
    if issubclass(cls, type | ModuleType):
        return str(value.__name__)
    name, parts = _name_and_parts(value, cls)
    if parts and depth:
        name += f"({_short(' '.join(label(part, depth - 1) for part in parts))})"
    return name


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _name_and_parts(value: Any, cls: type) -> tuple[str, Sequence[object]]:
    """What is mutable among the parts goes by its type. It has facts of its own, if it is used."""
    if cls is FunctionType:
        code, wrapped = value.__code__, value.__dict__.get("__wrapped__")
        if wrapped is not None and origins.is_specjit(code.co_filename):
            return _name_and_parts(wrapped, type(wrapped))
        name = f"{value.__globals__.get('__name__')}:{code.co_qualname}:{code.co_firstlineno}"
        return name, _held_by(value) if wrapped is None else [wrapped, *_held_by(value)]
    if issubclass(cls, tuple):
        return "tuple", value
    if issubclass(cls, functools.partial):  # Spread out, since a dict would go by its type.
        return cls.__name__, [value.func, *value.args, *value.keywords.values()]
    if cls in WRAPPERS:
        return cls.__name__, [*children(value).fields.values()]
    if issubclass(cls, jax.custom_jvp | jax.custom_vjp):
        return cls.__name__, [*filter(callable, vars(value).values())]
    if issubclass(cls, kinds.JAX_VALUES):
        return _short(repr(value)), ()
    if not callable(value):
        return cls.__name__, ()
    inner, name = kinds.instance_dict(value).get("__wrapped__"), getattr(value, "__name__", "")
    name = name if isinstance(name, str) else ""
    return f"{cls.__name__} {name}", [] if inner is None else [inner]


def _held_by(function: FunctionType) -> list[object]:
    """Its defaults, and the closure variables that it does not assign."""
    closure = closure_of(function)
    rebound = bytecode.own_uses(function.__code__).rebound if closure else ()
    constants = (held for name, held in closure.items() if name not in rebound)
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *constants]


def class_label(cls: type) -> str:
    """Changes when a library's class, or one of its bases, is patched."""
    return "".join(_members_label(base) for base in cls.__mro__ if not kinds.is_native(base))


@functools.cache
def _members_label(cls: type) -> str:
    found: list[str] = []
    for name, value in kinds.namespace_of(cls).items():
        is_setting = type(value) in kinds.ATOMS and not name.startswith("_")
        if is_setting or hasattr(type(value), "__get__"):
            found += name, label(value, 2)
    return _short(ascii(found))


def forget_class_labels() -> None:
    """Call this before each lookup, which meets the same bases many times."""
    _members_label.cache_clear()


def files_of(namespaces: Iterable[dict[str, Any]]) -> Files:
    """Of those modules that are installed."""
    paths = filter(origins.is_installed, {each.get("__file__") or "" for each in namespaces})
    return {_below_install_directory(path): _measure(path) for path in paths}


def _below_install_directory(path: str) -> str:
    steps = path.split(os.sep)
    last = max(i for i, step in enumerate(steps) if step in origins.INSTALL_DIRECTORIES)
    return os.sep.join(steps[last + 1 :])


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _measure(path: str) -> tuple[list[int], bytes]:
    stamp = _stamp(path)
    if _STARTED_NS < stamp[1] <= time.time_ns():  # What is in memory may be the older text.
        raise UnkeyableError(f"{_below_install_directory(path)} changed while this process ran")
    return stamp, _content_digest(path, *stamp)


@functools.lru_cache(maxsize=4096)
def _content_digest(path: str, *stamp: int) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:16]


def _install_directories() -> list[str]:
    return [path for path in sys.path if origins.is_installed(path) and os.path.isdir(path)]


def _distributions() -> dict[str, str]:
    """By `name-version`, the metadata directory of every installed distribution."""
    listed = ((path, name) for path in _install_directories()[::-1] for name in os.listdir(path))
    suffixes = (".dist-info", ".egg-info")
    return {name: os.path.join(path, name) for path, name in listed if name.endswith(suffixes)}


@functools.cache
def _modules_of(metadata_directory: str) -> frozenset[str]:
    distribution = importlib.metadata.Distribution.at(metadata_directory)
    listed = distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or ""
    return frozenset(re.findall(r"^\w+", listed, re.MULTILINE))


def imported_packages() -> list[str]:
    """The distributions that this process has imported from, as `name-version`."""
    imported = {name.partition(".")[0] for name in tuple(sys.modules)} - {"__pycache__"}
    return sorted(
        name
        for name, path in _distributions().items()
        if name.partition("-")[0].lower() in imported or not imported.isdisjoint(_modules_of(path))
    )


def first_change(files: Files, packages: list[str]) -> str | None:
    """What differs now from an earlier `files_of` and `imported_packages`, if anything."""
    if gone := set(packages) - _distributions().keys():
        return f"the package {min(gone).rpartition('.')[0]} is no longer installed"
    roots = _install_directories()
    for name, (stamp, expected_digest) in files.items():
        if not _is_unchanged([root + os.sep + name for root in roots], stamp, expected_digest):
            return f"the installed file {name} changed"
    return None


def _is_unchanged(candidates: list[str], stamp: list[int], expected_digest: bytes) -> bool:
    for path in candidates:
        try:
            return _stamp(path) == stamp or _measure(path)[1] == expected_digest
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, UnkeyableError):
            break
    return False


_filename = operator.attrgetter("__code__.co_filename")


def _users_functions(values: Iterable[Any]) -> list[FunctionType]:
    functions = [*filter(FunctionType.__instancecheck__, values)]
    files = {*itertools.filterfalse(origins.is_library_file, {*map(_filename, functions)})}
    suspects = (each for each in functions if _filename(each) in files) if files else ()
    return [each for each in suspects if not origins.is_library_function(each)]


def _users_rules(table: dict[Any, Any]) -> Iterator[FunctionType]:
    """For JAX's own primitives."""
    if _users_functions(rules.parts_of(table.values())):
        for primitive, rule in [*table.items()]:
            found = _users_functions(rules.parts_of([rule]))
            yield from found if found and origins.is_library_primitive(primitive) else ()


class _Scan:
    def __init__(self) -> None:
        self.modules = rules.count_own_modules()
        holders, self._tables = rules.own_holders()
        self._namespaces = [*map(dict_of, holders)]
        self._versions = Versions([*self._namespaces, *self._tables])
        self._version: object = None
        self._scanned: tuple[tuple[object, ...], list[str]] = (), []

    def jax_patches(self) -> list[str]:
        if (version := self._versions.read()) != self._version or not HAS_COUNTERS:
            # Our own patches come and go, and leave the same values.
            values = tuple(_values_in(self._namespaces))
            held, earlier = (*values, *_values_in(self._tables)), self._scanned[0]
            if len(held) != len(earlier) or not all(map(operator.is_, held, earlier)):
                found = _users_functions(values)
                found += itertools.chain.from_iterable(map(_users_rules, self._tables))
                self._scanned = held, sorted({bytecode.essence(each.__code__) for each in found})
            self._version = version
        return self._scanned[1]


def _values_in(dicts: Iterable[dict[Any, Any]]) -> Iterator[object]:
    return itertools.chain.from_iterable(map(dict.values, dicts))


_last: list[_Scan] = []


def jax_patches() -> list[str]:
    """The code of each. A trace that runs one is never skipped, since no path leads to it."""
    if not _last or _last[0].modules != rules.count_own_modules():
        _last[:] = [_Scan()]
    return _last[0].jax_patches()
