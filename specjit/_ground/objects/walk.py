"""The one walker over live objects. Its subclasses make the keys for memory and for disk."""

import collections
import contextlib
import contextvars
import copyreg
import dataclasses
import enum
import functools
import gc
import hashlib
import io
import os
import struct
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.errors import UnkeyableError
from specjit._ground.integrations import INTEGRATIONS
from specjit._ground.jax_api import context, jaxprs, stages
from specjit._ground.objects import kinds, tables
from specjit._ground.objects.children import (
    MAPPINGS,
    SEQUENCES,
    SETS,
    WRAPPERS,
    Children,
    children,
    closure_of,
)
from specjit._ground.python import bytecode

ABSENT_TOKEN = "absent"
# Python and its libraries keep these for bookkeeping, and some fill them in lazily.
CLASS_BOOKKEEPING = frozenset(
    """
    __abstractmethods__ __annotate_func__ __annotations__ __annotations_cache__ __dict__ __doc__
    __dataclass_params__ __firstlineno__ __module__ __orig_bases__ __parameters__ __signature__
    __slotnames__ __static_attributes__ __type_params__ __weakref__ _abc_impl _value2member_map_
    """.split()  # noqa: SIM905
).union(*(each.class_bookkeeping for each in INTEGRATIONS.values()))
WRAPPER_BOOKKEEPING = frozenset(functools.WRAPPER_ASSIGNMENTS) | {"__signature__"}
SINGLE_DISPATCH = getattr(functools.singledispatch(len), "__code__")  # noqa: B009
_SORT_KEY = type(functools.cmp_to_key(min))
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


def _native_fields(value: object) -> Iterator[tuple[str, object]]:
    """The plain public attributes of an extension's object, which its pickle may leave out."""
    for base in filter(kinds.is_native, type(value).__mro__):
        package = origins.package_of(base)
        if package in sys.stdlib_module_names or package in ("jax", "jaxlib", "numpy"):
            continue
        for name, member in vars(base).items():
            if name[0] != "_" and isinstance(member, (property, *_DESCRIPTORS[:2])):
                with contextlib.suppress(Exception):  # Then a trace cannot read it either.
                    if type(field := member.__get__(value)) in kinds.ATOMS:
                        yield name, field


