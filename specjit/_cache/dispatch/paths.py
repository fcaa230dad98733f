"""A specialization with a program for each set of literal values and each path, within a budget."""

import collections
import contextlib
import functools
import itertools
import operator
import reprlib
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specjit._cache.dispatch.fallback import Fallback
from specjit._cache.dispatch.specialization import (
    GuardFailure,
    Selection,
    Specialization,
    inputs_and_writes,
    result_shapes,
)
from specjit._cache.miss.builder import Builder, SpecializeFrontend
from specjit._cache.miss.pipeline import Uncompiled, build
from specjit._cache.miss.program import FastCall, Program
from specjit._compiler.control_flow.refusals import Note
from specjit._compiler.trace import lockstep
from specjit._compiler.trace.failure import TraceFailure, describe_notes
from specjit._compiler.trace.trace import JitTarget
from specjit._compiler.trace.variants import TraceHint, hint_of, literal_values, variant_of
from specjit._compiler.values.prologue import Computed, Guard, Prologue
from specjit._ground.errors import SpecjitError
from specjit._ground.facts.facts import Facts
from specjit._ground.jax_api import buffers, cluster
from specjit._ground.observe import ban, events
from specjit._ground.origins import source_line
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call


@dataclass(eq=False)
class Path:
    literals: tuple[int, ...]
    decisions: list[int]
    prologue: Prologue
    label: str
    facts: Facts
    program: Program | None = None
    """None for a path that runs eagerly."""
    reason: Cause | None = None
    raises: bool = False
    last_right: int = 0


_last_right = operator.attrgetter("last_right")


class PathTable:
    """Runs the path that was last right. If a guard disagrees, what it saw leads to another."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        # By literal leaves, then by their values. Other threads read these, so they are replaced
        # and never resized.
        self._groups: dict[tuple[int, ...], dict[Hashable, list[Path]]] = {}
        self.guard_misses: collections.Counter[tuple[str, int]] = collections.Counter()
        self._clock = itertools.count(1)

    def add(self, path: Path, call: Call) -> None:
        by_values = dict(self._groups.get(path.literals, {}))
        key = literal_values(call, path.literals)
        by_values[key] = [path, *by_values.get(key, ())]
        self._groups = {**self._groups, path.literals: by_values}
        self.paths.append(path)
        path.last_right = next(self._clock)

    def with_literals_of(self, call: Call) -> Iterator[list[Path]]:
        for literals, by_values in self._groups.items():
            yield by_values.get(literal_values(call, literals), [])

    def likeliest(self, call: Call, passes: Callable[[Prologue], bool]) -> Path | None:
        """The compiled path that was last right, of those that the call's numbers allow."""
        paths = (path for group in self.with_literals_of(call) for path in group)
        allowed = (path for path in paths if path.program and passes(path.prologue))
        return max(allowed, key=_last_right, default=None)

    def find(
        self,
        call: Call,
        failed: GuardFailure | None,
        tried: set[Path],
        is_valid: Callable[[Path], bool],
    ) -> tuple[Path | None, Computed, list[Any]]:
        """The path, what its prologue gave, and its outputs if it ran to show its decisions."""
        for paths in self.with_literals_of(call):
            computed = {path: path.prologue.run(call) for path in filter(is_valid, paths)}
            paths = [path for path, values in computed.items() if values is not None]
            guess = self._first_guess(failed, paths, tried)
            while guess is not None:
                values = computed[guess] or ()
                if guess.program is None or not guess.decisions:
                    return guess, values, []
                lockstep.before_guess(guess.program.devices_in_step, guess.decisions)
                arrays = guess.program.guess(call, values)
                if (observed := buffers.fetch(arrays.pop())) == guess.decisions:
                    guess.last_right = next(self._clock)
                    return guess, values, arrays
                guess = self._next_guess(guess, observed, paths, tried)
        return None, (), []

    def _first_guess(
        self, failed: GuardFailure | None, paths: list[Path], tried: set[Path]
    ) -> Path | None:
        untried = [p for p in paths if p not in tried and (p.program or not p.decisions)]
        if failed is not None:
            decisions, observed = failed.args
            if wrong := next((path for path in untried if path.decisions is decisions), None):
                return self._next_guess(wrong, observed, paths, tried)
        return max(untried, key=_last_right, default=None)

    def _next_guess(
        self, wrong: Path, observed: list[int], paths: list[Path], tried: set[Path]
    ) -> Path | None:
        assert wrong.program is not None
        tried.add(wrong)
        first = next(i for i, value in enumerate(wrong.decisions) if observed[i] != value)
        guard = wrong.program.spec.guards[first]
        self.guard_misses[guard.file, guard.line] += 1
        if converted := next((p for p in paths if p.program and not p.decisions), None):
            return converted  # It guesses nothing, and the call's numbers allow it.
        known = observed[: first + 1]  # What follows a failed guard means nothing.
        fitting = [p for p in paths if p.decisions[: first + 1] == known and p not in tried]
        # The longest path shows the most: in one run, how many trips a loop takes.
        if compiled := [path for path in fitting if path.program]:
            return max(compiled, key=lambda path: len(path.decisions))
        # A path that assumes something else of a selection's length may still be right.
        for path in paths:
            if path.program and path not in tried and path.decisions[:first] == known[:-1]:
                own = path.program.spec.guards[first : first + 1]
                if any(each.question != guard.question for each in own):
                    return path
        return next((p for p in fitting if not p.raises or p.decisions == known), None)


