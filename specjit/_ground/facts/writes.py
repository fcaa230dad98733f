"""What a trace wrote, told apart from the work of other threads, and how it is undone.

Half an undo is worse than none: reset the flag of code that runs once, and its other effects happen
twice. So writes to globals and closures are undone only if all that the trace did is count, append
and draw. Otherwise only its dead tracers are removed.
"""

import collections
import contextlib
import functools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import CellType, FrameType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.facts import hazards
from specjit._ground.facts.facts import Role
from specjit._ground.facts.sources import Source, member_path
from specjit._ground.jax_api.dimension_hooks import is_length
from specjit._ground.objects import kinds
from specjit._ground.objects.children import CONTAINERS, children
from specjit._ground.objects.kinds import ABSENT

Filter = Callable[[object, object], bool | None]
"""Given the old and the new value of something that changed, whether to undo that."""
Undo = Callable[[Filter], None]
GROWN = object()
"""The old value for what only accumulates: an appended item, a random state, an array."""


def everything(old: object, new: object) -> bool:
    return True


def _saved_contents(value: object) -> Iterator[Undo]:
    cls = type(value)
    if not (kinds.is_inert(value) or issubclass(cls, (kinds.Wrapper, *kinds.IMMUTABLE))):
        yield _saved_attributes(value)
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


def _saved_attributes(value: object) -> Undo:
    write = functools.partial(kinds.set_attribute, value)
    return _save_entries(lambda: children(value).attributes, write)


def _saved_entry(holder: Any, key: object) -> Undo:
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


MAX_CONTAINER_ITEMS = 10_000
MAX_ARRAY_BYTES = 1 << 20
GENERATORS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)
_CONTAINERS = (*CONTAINERS, bytearray)
_GLOBAL_GENERATORS = Source(None, "module", "random")


def holds_tracer(value: object) -> bool:
    """Or a symbolic length, which means as little once its trace is over."""
    return _holds(value, lambda part: issubclass(type(part), jax.core.Tracer) or is_length(part))


def _holds(value: object, is_wanted: Callable[[Any], bool], depth: int = 6) -> bool:
    cls = type(value)
    if is_wanted(value):
        return True
    opaque = type, jax.core.Tracer, jax.Array, ModuleType
    if not depth or cls in kinds.ATOMS or issubclass(cls, opaque):
        return False
    inside = children(value)
    parts = [*inside.attributes.values(), *inside.fields.values(), *inside.items, *inside.keys]
    return any(_holds(part, is_wanted, depth - 1) for part in parts[:MAX_CONTAINER_ITEMS])


def _is_large(value: Any) -> bool:
    if issubclass(type(value), np.ndarray):
        return bool(value.nbytes > MAX_ARRAY_BYTES)
    return type(value) in _CONTAINERS and len(value) > MAX_CONTAINER_ITEMS


def _is_safe_to_put_back(value: object) -> bool:
    """A library's state may go with a file or a thread."""
    cls = type(value)
    is_plain = origins.module_of(cls) in ("collections", "types", "functools", "argparse")
    is_users = kinds.native_base(cls) is object and not origins.is_library_class(cls)
    return (
        is_plain or is_users or issubclass(cls, (*_CONTAINERS, *GENERATORS, np.ndarray, CellType))
    )


_STORE_THREADS = "specjit ", "fsspecIO"
"""They talk to an object store, and run none of the user's code."""


def _other_threads() -> dict[int, tuple[FrameType, int]]:
    frames = sys._current_frames()
    ours = {each.ident for each in threading.enumerate() if each.name.startswith(_STORE_THREADS)}
    del frames[threading.get_ident()]  # This very frame, which would then hold itself.
    return {
        thread: (frame, frame.f_lasti) for thread, frame in frames.items() if thread not in ours
    }


class _Saved(NamedTuple):
    undo: Undo
    source: Source
    role: Role


