"""Concludes a recording: which facts stand, now that the trace's own writes are known."""

from collections.abc import Collection, Iterator
from types import CodeType, MethodType
from typing import Any, NamedTuple

import cachetools

from specjit._facts import monitoring
from specjit._facts.facts import NEVER, NO_FACTS, Facts, Failure, Subject
from specjit._facts.ledger import Role
from specjit._facts.recorder import Recorder
from specjit._facts.sources import Source, is_plain_key
from specjit._facts.trail import Trail
from specjit._facts.writes import holds_tracer
from specjit._keys.kinds import ABSENT
from specjit._keys.literals import is_constant

_written: cachetools.FIFOCache[tuple[int, Any], None] = cachetools.FIFOCache(4096)
"""Entries of dicts that traces have written. Traces that count in one dict would else take turns
at making each other miss."""


class Reading(NamedTuple):
    facts: Facts
    trail: Trail
    problems: list[str]
    """Why the trace cannot be skipped where it has never run."""
    values: dict[Subject, Any]
    """What was found for each fact."""
    places: dict[int, tuple[Any, Source]]
    """By id, the user's objects that the trace got, and a path to each."""
    strays: list[CodeType]
    """The user's code that ran, though no path leads to it."""


NOTHING_READ = Reading(NO_FACTS, Trail(), [], {}, {}, [])


def _failures(recorder: Recorder) -> list[Failure]:
    """Includes the attributes that were written behind the hooks' backs."""
    ledger, writes = recorder.ledger, recorder.writes
    recorder.reads.contents.note_addresses()
    for _, _, source, role, old in writes.changed_attributes():
        is_unseen = not ledger.is_ignored(source) and source not in ledger.roles
        if role.keeps_writes and is_unseen and writes.is_own(source, writes.had_company()):
            ledger.note(source, "value" if old is ABSENT else "object", old, role)
    return list(Facts(ledger.table).failures(recorder.roots))


def _role(recorder: Recorder, source: Source) -> Role:
    roles = recorder.ledger.roles
    places = (place for member in source.members for place in (member, member.to("type")))
    return max(roles.get(place, Role.AMBIENT) for place in places)


def changed_arguments(recorder: Recorder) -> list[Subject]:
    """What the trace itself has changed in its arguments."""
    with monitoring.paused():
        recorder.writes.restore_scratch()
        failures = [f for f in _failures(recorder) if _role(recorder, f.source).keeps_writes]
        had_company = bool(failures) and recorder.writes.had_company()
        return [
            (failure.source, failure.check)
            for failure in failures
            if recorder.writes.is_own(failure.source, had_company) or holds_tracer(failure.value)
        ]


def pin_objects(recorder: Recorder) -> None:
    """For a program that must reach these very objects, as through a callback."""
    for value, source in tuple(recorder.ledger.objects.values()):
        if not (is_constant(value) or type(value) is MethodType or source.step == "globals"):
            recorder.ledger.note(source, "object", value)


def _entry(source: Source, recorder: Recorder) -> tuple[int, Any] | None:
    holder = source.parent
    if source.step != "item" or holder is None:
        return None
    holder = holder.parent if holder.step == "contents" and holder.parent else holder
    return id(holder.read(recorder.roots)), source.key


def _written_by_other_traces(recorder: Recorder, changed: Collection[Failure]) -> Iterator[Source]:
    holders = {f.source if f.check == "keys" else f.source.parent for f in changed}
    for failure in changed:
        if entry := _entry(failure.source, recorder):
            _written[entry] = None
        elif failure.check == "keys":
            for key in failure.value:
                place = failure.source.to("item", key)
                if place not in recorder.ledger.roles and (entry := _entry(place, recorder)):
                    _written[entry] = None
    for source, _ in recorder.ledger.table:
        if source.parent in holders and _entry(source, recorder) in _written:
            yield source


def _filled_in(recorder: Recorder, failure: Failure) -> Iterator[tuple[Any, Source]]:
    """What the trace put where there was nothing, and may then have read."""
    source, check, expected, value = failure
    read = recorder.ledger.read
    if check == "value" and (expected.witness is None or expected.witness is ABSENT):
        if source.step != "item" or source in read:
            yield value, source
    elif check == "keys" and not read.isdisjoint([source, source.parent]):
        added = (key for key in value if is_plain_key(key) and key not in expected.witness)
        yield from ((value[key], source.to("item", key)) for key in added)


def _drop_own_writes(recorder: Recorder, changed: list[Failure]) -> None:
    """They happen once, as under `jax.jit`. What was only filled in counts as it is now."""
    ledger = recorder.ledger
    filled = [each for failure in changed for each in _filled_in(recorder, failure)]
    shapes = [(f.source, f.check) for f in changed if f.check in ("keys", "names", "members")]
    doomed = {f.source for f in changed if (f.source, f.check) not in shapes}
    lists = {f.source for f in changed if f.check in ("items", "length")}
    kept = [
        (item, source)
        for (source, check), item in ledger.values.items()
        if source.parent in lists and source in ledger.read and source.read(recorder.roots) is item
    ]
    doomed |= set(_written_by_other_traces(recorder, changed))
    ledger.forget(doomed, shapes)
    recorder.reads.forget(doomed)
    recorder.reads.sees_attributes = False
    filled = [(v, at) for v, at in filled if not (type(v) in (int, bool) or holds_tracer(v))]
    for value, source in filled + kept:
        recorder.reads.expose(value, source, Role.AMBIENT)
    recorder.agenda.drain()


def conclude(recorder: Recorder) -> Reading:
    ledger, trail, audit = recorder.ledger, recorder.trail, recorder.audit
    with monitoring.paused():
        recorder.writes.restore_scratch()
        audit.finish()
        trail.triggers = {each for each in recorder.agenda.happened if type(each) is not tuple}
        trail.wholes = [source for source, check in ledger.table if check == "contents"]
        trail.library_code, trail.problems = audit.library_code, list(audit.problems)
        trail.library_state = audit.library_state
        if trail.asks_identity:
            pin_objects(recorder)
        is_unsure = False
        if changed := _failures(recorder):
            had_company = recorder.writes.had_company()
            is_unsure = not all(
                not _role(recorder, failure.source).keeps_writes
                and (
                    recorder.writes.is_own(failure.source, had_company)
                    or holds_tracer(failure.value)
                )
                for failure in changed
            )
            audit.problems.append(f"the trace changed {changed[0].source}")
            _drop_own_writes(recorder, changed)
        recorder.reads.contents.note_addresses()
        ledger.note_distinct_objects()
        recorder.agenda.clear()
        recorder.reads.hooks.remove_all()
    if not recorder.is_complete:
        audit.problems.append("watching the trace was cut short")
    facts = NEVER if is_unsure or not recorder.is_complete else Facts(ledger.table)
    return Reading(
        facts, trail, audit.problems, ledger.values, ledger.places | ledger.objects, recorder.strays
    )
