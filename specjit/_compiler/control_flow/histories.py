"""What a function may do with a list whose length the program decides."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjit._compiler.control_flow import arithmetic, branches, forms, passing
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.forms import History
from specjit._compiler.control_flow.refusals import Mismatch
from specjit._compiler.control_flow.regions import Scope
from specjit._compiler.rewrite.syntax import Site
from specjit._ground.reasons import Reason


def append(conversion: Conversion, items: Any, item: Any) -> Any:
    """A longer list. The old one stays as it is, for the other paths."""
    if type(items) is History:
        length = arithmetic.operate(conversion, "add", items.length, 1)
        return dataclasses.replace(items, length=length, extra=(*items.extra, item))
    longer = conversion.born([*items, item])
    conversion.histories[id(longer)] = longer
    return longer


def _least(conversion: Conversion, history: History) -> float:
    number = conversion.number_of(history.length)
    return number.interval.low if number else 0


def last(scope: Scope, site: Site, history: History) -> Any:
    conversion, fixed = scope.conversion, len(history.prefix)
    if history.extra or _least(conversion, history) > fixed:
        return history.extra[-1] if history.extra else history.last
    if not fixed and conversion.region:
        raise conversion.refuse(Reason.CAN_RAISE(error="at the end of an empty list"), Mismatch)
    has_more = arithmetic.operate(conversion, "gt", history.length, fixed)
    return branches.choose(scope, site, has_more, lambda: history.last, lambda: history.prefix[-1])


def listed(conversion: Conversion, history: History) -> list[Any]:
    """The real list, behind a guard on its length."""
    if conversion.region:
        raise conversion.refuse(Reason.LIST_GROWS())
    if history.buffers is None:
        raise conversion.refuse(Reason.LIST_UNBOUNDED())
    count = int(history.length) - len(history.prefix) - len(history.extra)
    rows = (iter([buffer[at] for buffer in history.buffers]) for at in range(count))
    items = [passing.build(conversion, history.item, row) for row in rows]
    return conversion.born([*history.prefix, *items, *history.extra])  # type: ignore[no-any-return]


def padded(conversion: Conversion, history: History) -> Any:
    """A tree of arrays that have a row for each item, and then padding. None if items differ."""
    if history.buffers is None:
        raise conversion.refuse(Reason.LIST_UNBOUNDED())
    try:
        form: Any = forms.Unifier(conversion, is_result=True).unify([[], history])
    except Mismatch:
        return None
    if form.capacity is None:
        raise conversion.refuse(Reason.LIST_UNBOUNDED())
    buffers = passing.flatten(form, history, lambda value: value)[-len(history.buffers) :]
    return _tree(form.item, iter(buffers)) if history.buffers and _is_arrays(form.item) else None


def _is_arrays(form: forms.Form) -> bool:
    if type(form) is forms.Node:
        return all(map(_is_arrays, form.children))
    if type(form) is forms.Leaf:
        return not (form.number and form.number.kind is int and form.aval.dtype.kind == "f")
    return form == forms.Fixed(None)


def _tree(form: Any, buffers: Any) -> Any:
    if type(form) is forms.Node:
        return passing.assemble(form.structure, [_tree(child, buffers) for child in form.children])
    return next(buffers) if type(form) is forms.Leaf else None


def stacked(conversion: Conversion, history: History) -> Any:
    """`jnp.stack` of it, as a selection by a mask. None if it must be listed first."""
    if conversion.region or not isinstance(rows := padded(conversion, history), jax.Array):
        return None
    if _least(conversion, history) < 1 and not history.length > 0:
        return None
    return rows[jnp.arange(len(rows)) < history.length]


def replace_all(conversion: Conversion, result: Any, replace: Callable[[History], Any]) -> Any:
    """Call this on what a function returns. Its caller may have other names for the lists in it."""
    if type(result) is History:
        return replace(result)
    if type(result) not in (list, tuple, dict) or not (
        conversion.histories or conversion.has_histories
    ):
        return result
    conversion.histories.pop(id(result), None)
    old = list(result.values() if type(result) is dict else result)
    new = [replace_all(conversion, item, replace) for item in old]
    if all(map(operator.is_, old, new)):
        return result
    return dict(zip(result, new, strict=True)) if type(result) is dict else type(result)(new)
