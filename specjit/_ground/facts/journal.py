"""The one record of what a trace wrote, told apart from the work of other threads.

Each object is saved just before the trace gets it. From that, the journal undoes a trace that is
thrown away, tells whether a loop's body changed anything, and lists the writes for an epilogue.
"""

import array
import collections
import contextlib
import functools
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.facts import hazards, other_threads, undoing
from specjit._ground.facts.facts import FactsBuilder, Role
from specjit._ground.facts.sources import Roots, Source, member_path
from specjit._ground.facts.undoing import Change, Contents, Undo, changes_since, everything
from specjit._ground.integrations import for_module
from specjit._ground.jax_api import trees
from specjit._ground.jax_api.dimension_hooks import is_length
from specjit._ground.objects import kinds
from specjit._ground.objects.children import CONTAINERS, children

MAX_CONTAINER_ITEMS = 10_000
MAX_ARRAY_BYTES = 16 << 20
GENERATORS = (
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    np.random.SeedSequence,
)
_CONTAINERS = (*CONTAINERS, bytearray, array.array, ContextVar)
_PLAIN_MODULES = "argparse", "collections", "functools", "graphlib", "types"
GLOBAL_GENERATORS = Source(None, "module", "random")


def holds_tracer(value: object) -> bool:
    """Or a symbolic length, which means as little once its trace is over."""
    return holds(value, lambda part: issubclass(type(part), jax.core.Tracer) or is_length(part))


def holds(value: object, is_wanted: Callable[[Any], bool], depth: int = 6) -> bool:
    cls = type(value)
    if is_wanted(value):
        return True
    opaque = type, jax.core.Tracer, jax.Array, ModuleType
    if not depth or cls in kinds.ATOMS or issubclass(cls, opaque):
        return False
    inside = children(value)
    parts = [*inside.attributes.values(), *inside.fields.values(), *inside.items, *inside.keys]
    return any(holds(part, is_wanted, depth - 1) for part in parts[:MAX_CONTAINER_ITEMS])


def is_users(value: object) -> bool:
    """A library's state may go with a file or a thread, so it is not put back."""
    # Each mock has its own class, and `create_autospec` puts one behind a new function.
    spy = vars(value).get("mock") if (cls := type(value)) is FunctionType else value
    if origins.module_of(type(spy)) == "unittest.mock":
        return False
    if undoing.is_summarized(value):
        return True
    module = origins.module_of(cls)
    is_plain = module in _PLAIN_MODULES or for_module(module).holds_users_data
    has_attributes = kinds.native_base(cls) in (object, SimpleNamespace)
    is_own = has_attributes and not origins.is_library_class(cls)
    is_data = issubclass(cls, (*_CONTAINERS, *GENERATORS, np.ndarray, CellType, type))
    return (
        is_plain
        or is_own
        or is_data
        or origins.is_users_function(value)
        or issubclass(cls, kinds.Wrapper)
    )


@dataclass(eq=False)
class Saved:
    holder: Any
    path: Source
    role: Role
    save: Callable[[], Iterable[Undo]]
    undos: list[Undo]
    place: Source | None = None
    """Where the facts have the one thing that is saved, or the value that the holder is part of."""
    is_data: bool = False
    """Whether what is saved is the user's, though the holder is a library's."""

    def place_of(self, change: Change) -> Source:
        if self.place or change.part not in ("attribute", "item"):
            return self.place or self.path
        if change.part == "item":
            return self.path.to("item", change.key)
        is_slot = any(slot.__name__ == change.key for slot in kinds.slots_of(type(self.holder)))
        return self.path.to("slot", change.key) if is_slot else member_path(self.path, change.key)

    @property
    def is_whole(self) -> bool:
        """Whether the facts have only one key for all that it holds."""
        return self.path.step == "part" or self.path == self.place

    @property
    def is_users(self) -> bool:
        return self.is_data or self.role.keeps_writes or is_users(self.holder)


class Entry(NamedTuple):
    saved: Saved
    change: Change

    @property
    def place(self) -> Source:
        return self.saved.place_of(self.change)


