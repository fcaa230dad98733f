"""Saves the state of one object, so that a trace's changes can be undone in place."""

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from specjit._ground.objects import kinds
from specjit._ground.objects.children import children
from specjit._ground.objects.kinds import ABSENT

Filter = Callable[[object, object], bool | None]
"""Given the old and the new value of something that changed, whether to undo that."""
Undo = Callable[[Filter], None]
GROWN = object()
"""The old value for what only accumulates: an appended item, a random state, an array."""


def everything(old: object, new: object) -> bool:
    return True


def save(value: object) -> Iterator[Undo]:
    cls = type(value)
    if not (kinds.is_inert(value) or issubclass(cls, (kinds.Wrapper, *kinds.IMMUTABLE))):
        yield save_attributes(value)
        if undo := _save_contents(value, kinds.native_base(cls)):
            yield undo


def _save_entries(
    read: Callable[[], Mapping[Any, object]], write: Callable[[Any, object], None]
) -> Undo:
    saved = read()

    def undo(only: Filter) -> None:
        for key, old, new in differences(saved, read()):
            if only(old, new):
                write(key, old)

    return undo


def differences(
    saved: Mapping[Any, object], now: Mapping[Any, object]
) -> list[tuple[Any, object, object]]:
    """Each key that has another value by now, with the old and the new. Either may be `ABSENT`."""
    entries = ((key, saved.get(key, ABSENT), now.get(key, ABSENT)) for key in {**saved, **now})
    return [(key, old, new) for key, old, new in entries if old is not new]


def save_attributes(value: object) -> Undo:
    write = functools.partial(kinds.set_attribute, value)
    return _save_entries(lambda: children(value).attributes, write)


def save_entry(holder: Any, key: object) -> Undo:
    def read() -> dict[object, object]:
        with contextlib.suppress(LookupError):
            return {key: holder[key]}
        return {}

    return _save_entries(read, functools.partial(_put, type(holder), holder))


def _put(base: Any, holder: object, key: object, item: object) -> None:
    base.__delitem__(holder, key) if item is ABSENT else base.__setitem__(holder, key, item)


def undo_attribute(value: object, name: str, old: object, only: Filter) -> None:
    if (new := children(value).attributes.get(name, ABSENT)) is not old and only(old, new):
        kinds.set_attribute(value, name, old)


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


def _restore_state(value: Any, state: object, only: Filter) -> None:
    with contextlib.suppress(Exception):
        if pickle.dumps(value.__reduce_ex__(4)[2]) == pickle.dumps(state):
            return
    if only(GROWN, None):
        value.__setstate__(state)


def _same(first: Iterable[object], second: Iterable[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _save_mapping(mapping: Any, base: Any) -> Undo:
    saved = dict(base.items(mapping))

    def undo(only: Filter) -> None:
        now = dict(base.items(mapping))
        if _same(now, saved) and _same(now.values(), saved.values()):
            return
        for key, old, new in differences(saved, now):
            if new is not ABSENT and only(old, new):
                _put(base, mapping, key, old)
        is_shuffled = not _same((key for key in base.keys(mapping) if key in saved), saved)
        if is_shuffled and only(ABSENT, ABSENT):  # Some keys were removed or moved.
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
        elif only(ABSENT, ABSENT):
            wanted = saved
        else:
            old = set(map(id, saved))
            wanted = [item for item in now if id(item) in old or not only(ABSENT, item)]
        if not _same(now, wanted):
            base.clear(collection)
            (base.update if base is set else base.extend)(collection, wanted)

    return undo


def _save_array(array: np.ndarray) -> Undo:
    saved = array.copy()

    def undo(only: Filter) -> None:
        if array.tobytes() != saved.tobytes() and only(GROWN, None):
            np.copyto(array, saved.reshape(array.shape))

    return undo
