"""Saves the state of one object, so that a trace's changes can be undone in place."""

import collections
import contextlib
import functools
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from specjit._ground.objects import kinds

Filter = Callable[[Any, Any], bool]
"""Given the old and the new value of something that changed, whether to undo that."""
Undo = Callable[[Filter], None]
GROWN = object()
"""The old value for what only accumulates: an appended item, a random state, an array."""


def everything(old: Any, new: Any) -> bool:
    return True


def save(value: Any) -> Iterator[Undo]:
    cls = type(value)
    if cls is types.CellType:
        yield _save_cell(value)
    elif issubclass(cls, type):
        yield _save_class(value)
    elif not (kinds.is_inert(value) or issubclass(cls, (kinds.Wrapper, *kinds.IMMUTABLE))):
        yield _save_mapping(kinds.instance_dict(value), dict)
        for slot in kinds.slots_of(cls):
            yield _save_slot(value, slot)
        if undo := _save_contents(value, kinds.native_base(cls)):
            yield undo


def _save_contents(value: Any, base: Any) -> Undo | None:
    if issubclass(base, dict):
        return _save_mapping(value, base)
    if base in (list, set, collections.deque, bytearray):
        return _save_collection(value, base)
    if base is np.ndarray:
        return _save_array(value.view(np.ndarray)) if value.flags.writeable else None
    is_data = base is not object and not (callable(value) or isinstance(value, jax.Array))
    if is_data and hasattr(value, "__setstate__"):
        with contextlib.suppress(Exception):  # Without a state to pickle, there is none to undo.
            if (state := value.__reduce_ex__(4)[2]) is not None:
                return functools.partial(_restore_state, value, state)
    return None


def _restore_state(value: Any, state: Any, only: Filter) -> None:
    with contextlib.suppress(Exception):
        if pickle.dumps(value.__reduce_ex__(4)[2]) == pickle.dumps(state):
            return
    if only(GROWN, None):
        value.__setstate__(state)


def _same(first: Any, second: Any) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _save_mapping(mapping: Any, base: Any) -> Undo:
    saved = dict(base.items(mapping))

    def undo(only: Filter) -> None:
        now = dict(base.items(mapping))
        if _same(now, saved) and _same(now.values(), saved.values()):
            return
        for key, item in now.items():
            if key not in saved and only(kinds.ABSENT, item):
                base.__delitem__(mapping, key)
            elif key in saved and item is not saved[key] and only(saved[key], item):
                base.__setitem__(mapping, key, saved[key])
        is_shuffled = not _same((key for key in base.keys(mapping) if key in saved), saved)
        if is_shuffled and only(kinds.ABSENT, kinds.ABSENT):  # Some keys were removed or moved.
            base.clear(mapping)
            for key, item in saved.items():
                base.__setitem__(mapping, key, item)

    return undo


def _save_collection(collection: Any, base: Any) -> Undo:
    saved = list(base.__iter__(collection))

    def undo(only: Filter) -> None:
        now = list(base.__iter__(collection))
        if _same(now, saved):
            return
        if base is not set and _same(now[: len(saved)], saved):
            wanted = saved + [item for item in now[len(saved) :] if not only(GROWN, item)]
        elif only(kinds.ABSENT, kinds.ABSENT):
            wanted = saved
        else:
            old = set(map(id, saved))
            wanted = [item for item in now if id(item) in old or not only(kinds.ABSENT, item)]
        if not _same(now, wanted):
            base.clear(collection)
            (base.update if base is set else base.extend)(collection, wanted)

    return undo


def _save_array(array: Any) -> Undo:
    saved = array.copy()

    def undo(only: Filter) -> None:
        if array.tobytes() != saved.tobytes() and only(GROWN, None):
            np.copyto(array, saved.reshape(array.shape))

    return undo


def _saver(
    read: Callable[[], Any], write: Callable[[Any], None], delete: Callable[[], None]
) -> Undo:
    def current() -> Any:
        try:
            return read()
        except (AttributeError, LookupError, ValueError):
            return kinds.ABSENT

    saved = current()

    def undo(only: Filter) -> None:
        if (now := current()) is not saved and only(saved, now):
            delete() if saved is kinds.ABSENT else write(saved)

    return undo


def _save_slot(value: Any, slot: Any) -> Undo:
    accessors = slot.__get__, slot.__set__, slot.__delete__
    return _saver(*(functools.partial(accessor, value) for accessor in accessors))


def _save_cell(cell: types.CellType) -> Undo:
    return _save_slot(cell, vars(types.CellType)["cell_contents"])


def save_entry(namespace: Any, name: Any) -> Undo:
    accessors: Any = namespace.__getitem__, namespace.__setitem__, namespace.__delitem__
    return _saver(*(functools.partial(accessor, name) for accessor in accessors))


def attribute_undo(value: Any, name: str, old: Any) -> Undo:
    slot = next((slot for slot in kinds.slots_of(type(value)) if slot.__name__ == name), None)

    def undo(only: Filter) -> None:
        attributes = kinds.instance_dict(value)
        if not only(old, kinds.attributes_of(value).get(name, kinds.ABSENT)):
            return
        if old is kinds.ABSENT:
            slot.__delete__(value) if slot else attributes.pop(name)
        else:
            slot.__set__(value, old) if slot else attributes.update({name: old})

    return undo


def _save_class(cls: type) -> Undo:
    saved = kinds.namespace_of(cls)

    def undo(only: Filter) -> None:
        members = kinds.namespace_of(cls)
        for name, value in members.items():
            if name not in saved and only(kinds.ABSENT, value):
                type.__delattr__(cls, name)
        for name, value in saved.items():
            if (now := members.get(name, kinds.ABSENT)) is not value and only(value, now):
                type.__setattr__(cls, name, value)

    return undo
