"""Takes a value apart into the arrays of its form, and builds it again from them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import lax

from specjit._compiler.control_flow import forms
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.forms import (
    DEAD,
    Buffered,
    Fixed,
    Form,
    History,
    Leaf,
    Node,
    avals_of,
)
from specjit._compiler.control_flow.refusals import Refusal
from specjit._ground.jax_api import avals
from specjit._ground.reasons import Reason

Read = Callable[[Any], Any]


def flatten(form: Form, value: Any, read: Read) -> list[Any]:
    """The arrays to pass through, with None for those that are dead. `read` renews a tracer."""
    if value is DEAD:
        return [None] * len(avals_of(form))
    if type(form) is Node:
        parts: Any = forms.split(value)
        pairs = zip(form.children, parts[1], strict=True)
        return [array for child, item in pairs for array in flatten(child, item, read)]
    if type(form) is Buffered:
        return _flatten_list(form, value, read)
    return [avals.conformed(read(value), form.aval)] if type(form) is Leaf else []


def filled(arrays: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    pairs = zip(arrays, types, strict=True)
    return [avals.zeros(aval) if array is None else array for array, aval in pairs]


def _flatten_list(form: Buffered, value: Any, read: Read) -> list[Any]:
    if type(value) is not History:
        value = History(tuple(value), len(value), DEAD, [], form.item)
    pairs = zip(form.prefix, value.prefix, strict=False)
    arrays = [array for child, item in pairs for array in flatten(child, item, read)]
    arrays += flatten(form.length, value.length, read)
    last = flatten(form.item, value.extra[-1] if value.extra else value.last, read)
    if (older := value.prefix[len(form.prefix) :]) and not value.extra:
        has_none = read(value.length) == len(value.prefix)
        sides = zip(flatten(form.item, older[-1], read), last, strict=True)
        last = [a if b is None else avals.select(has_none, a, b) for a, b in sides]
    return arrays + last + ([] if form.capacity is None else _buffers(form, value, read))


def _buffers(form: Buffered, history: History, read: Read) -> list[Any]:
    """All the items that are not in the form's prefix."""
    if history.buffers is None:
        raise Refusal(Reason.LIST_UNBOUNDED())
    older, extra = history.prefix[len(form.prefix) :], history.extra
    types = [avals.stacked(aval, form.capacity) for aval in avals_of(form.item)]
    buffers = filled([None] * len(types), types)
    for at, rows in enumerate(map(read, history.buffers)):
        if older or rows.shape != types[at].shape:
            rows = rows[: len(buffers[at]) - len(older)].astype(types[at].dtype)
            rows = lax.dynamic_update_slice_in_dim(buffers[at], rows, len(older), 0)
        buffers[at] = avals.conformed(rows, types[at])
    end = read(history.length) - len(form.prefix)
    places = [*range(len(older)), *(end - back for back in range(len(extra), 0, -1))]
    for place, item in zip(places, [*older, *extra], strict=True):
        pairs = zip(buffers, flatten(form.item, item, read), strict=True)
        buffers = [lax.dynamic_update_index_in_dim(rows, row, place, 0) for rows, row in pairs]
    return [avals.conformed(*pair) for pair in zip(buffers, types, strict=True)]


def assemble(structure: Any, children: Sequence[Any]) -> Any:
    kind, layout = structure
    if kind is dict:
        return dict(zip(layout, children, strict=True))
    return kind(children) if kind else layout.unflatten(children)


def build(conversion: Conversion, form: Form, arrays: Iterator[Any]) -> Any:
    """The value that has this form, and these arrays."""
    if type(form) is Fixed:
        return form.value
    if type(form) is Buffered:
        prefix = tuple(build(conversion, child, arrays) for child in form.prefix)
        length, last = build(conversion, form.length, arrays), build(conversion, form.item, arrays)
        is_whole = form.capacity is not None
        buffers = [next(arrays) for _ in avals_of(form.item)] if is_whole else None
        conversion.has_histories = True
        return History(prefix, length, last, buffers, form.item)
    if type(form) is Node:
        value = assemble(form.structure, [build(conversion, c, arrays) for c in form.children])
        (conversion.histories if form.is_history else conversion.joined)[id(value)] = value
        return value
    assert type(form) is Leaf
    array = avals.conformed(next(arrays), form.aval)
    array = conversion.mark(avals.anew(array), form.number) if form.number else array
    conversion.joined[id(array)] = array
    return array
