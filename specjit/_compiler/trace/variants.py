"""What tells apart the programs of one signature: their literal values and their decisions."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from specjit._compiler.trace.trace import ProgramSpec
from specjit._ground.jax_api import buffers
from specjit._ground.objects.fingerprint import digest
from specjit._ground.signatures.signature import Call, is_host_scalar

Variant = tuple[tuple[int, ...], tuple[int | str, ...]]
"""The literal leaves and the decisions that set a program apart from others for one call."""


class TraceHint(NamedTuple):
    """What an earlier trace of a signature needed."""

    literals: tuple[int, ...] = ()
    guarded: bool = False
    path: str | None = None
    """A digest of the one path that needed these literals, unless every path does."""
    converts: bool = False

    def for_another_path(self) -> "TraceHint":
        """Each path finds its own literals, or its result would depend on the calls before it."""
        needed_by_all = len(self.literals) == 1 and not self.guarded
        return TraceHint(self.literals if needed_by_all else (), self.guarded, None, self.converts)


def can_be_literal(leaf: Any) -> bool:
    """Python and NumPy scalars can, and so can the 0-d integer arrays that they turn into."""
    if type(leaf) is buffers.ConcreteArray:
        return bool(leaf.ndim == 0 and leaf.dtype.kind in "iu")
    return is_host_scalar(leaf)


def variant_of(spec: ProgramSpec) -> Variant:
    tests = [code for code, _ in spec.prologue.statements]
    host = [digest(tests, spec.prologue.constants)] if tests else []
    questions = [guard.question for guard in spec.guards if guard.question]
    return spec.literals, (*(guard.value for guard in spec.guards), *questions, *host)


def hint_of(spec: ProgramSpec) -> TraceHint:
    guarded = bool(spec.guards or spec.prologue.guards or spec.has_masks)
    return TraceHint(spec.literals, guarded, converts=spec.is_rewritten)


def hint_for_record(spec: ProgramSpec, call: Call) -> TraceHint:
    """A later process may start on another path, so this says which one it is for."""
    hint = hint_of(spec)
    if hint == hint.for_another_path():
        return hint
    # One literal's value may decide whether the others are needed.
    values = literal_values(call, spec.literals) if len(spec.literals) > 1 else ()
    return hint._replace(path=digest(variant_of(spec), values))


def literal_values(call: Call, positions: Sequence[int]) -> tuple[Hashable, ...]:
    """A key for the scalars at `positions`, with the same `repr` in every process."""
    return tuple([_value_key(call.leaves[position]) for position in positions])


def _value_key(leaf: object) -> Hashable:
    if type(leaf) is int:
        return leaf
    if type(leaf) is float:
        return struct.pack("d", leaf)
    return (type(leaf).__name__, np.asarray(leaf).tobytes()) if can_be_literal(leaf) else None