class Journal:
    def __init__(self, facts: FactsBuilder) -> None:
        self._facts = facts
        self.has_stream = False
        """Whether the trace got an iterator or a file, whose position cannot be put back."""
        self.contested: set[Source] = set()
        """Attributes that another thread used meanwhile."""
        self.has_epilogue = False
        """Only then may a write go without a fact, which would show that there was one."""
        self.blind: dict[tuple[int, object], None] = {}
        """By holder and key, what was assigned with no fact about its old value."""
        self.held_output: list[Callable[[], object]] = []
        """The prints and log lines that are to come out if the trace is kept."""
        self._sortable: set[int] = set()
        self._claimed: set[Source] = set()
        self._handled: set[Source] = set()
        """The part of that whose methods the user's own instructions call."""
        self._assigned: list[Source] = []
        """By the user's own instructions."""
        self._saved: dict[tuple[int, object, bool], Saved] = {}
        self._of_libraries: dict[tuple[int, object], Saved] = {}
        self._scratch: list[tuple[CellType, Undo]] = []
        self._constants: set[int] = set()
        """The part of that which means the same whether or not it is put back."""
        self._caches: list[tuple[object, set[object]]] = []
        self._threads, self._modules = other_threads.positions(), set(sys.modules)
        self._node_types = trees.count_node_types()
        for generator in hazards.GLOBAL_GENERATORS:
            self.save(generator, GLOBAL_GENERATORS, Role.AMBIENT)

    # ---- Before the trace gets a value ----

    def _keep(self, part: object, saved: Saved) -> None:
        key = id(saved.holder), part, saved.role.keeps_writes
        if saved.role is not Role.LIBRARY and key not in self._saved:
            saved.undos += saved.save()
            self._saved[key] = saved
        elif saved.role is Role.LIBRARY and self.has_epilogue and key[:2] not in self._of_libraries:
            is_cheap = part is not None or issubclass(type(saved.holder), CONTAINERS)
            saved.undos += saved.save() if is_cheap else ()
            self._of_libraries[key[:2]] = saved

    def save(self, value: Any, path: Source, role: Role, whole: Source | None = None) -> None:
        """What a container or another native object holds. It may be a part of a `whole`."""
        if id(value) in self._sortable:
            return
        if role.keeps_writes or (is_users(value) and not self.is_too_large(value)):
            self._keep(None, Saved(value, path, role, lambda: undoing.saved(value), [], whole))

    def save_unsorted(
        self, value: object, path: Source, role: Role, name: str, by_user: bool
    ) -> None:
        """A sort is no change, until the user's code gets hold of one of the object's arrays."""
        save = functools.partial(_one, undoing.saved_meaning, value)
        self._keep("meaning", Saved(value, path, role, save, [], is_data=True))
        if type(array := kinds.instance_dict(value).get(name)) is not np.ndarray:
            return
        if by_user:
            self._sortable.discard(id(array))
            self.save(array, member_path(path, name), role)
        else:
            self._sortable.add(id(array))

    @staticmethod
    def is_too_large(value: Any) -> bool:
        if undoing.is_summarized(value):
            return bool(8 * value.size > MAX_ARRAY_BYTES)
        return issubclass(type(value), np.ndarray) and value.nbytes > MAX_ARRAY_BYTES

    def save_attributes(
        self, value: object, path: Source, role: Role, place: Source | None = None
    ) -> None:
        save = functools.partial(_one, undoing.saved_attributes, value)
        self._keep("attributes", Saved(value, path, role, save, [], place))

    def save_entry(
        self, holder: object, path: Source, key: object, place: Source, role: Role
    ) -> None:
        """For an instruction of the trace that is about to assign it."""
        self.claim_attribute(place, role is not Role.LIBRARY)
        if type(holder) in (dict, list):
            save = functools.partial(_one, undoing.saved_entry, holder, key)
            self._keep((key,), Saved(holder, path, role, save, [], place))

    def save_scratch(self, function: FunctionType) -> None:
        """Libraries rebind closure variables as scratch space, as optax's schedules do."""
        constants = for_module(function.__globals__.get("__name__")).rebound_constants
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._scratch.append((cell, undoing.saved_attributes(cell)))
            self._constants.update([id(cell)] if name in constants else [])

    def save_cache(self, cached: object, role: Role) -> None:
        if role is not Role.LIBRARY:
            self._caches.append((cached, set(kinds.memo_index(cached))))

    def save_again(self, placed: Collection[object]) -> None:
        """Putting these in, or taking them out again, was no work of the trace's."""
        numbers = set(map(id, placed))
        for saved in self._saved.values():
            changes = (change for undo in saved.undos for change in changes_since(undo))
            if any(id(each.old) in numbers or id(each.new) in numbers for each in changes):
                saved.undos = [*saved.save()]
        self._scratch = [(cell, undoing.saved_attributes(cell)) for cell, _ in self._scratch]

    def claim(self, value: object, source: Source, by_user: bool) -> None:
        """The trace is about to call a method of `value`, or to assign to a part of it."""
        if kinds.native_base(type(value)) is not object:  # Otherwise a hook says which part.
            self._claimed.add(source)
            self._handled.update([source] if by_user else [])

    def claim_attribute(self, source: Source, by_user: bool) -> None:
        self._claimed.add(source)
        self._assigned += [source] if by_user else []

    # ---- Afterwards ----

    def other_threads_ran(self) -> bool:
        return other_threads.ran_since(self._threads)

    def is_own(self, source: Source, others_ran: bool) -> bool:
        """Whether a change at `source` is surely the trace's, and the trace's alone."""
        lineage = [s for member in source.members for s in member.lineage()]
        if not self.contested.isdisjoint(lineage[: 3 if source.step == "item" else 2]):
            return False
        return not others_ran or not self._claimed.isdisjoint(lineage)

    def is_by_the_user(self, source: Source) -> bool:
        """Whether the user's own instructions assign there, or call a method of its holder."""
        return source in self._assigned or not self._handled.isdisjoint(source.lineage())

    def is_read(self, place: Source) -> bool:
        """Whether the trace may have used what was there, other than to update it."""
        is_only_written = False
        for source in place.lineage():
            if source in self._facts.read:
                return True
            is_only_written |= source in self._facts.written or source in self._assigned
            is_part = source.step in ("item", "contents", "values", "part", "attribute")
            if not (is_part or (source.step == "name" and source.parent in self._facts.read)):
                break  # Above this, hooks and sites tell what is read.
        return not is_only_written

    def is_written(self, path: Source) -> bool:
        """Whether what is there now has been put there by the trace."""
        places = {it.place for it in self.entries() if it.change.part in ("attribute", "item")}
        return not places.isdisjoint(path.lineage())

    def entries(self) -> list[Entry]:
        """The trace's own changes so far."""
        found = [
            Entry(saved, change)
            for saved in self._saved.values()
            for undo in saved.undos
            for change in changes_since(undo)
        ]
        others_ran = bool(found) and self.other_threads_ran()
        return [e for e in found if self.is_own(e.place, others_ran) or holds_tracer(e.change.new)]

    def changed_in_libraries(self, roots: Roots) -> Iterator[Source]:
        """Where the trace has changed what a library holds for the program, and not for itself."""
        for saved in self._of_libraries.values():
            changes = (change for undo in saved.undos for change in changes_since(undo))
            yield from (
                saved.place_of(it) for it in changes if _is_programs_state(saved, roots, it)
            )

    def take_back(
        self, wanted: Callable[[Entry], bool], roots: Roots
    ) -> Iterator[tuple[Saved, Contents]]:
        """Undoes the `wanted` of the trace's own changes. Gives each object, and what it held."""
        by_holder, others_ran = collections.defaultdict(list), self.other_threads_ran()
        for saved in self._saved.values():
            by_holder[id(saved.holder)].append(saved)
        blind = {number for number, _ in self.blind}
        # From the top down, so that an object which the trace has made is no longer found.
        for saves in sorted(by_holder.values(), key=lambda it: len([*it[0].path.lineage()])):
            holder = saves[0].holder
            if not (id(holder) in blind or any(changes_since(u) for s in saves for u in s.undos)):
                continue
            is_at_hand = any(holder is each for each in hazards.GLOBAL_GENERATORS)
            found = next((s for s in saves if is_at_hand or s.path.read(roots) is holder), None)
            if found is None:
                continue
            after = Contents.of(holder)
            for saved in reversed(saves):  # So that what was saved twice ends as it was at first.
                for undo in saved.undos:
                    undo(functools.partial(self._is_wanted, wanted, saved, others_ran))
            yield found, after

    def _is_wanted(
        self, wanted: Callable[[Entry], bool], saved: Saved, others_ran: bool, change: Change
    ) -> bool:
        entry = Entry(saved, change)
        return (self.is_own(entry.place, others_ran) or holds_tracer(change.new)) and wanted(entry)

    def undo(self, roots: Roots, has_lasting_effects: bool = False) -> None:
        """For a trace that is thrown away.

        Half an undo is worse than none: reset the flag of code that runs once, and its other
        effects happen twice. So if some of those last, plain values stay in globals and closures.
        """
        is_whole = not (has_lasting_effects or self._has_lasting_effects())

        def wanted(entry: Entry) -> bool:
            is_plain_to_undo = entry.saved.role.keeps_writes or (is_whole and entry.saved.is_users)
            return is_plain_to_undo or holds_tracer(entry.change.new)

        self.restore_scratch()
        for saved in reversed(self._of_libraries.values()):
            for undo in () if has_lasting_effects else saved.undos:
                undo(functools.partial(_is_programs_state, saved, roots))
        collections.deque(self.take_back(wanted, roots), maxlen=0)
        self.clear_poisoned_caches()
        self.held_output.clear()

    def _has_lasting_effects(self) -> bool:
        # An import does not run again, so what it registered has to stay.
        imported = (sys.modules.get(name) for name in sys.modules.keys() - self._modules)
        modules = (module for module in imported if isinstance(module, ModuleType))
        results = (result for _, _, result in self._new_results())
        return (
            self.has_stream
            or not all(map(origins.is_library_module, modules))
            or not all(map(holds_tracer, results))
            or trees.count_node_types() != self._node_types
        )

    def release_output(self) -> None:
        while self.held_output:
            self.held_output.pop(0)()

    def restore_scratch(self) -> None:
        for _, undo in reversed(self._scratch):
            undo(everything)

    @contextlib.contextmanager
    def scratch_left_alone(self) -> Iterator[None]:
        """Whatever the block restores, libraries' closures end as the trace left them."""
        cells = (cell for cell, _ in self._scratch if id(cell) not in self._constants)
        now = [*map(undoing.saved_attributes, cells)]
        try:
            yield
        finally:
            for undo in now:
                undo(everything)

    def first_write(self) -> Source | str | None:
        """Somewhere that the trace has left its mark, or would have from another value."""
        for saved in () if self._assigned else self._saved.values():
            changes = (change for undo in saved.undos for change in changes_since(undo))
            if saved.is_users and (change := next(changes, None)):
                return saved.place_of(change)
        olds = (change.old for _, undo in self._scratch for change in changes_since(undo))
        if any(old is None or old is kinds.ABSENT for old in olds):
            return "a variable of a library's closure"
        return next(iter(self._assigned), None)

    def clear_poisoned_caches(self) -> None:
        for index, key, result in self._new_results():
            if holds_tracer(result):
                index.pop(key, None)

    def new_results(self) -> list[object]:
        """What the trace has put in a `functools.cache`."""
        return [result for _, _, result in self._new_results()]

    def _new_results(self) -> Iterator[tuple[dict[object, object], object, object]]:
        for cache, before in self._caches:
            if new := (index := kinds.memo_index(cache)).keys() - before:
                results = kinds.memoized_by(cache)
                yield from ((index, key, results.get(key)) for key in new)


def is_on_a_stack(source: Source, roots: Roots) -> bool:
    """What lies on a library's stack is a handler of the program's, which may be recording."""
    holders = (way.read(roots) for way in [*source.lineage()][1:])
    return any(issubclass(type(each), list | collections.deque) for each in holders)


def _is_programs_state(saved: Saved, roots: Roots, change: Change) -> bool:
    """As a random key is, or anything about a handler on a stack. A cache is not."""
    return is_on_a_stack(saved.path, roots) or holds_tracer(change.new)


def _one(save: Callable[..., Undo], *arguments: object) -> list[Undo]:
    return [save(*arguments)]
