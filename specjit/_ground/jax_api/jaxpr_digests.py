"""A digest of all that decides how a trace is lowered, so that a later process need not lower it.

Only plain data and JAX's own code have one. Anything else, such as a callback or a library's
lowering rule, may read what no digest shows.
"""

import enum
import functools
import hashlib
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from specjit._ground import origins
from specjit._ground.jax_api import buffers, jaxprs, rules

_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), type(...), range})
_ONLY_FOR_DERIVATIVES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "remat2": {"policy"},
}
_CACHED_ATTRIBUTES = frozenset({"_hash", "_stripped_weak_type"})
_MAX_ARRAY_BYTES = 16 << 20
_rules: dict[core.Primitive, tuple[list[Any], str]] = {}
"""Each primitive's entries in JAX's tables, and their text."""


class ForeignError(Exception):
    """Something has no digest."""


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def _is_jaxs(cls: type) -> bool:
    return origins.package_of(cls) in ("jax", "jaxlib")


def _attributes(value: object) -> list[tuple[str, object]]:
    state: Any = object.__getstate__(value)
    tables = state if type(state) is tuple else [state]
    pairs = (pair for table in tables if table for pair in table.items())
    return sorted(pair for pair in pairs if not _is_cached(type(value), pair[0]))


def _is_cached(cls: type, name: str) -> bool:
    return name in _CACHED_ATTRIBUTES or type(getattr(cls, name, None)) is functools.cached_property


class _Texts:
    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}
        self._primitives: dict[core.Primitive, str] = {}
        self._platforms = rules.platforms()

    def of(self, value: object) -> str:
        if type(value) in _ATOMS and value == value:
            return repr(value)
        if (known := self._known.get(id(value))) is None:
            self._known[id(value)] = value, f"object {len(self._known)}"  # It may hold itself.
            known = self._known[id(value)] = value, _hashed(self._parts(value, type(value)))
        return known[1]

    def _each(self, values: Iterable[object]) -> list[str]:
        return [*map(self.of, values)]

    def _parts(self, value: Any, cls: type) -> object:
        if cls in (tuple, list) or (issubclass(cls, tuple) and _is_jaxs(cls)):
            return cls.__name__, self._each(value)
        if cls is dict:
            return self._each(value), self._each(value.values())
        if cls in (set, frozenset):
            return sorted(self._each(value))
        if issubclass(cls, np.dtype) or (issubclass(cls, enum.Enum) and _is_jaxs(cls)):
            return repr(value)
        if issubclass(cls, np.ndarray | np.generic | int | float | complex | jax.Array):
            return self._array(value)
        if cls.__name__ == "JaxprEqnContext":
            return repr(value)
        if jaxprs.is_jaxpr(value):
            return self._jaxpr(value)
        if issubclass(cls, (Sharding, Mesh, AbstractMesh, PartitionSpec, jax.Device)):
            mesh = getattr(value, "mesh", value)
            has_devices = type(mesh) is Mesh and not mesh.empty
            return repr(value), self._each(mesh.devices.flat) if has_devices else None
        if cls is jax.tree_util.PyTreeDef:
            return self.of(value.node_data()), self._each(value.children())
        if issubclass(cls, core.Primitive):
            return value.name
        return self._code(value, cls) if callable(value) else self._instance(value, cls)

    def _array(self, value: Any) -> object:
        aval, placement = buffers.aval_and_placement(value)
        if isinstance(value, jax.core.Tracer) or aval.size * aval.dtype.itemsize > _MAX_ARRAY_BYTES:
            raise ForeignError
        data = np.asarray(getattr(value, "_base_array", value))
        if data.dtype.hasobject or buffers.spans_processes(value):
            raise ForeignError
        contents = hashlib.sha256(data.tobytes()).digest()
        return type(value).__name__, self._each([aval, placement]), data.dtype, contents

    def _code(self, value: Any, cls: type) -> object:
        if cls is functools.partial:
            return self._each([value.func, value.args, value.keywords])
        if cls is FunctionType and origins.is_jax(value.__code__.co_filename):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            held = self._each([cells, value.__defaults__, value.__kwdefaults__])
            return value.__code__.co_qualname, value.__code__.co_firstlineno, held
        if cls is BuiltinFunctionType and type(value.__self__) is ModuleType:
            return value.__module__, value.__name__
        name = origins.library_name(value) or ""
        if name.partition(".")[0] in ("jax", "jaxlib", "numpy", "ml_dtypes", "builtins"):
            return name
        return self._instance(value, cls)

    def _instance(self, value: object, cls: type) -> object:
        if origins.package_of(cls) != "jax":
            raise ForeignError
        return cls.__qualname__, [(name, self.of(held)) for name, held in _attributes(value)]

    def _jaxpr(self, jaxpr: Any) -> object:
        opened, numbers = getattr(jaxpr, "jaxpr", jaxpr), dict[object, int]()

        def atoms(many: Iterable[Any]) -> list[object]:
            return [
                (
                    self.of(atom.aval),
                    self.of(atom.val)
                    if jaxprs.is_literal(atom)
                    else numbers.setdefault(atom, len(numbers)),
                )
                for atom in many
            ]

        constants = self._each(getattr(jaxpr, "consts", ()))
        parts: list[object] = [constants, atoms(opened.constvars), atoms(opened.invars)]
        for equation in opened.eqns:
            unused = _ONLY_FOR_DERIVATIVES.get(equation.primitive.name, ())
            params = [(k, self.of(v)) for k, v in equation.params.items() if k not in unused]
            rule, settings = self._primitive(equation.primitive), self.of(equation.ctx)
            parts.append((rule, params, settings, atoms(equation.invars), atoms(equation.outvars)))
        return parts, atoms(opened.outvars)

    def _primitive(self, primitive: core.Primitive) -> str:
        if primitive not in self._primitives:
            entries = [rules.lowering_table(name).get(primitive) for name in self._platforms]
            if primitive not in _rules or _rules[primitive][0] != entries:
                _rules[primitive] = entries, _Texts().of([primitive, entries])
            self._primitives[primitive] = _rules[primitive][1]
        return self._primitives[primitive]


class _TextsInThisProcess(_Texts):
    def __init__(self) -> None:
        super().__init__()
        self._trees: dict[object, int] = {}

    def _parts(self, value: Any, cls: type) -> object:
        if cls is jax.tree_util.PyTreeDef:
            return self._trees.setdefault(value, len(self._trees))
        try:
            return super()._parts(value, cls)
        except ForeignError:
            return id(value)

    def _primitive(self, primitive: core.Primitive) -> str:
        return str(id(primitive))


def are_the_same(first: object, second: object) -> bool:
    """Whether two traces compute the same. What has no digest has to be one object in both."""
    try:
        return (texts := _TextsInThisProcess()).of(first) == texts.of(second)
    except (RecursionError, TypeError, ValueError):
        return False


def digest_of(*values: object) -> str | None:
    """Of jaxprs, avals, shardings and the options of `jax.jit`."""
    try:
        return _Texts().of(values)
    except (ForeignError, RecursionError, TypeError, ValueError):
        return None
