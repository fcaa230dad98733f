"""Notices installed code changing under its name: patched in memory, or edited in place."""

import contextlib
import functools
import hashlib
import importlib.metadata
import itertools
import os
import re
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit import _origins as origins
from specjit._errors import UnkeyableError
from specjit._keys import bytecode, kinds

_STARTED_NS = time.time_ns()
_ABSENT = object()

Bindings = dict[str, dict[str, str]]
"""For each module, the label of each name (or `Class.member`) that the trace relied on."""
Files = dict[str, tuple[list[int], bytes]]
"""For each file, by its path below the install directory, a stamp and a digest."""


def label(value: Any) -> str:
    """A short text that changes when something else takes the place of a library's object."""
    cls = type(value)
    if cls is FunctionType:
        code, wrapped = value.__code__, value.__dict__.get("__wrapped__")
        if wrapped is not None and origins.is_specjit(code.co_filename):
            return label(wrapped)
        text = f"{value.__globals__.get('__name__')}:{code.co_qualname}:{code.co_firstlineno}"
        text += _closure_digest(value)
        return text if wrapped is None else f"{text}({label(wrapped)})"
    if cls in kinds.ATOMS:
        return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
    if issubclass(cls, type | ModuleType):
        return str(value.__name__)
    if cls in (staticmethod, classmethod, property):
        return label(value.fget if cls is property else value.__func__)
    if not callable(value):
        return cls.__name__ + (_data_digest(value) or "")
    own = kinds.instance_dict(value)
    if issubclass(cls, jax.custom_jvp | jax.custom_vjp):
        return f"{cls.__name__}({_rule_labels(tuple(own.values()))})"
    inner = value.func if issubclass(cls, functools.partial) else own.get("__wrapped__")
    name = getattr(value, "__name__", "") if inner is None else label(inner)
    return f"{cls.__name__}({name if isinstance(name, str) else ''})"


def _closure_digest(function: FunctionType) -> str:
    """Of the plain settings in its defaults and its closure."""
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    rebound = function.__closure__ and _uses(function.__code__).rebound
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            held += [cell.cell_contents] * (name not in (rebound or ()))
    settings = [value for value in held if type(value) in kinds.ATOMS]
    return f"{zlib.crc32(ascii(settings).encode()):x}" if settings else ""


def class_label(cls: type) -> str:
    """Changes when a library's class, or one of its bases, is patched."""
    return "".join(_members_label(base) for base in cls.__mro__ if not kinds.is_native(base))


@functools.cache
def _members_label(cls: type) -> str:
    found: list[str] = []
    for name, value in kinds.namespace_of(cls).items():
        is_setting = type(value) in kinds.ATOMS and not name.startswith("_")
        if is_setting or hasattr(type(value), "__get__"):
            found += name, label(value)
    return hashlib.sha256(ascii(found).encode()).hexdigest()[:16]


def forget_class_labels() -> None:
    """Call this before each lookup, which meets the same bases many times."""
    _members_label.cache_clear()


def _rule_labels(value: Any, depth: int = 0) -> str:
    """The functions in a custom derivative, which JAX keeps inside closures of its own."""
    if type(value) is tuple:
        return "".join(_rule_labels(item, depth) for item in value)
    if type(value) is not FunctionType or depth > 2:
        return ""
    cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
    return label(value) + _rule_labels(cells, depth + 1)


def _plain(value: Any, depth: int) -> Any:
    """Raises TypeError unless `value` is a small table of plain data."""
    if type(value) in kinds.ATOMS or isinstance(value, np.generic | np.dtype):
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if type(value) not in (tuple, list, dict) or len(value) > 1000 or not depth:
        raise TypeError
    return [_plain(item, depth - 1) for item in (value.items() if type(value) is dict else value)]


def _data_digest(value: Any) -> str | None:
    try:
        return hashlib.sha256(ascii(_plain(value, 6)).encode()).hexdigest()[:16]
    except TypeError:
        return None


def _is_setting(module: ModuleType, name: str, value: Any) -> bool:
    # JAX's flags are keyed, and what else it and the standard library hold is the process's state.
    if module.__name__.partition(".")[0] == "jax" or not _is_third_party(module):
        return type(value) is float
    last = name.rpartition(".")[2]
    is_member = "." in name and type(value) is not bool
    may_be_cache = last.startswith("_") and (type(value) in (list, dict) or is_member)
    return not (last.startswith("__") or may_be_cache) and _data_digest(value) is not None


def _find(namespace: Any, name: str) -> Any:
    value = namespace.get(name, _ABSENT)
    if value is _ABSENT and "." in name:
        owner, member = name.split(".")
        if isinstance(cls := namespace.get(owner), type):
            return kinds.unhooked(vars(cls).get(member, _ABSENT))
    return value


def _is_third_party(module: ModuleType) -> bool:
    return origins.is_installed(vars(module).get("__file__") or "")


_uses = functools.lru_cache(maxsize=16384)(bytecode.own_uses)


def _names_read(code: CodeType, module: ModuleType) -> Iterator[tuple[ModuleType, str]]:
    if code.co_qualname.count(".") < 2 and "<" not in code.co_qualname:
        yield module, code.co_qualname
    class_name = code.co_qualname.partition(".")[0]
    if isinstance(own := vars(module).get(class_name), type):  # Switches, read through `self`.
        switches = (name for name in code.co_names if type(vars(own).get(name)) is bool)
        yield from ((module, f"{class_name}.{name}") for name in switches)
    uses = _uses(code)
    for chain in uses.chains:
        owner = module
        for name, following in itertools.zip_longest(chain, chain[1:]):
            yield owner, name
            value = vars(owner).get(name)
            if isinstance(value, type) and following:
                yield owner, f"{name}.{following}"
            if type(value) is not ModuleType:
                break
            owner = value
    for statement in uses.imports:
        for module_name in statement.module_names(vars(module)):
            if type(imported := sys.modules.get(module_name)) is ModuleType:
                yield from ((imported, name) for name in code.co_names if name in vars(imported))


def survey(ran: Iterable[tuple[CodeType, dict[str, Any]]]) -> tuple[Bindings, Files]:
    """What the library code that `ran` consists of and refers to."""
    read: set[tuple[ModuleType, str]] = set()
    rebound: set[tuple[ModuleType, str]] = set()
    for code, namespace in ran:
        module = sys.modules.get(namespace.get("__name__", ""))
        if module and code.co_name != "<module>" and _is_third_party(module):
            read.update(_names_read(code, module))
            rebound.update((module, name) for name in _uses(code).rebound)
    bindings: Bindings = {}
    for module, name in read - rebound:
        value = _find(vars(module), name)
        is_code = callable(value) or isinstance(value, ModuleType | property | classmethod)
        if is_code or _is_setting(module, name, value):
            bindings.setdefault(module.__name__, {})[name] = label(value)
    paths = {vars(module)["__file__"] for module, _ in read if _is_third_party(module)}
    return bindings, {_below_install_directory(path): _measure(path) for path in paths}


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


def first_change(bindings: Bindings, files: Files, packages: list[str]) -> str | None:
    """What differs now from an earlier `survey` and `imported_packages`, if anything."""
    if gone := set(packages) - _distributions().keys():
        return f"the package {min(gone).rpartition('.')[0]} is no longer installed"
    for module_name, labels in bindings.items():
        # What has not been imported yet cannot have been patched.
        namespace = getattr(sys.modules.get(module_name), "__dict__", {})
        for name, expected in labels.items():
            value = _find(namespace, name)
            if value is not _ABSENT and label(value) != expected:
                return f"{module_name}.{name} was replaced"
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
