"""Puts stand-ins where objects and globals hold numbers that change, for the time of one trace."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from specjit._compiler.values.stand_ins import is_host
from specjit._ground import origins
from specjit._ground.facts.facts import Failure
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Roots, Source
from specjit._ground.objects import kinds
from specjit._ground.signatures.signature import is_dynamic

_FEW = 64
_Setter = Callable[[Any], object]


def can_stand_in(value: object) -> bool:
    is_numpys = type(value) is np.ndarray or isinstance(value, np.generic)
    return type(value) in (bool, int, float, complex) or (is_numpys and is_dynamic(value))


def changing_places(failures: Iterable[Failure]) -> Iterator[Source]:
    """Where these facts have failed for a new array or a new number, which could be an input."""
    for failure in failures:
        source, check, expected, value = failure
        if failure.is_new_array or (check == "array" and is_host(value)):
            yield source
        elif check in ("value", "items"):
            yield from _changed_numbers(source, expected.witness, value)


def _changed_numbers(source: Source, old: Any, new: Any) -> Iterator[Source]:
    if can_stand_in(old) and (is_host(new) or can_stand_in(new)):
        yield source
    elif type(old) is tuple and type(new) in (tuple, list) and len(old) == len(new) <= _FEW:
        for index, pair in enumerate(zip(old, new, strict=True)):
            # In a list, the others are likely to change next.
            if type(new) is list or is_host(pair[1]) or repr(pair[0]) != repr(pair[1]):
                yield from _changed_numbers(source.to("item", index), *pair)


def _setter(source: Source, roots: Roots) -> tuple[object, Source, _Setter] | None:
    """The object that has to change, the path that it then changes, and how."""
    if (path := source.parent) is None:
        return None
    holder, key = path.read(roots), source.key
    if source.step == "cell":
        cell = holder.__closure__[key[0]]
        return cell, source, functools.partial(setattr, cell, "cell_contents")
    if path.step in ("namespace", "contents") and path.parent:
        owner = path.parent.read(roots)
        holder = owner if path.step == "contents" or isinstance(owner, type) else holder
    cls: Any = type(holder)
    if issubclass(cls, tuple):
        index = cls._fields.index(key) if source.step == "attribute" else key
        outer = _setter(path, roots) if cls is tuple or hasattr(cls, "_fields") else None

        def rebuild(value: object) -> object:
            items = [*(now := path.read(roots))[:index], value, *now[index + 1 :]]
            return outer and outer[2](tuple.__new__(cls, items))

        return outer and (*outer[:2], rebuild)
    if source.step in ("item", "name") and issubclass(cls, dict | list):
        base: Any = kinds.native_base(cls)
        return holder, source, functools.partial(base.__setitem__, holder, key)
    has_attributes = issubclass(cls, type | SimpleNamespace | threading.local | FunctionType)
    if (source.step == "slot" or has_attributes) and key in kinds.attributes_of(holder):
        return holder, source, functools.partial(kinds.set_attribute, holder, key)
    return None


def can_hold_stand_in(source: Source, roots: Roots) -> bool:
    """A library's own numbers stay facts, and so does what a tree's metadata was copied from."""
    root = source.root
    if root.step == "module" and origins.is_library_module(root.read(())):
        return False
    is_in_node = any(each.step in ("fields", "metadata", "child") for each in source.lineage())
    return (
        can_stand_in(source.read(roots)) and not is_in_node and _setter(source, roots) is not None
    )


class Held:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._placed: list[tuple[Source, object, object, object, _Setter]] = []

    def place(self, source: Source, stand_in: object) -> None:
        roots, replaced = self._recorder.roots, self._recorder.reads.replaced
        holder, place, put = _setter(source, roots)  # type: ignore[misc]
        real = source.read(roots)
        replaced[id(stand_in)] = stand_in, replaced.get(id(real), (None, real))[1]
        original = place.read(roots)
        self._placed.append((place, holder, original, stand_in, _setter(place, roots)[2]))  # type: ignore[index]
        put(stand_in)
        self._placed[-1] = *self._placed[-1][:3], place.read(roots), self._placed[-1][4]
        self._recorder.journal.save_again(holder, place)

    def remove(self) -> None:
        """Call this once the trace's writes are undone. Another thread's write stays."""
        while self._placed:
            place, holder, original, stand_in, put = self._placed[-1]
            if place.read(self._recorder.roots) is stand_in:
                put(original)
            self._recorder.journal.save_again(holder, place)
            self._placed.pop()


def loosen(recorder: Recorder, sources: Iterable[Source]) -> None:
    """The program is right for any value of the same kind at these paths."""
    facts, reads = recorder.facts, recorder.reads
    reads.inputs = set(sources)
    for source in reads.inputs:
        # A tuple or a list of numbers has one fact for them all.
        about = [
            s
            for s in source.lineage()
            if any((s, c) in facts.table for c in ("value", "items", "array"))
        ]
        if about:
            top = (
                about[-1].parent if about[-1].step == "contents" and about[-1].parent else about[-1]
            )
            role = facts.role_of(about[-1])
            facts.forget({top})
            reads.forget({top})
            reads.expose(top.read(recorder.roots), top, role)
    recorder.worklist.drain()
