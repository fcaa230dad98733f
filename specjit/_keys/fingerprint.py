"""The two keys that outlive a process: a portable one for records, a strict one for executables."""

import enum
import functools
import hashlib
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.extend.core
import numpy as np

from specjit import _origins as origins
from specjit._jax import trees
from specjit._keys import kinds
from specjit._keys.hazards import WaryWalk, import_user_module
from specjit._keys.libraries import label
from specjit._keys.signature import Call, Literal
from specjit._keys.walk import Walk

_MEMO = " (memoized results)"


def digest(*values: Any) -> str:
    """A digest of values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:32]


class _Fingerprint(Walk):
    """A walk that ends in one digest for each named part."""

    MAX_ITEMS = 2_000_000
    MAX_BYTES = 16 << 30

    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[str, str] = {}

    def begin(self, part: str) -> None:
        if self.tokens:
            self.parts[self.part] = digest(self.parts.get(self.part), self.tokens)
            self.tokens = []
        super().begin(part)

    def finish(self) -> None:
        super().finish()
        self.begin("")

    def add(self, part: str, value: Any) -> None:
        self.begin(part)
        self.visit(value)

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

    def by_identity(self, value: Any, name: str | None = None) -> None:
        self.tokens.append(name)

    def device_array(self, value: Any) -> None:
        if value.is_deleted() or not value.is_fully_addressable:
            self.opaque(value)
            return
        self.tokens.append(repr(value.aval))
        if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.core.eval_context():
                value = jax.random.key_data(value)
        self.host_array(np.asarray(value))

    def jax_value(self, value: Any) -> None:
        mesh = getattr(value, "mesh", value)
        ids = mesh.device_ids.tolist() if isinstance(mesh, jax.sharding.Mesh) else None
        self.tokens += repr(value), ids

    def members(self, value: Any) -> Iterable[Any]:
        if all(type(member) in kinds.NUMBERS for member in value):
            return value  # type: ignore[no-any-return]
        return sorted(value, key=functools.partial(portable_key, "member"))

    def import_module(self, name: str) -> ModuleType | None:
        return import_user_module(name)  # type: ignore[no-any-return]


class _Portable(_Fingerprint):
    """Follows code and the constants that it names, and ignores the data that programs change."""

    MAX_BYTES = 1 << 30

    def __init__(self) -> None:
        super().__init__()
        self._searched: dict[int, object] = {}

    def opaque(self, value: Any) -> None:
        self.tokens.append(type(value).__name__)

    def binding(self, value: Any, name: str, rebound: bool) -> None:
        self._helpers_in(value) if rebound else self.visit(value, name)

    def class_attribute(self, name: str, value: Any) -> None:
        self.binding(value, f".{name}", rebound=not name.isupper())

    def library_attribute(self, value: Any, name: str, users: Iterable[CodeType]) -> None:
        self.tokens.append(name)

    def visit(self, value: Any, step: Any = "") -> None:
        fixed = (tuple, frozenset, type, enum.Enum, CodeType, FunctionType, ModuleType)
        if not self.in_code or type(value) in kinds.ATOMS or issubclass(type(value), fixed):
            super().visit(value, step)
        elif isinstance(value, jax.Array | np.ndarray):
            self.tokens += value.shape, str(value.dtype)
        else:
            self._helpers_in(value)

    def _helpers_in(self, value: Any, depth: int = 0) -> None:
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

    def _children(self, value: Any, cls: type) -> Iterable[Any]:
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return tuple(items) if len(value) <= 1000 else ()
        if isinstance(value, kinds.Wrapper):
            return value.keyed_parts()
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if (parts := self.parts_of(value, cls)) is not None:
            return parts
        return () if kinds.is_native(cls) else (cls, *kinds.attributes_of(value).values())


def _portable(add_roots: Callable[[_Portable], None]) -> str:
    walk = _Portable()
    try:
        add_roots(walk)
        walk.finish()
    except Exception:  # A record that goes stale costs only speed, so any key beats none.
        walk.begin("")
    return digest(sorted(walk.parts.items()))


def portable_key(name: str, value: Any) -> str:
    return _portable(lambda walk: walk.add(name, value))


def portable_code_key(function: Any) -> str:
    def add_roots(walk: _Portable) -> None:
        walk.in_code += 1
        walk.add("function", (function, jax.__version__))

    return _portable(add_roots)


def portable_call_key(call: Call) -> str:
    return _portable(lambda walk: walk.add_arguments(call))


class Strict(WaryWalk, _Fingerprint):
    """Everything that a trace of `function` for `call` can reach. Raises UnkeyableError."""

    def __init__(self, function: Any, call: Call, options: Any) -> None:
        self._memoized: list[Any] = []
        super().__init__()
        self.add("the function", function)
        self.add("the options", options)
        self.add_arguments(call)
        self.add("the placement of the arguments", call.signature.placements)
        self.finish()
        # These come last since tracing fills them, and that must not shift any other part.
        self.settled = dict(self.parts)
        while self._memoized:
            cached = self._memoized.pop()
            self.add(f"{cached.__module__}.{cached.__qualname__}{_MEMO}", kinds.memoized_by(cached))
            self.finish()

    def memoized(self, function: Any) -> None:
        wrapped = function.__wrapped__
        if not (type(wrapped) is FunctionType and origins.is_library_function(wrapped)):
            self._memoized.append(function)

    def by_identity(self, value: Any, name: str | None = None) -> None:
        self.tokens += name, label(value) if name and origins.library_name(value) else None

    def device_array(self, value: Any) -> None:
        self.visit(value.sharding if value.committed else None)
        super().device_array(value)

    def instance(self, value: Any, cls: type) -> None:
        # A primitive's rules sit in JAX's tables, and a Ref's value on a device.
        self.opaque(value) if _is_primitive_or_ref(value) else super().instance(value, cls)

    def library_class(self, cls: type, name: str) -> None:
        self.tokens.append(name)
        self.define((id(cls), "methods"), name, lambda: self._methods(cls))

    def _methods(self, cls: type) -> None:
        """Notice a library's class being patched, or registered as a pytree by the user."""
        if not kinds.is_native(cls):
            for name, value in tuple(vars(cls).items()):
                is_setting = type(value) in kinds.ATOMS and not name.startswith("_")
                if is_setting or hasattr(type(value), "__get__"):
                    self.tokens += name, label(value)
                if _is_users_function(value):
                    self.visit(value, f".{name}")
            for base in cls.__bases__:
                self.visit_class(base)
        for rule in trees.pytree_rules(cls):
            self.visit(rule) if _is_users_function(rule) else self.tokens.append(label(rule))

    def library_attribute(self, value: Any, name: str, users: Iterable[CodeType]) -> None:
        # JAX's own objects, such as its config and primitives, are covered by its settings.
        owner = value.__self__ if type(value) is MethodType else value
        if type(owner).__module__.startswith("jax") and not callable(owner):
            self.tokens += name, label(value)
        else:
            super().library_attribute(value, name, users)


def _is_primitive_or_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref | jax.extend.core.Primitive)


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and not origins.is_library_function(value)
