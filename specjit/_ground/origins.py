"""Tells the user's code, which may be edited, from installed libraries, which go by name."""

import contextlib
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import jax


def _folders(module: Any) -> tuple[str, ...]:
    """Code that is installed as .pyc files keeps the names that it was compiled under."""
    files = [module.__file__]
    if module.__file__.endswith(".pyc"):
        files.append(module.__spec__.loader.get_code(module.__name__).co_filename)
    return tuple(folder + os.sep for folder in map(os.path.dirname, files) if folder.strip(os.sep))


SPECJIT_FOLDERS = _folders(sys.modules["specjit"])
_JAX = _folders(jax)
_BASIC = [sys.modules.get(name) for name in ("jaxlib", "ml_dtypes", "numpy", "opt_einsum")]
_UNDER_JAX = tuple(folder for package in _BASIC if package for folder in _folders(package))
# Not from sysconfig, whose prefix may be a symlink that no code object has in its file name.
_STDLIB = _folders(functools)
_MACHINERY = *SPECJIT_FOLDERS, *_JAX, *(folder + "contextlib.py" for folder in _STDLIB)
_STAND_INS = tuple(os.path.join(folder, "_compiler", "values") for folder in SPECJIT_FOLDERS)
INSTALL_DIRECTORIES = frozenset({"site-packages", "dist-packages"})

checkers_files: tuple[str, ...] = ()
"""The starts of the file names that libraries give the code which they write to check types."""
_adopted: set[str] = set()
# Values are kept so that their ids stay unique. Library globals live as long anyway.
_library_names: dict[int, tuple[object, str]] = {}
_library_primitives: dict[int, object] = {}


def is_specjit(filename: str) -> bool:
    return filename.startswith(SPECJIT_FOLDERS)


def is_jax(filename: str) -> bool:
    return filename.startswith(_JAX)


def is_stdlib(filename: str) -> bool:
    return filename.startswith((*_STDLIB, "<frozen ")) and not is_installed(filename)


def is_basic(filename: str) -> bool:
    """Whether it belongs to what JAX itself is built on."""
    return filename.startswith(_UNDER_JAX) or is_stdlib(filename)


def is_machinery(filename: str) -> bool:
    """Whether a frame in this file stands between the user's line and ours."""
    return filename.startswith(_MACHINERY)


@functools.cache
def is_installed(filename: str) -> bool:
    return not INSTALL_DIRECTORIES.isdisjoint(filename.split(os.sep))


@functools.cache
def is_library_file(filename: str) -> bool:
    if filename.startswith(tuple(_adopted)):
        return False
    return filename.startswith((*_MACHINERY, *_STDLIB, "<frozen ")) or is_installed(filename)


def module_of(cls: type) -> str:
    """A class that is made at run time may have None there, as SymPy's do, or nothing."""
    return str(getattr(cls, "__module__", ""))


def package_of(cls: type) -> str:
    return module_of(cls).partition(".")[0]


def is_library_module(module: ModuleType) -> bool:
    attributes = object.__getattribute__(module, "__dict__")  # A lazy module would import itself.
    # A library's worker process is sent the user's functions, which still name `__main__`.
    if attributes.get("__name__") in ("__main__", "__mp_main__"):
        return False
    if location := attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None):
        return is_library_file(location)
    # Built-in modules have no file, and nor have those that an extension creates.
    package = attributes.get("__name__", "").partition(".")[0]
    parent = sys.modules.get(package, module)
    return package in sys.stdlib_module_names or (
        parent is not module and is_library_module(parent)
    )


def is_library_function(function: FunctionType) -> bool:
    if checks_types(function):
        return is_library_function(vars(function)["__wrapped__"])
    return not is_users_code(function.__code__, function.__globals__)


def is_users_function(value: object) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and not is_library_function(value)


def is_library_class(cls: type) -> bool:
    """Also true of the classes that a library makes as it runs."""
    module = sys.modules.get(vars(cls).get("__module__", ""))
    if library_name(cls) or module is None or not is_library_module(module):
        return library_name(cls) is not None
    methods = (member for member in tuple(vars(cls).values()) if type(member) is FunctionType)
    return "<locals>" in cls.__qualname__ and all(map(is_library_function, methods))


def is_generated(code: CodeType) -> bool:
    """Whether `dataclasses` wrote it."""
    return "__create_fn__" in code.co_qualname


