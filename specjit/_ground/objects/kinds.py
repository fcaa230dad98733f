"""Sorts objects into the kinds that keys treat alike."""

import contextlib
import ctypes
import enum
import functools
import gc
import io
import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.integrations import INTEGRATIONS, for_class
from specjit._ground.jax_api import trees


class Omitted:
    """Stands for an argument that was left at its default."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "OMITTED"


OMITTED = Omitted()


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


ABSENT: Any = _Absent()
"""What is found where there is nothing."""

EXACT = frozenset({bool, int, str, bytes, type(None), Omitted, type(...), type(NotImplemented)})
"""Types whose values nothing can tell apart once they are equal."""

ATOMS = EXACT | {float, complex, range}
NUMBERS = frozenset({int, float, complex})

JAX_VALUES = (
    jax.Device,
    jax.ShapeDtypeStruct,
    jax.sharding.AbstractMesh,
    jax.sharding.Mesh,
    jax.sharding.PartitionSpec,
    jax.sharding.Sharding,
)
IMMUTABLE = (enum.Enum, np.dtype, np.generic, np.ufunc, *JAX_VALUES)

INERT = (
    logging.Logger,
    logging.LoggerAdapter,
    logging.Handler,
)
"""Objects that programs hold and use without their state reaching a result."""
_LOCKS = threading.Condition, type(threading.Lock()), type(threading.RLock())

_NATIVE_ROUTINES = frozenset(
    """
    builtin_function_or_method builtin_method method_descriptor classmethod_descriptor
    wrapper_descriptor getset_descriptor member_descriptor _tuplegetter instancemethod
    cython_function_or_method fused_cython_function nb_func nb_method fortran
    """.split()  # noqa: SIM905
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Wrapper:
    """One of our callables. It is keyed by what it wraps, never by its caches."""

    __slots__ = ()

    def keyed_parts(self) -> tuple[object, ...]:
        raise NotImplementedError


def is_int(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_lock(value: object) -> bool:
    cls = type(value)
    return issubclass(cls, _LOCKS) or origins.module_of(cls) == "multiprocessing.synchronize"


def is_inert(value: object) -> bool:
    is_stream = value is sys.stdout or value is sys.stderr
    is_handle = type(value).__name__ == "_ThreadHandle"
    return is_stream or is_handle or is_lock(value) or isinstance(value, INERT)


def has_no_state_to_read(value: object) -> bool:
    """Of the objects whose state is hidden, whether a trace can learn nothing from it that changes.

    What JAX's own objects depend on is in the signature.
    """
    if isinstance(value, io.IOBase):
        return not (value.closed or value.readable())
    cls = type(value)
    is_jaxs = origins.package_of(cls) in ("jax", "jaxlib")
    return is_jaxs or cls.__name__ == "PyCapsule" or is_native_routine(value)


def is_native_routine(value: object) -> bool:
    """Whether it is a function or descriptor written in C, and bound to no object."""
    if type(value).__name__ not in _NATIVE_ROUTINES:
        return False
    owner = getattr(value, "__self__", None)
    return is_function_record(owner) or isinstance(owner, types.ModuleType | type | None)


def is_function_record(owner: object) -> bool:
    """Whether it is what pybind11 binds each of its functions to."""
    return type(owner).__name__.startswith(("PyCapsule", "pybind11_detail"))


def is_routine(value: object) -> bool:
    return type(value).__name__ in _NATIVE_ROUTINES | {"function", "method"}


def is_native(cls: type) -> bool:
    """Whether `cls` itself is written in C, so that its state is not in attributes."""
    flags = cls.__flags__
    constructor = vars(cls).get("__new__")
    return (
        not flags & _HEAP_TYPE
        or bool(flags & _IMMUTABLE_TYPE)
        or isinstance(constructor, types.BuiltinFunctionType)
    )


class Layout(NamedTuple):
    """It has positions in the MRO, since holding the classes would keep them alive."""

    native_base: int
    slots: tuple[tuple[int, str], ...]
    hides_its_dict: bool
    """Whether its instances have a dict that `__dict__` does not give, as TypeVar's do."""
    summarize: Callable[[Any], tuple[object, ...]] | None


_layouts = weakref.WeakKeyDictionary[type, Layout]()