BUDGET = 16
"""How many literal values and paths one signature may trace."""
UNROLLING_SECONDS = 10
"""How long one signature may spend on programs for a loop's further trip counts."""
_PATIENCE = 8
"""Wrong guesses in a row, after which the fast path goes to another program."""


class Variants(Specialization):
    is_guarded = True

    def __init__(
        self,
        builder: Builder,
        target: JitTarget | None,
        programs: list[Program],
        call: Call,
        fallback: Fallback,
    ) -> None:
        """Without a `target`, each call gets its own."""
        self._builder, self._monitor = builder, builder.monitor
        self._fallback, self._may_fall_back = fallback, builder.options.fallback
        self._target_for = (lambda _: target) if target else builder.target
        self.facts = self._first_facts = programs[0].facts
        self.programs: list[Program] = []
        self._names, self._hint, self._table = call.leaf_names(), TraceHint(), PathTable()
        self._lock, self._lock_for_loads = threading.RLock(), threading.RLock()
        self._spent = ""
        """The limit that new values have run into."""
        self._why_spent: Cause | None = None
        self._seconds = 0.0
        self._wrong_streak: list[None] = []
        """A list, so that a fast call can end the streak without holding on to us."""
        self._add_programs(programs, call)
        self.result_shapes = None if programs[0].decisions else result_shapes(programs[0])

    def select(self, call: Call, failed: GuardFailure | None = None) -> Selection:
        if failed is not None:
            self._wrong_streak.append(None)
            if len(self._wrong_streak) >= _PATIENCE:
                self._wrong_streak.clear()
                self.revision += 1
        tried: set[Path] = set()
        is_valid = functools.partial(self._is_valid, call)
        while True:
            known = len(self._table.paths)
            path, computed, arrays = self._table.find(call, failed, tried, is_valid)
            if path is not None and path.program is not None:
                deliver = functools.partial(path.program.spec.epilogue.deliver, arrays)
                run = deliver if path.decisions else path.program.run
                return Selection(path.program, functools.partial(run, computed=computed))
            if path is not None:
                run = functools.partial(self._run_eagerly, may_raise=path.raises)
                return Selection(None, run, path.reason)
            with cleanup.Recovery(), self._compiling():
                if len(self._table.paths) != known:  # Another thread added one meanwhile.
                    continue
                if not (self._has_budget() and self._has_time()):
                    return Selection(None, self._run_over_budget, self._why_spent)
                started = time.perf_counter()
                if not (outcome := self._compile_path(call)):
                    return Selection(None, self._run_eagerly, Reason.GUARDS_DISAGREE())
                self._seconds += time.perf_counter() - started
            if isinstance(outcome, Uncompiled):
                assert outcome.failure is not None
                untraceable = functools.partial(self._run_untraceable, outcome.failure, call)
                return Selection(None, untraceable, outcome.cause)

    def _is_valid(self, call: Call, path: Path) -> bool:
        """Another thread may have added the path since this call's facts were checked."""
        is_checked = path.facts is self._first_facts or not path.facts.can_hold
        return is_checked or path.facts.hold(call.roots)

    def fast_call(self, call: Call, allowed: Container[Prologue]) -> FastCall | None:
        guess = self._table.likeliest(call, lambda prologue: not prologue or prologue in allowed)
        if guess is None or guess.program is None or not (plain := guess.program.fast_call(call)):
            return None
        if not guess.decisions:
            return plain
        finish, decisions, streak = plain.finish, guess.decisions, self._wrong_streak

        def checked(arrays: Sequence[object], *others: Any) -> Any:
            if (observed := buffers.fetch(arrays[-1])) != decisions:
                raise GuardFailure(decisions, observed)
            streak.clear()
            return finish(arrays[:-1], *others)

        return plain._replace(finish=checked)

    def programs_for(self, call: Call) -> Sequence[Program]:
        paths = (path for group in self._table.with_literals_of(call) for path in group)
        return [path.program for path in paths if path.program]

    def prepare(self, call: Call) -> None:
        with cleanup.Recovery(), self._compiling():
            # Only a trace can tell which path a call takes without running its effects.
            likeliest = self._table.likeliest(call, lambda prologue: prologue.run(call) is not None)
            if (self._hint.guarded or not likeliest) and self._has_budget():
                self._compile_path(call)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        # A refusal waits for no compile.
        turn = cleanup.locked(self._lock_for_loads if ban.is_on() else self._lock)
        # A trace must not wait: the thread that has the lock may be waiting for it.
        with events.held_back() as nested, contextlib.nullcontext() if nested else turn:
            yield

    def _compile_path(self, call: Call) -> list[Program] | Uncompiled:
        """Add the path that `call` takes. Empty if it is held, yet its guards disagreed."""
        held = {variant_of(program.spec) for program in self.programs_for(call)}
        values = self._label(call, self._hint.literals, ())
        why = Reason.NEW_PATH(values=f" or literal value ({values})" if values else "")
        is_new_value = not any(self._table.with_literals_of(call))
        changed = tuple(self._names[i] for i in self._hint.literals if is_new_value)
        diagnose = functools.partial(events.Miss, why, new_literals=changed)
        hint = self._hint.for_another_path()
        front = SpecializeFrontend(self._builder, call, diagnose, self._target_for, hint, held)
        if not isinstance(outcome := build(front), Uncompiled):
            self._add_programs(outcome, call)
        return outcome

    def _add_programs(self, programs: list[Program], call: Call) -> None:
        hint = self._hint
        for program in programs:
            spec = program.spec
            self._builder.changing.update(program.facts.changing)
            label = self._label(call, spec.literals, (*spec.prologue.guards, *spec.guards))
            facts = self._require(program.facts)
            self.programs.append(program)
            self._table.add(
                Path(spec.literals, program.decisions, spec.prologue, label, facts, program), call
            )
            self._note_fast_call(program, call)
            self.revision += self.has_fast_calls
            all_literals = tuple(sorted({*hint.literals, *spec.literals}))
            guarded = hint.guarded or hint_of(spec).guarded
            hint = TraceHint(all_literals, guarded, converts=spec.is_rewritten)
        self._hint = hint

    def _require(self, facts: Facts) -> Facts:
        """Call this before adding the path, so that the fast path never sees it without them."""
        if facts <= self._first_facts:
            return self._first_facts
        self.facts |= facts
        self.revision += 1
        return facts

    def _label(self, call: Call, literals: tuple[int, ...], guards: tuple[Guard, ...]) -> str:
        values = [f"{self._names[i]} = {reprlib.repr(call.leaves[i])}" for i in literals]
        taken = [str(bool(guard.value) if guard.is_bool else guard.value) for guard in guards]
        return ", ".join([*values, f"decisions ({', '.join(taken)})"] if guards else values)

    def _has_budget(self) -> bool:
        table = self._table
        if sum(not path.raises for path in table.paths) < BUDGET:
            return True
        causes = [f"the value of {self._names[i]}" for i in self._hint.literals[:4]]
        places = [at for at, _ in table.guard_misses.most_common(1)] or [
            (guard.file, guard.line) for guard in table.paths[-1].prologue.guards[-1:]
        ]
        causes += [f"the branch at {source_line(*at)}" for at in places]
        why = f"{' or '.join(causes) or 'its path'} keeps changing"
        return self._stop(f"budget of {BUDGET} programs", why)

    def _has_time(self) -> bool:
        # Ranks must all go the same way, and an error must not depend on the machine's speed.
        if self._seconds < UNROLLING_SECONDS or cluster.is_job() or not self._may_fall_back:
            return True
        for place, _ in self._table.guard_misses.most_common(1):
            guards = (program.spec.guards for program in self.programs)
            if any(sum((g.file, g.line) == place for g in each) > 1 for each in guards):
                why = f"the loop that decides at {source_line(*place)} keeps making new programs"
                return self._stop(f"{UNROLLING_SECONDS} seconds for unrolling", why)
        return True

    def _stop(self, limit: str, why: str) -> bool:
        notes = describe_notes(note for note in self._notes() if note.cause)
        cause = Reason.OVER_BUDGET(limit=limit, why=why)
        cause = cause.reworded("\n  ".join([cause, *notes]))
        if not self._may_fall_back:
            raise SpecjitError(f"{self._monitor.name} cannot be compiled: {cause.with_cure()}")
        if not self._spent:
            self._spent, self._why_spent = limit, cause
        return False

    def _run_eagerly(self, call: Call, may_raise: bool = False) -> Any:
        return self._fallback.run(self._target_for(call).function, call, may_raise)

    def _run_over_budget(self, call: Call) -> Any:
        result = self._run_eagerly(call)
        if self._why_spent and not self._monitor.history.is_announced(self._why_spent, True):
            breaks = self._fallback.describe()
            self._monitor.report(events.Fallback(self._why_spent, "new values", breaks=breaks))
        return result

    def _run_untraceable(self, failure: TraceFailure, traced: Call, call: Call) -> Any:
        """Run a path that did not trace, and note whether it raises or merely needs Python."""
        literals = tuple(i for i in failure.literals if i < len(call.leaves))
        label = self._label(traced, literals, (*failure.prologue.guards, *failure.guards))
        decisions = [guard.value for guard in failure.guards]
        reason = failure.cause
        facts = self._first_facts  # The plain call is right whatever has changed.
        path = Path(literals, decisions, failure.prologue, label, facts, None, reason, raises=True)
        try:
            result = self._run_eagerly(call, failure.may_be_a_bug())
            path.raises = False
        finally:
            with cleanup.Recovery(), self._compiling():
                others = ((other.label, other.prologue) for other in self._table.paths)
                is_new = (label, failure.prologue) not in others
                if not path.raises or (is_new and len(self._table.paths) < 2 * BUDGET):
                    self._table.add(path, traced)
                if path.raises and is_new:
                    self._monitor.report(events.Fallback(reason, label, warns=False))
        breaks = self._fallback.describe()
        self._monitor.report(events.Fallback(reason, label or "some calls", breaks=breaks))
        return result

    def _notes(self) -> list[Note]:
        notes = {note for program in self.programs for note in program.spec.notes}
        return sorted(notes, key=lambda note: (note[:3], note.cause or ""))

    def is_stale(self, call: Call) -> bool:
        return any(path.program and path.program.is_stale(call) for path in self._table.paths)

    def describe(self) -> list[str]:
        hint, paths = self._hint, list(self._table.paths)
        names = ", ".join(self._names[i] for i in hint.literals)
        has_guards = any(path.decisions or path.prologue.guards for path in paths)
        ways = names and f"with the literals {names}", has_guards and "behind guards"
        how = f"compiled {' and '.join(way for way in ways if way)}".rstrip()
        lines = [how + inputs_and_writes(self.programs[0])]
        places = (g for path in paths if path.program for g in path.program.spec.guards)
        for at in dict.fromkeys((guard.file, guard.line) for guard in places):
            lines.append(
                f"guard at {source_line(*at)}  (missed {self._table.guard_misses[at]} times)"
            )
        lines += describe_notes(self._notes())
        on_host = (guard for path in paths for guard in path.prologue.guards)
        for at in dict.fromkeys((guard.file, guard.line) for guard in on_host):
            lines.append(f"guard at {source_line(*at)}  (checked in Python)")
        for path in paths:
            if path.program is None:
                lines.append(f"{path.label}: {'raises' if path.raises else 'eager:'} {path.reason}")
            else:
                note = path.program.storage.note
                lines += (
                    [f"{path.label}: {note or 'compiled'}"] if path.label else filter(None, [note])
                )
        return [*lines, f"over the {self._spent}: new values fall back"] if self._spent else lines