def checks_types(function: FunctionType) -> bool:
    """Whether a library wrote it, to check the annotations of the function that it wraps.

    Its names hold addresses, so that function stands for it.
    """
    is_wrapper = type(vars(function).get("__wrapped__")) is FunctionType
    return is_wrapper and function.__code__.co_filename.startswith(checkers_files)


def is_users_code(code: CodeType, namespace: dict[str, Any]) -> bool:
    if not code.co_filename.startswith("<"):
        return not is_library_file(code.co_filename)
    if code.co_filename.startswith(("<frozen ", *checkers_files)) or is_generated(code):
        return False
    # Generated code belongs to the module that it runs in, as in a notebook.
    name = namespace.get("__name__") or getattr(namespace.get(code.co_name), "__module__", "")
    module = sys.modules.get(name)
    return not str(name).startswith("namedtuple_") and not (module and is_library_module(module))


def library_name(value: Any) -> str | None:
    """The dotted name of a library's top-level function or class, or None for anything else."""
    if known := _library_names.get(id(value)):
        return known[1]
    if type(value) is FunctionType and ("<" in value.__qualname__ or is_users_function(value)):
        return None
    try:
        module_name = value.__module__
        name = getattr(value, "__qualname__", None) or value.__name__
        module = sys.modules[module_name]
        found = functools.reduce(lambda owner, part: vars(owner)[part], name.split("."), module)
    except Exception:  # Any object can come here, and its attribute hooks can raise anything.
        return None
    wraps_user_code = is_users_function(getattr(value, "__wrapped__", None))
    if found is not value or wraps_user_code or not is_library_module(module):
        return None
    _library_names[id(value)] = value, f"{module_name}.{name}"
    return _library_names[id(value)][1]


def is_library_primitive(primitive: object) -> bool:
    """Whether one of JAX's own modules defines this primitive."""
    if id(primitive) not in _library_primitives:
        modules = (module for name, module in tuple(sys.modules.items()) if name[:4] == "jax.")
        held = (value for module in modules for value in tuple(vars(module).values()))
        _library_primitives.update({id(v): v for v in held if hasattr(type(v), "abstract_eval")})
    return id(primitive) in _library_primitives


def adopt_package(module_name: str) -> None:
    """Treat an installed package that applies our decorator as the user's own code."""
    package = sys.modules.get(module_name.partition(".")[0])
    if package is None or module_name.startswith("specjit."):
        return
    directories = [path + os.sep for path in getattr(package, "__path__", ())]
    for location in directories or [getattr(package, "__file__", None) or ""]:
        if is_installed(location) and location not in _adopted:
            _adopted.add(location)
            is_library_file.cache_clear()
            _library_names.clear()


def users_place(places: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """Of a stack's files and lines, the first of the user's, or else of another library's."""
    outside = [place for place in places if not is_machinery(place[0])]
    return min(outside, key=lambda place: is_library_file(place[0]), default=None)


def asker() -> FrameType:
    """The frame for which the caller of this acts, past specjit's stand-ins, Python and NumPy."""
    frame = sys._getframe(2)
    while frame.f_back and _is_go_between(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@functools.cache
def _is_go_between(filename: str) -> bool:
    return filename.startswith(_STAND_INS) or is_basic(filename)


def asking_line() -> tuple[str, int]:
    """The nearest line that belongs to neither specjit nor JAX."""
    frame: FrameType = sys._getframe()
    while frame.f_back and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return os.path.abspath(frame.f_code.co_filename), frame.f_lineno


def unbound(function: Any) -> Any:
    """What a partial or a bound method calls in the end."""
    while isinstance(function, functools.partial | MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return function


def code_of(function: Any) -> CodeType | None:
    """That of the function behind any partials, bound methods and decorators."""
    with contextlib.suppress(ValueError):  # It wraps itself, as far as can be told.
        while (inner := inspect.unwrap(unbound(function))) is not function:
            function = inner
    code = getattr(function, "__code__", None)
    return code if type(code) is CodeType else None


def name_of(function: object) -> str:
    function = unbound(function)
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    return (name if isinstance(name, str) else type(function).__name__).rpartition("<locals>.")[2]


def copy_metadata(wrapper: Any, wrapped: Any) -> None:
    # A callable object's attributes are its state, which must not be copied.
    updated = functools.WRAPPER_UPDATES if isinstance(wrapped, FunctionType) else ()
    functools.update_wrapper(wrapper, wrapped, updated=updated)


def source_line(file: str, line: int) -> str:
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")
