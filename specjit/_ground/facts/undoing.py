"""Saves what an object holds, so that changes to it can be listed and taken back."""

import array
import collections
import contextlib
import copy
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground.integrations import for_class
from specjit._ground.objects import kinds
from specjit._ground.objects.children import children
from specjit._ground.objects.kinds import ABSENT


class Change(NamedTuple):
    part: str
    """An "attribute", an "item", an "appended" item, the "members" or their order, or "state"."""
    key: Any = None
    old: Any = ABSENT
    new: Any = ABSENT


Filter = Callable[[Change], bool | None]
"""Whether to take a change back."""
Undo = Callable[[Filter], None]
COLLECTIONS = list, set, collections.deque


class Contents(NamedTuple):
    """What an object holds at one time."""

    attributes: Mapping[str, Any]
    items: dict[Any, Any] | list[Any] | None

    @classmethod
    def of(cls, value: object) -> "Contents":
        base: Any = kinds.native_base(type(value))
        items = list(base.__iter__(value)) if base in COLLECTIONS else None
        items = dict(base.items(value)) if issubclass(base, dict) else items  # type: ignore[assignment]
        return cls(children(value).attributes, items)


def everything(change: Change) -> bool:
    return True


def changes_since(undo: Undo) -> list[Change]:
    """Nothing is taken back."""
    changes: list[Change] = []
    undo(changes.append)
    return changes


def is_summarized(value: object) -> bool:
    """Whether only its pickled state gives away what it holds, as for a data frame."""
    cls: Any = type(value)
    has_state = bool(kinds.layout(cls).summarize) and cls.__getstate__ is not object.__getstate__
    return has_state and for_class(cls).is_undone_by_pickle


def sorts_itself(value: object) -> bool:
    """Whether only reading it may reorder its arrays, as for a sparse matrix."""
    return for_class(type(value)).canonicalizer(type(value)) is not None


def saved_meaning(value: object) -> Undo:
    """For such an object. Its arrays and its flags about them go back together, or not at all."""
    canonical: Any = for_class(type(value)).canonicalizer(type(value))
    before, attributes = copy.deepcopy(value), saved_attributes(value)
    arrays = [
        (it, vars(before)[name]) for name, it in vars(value).items() if type(it) is np.ndarray
    ]

    def undo(only: Filter) -> None:
        written = [(now, old) for now, old in arrays if not np.array_equal(now, old)]
        is_touched = written or changes_since(attributes)
        if is_touched and canonical(value) != canonical(before) and only(Change("state")):
            attributes(everything)
            for now, old in written:
                np.copyto(now, old)

    return undo


def saved(value: object) -> Iterator[Undo]:
    cls = type(value)
    if is_summarized(value):
        yield _saved_by_pickle(value)
    elif not (kinds.is_inert(value) or issubclass(cls, (kinds.Wrapper, *kinds.IMMUTABLE))):
        yield saved_attributes(value)
        if undo := _saved_contents(value, kinds.native_base(cls)):
            yield undo


def _saved_entries(
    part: str, read: Callable[[], Mapping[Any, object]], write: Callable[[Any, object], None]
) -> Undo:
    before = read()

    def undo(only: Filter) -> None:
        for change in differences(part, before, read()):
            if only(change):
                write(change.key, change.old)

    return undo


def differences(part: str, before: Mapping[Any, object], now: Mapping[Any, object]) -> list[Change]:
    keys = {**before, **now}
    changes = (Change(part, key, before.get(key, ABSENT), now.get(key, ABSENT)) for key in keys)
    return [each for each in changes if each.old is not each.new]


def saved_attributes(value: object) -> Undo:
    caches = for_class(type(value)).cache_attributes

    def read() -> Mapping[str, object]:
        found = children(value).attributes
        return {name: it for name, it in found.items() if name not in caches} if caches else found

    return _saved_entries("attribute", read, functools.partial(kinds.set_attribute, value))


