"""What the code of installed libraries reads, sorted into what is *fixed* and what is *state*.

A function, class or constant is fixed: it can only be replaced as a whole, so a binding of its name
covers it, as soon as code that names it starts. All else, such as a dict of settings, is state. It
is followed as the user's values are, once the trace gets to the instruction, which is slower.
"""

import builtins
import collections
import enum
import functools
import itertools
import re
import struct
import sys
import weakref
from collections.abc import Sequence
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GenericAlias,
    ModuleType,
    UnionType,
)
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.facts import hazards
from specjit._ground.facts.bindings import Bindings, is_same
from specjit._ground.facts.checks import HOOKED
from specjit._ground.facts.definitions import Definitions
from specjit._ground.facts.facts import Role
from specjit._ground.facts.reads import Reads
from specjit._ground.facts.sites import NO_CHAIN, Chain, Order, Site, Use, distinct_sites, order_in
from specjit._ground.facts.sources import Source, member_path, module_path
from specjit._ground.integrations import INTEGRATIONS, for_module
from specjit._ground.jax_api import stages
from specjit._ground.objects import kinds
from specjit._ground.objects.children import WRAPPERS, children, closure_of
from specjit._ground.objects.kinds import ABSENT, is_users_class
from specjit._ground.objects.literals import all_frozen, is_frozen
from specjit._ground.objects.walk import CLASS_BOOKKEEPING, SINGLE_DISPATCH, WRAPPER_BOOKKEEPING
from specjit._ground.python import bytecode
from specjit._ground.python.dict_versions import dict_of

_BUILTINS = vars(builtins)
_FIXED_TYPES = (re.Pattern, enum.Enum, np.ufunc, UnionType, GenericAlias, struct.Struct)
CACHES = [
    "concurrent.futures.thread._threads_queues",
    *(name for each in INTEGRATIONS.values() for name in each.caches),
]


def find(name: str) -> object:
    """What a dotted name stands for, if it has been imported."""
    owner, _, last = name.rpartition(".")
    holder = sys.modules.get(owner) or (owner and find(owner))
    return getattr(holder, "__dict__", {}).get(last)


def _holders(cell: CellType) -> int:
    return sys.getrefcount(cell)


def _is_shared(function: FunctionType, index: int) -> bool:
    """Whether other code has this closure variable, and so could assign it."""
    cells = function.__closure__, (CellType(),)
    return _holders(cells[0][index]) > _holders(cells[1][0])  # type: ignore[index]


def _named_path(value: Any) -> Source:
    steps = (getattr(value, "__qualname__", None) or value.__name__).split(".")
    return functools.reduce(member_path, steps, Source(None, "module", value.__module__))


def _library_path(module: ModuleType) -> Source | None:
    return module_path(kinds.instance_dict(module)) if origins.is_library_module(module) else None


def _home(namespace: dict[str, Any]) -> Source | None:
    """None where only hazards count."""
    package = str(namespace.get("__name__")).partition(".")[0]
    return None if package in kinds.STATELESS_PACKAGES else module_path(namespace)


