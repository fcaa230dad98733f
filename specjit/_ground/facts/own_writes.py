"""Revises the facts for what a trace has itself written to globals, closures and libraries.

These are the writes that no epilogue repeats, so they happen once, as under `jax.jit`. What the
trace did not otherwise read is then no fact, nor are appends and draws. All else counts as it is.
"""

import collections
import contextlib
import contextvars
import threading
import weakref
from collections.abc import Collection, Iterator, Set
from typing import cast

from specjit._ground import origins
from specjit._ground.facts import hazards, undoing
from specjit._ground.facts.facts import Failure, Role
from specjit._ground.facts.journal import GENERATORS, holds_tracer, is_on_a_stack, is_users
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import FUNCTION, Source, is_plain_key, member_path
from specjit._ground.objects.kinds import ABSENT, STATELESS_PACKAGES, StrongToken
from specjit._ground.objects.literals import all_frozen, is_constant

_ACCUMULATING = list, collections.deque, *GENERATORS
_QUEUES = list, collections.deque, set, dict
_KEYS = ("keys", "key set")
_SHAPES = (*_KEYS, "names", "members", "size")
_counted: weakref.WeakKeyDictionary[object, set[Source]] = weakref.WeakKeyDictionary()
"""For each function, the entries of dicts that its traces have counted in. Traces that count in one
dict would else take turns at making each other miss."""


def _was_empty(failure: Failure) -> bool:
    return failure.check == "value" and any(failure.expected.witness is v for v in (None, ABSENT))


def _has_grown(failure: Failure) -> bool:
    """Whether a dict or a set has gained members, and lost none."""
    source, check, expected, value = failure
    if check in (*_KEYS, "set"):
        with contextlib.suppress(TypeError):
            return set(expected.witness) <= set(value)
    is_mapping = source.step == "contents" and source.key != "list" if check == "length" else False
    is_count = is_mapping or (check == "size" and isinstance(value, dict))
    return is_count and isinstance(expected.key, int) and len(value) > expected.key


def fills_a_librarys_cache(recorder: Recorder, failure: Failure) -> bool:
    """A process that skips the trace loses such a write, and the library makes it when needed."""
    is_flag = failure.check == "value" and failure.expected.witness is False
    is_fill = is_flag or _was_empty(failure) or _has_grown(failure)
    if not is_fill or recorder.facts.role_of(failure.source) is not Role.LIBRARY:
        return False
    return not is_on_a_stack(failure.source, recorder.roots)


def has_moved_on(recorder: Recorder, failure: Failure) -> bool:
    """Whether the trace has changed an object of the user's whose library expects no traces."""
    source, roots = failure.source, recorder.roots
    is_fill = _was_empty(failure) or _has_grown(failure)
    if is_fill or recorder.facts.role_of(source) is Role.LIBRARY or not recorder.stops_at_effects:
        return False
    holders = (way.read(roots) for way in source.lineage() if way.step != "namespace")
    holder = next((it for it in holders if not is_users(it) and not is_constant(it)), None)
    package = origins.package_of(type(holder))
    is_known = package in ("builtins", "unittest", "specjit") or package in STATELESS_PACKAGES
    return not (is_known or undoing.sorts_itself(holder) or hazards.is_written_for_jax(package))


def _holder(entry: Source) -> Source | None:
    holder = entry.parent if entry.step == "item" else None
    return holder.parent if holder and holder.step == "contents" else holder


def _is_tally(recorder: Recorder, source: Source, old: object, new: object) -> bool:
    """Whether the trace has read it only to update it, or a library has counted there."""
    is_step = type(old) is type(new) is int and new == old + 1
    journal = recorder.journal
    return not journal.is_read(source) or (is_step and not journal.is_by_the_user(source))


def _counted_by_other_traces(recorder: Recorder, changed: Collection[Failure]) -> Iterator[Source]:
    facts, roots = recorder.facts, recorder.roots
    written = {f.source: f.expected.witness for f in changed if _holder(f.source)}
    for source, check, expected, value in changed:
        added = (key for key in value if key not in expected.witness) if check in _KEYS else ()
        written |= {source.to("item", key): ABSENT for key in added}
    own = [at for at in written if at.root == FUNCTION and type(at.read(roots)) is int]
    if own := [at for at in own if _is_tally(recorder, at, written[at], at.read(roots))]:
        with contextlib.suppress(TypeError):  # The function has no hash, or no weak references.
            _counted.setdefault(roots[0], set()).update(own)
    holders = {entry.parent for entry in written}
    counts = [
        (holder.read((function,)), entry.key)
        for function, entries in ([*_counted.items()] if holders else ())
        for entry in [*entries]
        if (holder := _holder(entry))
    ]
    for source, _ in facts.table:
        if source.parent in holders and source not in facts.read and (holder := _holder(source)):
            found = holder.read(roots)
            if any(other is found and key == source.key for other, key in counts):
                yield source