def saved_entry(holder: Any, key: object) -> Undo:
    def read() -> dict[object, object]:
        with contextlib.suppress(LookupError):
            return {key: holder[key]}
        return {}

    return _saved_entries("item", read, functools.partial(_put, type(holder), holder))


def _put(base: Any, holder: object, key: object, item: object) -> None:
    base.__delitem__(holder, key) if item is ABSENT else base.__setitem__(holder, key, item)


def _saved_contents(value: Any, base: Any) -> Undo | None:
    if issubclass(base, dict):
        return _saved_mapping(value, base)
    if base in (*COLLECTIONS, bytearray):
        return _saved_collection(value, base)
    if base is np.ndarray:
        return _saved_array(value.view(np.ndarray)) if value.flags.writeable else None
    if base is array.array:
        return _saved_state(value.tobytes, functools.partial(_refill, value))
    if base is ContextVar:
        return _saved_variable(value)
    is_data = base is not object and not (callable(value) or isinstance(value, jax.Array))
    if is_data and hasattr(value, "__setstate__"):
        with contextlib.suppress(Exception):  # Without a state to pickle, there is none to undo.
            if (state := value.__reduce_ex__(4)[2]) is not None:
                return functools.partial(_restore_state, value, state)
    return None


def _saved_state(read: Callable[[], Any], write: Callable[[Any], object]) -> Undo:
    before = read()

    def undo(only: Filter) -> None:
        if read() != before and only(Change("state")):
            write(before)

    return undo


def _refill(numbers: Any, data: bytes) -> None:
    numbers[:] = array.array(numbers.typecode, data)


def _saved_variable(variable: ContextVar[Any]) -> Undo | None:
    try:
        before = variable.get()
    except LookupError:  # There is no way to unset it.
        return None
    return _saved_state(lambda: id(variable.get()), lambda _: variable.set(before))


def _saved_by_pickle(value: Any) -> Undo:
    return _saved_state(
        lambda: pickle.dumps(value.__getstate__()),
        lambda data: value.__setstate__(pickle.loads(data)),
    )


def _restore_state(value: Any, state: object, only: Filter) -> None:
    with contextlib.suppress(Exception):
        if pickle.dumps(value.__reduce_ex__(4)[2]) == pickle.dumps(state):
            return
    if only(Change("state")):
        value.__setstate__(state)


def are_same(first: Iterable[object], second: Iterable[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _saved_mapping(mapping: Any, base: Any) -> Undo:
    before = dict(base.items(mapping))

    def undo(only: Filter) -> None:
        now = dict(base.items(mapping))
        if are_same(now, before) and are_same(now.values(), before.values()):
            return
        for change in differences("item", before, now):
            if change.new is not ABSENT and only(change):
                _put(base, mapping, change.key, change.old)
        is_shuffled = not are_same((key for key in base.keys(mapping) if key in before), before)
        if is_shuffled and only(Change("members")):  # Some keys were removed or moved.
            base.clear(mapping)
            for key, item in before.items():
                base.__setitem__(mapping, key, item)

    return undo


def _saved_collection(collection: Any, base: Any) -> Undo:
    before = list(base.__iter__(collection))

    def undo(only: Filter) -> None:
        now = list(base.__iter__(collection))
        if are_same(now, before):
            return
        if base is not set and are_same(now[: len(before)], before):
            appended = now[len(before) :]
            # All or none, since a later call could not put some of them between the others.
            wanted = before if only(Change("appended", new=appended)) else now
        elif base is list and len(now) == len(before):
            changes = differences("item", dict(enumerate(before)), dict(enumerate(now)))
            undone = {each.key: each.old for each in changes if only(each)}
            wanted = [undone.get(*pair) for pair in enumerate(now)]
        else:
            wanted = before if only(Change("members", new=now)) else now
        if not are_same(now, wanted):
            base.clear(collection)
            (base.update if base is set else base.extend)(collection, wanted)

    return undo


def _saved_array(values: np.ndarray) -> Undo:
    before = values.copy()
    return _saved_state(values.tobytes, lambda _: np.copyto(values, before.reshape(values.shape)))
