"""The second and third ways to run: a program for each set of literal values and each path."""

import collections
import functools
import itertools
import operator
import reprlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from specjit._compile.program import Program, literal_values
from specjit._errors import FallbackWarning, SpecjitError, warn
from specjit._keys.signature import Call
from specjit._strategies.compiler import Compiler, hint_of, variant_of
from specjit._strategies.search import TraceHint
from specjit._strategies.specialization import FastCall, GuardFailure, Selection, Specialization
from specjit._tracing.host_guards import Guard, HostCheck
from specjit._tracing.trace import JitTarget, TraceFailure, source_line

BUDGET = 16
"""How many literal values and paths one signature may trace."""
_PATIENCE = 8
"""Wrong guesses in a row, after which the shortcut goes to another path."""


@dataclass(eq=False)
class _Path:
    literals: tuple[int, ...]
    decisions: list[int]
    host: HostCheck
    label: str
    program: Program | None = None
    """None for a path that runs eagerly."""
    reason: str = ""
    raises: bool = False
    last_right: int = 0


_last_right = operator.attrgetter("last_right")


class Paths(Specialization):
    """Runs the path that was last right. If a guard disagrees, what it saw leads to another."""

    is_guarded = True

    def __init__(
        self,
        target: JitTarget,
        compiler: Compiler,
        fallback: bool,
        on_hint: Callable[[TraceHint], None],
        programs: list[Program],
        call: Call,
    ) -> None:
        self._target, self._compiler, self._fallback = target, compiler, fallback
        self._on_hint = on_hint
        self._names = call.leaf_names()
        self._hint = TraceHint()
        self._lock = threading.RLock()
        self._paths: list[_Path] = []
        # By literal leaves, then by their values. Other threads read these, so they are replaced
        # and never resized.
        self._groups: dict[tuple[int, ...], dict[Hashable, list[_Path]]] = {}
        self._guard_misses: collections.Counter[tuple[str, int]] = collections.Counter()
        self._is_over_budget = False
        self._clock = itertools.count(1)
        self._wrong_streak: list[None] = []
        """A list, so that a shortcut can end the streak without holding on to us."""
        self._adopt(programs, call)

    def select(self, call: Call) -> Selection:
        tried: set[_Path] = set()
        while True:
            known = len(self._paths)
            path, arrays = self._find(call, tried)
            if path is not None and path.program is not None:
                deliver = functools.partial(path.program.spec.outputs.deliver, arrays)
                return Selection(path.program, deliver if path.decisions else path.program.run)
            if path is not None:
                break
            with self._lock:
                if len(self._paths) != known:  # Another thread added one meanwhile.
                    continue
                if not self._has_budget():
                    break
                try:
                    if not self._learn(call):
                        break
                    continue
                except TraceFailure as caught:
                    failure = caught
            return Selection(None, functools.partial(self._run_after, failure, call))
        return Selection(None, self._run_eagerly)

    def fast_call(self, call: Call) -> FastCall | None:
        guess = max((p for p in self._held(call) if p.program), key=_last_right, default=None)
        if guess is None or guess.program is None or not (plain := guess.program.fast_call(call)):
            return None
        if not guess.decisions:
            return plain
        finish, decisions, streak = plain.finish, guess.decisions, self._wrong_streak

        def checked(arrays: Sequence[Any]) -> Any:
            if (observed := np.asarray(arrays[-1]).tolist()) != decisions:
                raise GuardFailure(decisions, observed)
            streak.clear()
            return finish(arrays[:-1])

        return plain._replace(finish=checked)

    def prepare(self, call: Call) -> None:
        with self._lock:
            # Only a trace can tell which path a call takes without running its effects.
            if (self._hint.guarded or not self._held(call)) and self._has_budget():
                self._learn(call)

    def _find(self, call: Call, tried: set[_Path]) -> tuple[_Path | None, list[Any]]:
        for paths in self._candidates(call):
            guess = self._first_guess(call, paths, tried)
            while guess is not None:
                if guess.program is None or not guess.decisions:
                    return guess, []
                arrays = guess.program.guess(call)
                if (observed := np.asarray(arrays.pop()).tolist()) == guess.decisions:
                    self._found(guess, call)
                    return guess, arrays
                guess = self._next_guess(guess, observed, paths, tried)
        return None, []

    def _candidates(self, call: Call) -> Iterator[list[_Path]]:
        """For each set of literals, the paths that the call's numbers do not rule out."""
        for literals, by_values in self._groups.items():
            paths = by_values.get(literal_values(call, literals), ())
            yield [path for path in paths if path.host.holds(call.leaves)]

    def _first_guess(self, call: Call, paths: list[_Path], tried: set[_Path]) -> _Path | None:
        untried = [p for p in paths if p not in tried and (p.program or not p.decisions)]
        if call.guard_failure is not None:
            decisions, observed = call.guard_failure.args
            if wrong := next((path for path in untried if path.decisions is decisions), None):
                return self._next_guess(wrong, observed, paths, tried)
        return max(untried, key=_last_right, default=None)

    def _found(self, path: _Path, call: Call) -> None:
        path.last_right = next(self._clock)
        if call.guard_failure is not None:
            self._wrong_streak.append(None)
            if len(self._wrong_streak) >= _PATIENCE:
                self._wrong_streak.clear()
                self.revision += 1

    def _next_guess(
        self, wrong: _Path, observed: list[int], paths: list[_Path], tried: set[_Path]
    ) -> _Path | None:
        assert wrong.program is not None
        tried.add(wrong)
        first = next(i for i, value in enumerate(wrong.decisions) if observed[i] != value)
        guard = wrong.program.spec.guards[first]
        self._guard_misses[guard.file, guard.line] += 1
        known = observed[: first + 1]  # What follows a failed guard means nothing.
        fitting = [p for p in paths if p.decisions[: first + 1] == known and p not in tried]
        # The longest path shows the most: in one run, how many trips a loop takes.
        if compiled := [path for path in fitting if path.program]:
            return max(compiled, key=lambda path: len(path.decisions))
        return next((p for p in fitting if not p.raises or p.decisions == known), None)

    def _held(self, call: Call) -> list[_Path]:
        return [path for paths in self._candidates(call) for path in paths]

    def _learn(self, call: Call) -> bool:
        """Add the path that `call` takes. False if it is held already, yet its guards disagreed."""
        held = {
            variant_of(path.program.spec)
            for literals, by_values in self._groups.items()
            for path in by_values.get(literal_values(call, literals), ())
            if path.program
        }
        values = self._label(call, self._hint.literals, ())
        why = f"a new path or literal value ({values})" if values else "a new path"
        hint = self._hint.for_another_path()
        programs = self._compiler.programs(self._target, call, hint, why, held)
        self._adopt(programs, call)
        return bool(programs)

    def _adopt(self, programs: list[Program], call: Call) -> None:
        hint = self._hint
        for program in programs:
            spec = program.spec
            label = self._label(call, spec.literals, (*spec.host.guards, *spec.guards))
            self._add(_Path(spec.literals, program.decisions, spec.host, label, program), call)
            all_literals = tuple(sorted({*hint.literals, *spec.literals}))
            hint = TraceHint(all_literals, hint.guarded or hint_of(spec).guarded)
        if hint != self._hint:
            self._hint = hint
            self._on_hint(hint)

    def _add(self, path: _Path, call: Call) -> None:
        by_values = dict(self._groups.get(path.literals, {}))
        key = literal_values(call, path.literals)
        by_values[key] = [path, *by_values.get(key, ())]
        self._groups = {**self._groups, path.literals: by_values}
        self._paths.append(path)
        path.last_right = next(self._clock)
        if path.program and (shortcut := path.program.fast_call(call)):
            self.host_checks |= {shortcut.host_check} if shortcut.host_check else set()
            self.has_fast_calls = True
            self.revision += 1

    def _label(self, call: Call, literals: tuple[int, ...], guards: tuple[Guard, ...]) -> str:
        values = [f"{self._names[i]} = {reprlib.repr(call.leaves[i])}" for i in literals]
        taken = [str(bool(guard.value) if guard.is_bool else guard.value) for guard in guards]
        return ", ".join(values + [f"decisions ({', '.join(taken)})"] * bool(guards))

    def _has_budget(self) -> bool:
        if sum(not path.raises for path in self._paths) < BUDGET:
            return True
        causes = [f"the value of {self._names[i]}" for i in self._hint.literals[:4]]
        places = [at for at, _ in self._guard_misses.most_common(1)] or [
            (guard.file, guard.line) for guard in self._paths[-1].host.guards[-1:]
        ]
        causes += [f"the branch at {source_line(*at)}" for at in places]
        message = (
            f"{self._target.name} has used its budget of {BUDGET} programs for one signature, "
            f"because {' or '.join(causes) or 'its path'} keeps changing."
        )
        cure = "Write that part with jax.lax control flow or a mask."
        if not self._fallback:
            raise SpecjitError(f"{message} {cure}")
        if not self._is_over_budget:
            self._is_over_budget = True
            warn(f"{message} New values run eagerly. {cure}", FallbackWarning)
        return False

    def _run_eagerly(self, call: Call) -> Any:
        self._compiler.counters.add(fallbacks=1)
        return call.run(self._target.function)

    def _run_after(self, failure: TraceFailure, traced: Call, call: Call) -> Any:
        """Run a path that did not trace, and note whether it raises or merely needs Python."""
        if not self._fallback:
            raise failure.error
        label = self._label(traced, failure.literals, (*failure.host.guards, *failure.guards))
        decisions = [guard.value for guard in failure.guards]
        reason = failure.explanation()
        path = _Path(failure.literals, decisions, failure.host, label, None, reason, raises=True)
        try:
            result = call.run(self._target.function)
            path.raises = False
        finally:
            with self._lock:
                is_new = all(other.label != label for other in self._paths)
                if not path.raises or (is_new and len(self._paths) < 2 * BUDGET):
                    self._add(path, traced)
        self._compiler.counters.add(fallbacks=1)
        message = f"{self._target.name} runs eagerly for {label or 'some calls'}: {path.reason}"
        warn(message, FallbackWarning)
        return result

    def is_stale(self, call: Call) -> bool:
        return any(path.program and path.program.is_stale(call) for path in self._paths)

    def describe(self) -> list[str]:
        hint, paths = self._hint, list(self._paths)
        names = ", ".join(self._names[i] for i in hint.literals)
        ways = [f"with the literals {names}"] * bool(names) + ["behind guards"] * hint.guarded
        lines = [f"compiled {' and '.join(ways)}"]
        places = (g for path in paths if path.program for g in path.program.spec.guards)
        for at in dict.fromkeys((guard.file, guard.line) for guard in places):
            lines.append(f"guard at {source_line(*at)}  (missed {self._guard_misses[at]} times)")
        on_host = (guard for path in paths for guard in path.host.guards)
        for at in dict.fromkeys((guard.file, guard.line) for guard in on_host):
            lines.append(f"guard at {source_line(*at)}  (checked in Python)")
        for path in paths:
            if path.program is None:
                lines.append(f"{path.label}: {'raises' if path.raises else 'eager:'} {path.reason}")
            else:
                lines.append(f"{path.label}: {path.program.note or 'compiled'}")
        return (
            lines + [f"over the budget of {BUDGET}: new values run eagerly"] * self._is_over_budget
        )
