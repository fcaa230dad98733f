"""Starts the recorder for a call, and concludes which facts stand once the trace is over."""

from collections.abc import Mapping, Sequence, Set
from types import CodeType, MappingProxyType, MethodType
from typing import Any, NamedTuple

from specjit._ground import integrations
from specjit._ground.facts import monitoring, own_writes
from specjit._ground.facts.checks import Expected
from specjit._ground.facts.facts import NEVER, NO_FACTS, Facts, Failure, Role, Subject
from specjit._ground.facts.journal import holds_tracer
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sites import Coverage
from specjit._ground.facts.sources import FUNCTION, Roots, Source, root
from specjit._ground.objects.kinds import is_users_class
from specjit._ground.objects.literals import is_constant
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call

Found = Mapping[Subject, tuple[Expected, Any]]


class Reading(NamedTuple):
    """What one trace read. Only `values` and `places` hold the user's objects."""

    facts: Facts = NO_FACTS
    coverage: Coverage = Coverage()
    problems: tuple[Cause, ...] = ()
    """Why the trace cannot be skipped where it has never run."""
    values: Mapping[Subject, Any] = MappingProxyType({})
    """What was found for each fact, also for those in `before_writes`."""
    places: Mapping[int, tuple[object, Source]] = MappingProxyType({})
    """By id, the user's objects that the trace got, and a path to each."""
    unreachable_code: tuple[CodeType, ...] = ()
    """The user's code that ran, though no path leads to it."""
    before_writes: Found = MappingProxyType({})
    """The facts that the trace's own writes have ended. A process that skips it has these."""
    after_writes: frozenset[Subject] = frozenset()
    """The facts that stand in their place."""


NOTHING_READ = Reading()


def _failures(recorder: Recorder) -> list[Failure]:
    recorder.libraries.finish()
    recorder.reads.note_addresses()
    return list(Facts(recorder.facts.table).failures(recorder.roots))


def _own(recorder: Recorder, failures: list[Failure]) -> list[Failure]:
    """Those that are surely the trace's work, and not another thread's."""
    journal = recorder.journal
    others_ran = bool(failures) and journal.other_threads_ran()
    return [f for f in failures if journal.is_own(f.source, others_ran) or holds_tracer(f.value)]


def _in_arguments(recorder: Recorder, failures: list[Failure]) -> list[Failure]:
    return [each for each in failures if recorder.facts.role_of(each.source).keeps_writes]


def overwritten(recorder: Recorder) -> list[Failure]:
    """The facts that the trace's own writes have ended."""
    with monitoring.paused():
        recorder.journal.restore_scratch()
        return _own(recorder, _failures(recorder))


def read_again(recorder: Recorder, kept: Set[Subject], lasting: Set[Source]) -> list[Failure]:
    """Call this once a trace's writes are undone, since a fact may be about what it had written.

    Gives those that were. The `kept` facts, and those at the `lasting` places, stay as they are.
    """
    facts, ended = recorder.facts, []
    for failure in _own(recorder, _failures(recorder)):
        source, check, _, value = failure
        if (source, check) not in kept and not source.is_beyond(lasting):
            role = facts.role_of(source)
            ended.append(failure)
            if check in ("keys", "key set", "members", "size", "aliases"):
                facts.table.pop((source, check), None)
                facts.note(source, check, value, role)
                continue
            place = source.parent if source.step == "contents" and source.parent else source
            facts.forget({place})
            recorder.reads.forget({place})
            recorder.reads.expose(place.read(recorder.roots), place, role)
    recorder.worklist.drain()
    return ended


def pin_objects(recorder: Recorder) -> None:
    """For a program that must reach these very objects, as through a callback."""
    for value, source in tuple(recorder.facts.objects.values()):
        if not (is_constant(value) or type(value) is MethodType or source.step == "globals"):
            recorder.facts.note(source, "object", value)


def _drop_own_writes(
    recorder: Recorder, changed: list[Failure]
) -> tuple[Found, frozenset[Subject]]:
    """Gives the facts that have ended, and those that stand in their place."""
    facts = recorder.facts
    before = {subject: (fact, facts.values[subject]) for subject, fact in facts.table.items()}
    own_writes.drop(recorder, changed)
    recorder.libraries.finish()
    recorder.reads.note_addresses()
    facts.note_distinct_objects()
    kept = {subject for subject, found in before.items() if facts.table.get(subject) is found[0]}
    return {s: before[s] for s in before if s not in kept}, frozenset(facts.table.keys() - kept)


