"""Slices whose bounds are traced, as in `x[i:i + 3]` and `a.at[i, :i].add(v)`.

One that is known to keep its width is a `dynamic_slice`. Any other is a selection by a mask, from a
block that is as wide as the slice can get. Two that are equally wide share a mask and a length.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from specjit._compiler.control_flow import arithmetic, assumptions, linear
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.linear import Linear
from specjit._compiler.control_flow.numbers import EVERYTHING, Interval
from specjit._compiler.shapes import arrays
from specjit._compiler.values.operations import is_narrowed
from specjit._compiler.values.stand_ins import HostArray, is_host
from specjit._ground.jax_api import avals
from specjit._ground.jax_api.stand_ins import as_array

_RAGGED_WIDTHS = 32, 512
"""By the trace's caution, the guess at the widest row of a sparse matrix."""
_LONG_AXIS = 4096
"""From here on, it matters that a slice between two counters costs as much as the whole axis."""
_ALL = slice(None)


class _Lens(NamedTuple):
    """Takes a part of an array, and puts a new one in its place."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], Any]


def _indexing(index: Any) -> _Lens:
    return _Lens(lambda x: x[index], lambda x, part: x.at[index].set(part))


def _block(starts: Sequence[Any], sizes: Sequence[int]) -> _Lens:
    starts = [jnp.asarray(each).astype(np.int32) for each in starts]
    return _Lens(
        lambda x: lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False),
        lambda x, part: lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False),
    )


def _overhanging(axis: int, start: Any, size: int) -> _Lens:
    """For a block that may stick out at either end, where its mask selects nothing."""

    def padded(x: Array) -> Array:
        return arrays.pad_axis(x, axis, size, size)

    def put(x: Array, part: Array) -> Array:
        longer = lax.dynamic_update_slice_in_dim(padded(x), part, start + size, axis)
        return lax.slice_in_dim(longer, size, size + x.shape[axis], axis=axis)

    return _Lens(lambda x: lax.dynamic_slice_in_dim(padded(x), start + size, size, axis), put)


def _reversing(axis: int) -> _Lens:
    return _Lens(lambda x: lax.rev(x, [axis]), lambda _, part: lax.rev(part, [axis]))


# ---- Where a slice lies ----


class _Bound(NamedTuple):
    """As Python takes it: counted from the start of the axis, and cut to its size."""

    value: Any
    interval: Interval
    form: Linear
    """Its value if it `is_exact`, and otherwise what it was worked out from."""
    is_exact: bool


class _Mask(NamedTuple):
    start: _Bound
    stop: _Bound
    size: int
    """That of the axis."""
    capacity: int
    offset: Any
    """Where the slice starts within its block."""
    indices: Any


class _Window(NamedTuple):
    start: Any
    size: int
    mask: _Mask | None = None
    overhangs: bool = False


def _interval(conversion: Conversion, value: Any) -> Interval:
    if not isinstance(value, jax.Array):
        return Interval(int(value), int(value))
    number = conversion.number_of(value)
    return number.interval if number and number.is_pure else EVERYTHING


def _bound(conversion: Conversion, given: Any, size: int, shift: int) -> _Bound:
    """A slice that goes backwards covers the places from its stop plus 1 to its start plus 1."""
    interval, form = _interval(conversion, given), linear.read(given)
    value = arrays.as_int32(given) if isinstance(given, jax.Array) else int(given)
    if interval.low < 0 <= interval.high and conversion.trusts_slices:
        is_negated = form.constant <= 0 and all(factor < 0 for _, factor in form.terms)  # `x[:-n]`
        assumptions.assume(conversion, value < 0 if is_negated else value >= 0, is_guess=True)
        side = Interval(EVERYTHING.low, -1) if is_negated else Interval(0, EVERYTHING.high)
        interval = interval.meet(side)
    if interval.low < 0 <= interval.high:
        value = jnp.where(value < 0, value + size, jnp.minimum(value, size)) + shift
        return _Bound(jnp.clip(value, 0, size), Interval(0, size), form.plus(_unit(shift)), False)
    added, axis = shift + size * (interval.high < 0), Interval(0, size)
    interval, form = interval.plus(Interval(added, added)), form.plus(Linear((), added))
    if type(value) is int:
        value = min(max(value + added, 0), size)
        return _Bound(value, Interval(value, value), Linear((), value), True)
    if conversion.trusts_slices and not axis.covers(interval):
        assumptions.assume(conversion, (value >= -added) & (value <= size - added), is_guess=True)
    is_exact = axis.covers(interval) or conversion.trusts_slices
    value = value if axis.covers(interval) else jnp.clip(value, -added, size - added)
    cut = Interval(*(min(max(end, 0), size) for end in interval))
    return _Bound(value + added if added else value, cut, form, is_exact)


def _unit(shift: int) -> Linear:
    """Sets apart a bound whose sign is not known, since -1 means another place for each shift."""
    return Linear([(_BACKWARDS, 1)], 1) if shift else Linear()


_BACKWARDS = object()


def _window(conversion: Conversion, part: slice, size: int, is_backwards: bool) -> _Window | None:
    first, last = (part.stop, part.start) if is_backwards else (part.start, part.stop)
    start, stop = (
        _bound(conversion, *((end, size, 0) if given is None else (given, size, is_backwards)))
        for given, end in ((first, 0), (last, size))
    )
    width = stop.form.plus(start.form, -1)
    for tracer, _ in width.terms:
        conversion.surroundings.want_literal(tracer)
    if start.is_exact and stop.is_exact and not width.terms:
        return _Window(start.value, max(width.constant, 0))
    conversion.has_loose_slices |= not (start.is_exact and stop.is_exact)
    is_counted = id(first) in conversion.marks and id(last) in conversion.marks
    conversion.costlier += bool(is_counted and width.terms and size > _LONG_AXIS)
    masks = [*conversion.masks, *(each for region in conversion.regions for each in region.masks)]
    mask = next((each for each in masks if _is_as_wide(each, start, stop, size)), None)
    if mask is None:
        most, least = _widths(conversion, start, stop, width, size)
        if not most or most == least:
            return _Window(start.value, most)
        if (mask := _new_mask(conversion, start, stop, size, most, least)) is None:
            return None
    is_aligned = mask.size == size and _is_same(mask.start, start)
    origin = 0 if is_aligned and mask.capacity == size else start.value - mask.offset
    return _Window(origin, mask.capacity, mask, not is_aligned)


def _is_same(first: _Bound, second: _Bound) -> bool:
    return first.is_exact == second.is_exact and first.form.equals(second.form)


def _is_as_wide(mask: _Mask, start: _Bound, stop: _Bound, size: int) -> bool:
    if all(each.is_exact for each in (start, stop, mask.start, mask.stop)):
        return stop.form.plus(start.form, -1).equals(mask.stop.form.plus(mask.start.form, -1))
    return mask.size == size and _is_same(mask.start, start) and _is_same(mask.stop, stop)


def _widths(
    conversion: Conversion, start: _Bound, stop: _Bound, width: Linear, size: int
) -> tuple[int, int]:
    """The most and the least."""
    most, least = stop.interval.high - start.interval.low, stop.interval.low - start.interval.high
    if not width.terms and width.constant >= 0 and not (start.is_exact and start.interval.low < 0):
        most = min(most, width.constant)
        least = max(least, min(width.constant, size - start.interval.high) * start.is_exact)
    is_ragged = start.form.terms and stop.form.terms and width.terms and most == size
    may_guess = is_ragged and assumptions.may_guess(conversion)
    if may_guess and 4 * (guess := _RAGGED_WIDTHS[conversion.surroundings.attempt.caution]) < size:
        most = guess
        assumptions.assume(conversion, stop.value - start.value <= most, is_guess=True)
    return int(max(most, 0)), int(max(least, 0))


def _new_mask(
    conversion: Conversion, start: _Bound, stop: _Bound, size: int, most: int, least: int
) -> _Mask | None:
    origin = 0 if most == size else jnp.minimum(start.value, size - most)
    places = arrays.positions(most) + origin
    is_inside = (places >= start.value) & (places < stop.value)
    if (indices := conversion.surroundings.select(is_inside, least)) is None:
        return None
    mask = _Mask(start, stop, size, most, start.value - origin, indices[0])
    (conversion.region or conversion).masks.append(mask)
    return mask


# ---- From an index to lenses ----


def _is_moving(conversion: Conversion, bound: Any) -> bool:
    if not (arithmetic.is_traced(bound) and not bound.shape and bound.dtype.kind in "iu"):
        return False
    if is_host(bound):
        return not bound.owner.is_decided_on_host(bound)
    return id(bound) in conversion.marks or not conversion.surroundings.is_literal(bound)


def _has_moved(conversion: Conversion, part: object) -> bool:
    return type(part) is slice and any(_is_moving(conversion, b) for b in (part.start, part.stop))


def _with_arrays(conversion: Conversion, part: slice) -> slice:
    """Each bound as an array, or as the int that Python has."""

    def bound(value: Any) -> Any:
        if _is_moving(conversion, value):
            return value.owner.decided_by_program(value) if is_host(value) else value
        return None if value is None else operator.index(value)

    return slice(bound(part.start), bound(part.stop), operator.index(part.step or 1))


def _is_scalar(part: Any) -> bool:
    is_array = isinstance(part, jax.Array | np.integer) and not part.shape
    return type(part) is int or (is_array and part.dtype.kind in "iu")


def _axes_of(part: Any) -> int:
    is_mask = getattr(part, "dtype", None) == np.bool_ or type(part) is bool
    return 0 if part is None or part is ... else np.ndim(part) if is_mask else 1


def _spelled_out(index: object, rank: int) -> list[Any] | None:
    parts = [*index] if type(index) is tuple else [index]
    parts += [] if any(part is ... for part in parts) else [...]
    if (spare := rank - sum(map(_axes_of, parts))) < 0 or sum(p is ... for p in parts) > 1:
        return None
    return [each for part in parts for each in ([_ALL] * spare if part is ... else [part])]


def _is_inside(conversion: Conversion, part: Any, size: int) -> bool:
    is_known = type(part) is int or id(part) in conversion.marks
    return (
        is_known and _is_scalar(part) and Interval(0, size - 1).covers(_interval(conversion, part))
    )


def _lenses(conversion: Conversion, x: Array, index: object) -> tuple[list[_Lens], Any] | None:
    """What leads to the part, and an index that is left for JAX to apply to that, if any."""
    if (parts := _spelled_out(index, x.ndim)) is None or not all(type(n) is int for n in x.shape):
        return None
    is_basic = all(part is None or type(part) is slice or _is_scalar(part) for part in parts)
    starts, sizes, rest, views = [0] * x.ndim, [*x.shape], [], list[_Lens]()
    axis = out = 0
    for part in parts:
        if _has_moved(conversion, part):
            part, place = _with_arrays(conversion, part), out if is_basic else axis
            if (window := _window(conversion, part, sizes[axis], part.step < 0)) is None:
                return None
            if window.overhangs:
                views.append(_overhanging(place, window.start, window.size))
            else:
                starts[axis], sizes[axis] = window.start, window.size
            views += _views(place, window, part.step)
            part = _ALL
        elif is_basic and _is_inside(conversion, part, sizes[axis] if part is not None else 0):
            starts[axis], sizes[axis], part = part, 1, 0
        rest.append(part)
        axis, out = axis + _axes_of(part), out + (part is None or type(part) is slice)
    block = [_block(starts, sizes)] if sizes != [*x.shape] else []
    if not is_basic:
        return [*block, *views], tuple(rest)
    return [*block, _basic(tuple(rest), sizes), *views], None


def _views(axis: int, window: _Window, step: int) -> list[_Lens]:
    before = (_ALL,) * axis
    views = [_indexing((*before, window.mask.indices))] if window.mask else []
    views += [_reversing(axis)] if step < 0 else []
    return views + ([_indexing((*before, slice(None, None, abs(step))))] if abs(step) > 1 else [])


def _basic(index: tuple[Any, ...], sizes: Sequence[int]) -> _Lens:
    axes = [part for part in index if part is not None]
    pairs = zip(axes, sizes, strict=True)
    if all(part is _ALL or (type(part) is int and not part and size == 1) for part, size in pairs):
        return _Lens(lambda x: x[index], lambda x, part: part.reshape(x.shape))
    return _indexing(index)


def _through(lenses: Sequence[_Lens], x: Any, change: Callable[[Any], Any]) -> Any:
    if not lenses:
        return change(x)
    return lenses[0].put(x, _through(lenses[1:], lenses[0].get(x), change))


_UPDATES: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda _, new: new,
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": jnp.divide,
    "power": jnp.power,
    "min": jnp.minimum,
    "max": jnp.maximum,
}


class _Place:
    """What `x.at[index]` gives. JAX does whatever is not known to come out the same here."""

    def __init__(self, conversion: Conversion, x: Array, index: object) -> None:
        self._conversion, self._x, self._index = conversion, x, index

    def __getattr__(self, name: str) -> Any:
        theirs = getattr(self._x.at[self._index], name)
        return functools.partial(_update, self._conversion, self._x, self._index, name, theirs)


def _update(
    conversion: Conversion,
    x: Array,
    index: object,
    name: str,
    theirs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_known = name in _UPDATES and len(args) == 1 and not kwargs and x.dtype != np.bool_
    is_known &= name not in ("divide", "power") or arrays.is_inexact(x)
    # For a wider value, JAX warns.
    is_known = is_known and arrays.has_numbers(x) and jnp.result_type(x, args[0]) == x.dtype
    if not (found := is_known and _lenses(conversion, x, index)):
        return theirs(*args, **kwargs)
    (lenses, rest), (value,) = found, args

    def change(part: Array) -> Any:
        if rest is not None:
            return getattr(part.at[rest], name)(value)
        return _UPDATES[name](part, jnp.broadcast_to(value, part.shape)).astype(x.dtype)

    # XLA would repeat the update inside each later read, and so copy the array on every trip.
    updated = _through(lenses, x, change)
    updated = lax.optimization_barrier(updated) if conversion.region else updated
    return avals.conformed(updated, jax.typeof(x))


def _taken(conversion: Conversion, x: Array, index: object) -> Any:
    if not (found := _lenses(conversion, x, index)):
        return x[index]
    part = functools.reduce(lambda whole, lens: lens.get(whole), found[0], x)
    return part if found[1] is None else part[found[1]]


def item(conversion: Conversion, holder: Any, index: object) -> Callable[[], Any]:
    """`holder[index]`, for the user's own frame to call."""
    parts = index if type(index) is tuple else (index,)
    has_moved = any(_has_moved(conversion, part) for part in parts)
    if type(holder) is HostArray and (has_moved or any(map(arithmetic.is_traced, parts))):
        # NumPy widens ints, and raises for an index that is out of range.
        pairs = zip(parts, holder.shape, strict=False)
        fits = all(type(p) is slice or _is_inside(conversion, p, size) for p, size in pairs)
        conversion.unlike_numpy += not (fits and arrays.is_inexact(holder))
        holder = as_array(holder) if has_moved and not is_narrowed(holder) else holder
    if has_moved or any(id(part) in conversion.marks for part in parts):
        if isinstance(holder, jax.Array) and not is_host(holder):
            return functools.partial(_taken, conversion, holder, index)
        if (x := avals.array_behind_at(holder)) is not None:
            return functools.partial(_Place, conversion, x, index)
    return functools.partial(operator.getitem, holder, index)
