"""Decides which trace to try next, from how the earlier ones failed.

Each step is a generator: it yields the description of a trace, and is sent the outcome.
"""

from collections.abc import Generator, Iterable, Sequence

import jax
import numpy as np

from specjit._compiler.control_flow.conversion import MOST_CAUTION, Attempt
from specjit._compiler.control_flow.refusals import Note
from specjit._compiler.trace.arguments import NeedsAliasesError
from specjit._compiler.trace.converting import Converting, NotConvertedError
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.selections import NO_PLAN
from specjit._compiler.trace.trace import JitTarget, Mode, Trace, TraceRequest
from specjit._compiler.trace.variants import TraceHint, can_be_literal, hint_for_record
from specjit._compiler.values.stand_ins import is_host
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import jaxprs
from specjit._ground.jax_api.features import GUARDS, LOOPS
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import WIDE_INT, Call

VERSION = 6
"""Raise this when more can be compiled. Older eager records are then tried once more."""
MAX_TRACES = 24
"""Past this, the search settles for more literals than may be needed."""
_ASKS_FOR_A_VALUE = jax.errors.JAXTypeError, jax.errors.NonConcreteBooleanIndexError

Outcome = Trace | TraceFailure
Steps = Generator[TraceRequest, Outcome, Outcome]


class Strategy:
    def __init__(
        self, target: JitTarget, call: Call, forced: Sequence[bool] | None, held: Sequence[Source]
    ) -> None:
        self._target, self._call, self._forced, self._held = target, call, forced, tuple(held)
        self._given = [*call.leaves, *(source.read(call.roots) for source in held)]
        self._scalars = [i for i in call.array_positions() if can_be_literal(call.leaves[i])]
        self._scalars += range(len(call.leaves), len(self._given))
        self._is_lenient = self._shares = False
        self._converting, self._attempt = Converting.NO, Attempt(rolls=False)
        self._notes: tuple[Note, ...] = ()
        self._suspects: Sequence[int] = ()
        self._count = 0

    def steps(self, hint: TraceHint) -> Steps:
        if not self._target.options.auto:
            return (
                yield TraceRequest(mode=Mode.REFUSE if self._target.options.fallback else Mode.JIT)
            )
        while True:
            outcome = yield from self._first_that_works(hint)
            if isinstance(outcome, TraceFailure) and self._may_become_lenient(outcome):
                retried = yield from self._first_that_works(hint)
                outcome = retried if isinstance(retried, Trace) else outcome
            if isinstance(outcome, Trace) and self._call.signature.may_be_transposed:
                outcome = yield from self._with_literal_loop_bounds(outcome)
            if hint.path is None or (
                isinstance(outcome, Trace) and hint_for_record(outcome.spec, self._call) == hint
            ):
                return outcome
            hint = hint.for_another_path()  # Its literals were for a path that this call leaves.

    def _first_that_works(self, hint: TraceHint) -> Steps:
        kinds = () if self._target.is_pythons else self._call.signature.leaves
        wide = [i for i, kind in enumerate(kinds) if kind is WIDE_INT]
        literals = [i for i in self._scalars if i in (*hint.literals, *wide)]
        failure, self._converting = None, Converting.NO
        self._attempt = Attempt(rolls=self._may_convert(hint))
        # First as `jax.jit` would, since libraries try `int(x)` and have a better way if it raises.
        if not (hint.guarded or hint.converts):
            outcome = yield from self._try(TraceRequest(tuple(literals), Mode.REFUSE))
            if isinstance(outcome, Trace):
                return outcome
            failure = outcome
        if self._may_convert(hint):
            is_needed = failure.needs_rewriting if failure else hint.converts
            self._converting = Converting.YES if is_needed else Converting.WHEN_NEEDED
        outcome = yield from self._with_values(literals, failure)
        is_converted = self._converting is Converting.YES
        while isinstance(outcome, TraceFailure) and is_converted and self._ventures_less(outcome):
            outcome = _better((yield from self._with_values(literals, None)), outcome)
        is_converted = self._converting is Converting.YES
        if isinstance(outcome, TraceFailure) and is_converted and outcome.may_work_unconverted():
            self._stop_converting(outcome)
            outcome = _better((yield from self._with_values(literals, None)), outcome)
        return outcome

    def _ventures_less(self, failure: TraceFailure) -> bool:
        """Changes the attempt, if what it ventured may be the cause."""
        attempt, is_open = self._attempt, failure.may_work_unconverted()
        if failure.reason is Reason.GUESSED_WRONG and attempt.caution < MOST_CAUTION:
            self._attempt = attempt._replace(caution=attempt.caution + 1)
        elif failure.reason is Reason.INT_OR_FLOAT and attempt.widens_ints:
            self._attempt = attempt._replace(widens_ints=False)
        elif failure.has_rolled and is_open:
            self._attempt = attempt._replace(rolls=False)
        return self._attempt != attempt

    def _may_become_lenient(self, failure: TraceFailure) -> bool:
        """What works under `jax.jit` is to work, even where the plain call would raise."""
        was_lenient = self._is_lenient
        self._is_lenient |= failure.could_be_lenient and not failure.is_final
        return self._is_lenient and not was_lenient

    def _may_convert(self, hint: TraceHint) -> bool:
        # Forced answers go by their order, which must be the same on every path.
        is_free = hint.converts or self._forced is None
        return is_free and not self._target.options.buckets and GUARDS.is_on() and LOOPS.is_on()

    def _with_values(self, literals: list[int], earlier: TraceFailure | None) -> Steps:
        """Guards for the values that the trace asks for, and literals for those that it cannot."""
        outcome: Outcome | None = earlier
        is_converting = self._converting is Converting.YES
        if (
            is_converting
            or not earlier
            or earlier.wanted
            or isinstance(earlier.error, _ASKS_FOR_A_VALUE)
        ):
            wanted = earlier.wanted if earlier and not earlier.is_final else ()
            outcome = (
                earlier
                if earlier and earlier.is_final
                else (yield from self._answering({*literals, *wanted}))
            )
        assert outcome is not None
        if isinstance(outcome, TraceFailure) and not outcome.is_final:
            return (yield from self._with_more_literals(outcome))
        return outcome

    def _answering(self, literals: Iterable[int]) -> Steps:
        """A trace with values on demand, and again whenever its failure says what to change."""
        plan = NO_PLAN
        while True:
            request = TraceRequest(tuple(sorted(literals)), Mode.ANSWER, self._converting, plan)
            if isinstance(outcome := (yield from self._try(request)), Trace):
                return outcome
            plan = outcome.plan if outcome.plan and not outcome.wanted else NO_PLAN
            if outcome.is_final:
                return outcome
            if self._converting is Converting.WHEN_NEEDED and outcome.could_follow_calls:
                self._converting, plan = Converting.YES, NO_PLAN
                continue
            if outcome.needs_rewriting and self._converting is Converting.WHEN_NEEDED:
                self._converting, plan = Converting.YES, NO_PLAN
            elif not (outcome.wanted or outcome.plan):
                if not isinstance(outcome.error, NotConvertedError):
                    return outcome
                if not self._ventures_less(outcome):
                    self._stop_converting(outcome)
            literals = {*literals, *outcome.wanted}

    def _try(self, request: TraceRequest) -> Steps:
        self._count += 1
        outcome = yield request._replace(
            forced=self._forced,
            notes=self._notes,
            held=self._held,
            is_lenient=self._is_lenient,
            shares=self._shares,
            attempt=self._attempt,
        )
        if isinstance(outcome, Trace):
            return outcome
        self._suspects = outcome.suspects
        if isinstance(outcome.error, NeedsAliasesError) and not self._shares:
            self._shares = True
            return (yield from self._try(request))
        # As for `step.astype(float)`, which no literal would mend.
        lacks_attribute = is_host(getattr(outcome.error, "obj", None))
        if lacks_attribute and self._may_become_lenient(outcome):
            return (yield from self._try(request))
        return outcome

    def _stop_converting(self, failure: TraceFailure) -> None:
        self._converting, self._attempt = Converting.NO, Attempt(rolls=False)
        self._notes = tuple(note for note in failure.notes if note.cause)
        if not self._notes or isinstance(failure.error, NotConvertedError):
            self._notes += (failure.as_note(),)

    def _likeliest_first(self, pool: Iterable[int]) -> list[int]:
        rank, leaves = {leaf: n for n, leaf in enumerate(self._suspects)}, self._given
        return sorted(
            pool, key=lambda i: (isinstance(leaves[i], float | np.floating), rank.get(i, len(rank)))
        )

    def _with_more_literals(self, failure: TraceFailure) -> Steps:
        """The error does not say which scalars it needs, so this searches."""
        needed = list(failure.literals)
        if not (pool := self._likeliest_first(i for i in self._scalars if i not in needed)):
            return failure
        if isinstance(best := (yield from self._answering([*needed, pool[0]])), Trace):
            return best
        if len(pool) > 1:
            best = yield from self._answering([*needed, *pool])
        if isinstance(best, TraceFailure):
            return _better(failure, best)
        # From here `needed` fails, and with all of `pool` gives `best`.
        fails_at = 1
        while self._count < MAX_TRACES:
            works_at, step = len(pool), 1
            while works_at - fails_at > 1 and self._count < MAX_TRACES:
                size = min(fails_at + step, (fails_at + works_at) // 2)
                if isinstance(trace := (yield from self._answering(needed + pool[:size])), Trace):
                    best, works_at = trace, size
                else:
                    fails_at, step = size, step * 4
            needed.append(pool[works_at - 1])
            if works_at == 1:
                break
            if isinstance(trace := (yield from self._answering(needed)), Trace):
                return trace
            pool, fails_at = self._likeliest_first(pool[: works_at - 1]), 0
        return best

    def _with_literal_loop_bounds(self, trace: Trace) -> Steps:
        """A `fori_loop` with traced bounds is a `while_loop`, which has no reverse derivative."""
        others = (i for i in self._scalars if i not in trace.spec.literals)
        bounds = [i for i in others if np.asarray(self._given[i]).dtype.kind in "iu"]
        if not bounds or not (loops := _while_loops(trace)):
            return trace
        best = yield from self._answering([*trace.spec.literals, *bounds])
        if isinstance(best, TraceFailure) or _while_loops(best) == loops:
            return trace
        for bound in bounds[:MAX_TRACES] if len(bounds) > 1 else ():
            fewer = yield from self._answering(set(best.spec.literals) - {bound})
            if isinstance(fewer, Trace) and _while_loops(fewer) == _while_loops(best):
                best = fewer
        return best


def _better(outcome: Outcome, other: TraceFailure) -> Outcome:
    """Of two failures of a stretch, the one that got further shows where Python has to step in."""
    is_further = isinstance(outcome, TraceFailure) and other.steps_passed > outcome.steps_passed
    return other if is_further else outcome


def _while_loops(trace: Trace) -> int:
    equations = jaxprs.equations_in(jaxprs.open_trace(trace.traced)[0].eqns)
    return sum(equation.primitive.name == "while" for equation in equations)
