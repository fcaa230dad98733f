"""Finds the path that a call takes, among those that one signature has met."""

import collections
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from specjit._cache.dispatch.specialization import GuardFailure
from specjit._cache.miss.program import Program
from specjit._compiler.trace import lockstep
from specjit._compiler.trace.host_guards import HostCheck
from specjit._compiler.trace.variants import literal_values
from specjit._ground.facts.facts import Facts
from specjit._ground.jax_api import buffers
from specjit._ground.reasons import Cause
from specjit._ground.signatures.signature import Call


@dataclass(eq=False)
class Path:
    literals: tuple[int, ...]
    decisions: list[int]
    host: HostCheck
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
        self._has_host_checks = False

    def add(self, path: Path, call: Call) -> None:
        self._has_host_checks |= bool(path.host)
        by_values = dict(self._groups.get(path.literals, {}))
        key = literal_values(call, path.literals)
        by_values[key] = [path, *by_values.get(key, ())]
        self._groups = {**self._groups, path.literals: by_values}
        self.paths.append(path)
        path.last_right = next(self._clock)

    def with_literals_of(self, call: Call) -> Iterator[list[Path]]:
        for literals, by_values in self._groups.items():
            yield by_values.get(literal_values(call, literals), [])

    def likeliest(self, call: Call) -> Path | None:
        """The compiled path that was last right, of those that the call's numbers allow."""
        paths = (path for group in self.with_literals_of(call) for path in group)
        allowed = (path for path in paths if path.program and path.host.holds(call.leaves))
        return max(allowed, key=_last_right, default=None)

    def find(
        self,
        call: Call,
        failed: GuardFailure | None,
        tried: set[Path],
        is_valid: Callable[[Path], bool],
    ) -> tuple[Path | None, list[Any]]:
        """The path, and its outputs if it had to run to show its decisions."""
        for paths in self.with_literals_of(call):
            paths = list(filter(is_valid, paths))
            if self._has_host_checks:
                paths = [path for path in paths if path.host.holds(call.leaves)]
            guess = self._first_guess(failed, paths, tried)
            while guess is not None:
                if guess.program is None or not guess.decisions:
                    return guess, []
                lockstep.before_guess(guess.program.devices_in_step, guess.decisions)
                arrays = guess.program.guess(call)
                if (observed := buffers.fetch(arrays.pop())) == guess.decisions:
                    guess.last_right = next(self._clock)
                    return guess, arrays
                guess = self._next_guess(guess, observed, paths, tried)
        return None, []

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
