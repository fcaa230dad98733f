"""Takes a finished trace's writes back, and turns them into statements for its epilogue."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._compiler.trace import outputs
from specjit._compiler.trace.epilogue import Write
from specjit._ground.errors import UncompilableError
from specjit._ground.facts import journal, reading
from specjit._ground.facts.facts import Failure, Role, Subject
from specjit._ground.facts.journal import Entry
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.facts.undoing import Change, Contents, are_same, differences
from specjit._ground.jax_api.dimension_hooks import is_length
from specjit._ground.objects import kinds
from specjit._ground.objects.children import CONTAINERS
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.objects.literals import is_constant
from specjit._ground.reasons import Cause, Reason

Writes = list[tuple[Write, object]]
"""Each with the value that it writes."""


class ChangesStateError(UncompilableError):
    def __init__(self, cause: Cause, changed: Sequence[Subject]) -> None:
        super().__init__(cause)
        self.changed = changed
        """While the plain call goes on changing these, a new trace would be in vain."""


def _attribute_write(holder: object, path: Source, change: Change) -> Write:
    cls, place = type(holder), path.to("attribute", change.key)
    is_in_dict = change.key in kinds.instance_dict(holder) if not issubclass(cls, type) else False
    is_plain = is_in_dict and kinds.native_base(cls) is object and not kinds.reads_for_itself(cls)
    if cls is CellType and change.new is not ABSENT:
        return Write(path, "{holder}.cell_contents = {value}", change.key, place)
    if is_plain and change.new is not ABSENT:
        return Write(path, "{holder}.__dict__[{key}] = {value}", change.key, place)
    value = "ABSENT" if change.new is ABSENT else "{value}"
    return Write(path, f"set_attribute({{holder}}, {{key}}, {value})", change.key, place)


def _item_write(holder: object, path: Source, change: Change) -> Write:
    base = kinds.native_base(type(holder))
    if change.new is ABSENT:
        statement = f"{base.__name__}.__delitem__({{holder}}, {{key}})"
    elif base is type(holder):
        statement = "{holder}[{key}] = {value}"
    else:
        statement = f"{base.__name__}.__setitem__({{holder}}, {{key}}, {{value}})"
    is_variable = path.step in ("globals", "namespace")
    return Write(
        path, statement, change.key, path.to("name" if is_variable else "item", change.key)
    )


def written(holder: object, path: Source, change: Change) -> tuple[Write, object]:
    write = (_attribute_write if change.part == "attribute" else _item_write)(holder, path, change)
    return write, None if change.new is ABSENT else change.new


def _appended(holder: Any, before: list[Any], after: list[Any]) -> list[Any] | None:
    """A full deque drops its oldest items meanwhile."""
    is_full = len(after) == getattr(holder, "maxlen", None)
    for dropped in range(len(before) + 1 if is_full else 1):
        if are_same(kept := before[dropped:], after[: len(kept)]):
            return after[len(kept) :]
    return None


def writes_between(holder: Any, path: Source, before: Contents, after: Contents) -> Writes:
    """What turns the object at `path` from `before` into `after`."""
    changes, base = (
        differences("attribute", before.attributes, after.attributes),
        kinds.native_base(type(holder)),
    )
    old, new, whole = before.items, after.items, []
    if isinstance(old, dict) and isinstance(new, dict):
        if list(new) == [key for key in {**old, **new} if key in new]:
            changes += differences("item", old, new)
        else:
            whole = [(f"{base.__name__}.update", list(new.items()))]
    elif isinstance(old, list) and isinstance(new, list) and not are_same(old, new):
        if base is not set and (appended := _appended(holder, old, new)) is not None:
            append = Write(path, f"{base.__name__}.append({{holder}}, {{value}})", None, path)
            return [written(holder, path, each) for each in changes] + [
                (append, it) for it in appended
            ]
        if base is list and len(old) == len(new):
            changes += differences("item", dict(enumerate(old)), dict(enumerate(new)))
        else:
            whole = [(f"{base.__name__}.{'update' if base is set else 'extend'}", new)]
    refills = [
        (
            Write(
                path,
                f"{base.__name__}.clear({{holder}}); {fill}({{holder}}, {{value}})",
                None,
                path,
            ),
            items,
        )
        for fill, items in whole
    ]
    return [*(written(holder, path, each) for each in changes), *refills]


def _varies(value: object) -> bool:
    """Whether another call may have another value here, though its facts are the same."""
    return journal.holds(value, lambda part: isinstance(part, jax.Array) or is_length(part))


def _could_count_traces(change: Change) -> bool:
    is_measure = journal.holds(change.new, lambda part: type(part) in (float, np.ndarray))
    return not (is_measure or change.part == "state")


def _owner_of(attribute: Source) -> Source | None:
    if attribute.step in ("attribute", "slot"):
        return attribute.parent
    holder = attribute.parent
    return holder.parent if holder and holder.step == "namespace" else None


def _is_beside_what_is_read(place: Source, recorder: Recorder) -> bool:
    """Then `state.step += 1` is a part of that object's state, and counts no traces."""
    if (path := _owner_of(place)) is None:
        return False
    is_instance = not (
        callable(owner := path.read(recorder.roots)) or isinstance(owner, ModuleType)
    )
    return is_instance and path in map(_owner_of, recorder.facts.read)


