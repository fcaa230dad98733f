"""The misses of a function from `specialize` or `generated`."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from specjit._cache.miss import agreement, lifting
from specjit._cache.miss.decisions import DecisionCache
from specjit._cache.miss.persistence import ProgramStore
from specjit._cache.miss.pipeline import Frontend, Traced, Uncompiled
from specjit._cache.miss.shelf import FunctionShelf
from specjit._cache.miss.variant_store import VariantStore
from specjit._cache.store.records import FunctionRecords
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.held import can_hold_stand_in, changing_places
from specjit._compiler.trace.search import Search
from specjit._compiler.trace.trace import JitTarget, Options, Trace
from specjit._compiler.trace.variants import TraceHint, Variant, hint_of, literal_values, variant_of
from specjit._compiler.trace.writes import ChangesStateError
from specjit._ground.errors import SpecjitError
from specjit._ground.facts import other_threads
from specjit._ground.facts import recorder as recorders
from specjit._ground.facts.arguments import walk
from specjit._ground.facts.facts import NEVER, Facts, observe
from specjit._ground.facts.reading import Reading, argument_paths, conclude, recorder_for
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import array_reads, cluster, context, jaxprs
from specjit._ground.jax_api.features import LIFTING, PERSISTENCE
from specjit._ground.objects.literals import is_keyed_by_type
from specjit._ground.observe import ban, events, timeline
from specjit._ground.observe.costs import Build
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import cleanup
from specjit._ground.reasons import Reason, with_article
from specjit._ground.signatures.signature import WIDE_INT, Call, Level, Literal, is_dynamic

_MAX_SEARCHES = 4
_MAX_UNSETTLED = 3


class UntraceableError(Exception):
    def __init__(self, failure: TraceFailure) -> None:
        self.failure = failure


class Builder:
    """What one function keeps from miss to miss."""

    def __init__(self, function: Callable[..., Any], options: Options, monitor: Monitor) -> None:
        self.function, self.options, self.monitor = function, options, monitor
        self.name = monitor.name
        self.shelf = FunctionShelf(function, options)
        records = FunctionRecords(self.name, function, options.persist)
        self.decisions = DecisionCache(records, options)
        self.changing: set[Source] = set()
        """The paths at which arrays and numbers have been seen to change."""
        self.writes = False
        """Whether a trace has overwritten what it read."""
        self.unsettled = 0, 0
        """How many misses in a row have ended their own facts, and the hits until the last."""
        self.asked: cachetools.FIFOCache[Hashable, None] = cachetools.FIFOCache(4096)
        """What the other ranks have been asked about."""
        self.vet: Callable[[Trace | TraceFailure, Call, events.Miss], None] = lambda *_: None
        """It sees what each miss has traced, and may raise to end the miss there."""

    def clear(self) -> None:
        self.decisions.clear()
        self.shelf.remove()
        self.changing.clear()
        self.unsettled = 0, 0

    def target(self, call: Call) -> JitTarget:
        if not self.options.generated:
            return JitTarget(self.name, self.function, self.options)
        with cleanup.Recovery():
            recorder = recorder_for(call, self.options.ignore, stops_at_unkeyable=False)
            with recorder.watching(), jax.core.eval_context():
                made = call.run(self.function, _abstract_arguments(call))
            reading = conclude(recorder)
        if not callable(made):
            raise SpecjitError(
                f"The factory {self.name} must return the implementation, a function with "
                f"the same parameters, but it returned {with_article(type(made).__name__)}."
            )
        facts = NEVER if recorder.audit.unkeyable else reading.facts
        return JitTarget(self.name, made, self.options, Reading(facts, reading.coverage))

    def trace(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        forced: Sequence[bool] | None = None,
        undo: bool = False,
    ) -> Trace:
        """A trace alone, for what has no plain call to fall back on. Raises UntraceableError."""
        ban.check(target.name, "this needs a new trace")
        with cleanup.Recovery(), events.held_back():
            search = Search(target, call, self.monitor, is_cached=False)
            if isinstance(outcome := search.run(hint, forced), TraceFailure):
                raise UntraceableError(outcome)
            search.undo() if undo else search.recorder.journal.release_output()
        return outcome


class SpecializeFrontend(Frontend):
    """`diagnose` says why the call missed. With a `hint`, this adds a path to a signature."""

    def __init__(
        self,
        builder: Builder,
        call: Call,
        diagnose: Callable[[], events.Miss],
        target_for: Callable[[Call], JitTarget],
        hint: TraceHint | None = None,
        held: Collection[Variant] = (),
    ) -> None:
        self._builder, self._diagnose, self._target_for = builder, diagnose, target_for
        self.call, self.hint, self.held, self.shelf = call, hint, held, builder.shelf
        self.report = builder.monitor.report
        is_top = call.signature.level is Level.TOP
        self.needs_executable = is_top and not context.needs_jit_dispatch()
        self.entry: Build | None = None
        """None as long as the call counts as a hit."""
        self.is_from_record = False

    def open_store(self) -> ProgramStore:
        options = self._builder.options
        is_wanted = options.persist and self.needs_executable and not recorders.active()
        if not (is_wanted and PERSISTENCE.is_on()):
            return ProgramStore()
        # A generated function's factory has already run, so what it made counts too.
        keyed = options.keyed, self.target.function if options.generated else None
        return VariantStore(self.target.name, keyed, self.call, self.report, *self._vote())

    def _vote(self) -> tuple[Sequence[int], str | None]:
        """The ranks that make this call together, and the ballot on what they all can load."""
        call, asked = self.call, self._builder.asked
        if not cluster.is_job():
            return (), None
        given = call.parameters.in_shardings(call.dynamics), self.target.options.out_shardings
        ranks = cluster.ranks_of_placements([*call.signature.placements, *jax.tree.leaves(given)])
        values = literal_values(call, self.hint.literals if self.hint else ())
        # A second miss may be this rank's alone, as when a fact has changed only here.
        if not ranks or (question := (call.signature, frozenset(self.held), values)) in asked:
            return ranks, None
        asked[question] = None
        topic = agreement.topic_of("trace", self.target.name, call)
        return ranks, agreement.open_ballot(topic, ranks)

    def announce(self) -> Build:
        self._builder.changing.update(self._builder.shelf.changed_places(self.call))
        self.miss = self._diagnose()
        self.entry = timeline.build_for(self._builder.function, self.miss)
        self.target = self._target_for(self.call)
        return self.entry

    def recall(self) -> Uncompiled | None:
        if self.hint is not None:
            return None
        decisions = self._builder.decisions
        # No call waits for an object store's records if its program is likely to be at hand.
        local_only = decisions.would_fetch_records() and self.open_store().has_local_entries()
        known, facts, self.is_from_record = decisions.recall(self.call, local_only)
        if not isinstance(known, Uncompiled):
            self.hint = known
            return None
        if self.is_from_record:
            facts = _whole_literals(self.call)
        return known._replace(facts=facts | self.target.factory.facts)

    def trace(self, store: ProgramStore) -> Traced | Uncompiled | None:
        call, target, changing = self.call, self.target, self._builder.changing
        if ban.is_on() and self.entry:
            why, missed = self.miss.reason, store.why_missed()
            ban.check(target.name, f"{why} ({missed})" if missed else why)
        changing.update(store.changed_arrays())
        hint = self.hint or TraceHint()
        for attempt in itertools.count(1):
            search, outcome, values_read = self._search(hint, lifted := frozenset(changing))
            if isinstance(outcome, TraceFailure) or variant_of(outcome.spec) in self.held:
                break
            # What the function writes is about to change, so it may as well be an input at once.
            written = set(changing_places(outcome.overwritten)) - lifted
            if not written or call.signature.level is Level.ABSTRACT or attempt == _MAX_SEARCHES:
                outcome = self._unless_unsettled(outcome)
                break
            changing.update(written)
            search.undo()
            hint = hint_of(outcome.spec)._replace(literals=())
        with cleanup.Cleanup(search.undo) as refused:
            self._builder.vet(outcome, call, self.miss)
            refused.cancel()
        if isinstance(outcome, TraceFailure):
            search.undo()
            if not _may_run_eagerly(outcome, target, call):
                raise outcome.ahead_of_time(call, target.name) if call.abstract else outcome.error
            outcome.release()
            facts = search.reading(outcome, False).facts
            return Uncompiled(outcome.cause, facts, outcome, outcome.unconverted)
        if variant_of(outcome.spec) in self.held:
            search.undo()
            return None
        search.recorder.journal.release_output()
        reading = search.reading(outcome, goes_on=self.needs_executable)
        return self._lifted(Traced(outcome, reading, search.recorder), lifted, values_read)

    def _search(
        self, hint: TraceHint, changing: Collection[Source]
    ) -> tuple[Search, Trace | TraceFailure, set[int]]:
        """Also gives the ids of the arrays whose values were read."""
        call, target = self.call, self.target
        # No other trace must find a stand-in, and no other thread unless it would find tracers too.
        is_alone = not recorders.active() and (
            self._builder.writes or not other_threads.are_at_work()
        )
        places = sorted(changing, key=repr) if target.is_pythons and is_alone else []
        held = [source for source in places if can_hold_stand_in(source, call.roots)]
        search = Search(target, call, self._builder.monitor, held=held)
        with _watching_arrays(changing, call) as values_read:
            outcome = search.run(hint)
        # Code that runs unseen, as a derivative rule does, would find a stand-in too late.
        constants = jaxprs.all_constants(outcome.traced) if held and type(outcome) is Trace else ()
        is_leaked = any(isinstance(each, jax.core.Tracer) for each in constants)
        if held and (search.recorder.coverage().is_blind or is_leaked):
            search.undo()
            return self._search(hint, set(changing) - set(held))
        self._builder.writes |= isinstance(outcome, Trace) and bool(outcome.overwritten)
        return search, outcome, values_read

    def _unless_unsettled(self, trace: Trace) -> Trace | TraceFailure:
        """A program that ends its own facts is of use only if the state comes to repeat."""
        builder = self._builder
        if not trace.unsettled or self.call.abstract:
            return trace
        (count, earlier), hits = builder.unsettled, builder.monitor.counters.snapshot().hits
        builder.unsettled = (count + 1 if hits == earlier else 1), hits
        if builder.unsettled[0] <= _MAX_UNSETTLED or not self.target.options.fallback:
            return trace
        cause = Reason.STATE_KEEPS_CHANGING(place=trace.unsettled[0][0])
        return TraceFailure(ChangesStateError(cause, trace.unsettled))

    def trace_again(self, hint: TraceHint, lifted: Collection[Source]) -> Trace | None:
        search, outcome, values_read = self._search(hint, lifted)
        if isinstance(outcome, TraceFailure):
            return None
        traced = Traced(outcome, search.reading(outcome, False))
        return self._lifted(traced, lifted, values_read).trace

    def _lifted(self, traced: Traced, paths: Collection[Source], values_read: set[int]) -> Traced:
        if not (paths and traced.reading.facts.can_hold and LIFTING.is_on()):
            return traced
        parts = lifting.lift(self.target, self.call, *traced[:2], paths, values_read)
        return Traced(*parts, traced.recorder, unlifted=traced)


def _watching_arrays(
    paths: Collection[Source], call: Call
) -> contextlib.AbstractContextManager[set[int]]:
    if not (paths and LIFTING.is_on()):
        return contextlib.nullcontext(set())
    return array_reads.watching([source.read(call.roots) for source in paths])


def _may_run_eagerly(failure: TraceFailure, target: JitTarget, call: Call) -> bool:
    """Only the plain call can tell whether the failure is in fact the user's bug."""
    if call.lengths:  # It is made again unpadded.
        return True
    # Under an outer jit, the plain call is compiled as a part of that program.
    is_inlined = failure.reason is Reason.LITERAL_HOLDS_TRACER and context.is_staging()
    if not (target.options.fallback or is_inlined):
        return False
    has_values = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves)
    return not call.abstract or (has_values and failure.is_refusal())


def _whole_literals(call: Call) -> Facts:
    """A record is for all that the literals hold, since no trace has shown what is read."""
    paths = argument_paths(call)
    found = list(zip(call.statics, paths, strict=False))
    for value, path in zip(call.dynamics, paths[len(found) :], strict=True):
        leaves = (
            (node, at) for node, at, _ in walk(value, path) if jax.tree_util.all_leaves([node])
        )
        found += [(leaf, at) for leaf, at in leaves if not is_dynamic(leaf)]
    return observe(
        [(path, "contents") for value, path in found if is_keyed_by_type(value)], call.roots
    )


def _abstract_arguments(call: Call) -> tuple[Any, ...]:
    def abstract(leaf: Any, kind: Any, placement: Any) -> Any:
        if type(kind) is Literal:
            return leaf
        if kind is WIDE_INT:
            return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(np.int64), weak_type=True)
        weak = getattr(kind, "weak_type", False)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=weak, sharding=placement)

    signature = call.signature
    leaves = map(abstract, call.leaves, signature.leaves, signature.placements)
    return signature.tree.unflatten(leaves)  # type: ignore[no-any-return]
