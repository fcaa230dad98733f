"""Concludes a recording: which facts stand, now that the trace's own writes are known."""

from collections.abc import Mapping
from types import CodeType, MappingProxyType, MethodType
from typing import Any, NamedTuple

from specjit._ground.facts import monitoring, own_writes
from specjit._ground.facts.checks import Expected
from specjit._ground.facts.facts import NEVER, NO_FACTS, Facts, Failure, Subject
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Roots, Source
from specjit._ground.facts.trail import Trail
from specjit._ground.facts.writes import holds_tracer
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.objects.literals import is_constant

_CUT_SHORT = "watching the trace was cut short"
Found = Mapping[Subject, tuple[Expected, Any]]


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
    before_writes: Found = MappingProxyType({})
    """The facts that the trace's own writes have ended. A process that skips it has these."""
    after_writes: frozenset[Subject] = frozenset()
    """The facts that stand in their place."""


NOTHING_READ = Reading(NO_FACTS, Trail(), [], {}, {}, [])


def _failures(recorder: Recorder) -> list[Failure]:
    """Includes the attributes that were written behind the hooks' backs."""
    ledger, writes = recorder.ledger, recorder.writes
    recorder.fixed.finish()
    recorder.reads.contents.note_addresses()
    for _, _, source, role, old in writes.changed_attributes():
        is_unseen = not ledger.is_ignored(source) and source not in ledger.roles
        if role.keeps_writes and is_unseen and writes.is_own(source, writes.had_company()):
            ledger.note(source, "value" if old is ABSENT else "object", old, role)
    return list(Facts(ledger.table).failures(recorder.roots))


def changed_arguments(recorder: Recorder) -> list[Subject]:
    """What the trace itself has changed in its arguments."""
    with monitoring.paused():
        recorder.writes.restore_scratch()
        failures = [
            f for f in _failures(recorder) if recorder.ledger.role_of(f.source).keeps_writes
        ]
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


def _is_surely_own(recorder: Recorder, changed: list[Failure]) -> bool:
    had_company = recorder.writes.had_company()
    return all(
        not recorder.ledger.role_of(failure.source).keeps_writes
        and (recorder.writes.is_own(failure.source, had_company) or holds_tracer(failure.value))
        for failure in changed
    )


def _drop_own_writes(
    recorder: Recorder, changed: list[Failure]
) -> tuple[Found, frozenset[Subject]]:
    """Gives the facts that have ended, and those that stand in their place."""
    ledger = recorder.ledger
    before = {subject: (fact, ledger.values[subject]) for subject, fact in ledger.table.items()}
    own_writes.drop(recorder, changed)
    recorder.fixed.finish()
    recorder.reads.contents.note_addresses()
    ledger.note_distinct_objects()
    kept = {subject for subject, found in before.items() if ledger.table.get(subject) is found[0]}
    return {s: before[s] for s in before if s not in kept}, frozenset(ledger.table.keys() - kept)


def conclude(recorder: Recorder, goes_on: bool = False) -> Reading:
    """If it `goes_on`, the recorder also watches the lowering, and `with_later_reads` ends it."""
    ledger, trail, audit = recorder.ledger, recorder.trail, recorder.audit
    with monitoring.paused():
        recorder.writes.restore_scratch()
        audit.finish()
        if not recorder.is_complete:
            audit.problems.append(_CUT_SHORT)
        recorder.note_last_reads()
        trail.triggers = {each for each in recorder.agenda.happened if type(each) is not tuple}
        trail.wholes = [source for source, check in ledger.table if check == "contents"]
        trail.problems = list(audit.problems)
        if trail.asks_identity:
            pin_objects(recorder)
        changed = _failures(recorder)
        is_sure = recorder.is_complete and (not changed or _is_surely_own(recorder, changed))
        for failure in changed:
            if not own_writes.fills_a_librarys_cache(recorder, failure):
                audit.problems.append(f"the trace changed {failure.source}")
        ledger.note_distinct_objects()
        has_written = changed or recorder.reads.has_new_results()
        ended, after = _drop_own_writes(recorder, changed) if has_written else ({}, frozenset())
        recorder.concluded = {*ledger.table}
        if not goes_on:
            recorder.agenda.clear()
        recorder.reads.hooks.remove_all()
    facts, places = Facts(ledger.table) if is_sure else NEVER, ledger.places | ledger.objects
    problems, strays = [*audit.problems], recorder.strays
    return Reading(facts, trail, problems, ledger.values, places, strays, ended, after)


def with_later_reads(reading: Reading, recorder: Recorder) -> Reading:
    ledger = recorder.ledger
    with monitoring.paused():
        recorder.fixed.finish()
        recorder.agenda.clear()
        recorder.reads.hooks.remove_all()
    later = {s: fact for s, fact in ledger.table.items() if s not in recorder.concluded}
    facts = Facts(reading.facts.table | later) if later else reading.facts
    is_unkeyable = recorder.stops_at_unkeyable and recorder.reads.contents.unkeyable
    return reading._replace(
        facts=NEVER if is_unkeyable or not recorder.is_complete else facts,
        problems=[*recorder.audit.problems, *([] if recorder.is_complete else [_CUT_SHORT])],
        values=ledger.values | reading.values,
        strays=recorder.strays,
    )


def unless_torn(reading: Reading, roots: Roots) -> Reading:
    """Programs take their NumPy constants late, and another thread may have changed one by then."""
    failures = () if reading.facts.hold(roots) else reading.facts.failures(roots)
    if torn := [each.source for each in failures if each.check in ("array", "contents")]:
        problem = f"{torn[0]} changed while it was being compiled"
        return reading._replace(facts=NEVER, problems=[*reading.problems, problem])
    return reading
