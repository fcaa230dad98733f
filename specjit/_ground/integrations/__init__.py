"""What is known about other people's libraries: a file for each, named after its package.

Such a file defines `INTEGRATION`, and is found by itself. It never imports its library, but may
look for it in `sys.modules`. A library with no file works too, though it may run or compile more.
"""

import contextlib
import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specjit._ground import origins


class VariableType(NamedTuple):
    """A pytree node with one child, which functions update in place. All these are names."""

    module: str
    name: str
    getter: str
    setter: str
    value_slot: str
    """The getter and the setter use it. If the class lacks either slot, neither is used."""
    metadata_slot: str
    """It holds a dict."""


@dataclass(frozen=True, kw_only=True)
class Integration:
    """Each hook gets only objects whose classes are, or derive from, the library's."""

    pure_native: Collection[str] = ()
    """Packages, modules and names whose native code computes from its arguments alone."""
    has_orderless_sets: bool = False
    """Whether its results do not depend on the order of its own sets, beyond rounding."""
    canonicalizer: Callable[[type], Callable[[Any], object] | None] = lambda cls: None
    """For a class that sorts its arrays in place, a function whose result that does not change."""
    is_stateless: bool = False
    """Whether all its globals are caches or constants."""
    has_pure_memos: bool = False
    """Whether each of its `functools.cache`s only remembers what could be computed again."""
    caches: Collection[str] = ()
    """Globals that only remember what could be computed again, or tell objects apart."""
    cache_entries: Mapping[str, str] = field(default_factory=dict)
    """The same for entries of a global that also holds settings: by key, that global."""
    cache_attributes: Collection[str] = ()
    """The same for attributes of its objects."""
    rebound_constants: Collection[str] = ()
    """Closure variables that it rebinds only to what means the same, as 50 to 50.0."""
    class_bookkeeping: Collection[str] = ()
    """Members that it adds to the user's classes, and derives from their other members."""
    checkers_files: Collection[str] = ()
    """The starts of the file names of the wrappers that it writes, which only check types."""
    harmless_hashes: Collection[tuple[str, str]] = ()
    """By module and name, the functions that may hash a symbolic length."""
    ignores_values: Collection[tuple[str, str]] = ()
    """The same for those that hash or show a Python number only for a cache or a message."""
    sees_tracers: bool = False
    """Whether it makes an array of any Python number, and so is to see a tracer for one."""
    environment_prefixes: Collection[str] = ()
    """Those of the environment variables that it reads as it is imported."""
    settings: Callable[[], Mapping[str, object]] = dict
    """Its settings by their descriptions, for a stored key. It may not be imported yet."""
    unsupported_shardings: Mapping[str, str] = field(default_factory=dict)
    """By the name of a class, what to tell someone who gives one as a sharding."""

    has_effects: bool = False
    """Whether it is called for what it shows, saves or reads, which has to happen on each call."""
    holds_users_data: bool = False
    """Whether its objects are containers, so that a change to one is the user's own write."""
    has_stateful_objects: bool = False
    """Whether its objects move on when they are used, as samplers and solvers do."""
    only_calls_functions: bool = False
    """Whether it does nothing with a function but call it, and so may be handed a faster one."""
    is_pure: bool = False
    """Whether a converted loop or branch may call it."""
    takes_tracers_for_numbers: Callable[[str], bool] = lambda module: True
    """If it is pure, whether a module of it treats a Python number as it does a weak array."""
    keeps_state: Callable[[Any], str | None] = lambda receiver: None
    """For a call of it that is not pure after all, what to call the object."""
    tests_types_safely: bool = False
    """Whether it calls `type` only to find its own classes and containers, or to raise."""

    summarizer: Callable[[type], Callable[[Any], tuple[object, ...]] | None] = lambda cls: None
    """For a class whose attributes do not give away what it holds, a function that does."""
    is_undone_by_pickle: bool = False
    """Whether a write to such an object is taken back through its pickled state."""
    serial_numbers: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By a class's module and name, its one attribute, which only tells its objects apart."""

    prepare: Callable[[], None] = lambda: None
    """Makes what the library would make at its first use, so that facts are the same either way."""
    register_class: Callable[[type], object] = lambda cls: None
    """Gets any class. If the library would make it a pytree at its first use, does so now."""

    variable: VariableType | None = None
    allowing_writes: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    """In its block, this trace may change the variables that were made outside it."""
    tree_attributes: Callable[[Any], Set[str] | None] = lambda node: None
    """For a pytree node that flattens into its attributes as they are, their names."""
    wrapped_dict: Callable[[Any], str | None] = lambda node: None
    """For a pytree node that flattens as the dict in one of its attributes does, that name."""
    without_flags: Callable[[Any, Any], object] = lambda node, metadata: metadata
    """A node's metadata, without the library's own flags, whose types never vary."""


INTEGRATIONS: dict[str, Integration] = {
    file.name: importlib.import_module(f"{__name__}.{file.name}").INTEGRATION
    for file in pkgutil.iter_modules(__path__)
}
_UNKNOWN = Integration()
origins.checkers_files = tuple(
    name for each in INTEGRATIONS.values() for name in each.checkers_files
)


def prepare() -> None:
    for integration in INTEGRATIONS.values():
        integration.prepare()


def for_module(name: object) -> Integration:
    return INTEGRATIONS.get(str(name).partition(".")[0], _UNKNOWN)


def for_class(cls: type) -> Integration:
    """That of its most basic base, since one library's classes may build on another's."""
    found = (for_module(vars(base).get("__module__")) for base in reversed(cls.__mro__))
    return next((each for each in found if each is not _UNKNOWN), _UNKNOWN)
