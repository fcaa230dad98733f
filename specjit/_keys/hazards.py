"""Notes where code can get values that no key accounts for: clocks, random sources and so on."""

import datetime
import importlib
import importlib.util
import os
import random
import sys
import time
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit import _origins as origins
from specjit._keys.walk import Walk

CLOCK, RANDOM, FILES = "reads a clock", "reads a random source", "reads the file system"
_CLOCKS = "time monotonic perf_counter process_time thread_time clock_gettime"


def _named(module: Any, names: str, what: str) -> dict[int, str]:
    found = [name for name in names.split() if hasattr(module, name)]
    return {id(getattr(module, name)): f"{what} ({module.__name__}.{name})" for name in found}


_BY_ID = {
    **_named(time, _CLOCKS + " localtime gmtime strftime ctime asctime", CLOCK),
    **_named(time, " ".join(f"{name}_ns" for name in _CLOCKS.split()), CLOCK),
    **_named(os, "urandom getrandom", RANDOM),
    **_named(os, "stat lstat access getcwd read readlink", FILES),
    **_named(os, "getpid getppid getuid cpu_count times uname", "reads the state of the process"),
    **_named(sys, "modules stdin", "reads the state of the process"),
    **_named(importlib, "import_module", "looks names up as it runs"),
    **_named(sys.modules["builtins"], "eval exec globals __import__", "looks names up as it runs"),
    **_named(jax.ffi, "ffi_call", "calls native code"),
    id(input): "reads input",
    id(hash): "calls hash(), which differs between processes for strings",
}


_DATE_ATTRIBUTES = frozenset({"now", "utcnow", "today"})
_LOOKUP_ATTRIBUTES = frozenset(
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
GLOBAL_GENERATORS: tuple[Any, Any] = (
    getattr(random.random, "__self__"),  # noqa: B009
    getattr(np.random.rand, "__self__"),  # noqa: B009
)


def hazard_of(value: Any) -> str | None:
    if what := _BY_ID.get(id(value)):
        return what
    if not callable(value) or isinstance(value, type):
        return None
    owner, name = getattr(value, "__self__", None), getattr(value, "__name__", "")
    if any(owner is generator for generator in GLOBAL_GENERATORS):
        return f"{RANDOM} (random.{name})"
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
    return f"{CLOCK} (datetime.{name})" if is_date and name in _DATE_ATTRIBUTES else None


class Hazard(NamedTuple):
    what: str
    users: tuple[CodeType, ...] | None
    """The code that names it, which is harmless unless it runs. None if it is held as data."""


class WaryWalk(Walk):
    """A walk for keys that must account for everything, even what code merely refers to."""

    def __init__(self, *args: Any) -> None:
        self.hazards: list[Hazard] = []
        self._met_dates = False
        super().__init__(*args)

    def hazard_in(self, code: CodeType) -> str | None:
        """What the attributes that `code` reads suggest, where their owner cannot be known."""
        names = {*code.co_names, *(text for text in code.co_consts if type(text) is str)}
        if self._met_dates and (found := names & _DATE_ATTRIBUTES):
            return f"{CLOCK} ({min(found)})"
        found = set(code.co_names) & _LOOKUP_ATTRIBUTES
        return f"looks names up as it runs ({min(found)})" if found else None

    def visit_class(self, cls: type) -> None:
        self._met_dates |= issubclass(cls, datetime.date | np.datetime64)
        super().visit_class(cls)

    def noted(self, value: Any, users: Iterable[CodeType] | None) -> bool:
        if (what := hazard_of(value)) is None:
            return False
        if users is not None:
            users = tuple(code for code in users if code.co_name != "__hash__")
        self.hazards.append(Hazard(what, users))
        self.tokens.append(what)
        return True

    def opaque(self, value: Any) -> None:
        self.refuse(f"is a {type(value).__name__}, whose state cannot be read")

    def class_attribute(self, name: str, value: Any) -> None:
        Walk.class_attribute(self, name, value)

    def compound(self, value: Any, cls: type) -> None:
        if value is os.environ:  # The audit sees which variables are read.
            self.tokens.append("environment")
        elif any(value is generator for generator in GLOBAL_GENERATORS):  # And whether these are.
            self.tokens.append("global generator")
        elif not self.noted(value, None):
            super().compound(value, cls)

    def global_name(
        self,
        namespace: dict[str, Any],
        name: str,
        in_library: bool,
        users: Iterable[CodeType],
        rebound: bool = False,
    ) -> None:
        if not self.noted(namespace.get(name), users):
            super().global_name(namespace, name, in_library, users, rebound)

    def library_attribute(self, value: Any, name: str, users: Iterable[CodeType]) -> None:
        if isinstance(value, type):
            self._met_dates |= issubclass(value, datetime.date | np.datetime64)
        if not self.noted(value, users):
            super().library_attribute(value, name, users)

    def import_module(self, name: str) -> Any:
        return import_user_module(name)


def import_user_module(name: str) -> Any:
    """Import now what a function would import when it runs, unless that is a library."""
    parent, _, last = name.rpartition(".")
    if name not in sys.modules and (not parent or import_user_module(parent)):
        try:
            if parent and hasattr(sys.modules[parent], last):
                return None
            spec = importlib.util.find_spec(name)
            places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            place = next(filter(None, places), None)
            in_stdlib = name.partition(".")[0] in sys.stdlib_module_names
            if place and (in_stdlib or not origins.is_library_file(place)):
                importlib.import_module(name)
        except Exception:  # The function meets the same failure itself, if it gets that far.
            return None
    return sys.modules.get(name)
