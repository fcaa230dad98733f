"""The keys of the signature file. They follow code and the constants that it names."""

import contextvars
import enum
import functools
import importlib
import importlib.util
import math
import operator
import sys
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.objects import kinds
from specjit._ground.objects.children import Children, children
from specjit._ground.objects.fingerprint import Fingerprint, digest
from specjit._ground.objects.walk import ABSENT_TOKEN, Walk
from specjit._ground.python import bytecode
from specjit._ground.signatures.signature import Call, Literal

_REFLECTION = frozenset(
    {"getattr", "hasattr", "dir", "vars", "__dict__", "attrgetter", "format", "getmembers"}
)
_SETTINGS = kinds.ATOMS | {tuple}


class _Portable(Fingerprint):
    """Follows code and the constants that it names, and ignores the data that programs change.

    Its digests are a stored format. So unlike other walks it keeps serial numbers, and leaves out a
    cell's contents, a context variable's default and the state of a subclass of `property`.
    """

    SERIAL_NUMBERS = MappingProxyType({})
    TABLE_ITEMS = math.inf
    MAX_BYTES = 1 << 30

    def __init__(self) -> None:
        super().__init__()
        self._searched: dict[int, object] = {}
        self._written: list[CodeType] = []
        """The `codes` that belong to a module, unlike those that libraries generate."""
        self._loose_modules: dict[int, ModuleType] = {}
        self._passed_modules: set[int] = set()
        """The loose modules that are held as values, where unseen code may read them."""
        self._has_getter = False

    def add_arguments(self, call: Call) -> None:
        signature = call.signature
        for name, value in zip(call.parameters.static_names, call.statics, strict=True):
            self.add(f"the argument {name}", value)
        kinds_and_leaves = zip(signature.leaves, call.leaves, strict=True)
        for name, tree in zip(
            call.parameters.dynamic_names, signature.tree.children(), strict=True
        ):
            self.add(f"the argument {name}", tree)
            for _, (kind, leaf) in zip(range(tree.num_leaves), kinds_and_leaves, strict=False):
                if type(kind) is Literal:
                    self.visit(leaf)
                else:
                    self.tokens.append(repr(kind))
        self.tokens += signature.aliases, signature.level.name

    def members(self, value: Any) -> Iterable[Any]:
        if all(type(member) in kinds.NUMBERS for member in value):
            return value  # type: ignore[no-any-return]
        return sorted(value, key=functools.partial(portable_key, "member"))

    def finish(self) -> None:
        while True:
            Walk.finish(self)
            self.in_code += 1
            for module in tuple(self._loose_modules.values()):
                self._loose_module(module)
            self.in_code -= 1
            if not self._queue:
                break
        self.begin("")

    def module(self, module: ModuleType) -> None:
        super().module(module)
        self._loose_modules[id(module)] = module
        self._passed_modules.add(id(module))

    def instance(self, value: object, inside: Children) -> None:
        self._has_getter |= type(value) in (operator.attrgetter, operator.methodcaller)
        super().instance(
            value, inside._replace(attributes={}) if type(value) is CellType else inside
        )

    def parts_of(self, value: Any, inside: Children) -> tuple[object, ...] | None:
        if type(value) is contextvars.ContextVar:
            return (value.get(ABSENT_TOKEN),)
        if issubclass(type(value), property):
            return value.fget, value.fset, value.fdel
        return super().parts_of(value, inside)

    def goes_by_name(self, value: object) -> bool:
        return _is_named(value)

    def is_written_by_user(self, function: FunctionType) -> bool:
        if not function.__code__.co_filename.startswith("<"):
            return super().is_written_by_user(function)
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        return module is None or not origins.is_library_module(module)

    def names_used(self, function: FunctionType) -> None:
        uses, namespace = bytecode.all_uses(function.__code__), function.__globals__
        rebound = {name for _, use in uses for name in use.rebound}
        for inner, use in uses:
            if namespace.get("__name__") in sys.modules:
                self._written.append(inner)
            for chain in use.chains:
                self._chain(namespace, chain, chain[0] in rebound)
            for statement in use.imports:
                self._import(statement, namespace)

    def _chain(self, namespace: dict[str, Any], chain: bytecode.Chain, rebound: bool) -> None:
        """Follow `module.module.name` to the thing that the code means by it."""
        name, *rest = chain
        if name not in namespace and not rebound and hasattr(sys.modules["builtins"], name):
            namespace = vars(sys.modules["builtins"])
        value = namespace.get(name, ABSENT_TOKEN)
        in_library = namespace.get("__name__") == "builtins"
        while rest and issubclass(type(value), ModuleType):
            if rest[0] in ("__dict__", "__getattribute__"):
                break  # The module itself is keyed, as one that is passed around.
            module, name = value, rest.pop(0)
            namespace, in_library = vars(module), origins.is_library_module(module)
            value = namespace.get(name, ABSENT_TOKEN)
            if value is ABSENT_TOKEN and "__getattr__" in namespace:
                self._global(namespace, "__getattr__", in_library)
                value = getattr(module, name, ABSENT_TOKEN) if in_library else value
        self._global(namespace, name, in_library, rebound)
        if rest and isinstance(value, type) and origins.library_name(value):
            self.tokens.append(f"{name}.{rest[0]}")

    def _global(
        self, namespace: dict[str, Any], name: str, in_library: bool, rebound: bool = False
    ) -> None:
        full_name = f"{namespace.get('__name__')}.{name}"
        value = namespace.get(name, ABSENT_TOKEN)
        if in_library or _is_named(value):  # The second is `from library import name`.
            self.tokens.append(full_name if in_library else name)
        else:
            self.tokens.append(full_name)
            self.define((id(namespace), name), full_name, lambda: self.binding(value, "", rebound))

    def _import(self, statement: bytecode.Import, namespace: dict[str, Any]) -> None:
        for module_name in statement.module_names(namespace):
            if (module := _import_user_module(module_name)) is not None:
                self._loose_modules[id(module)] = module

    def _loose_module(self, module: ModuleType) -> None:
        """Key a module that is passed around: any attribute that some code names may be read."""
        namespace, in_library = vars(module), origins.is_library_module(module)
        named = {name for code in self.codes for name in code.co_names}
        reflective = not named.isdisjoint(_REFLECTION)
        if in_library:
            reflective = any("getattr" in code.co_names for code in self._written)
        for name, value in sorted(namespace.items(), key=lambda item: item[0]):
            if in_library:  # Its functions, and whatever has been put in their place.
                may_be_read = reflective and (type(value) is FunctionType or _is_named(value))
            else:
                is_setting = type(value) in _SETTINGS and id(module) in self._passed_modules
                may_be_read = reflective or self._has_getter or is_setting or not self.codes
            if name in named or (may_be_read and not name.startswith("__")):
                walk = functools.partial(self._global, namespace, name, in_library)
                self.define((id(module), name), f"{module.__name__}.{name}", walk)

    def opaque(self, value: object) -> None:
        self.tokens.append(type(value).__name__)

    def binding(self, value: object, name: str, rebound: bool) -> None:
        self._helpers_in(value) if rebound else self.visit(value, name)

    def class_attribute(self, name: str, value: object) -> None:
        self.binding(value, f".{name}", rebound=not name.isupper())

    def visit(self, value: object, step: object = "") -> None:
        fixed = (tuple, frozenset, type, enum.Enum, CodeType, FunctionType, ModuleType)
        if not self.in_code or type(value) in kinds.ATOMS or issubclass(type(value), fixed):
            super().visit(value, step)
        elif isinstance(value, jax.Array | np.ndarray):
            self.tokens += value.shape, str(value.dtype)
        else:
            self._helpers_in(value)

    def _helpers_in(self, value: object, depth: int = 0) -> None:
        cls = type(value)
        if cls in kinds.ATOMS or id(value) in self._searched or depth > 8:
            return
        self._searched[id(value)] = value
        if origins.library_name(value) or kinds.is_inert(value) or isinstance(value, jax.Array):
            return
        if cls is FunctionType or issubclass(cls, type | ModuleType):
            super().visit(value)
            return
        for child in self._children(value, cls):
            self._helpers_in(child, depth + 1)

    def _children(self, value: object, cls: type) -> Iterable[object]:
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return tuple(items) if len(value) <= 1000 else ()
        if isinstance(value, kinds.Wrapper):
            return value.keyed_parts()
        inside = children(value)
        if isinstance(value, functools.partial):
            return inside.fields.values()
        if (parts := self.parts_of(value, inside)) is not None:
            return parts
        return () if kinds.is_native(cls) else (cls, *inside.attributes.values())


def _portable(add_roots: Callable[[_Portable], None]) -> str:
    walk = _Portable()
    try:
        add_roots(walk)
        walk.finish()
    except Exception:  # A record that goes stale costs only speed, so any key beats none.
        walk.begin("")
    return digest(sorted(walk.parts.items()))


def portable_key(name: str, value: object) -> str:
    return _portable(lambda walk: walk.add(name, value))


def portable_code_key(function: object) -> str:
    def add_roots(walk: _Portable) -> None:
        walk.in_code += 1
        walk.add("function", (function, jax.__version__))

    return _portable(add_roots)


def portable_call_key(call: Call) -> str:
    return _portable(lambda walk: walk.add_arguments(call))


def _is_named(value: object) -> bool:
    return callable(value) and origins.library_name(value) is not None


def _import_user_module(name: str) -> Any:
    """Import now what a function would import when it runs, unless that is a library."""
    parent, _, last = name.rpartition(".")
    if name not in sys.modules and (not parent or _import_user_module(parent)):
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
