"""Teaches JAX's C++ dispatcher to key a call as we do.

C++ keys a call by its tree, the arrays' types and placement, and JAX's settings. To make literals
part of that key, each literal's type becomes a tree node whose metadata is its key.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specjit._ground.jax_api import cpp_dispatch, trees
from specjit._ground.objects.literals import literal_key
from specjit._ground.python import cleanup
from specjit._ground.signatures.signature import WIDE_INT, Call

_MAX_PINNED = 256


class _Int(int):
    __slots__ = ()


class Float(float):
    """A leaf to C++, which has to call back for a plain float."""

    __slots__ = ()


class _Complex(complex):
    __slots__ = ()


def _flatten_literal(value: object) -> tuple[tuple[()], Any]:
    return (), literal_key(value)


class _Array(np.ndarray):
    __slots__ = ()


_BOOLS = np.array(False).view(_Array), np.array(True).view(_Array)


def _flatten_int(pinned: set[int], value: int) -> tuple[tuple[int, ...], Any]:
    # C++ would not notice an int that no longer fits.
    is_wide = not -(2**31) <= value < 2**31 and not (
        jax.enable_x64.value and -(2**63) <= value < 2**63
    )
    return () if is_wide else (_Int(value),), value if value in pinned else None


def _flatten_bool(value: bool) -> tuple[tuple[Any], None]:
    return (_BOOLS[value],), None


def _flatten_float(value: float) -> tuple[tuple[float], None]:
    return (Float(value),), None


def _flatten_numpy(value: Any) -> tuple[tuple[Any, ...], Any]:
    """C++ would see only the 32-bit dtype, and take any byte order for its own."""
    return (value.view(_Array),) if (dtype := value.dtype).isnative else (), dtype


def _flatten_other_numpy(value: Any) -> tuple[tuple[Any, ...], Any]:
    return _flatten_numpy(np.asarray(value))


def _flatten_complex(value: complex) -> tuple[tuple[complex], None]:
    return (_Complex(value),), None


def _node_types(tree: Any) -> Iterator[type]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if data := node.node_data():
            yield data[0]
            pending += node.children()


class FastPathKeys:
    def __init__(self, takes_bools: bool) -> None:
        self.takes_bools = takes_bools
        self.registry = cpp_dispatch.Registry()
        self.version = 0
        """Goes up whenever C++ starts to key some call differently."""
        self._lock = cleanup.short_lock()
        self._pinned: set[int] = set()
        """Ints that some program has built in. C++ keys these by value, wherever they appear."""
        # C++ takes any subclass of these for a plain array or number. As nodes, numbers are told
        # apart from the enums that it has not been taught yet.
        first: dict[type, Any] = {
            bool: _flatten_bool if takes_bools else _flatten_literal,
            np.ma.MaskedArray: _flatten_literal,
            int: functools.partial(_flatten_int, self._pinned),
            float: _flatten_float,
            complex: _flatten_complex,
            np.ndarray: _flatten_numpy,
        }
        for cls, flatten in first.items():
            self.registry.add(cls, flatten)
        self._known = {*first, tuple, list, dict, type(None)}

    @staticmethod
    def positions_in(call: Call) -> list[int]:
        """The leaves that C++ takes for arrays."""
        return [i for i in call.array_positions() if call.signature.leaves[i] is not WIDE_INT]

    def register(self, call: Call, built_in: list[Any], lifted: Sequence[object]) -> bool:
        """Make C++ key all of `call`, with the scalars `built_in` by value. False if it cannot."""
        positions = call.array_positions()
        arrays = {type(call.leaves[i]) for i in positions} | set(map(type, lifted))
        literals = set(map(type, call.leaves)) - arrays
        nodes = {cls for cls in _node_types(call.signature.tree) if trees.pytree_rules(cls)}
        if not all(type(value) is int for value in built_in):
            return False
        with self._lock:
            if not self._pinned.issuperset(built_in):
                if len(self._pinned) >= _MAX_PINNED:
                    return False
                self._pinned.update(built_in)
                self.version += 1
            for cls in (arrays | nodes | literals) - self._known:
                flatten = self.registry.jax_flatten_for(cls)
                if cls in literals or issubclass(cls, np.ndarray | np.generic):
                    flatten = _flatten_literal if cls in literals else _flatten_other_numpy
                if flatten:
                    self.registry.add(cls, flatten)
                    self.version += 1
                self._known.add(cls)
        return len(self.registry.raw.flatten(call.dynamics)[0]) == len(self.positions_in(call))