class Writes:
    def __init__(self, has_facts: Container[Source]) -> None:
        self._has_facts = has_facts
        self.has_stream = False
        """Whether the trace got an iterator or a file, whose position cannot be put back."""
        self.contested: set[Source] = set()
        """Attributes that another thread used meanwhile."""
        self._attributes: list[tuple[Any, Source, Role, Mapping[str, object]]] = []
        """Each watched object, and the attributes that it had."""
        self._claimed: set[Source] = set()
        self._handled: set[Source] = set()
        """The part of that whose methods the user's own instructions call."""
        self._assigned: list[Source] = []
        """By the user's own instructions."""
        self._assigned_first: set[Source] = set()
        """Before anything had read the old value."""
        self._saved: dict[tuple[int, object, bool], list[_Saved]] = {}
        self._scratch: list[tuple[CellType, Undo]] = []
        self._caches: list[tuple[object, set[object]]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._threads, self._modules = _other_threads(), set(sys.modules)
        for generator in hazards.GLOBAL_GENERATORS:
            self.save(generator, _GLOBAL_GENERATORS, Role.AMBIENT)

    # ---- Before the trace gets a value ----

    def _keep(
        self,
        value: object,
        part: object,
        source: Source,
        role: Role,
        save: Callable[[], Iterable[Undo]],
    ) -> None:
        key = id(value), part, role.keeps_writes
        if role is not Role.LIBRARY and key not in self._saved:
            self._saved[key] = [_Saved(undo, source, role) for undo in save()]

    def save(self, value: Any, source: Source, role: Role) -> None:
        """What a container or another native object holds."""
        if Role.LIBRARY < role < Role.METADATA and _is_large(value):
            self._lengths.append((value, len(value)))
        elif role.keeps_writes or _is_safe_to_put_back(value):
            self._keep(value, None, source, role, lambda: _saved_contents(value))

    def save_attributes(self, value: object, source: Source, role: Role) -> None:
        if role.keeps_writes or (role is not Role.LIBRARY and _is_safe_to_put_back(value)):
            self._attributes.append((value, source, role, children(value).attributes))

    def save_members(self, owner: type | CellType, source: Source, role: Role) -> None:
        self._keep(owner, None, source, role, lambda: [_saved_attributes(owner)])

    def save_entry(self, holder: object, key: object, source: Source, role: Role) -> None:
        """For an instruction of the trace that is about to assign it."""
        self.claim_attribute(source, role is not Role.LIBRARY)
        if type(holder) in (dict, list):
            self._keep(holder, (key,), source, role, lambda: [_saved_entry(holder, key)])

    def save_scratch(self, cells: Iterable[CellType]) -> None:
        """Libraries rebind closure variables as scratch space, as optax's schedules do."""
        self._scratch += [(cell, _saved_attributes(cell)) for cell in cells]

    def save_cache(self, cached: object, role: Role) -> None:
        if role is not Role.LIBRARY:
            self._caches.append((cached, set(kinds.memo_index(cached))))

    def claim(self, value: object, source: Source, by_user: bool) -> None:
        """The trace is about to call a method of `value`, or to assign to a part of it."""
        if kinds.native_base(type(value)) is not object:  # Otherwise a hook says which part.
            self._claimed.add(source)
            self._handled.update([source] if by_user else [])

    def claim_attribute(self, source: Source, by_user: bool) -> None:
        if source not in self._has_facts and source.to("type") not in self._has_facts:
            self._assigned_first.add(source)
        self._claimed.add(source)
        self._assigned += [source] if by_user else []

    # ---- Afterwards ----

    def other_threads_ran(self) -> bool:
        # A thread that is at the same place in the user's code may have gone round a loop.
        return self._threads != _other_threads() or not all(
            origins.is_library_file(frame.f_code.co_filename) for frame, _ in self._threads.values()
        )

    def is_own(self, source: Source, others_ran: bool) -> bool:
        """Whether a change at `source` is surely the trace's, and the trace's alone."""
        lineage = [s for member in source.members for s in member.lineage()]
        if not self.contested.isdisjoint(lineage[: 3 if source.step == "item" else 2]):
            return False
        return not others_ran or not self._claimed.isdisjoint(lineage)

    def is_by_the_user(self, source: Source) -> bool:
        """Whether the user's own instructions assign there, or call a method of its holder."""
        return source in self._assigned or not self._handled.isdisjoint(source.lineage())

    def is_blind(self, source: Source, read: Container[Source]) -> bool:
        """Whether the trace wrote there without regard to what was there before."""
        return any(
            each in self._assigned_first
            or (each in self._handled and not (each in read or source in read))
            for each in source.lineage()
        )

    def changed_attributes(self) -> Iterator[tuple[_Saved, object]]:
        """Of the watched objects, each with its old value."""
        for value, source, role, before in self._attributes:
            slots = {slot.__name__ for slot in kinds.slots_of(type(value))}
            for name, old, _ in differences(before, children(value).attributes):
                place = source.to("slot", name) if name in slots else member_path(source, name)
                undo = functools.partial(undo_attribute, value, name, old)
                yield _Saved(undo, place, role), old

    def _all_saved(self) -> Iterator[_Saved]:
        # Latest first, so that what was saved twice ends as it was at first.
        yield from reversed([saved for each in self._saved.values() for saved in each])
        yield from [saved for saved, _ in self.changed_attributes()]

    def restore_scratch(self) -> None:
        for _, undo in reversed(self._scratch):
            undo(everything)

    def first_write(self) -> Source | str | None:
        """Somewhere that the trace has left its mark, or would have from another value."""
        for undo, source, _ in () if self._assigned else self._all_saved():
            if _changes(undo):
                return source
        olds = (old for _, undo in self._scratch for old, _ in _changes(undo))
        if any(old is None or old is kinds.ABSENT for old in olds):
            return "a variable of a library's closure"
        return "a large container" if self._has_grown() else next(iter(self._assigned), None)

    def _has_grown(self) -> bool:
        return any(len(large) != length for large, length in self._lengths)

    def place_of_length(self) -> Source | None:
        """Somewhere that the trace has left a symbolic length."""
        for undo, source, _ in self._all_saved():
            if _holds([new for _, new in _changes(undo)], is_length):
                return source
        return None

    @contextlib.contextmanager
    def scratch_left_alone(self) -> Iterator[None]:
        """Whatever the block restores, libraries' closures end as the trace left them."""
        now = [_saved_attributes(cell) for cell, _ in self._scratch]
        try:
            yield
        finally:
            for undo in now:
                undo(everything)

    def restore_arguments(self) -> None:
        others_ran = self.other_threads_ran()
        for undo, source, role in self._all_saved():
            if role.keeps_writes:
                undo(everything if self.is_own(source, others_ran) else _is_tracer)

    def undo(self) -> None:
        if self._only_accumulated() and self._imported_nothing() and not self.other_threads_ran():
            self._restore(everything)
        self.remove_tracers()

    def remove_tracers(self) -> None:
        self._restore(_is_tracer)
        self.clear_poisoned_caches()

    def clear_poisoned_caches(self) -> None:
        for index, key, result in self._new_results():
            if holds_tracer(result):
                index.pop(key, None)

    def _restore(self, only: Filter) -> None:
        for undo, _, role in self._all_saved():
            if not role.keeps_writes:
                undo(only)

    def _new_results(self) -> Iterator[tuple[dict[object, object], object, object]]:
        for cache, before in self._caches:
            if new := (index := kinds.memo_index(cache)).keys() - before:
                results = kinds.memoized_by(cache)
                yield from ((index, key, results.get(key)) for key in new)

    def _only_accumulated(self) -> bool:
        lasting = [result for _, _, result in self._new_results()]
        for undo, _, role in self._all_saved():
            for old, new in () if role.keeps_writes else _changes(undo):
                if not (old is GROWN or {type(old), type(new)} <= kinds.NUMBERS):
                    lasting.append(new)
        return not (self.has_stream or self._has_grown()) and all(map(holds_tracer, lasting))

    def _imported_nothing(self) -> bool:
        # An import does not run again either, so what it registered has to stay.
        imported = (sys.modules.get(name) for name in sys.modules.keys() - self._modules)
        return all(origins.is_library_module(m) for m in imported if isinstance(m, ModuleType))


def _changes(undo: Undo) -> list[tuple[object, object]]:
    """The old and the new value of all that `undo` could put back. Nothing is put back."""
    changes: list[tuple[object, object]] = []
    undo(lambda old, new: changes.append((old, new)))
    return changes


def _is_tracer(old: object, new: object) -> bool:
    return holds_tracer(new)