def conclude(recorder: Recorder, goes_on: bool = False) -> Reading:
    """If it `goes_on`, the recorder also watches the lowering, and `with_later_reads` ends it."""
    facts, audit = recorder.facts, recorder.audit
    with monitoring.paused():
        recorder.journal.restore_scratch()
        audit.finish()
        if not recorder.is_complete:
            audit.problems.append(Reason.WATCH_CUT_SHORT())
        recorder.note_last_reads()
        coverage = recorder.coverage()
        if coverage.asks_identity:
            pin_objects(recorder)
        changed = _failures(recorder)
        are_own = len(_own(recorder, changed)) == len(changed)
        is_sure = recorder.is_complete and are_own and not _in_arguments(recorder, changed)
        for failure in changed:
            is_sure &= not own_writes.has_moved_on(recorder, failure)
            if not own_writes.fills_a_librarys_cache(recorder, failure):
                audit.problems.append(Reason.TRACE_WRITES(place=failure.source))
        facts.note_distinct_objects()
        has_written = changed or recorder.reads.has_new_results()
        ended, after = _drop_own_writes(recorder, changed) if has_written else ({}, frozenset())
        recorder.concluded = {*facts.table}
        if not goes_on:
            recorder.worklist.clear()
        recorder.reads.hooks.remove_all()
    return Reading(
        Facts(facts.table) if is_sure else NEVER,
        coverage,
        tuple(audit.problems),
        {subject: facts.values[subject] for subject in (*facts.table, *ended)},
        facts.places | facts.objects,
        recorder.unreachable_code(),
        ended,
        after,
    )


def with_later_reads(reading: Reading, recorder: Recorder) -> Reading:
    with monitoring.paused():
        recorder.libraries.finish()
        recorder.worklist.clear()
        recorder.reads.hooks.remove_all()
    later = {s: fact for s, fact in recorder.facts.table.items() if s not in recorder.concluded}
    facts = Facts(reading.facts.table | later) if later else reading.facts
    if not recorder.is_complete:
        recorder.audit.problems.append(Reason.WATCH_CUT_SHORT())
    is_unkeyable = recorder.stops_at_unkeyable and recorder.audit.unkeyable
    traced = reading.coverage  # These three are from before the trace's own writes were dropped.
    return reading._replace(
        facts=NEVER if is_unkeyable or not recorder.is_complete else facts,
        coverage=recorder.coverage()._replace(
            wholes=traced.wholes, triggers=traced.triggers, problems=traced.problems
        ),
        problems=tuple(recorder.audit.problems),
        values={**{subject: recorder.facts.values[subject] for subject in later}, **reading.values},
        unreachable_code=recorder.unreachable_code(),
    )


def unless_torn(reading: Reading, roots: Roots) -> Reading:
    """Programs take their NumPy constants late, and another thread may have changed one by then."""
    failures = () if reading.facts.hold(roots) else reading.facts.failures(roots)
    if torn := [each.source for each in failures if each.check in ("array", "contents")]:
        problem = Reason.CHANGED_IN_COMPILE(place=torn[0])
        return reading._replace(facts=NEVER, problems=(*reading.problems, problem))
    return reading


def argument_paths(call: Call) -> list[Source]:
    names = *call.parameters.static_names, *call.parameters.dynamic_names
    return [root(index, name) for index, name in enumerate(names, 1)]


def recorder_for(call: Call, ignored: Sequence[str], stops_at_unkeyable: bool) -> Recorder:
    with monitoring.paused():
        integrations.prepare()
        recorder, paths = Recorder(call.roots, ignored, stops_at_unkeyable), argument_paths(call)
        for value, path in zip(call.statics, paths, strict=False):
            recorder.arguments.add_literal(value, path)
        for value, path in zip(call.dynamics, paths[len(call.statics) :], strict=True):
            recorder.arguments.add_tree(value, path)
        recorder.worklist.drain()
        _add_function(recorder, call.parameters.function, call.parameters.dynamic_state)
        return recorder


def _add_function(recorder: Recorder, function: Any, is_part_of_tree: bool) -> None:
    """Where the function is a pytree or a method of one, the trace gets a copy of that."""
    if not is_part_of_tree:
        recorder.reads.expose(function, FUNCTION, Role.AMBIENT)
    elif hasattr(type(function), "__func__") and not is_users_class(type(function)):
        recorder.reads.expose(function.__func__, FUNCTION.to("attribute", "__func__"), Role.AMBIENT)
