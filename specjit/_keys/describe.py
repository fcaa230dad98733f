"""Puts a signature into words, part by part, so that two can be compared for a person."""

import reprlib
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._jax import context
from specjit._keys import kinds
from specjit._keys.literals import Snapshot
from specjit._keys.signature import WIDE_INT, Call, Level, Literal

_MAX_DETAILS = 200


class Part(NamedTuple):
    kind: str
    """One of "array", "literal", "tree" and "setting"."""
    text: str
    argument: str = ""
    shape: tuple[int, ...] = ()


Description = dict[str, Part]


def array_text(aval: Any) -> str:
    dtype = str(aval.dtype)
    for long, short in ("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"):
        dtype = dtype.replace(long, short)
    return f"{dtype.replace('complex', 'c')}[{','.join(map(str, aval.shape))}]"


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (tuple, list) and depth:
        return len(value) <= 6 and all(_is_plain(item, depth - 1) for item in value)
    return type(value) in kinds.ATOMS


def _text(value: Any) -> str:
    """A short text that runs none of the user's code."""
    if value is kinds.OMITTED:
        return "(default)"
    if _is_plain(value):
        return reprlib.repr(value)
    if isinstance(value, np.generic | np.dtype | slice):
        return repr(value)
    if isinstance(value, np.ndarray):
        return f"{array_text(value)} #{zlib.crc32(value.tobytes()):08x}"
    if isinstance(value, jax.Array):
        return f"{array_text(value)} at {id(value):#x}"
    if isinstance(value, kinds.IMMUTABLE):
        return str(value)
    name = getattr(value, "__qualname__", None) if callable(value) else None
    return name if isinstance(name, str) else type(value).__name__


class _Details(Snapshot):
    """Notes a text for each value inside a literal."""

    def __init__(self, name: str, value: Any) -> None:
        self.details: dict[str, str] = {}
        self._inside_plain = False
        super().__init__([(name, value)])

    def visit(self, value: Any, step: Any = "") -> None:
        if self._inside_plain or len(self.details) >= _MAX_DETAILS:
            super().visit(value, step)
            return
        self.path.append(step)
        self.details.setdefault(self.where(), _text(value))
        self.path.pop()
        self._inside_plain = _is_plain(value)
        super().visit(value, step)
        self._inside_plain = False


def describe(call: Call) -> Description:
    signature, parts = call.signature, {}

    def add_literal(name: str, value: Any, key: Any) -> None:
        details = _Details(name, value).details
        parts.update({path: Part("literal", text, name) for path, text in details.items()})
        # Details are cut short, so this stands in when they all look the same.
        parts[f"{name} (contents)"] = Part("literal", f"#{hash(key) & 0xFFFFFF:06x}", name)

    names = call.leaf_names()
    for name, leaf, kind, placement in zip(
        names, call.leaves, signature.leaves, signature.placements, strict=True
    ):
        if isinstance(kind, Literal):
            add_literal(name, leaf, kind)
        elif kind is WIDE_INT:
            parts[name] = Part("array", kind, name)
        else:
            text = array_text(kind) + " (weak type)" * getattr(kind, "weak_type", False)
            text += f" with sharding {placement}" if placement else ""
            parts[name] = Part("array", text, name, kind.shape)
    for static in zip(
        call.parameters.static_names, call.statics, signature.statics[1:], strict=True
    ):
        add_literal(*static)
    for name, tree in zip(call.parameters.dynamic_names, signature.tree.children(), strict=True):
        text = str(tree).removeprefix("PyTreeDef(").removesuffix(")")
        parts[f"{name} (tree)"] = Part("tree", text, name)
    settings = dict(zip(context.trace_context_names(), signature.context, strict=True))
    settings["jax_default_prng_impl"] = signature.statics[0]
    settings["shared variables"] = signature.aliases
    parts.update({name: Part("setting", str(value)) for name, value in settings.items()})
    parts["transformation"] = Part("setting", signature.level.value)
    parts["reverse derivatives"] = Part("setting", str(signature.may_be_transposed))
    return parts


def summary(description: Description) -> str:
    """The arguments in one line."""
    shown = [
        f"{name}: {part.text}"
        for name, part in description.items()
        if name == part.argument and part.text != "(default)"
    ]
    if len(shown) > 8:
        shown[6:-1] = [f"({len(shown) - 7} more)"]
    level = description["transformation"].text
    return f"({', '.join(shown)})" + (f" {level}" if level != Level.TOP.value else "")


def differences(old: Description, new: Description) -> list[str]:
    """The names of the parts that changed, leaving out those that others explain."""
    changed = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    in_both = [name for name in changed if name in old and name in new]
    specific = {new[name].argument for name in in_both if not name.endswith(" (contents)")}
    telling = [
        name
        for name in in_both
        if not (name.endswith(" (contents)") and new[name].argument in specific)
    ]
    return telling or changed


def change_text(name: str, old: Description, new: Description) -> str:
    before, after = (side[name].text if name in side else "(absent)" for side in (old, new))
    if max(len(before), len(after)) > 160:  # Show where two long texts part.
        pairs = enumerate(zip(before, after, strict=False))
        start = max(0, next((i for i, (a, b) in pairs if a != b), 0) - 40)
        before, after = (f"...{text[start : start + 100]}..." for text in (before, after))
    return f"{name}: {before} -> {after}"
