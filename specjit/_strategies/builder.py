"""Builds the specialization for a new signature."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from specjit._cache.records import FunctionRecords
from specjit._compile.options import Options
from specjit._compile.variants import hint_for_record
from specjit._errors import SpecjitError
from specjit._jax import context
from specjit._keys.signature import WIDE_INT, Call, Literal
from specjit._observe import events
from specjit._observe.monitor import Monitor
from specjit._strategies.decisions import DecisionCache
from specjit._strategies.eager import Cause, Eager
from specjit._strategies.paths import Paths
from specjit._strategies.pipeline import Pipeline
from specjit._strategies.specialization import SingleProgram, Specialization
from specjit._tracing.audit import is_auditing
from specjit._tracing.failure import TraceFailure
from specjit._tracing.trace import CHANGES_LITERALS, JitTarget
from specjit._tracing.trials import TraceHint


class Builder:
    def __init__(self, function: Callable[..., Any], options: Options, monitor: Monitor) -> None:
        self.function, self._options, self.monitor = function, options, monitor
        self.name = monitor.name
        self.pipeline = Pipeline(function, options, monitor)
        records = FunctionRecords(self.name, function, options.persist)
        self.decisions = DecisionCache(records, options.auto, options.fallback)

    def target(self, call: Call) -> JitTarget:
        options, function = self._options, self.function
        if options.generated:
            with jax.core.eval_context():
                function = call.run(function, _abstract_arguments(call))
            if not callable(function):
                raise SpecjitError(
                    f"The factory {self.name} must return the implementation, a function with "
                    f"the same parameters, but it returned a {type(function).__name__}."
                )
        return JitTarget(
            self.name,
            function,
            options.jit_options,
            options.out_shardings,
            options.auto,
            options.fallback,
        )

    def build(self, call: Call, why: str) -> Specialization:
        target, counters = self.target(call), self.monitor.counters
        if self.expects_changed_literals(call):
            return Eager(target.function, counters, Cause.CHANGES_LITERALS, CHANGES_LITERALS)
        if call.snapshot().has_tracer:
            reason = "a literal holds a tracer"
            return Eager(target.function, counters, Cause.LITERAL_HOLDS_TRACER, reason)
        hint, eager_reason, is_from_record = self.decisions.recall(call)
        if eager_reason is not None:
            cause = Cause.STORED_RECORD if is_from_record else Cause.FAILED_BEFORE
            if is_from_record:
                self.monitor.report(events.DiskHit())
            return Eager(target.function, counters, cause, eager_reason)
        outcome = self.pipeline.run(target, call, hint or TraceHint(), why)
        if isinstance(outcome, TraceFailure):
            # With a hint, another path is known to compile, and a record would shut that out.
            record = None
            if hint is None or not (outcome.guards or outcome.host.guards):
                record = self.decisions.record_key(call), outcome.explanation_for_file()
            reason = outcome.explanation()
            return Eager(target.function, counters, Cause.TRACE_FAILED, reason, record)
        if is_from_record or outcome[0].storage.is_loaded:
            self.monitor.report(events.DiskHit())
        if outcome[0].spec.is_for_every_call:
            return SingleProgram(outcome[0], call)
        self.decisions.note_hint(call, hint_for_record(outcome[0].spec, call), hint)
        return Paths(target, self.pipeline, outcome, call)

    def expects_changed_literals(self, call: Call) -> bool:
        return not (call.abstract or is_auditing()) and self.decisions.changes_literals(call)

    def note_plain_call_worked(self, eager: Eager, call: Call) -> None:
        """The plain call has worked, so a failed trace was no bug of the user's."""
        if eager.cause is Cause.LITERAL_HOLDS_TRACER or is_auditing():
            return
        self.decisions.note_changed_literals(call, call.literals_changed())
        if eager.cause in (Cause.TRACE_FAILED, Cause.STORED_RECORD):
            self.decisions.note_eager(call.signature, eager.reason)
            if eager.record:
                self.decisions.record_eager(*eager.record)
            # Under an outer jit, the call still becomes part of a program.
            self.monitor.report(events.Fallback(eager.reason, warns=not context.is_staging()))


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
