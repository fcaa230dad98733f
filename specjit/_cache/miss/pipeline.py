"""A whole miss: reuse, load, trace, lower, compile, save."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from specjit._cache.miss import shelf as shelves
from specjit._cache.miss.lowering import lower
from specjit._cache.miss.persistence import Compiled, ProgramStore, Storage
from specjit._cache.miss.program import Program, StagedProgram
from specjit._cache.miss.shelf import Shelf
from specjit._cache.store.executable_cache import Digests, Stored, program_digest
from specjit._cache.store.signature_file import Record
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.trace import JitTarget, Trace
from specjit._compiler.trace.variants import TraceHint, Variant, hint_of, variant_of
from specjit._ground.errors import SlowCheckWarning, StaleProgramError
from specjit._ground.facts import costs
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.reading import Reading, unless_torn, with_later_reads
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import context
from specjit._ground.observe import events, timeline
from specjit._ground.observe.costs import Build
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call


class Traced(NamedTuple):
    trace: Trace
    reading: Reading
    recorder: Recorder | None = None
    """It goes on to watch the lowering."""
    unlifted: "Traced | None" = None
    """The same with all its arrays as constants, if this one takes some as inputs."""


class Uncompiled(NamedTuple):
    """Says why the call is to run eagerly."""

    cause: Cause
    facts: Facts
    failure: TraceFailure | None = None
    """None if that was known without a trace."""
    unconverted: Sequence[str] = ()
    """A line for each loop or branch that could not be converted."""
    record: Record | None = None
    """The one that it comes from, if any."""


class Frontend:
    """One miss. `specialize` and `specjit.lax` each fill in what is their own."""

    call: Call
    target: JitTarget
    shelf: Shelf = Shelf()
    report: Callable[[events.Occurrence], None]
    held: Collection[Variant] = ()
    """The programs that its specialization already has."""
    needs_executable = True
    """If not, the program goes through `jax.jit`'s own call."""

    def announce(self) -> Build:
        """Says why the call missed, now that nothing can be reused."""
        raise NotImplementedError

    def recall(self) -> Uncompiled | None:
        """If it is known that the call cannot be compiled."""
        return None

    def open_store(self) -> ProgramStore:
        return ProgramStore()

    def trace(self, store: ProgramStore) -> Traced | Uncompiled | None:
        """None if there is nothing to build."""
        raise NotImplementedError

    def trace_again(self, hint: TraceHint, lifted: Collection[Source]) -> Trace | None:
        """For `SPECJIT_VERIFY`."""
        raise NotImplementedError

    def stage(self, traced: Traced) -> Program:
        return StagedProgram(self.target, traced.trace, traced.reading, self.call)


def build(front: Frontend) -> list[Program] | Uncompiled:
    """The call's programs that are not held. There may be several if it has guards."""
    call, shelf = front.call, front.shelf
    if reused := shelf.find(call, front.held):
        return reused
    entry = front.announce()
    with current.having(build=entry), contextlib.ExitStack() as locks:
        if known := front.recall():
            return known

        why, started, store = entry.reason, time.perf_counter(), front.open_store()
        if stored := store.load(front.held, locks):
            programs = _loaded(front, stored, why, started)
        elif not isinstance(traced := front.trace(store), Traced):
            return traced or []
        elif not front.needs_executable:
            programs = [front.stage(traced)]
            front.report(events.Compile(why, seconds=time.perf_counter() - started))
        else:
            trace, reading, lowered = _lower(front, traced)
            seconds = time.perf_counter() - started
            # Before the compile, during which another thread may change what was read.
            digests = store.digests_of(reading)

            key = shelf.executable_key(lowered, trace, call)
            if (found := shelves.executable_for(key)) and not store.has_lost(found[1]):
                executable, origin = found
            else:
                executable, origin = store.compile(lowered)
                event = events.Load if origin.is_loaded else events.Compile
                front.report(event(why, seconds=time.perf_counter() - started))
                shelves.add_executable(key, executable, origin)

            reading = unless_torn(reading, call.roots)
            if isinstance(digests, Digests) and not reading.facts.can_hold:
                digests = reading.problems[-1]
            if slowest := costs.slower_than(executable, reading):
                front.report(events.Complaint(Reason.SLOW_CHECK(table=slowest), SlowCheckWarning))
            compiled = Compiled(trace.spec, reading, lowered, executable, origin, seconds)
            storage = store.save(compiled, digests)._replace(is_loaded=origin.is_loaded)
            facts, coverage = reading.facts, reading.coverage
            programs = [Program(trace.spec, executable, call, facts, coverage, storage)]
    for program in programs:
        shelf.add(program, call)
    return programs


def _loaded(front: Frontend, stored: list[Stored], why: Cause, started: float) -> list[Program]:
    if context.switched_on("SPECJIT_VERIFY"):
        _verify(front, stored)
    programs = []
    for key, spec, executable, _, facts, *_ in stored:
        storage = Storage("loaded from the store", key, is_loaded=True)
        facts = front.target.factory.facts | facts
        programs.append(Program(spec, executable, front.call, facts, None, storage))
    seconds = time.perf_counter() - started
    timeline.add_load(seconds, sum(each.seconds for each in stored))
    front.report(events.Load(why, seconds=seconds))
    return programs


def _lower(front: Frontend, traced: Traced) -> tuple[Trace, Reading, Any]:
    (trace, reading, recorder, unlifted), call, lowered = traced, front.call, None
    # Constants may be on any device, inputs not.
    with contextlib.suppress(*[ValueError] if trace.spec.lifted else []):
        lowered = lower(front.target, trace, call, recorder)
    # Code that ran only now may have closed over a lifted array.
    if unlifted and (lowered is None or (recorder and recorder.coverage().is_blind)):
        return _lower(front, unlifted)
    reading = with_later_reads(reading, recorder) if recorder else reading
    return trace, unless_torn(reading, call.roots), lowered


def _verify(front: Frontend, stored: list[Stored]) -> None:
    """Trace anyway, and compare with the stored program for the path that this call takes."""
    stale = StaleProgramError.of(front.target.name)
    for hint, lifted, changing in {
        (hint_of(e.spec), e.spec.lifted, e.facts.changing) for e in stored
    }:
        if (trace := front.trace_again(hint, changing)) is None:
            if hint.guarded:  # This call may take a path that raises.
                continue
            raise stale
        fresh = program_digest(lower(front.target, trace, front.call)), trace.spec.epilogue
        for entry in (entry for entry in stored if entry.spec.lifted == lifted):
            variant = variant_of(entry.spec)
            is_for_this_call = variant == variant_of(trace.spec) or not variant[1]
            if is_for_this_call and (entry.program_digest, entry.spec.epilogue) != fresh:
                raise stale
