"""Follows the indices of a selection through `jnp`'s index arithmetic.

A gather or scatter that gets them unchanged, and spread, need move nothing: see `rules/selections`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from specjit._ground.jax_api import jaxprs

SELECT = "specjit_select"
_ALL_FALSE = "a comparison that no index passes"


class Coordinates(NamedTuple):
    """Where the selection of this `length` lies, along one of its mask's `axes` for each column."""

    length: Any
    axes: tuple[int, ...]


def follow(equation: Any, origins: Sequence[Any], result: int) -> Any:
    """What this result of an equation is known to hold, given that of its operands. Or None."""
    name, aval = equation.primitive.name, equation.outvars[result].aval
    if name == SELECT:
        return Coordinates(aval.shape[0], (result,)) if equation.params["is_new"] else None
    if not origins or (first := origins[0]) is None:
        return None
    if first is _ALL_FALSE:
        return origins[1] if name == "select_n" else None
    if name == "lt":
        return _ALL_FALSE if jaxprs.host_number(equation.invars[1]) == 0 else None
    if name in ("broadcast_in_dim", "reshape", "convert_element_type"):
        is_column = len(first.axes) == 1 and aval.shape in ((first.length,), (first.length, 1))
        return first if is_column and aval.dtype in (np.int32, np.int64) else None
    if name == "concatenate" and equation.params["dimension"] == 1:
        are_alike = all(
            type(each) is Coordinates and each.length == first.length for each in origins
        )
        axes = (axis for each in origins for axis in each.axes)
        return Coordinates(first.length, tuple(axes)) if are_alike else None
    return None
