"""Puts stand-ins where objects and globals hold numbers that change, for the time of one trace."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from specjit._compiler.values.stand_ins import is_host
from specjit._ground import origins
from specjit._ground.facts.facts import Failure
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import FUNCTION, Roots, Source
from specjit._ground.jax_api import trees
from specjit._ground.objects import kinds
from specjit._ground.signatures.signature import is_dynamic

_FEW = 64
_WITH_ATTRIBUTES = type, SimpleNamespace, threading.local, FunctionType, kinds.Wrapper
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


def _is_pairs(view: Source, roots: Roots) -> bool:
    """Whether it lists the entries of a dict whose keys no path can hold."""
    is_of_dict = view.parent is not None and isinstance(view.parent.read(roots), dict)
    return is_of_dict and not isinstance(view.read(roots), dict)


def _replacement(
    source: Source, new: object, roots: Roots
) -> tuple[Source, object, _Setter] | None:
    """The place that has to change for `source` to lead to `new`, its new value, and its setter."""
    if (path := source.parent) is None:
        return None
    holder, key = path.read(roots), source.key
    if source.step == "cell":
        return source, new, functools.partial(setattr, holder.__closure__[key[0]], "cell_contents")
    base: Any
    if (view := path.parent) and view.step == "contents" and _is_pairs(view, roots):
        base = kinds.native_base(type(mapping := view.parent.read(roots)))  # type: ignore[union-attr]
        put = functools.partial(base.__setitem__, mapping, holder[0])
        return (source, new, put) if key == 1 else None
    if path.step in ("namespace", "contents") and path.parent:
        owner = path.parent.read(roots)
        holder = owner if path.step == "contents" or isinstance(owner, type) else holder
    cls: Any = type(holder)
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        index = cls._fields.index(key) if source.step == "attribute" else key % len(holder)
        items = [*holder[:index], new, *holder[index + 1 :]]
        return _replacement(path, tuple.__new__(cls, items), roots)
    if source.step in ("item", "name") and issubclass(cls, dict | list):
        base = kinds.native_base(cls)
        return source, new, functools.partial(base.__setitem__, holder, key)
    has_attributes = issubclass(cls, _WITH_ATTRIBUTES)
    if (source.step == "slot" or has_attributes) and key in kinds.attributes_of(holder):
        return source, new, functools.partial(kinds.set_attribute, holder, key)
    return None


def can_hold_stand_in(source: Source, roots: Roots) -> bool:
    """A library's own numbers stay facts, and so does what a tree's metadata was copied from."""
    root = source.root
    if root.step == "module" and origins.is_library_module(root.read(())):
        return False
    is_in_node = any(each.step in ("fields", "metadata", "child") for each in source.lineage())
    if is_in_node or not can_stand_in(source.read(roots)):
        return False
    if (found := _replacement(source, 0, roots)) is None:
        return False
    # The trace gets a copy of a pytree argument, which is made before the stand-in is there.
    is_passed = root.step == "root" and root != FUNCTION
    owners = [*found[0].lineage()][2:3] if found[0].step == "name" and is_passed else []
    return not any(trees.pytree_rules(type(each.read(roots))) for each in owners)


class Held:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._placed: list[tuple[Source, object, object]] = []
        """Each place, what it had, and what it has now."""

    def place(self, stand_ins: Mapping[Source, object]) -> None:
        roots, replaced = self._recorder.roots, self._recorder.reads.replaced
        for source, stand_in in stand_ins.items():
            real = source.read(roots)  # Two paths may lead to one place.
            replaced[id(stand_in)] = stand_in, replaced.get(id(real), (None, real))[1]
            place, new, put = _replacement(source, stand_in, roots)  # type: ignore[misc]
            self._placed.append((place, place.read(roots), new))
            put(new)
        self._save_again()

    def remove(self) -> None:
        """Call this once the trace's writes are undone. Another thread's write stays."""
        roots = self._recorder.roots
        for place, original, new in reversed(self._placed):
            # The holder may be a new one by now, as when pydantic replaces an object's dict.
            if place.read(roots) is new and (found := _replacement(place, original, roots)):
                found[2](original)
        self._save_again()
        self._placed.clear()

    def _save_again(self) -> None:
        if self._placed:
            self._recorder.journal.save_again([new for _, _, new in self._placed])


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