class LibraryReads:
    def __init__(self, reads: Reads, definitions: Definitions) -> None:
        self._facts, self._worklist, self._audit = reads.facts, reads.worklist, reads.audit
        self._reads, self._definitions = reads, definitions
        reads.on_library = functools.partial(LibraryReads.add, weakref.proxy(self))  # No cycle.
        self._bound: dict[Source, dict[str, Any]] = collections.defaultdict(dict)
        """For each module and class, what its names stood for when the trace came to them."""
        self._verdicts: dict[int, tuple[object, bool]] = {}
        self._modules, self._caches = 0, dict[int, Any]()

    # ---- Code ----

    def started(self, code: CodeType, namespace: dict[str, Any]) -> set[Site]:
        """Binds what the code names, and gives the sites at which it gets anything else."""
        module, uses = _home(namespace), bytecode.own_uses(code)
        binds = not origins.is_basic(code.co_filename)
        own = namespace.get(code.co_qualname.partition(".")[0])
        if binds and module and isinstance(own, type):
            self.add(own)
        is_orderless = for_module(namespace.get("__name__")).has_orderless_sets
        if binds and not is_orderless and order_in(code) is Order.SHOWN:
            self._reads.note_hash_seed()
        names = {c[0] for c in uses.chains if self._resolve(namespace, module, c, binds)}
        names |= uses.rebound.intersection(code.co_names)
        if not (names or uses.imports):
            return set()
        return {
            site
            for site in distinct_sites(code)
            if site.kind == "import"
            # Equinox marks each jitted call's frame with random bytes.
            or (site.kind == "global" and site.name in names and site.chain.use is not Use.MARK)
        }

    def reached(self, code: CodeType, namespace: dict[str, Any], site: Site) -> None:
        module = _home(namespace)
        if site.kind == "import":
            for name in site.name.module_names(namespace) if module else ():
                self._imported(sys.modules.get(name), name, code, set())
        elif site.chain == Chain((), Use.WRITE):
            if module and not self.is_cache(namespace.get(site.name)):
                place = module.to("namespace")
                self._definitions.read_global(namespace, place, Role.LIBRARY, code, site)
        elif found := self._resolve(namespace, module, _dotted(site), False):
            value, path, count = found
            if path is None:
                self._audit.met(value, code, in_library=True)
            else:
                rest = site.chain._replace(steps=site.chain.steps[count:])
                self._definitions.follow(value, path, Role.LIBRARY, rest, code)

    def _resolve(
        self, namespace: dict[str, Any], owner: Source | None, names: Sequence[str], binds: bool
    ) -> tuple[object, Source | None, int] | None:
        """Follows `a.b.c` through modules to state, with its path and the attributes it took."""
        for count, name in enumerate(names):
            value, is_last = namespace.get(name, ABSENT), count + 1 == len(names)
            if value is ABSENT and not count:
                is_hazard = hazards.hazard_of(value := _BUILTINS.get(name), in_library=True)
                return (value, None, 0) if is_hazard else None
            if value is ABSENT and "__getattr__" in namespace and owner:
                return owner.read(()), owner, count - 1
            place = owner and member_path(owner, name)
            inner = _library_path(value) if issubclass(type(value), ModuleType) else None
            if not ((inner and not is_last) or self._is_fixed(value, place)):
                return (value, place, count) if place or hazards.hazard_of(value, True) else None
            if binds and owner:
                self._bound[owner].setdefault(name, value)
            if not inner:
                is_dated = not is_last and names[count + 1] in hazards.DATE_ATTRIBUTES
                return (value, place, count) if is_dated and isinstance(value, type) else None
            namespace, owner = kinds.instance_dict(value), owner and inner
        return None

    def _imported(self, module: object, name: str, code: CodeType, seen: set[int]) -> None:
        """The code has `module` in a variable, so it may read any attribute that it names."""
        if not isinstance(module, ModuleType) or id(module) in seen:
            return
        seen.add(id(module))
        if (owner := _library_path(module)) is None:
            self._reads.expose(module, Source(None, "module", name), Role.AMBIENT)
            return
        for attribute in code.co_names:
            value, place = vars(module).get(attribute, ABSENT), member_path(owner, attribute)
            if isinstance(value, ModuleType):
                self._imported(value, value.__name__, code, seen)
            elif self._part(value, place, code) and not attribute.startswith("__"):
                self._bound[owner].setdefault(attribute, value)

    # ---- Values ----

    def add_module(self, name: str) -> None:
        """Each of its globals counts if some code has named it."""
        for key, value in [*vars(sys.modules[name]).items()]:
            member = functools.partial(self._member, Source(None, "module", name), key, value)
            self._worklist.when([key] if kinds.is_own_global(key) else [], member)

    def add(self, value: object) -> None:
        """The trace has got a library's top-level function or class by some other path."""
        if origins.library_name(value):
            self._is_fixed(value, _named_path(value))

    def is_cache(self, value: object) -> bool:
        if self._modules != len(sys.modules):
            found = (cache for cache in map(find, CACHES) if cache is not None)
            self._modules, self._caches = len(sys.modules), {id(cache): cache for cache in found}
        if type(value) is kinds.LRU_CACHED and for_module(value.__module__).has_pure_memos:
            return True
        return id(value) in self._caches

    def _is_fixed(self, value: object, place: Source | None) -> bool:
        """Whether `value` is fixed. State inside it counts once the code that has it starts."""
        if type(value) in kinds.ATOMS or value is ABSENT:
            return True
        if id(value) not in self._verdicts:
            self._verdicts[id(value)] = value, True  # It may lead back to itself.
            self._verdicts[id(value)] = value, self._classify(value, place)
            if place and self._verdicts[id(value)][1] and _is_anonymous(value):
                self._facts.place(value, place)  # A stored result may hold it, and not a copy.
        return self._verdicts[id(value)][1]

    def _classify(self, value: Any, place: Source | None) -> bool:
        cls = type(value)
        if cls is FunctionType:
            if (is_librarys := origins.is_library_function(value)) and place:
                self._await_start(value, place)
            return is_librarys
        if is_frozen(value) or kinds.is_inert(value) or cls is object or self.is_cache(value):
            return True
        # A class of `decimal` computes in a context, which is state.
        is_decimal = issubclass(cls, type) and origins.module_of(value) == "decimal"
        if is_decimal or hazards.hazard_of(value, in_library=True) or issubclass(cls, ModuleType):
            return False
        if issubclass(cls, type):
            if origins.library_name(value):
                self._class(value)
            return not is_users_class(value)
        if issubclass(cls, tuple) and not cls.__dictoffset__:
            paths = (place and place.to("item", i) for i in range(len(value)))
            return all(map(self._is_fixed, value, paths))
        if cls is BuiltinMethodType and value.__name__ == "__contains__":  # As `keyword.iskeyword`.
            return type(value.__self__) is frozenset
        if cls in WRAPPERS or stages.jit_options(value) is not None:
            fields = children(value).fields
            if all_frozen(fields.pop("keywords", {}).values()):  # Those of a partial.
                paths = (place and place.to("attribute", name) for name in fields)
                return all(map(self._is_fixed, fields.values(), paths))
        package = origins.package_of(cls)
        is_data = issubclass(cls, jax.Array) or (package[:5] == "numpy" and not callable(value))
        if is_data or cls is kinds.LRU_CACHED or is_users_class(cls):
            return False
        if hasattr(cls, "__get__") and not (callable(value) or kinds.is_native(cls)):  # Descriptor
            self.add(cls)
            return all_frozen(kinds.attributes_of(value).values())
        if issubclass(cls, _FIXED_TYPES) or package in kinds.FIXED_PACKAGES:
            return True
        return kinds.is_native_routine(value) or kinds.is_library_definition(value)

    def _await_start(self, function: FunctionType, place: Source) -> None:
        code, file = function.__code__, function.__code__.co_filename
        has_parts = function.__closure__ or function.__defaults__ or function.__kwdefaults__
        if code is SINGLE_DISPATCH:
            self._worklist.now(functools.partial(self._overloads, function, place))
        elif origins.is_generated(code) or not (has_parts or vars(function)):
            return
        elif origins.is_machinery(file) or origins.is_basic(file) or origins.checks_types(function):
            # Only a function that they wrap can matter.
            if wrapped := vars(function).get("__wrapped__"):
                self._is_fixed(wrapped, place.to("attribute", "__wrapped__"))
        else:
            # Later, its own frame has them too.
            shared = [_is_shared(function, i) for i in range(len(code.co_freevars))]
            inside = functools.partial(self._inside, function, place, shared)
            self._worklist.when([id(code)], inside)

    def _overloads(self, function: Any, place: Source) -> None:
        registry, table = place.to("attribute", "registry"), place.to("overloads")
        self._facts.note(registry, "length", function.registry, Role.LIBRARY)
        self._facts.note(table, "bindings", table.read_from(function), Role.LIBRARY)
        for index, overload in enumerate(function.registry.values()):
            self._part(overload, registry.to("values", index + 1).to("item", index))

    def _inside(self, function: FunctionType, place: Source, shared: list[bool]) -> None:
        code = function.__code__
        rebound = bytecode.own_uses(code).rebound
        for index, (name, value) in enumerate(closure_of(function).items()):
            is_variable = name in rebound or (shared[index] and name != "__class__")
            cell = place.to("cell" if is_variable else "constant cell", (index, name))
            if self._part(value, cell) and is_variable and not self.is_cache(value):
                self._facts.note(cell, _check_for(value), value, Role.LIBRARY)
        defaults = {"__defaults__": dict(enumerate(function.__defaults__ or ()))}
        for name, values in (defaults | {"__kwdefaults__": function.__kwdefaults__ or {}}).items():
            for key, value in values.items():
                self._part(value, place.to("attribute", name).to("item", key))
        for name in vars(function).keys() - WRAPPER_BOOKKEEPING - {"__wrapped__"}:
            member = functools.partial(self._member, place, name, vars(function)[name])
            self._worklist.when([name], member)

    def _part(self, value: object, place: Source, code: CodeType | None = None) -> bool:
        """Returns whether it is fixed, and else follows it as state."""
        if not (is_fixed := self._is_fixed(value, place)):
            self._definitions.follow(value, place, Role.LIBRARY, NO_CHAIN, code)
        return is_fixed

    def _class(self, cls: type) -> None:
        """Each member counts once some code names it. Python calls the special ones unnamed."""
        if not kinds.is_third_party(cls):
            return
        for base in (type(cls), *cls.__bases__):
            self.add(base)
        members: dict[str, Any] = {}
        for base in filter(kinds.is_third_party, reversed(cls.__mro__)):
            members |= kinds.namespace_of(base)
        own, owner = kinds.namespace_of(cls), _named_path(cls)
        for name in members.keys() - CLASS_BOOKKEEPING:
            # That an inherited one is not overridden counts too.
            member = functools.partial(self._member, owner, name, own.get(name, ABSENT))
            if not (name.startswith("__") and name.endswith("__")):
                self._worklist.when([name], member)
            elif hasattr(type(members[name]), "__get__"):
                self._worklist.now(member)

    def _member(self, owner: Source, name: str, value: object) -> None:
        step = "hooked" if name in HOOKED else "name"
        if value is ABSENT or self._part(value, owner.to("namespace").to(step, name)):
            self._bound[owner].setdefault(name, value)

    def finish(self) -> None:
        """Notes the bindings so far. One that has changed meanwhile gets a fact of its own."""
        while self._bound:
            owner, values = self._bound.popitem()
            namespace = dict_of(owner.read(()))
            for name, old in [*values.items()]:
                if not is_same(old, kinds.unhooked(namespace.get(name, ABSENT))):
                    place = member_path(owner, name)
                    self._facts.note(place, _check_for(values.pop(name)), old, Role.LIBRARY)
            place = owner.to("bindings", names := tuple(sorted(values)))
            self._facts.note(place, "bindings", Bindings(namespace, names), Role.LIBRARY)


def _is_anonymous(value: object) -> bool:
    return callable(value) and not (isinstance(value, type) or origins.library_name(value))


def _check_for(fixed: object) -> str:
    return "value" if fixed is ABSENT or is_frozen(fixed) else "binding"


def _dotted(site: Site) -> list[str]:
    attributes = itertools.takewhile(lambda step: step[0] == "attribute", site.chain.steps)
    return [site.name, *(name for _, name in attributes)]
