"""The trial traces of one call. Each that is thrown away is undone."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from specjit._jax import buffers
from specjit._keys.signature import Call, is_host_scalar
from specjit._observe import events
from specjit._observe.monitor import Monitor
from specjit._tracing.failure import TraceFailure
from specjit._tracing.inverted_bools import warn_of_inverted_bools
from specjit._tracing.rollback import Rollback
from specjit._tracing.trace import JitTarget, Mode, Trace, attempt


class TraceHint(NamedTuple):
    """What an earlier trace of a signature needed."""

    literals: tuple[int, ...] = ()
    guarded: bool = False
    path: str | None = None
    """A digest of the one path that needed these literals, unless every path does."""

    def for_another_path(self) -> "TraceHint":
        """Each path finds its own literals, or its result would depend on the calls before it."""
        needed_by_all = len(self.literals) == 1 and not self.guarded
        return TraceHint(self.literals if needed_by_all else (), self.guarded)


def can_be_literal(leaf: Any) -> bool:
    """Python and NumPy scalars can, and so can the 0-d integer arrays that they turn into."""
    if type(leaf) is buffers.ConcreteArray:
        return bool(leaf.ndim == 0 and leaf.dtype.kind in "iu")
    return is_host_scalar(leaf)


class Trials:
    """With `forced`, the device checks every decision, and the first ones get these answers."""

    def __init__(
        self,
        target: JitTarget,
        call: Call,
        hint: TraceHint,
        monitor: Monitor,
        forced: Sequence[bool] | None = None,
    ) -> None:
        self.target, self.call, self.hint = target, call, hint
        self._monitor, self._forced = monitor, forced
        self.scalars = [i for i in call.array_positions() if can_be_literal(call.leaves[i])]
        self.suspects: Sequence[int] = ()
        """The scalar leaves near the last failure, nearest first."""
        self.count = 0
        self._has_writes = False
        self._rollback = Rollback(target.function, call.signature.tree, *call.literals())
        warn_of_inverted_bools(target.name, call, self._rollback.codes)

    def attempt(self, literals: Iterable[int], mode: Mode) -> Trace:
        self.discard()
        self.count, self._has_writes = self.count + 1, True
        try:
            return attempt(self.target, self.call, tuple(sorted(literals)), mode, self._forced)
        except TraceFailure as failure:
            self.suspects = failure.suspects
            self.discard()
            self._monitor.report(events.FailedTrace(type(failure.error).__name__))
            raise

    def concretizing(self, literals: Iterable[int]) -> Trace:
        """Trace with values on demand, and again whenever that asks for more literals."""
        while True:
            try:
                return self.attempt(literals, Mode.ANSWER)
            except TraceFailure as failure:
                if not failure.wanted:
                    raise
                literals = {*literals, *failure.wanted}

    def concretizing_or_none(self, literals: Iterable[int]) -> Trace | None:
        try:
            return self.concretizing(literals)
        except TraceFailure:
            return None

    def discard(self) -> None:
        if self._has_writes:
            self._has_writes = False
            self._rollback.undo()

    def accept(self, trace: Trace) -> None:
        # What `jax.jit` can trace keeps its marks, but other paths would trip over a dead tracer.
        if trace.spec.is_for_every_call:
            self._rollback.clear_poisoned_caches()
        else:
            self._rollback.remove_tracers()
