"""What a `for` goes over, if each item can be found from its position alone."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from specjit._compiler.control_flow import arithmetic, slices
from specjit._compiler.control_flow.arithmetic import is_traced
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.values.stand_ins import is_host
from specjit._ground.jax_api import dimensions


class Indexed(NamedTuple):
    """The items for the positions of a range, whose start and stop may be traced."""

    start: Any
    stop: Any
    step: int
    item: Callable[[Any], Any] = lambda position: position

    @property
    def count(self) -> int | None:  # type: ignore[override]
        is_static = not (is_traced(self.start) or is_traced(self.stop))
        return len(range(*self[:3])) if is_static else None


def indexed(conversion: Conversion, items: Any) -> Indexed | None:
    if type(items) is Indexed:
        return items
    if type(items) is range:
        return Indexed(items.start, items.stop, items.step)
    if isinstance(items, jax.Array) and items.ndim and type(items.shape[0]) is int:
        return Indexed(0, items.shape[0], 1, lambda at: slices.item(conversion, items, at)())
    return None


def as_python(items: Any) -> Any:
    """For a function that is not known to take an `Indexed`."""
    if type(items) is not Indexed:
        return items
    positions = range(*map(operator.index, items[:3]))
    return (
        positions if items.item is Indexed._field_defaults["item"] else map(items.item, positions)
    )


def traced_range(conversion: Conversion, *bounds: Any) -> Indexed | range:
    """A Python int that is an argument becomes a literal, as elsewhere."""

    def bound(value: Any) -> Any:
        if (
            is_traced(value)
            and not (is_host(value) and value.owner.is_decided_on_host(value))
            and value.dtype.kind in "iu"
        ):
            is_literal = conversion.surroundings.is_literal(value) and not conversion.number_of(
                value
            )
            number = None if is_literal else arithmetic.as_int(conversion, value)
            return operator.index(value) if number is None else number
        if dimensions.is_symbolic(value):
            known = arithmetic.describe(conversion, value)
            return conversion.mark(jax.numpy.asarray(value), known)  # type: ignore[arg-type]
        return operator.index(value)

    if not 1 <= len(bounds) <= 3:
        return range(*bounds)
    start, stop = map(bound, bounds[:2] if bounds[1:] else (0, *bounds))
    step = operator.index(bounds[2]) if bounds[2:] else 1
    if step and (is_traced(start) or is_traced(stop)):
        return Indexed(start, stop, step)
    return range(start, stop, step)


def combined(
    conversion: Conversion, function: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> Indexed | None:
    """`enumerate`, `zip` or `reversed`. None unless Python would give the same items."""
    if function is enumerate and 1 <= len(args) + len(kwargs) <= 2 and args:
        first = [*args[1:], kwargs.get("start") if kwargs else 0][0]
        inner = indexed(conversion, args[0])
        if type(first) is not int or inner is None or inner.count is None:
            return None
        args, kwargs, function = [range(first, first + inner.count), inner], {}, zip
    parts = [each for each in (indexed(conversion, arg) for arg in args) if each is not None]
    if not parts or len(parts) < len(args):
        return None
    if function is reversed and not (kwargs or args[1:]):
        return _reversed(conversion, args[0], parts[0])
    counts = [each.count for each in parts if each.count is not None]
    is_strict = kwargs.get("strict", False) is not False
    if function is not zip or len(counts) < len(parts) or kwargs.keys() - {"strict"}:
        return None
    if is_strict and len({*counts}) > 1:
        return None
    return Indexed(0, min(counts), 1, lambda n: tuple(_nth(conversion, parts, n)))


def _reversed(conversion: Conversion, given: object, part: Indexed) -> Indexed | None:
    if type(given) is Indexed and part.item is not Indexed._field_defaults["item"]:
        return None  # Python cannot reverse a `zip`.
    if part.count is not None:
        backwards = range(*part[:3])[::-1]
        return Indexed(backwards.start, backwards.stop, backwards.step, part.item)
    if abs(part.step) != 1:
        return None
    ends = (arithmetic.operate(conversion, "sub", end, part.step) for end in part[1::-1])
    return Indexed(next(ends), next(ends), -part.step)


def _nth(conversion: Conversion, parts: Sequence[Indexed], n: Any) -> Iterator[Any]:
    for part in parts:
        at = n if part.step == 1 else arithmetic.operate(conversion, "mul", n, part.step)
        yield part.item(arithmetic.operate(conversion, "add", at, part.start) if part.start else at)
