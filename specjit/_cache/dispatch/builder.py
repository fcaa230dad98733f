"""Builds the specialization for a new signature."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from specjit._cache.dispatch.decisions import DecisionCache
from specjit._cache.dispatch.eager import Cause, Eager, PerShape
from specjit._cache.dispatch.paths import Paths
from specjit._cache.dispatch.specialization import SingleProgram, Specialization
from specjit._cache.miss.options import Options
from specjit._cache.miss.pipeline import Pipeline
from specjit._cache.miss.program import Program
from specjit._cache.miss.variants import hint_for_record
from specjit._cache.store.records import FunctionRecords
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.outputs import (
    CHANGES_LITERALS,
    ChangesLiteralsError,
    LiteralHoldsTracerError,
)
from specjit._compiler.trace.recording import argument_paths, recorder_for
from specjit._compiler.trace.trace import JitTarget
from specjit._compiler.trace.trials import TraceHint
from specjit._ground.errors import SpecjitError
from specjit._ground.facts.arguments import walk
from specjit._ground.facts.facts import NEVER, Facts, Subject, observe
from specjit._ground.facts.reading import NOTHING_READ, conclude
from specjit._ground.jax_api import context
from specjit._ground.objects.literals import is_keyed_by_type
from specjit._ground.observe import events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import cleanup
from specjit._ground.signatures.signature import WIDE_INT, Call, Literal, is_dynamic


class Builder:
    def __init__(self, function: Callable[..., Any], options: Options, monitor: Monitor) -> None:
        self.function, self._options, self.monitor = function, options, monitor
        self.name = monitor.name
        self.pipeline = Pipeline(function, options, monitor)
        records = FunctionRecords(self.name, function, options.persist)
        self.decisions = DecisionCache(records, options.auto, options.fallback)

    def target(self, call: Call) -> JitTarget:
        options = self._options
        target = JitTarget(
            self.name,
            self.function,
            options.jit_options,
            options.out_shardings,
            options.auto,
            options.fallback,
            options.ignored,
            # A mask may pick a bucket's padding on some calls only, which no one check would see.
            has_buckets=options.has_buckets,
        )
        if not options.generated:
            return target
        with cleanup.Recovery():
            recorder = recorder_for(call, options.ignored, stops_at_unkeyable=False)
            with recorder.watching(), jax.core.eval_context():
                made = call.run(self.function, _abstract_arguments(call))
            reading = conclude(recorder)
        if not callable(made):
            raise SpecjitError(
                f"The factory {self.name} must return the implementation, a function with "
                f"the same parameters, but it returned a {type(made).__name__}."
            )
        facts = NEVER if recorder.reads.contents.unkeyable else reading.facts
        return target._replace(
            function=made, factory=NOTHING_READ._replace(facts=facts, trail=reading.trail)
        )

    def reuse(self, call: Call) -> Specialization | None:
        """From programs that were built for another wrapper, or for an equal tree."""
        programs = self.pipeline.shelved(call)
        return self._assemble(programs, call, None) if programs else None

    def _assemble(
        self, programs: list[Program], call: Call, target: JitTarget | None
    ) -> Specialization:
        if whole := next((each for each in programs if each.spec.is_for_every_call), None):
            return SingleProgram(whole, call)
        # What a factory made holds the objects that it was given, and a later call's may differ.
        if target is None or (
            self._options.generated and any(map(is_keyed_by_type, call.literals()))
        ):
            return Paths(self.target, self._options.fallback, self.pipeline, programs, call)
        return Paths(lambda _: target, self._options.fallback, self.pipeline, programs, call)

    def build(self, call: Call, why: str) -> Specialization:
        target = self.target(call)
        kind = PerShape if call.lengths else Eager
        eager = functools.partial(kind, target.function)
        if changed := self.expected_changes(call):
            return eager(
                Cause.CHANGES_LITERALS, CHANGES_LITERALS, written=observe(changed, call.roots)
            )
        loaded: list[Program] = []
        if self._options.persist and self.decisions.would_fetch_records():
            loaded = self.pipeline.load_locally(target, call, why)
        hint, eager_reason, is_from_record, facts = self.decisions.recall(call, bool(loaded))
        if eager_reason is not None and not loaded:
            if is_from_record:
                self.monitor.report(events.DiskHit())
                facts = _whole_literals(call)
            cause = Cause.STORED_RECORD if is_from_record else Cause.FAILED_BEFORE
            return eager(cause, eager_reason, facts | target.factory.facts)
        outcome = loaded or self.pipeline.run(target, call, hint or TraceHint(), why)
        if isinstance(outcome, TraceFailure):
            return self._after_failure(eager, outcome, call, hint)
        first = outcome[0]
        if is_from_record or first.storage.is_loaded:
            self.monitor.report(events.DiskHit())
        if not first.spec.is_as_traced:
            self.decisions.note_hint(call, hint_for_record(first.spec, call), hint, first.facts)
        return self._assemble(outcome, call, target)

    def _after_failure(
        self, eager: Callable[..., Eager], failure: TraceFailure, call: Call, hint: TraceHint | None
    ) -> Eager:
        reason = failure.explanation()
        eager = functools.partial(eager, brief_reason=failure.explanation_for_file())
        if isinstance(failure.error, LiteralHoldsTracerError):
            return eager(Cause.LITERAL_HOLDS_TRACER, reason, NEVER)
        # With a hint, another path is known to compile, and a record would shut that out.
        record = None
        if hint is None or not (failure.guards or failure.host.guards):
            record = self.decisions.record_key(call), failure.explanation_for_file()
        # The trace may have failed before it could be seen to change what it had read.
        written = failure.facts
        if isinstance(failure.error, ChangesLiteralsError):
            written = observe(failure.error.changed, call.roots)
        return eager(Cause.TRACE_FAILED, reason, failure.facts, record, written)

    def expected_changes(self, call: Call) -> Sequence[Subject]:
        return () if call.abstract else self.decisions.changed_literals(call)

    def note_plain_call_worked(
        self, eager: Eager, call: Call, is_news: bool, is_kept: bool
    ) -> None:
        """The plain call has worked, so a failed trace was no bug of the user's."""
        if eager.cause is Cause.LITERAL_HOLDS_TRACER:  # The next call has another tracer.
            return
        changed = [(f.source, f.check) for f in eager.written.failures(call.roots)]
        self.decisions.note_changed_literals(call, changed)
        if eager.cause in (Cause.TRACE_FAILED, Cause.STORED_RECORD):
            self.decisions.note_eager(call.signature, eager.reason, eager.facts)
            if eager.record and is_news:
                self.decisions.record_eager(*eager.record)
            if not isinstance(eager, PerShape):
                sequel = CHANGES_LITERALS if changed else ""
                warns = is_news and not context.is_staging()
                self.monitor.report(
                    events.Fallback(eager.reason, has_signature=is_kept, warns=warns, sequel=sequel)
                )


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