def layout(cls: type) -> Layout:
    if (found := _layouts.get(cls)) is None:
        native = next(i for i, base in enumerate(cls.__mro__) if is_native(base))
        slots = tuple(
            (i, name)
            for i, base in enumerate(cls.__mro__)
            if not is_native(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        )
        slots = ((0, "cell_contents"),) if cls is types.CellType else slots
        shown = next((vars(b)["__dict__"] for b in cls.__mro__ if "__dict__" in vars(b)), None)
        is_plain = isinstance(shown, types.GetSetDescriptorType | types.MemberDescriptorType)
        is_hidden = bool(cls.__dictoffset__) and not is_plain
        found = _layouts[cls] = Layout(native, slots, is_hidden, for_class(cls).summarizer(cls))
    return found


def native_base(cls: type) -> type:
    """The nearest ancestor written in C: `object` for a plain class."""
    return cls.__mro__[layout(cls).native_base]


def slots_of(cls: type) -> Iterator[Any]:
    return (vars(cls.__mro__[position])[name] for position, name in layout(cls).slots)


_own_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def instance_dict(value: Any) -> dict[str, Any]:
    cls = type(value)
    if issubclass(cls, threading.local):  # `object` would find one that no thread uses.
        return threading.local.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    if not cls.__dictoffset__:
        return {}
    if layout(cls).hides_its_dict:
        return _own_dict(ctypes.py_object(value), None)  # type: ignore[no-any-return]
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def is_sentinel(value: object) -> bool:
    """Whether only its identity says anything."""
    cls: Any = type(value)
    return native_base(cls) is object and not attributes_of(value) and cls.__eq__ is object.__eq__


def mark_hook(hook: Any, replaced: object) -> None:
    """`hook` stands in a class for a while, in place of the member `replaced` or of none."""
    hook.specjit_replaces = ABSENT if replaced is None else replaced


def unhooked(member: object) -> object:
    is_function = type(member) is types.FunctionType
    return vars(member).get("specjit_replaces", member) if is_function else member


def reads_for_itself(cls: type) -> bool:
    getters = (unhooked(vars(base).get("__getattribute__")) for base in cls.__mro__)
    return any(type(getter) is types.FunctionType for getter in getters)


def namespace_of(owner: object) -> Mapping[str, object]:
    """The `__dict__` of an object, or that of a class as it is when no trace watches it."""
    if not issubclass(type(owner), type):
        return instance_dict(owner)
    members = ((name, unhooked(member)) for name, member in tuple(vars(owner).items()))
    return {name: member for name, member in members if member is not ABSENT}


def pytree_rules(cls: type) -> tuple[Any, ...]:
    """The same before the first instance of a class of the user's as after."""
    for integration in INTEGRATIONS.values():
        integration.register_class(cls)
    return trees.pytree_rules(cls)


def is_own_global(name: str) -> bool:
    """Whether a global is not one that Python or a notebook keeps."""
    is_history = name.lstrip("_i").isdigit() or not name.strip("_i")
    is_notebooks = name in ("In", "Out", "exit", "quit", "get_ipython", "_oh", "_ih", "_dh")
    return not (name.startswith("__") or is_notebooks or (is_history and name[0] == "_"))


def attributes_of(value: object) -> dict[str, Any]:
    """An object's own state, read without running any of its code."""
    attributes = dict(namespace_of(value))
    for slot in slots_of(type(value)):
        with contextlib.suppress(AttributeError, ValueError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes


def set_attribute(value: object, name: str, new: object) -> None:
    """The inverse of `attributes_of`. `ABSENT` deletes one."""
    if slot := next((slot for slot in slots_of(type(value)) if slot.__name__ == name), None):
        slot.__delete__(value) if new is ABSENT else slot.__set__(value, new)
    elif issubclass(type(value), type):
        type.__delattr__(value, name) if new is ABSENT else type.__setattr__(value, name, new)
    elif new is ABSENT:
        dict.pop(instance_dict(value), name)
    else:
        dict.__setitem__(instance_dict(value), name, new)


LRU_CACHED = type(functools.cache(len))


def memo_index(cached: object) -> dict[object, object]:
    """The dict inside a `functools.lru_cache`, which only the collector can show.

    Its values are the results, or for a bounded cache their links in a list.
    """
    dicts = (item for item in reversed(gc.get_referents(cached)) if type(item) is dict)
    return next(item for item in dicts if item is not vars(cached))


def memoized_by(cached: Any) -> dict[object, object]:
    """The results in a `functools.lru_cache`, by their keys."""
    index = memo_index(cached)
    if cached.cache_parameters()["maxsize"] is None:
        return index
    # The collector lists each link as its key, its result and its type.
    held = gc.get_referents(cached)
    link = type(next(iter(index.values()), None))
    ends = (i for i, item in enumerate(held) if item is link)
    results = {id(held[i - 2]): held[i - 1] for i in reversed([*ends]) if i > 1}
    return {key: results.get(id(key)) for key in index}


def aliases(values: Iterable[object]) -> tuple[int, ...]:
    """For each value, where that very object first appears."""
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(value), i) for i, value in enumerate(values))


class _Token:
    __slots__ = ("reference",)
    reference: weakref.ref[object]


class StrongToken:
    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StrongToken) and other.value is self.value


_tokens: dict[int, _Token] = {}


def identity(value: object) -> object:
    """A key for this very object. It is never reissued, and holds the object weakly if it can."""
    number = id(value)
    if (token := _tokens.get(number)) is not None and token.reference() is value:
        return token
    token = _Token()
    forget = _tokens.pop
    try:
        token.reference = weakref.ref(value, lambda _: forget(number, None))
    except TypeError:
        return StrongToken(value)
    return _tokens.setdefault(number, token)


STATELESS_PACKAGES = frozenset({"jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum"}).union(
    name for name, each in INTEGRATIONS.items() if each.is_stateless
)
"""Their settings are in the signature, and their other globals are caches or constants."""
FIXED_PACKAGES = STATELESS_PACKAGES | {"specjit", "typing", "typing_extensions"}
"""Their objects can only be replaced as a whole."""


def is_third_party(cls: type) -> bool:
    """Whether it is a class in Python whose members and instances may hold a library's state."""
    package = origins.package_of(cls)
    return not (package in FIXED_PACKAGES or package in sys.stdlib_module_names or is_native(cls))


def is_library_definition(value: object) -> bool:
    """A mutable object that only poses as a function, as a dispatcher does, is state instead."""
    cls: type = type(value)
    return bool(callable(value) and origins.library_name(value)) and _holds_no_state(cls)


@functools.cache  # The classes of a library's top-level objects live on anyway.
def _holds_no_state(cls: type) -> bool:
    is_frozen_record = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return is_frozen_record or issubclass(cls, type) or not is_third_party(cls)


def is_users_class(cls: type) -> bool:
    return not (is_native(cls) or origins.is_library_class(cls))
