"""Finds the least help that a call needs in order to trace: some literals, guards, or none."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._jax import buffers, jaxprs
from specjit._keys.signature import WIDE_INT, Call, is_host_scalar
from specjit._tracing.inverted_bools import warn_of_inverted_bools
from specjit._tracing.rollback import Rollback
from specjit._tracing.trace import JitTarget, Mode, Trace, TraceFailure, attempt

MAX_TRACES = 24
"""Past this, the search settles for more literals than may be needed."""


class TraceHint(NamedTuple):
    """What earlier traces of a signature needed."""

    literals: tuple[int, ...] = ()
    guarded: bool = False

    def for_another_path(self) -> "TraceHint":
        """Each path finds its own literals, or its result would depend on the calls before it."""
        return TraceHint((), True) if self.guarded else self


def can_be_literal(leaf: Any) -> bool:
    """Python and NumPy scalars can, and so can the 0-d integer arrays that they turn into."""
    if type(leaf) is buffers.ConcreteArray:
        return bool(leaf.ndim == 0 and leaf.dtype.kind in "iu")
    return is_host_scalar(leaf)


def _is_int(leaf: Any) -> bool:
    return np.asarray(leaf).dtype.kind in "iu"


def _while_loops(trace: Trace) -> int:
    equations = jaxprs.equations_in(jaxprs.open_trace(trace.traced)[0].eqns)
    return sum(equation.primitive.name == "while" for equation in equations)


class Search:
    def __init__(
        self,
        target: JitTarget,
        call: Call,
        auto: bool,
        fallback: bool,
        forced: Sequence[bool] | None = None,
    ) -> None:
        self._target, self._call, self._auto, self._fallback = target, call, auto, fallback
        self._forced = forced
        self._scalars = [i for i in call.array_positions() if can_be_literal(call.leaves[i])]
        self._suspects: Sequence[int] = ()
        self._rollback = Rollback(target.function, call.signature.tree, *call.literals())
        self.traces = self.failures = 0

    def run(self, hint: TraceHint) -> Trace:
        """Raises TraceFailure if nothing helps."""
        warn_of_inverted_bools(self._target.name, self._call, self._rollback.codes)
        trace = self._find(hint)
        if self._auto and self._call.signature.may_be_transposed:
            trace = self._with_fixed_trip_counts(trace)
        spec = trace.spec
        # What `jax.jit` can trace keeps its marks, but here later paths would trip over them.
        if spec.literals or spec.guards or spec.host:
            self._rollback.remove_tracers()
        else:
            self._rollback.clear_poisoned_caches()
        return trace

    def discard(self) -> None:
        """Undo what the last trace wrote."""
        self._rollback.undo()

    def _find(self, hint: TraceHint) -> Trace:
        if not self._auto:
            return self._attempt((), Mode.REFUSE if self._fallback else Mode.JIT)
        literals = {i for i in self._scalars if i in hint.literals}
        literals.update(i for i in self._scalars if self._call.signature.leaves[i] is WIDE_INT)
        # Answers come second: libraries try `int(x)`, and have a better way if that raises.
        if not hint.guarded:
            try:
                return self._attempt(literals, Mode.REFUSE)
            except TraceFailure as failure:
                if not (failure.wanted or isinstance(failure.error, jax.errors.JAXTypeError)):
                    return self._add_literals(failure)
        try:
            return self._answered(literals)
        except TraceFailure as failure:
            return self._add_literals(failure)

    def _with_fixed_trip_counts(self, trace: Trace) -> Trace:
        """A `fori_loop` with traced bounds is a `while_loop`, which has no reverse derivative."""
        leaves, needed = self._call.leaves, trace.spec.literals
        bounds = [i for i in self._scalars if i not in needed and _is_int(leaves[i])]
        if not bounds or not (loops := _while_loops(trace)):
            return trace
        best = self._try([*needed, *bounds])
        if best is None or _while_loops(best) == loops:
            return trace
        for bound in bounds[:MAX_TRACES] if len(bounds) > 1 else ():
            fewer = self._try(set(best.spec.literals) - {bound})
            if fewer and _while_loops(fewer) == _while_loops(best):
                best = fewer
        return best

    def _attempt(self, literals: Iterable[int], mode: Mode) -> Trace:
        if self.traces > self.failures:
            self.discard()
        self.traces += 1
        try:
            return attempt(self._target, self._call, tuple(sorted(literals)), mode, self._forced)
        except TraceFailure as failure:
            self.failures += 1
            self._suspects = failure.suspects
            self.discard()
            raise

    def _answered(self, literals: set[int]) -> Trace:
        while True:
            try:
                return self._attempt(literals, Mode.ANSWER)
            except TraceFailure as failure:
                if not failure.wanted:
                    raise
                literals = literals | failure.wanted

    def _try(self, literals: Iterable[int]) -> Trace | None:
        try:
            return self._answered(set(literals))
        except TraceFailure:
            return None

    def _likeliest_first(self, pool: Iterable[int]) -> list[int]:
        rank = {leaf: place for place, leaf in enumerate(self._suspects)}

        def order(i: int) -> tuple[bool, int]:
            is_float = isinstance(self._call.leaves[i], float | np.floating)
            return is_float, rank.get(i, len(rank))

        return sorted(pool, key=order)

    def _add_literals(self, failure: TraceFailure) -> Trace:
        """The error does not say which scalars it needs, so try them, likeliest first."""
        needed = list(failure.literals)
        pool = self._likeliest_first(i for i in self._scalars if i not in needed)
        if not pool:
            raise failure
        if best := self._try([*needed, pool[0]]):
            return best
        if len(pool) == 1 or not (best := self._try([*needed, *pool])):
            raise failure
        # From here `needed` fails, and with all of `pool` gives `best`.
        fails_at = 1
        while self.traces < MAX_TRACES:
            works_at, step = len(pool), 1
            while works_at - fails_at > 1 and self.traces < MAX_TRACES:
                size = min(fails_at + step, (fails_at + works_at) // 2)
                if trace := self._try([*needed, *pool[:size]]):
                    best, works_at = trace, size
                else:
                    fails_at, step = size, step * 4
            needed.append(pool[works_at - 1])
            if works_at == 1:
                break
            if trace := self._try(needed):
                return trace
            pool, fails_at = self._likeliest_first(pool[: works_at - 1]), 0
        return best
