"""Puts a signature into words, part by part, so that two can be compared for a person."""

import enum
import itertools
import reprlib
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from specjit._ground.jax_api import context
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import ByType
from specjit._ground.observe.differences import Description, Part
from specjit._ground.signatures.ignored import Ignored
from specjit._ground.signatures.signature import LENGTHS_PARAMETER, WIDE_INT, Call, Literal


def array_text(aval: Any, sizes: Iterable[Any] | None = None) -> str:
    dtype = str(aval.dtype)
    for long, short in ("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"):
        dtype = dtype.replace(long, short)
    return f"{dtype.replace('complex', 'c')}[{','.join(map(str, sizes or aval.shape))}]"


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (tuple, list) and depth:
        return len(value) <= 6 and all(_is_plain(item, depth - 1) for item in value)
    return type(value) in kinds.ATOMS


def text_of(value: Any) -> str:
    """A short text that runs none of the user's code."""
    if value is kinds.OMITTED:
        return "(default)"
    if value is kinds.ABSENT or _is_plain(value):
        return reprlib.repr(value)
    if isinstance(value, np.generic | np.dtype | slice):
        return repr(value)
    if isinstance(value, np.ndarray):
        sample = np.asarray(value).flat[:: value.size // 4096 + 1]
        return f"{array_text(value)} #{zlib.crc32(sample.tobytes()):08x}"
    if isinstance(value, jax.Array):
        return f"{array_text(value)} at {id(value):#x}"
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, kinds.IMMUTABLE):
        return str(value)
    if type(value) in (tuple, list, set, dict):
        return f"{type(value).__name__} of {len(value)} #{hash(_atoms(value)) & 0xFFFFFF:06x}"
    name = getattr(value, "__qualname__", None) if callable(value) else None
    return name if isinstance(name, str) else type(value).__name__


def _atoms(items: Iterable[object]) -> tuple[object, ...]:
    return tuple(item for item in itertools.islice(items, 1000) if type(item) in kinds.ATOMS)


def _ranges(call: Call) -> dict[int, list[object]]:
    """For each padded leaf, its shape with the range of true lengths in place of a padded size."""
    if not (given := call.lengths):
        return {}
    shapes = {}
    for position, axes in given.axes_by_leaf(call.signature.tree).items():
        shape = shapes[position] = list(call.signature.leaves[position].shape)
        for each in axes:
            low, high = given.ranges[each.length]
            shape[each.axis] = f"{low + each.extra}..{high + each.extra}"
    return shapes


def _kind_text(cls: type | None = None, dtype: object = None) -> str:
    if cls is None:
        return "JAX array"
    return f"Python {cls.__name__}" if dtype is None else f"NumPy {cls.__name__} of {dtype}"


def _placement_text(placement: Any) -> str:
    """Short where that says all. It still tells any two apart."""
    if type(placement).__name__ == "SingleDeviceSharding":  # Newer JAX deprecates the class.
        device: Any = next(iter(placement.device_set))
        if placement.memory_kind == device.default_memory().kind:
            return f"on {device.platform}:{device.id}"
    return f"with sharding {placement}"


def describe(call: Call) -> Description:
    signature, parts = call.signature, {}

    def add_literal(name: str, value: object, key: object) -> None:
        if type(key) is ByType:  # Its facts say the rest.
            text = "(ignored)" if type(value) is Ignored else type(value).__name__
            parts[name] = Part("literal", text, name)
            return
        parts[name] = Part("literal", text_of(value), name)
        # Texts are cut short, so this stands in when they look the same.
        parts[f"{name} (contents)"] = Part("literal", f"#{hash(key) & 0xFFFFFF:06x}", name)

    names, ranges, hosts = call.leaf_names(), _ranges(call), dict(signature.hosts)
    described = zip(names, call.leaves, signature.leaves, signature.placements, strict=True)
    for position, (name, leaf, kind, placement) in enumerate(described):
        if name.startswith(LENGTHS_PARAMETER):
            continue
        if isinstance(kind, Literal):
            add_literal(name, leaf, kind.key)
        elif kind is WIDE_INT:
            parts[name] = Part("array", kind, name)
        else:
            text = array_text(kind, ranges.get(position))
            text += " (weak type)" if getattr(kind, "weak_type", False) else ""
            text += f" {_placement_text(placement)}" if placement else ""
            parts[name] = Part("array", text, name, kind.shape)
            parts[f"{name} (kind)"] = Part("array", _kind_text(*hosts.get(position, ())), name)
    for static in zip(
        call.parameters.static_names, call.statics, signature.statics[1:], strict=True
    ):
        add_literal(*static)
    for name, tree in zip(call.parameters.dynamic_names, signature.tree.children(), strict=True):
        text = str(tree).removeprefix("PyTreeDef(").removesuffix(")")
        if name != LENGTHS_PARAMETER:
            parts[f"{name} (tree)"] = Part("tree", text, name)
        elif call.lengths:
            numbers = [axis.length for axis in call.lengths.axes]
            parts["which lengths are equal"] = Part("setting", str(numbers))
    settings = dict(zip(context.trace_context_names(), signature.context, strict=True))
    settings["jax_default_prng_impl"] = signature.statics[0]
    settings["shared variables"] = signature.aliases
    parts.update({name: Part("setting", str(value)) for name, value in settings.items()})
    parts["transformation"] = Part("setting", signature.level.value)
    parts["reverse derivatives"] = Part("setting", str(signature.may_be_transposed))
    return parts
