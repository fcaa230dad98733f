"""The common form of the values that a variable has on several paths.

A form says which parts are the same on all of them, and which must pass through the program.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specjit._compiler.control_flow import arithmetic, assumptions, doubles, numbers
from specjit._compiler.control_flow.conversion import Conversion, leaves_of
from specjit._compiler.control_flow.doubles import Doubles
from specjit._compiler.control_flow.numbers import MANY, Number
from specjit._compiler.control_flow.refusals import Refusal, SoftRefusal
from specjit._compiler.values.operations import is_narrowed
from specjit._compiler.values.stand_ins import HostArray
from specjit._compiler.values.values import is_number
from specjit._ground.jax_api import avals, dimensions
from specjit._ground.objects import kinds
from specjit._ground.reasons import Reason, with_article

_LIST_BYTES = 1 << 20, 1 << 24, 1 << 28
"""By the trace's caution, the room for the items of one list."""
_FEW_ITEMS = 64

DEAD: Any = type("Dead", (), {})()
"""Stands for a value that nothing will read."""


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is Fixed and _is_same(self.value, other.value)


@dataclass(frozen=True)
class Leaf:
    aval: Any
    number: Number | None = field(compare=False)
    may_be_numpys: bool = field(default=False, compare=False)
    """Whether a write in place might have to reach the caller."""
    doubles: Doubles | None = None
    """Set for a Python float, whose exact value passes through the program in its place."""


class Node(NamedTuple):
    structure: Any
    children: tuple["Form", ...]
    is_own_list: bool = False


class Buffered(NamedTuple):
    prefix: tuple["Form", ...]
    length: Leaf
    item: "Form"
    capacity: int | None


Form = Fixed | Leaf | Node | Buffered
Combine = Callable[[Sequence[Number | None]], Number | None]


@dataclass(frozen=True, eq=False)
class GrowingList:
    """A list whose length the program decides: `prefix`, then the buffered items, then `extra`."""

    prefix: tuple[Any, ...]
    length: Any
    last: Any
    """The last buffered item, if there is one."""
    buffers: list[Any] | None
    """For each array in an item, those of all buffered items. None if their count has no bound."""
    item: Form
    extra: tuple[Any, ...] = ()


def tracers_in(value: object) -> Iterator[Any]:
    for leaf in leaves_of(value):
        if type(leaf) is GrowingList:
            yield from tracers_in((leaf.prefix, leaf.length, leaf.last, leaf.buffers, leaf.extra))
        elif arithmetic.is_traced(leaf):
            yield leaf


def _is_same(first: object, second: object) -> bool:
    are_atoms = type(first) is type(second) and type(first) in kinds.ATOMS
    return first is second or (are_atoms and repr(first) == repr(second))


def _is_leaf(value: object) -> bool:
    is_number = type(value) in (bool, int, float) or dimensions.is_symbolic(value)
    return is_number or isinstance(value, jax.Array)