def _key_of(entry: Entry) -> tuple[object, ...]:
    return id(entry.saved.holder), entry.change.part, entry.change.key


class Settlement:
    """Sorts the writes of one trace to objects, globals and closures.

    A plain value that is written to a global or a closure, and not otherwise read, stays: that is
    how people count traces. So does a library's own write, and what fills an empty place with an
    object that no epilogue could build. An epilogue repeats all others.
    """

    def __init__(self, recorder: Recorder, has_each_call: bool) -> None:
        """Without `has_each_call`, this is part of an outer program, and draws happen once."""
        self._recorder, self._has_each_call = recorder, has_each_call
        self._at_first_guard: Mapping[object, Any] | None = None
        self._refusal: Cause | None = None
        self._states: set[int] = set()
        """The ids of the objects that get arrays, and so are no mere counters of traces."""
        self._failures: Sequence[Failure] = ()
        self._is_argument: Callable[[object], bool] = lambda holder: False
        self.overwritten: list[Failure] = []
        """The facts that the epilogue ends."""

    def note_guard(self) -> None:
        """From a decision on arrays on, even a count is the function's own work."""
        if self._at_first_guard is None:
            entries = self._recorder.journal.entries()
            self._at_first_guard = {_key_of(each): each.change.new for each in entries}

    def _is_after_guard(self, entry: Entry) -> bool:
        if self._at_first_guard is None:
            return False
        earlier, (part, _, _, new) = self._at_first_guard.get(_key_of(entry), ABSENT), entry.change
        if part == "state":  # The entry does not say what it has become, and so not when.
            return True
        is_list = part in ("appended", "members") and type(earlier) is type(new) is list
        return not (are_same(earlier, new) if is_list else earlier is new)

    def _is_read(self, entry: Entry) -> bool:
        """By any path: a class may be reached through `self` too, and a global as an argument."""
        recorder, holder, key = self._recorder, entry.saved.holder, entry.change.key
        if recorder.journal.is_read(entry.place) or self._is_argument(holder):
            return True
        if id(holder) in self._states or not _could_count_traces(entry.change):
            return True
        roots = recorder.roots
        if _is_beside_what_is_read(entry.place, recorder):
            return True
        is_container = issubclass(type(holder), (*CONTAINERS, np.ndarray))
        for source in recorder.facts.read:
            near = [source] if is_container else []
            if source.step == "cell" and source.parent and type(holder) is CellType:
                near += [source.parent.to("closure", source.key[0])]
            elif source.key == key and key is not None:
                near += itertools.islice(source.lineage(), 1, 3)
            if any(each.read(roots) is holder for each in near):
                return True
        return False

    def _is_repeated(self, entry: Entry) -> bool:
        (saved, change), recorder = entry, self._recorder
        if isinstance(saved.holder, journal.GENERATORS) and (
            self._has_each_call or saved.role.keeps_writes
        ):
            self._refusal = Reason.EACH_CALL(action="draws from a Python generator")
            return True
        is_seen = not saved.is_whole or any(f.source == saved.place for f in self._failures)
        if not (is_seen or _varies(change.new)):  # As when a masked array works out its fill value.
            return False
        is_plain = not (saved.role.keeps_writes or _varies(change.new))
        is_used = saved.is_users and (self._is_read(entry) or self._is_after_guard(entry))
        if is_plain and (not is_used or isinstance(saved.holder, journal.GENERATORS)):
            return False
        is_rebuilt = change.new is ABSENT or outputs.can_be_rebuilt(change.new, recorder)
        # A number that is ignored has no fact, so the next call would write the same again.
        is_rebuilt &= _varies(change.new) or not recorder.facts.is_ignored(entry.place)
        if change.part != "state" and not saved.is_whole and is_rebuilt and is_constant(change.key):
            return True
        is_fill = change.part in ("attribute", "item") and (
            change.old is None or change.old is ABSENT
        )
        if is_plain and is_fill:
            return False
        self._refusal = self._refusal or Reason.CHANGES_STATE(place=entry.place)
        return True

    def _is_beyond_the_journal(self, failure: Failure) -> bool:
        """Whether the function has changed something that it reads, and that was not saved."""
        recorder, source = self._recorder, failure.source
        is_unsaved = source.step == "variable" or recorder.journal.is_too_large(failure.value)
        is_users = recorder.facts.role_of(source) is not Role.LIBRARY
        return is_users and is_unsaved and recorder.journal.is_read(source)

    def take_back(self, is_argument: Callable[[object], bool]) -> Writes:
        """Raises ChangesStateError unless an epilogue can make them all."""
        recorder, writes = self._recorder, Writes()
        failures, holders = reading.overwritten(recorder), list[Source]()
        self._failures, self._is_argument = failures, is_argument
        entries = recorder.journal.entries()
        objects = (e for e in entries if e.saved.path.step not in ("globals", "namespace"))
        self._states = {id(each.saved.holder) for each in objects if _varies(each.change.new)}
        repeated = {_key_of(each): self._is_repeated(each) for each in entries}
        for each in filter(self._is_beyond_the_journal, failures):
            self._refusal = self._refusal or Reason.CHANGES_STATE(place=each.source)
        if self._refusal:
            raise ChangesStateError(self._refusal, [each[:2] for each in failures])
        for saved, after in recorder.journal.take_back(
            lambda it: repeated.get(_key_of(it), False), recorder.roots
        ):
            holder, path = saved.holder, saved.path
            writes += (found := writes_between(holder, path, Contents.of(holder), after))
            keys = {write.key for write, _ in found}
            for change in _blind_changes(recorder, holder, after):
                if change.key not in keys and self._is_repeated(Entry(saved, change)):
                    writes.append(written(holder, path, change))
            if found:
                holders += [path, path.parent] if path.parent and path.step == "closure" else [path]
        if self._refusal:
            raise ChangesStateError(self._refusal, [])
        left = {each[:2] for each in reading.overwritten(recorder)} if failures else set()
        ended = (each for each in failures if each[:2] not in left)
        self.overwritten = [
            f for f in ended if recorder.facts.role_of(f.source) is not Role.LIBRARY
        ]
        lasting = {each.place for each in entries if not repeated[_key_of(each)]}
        if holders:
            kept = {each[:2] for each in failures if not each.source.is_beyond(holders)}
            self.overwritten += reading.read_again(recorder, kept, lasting)
        return writes

    def refuse_changed_arguments(self) -> None:
        """For `jax.jit`'s conventions, under which only a change to a literal must not be lost."""
        recorder = self._recorder
        for entry in (each for each in recorder.journal.entries() if each.saved.role.keeps_writes):
            changed = [each[:2] for each in reading.overwritten(recorder)]
            raise ChangesStateError(Reason.CHANGES_STATE(place=entry.place), changed)


def _blind_changes(recorder: Recorder, holder: object, after: Contents) -> Iterator[Change]:
    """No fact says that another call finds the same value there, so it too must assign it."""
    values: Any
    part, values = (
        ("item", after.items) if type(holder) is dict else ("attribute", after.attributes)
    )
    for number, key in recorder.journal.blind:
        if number == id(holder) and isinstance(values, Mapping) and key in values:
            yield Change(part, key, values[key], values[key])