class Walk:
    """Turns objects into a flat list of tokens that are equal only if the objects' values are.

    Classes are *definitions*: they wait in a queue, so that a long chain of them
    does not count as deep nesting and each can be keyed under its own name.
    """

    MAX_DEPTH = 100
    MAX_ITEMS = 100_000
    MAX_BYTES = 4 << 30
    TABLE_ITEMS: float = 32
    """From this length, the plain data in a container is keyed in bulk, and does not count."""
    SERIAL_NUMBERS: Mapping[tuple[str, str], str] = dict(
        entry for each in INTEGRATIONS.values() for entry in each.serial_numbers.items()
    )
    """These only tell objects apart, so a walk numbers them afresh."""

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.objects: list[object] = []
        """Everything met that has an identity, in a reproducible order."""
        self.tables: list[tuple[Any, ...]] = []
        """What was keyed in bulk."""
        self.codes: list[CodeType] = []
        """The user's code that was reached."""
        self.has_tracer = False
        self.in_code = 0
        """Above zero for what a function or class refers to, as opposed to a value given."""
        self.in_library = False
        """Whether the nearest function on the way here is a library's."""
        self.path: list[Any] = []
        self.part = ""
        self._seen: dict[int, tuple[str, int]] = {}
        self._part_start = 0
        self._queue: collections.deque[tuple[str, Callable[[], None]]] = collections.deque()
        self._queued: set[tuple[int, str]] = set()
        self._namesakes: dict[str, dict[int, int]] = collections.defaultdict(dict)
        self._ids: dict[int, int] = {}
        self._items = self._bytes = 0

    # ---- What subclasses decide ----

    def by_identity(self, value: object, name: str | None = None) -> None:
        """Key an object that has no value apart from itself. `name` is its name in a library."""
        raise NotImplementedError

    def opaque(self, value: object) -> None:
        """Key, or refuse, an object whose state cannot be read."""
        raise NotImplementedError

    def device_array(self, value: object) -> None:
        raise NotImplementedError

    def jax_value(self, value: object) -> None:
        raise NotImplementedError

    def array_data(self, value: np.ndarray) -> None:
        data = np.ndarray.tobytes(value)
        self.tokens.append(data if len(data) <= 256 else hashlib.sha256(data).digest())

    def class_attribute(self, name: str, value: object) -> None:
        self.tokens.append(name)
        self.visit(value, f".{name}")

    def library_class(self, cls: type, name: str) -> None:
        self.by_identity(cls, name)

    def binding(self, value: object, name: str, rebound: bool) -> None:
        """Key a global or a closure variable. `rebound` if the code assigns it."""
        self.visit(value, name)

    def members(self, value: Any) -> Iterable[Any]:
        """A set's members in the order to key them."""
        return value  # type: ignore[no-any-return]

    def module(self, module: ModuleType) -> None:
        self.by_identity(module, module.__name__)

    def names_used(self, function: FunctionType) -> None:
        """Key the globals that a function of the user's names."""

    def goes_by_name(self, value: object) -> bool:
        return kinds.is_library_definition(value)

    def is_written_by_user(self, function: FunctionType) -> bool:
        return not origins.is_library_function(function)

    # ---- The walk ----

    @property
    def parts_inside(self) -> list[object]:
        """The `objects`, and the containers in `tables`, which are slow to list."""
        return [*self.objects, *(each for t in self.tables for each in tables.containers_in(t))]

    def begin(self, part: str) -> None:
        self.part, self._part_start, self.path = part, len(self.objects), [part]

    def finish(self) -> None:
        """Walk the definitions that the values so far refer to."""
        self.in_code += 1
        while self._queue:
            part, walk_definition = self._queue.popleft()
            self.begin(part)
            walk_definition()
        self.in_code -= 1

    def where(self) -> str:
        steps = [step if isinstance(step, str) else f"[{step[0]!r}]" for step in self.path]
        return "".join(steps if len(steps) < 10 else [*steps[:6], "..."])

    def refuse(self, problem: str) -> None:
        raise UnkeyableError(f"{self.where()} {problem}")

    def visit(self, value: Any, step: object = "") -> None:
        """Key `value`. `step` leads to it from its parent: `".name"`, or `(index,)`."""
        self._items += 1
        cls = type(value)
        if cls in kinds.EXACT and self._items <= self.MAX_ITEMS:
            self.tokens += cls, value
            return
        self.path.append(step)
        if self._items > self.MAX_ITEMS:
            self.refuse(f"has more than {self.MAX_ITEMS:,} items")
        if len(self.path) > self.MAX_DEPTH + 2:
            self.refuse(f"is nested more than {self.MAX_DEPTH} levels deep")
        if cls is float:  # Its bits tell -0.0 from 0.0, and make a NaN equal to itself.
            self.tokens += cls, struct.pack("d", value)
        elif cls is tuple:
            self.sequence(value)
        elif (first := self._seen.get(id(value))) is not None:
            self.tokens += "same as", first
        else:
            self._other(value, cls)
        self.path.pop()

    def remember(self, value: object) -> None:
        self._seen[id(value)] = self.part, len(self.objects) - self._part_start
        self.objects.append(value)

    def sequence(self, items: Iterable[object]) -> None:
        self.tokens.append("(")
        if len(items := tuple(items)) >= self.TABLE_ITEMS and (parts := tables.split(items)):
            self.tables.append(items)
            self.tokens.append(parts[0])
            items = parts[1]
        for index, item in enumerate(items):
            self.visit(item, (index,))
        self.tokens.append(")")

    def mapping(self, keys: Collection[object], items: Collection[object]) -> None:
        self.tokens.append("{")
        if len(keys) >= self.TABLE_ITEMS:
            self.sequence(keys)
            self.sequence(items)
        else:
            for key, item in tuple(zip(keys, items, strict=False)):
                self.visit(key)
                self.visit(item, (key if type(key) in kinds.ATOMS else type(key).__name__,))
        self.tokens.append("}")

    def attributes(self, attributes: Mapping[str, object]) -> None:
        skipped = WRAPPER_BOOKKEEPING if "__wrapped__" in attributes else ()
        for name, item in tuple(attributes.items()):
            if name not in skipped:
                self.tokens.append(name)
                self.visit(item, f".{name}")
        self.tokens.append(";")

    def host_array(self, value: Any) -> None:
        self.tokens += repr(value.dtype), value.shape, value.flags.fnc
        if value.dtype.hasobject or value.dtype.kind == "T":
            self.sequence(value.flat)
            return
        self._bytes += tables.bytes_to_compare(value)
        if self._bytes > self.MAX_BYTES:
            self.refuse(f"holds more than {self.MAX_BYTES >> 30} GiB of writable NumPy data")
        self.array_data(value)

    def _other(self, value: Any, cls: type) -> None:
        if cls is complex:
            self.tokens += cls, struct.pack("dd", value.real, value.imag)
        elif cls in (range, slice):
            self.tokens.append(cls)
            self.sequence((value.start, value.stop, value.step))
        elif issubclass(cls, np.generic):
            self.tokens.append(cls)
            self.host_array(np.array(value))
        elif issubclass(cls, np.dtype):
            self.tokens += "dtype", repr(value)
        elif issubclass(cls, jax.core.Tracer):
            self.has_tracer |= context.is_live(value)
            self.opaque(value)
        elif issubclass(cls, kinds.JAX_VALUES):
            self.jax_value(value)
        elif cls is jax.tree_util.PyTreeDef:
            self.tree(value)
        elif jaxprs.is_jaxpr(value):
            self.tokens.append("jaxpr")
            self.sequence(jaxprs.structure(value))
        elif issubclass(cls, type):
            self.visit_class(value)
        elif issubclass(cls, ModuleType):
            self.module(value)
        elif cls is CodeType:
            self.tokens.append(bytecode.essence(value))
        else:
            self.remember(value)
            self.compound(value, cls)

    def compound(self, value: Any, cls: type) -> None:
        """Key an object that has an identity, the first time that it is met."""
        if cls is list:
            self.tokens.append(cls)
            self.sequence(value)
        elif cls in MAPPINGS:
            self.mapping(value.keys(), value.values())
        elif self.goes_by_name(value):
            self.by_identity(value, origins.library_name(value))
        elif cls is FunctionType and value.__code__ is SINGLE_DISPATCH:
            # Not its closure, which holds a cache.
            self.mapping(value.registry.keys(), value.registry.values())
        elif cls is FunctionType and origins.checks_types(value):
            self.sequence([value.__wrapped__, repr(value.__annotations__)])
        elif cls is FunctionType:
            self.function(value)
        elif isinstance(value, jax.Array):
            self.device_array(value)
        elif issubclass(cls, kinds.Wrapper):
            self.sequence(value.keyed_parts())
        elif kinds.is_inert(value) and (self.in_code or len(self.path) > 2):
            self.by_identity(value, cls.__name__)
        elif (parts := self.parts_of(value, inside := children(value))) is not None:
            self.tokens.append(cls.__name__)
            self.sequence(parts)
        else:
            self.instance(value, inside)

    def parts_of(self, value: Any, inside: Children) -> tuple[object, ...] | None:
        """All that counts of an object whose class and attributes say too much or too little."""
        cls = type(value)
        if (cls in WRAPPERS and cls is not functools.partial) or cls is kinds.LRU_CACHED:
            return tuple(inside.fields.values())
        if inside.targets:
            return tuple(
                ABSENT_TOKEN if it is kinds.ABSENT else it for it in inside.targets.values()
            )
        if cls in (types.BuiltinFunctionType, types.MethodWrapperType):
            owner = value.__self__
            if kinds.is_function_record(owner):
                return value.__module__, value.__name__
            return value.__qualname__, owner.__name__ if isinstance(owner, ModuleType) else owner
        if cls in _DESCRIPTORS:
            return (value.__qualname__,)
        if cls is _SORT_KEY:
            return tuple(gc.get_referents(value))
        if cls is dataclasses.Field:
            return value.name, value.default, value.default_factory, value.metadata
        if (options := stages.jit_options(value)) is not None:
            return value.__wrapped__, options
        if issubclass(cls, threading.local):
            return cls, kinds.instance_dict(value)
        if cls is contextvars.Context:
            return tuple((variable.name, item) for variable, item in value.items())
        if summarize := kinds.layout(cls).summarize:
            return summarize(value)
        if issubclass(cls, os.PathLike) and origins.module_of(cls).startswith("pathlib"):
            return (os.fspath(value),)
        if cls.__name__ in ("dict_keys", "dict_values", "dict_items"):
            return tuple(value)
        if origins.module_of(cls) == "typing" or cls in (types.GenericAlias, types.UnionType):
            return repr(value), getattr(value, "__args__", ())
        return None

    def tree(self, tree: Any) -> None:
        pending = [tree]
        while pending:
            node = pending.pop()
            children = node.children()
            self.tokens += "node", len(children)
            self.visit(node.node_data())
            pending += children

    def instance(self, value: Any, inside: Children) -> None:
        self.visit_class(cls := type(value))
        base, attributes = kinds.native_base(cls), inside.attributes
        if issubclass(cls, enum.Enum):
            public = {name: item for name, item in attributes.items() if name[0] != "_"}
            attributes = {"name": value.name, "value": value.value, **public}
        elif cls is np.ma.MaskedArray:  # Merely using one fills in some of its attributes.
            self.host_array(value.data)
            self.host_array(np.ma.getmaskarray(value))
            self.visit(np.ma.array(value, copy=False, subok=False).fill_value)
            attributes = {"hardmask": value.hardmask}
        elif cls is np.memmap:  # Its attributes describe the file.
            self.host_array(value.view(np.ndarray))
            attributes = {}
        elif base is object:
            if not attributes and kinds.is_sentinel(value):
                self.by_identity(value)
            elif isinstance(value, context.TraceMarker):
                attributes = {}
            elif name := self.SERIAL_NUMBERS.get((origins.module_of(cls), cls.__name__)):
                attributes = {name: self._ids.setdefault(attributes[name], len(self._ids))}
        else:
            self._native_state(value, base, inside)
        self.attributes(attributes)

    def _native_state(self, value: Any, base: Any, inside: Children) -> None:
        if base in SEQUENCES:
            self.sequence(inside.items)
            self.visit(getattr(value, "maxlen", None))
        elif issubclass(base, dict):
            self.mapping(inside.keys, inside.items)
            self.visit(inside.fields.get("default_factory"))
        elif base in SETS:
            self.sequence(self.members(value))
        elif base in (int, float, complex, str, bytes):
            self.visit(base.__getnewargs__(value))
        elif base is np.ndarray:
            self.host_array(value if type(value) is np.ndarray else value.view(np.ndarray))
        elif base in (functools.partial, property):
            self.attributes(inside.fields)
        elif base is np.ufunc and hasattr(np, value.__name__):
            self.by_identity(value, value.__name__)
        elif base is not types.SimpleNamespace:
            self._pickled_state(value)

    def _pickled_state(self, value: object) -> None:
        if kinds.is_native_routine(value):
            module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
            self.by_identity(value, f"{module}.{name}")
            return
        if isinstance(value, Iterator | io.IOBase):  # Once used, these cannot be put back.
            self.opaque(value)
            return
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            self.opaque(value)
            return
        if isinstance(reduced, str):
            self.by_identity(value, reduced)
        elif type(reduced[0]) is functools.partial:  # It says how this was made, not how it is now.
            self.opaque(value)
        else:
            self.sequence([*reduced[1:3], *(tuple(items or ()) for items in reduced[3:5])])
            self.attributes(dict(_native_fields(value)))

    def visit_class(self, cls: type) -> None:
        name = origins.library_name(cls)
        if name or kinds.is_native(cls):
            self.library_class(cls, name or f"{origins.module_of(cls)}.{cls.__qualname__}")
            return
        name = f"{origins.module_of(cls)}.{cls.__qualname__}"
        namesakes = self._namesakes[name]  # The classes from one factory share a name.
        if number := namesakes.setdefault(id(cls), len(namesakes)):
            name += f" #{number + 1}"
        self.by_identity(cls, name)
        self.define((id(cls), ""), name, lambda: self._class_body(cls))

    def _class_body(self, cls: type) -> None:
        self.remember(cls)
        self.tokens.append(cls.__name__)
        for base in (type(cls), *cls.__bases__):
            self.visit_class(base)
        for name, value in kinds.namespace_of(cls).items():
            if name not in CLASS_BOOKKEEPING:
                self.class_attribute(name, value)
        self.class_attribute("__pytree__", kinds.pytree_rules(cls))

    def define(self, key: tuple[int, str], name: str, walk: Callable[[], None]) -> None:
        if key not in self._queued:
            self._queued.add(key)
            self._queue.append((name, walk))

    def function(self, function: FunctionType) -> None:
        code, from_library = function.__code__, not self.is_written_by_user(function)
        uses = () if from_library else bytecode.all_uses(code)
        rebound = {name for _, use in uses for name in use.rebound}
        self.in_code += 1
        was_in_library, self.in_library = self.in_library, from_library
        self.tokens += bytecode.essence(code), function.__name__
        self.visit(function.__defaults__, ".__defaults__")
        self.attributes(function.__kwdefaults__ or {})
        self.attributes(vars(function))
        cells = function.__closure__ or ()
        for cell, (name, held) in zip(cells, closure_of(function).items(), strict=True):
            self.objects.append(cell)
            self.binding(
                ABSENT_TOKEN if held is kinds.ABSENT else held, f" -> {name}", name in rebound
            )
        if from_library:
            self.tokens.append(function.__globals__.get("__name__"))
        else:
            self.codes += (inner for inner, _ in uses)
            self.names_used(function)
        self.in_code -= 1
        self.in_library = was_in_library
