"""The user's functions and classes, whose parts count only once the trace gets to them."""

import builtins
import enum
import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Set
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.facts import hazards, undoing
from specjit._ground.facts.checks import HOOKED
from specjit._ground.facts.facts import Role
from specjit._ground.facts.reads import (
    CUSTOM_RULES,
    REFLECTION,
    SMALL_ITEMS,
    Reads,
    WatchedObject,
    shows_order,
)
from specjit._ground.facts.sites import NO_CHAIN, Chain, Site, Use, distinct_sites, outer_variables
from specjit._ground.facts.sources import Source, contents, contents_path, group, member_path
from specjit._ground.integrations import for_class
from specjit._ground.objects import kinds
from specjit._ground.objects.children import CONTAINERS, children, closure_of
from specjit._ground.objects.kinds import ABSENT, is_users_class
from specjit._ground.objects.literals import is_frozen
from specjit._ground.objects.walk import CLASS_BOOKKEEPING

_BUILTINS = Source(None, "module", "builtins")
_ARRAY_OUTLINE = frozenset({"shape", "dtype", "ndim", "size"})
_ASSIGNMENTS = [(("attribute", name),) for name in ("__setitem__", "update", "add")]
_PURE_METHODS = frozenset({"get", "items", "keys", "values", "copy", "index", "count", "T"})


def _has_users_attributes(function: object) -> bool:
    return origins.is_users_function(function) or issubclass(type(function), kinds.Wrapper)


def _called_by(value: Any) -> Iterable[object]:
    """What calling `value`, or a function that closes over it, may go on to call."""
    cls = type(value)
    if cls is FunctionType:
        return closure_of(value).values()
    is_callable = not issubclass(cls, type) and (callable(value) or hasattr(cls, "__get__"))
    if not (is_callable or issubclass(cls, CONTAINERS)):
        return ()
    inside = children(value)
    held = [*itertools.islice(inside.items, SMALL_ITEMS), *inside.fields.values()]
    if is_callable and is_users_class(cls):
        held += (m for base in filter(is_users_class, cls.__mro__) for m in vars(base).values())
    elif is_callable:  # Libraries' own wrappers borrow these names, and may compute their values.
        names = "__func__", "__self__", "fget", "fset", "func", "fun", "__wrapped__"
        known = (name for name in names if name in inside.attributes or hasattr(cls, name))
        held += (getattr(value, name, None) for name in known)  # A mock would make up any other.
    return held


def codes_behind(value: object) -> Iterator[int]:
    """The ids of the user's code that calling `value` may start with."""
    pending = [] if isinstance(value, tuple | list | dict) else [value]
    seen: dict[int, object] = {}
    while pending and len(seen) < SMALL_ITEMS:
        if id(part := pending.pop()) not in seen:
            seen[id(part)] = part
            if origins.is_users_function(part):
                yield id(part.__code__)
            else:
                pending += _called_by(part)


