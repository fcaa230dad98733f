"""One padded dimension."""

import bisect
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from specjit._ground.errors import OptionError, SpecjitError
from specjit._ground.objects.kinds import is_int


class BucketError(SpecjitError, ValueError):
    """A call does not fit its buckets, or padding changed its result."""


@dataclass(frozen=True, init=False)
class Bucket:
    """Pads one dimension of a function's inputs to a few sizes, and trims its outputs.

    Args:
        axes: For each parameter that has the dimension, its axis. A parameter may be a tree of
            arrays. A tuple names several axes, as for a square mask.
        out_axes: A pytree prefix, as in `vmap`, of the output axes to trim. None marks an output
            without this dimension.
        sizes: The lengths to pad to. By default, powers of two.
        fill: The value to pad with, or one for each parameter by name.
        length: A parameter that receives the true length, as a traced scalar.
        check: Compare the first call that really pads with an unpadded one.
    """

    axes: Mapping[str, int | tuple[int, ...]]
    out_axes: Any
    sizes: tuple[int, ...] | None
    fill: Any
    length: str | None
    check: bool

    def __init__(
        self,
        axes: Mapping[str, int | tuple[int, ...]],
        *,
        out_axes: Any,
        sizes: Iterable[int] | None = None,
        fill: Any = 0,
        length: str | None = None,
        check: bool = True,
    ) -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise OptionError(f'axes must map names to axes, like {{"x": 0}}, not {axes!r}.')
        for name, axis in axes.items():
            if not all(map(is_int, axis if type(axis) is tuple and axis else [axis])):
                raise OptionError(f"The axis of {name!r} must be an int or ints, not {axis!r}.")
        if not all(map(is_int, jax.tree.leaves(out_axes))):
            raise OptionError(f"out_axes must be made of ints and None, not {out_axes!r}.")
        if sizes is not None:
            sizes = list(sizes) if isinstance(sizes, Iterable) else []
            if not sizes or not all(is_int(size) and size > 0 for size in sizes):
                raise OptionError("sizes must be a list of positive ints, such as (32, 64, 128).")
            sizes = tuple(sorted(set(map(operator.index, sizes))))
        fills = dict(fill) if isinstance(fill, Mapping) else dict.fromkeys(axes, fill)
        if fills.keys() - axes.keys() or not all(np.ndim(v) == 0 for v in fills.values()):
            raise OptionError(f"fill must be a number, or a number for some of {list(axes)}.")
        if any(np.asarray(value).dtype.kind in "OSU" for value in fills.values()):
            raise OptionError(f"fill must be a number, not {fill!r}.")
        if length is not None and (not isinstance(length, str) or length in axes):
            raise OptionError(f"length must name a parameter that is not padded, not {length!r}.")
        if not isinstance(check, bool):
            raise OptionError(f"check must be True or False, not {check!r}.")
        vars(self).update(
            axes=dict(axes), out_axes=out_axes, sizes=sizes, fill=fill, length=length, check=check
        )

    def axes_of(self, name: str) -> tuple[int, ...]:
        axis = self.axes[name]
        return axis if isinstance(axis, tuple) else (axis,)

    def fill_of(self, name: str) -> Any:
        fill = self.fill.get(name, 0) if isinstance(self.fill, Mapping) else self.fill
        return np.asarray(fill).item()

    def size_for(self, length: int) -> int:
        if length == 0:  # Nothing to pad to: the function sees the empty input itself.
            return 0
        if self.sizes is None:
            return 1 << (length - 1).bit_length()
        if length > self.sizes[-1]:
            raise BucketError(
                f"{', '.join(self.axes)} has length {length}, beyond the largest bucket, "
                f"{self.sizes[-1]}. Add a larger size to `sizes`, or split the input."
            )
        return self.sizes[bisect.bisect_left(self.sizes, length)]
