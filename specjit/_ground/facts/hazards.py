"""The ways that code can get values which no fact accounts for.

Python code is watched, so it can do that only through native code. All native code counts, unless
it is known to be pure.
"""

import builtins
import datetime
import functools
import importlib
import importlib._bootstrap
import os
import pickle
import random
import sys
import threading
import types
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.facts import sources
from specjit._ground.integrations import INTEGRATIONS
from specjit._ground.objects import kinds
from specjit._ground.reasons import Cause, Reason, with_article

# ---- What is known to be safe. A missing entry costs speed, never a result. ----


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PURE_STDLIB = _names(
    """
    _collections_abc _py_abc _pydecimal _strptime abc ast base64 bisect collections contextlib
    contextvars copy copyreg dataclasses difflib dis encodings enum fnmatch fractions functools
    graphlib hashlib heapq ipaddress json keyword numbers opcode operator pprint re reprlib
    statistics string struct textwrap token tokenize types typing annotationlib
    """
)
"""Python's own modules whose code reads only what it is given, and caches of that."""

HOUSEKEEPING = (
    *("importlib._bootstrap", "jax._src.compiler", "jax._src.monitoring", "jax._src.xla_bridge"),
    *("coverage", "inspect", "linecache", "logging", "threading", "traceback"),
    *("warnings", "_py_warnings", "weakref", "_weakrefset"),
)
"""What happens below these modules' frames does not reach the program."""

_PURE_NATIVE = _names(
    """
    builtins _abc _ast _bisect _blake2 _codecs _collections _contextvars _datetime _functools
    _hashlib _heapq _json _md5 _operator _random _sha1 _sha2 _sha256 _sha3 _sha512 _sre _statistics
    _string _struct _thread _types _typing _warnings _weakref array binascii cmath collections
    contextvars datetime functools itertools math operator re types typing unicodedata weakref zlib
    _io.BytesIO _io.StringIO _io.text_encoding _pickle.dumps _pickle.Pickler
    _stat posix.fspath posix._path_normpath posix._path_splitroot_ex nt.fspath time.sleep
    decimal.Decimal atexit.register gc.collect
    sys._getframe sys._getframemodulename sys.audit sys.exc_info sys.exception sys.getsizeof
    sys.getfilesystemencoding sys.getfilesystemencodeerrors sys.getrecursionlimit sys.intern
    sys.is_finalizing sys.version_info sys.float_info
    jax jaxlib ml_dtypes numpy pybind11_builtins
    """
).union(*(each.pure_native for each in INTEGRATIONS.values()))
"""Packages, modules and names whose native code computes from its arguments alone."""


def _is_pure_native(name: str) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:n]) in _PURE_NATIVE for n in range(1, len(parts) + 1))


# ---- What is not ----

CLOCK, RANDOM, FILES = "reads a clock", "reads a random source", "reads the file system"
LOOKUP, OPENS = "looks names up as it runs", "opens a file"
_UNKNOWN = "calls native code that is not known to be pure"
_OUTSIDE = CLOCK, RANDOM, FILES, OPENS, "uses the network", "reads input"
_WORDS = {
    "time": CLOCK,
    "posix.urandom": RANDOM,
    "posix.getrandom": RANDOM,
    "posix.open": OPENS,
    **dict.fromkeys(["posix.stat", "posix.lstat", "posix.listdir", "posix.scandir"], FILES),
    "io": OPENS,
    "_io": OPENS,
    "_socket": "uses the network",
    "_pickle": "unpickles an object",
}
"""Plainer words for some of the native code that is not known to be pure."""


def _named(module: ModuleType, names: str, what: str) -> dict[int, str]:
    found = [name for name in names.split() if hasattr(module, name)]
    return {id(getattr(module, name)): f"{what} ({module.__name__}.{name})" for name in found}