class Definitions:
    def __init__(self, reads: Reads) -> None:
        self._facts, self._worklist = reads.facts, reads.worklist
        self._reads, self._journal, self._audit = reads, reads.journal, reads.audit
        weak = weakref.proxy(self)  # So that there is no cycle.
        reads.on_function = functools.partial(Definitions.add_function, weak)
        reads.on_class = functools.partial(Definitions.add_class, weak)
        self.known: dict[int, CodeType] = {}
        """The code of the functions that have a path, and all that is written inside it."""
        self._classes: dict[int, Source] = {}
        self.executed: set[tuple[int, Site]] = set()
        """By the id of their code, the sites that are known to run, and not just supposed to."""

    # ---- Functions ----

    def add_function(self, function: FunctionType, source: Source, role: Role) -> None:
        code = function.__code__
        if origins.is_library_function(function):
            expose = functools.partial(self._library_closure, function, source, role)
            # The start of their own code is not reported.
            is_unseen = origins.is_machinery(file := code.co_filename) or origins.is_stdlib(file)
            self._worklist.now(expose) if is_unseen else self._worklist.when([id(code)], expose)
            return
        role = max(role, Role.AMBIENT)
        for index, cell in enumerate(function.__closure__ or ()):
            self._facts.place(cell, source.to("closure", index))
        for number, (inner, visible) in outer_variables(code).items():
            self.known[number] = inner
            waits = functools.partial(self._await_sites, function, source, role, inner, visible)
            self._worklist.when([number], waits)
        # A memoized function's results come from calls that this trace does not see.
        self._worklist.when([("memoized", id(code))], functools.partial(self.assume_run, code))

    def assume_run(self, code: CodeType) -> None:
        for number, (inner, _) in outer_variables(code).items():
            self._worklist.fire([number, *((number, site) for site in distinct_sites(inner))])

    def _library_closure(self, function: FunctionType, source: Source, role: Role) -> None:
        if role is not Role.LIBRARY:
            self._journal.save_scratch(function)
        is_stdlib = origins.is_stdlib(function.__code__.co_filename)
        for index, (name, value) in enumerate(closure_of(function).items()):
            is_own = is_stdlib and type(value) is set  # As that of the `repr` calls under way.
            place = source.to("cell", (index, name))
            iterates = shows_order(value, function.__globals__.get("__name__"))
            self._reads.expose(value, place, Role.LIBRARY if is_own else role, iterates)

    def _await_sites(
        self, function: FunctionType, source: Source, role: Role, code: CodeType, cells: Set[str]
    ) -> None:
        for site in distinct_sites(code):
            if site.kind == "global":
                action = functools.partial(self._global_of, function, source, role, code, site)
            elif site.kind == "cell" and site.name in cells:
                action = functools.partial(self._cell, function, source, role, code, site)
            elif site.kind == "import" and self._worklist.assumes_everything:
                action = functools.partial(self.imported, function.__globals__, site)
            else:
                continue
            self._worklist.when([(id(code), site)], action)

    def _global_of(
        self, function: FunctionType, source: Source, role: Role, code: CodeType, site: Site
    ) -> None:
        namespace = function.__globals__
        module = namespace.get("__name__", "") if source.parent else ""
        place = source.to("globals", "" if module == "__main__" else str(module))
        self.read_global(namespace, self._facts.first_path(namespace, place), role, code, site)

    def read_global(
        self, namespace: dict[str, Any], source: Source, role: Role, code: CodeType, site: Site
    ) -> None:
        place, value = source.to("name", site.name), namespace.get(site.name, ABSENT)
        if site.chain == Chain((), Use.WRITE):
            self._journal.save_entry(namespace, source, site.name, place, role)
            if self._is_blind(namespace, site.name, role, (id(code), site) in self.executed):
                return
        elif value is ABSENT:
            self._audit.met(builtin := getattr(builtins, site.name, None), code)
            self._builtin(site.name)
            if builtin is globals:
                self._reads.expose_namespace(namespace, source, role)
        self.follow(value, place, role, site.chain, code, (id(code), site) in self.executed)

    def _builtin(self, name: str) -> None:
        """Programs replace `print`, and some keep their own globals there."""
        value, place = vars(builtins).get(name, ABSENT), member_path(_BUILTINS, name)
        is_ours = type(value) is FunctionType and origins.is_specjit(value.__code__.co_filename)
        if is_ours or (
            callable(value) and getattr(value, "__module__", None) in ("builtins", "io", "_io")
        ):
            self._facts.note(place, "stored binding", value)
        else:
            self._reads.expose(value, place, Role.AMBIENT)

    def _is_blind(self, holder: object, key: object, role: Role, is_executed: bool) -> bool:
        """Whether an assignment needs no fact about the old value, since the journal has it."""
        if is_blind := is_executed and role is not Role.LIBRARY and self._journal.has_epilogue:
            self._journal.blind[id(holder), key] = None
        return is_blind

    def _cell(
        self, function: FunctionType, source: Source, role: Role, code: CodeType, site: Site
    ) -> None:
        index = function.__code__.co_freevars.index(site.name)
        place, is_executed = (
            source.to("cell", (index, site.name)),
            (id(code), site) in self.executed,
        )
        if site.chain == Chain((), Use.WRITE):
            cell = (path := source.to("closure", index)).read_from(function)
            self._journal.claim_attribute(place, by_user=True)
            self._journal.save_attributes(cell, path, role, place)
            if self._is_blind(cell, "cell_contents", role, is_executed):
                return
        if site.name == "__class__":  # Only for `super()`.
            self.add_class(place.read_from(function), place, role, as_value=False)
        else:
            self.follow(place.read_from(function), place, role, site.chain, code, is_executed)

    def imported(self, namespace: dict[str, Any], site: Site) -> None:
        for name in site.name.module_names(namespace):
            if (module := sys.modules.get(name)) is not None:
                self._reads.expose(module, Source(None, "module", name), Role.AMBIENT)

    # ---- Chains ----

    def follow(
        self,
        value: object,
        source: Source,
        role: Role,
        chain: Chain,
        code: CodeType | None,
        is_executed: bool = False,
    ) -> None:
        """Go along `chain` as far as each step surely reads just one part."""
        if self._facts.skips(source, value):
            return
        writes = chain.use in (Use.WRITE, Use.UPDATE)
        for position, (step, key) in enumerate(chain.steps, 1):
            # A stack that already counts whole may by now hold what the trace has pushed.
            is_whole = role is Role.LIBRARY and self._reads.role_at(source) is not None
            is_whole &= not issubclass(type(value), type | ModuleType)
            if (
                chain.use is Use.APPEND
                and type(value) is defaultdict
                and step == "item"
                and key in value
                and not is_whole
            ):
                self._facts.note(source.to("type"), "identity", defaultdict, role)
                # Through a copy, in which looking for a key does not add it.
                source, value = contents_path(value, plain := contents(value), source), plain
            if is_whole or (part := self._narrow(value, source, role, step, key)) is None:
                if writes or (step == "attribute" and key not in _PURE_METHODS):
                    self._journal.claim(value, source, role is not Role.LIBRARY)
                break
            if writes and position == len(chain.steps):
                holder = value if step != "attribute" else kinds.instance_dict(value)
                path = source if step != "attribute" else source.to("namespace")
                self._journal.save_entry(holder, path, key, part[1], role)
                is_store = chain.use is Use.WRITE and type(holder) is dict and key in holder
                if self._is_blind(holder, key, role, is_store and is_executed):
                    return
            value, source, role = part
        else:
            if chain.use is Use.APPEND:
                self._facts.written.add(source)
                self._journal.claim(value, source, role is not Role.LIBRARY)
            if chain.use is Use.APPEND and self._reads.is_only_appended_to(value, source, role):
                return
            if chain.use is Use.LENGTH and type(value) in (list, tuple, dict, set, np.ndarray):
                self._facts.note(source.to("type"), "identity", type(value), role)
                self._facts.note(source, "size", value, role)
                self._facts.read.add(source)
                return
        self._reads.has_custom_rules |= any(value is each for each in CUSTOM_RULES)
        if any(value is each for each in hazards.MODULE_LOOKUPS):
            self._reads.watch_users_modules()
        is_assigned = chain.steps[-1:] in _ASSIGNMENTS
        is_written = is_assigned or writes or chain.use is Use.APPEND
        (self._facts.written if is_written else self._facts.read).add(source)
        iterates = not (is_assigned or chain.use in (Use.MEMBERSHIP, Use.LENGTH))
        is_type_test = chain.use is Use.TYPE_TEST and isinstance(value, type)
        if is_type_test and hazards.hazard_of(value):  # None of its native code runs.
            self._facts.note(source, "binding", value, role)
        else:
            self._audit.met(value, code, role is Role.LIBRARY)
            self._reads.expose(value, source, role, iterates)

    def _narrow(
        self, value: Any, source: Source, role: Role, step: str, key: Any
    ) -> tuple[object, Source, Role] | None:
        cls = type(value)
        if hazards.hazard_of(value) and value is not sys.modules:
            return None
        if step == "slice":
            if cls is not np.ndarray:
                return None
            place = source.to(step, key)
        elif step != "attribute":
            is_index = step == "item" and cls in (list, tuple) and type(key) is int
            if not (cls is dict or is_index):
                return None
            place = source.to("item", key)
        elif issubclass(cls, ModuleType):
            return self._module_attribute(value, source, role, key)
        elif issubclass(cls, type):
            return self._class_attribute(value, source, role, key)
        elif (
            (cls in (SimpleNamespace, threading.local) and not key.startswith("__"))
            or (_has_users_attributes(value) and key in vars(value) and key[0] != "_")
            or (key == "level" and kinds.is_inert(value))
            or (cls is np.ndarray and key in _ARRAY_OUTLINE)
            or (value is jax.config and key.startswith("jax_"))
        ):
            place = source.to("attribute", key)
        else:
            return None
        self._facts.note(source.to("type"), "identity", cls, role)
        return place.read_from(value), place, role

    def _module_attribute(
        self, module: ModuleType, source: Source, role: Role, name: str
    ) -> tuple[object, Source, Role] | None:
        namespace, in_library = kinds.instance_dict(module), origins.is_library_module(module)
        if name in namespace or not ("__getattr__" in namespace or hasattr(type(module), name)):
            place = member_path(source, name)
            value = namespace.get(name, ABSENT)
        elif in_library and not name.startswith("__"):
            value = (place := source.to("attribute", name)).read_from(module)
        else:
            return None
        self._facts.pass_through(source, module)
        return value, place, min(role, Role.AMBIENT) if in_library else role.inside_function

    def _class_attribute(
        self, cls: type, source: Source, role: Role, name: str
    ) -> tuple[object, Source, Role] | None:
        place = source.to("attribute", name)
        member = next((vars(b)[name] for b in cls.__mro__ if name in vars(b)), ABSENT)
        if issubclass(cls, enum.Enum) and name in cls.__members__:
            return cls[name], place, role
        if member is ABSENT or hasattr(type(member), "__get__"):
            if kinds.is_native(cls):
                self._audit.met(place.read_from(cls), None)
            return None
        if is_users_class(cls):
            self._journal.save_attributes(cls, source, role)
        return member, place, role

    # ---- Classes ----

    def add_class(self, cls: type, source: Source, role: Role, as_value: bool) -> None:
        """Unless it is there `as_value`, it is the type of an object that is watched."""
        if not isinstance(cls, type):
            return
        self._audit.met(cls, None, role is Role.LIBRARY)
        self._facts.note(source, "outline", cls, role)
        first = self._classes.setdefault(id(cls), source)
        if first != source and is_users_class(cls):
            self._facts.note(group(first, source), "stored aliases", [cls, cls])
        for base, place in self._bases(cls):
            if is_users_class(base):
                self._facts.place(base, place)
                if (id(base), role) not in self._worklist.happened:
                    self._worklist.fire([(id(base), role)])
                    self._class_body(base, place, role)
                if as_value and not issubclass(base, enum.Enum):
                    self._worklist.fire([("value", id(base))])
            else:
                self._reads.on_library(base)
        if as_value and issubclass(cls, enum.Enum) and is_users_class(cls):
            self._enum_members(cls, source, role)
        if is_users_class(type(cls)):
            self.add_class(type(cls), first.to("type"), role, as_value=False)
        else:
            self._reads.on_library(type(cls))

    def _enum_members(self, cls: type[enum.Enum], source: Source, role: Role) -> None:
        """The trace may look any of them up. Most hold nothing that could change."""
        for name, member in cls.__members__.items():
            if not is_frozen(member._value_) or any(key[0] != "_" for key in vars(member)):
                self._reads.expose(member, source.to("attribute", name), role)

    def _bases(self, cls: type) -> Iterator[tuple[type, Source]]:
        source = self._classes[id(cls)]
        for i, base in enumerate(cls.__mro__):
            yield base, self._classes.setdefault(id(base), source.to("base", (i, base.__name__)))

    def _class_body(self, cls: type, source: Source, role: Role) -> None:
        self._facts.note(source, "members", cls, role)
        self._journal.save_attributes(cls, source, role)
        for name, member in kinds.namespace_of(cls).items():
            is_special = name.startswith("__") and name.endswith("__")
            is_method = hasattr(type(member), "__get__")
            if name in CLASS_BOOKKEEPING or type(member) is MemberDescriptorType:
                continue
            if is_special and not (is_method or callable(member)):
                continue  # Its class's outline covers it.
            action = functools.partial(self._member, member, source, role, name)
            triggers: list[Hashable] = [*codes_behind(member), name, REFLECTION]
            if type(member) is FunctionType:
                inner = inspect.unwrap(member)
                is_generated = type(inner) is FunctionType and origins.is_generated(inner.__code__)
                triggers = [id(inner.__code__)] if is_generated else triggers
                triggers.append(id(member.__code__))
            elif is_special:  # Python calls it without naming it.
                self._worklist.now(action)
            self._worklist.when(triggers if is_method else [*triggers, ("value", id(cls))], action)
        for index, rule in enumerate(kinds.pytree_rules(cls)):
            place = source.to("rule", index)
            expose = functools.partial(self._reads.expose, rule, place, Role.AMBIENT)
            self._worklist.when(codes_behind(rule), expose)

    def _member(
        self, member: object, owner: Source, role: Role, name: str, chain: Chain = NO_CHAIN
    ) -> None:
        place = owner.to("namespace").to("hooked" if name in HOOKED else "name", name)
        is_code = type(member) in (FunctionType, staticmethod, classmethod, property)
        role = Role.AMBIENT if is_code or issubclass(type(member), kinds.Wrapper) else role
        self.follow(member, place, role, NO_CHAIN if is_code else chain, None)

    # ---- Attributes of watched objects ----

    def read_attribute(
        self, watched: WatchedObject, name: str, chain: Chain, code: CodeType | None
    ) -> None:
        is_executed = code is not None  # Only a hook knows the code.
        value, source, role = watched.value, watched.source, watched.role
        cls, attributes = type(value), kinds.instance_dict(value)
        place = member_path(source, name)
        if issubclass(cls, ModuleType):
            if name not in attributes and "__getattr__" in attributes:
                lookup = member_path(source, "__getattr__")
                self._reads.expose(attributes["__getattr__"], lookup, role)
            if origins.is_library_module(value):
                role = Role.AMBIENT if code else Role.LIBRARY
            self.follow(attributes.get(name, ABSENT), place, role, chain, code)
            return
        if name in for_class(cls).cache_attributes:
            return
        if (id(value), name) in self._journal.blind and chain.use is not Use.APPEND:
            self._facts.read.add(place)  # It finds what the trace itself has put there.
            return
        if id(cls) not in self._classes:
            self.add_class(cls, source.to("type"), role, as_value=False)
        owner, home = next(((b, s) for b, s in self._bases(cls) if name in vars(b)), (None, None))
        member = ABSENT if owner is None else kinds.unhooked(vars(owner)[name])
        if type(member) is MemberDescriptorType and not kinds.is_native(owner):  # type: ignore[arg-type]
            place = source.to("slot", name)
            self.follow(place.read_from(value), place, role, chain, code)
            return
        is_data_descriptor = hasattr(type(member), "__set__")
        if cls.__dictoffset__ and (name in attributes or not is_data_descriptor):
            if undoing.sorts_itself(value):
                self._journal.save_unsorted(value, source, role, name, is_executed)
            chain_here = NO_CHAIN if is_data_descriptor else chain
            self.follow(attributes.get(name, ABSENT), place, role, chain_here, code, is_executed)
        if owner and home and (is_data_descriptor or name not in attributes):
            is_method = hasattr(type(member), "__get__")
            is_special = name.startswith("__") and not is_method
            if not is_special and (
                is_users_class(owner) or not is_method or any(codes_behind(member))
            ):
                self._member(member, home, role, name, NO_CHAIN if is_method else chain)