def _filled_in(recorder: Recorder, failure: Failure) -> Iterator[tuple[object, Source]]:
    """What the trace put where it had found nothing."""
    source, check, expected, value = failure
    read = recorder.facts.read
    if recorder.facts.role_of(source) is not Role.LIBRARY:
        was_sought = recorder.journal.is_read(source)
    elif _was_empty(failure):
        was_sought = source.step != "item" or source in read
    else:
        was_sought = source.step == "namespace" or not read.isdisjoint([source, source.parent])
    if not was_sought:
        return
    if _was_empty(failure):
        yield value, source
    elif check in _KEYS:
        step = "name" if source.step == "namespace" else "item"
        added = (key for key in value if is_plain_key(key) and key not in expected.witness)
        yield from ((value[key], source.to(step, key)) for key in added)
    elif check == "size" and _has_grown(failure):
        added = (key for key in [*value][cast(int, expected.key) :] if is_plain_key(key))
        yield from ((value[key], source.to("item", key)) for key in added)


def _for_any_thread(recorder: Recorder, value: object, source: Source) -> Source:
    """In each thread it is either filled in, or yet to be."""
    holders = (way.read(recorder.roots) for way in source.lineage())
    if not any(issubclass(type(it), threading.local | contextvars.ContextVar) for it in holders):
        return source
    return Source(source.parent, "filled", (source.step, source.key, StrongToken(value)))


def _was_used_up(recorder: Recorder, failure: Failure) -> bool:
    """Whether the trace drained a queue, or reset a flag or a slot that it had read."""
    value = failure.source.read(recorder.roots)
    if type(value) in _QUEUES:
        return not value
    is_reset = value is None or value is False or value is ABSENT
    return is_reset and not _was_empty(failure) and failure.source in recorder.facts.read


def _is_replaced(recorder: Recorder, failure: Failure) -> bool:
    """As opposed to a tally, an append, a draw, a new entry, or a tracer that was left behind."""
    source, check, expected, new = failure
    holder = source.parent if source.step == "contents" and source.parent else source
    value = holder.read(recorder.roots)
    is_shape = check in (*_SHAPES, "length") or source.step in ("group", "values")
    accumulates = is_shape or isinstance(value, _ACCUMULATING) or holds_tracer(value)
    return not accumulates and (
        check == "contents" or not _is_tally(recorder, source, expected.witness, new)
    )


def _still_facts(recorder: Recorder, changed: list[Failure], filled: Set[Source]) -> list[Failure]:
    """What was overwritten, and counts as it is now."""
    facts, roots = recorder.facts, recorder.roots
    # Input may have gone into anything that the trace wrote, and more may arrive.
    if any(_was_used_up(recorder, failure) for failure in changed):
        return [each for each in changed if not holds_tracer(each.source.read(roots))]
    replaced = [each for each in changed if _is_replaced(recorder, each)]
    users = [each for each in replaced if facts.role_of(each.source) is not Role.LIBRARY]
    # Of a value that counts whole, it cannot be told which part is new.
    wholes = [each for each in replaced if each.check == "contents"]
    return wholes + [each for each in users if each.source not in filled]


def _behind_replaced_properties(
    recorder: Recorder, changed: list[Failure]
) -> Iterator[tuple[object, Source, Role]]:
    """A lazy property may take itself out of its class. Then the plain attributes count."""
    for source, *_ in changed:
        is_member = source.step == "name" and source.parent and source.parent.parent
        owner = source.parent.parent.read(recorder.roots) if is_member else None  # type: ignore[union-attr]
        if not isinstance(owner, type):
            continue
        for each in [*recorder.reads.watched.values()]:
            if issubclass(type(each.value), owner) and source.key in each.names:
                place = member_path(each.source, source.key)
                if not holds_tracer(value := place.read(recorder.roots)):
                    yield value, place, each.role


def drop(recorder: Recorder, changed: list[Failure]) -> None:
    facts, roots = recorder.facts, recorder.roots
    again = [*_behind_replaced_properties(recorder, changed)]
    filled = set()
    for failure in changed:
        role = facts.role_of(failure.source)
        for value, source in _filled_in(recorder, failure):
            is_count = role is not Role.LIBRARY and _is_tally(recorder, source, ABSENT, value)
            if not (is_count or holds_tracer(value)):
                again.append((value, _for_any_thread(recorder, value, source), role))
                filled.update([] if role is Role.LIBRARY else [source])
    for source, *_ in _still_facts(recorder, changed, filled):
        again.append((source.read(roots), source, facts.role_of(source)))
    shapes = [
        (f.source, f.check)
        for f in changed
        if f.check in _SHAPES or (f.check == "length" and _has_grown(f))
    ]
    dropped = {f.source for f in changed if (f.source, f.check) not in shapes}
    lists = {f.source for f in changed if f.check in ("items", "length")}
    again += [
        (item, source, Role.AMBIENT)
        for (source, _), item in facts.values.items()
        if source.parent in lists and source in facts.read and source.read(roots) is item
    ]
    dropped |= set(_counted_by_other_traces(recorder, changed))
    facts.forget(dropped, shapes)
    recorder.reads.forget(dropped)
    recorder.reads.sees_attributes = False
    recorder.reads.expose_new_results()
    for value, source, role in again:
        recorder.reads.expose(value, source, min(role, Role.AMBIENT))
    for source, check, _, value in changed:
        if (source.step, check) == ("values", "items") and all_frozen(value):
            facts.note(source, check, value)
    recorder.worklist.drain()