def split(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """The structure of a container, and its items. A dict keeps its order."""
    if type(value) is dict:
        return (dict, tuple(value)), list(value.values())
    if type(value) in (list, tuple):
        return (type(value), len(value)), value
    if value is None or not (jax.tree_util.is_tree_node(type(value)) or isinstance(value, tuple)):
        return None
    is_root = iter([True])
    children, tree = jax.tree.flatten(value, is_leaf=lambda _: not next(is_root, False))
    return None if jax.tree_util.treedef_is_leaf(tree) and children else ((None, tree), children)


def _name(value: Any) -> str:
    if isinstance(value, jax.Array):
        return str(jax.typeof(value).str_short())
    size = f" of {len(value)}" if type(value) in (dict, list, tuple) else ""
    return "None" if value is None else f"{with_article(type(value).__name__)}{size}"


def _differing(first: object, second: object) -> SoftRefusal:
    other = "a different one" if _name(first) == _name(second) else _name(second)
    return SoftRefusal(Reason.PATHS_DIFFER(first=_name(first), second=other))


def _loses_attributes(value: object, parts: Any) -> bool:
    (kind, layout), children = parts
    attributes = set() if kind else set(kinds.instance_dict(value))
    return bool(attributes and attributes - set(kinds.instance_dict(layout.unflatten(children))))


@dataclass
class Unifier:
    conversion: Conversion
    combine: Combine = numbers.join
    """Gets what is known of each value at one leaf."""
    is_result: bool = False
    """Whether the values are being returned, so that no list in them can be appended to."""
    is_carry: bool = False
    """Whether this makes or checks a guess at a loop's carry, which is traced again if wrong."""

    def unify(self, values: Sequence[object], opens: bool = False) -> Form:
        """With `opens`, even a number that is the same in all passes through the program."""
        live = [value for value in values if value is not DEAD]
        is_alone = len(live) == 1 and next(tracers_in(live), None) is not None
        is_alone = is_alone and (self.is_carry or not self.conversion.is_older(live[0]))
        if not live or (not (is_alone or opens) and all(_is_same(live[0], v) for v in live)):
            return Fixed(live[0] if live else DEAD)
        if all(map(_is_leaf, live)):
            return self._leaf(live)
        if self._grows(live):
            return self._buffered(values)
        parts = list(map(split, live))
        if all(_is_same(live[0], value) for value in live) and not parts[0]:
            return Fixed(live[0])
        for value, part in zip(live[1:], parts[1:], strict=True):
            if not (part and parts[0] and part[0] == parts[0][0]):
                raise _differing(live[0], value)
        return self._node(values, live, opens)

    def _node(self, values: Sequence[object], live: Sequence[object], opens: bool) -> Node:
        conversion = self.conversion
        is_own_list = all(id(value) in conversion.own_lists for value in live)
        if type(live[0]) is not tuple and not is_own_list:
            conversion.joined.update((id(value), value) for value in live)
        parts: list[Any] = [value is not DEAD and split(value) for value in values]
        if any(part and _loses_attributes(v, part) for v, part in zip(values, parts, strict=True)):
            raise SoftRefusal(Reason.OUTSIDE_PYTREE(cls=with_article(type(live[0]).__name__)))
        structure, first = next(filter(None, parts))
        columns = ([part[1][i] if part else DEAD for part in parts] for i in range(len(first)))
        return Node(structure, tuple(self.unify(each, opens) for each in columns), is_own_list)

    def _leaf(self, live: Sequence[Any]) -> Leaf:
        known = [arithmetic.describe(self.conversion, value) for value in live]
        for each in filter(None, known):
            arithmetic.check_fits(each)
        if any(is_narrowed(value) and not is_number(value) for value in live):
            raise SoftRefusal(Reason.NUMPY_IN_LOOP())
        types = [jax.typeof(0 if dimensions.is_symbolic(value) else value) for value in live]
        # `total = 0` may become a float, so long as nothing can tell.
        floats = [each for each in types if jnp.issubdtype(each.dtype, jnp.floating)]
        floats, outside = sorted(floats, key=lambda it: it.weak_type), self.conversion.surroundings
        for at, number in enumerate(known):
            is_int = number and number.kind is int and number.is_pure and numbers.is_exact(number)
            # Where no guard can tell the paths apart, `0.0` may become a narrower float too.
            is_zero = outside.is_abstract and number and number.constants == frozenset([0])
            if floats and ((is_int and outside.attempt.widens_ints) or is_zero):
                types[at] = types[at].update(dtype=floats[0].dtype)
        for value, each in zip(live, types, strict=True):
            if (each.shape, each.dtype) != (types[0].shape, types[0].dtype):
                raise _differing(live[0], value)
        widest = avals.widest(types)
        if any(each.weak_type != widest.weak_type for each in types):
            self.conversion.promoted.add(widest.dtype)
        shared = (type(v) is HostArray and v.state.is_shared for v in live)
        is_numpys = any(shared) or not self.conversion.numpy_arrays.keys().isdisjoint(map(id, live))
        number = self.combine(known)
        is_float = number and number.is_pure and widest.dtype.kind == "f" and widest.weak_type
        is_double = is_float and self.combine is not _forgetting
        if is_double and not doubles.are_possible():
            raise Refusal(Reason.PYTHON_ARITHMETIC(action="carries a Python float"))
        return Leaf(widest, number, is_numpys, self.conversion.doubles if is_double else None)

    def _grows(self, live: Sequence[Any]) -> bool:
        own_lists = self.conversion.own_lists
        is_own = [type(value) is GrowingList or id(value) in own_lists for value in live]
        is_list = all(type(value) in (GrowingList, list) for value in live)
        if not (is_list and (any if self.is_result else all)(is_own)):
            return False
        return GrowingList in map(type, live) or len(set(map(len, live))) > 1

    def _buffered(self, values: Sequence[Any]) -> Buffered:
        live = [value for value in values if value is not DEAD]
        starts = [value.prefix if type(value) is GrowingList else value for value in live]
        size = min(map(len, starts))
        items = [item for start in starts for item in start[size:]]
        lists = [value for value in live if type(value) is GrowingList]
        items += [item for each in lists for item in (each.last, *each.extra)]
        lengths = [value.length if type(value) is GrowingList else len(value) for value in live]
        length = self._leaf(lengths)
        try:
            item = Unifier(self.conversion, _forgetting).unify(items, opens=True)
        except SoftRefusal as refusal:
            raise SoftRefusal(Reason.ITEMS_DIFFER(how=refusal.cause)) from None
        assert length.number
        capacity = int(length.number.interval.high) - size
        width = sum(each.size * each.dtype.itemsize for each in avals_of(item) if is_sized(each))
        is_bounded = capacity < MANY
        if self.conversion.limits_lists and assumptions.may_guess(self.conversion):
            room = _LIST_BYTES[self.conversion.surroundings.attempt.caution]
            capacity = min(capacity, max(room // max(width, 1), _FEW_ITEMS))
        is_bounded &= capacity * width <= _LIST_BYTES[-1]
        sure = [each for each in lists if each is values[0] or not self.is_carry]
        is_whole = is_bounded and all(each.buffers is not None for each in sure)
        prefix = tuple(self.unify([start[i] for start in starts]) for i in range(size))
        return Buffered(prefix, length, item, capacity if is_whole else None)


def is_sized(array: object) -> bool:
    return not any(map(dimensions.is_symbolic, getattr(array, "shape", ())))


def _forgetting(known: Sequence[Number | None]) -> Number | None:
    """An item may come from any trip, so only its type is sure."""
    number = numbers.join(known)
    if number is None:
        return None
    interval = numbers.limits_of(number.kind)
    return Number(number.kind, interval, number.is_pure, since=-1)


def avals_of(form: Form) -> list[Any]:
    if type(form) is Node:
        return [aval for child in form.children for aval in avals_of(child)]
    if type(form) is Buffered:
        rows = avals_of(form.item) if form.capacity is not None else []
        inner = avals_of(Node(None, (*form.prefix, form.length, form.item)))
        return inner + [avals.stacked(aval, form.capacity) for aval in rows]
    if type(form) is Leaf and form.doubles:
        return [avals.stacked(form.aval.update(dtype=np.dtype(np.uint32), weak_type=False), 2)]
    return [form.aval] if type(form) is Leaf else []


def with_numbers(form: Form, change: Callable[[Number], Number]) -> Form:
    if type(form) is Node:
        return form._replace(children=tuple(with_numbers(c, change) for c in form.children))
    if type(form) is Buffered:
        return form._replace(length=with_numbers(form.length, change))  # type: ignore[arg-type]
    if type(form) is Leaf and form.number:
        return dataclasses.replace(form, number=change(form.number))
    return form


def numbers_in(form: Form, value: object) -> Iterator[tuple[Number, Any]]:
    """The numbers of `form`, each with the part of `value` that is in its place."""
    if type(form) is Leaf and form.number:
        yield form.number, value
    elif type(form) is Buffered and type(value) is GrowingList:
        yield from numbers_in(form.length, value.length)
    elif type(form) is Node and (parts := split(value)) and parts[0] == form.structure:
        for child, item in zip(form.children, parts[1], strict=True):
            yield from numbers_in(child, item)


# ---- From a value to the arrays of its form, and back ----


Read = Callable[[Any], Any]


def flatten(form: Form, value: object, read: Read) -> list[Any]:
    """The arrays to pass through, with None for those that are dead. `read` renews a tracer."""
    if value is DEAD:
        return [None] * len(avals_of(form))
    if type(form) is Node:
        parts: Any = split(value)
        pairs = zip(form.children, parts[1], strict=True)
        return [array for child, item in pairs for array in flatten(child, item, read)]
    if type(form) is Buffered:
        return _flatten_list(form, value, read)
    if type(form) is Leaf and form.doubles:
        return [avals.conformed(form.doubles.exact(value, read), *avals_of(form))]
    return [avals.conformed(read(value), form.aval)] if type(form) is Leaf else []


def filled(arrays: Sequence[object], types: Sequence[object]) -> list[Any]:
    pairs = zip(arrays, types, strict=True)
    return [avals.zeros(aval) if array is None else array for array, aval in pairs]


def _flatten_list(form: Buffered, value: Any, read: Read) -> list[Any]:
    if type(value) is not GrowingList:
        value = GrowingList(tuple(value), len(value), DEAD, [], form.item)
    pairs = zip(form.prefix, value.prefix, strict=False)
    arrays = [array for child, item in pairs for array in flatten(child, item, read)]
    arrays += flatten(form.length, value.length, read)
    last = flatten(form.item, value.extra[-1] if value.extra else value.last, read)
    if (older := value.prefix[len(form.prefix) :]) and not value.extra:
        has_none = read(value.length) == len(value.prefix)
        sides = zip(flatten(form.item, older[-1], read), last, strict=True)
        last = [a if b is None else avals.select(has_none, a, b) for a, b in sides]
    return arrays + last + ([] if form.capacity is None else _buffers(form, value, read))


def _buffers(form: Buffered, growing: GrowingList, read: Read) -> list[Any]:
    """All the items that are not in the form's prefix."""
    if growing.buffers is None:
        raise Refusal(Reason.LIST_UNBOUNDED())
    older, extra = growing.prefix[len(form.prefix) :], growing.extra
    types = [avals.stacked(aval, form.capacity) for aval in avals_of(form.item)]
    buffers = filled([None] * len(types), types)
    for at, rows in enumerate(map(read, growing.buffers)):
        if older or rows.shape != types[at].shape:
            rows = rows[: len(buffers[at]) - len(older)].astype(types[at].dtype)
            rows = lax.dynamic_update_slice_in_dim(buffers[at], rows, len(older), 0)
        buffers[at] = avals.conformed(rows, types[at])
    end = read(growing.length) - len(form.prefix)
    places = [*range(len(older)), *(end - back for back in range(len(extra), 0, -1))]
    for place, item in zip(places, [*older, *extra], strict=True):
        pairs = zip(buffers, flatten(form.item, item, read), strict=True)
        buffers = [lax.dynamic_update_index_in_dim(rows, row, place, 0) for rows, row in pairs]
    return [avals.conformed(*pair) for pair in zip(buffers, types, strict=True)]


def assemble(structure: Any, children: Sequence[object]) -> object:
    kind, layout = structure
    if kind is dict:
        return dict(zip(layout, children, strict=True))
    return kind(children) if kind else layout.unflatten(children)


def build(
    conversion: Conversion, form: Form, arrays: Iterator[Any], is_final: bool = False
) -> object:
    """The value that has this form, and these arrays. If it `is_final`, it is no loop's carry."""
    if type(form) is Fixed:
        return form.value
    if type(form) is Buffered:
        prefix = tuple(build(conversion, child, arrays) for child in form.prefix)
        length = build(conversion, form.length, arrays, is_final)
        last = build(conversion, form.item, arrays)
        is_whole = form.capacity is not None
        buffers = [next(arrays) for _ in avals_of(form.item)] if is_whole else None
        conversion.has_growing_lists = True
        return GrowingList(prefix, length, last, buffers, form.item)
    if type(form) is Node:
        children = [build(conversion, child, arrays, is_final) for child in form.children]
        value = assemble(form.structure, children)
        (conversion.own_lists if form.is_own_list else conversion.joined)[id(value)] = value
        return value
    assert type(form) is Leaf
    if is_final and form.number and form.number.is_constant and form.aval.dtype.kind == "i":
        next(arrays)
        return int(form.number.interval.low)
    if form.doubles:
        array = form.doubles.seen(next(arrays))
    else:
        array = avals.conformed(next(arrays), form.aval)
        array = avals.anew(array) if form.number else array
    array = conversion.mark(array, form.number) if form.number else array
    conversion.joined[id(array)] = array
    if form.may_be_numpys:
        conversion.numpy_arrays[id(array)] = array
    return array