_IN_PURE_MODULES = {
    **_named(np, "fromfile", OPENS),
    **_named(builtins, "input", "reads input"),
    **_named(builtins, "globals", LOOKUP),
}
# Libraries use these for their own bookkeeping, and the code that they find is watched.
_IN_USER_CODE = {
    **_named(os, "getpid", "reads the state of the process"),
    **_named(threading, "current_thread get_ident get_native_id", "reads the state of the process"),
    **_named(sys, "modules stdin", "reads the state of the process"),
    **_named(importlib, "import_module", LOOKUP),
    **_named(builtins, "eval exec __import__", LOOKUP),
    **_named(jax.ffi, "ffi_call", "calls native code"),
    id(hash): "calls hash(), which differs between processes for strings",
}
_PYTHONS_OWN = {
    *vars(builtins),
    *(each.__name__ for each in vars(types).values() if isinstance(each, type)),
    *("PyCapsule", "instancemethod"),
}
_VIEWS_AND_ITERATORS = "iterator", "_keys", "_values", "_items"
MODULE_LOOKUPS = sys.modules, importlib.import_module
DATE_ATTRIBUTES = frozenset({"now", "utcnow", "today"})
LOOKUP_ATTRIBUTES = _names(
    "__globals__ __subclasses__ f_globals f_locals getmodule locate resolve_name"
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
IMPORT: CodeType = vars(importlib._bootstrap)["_find_and_load"].__code__
FIND_MODULE: CodeType = vars(importlib._bootstrap)["_find_spec"].__code__
START_THREAD = threading.Thread.start.__code__
WATCHED_CALLS = frozenset(
    map(id, [READ_VARIABLE, LIST_VARIABLES, SEED, IMPORT, FIND_MODULE, START_THREAD])
)
"""Code of the standard library each of whose calls matters."""


def _home(cls: type) -> str:
    """A native class that names no module claims to be a builtin."""
    is_pythons = cls.__name__ in _PYTHONS_OWN or cls.__name__.endswith(_VIEWS_AND_ITERATORS)
    return (
        origins.module_of(cls)
        if is_pythons or origins.module_of(cls) != "builtins"
        else "an extension"
    )


def _native_name(value: Any) -> str | None:
    """The dotted name of the native code that using `value` runs, if there is any."""
    cls = type(value)
    if cls in (FunctionType, MethodType, ModuleType) or cls in kinds.ATOMS:
        return None
    if issubclass(cls, type):
        base = kinds.native_base(value)
        if base.__name__ == "pybind11_object" and base is not value:  # Its classes share that one.
            base = value.__mro__[value.__mro__.index(base) - 1]
        return None if issubclass(value, BaseException) else f"{_home(base)}.{base.__name__}"
    if not kinds.is_native(cls):
        return _native_name(cls)
    if _is_pure_native(origins.module_of(cls)) and hasattr(value, "__wrapped__"):
        return None
    if cls.__name__ == "fortran" and hasattr(value, "module_name"):  # Wrapped by f2py.
        return f"{value.module_name}.{value.__name__}"
    owner = getattr(value, "__self__", None) or getattr(value, "__objclass__", None)
    module = getattr(value, "__module__", None)
    if owner is not None and not (module or isinstance(owner, ModuleType)):
        return _native_name(owner if isinstance(owner, type) else type(owner))
    name = getattr(value, "__name__", cls.__name__)
    return f"{module or getattr(owner, '__name__', _home(cls))}.{name}"


def hazard_of(value: Any, in_library: bool = False) -> str | None:
    if id(value) in _IN_USER_CODE:
        return None if in_library else _IN_USER_CODE[id(value)]
    if found := _IN_PURE_MODULES.get(id(value)):
        return found
    if type(value).__name__ in ("builtin_function_or_method", "method"):
        owner, name = value.__self__, getattr(value, "__name__", "")
        if any(owner is generator for generator in GLOBAL_GENERATORS):
            return f"{RANDOM} (random.{name})"
        if isinstance(owner, type) and issubclass(owner, datetime.date) and name in DATE_ATTRIBUTES:
            return f"{CLOCK} (datetime.{name})"
    if not (callable(value) and (name := _native_name(value))) or _is_pure_native(name):
        return None
    words = _WORDS.get(name) or _WORDS.get(name.partition(".")[0], _UNKNOWN)
    return f"{words} ({name.replace('posix.', 'os.').lstrip('_')})"


_PURE_OR_HOUSEKEEPING = _PURE_STDLIB | {*HOUSEKEEPING}
_IMPORT_FILES = "<frozen importlib._bootstrap>", "<frozen importlib._bootstrap_external>"


def is_listed(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether this is code of the standard library that reads nothing behind our back."""
    if not origins.is_stdlib(code.co_filename) or id(code) in WATCHED_CALLS:
        return False
    name = str(namespace.get("__name__"))
    return name.partition(".")[0] in _PURE_OR_HOUSEKEEPING or code.co_filename in _IMPORT_FILES


@functools.cache
def may_be_traced_once(module: str) -> bool:
    """Whether a library is pure, or is written for JAX and so expects that."""
    package = module.partition(".")[0]
    if package in INTEGRATIONS:
        return not INTEGRATIONS[package].has_effects
    if package in _PURE_STDLIB or package in _PURE_NATIVE or package in ("specjit", "None"):
        return True
    return is_written_for_jax(package)


@functools.cache
def is_written_for_jax(package: str) -> bool:
    parts = (each for name, each in tuple(sys.modules.items()) if name.partition(".")[0] == package)
    names = (value for each in parts for value in tuple(kinds.instance_dict(each).values()))
    return any(value is jax or value is jax.numpy or value is jax.lax for value in names)


# ---- What keeps one trace from being skipped in another process ----

_LEVEL_TESTS = frozenset({"isEnabledFor", "getEffectiveLevel"})


_UNHEARD = frozenset({"threading", "_thread", "warnings", "_warnings", "traceback"})
"""They give a trace nothing, but Python has to make their calls."""


def _has_finalizer(cls: type) -> bool:
    return origins.is_users_function(getattr(cls, "__del__", None))


def _home_of_part(value: object) -> str:
    if type(value) is types.BuiltinFunctionType:
        return str(value.__module__)
    return "" if isinstance(value, threading.local) else origins.module_of(type(value))


def _has_users_file(frame: FrameType) -> bool:
    """Whether a variable names a file that is no part of an installed library."""
    paths = (v for v in frame.f_locals.values() if issubclass(type(v), str | bytes | os.PathLike))
    names = (os.path.abspath(os.fsdecode(path)) for path in paths)
    return any(os.path.isfile(name) and not origins.is_library_file(name) for name in names)


class Audit:
    def __init__(self) -> None:
        self.problems: list[Cause] = []
        self.effects: list[Cause] = []
        """What the trace did that a run which skips it would not."""
        self.settings: set[str] = set()
        """The settings of the process that it may have read."""
        self.unkeyable: list[str] = []
        """What was read and has no key."""
        self.met_tracer = False
        """Whether an argument leads to a tracer of an outer trace."""
        self.each_call: list[Cause] = []
        """What the plain call does anew each time, such as reading a clock."""
        self.is_strict = False
        """Whether that goes for all that is not known to be pure."""
        self.may_fall_back = False
        """Whether to stop at an effect that a failed trace would repeat, though jit allows it."""
        self.unjudged: list[tuple[str, bool]] = []
        """The latest hazards, and whether some object merely holds each."""
        self._generators = _generator_states()
        self._has_dates = False
        self._date_words: list[Cause] = []

    def hazard(self, action: str, code: str = "the trace") -> None:
        self.problems.append(Reason.HAZARD(code=code, action=action))
        self.unjudged.append((action, False))

    def judge(self, frame: FrameType, happens_once: bool) -> None:
        """What a library does for itself happens only when tracing, as its authors expect."""
        asker, recent, self.unjudged = frame, self.unjudged, []
        while asker.f_back and origins.is_basic(asker.f_code.co_filename):
            asker = asker.f_back
        for action, is_held in () if happens_once else recent:
            if is_held:
                counts = action.startswith((CLOCK, RANDOM))
            elif origins.is_users_code(asker.f_code, asker.f_globals):
                counts = self.is_strict or action.startswith(_OUTSIDE)
            else:
                counts = action.startswith((OPENS, _UNKNOWN)) and _has_users_file(frame)
                action = "reads a file"
            if counts:
                self.each_call.append(Reason.EACH_CALL(action=action))

    def judge_the_rest(self) -> None:
        """Once the function has returned, what no site has shown to be used or unused."""
        held = [action for action, is_held in self.unjudged if is_held]
        held += [f"{CLOCK} (a date's now or today)"] if self._has_dates and self._date_words else []
        counts = (action for action in held if action.startswith((CLOCK, RANDOM)))
        self.each_call += [Reason.EACH_CALL(action=action) for action in counts]

    def user_code_started(self, code: CodeType) -> None:
        """Notes what its attributes suggest, where their owner cannot be known."""
        if found := LOOKUP_ATTRIBUTES.intersection(code.co_names):
            self.hazard(f"{LOOKUP} ({min(found)})", code.co_qualname)
        names = {*code.co_names}
        if names & _LEVEL_TESTS or names >= {"getLogger", "level"}:
            self.settings.add(sources.LOG_LEVELS)
        texts = (constant for constant in code.co_consts if type(constant) is str)
        if found := DATE_ATTRIBUTES.intersection([*code.co_names, *texts]):
            action = f"{CLOCK} ({min(found)})"
            self._date_words.append(Reason.HAZARD(code=code.co_qualname, action=action))

    def met(self, value: object, code: CodeType | None, in_library: bool = False) -> bool:
        """Whether `value` is a hazard. `code` is the one that names it, if any does."""
        if isinstance(value, type):
            self._has_dates |= issubclass(value, datetime.date | np.datetime64)
            if issubclass(value, datetime.date):
                self.settings.add(sources.TIME_ZONE)
            elif origins.module_of(kinds.native_base(value)) == "decimal":
                self.settings.add(sources.DECIMAL)
        if self.is_strict and not in_library and (home := _home_of_part(value)) in _UNHEARD:
            self.each_call.append(Reason.EACH_CALL(action=f"uses {home.lstrip('_')}"))
        is_named = self.may_fall_back and code is not None
        if (self.is_strict or is_named) and isinstance(value, type) and _has_finalizer(value):
            self.each_call.append(
                Reason.EACH_CALL(action=f"may finalize {with_article(value.__name__)}")
            )
        if (what := hazard_of(value, in_library)) is None:
            return False
        if code is None:
            self.problems.append(Reason.HOLDS_HAZARD(action=what))
            self.unjudged += [] if in_library else [(what, True)]
        elif origins.is_stdlib(code.co_filename):
            self.hazard(what)
        elif code.co_name != "__hash__":
            self.hazard(what, code.co_qualname)
        return True

    def finish(self) -> None:
        if _generator_states() != self._generators:
            self.hazard(f"{RANDOM} (a global generator)")
        self.problems += self._date_words[:1] if self._has_dates else []
        self.problems.sort(key=lambda each: each.reason is Reason.HOLDS_HAZARD)  # They say least.


def _generator_states() -> tuple[Any, ...]:
    pythons, numpys = GLOBAL_GENERATORS
    return pythons.getstate(), pickle.dumps(numpys.get_state(legacy=False))
