"""What a function may do with a list whose length the program decides."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjit._compiler.control_flow import arithmetic, assumptions, branches, forms
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.forms import GrowingList
from specjit._compiler.control_flow.refusals import SoftRefusal
from specjit._compiler.control_flow.regions import Locals
from specjit._compiler.rewrite.rewriter import Fork
from specjit._ground.reasons import Reason


def append(conversion: Conversion, items: Any, item: Any) -> Any:
    """A longer list. The old one stays as it is, for the other paths."""
    if type(items) is GrowingList:
        length = arithmetic.operate(conversion, "add", items.length, 1)
        return dataclasses.replace(items, length=length, extra=(*items.extra, item))
    longer = conversion.note_new([*items, item])
    conversion.own_lists[id(longer)] = longer
    return longer


def _least(conversion: Conversion, growing: GrowingList) -> float:
    number = arithmetic.describe(conversion, growing.length)
    return number.interval.low if number else 0


def _check_room(conversion: Conversion, growing: GrowingList, room: int) -> None:
    """A loop goes on past the end of a buffer that was only a guess, and the last row is lost."""
    number = arithmetic.describe(conversion, growing.length)
    if not number or number.interval.high > room:
        assumptions.assume(conversion, jnp.asarray(growing.length <= room), is_guess=True)


def last(scope: Locals, site: Fork, growing: Any) -> object:
    if type(growing) is not GrowingList:
        return growing[-1]
    conversion, fixed = scope.conversion, len(growing.prefix)
    if growing.extra or _least(conversion, growing) > fixed:
        return growing.extra[-1] if growing.extra else growing.last
    if not fixed and conversion.region:
        raise conversion.refuse(Reason.CAN_RAISE(error="at the end of an empty list"), SoftRefusal)
    has_more = arithmetic.operate(conversion, "gt", growing.length, fixed)
    return branches.choose(scope, site, has_more, lambda: growing.last, lambda: growing.prefix[-1])


def listed(conversion: Conversion, growing: GrowingList) -> list[Any]:
    """The real list, behind a guard on its length."""
    if conversion.region:
        raise conversion.refuse(Reason.LIST_GROWS())
    if growing.buffers is None:
        raise conversion.refuse(Reason.LIST_UNBOUNDED())
    others = len(growing.prefix) + len(growing.extra)
    for buffer in growing.buffers[:1]:
        _check_room(conversion, growing, others + len(buffer))
    count = int(growing.length) - others
    columns = [jnp.unstack(buffer[:count]) if count else () for buffer in growing.buffers]
    rows = (iter([column[at] for column in columns]) for at in range(count))
    items = [forms.build(conversion, growing.item, row) for row in rows]
    return conversion.note_new([*growing.prefix, *items, *growing.extra])  # type: ignore[no-any-return]


def padded(conversion: Conversion, growing: GrowingList) -> Any:
    """A tree of arrays that have a row for each item, and then padding. None if items differ."""
    if growing.buffers is None:
        raise conversion.refuse(Reason.LIST_UNBOUNDED())
    try:
        form: Any = forms.Unifier(conversion, is_result=True).unify([[], growing])
    except SoftRefusal:
        return None
    if form.capacity is None:
        raise conversion.refuse(Reason.LIST_UNBOUNDED())
    if growing.buffers:
        _check_room(conversion, growing, form.capacity)
    buffers = forms.flatten(form, growing, lambda value: value)[-len(growing.buffers) :]
    return _tree(form.item, iter(buffers)) if growing.buffers and _is_arrays(form.item) else None


def _is_arrays(form: forms.Form) -> bool:
    if type(form) is forms.Node:
        return all(map(_is_arrays, form.children))
    if type(form) is forms.Leaf:
        return not (form.number and form.number.kind is int and form.aval.dtype.kind == "f")
    return form == forms.Fixed(None)


def _tree(form: Any, buffers: Any) -> object:
    if type(form) is forms.Node:
        return forms.assemble(form.structure, [_tree(child, buffers) for child in form.children])
    return next(buffers) if type(form) is forms.Leaf else None


def stacked(conversion: Conversion, growing: GrowingList) -> Any:
    """`jnp.stack` of it, as a selection by a mask. None if it must be listed first."""
    if conversion.region or not isinstance(rows := padded(conversion, growing), jax.Array):
        return None
    if type(growing.length) is int:
        return rows[: growing.length] if growing.length else None
    if _least(conversion, growing) < 1 and not growing.length > 0:
        return None
    return rows[jnp.arange(len(rows)) < growing.length]


def replace_all(
    conversion: Conversion, result: Any, replace: Callable[[GrowingList], Any]
) -> object:
    """Call this on what a function returns. Its caller may have other names for the lists in it."""
    if type(result) is GrowingList:
        return replace(result)
    has_lists = conversion.own_lists or conversion.has_growing_lists
    if type(result) not in (list, tuple, dict) or not has_lists:
        return result
    conversion.own_lists.pop(id(result), None)
    old = list(result.values() if type(result) is dict else result)
    new = [replace_all(conversion, item, replace) for item in old]
    if all(map(operator.is_, old, new)):
        return result
    return dict(zip(result, new, strict=True)) if type(result) is dict else type(result)(new)
