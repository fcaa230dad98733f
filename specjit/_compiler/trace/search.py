"""The one loop that tries traces of a call. Each that is thrown away is undone."""

import contextlib
import dis
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

from specjit._compiler.trace import held, lockstep
from specjit._compiler.trace.converting import Converting
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.strategy import Outcome, Strategy
from specjit._compiler.trace.trace import JitTarget, Trace, trace_once
from specjit._compiler.trace.variants import TraceHint
from specjit._ground.errors import warn
from specjit._ground.facts import monitoring
from specjit._ground.facts.facts import NEVER
from specjit._ground.facts.reading import NOTHING_READ, Reading, conclude, pin_objects, recorder_for
from specjit._ground.facts.sources import Source
from specjit._ground.observe import events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import bytecode, cleanup
from specjit._ground.signatures.signature import Call, Level


class Search:
    """`held` are the paths at which objects and globals hold numbers that change."""

    def __init__(
        self,
        target: JitTarget,
        call: Call,
        monitor: Monitor,
        is_cached: bool = True,
        held: Sequence[Source] = (),
    ) -> None:
        self._target, self._call, self._monitor, self._held = target, call, monitor, held
        self._is_cached, self._has_writes = is_cached, False
        self.recorder = recorder_for(call, target.options.ignore, stops_at_unkeyable=is_cached)

    def run(self, hint: TraceHint, forced: Sequence[bool] | None = None) -> Outcome:
        """The best trace. If there is none, the failure to report, which still has its frames."""
        steps = Strategy(self._target, self._call, forced, self._held).steps(hint)
        failures: list[TraceFailure] = []
        with contextlib.ExitStack() as watching:
            watching.enter_context(self._watching())
            request, was_rewritten = next(steps), False
            while True:
                self.undo()
                # Rewritten code is taken to reach all its sites, which then report no more.
                # Python 3.11 stops reporting once a report has ended a trace.
                was_stopped = bool(failures) and failures[-1].has_long_loop
                if was_stopped or (was_rewritten and request.converting is not Converting.YES):
                    watching.close()
                    self.recorder = recorder_for(
                        self._call, self._target.options.ignore, self._is_cached
                    )
                    watching.enter_context(self._watching())
                self._has_writes, was_rewritten = True, request.converting is Converting.YES
                outcome = trace_once(self._target, self._call, self.recorder, request)
                if isinstance(outcome, TraceFailure):
                    self.undo()
                    failures.append(outcome)
                    name = type(outcome.error).__name__
                    self._monitor.report(events.FailedTrace(name, outcome.steps_passed))
                try:
                    request = steps.send(outcome)
                except StopIteration as end:
                    outcome = end.value
                    break
            if isinstance(outcome, Trace):
                self._accept(outcome)
        for failure in failures:
            if failure is not outcome:
                failure.release()
        codes = self.recorder.definitions.known.values()
        warn_of_inverted_bools(self._target.name, self._call, codes)
        return outcome

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        recorder, factory = self.recorder, self._target.factory
        with lockstep.reporting(), cleanup.Cleanup(self.undo) as unfinished:
            with recorder.watching(afresh=self._is_cached):
                if factory is not NOTHING_READ:  # What it made may hold whatever it got.
                    recorder.adopt(factory.coverage, recorder.roots)
                    recorder.facts.forget(set(), recorder.facts.table.keys() - factory.facts.table)
                    recorder.audit.problems.clear()
                    recorder.audit.each_call.clear()
                yield
            unfinished.cancel()

    def reading(self, outcome: Outcome, goes_on: bool) -> Reading:
        """What all the traces have read. If it `goes_on`, the recorder watches the lowering too."""
        recorder = self.recorder
        if isinstance(outcome, TraceFailure):
            return conclude(recorder)
        if outcome.spec.calls_back:
            pin_objects(recorder)
        recorder.note_lowering_rules(outcome.traced.jaxpr)
        reading = conclude(recorder, goes_on)
        return reading._replace(facts=NEVER) if recorder.audit.unkeyable else reading

    def undo(self) -> None:
        """Takes back the writes of the last trace."""
        if self._has_writes:
            with monitoring.paused():
                self.recorder.journal.undo(self.recorder.roots)
            self._has_writes = False

    def _accept(self, trace: Trace) -> None:
        recorder = self.recorder
        # Derivative rules run once the trace is over.
        if self._call.signature.level is not Level.TOP and recorder.reads.has_custom_rules:
            recorder.assume_everything()
        with monitoring.paused():
            held.loosen(recorder, trace.held)
            recorder.journal.clear_poisoned_caches()
            # What `jax.jit` can trace keeps its marks, but other paths would trip over a tracer.
            if not (self._target.is_pythons or trace.spec.is_as_traced):
                recorder.journal.undo(recorder.roots, has_lasting_effects=True)


def _inverted_names(code: CodeType) -> Iterator[tuple[str, int | None]]:
    """The variable, attribute or key just before each `~`, and the line."""
    ops = bytecode.operations(code) if dis.opmap["UNARY_INVERT"] in code.co_code[::2] else ()
    for before, op in itertools.pairwise(each for each in ops if each.name != "BINARY_SUBSCR"):
        if (
            op.name == "UNARY_INVERT"
            and before.name.startswith("LOAD")
            and type(before.value) is str
        ):
            yield before.value, next(line for _, end, line in code.co_lines() if op.offset < end)


def warn_of_inverted_bools(function_name: str, call: Call, codes: Iterable[CodeType]) -> None:
    """`~done` on a bool argument is -2 in Python, but False where `jax.jit` traces it."""
    if not any(type(leaf) is bool for leaf in call.leaves):
        return
    named = zip(call.leaf_names(), call.leaves, strict=True)
    bools = {re.findall(r"\w+", path)[-1]: path for path, leaf in named if type(leaf) is bool}
    for code in codes:
        for name, line in _inverted_names(code):
            if name in bools:
                warn(
                    f"{function_name} gets {bools[name]} as a Python bool, so `~{name}` at "
                    f"{code.co_filename}:{line} is -1 or -2, where jax.jit gives True or False. "
                    f"Write jnp.logical_not({name}), or pass an array.",
                    UserWarning,
                )
