"""A set of facts: each is a path, and something that was true of the value there."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from specjit._ground.facts.bindings import Bindings
from specjit._ground.facts.check_writer import write_check
from specjit._ground.facts.checks import CHECKS, Expected
from specjit._ground.facts.sources import FUNCTION, Roots, Source
from specjit._ground.signatures.describe import text_of

Subject = tuple[Source, str]
"""What a fact is about: a path, and the name of a check."""


class Failure(NamedTuple):
    """A fact that no longer holds."""

    source: Source
    check: str
    expected: Expected
    value: Any

    @property
    def is_new_array(self) -> bool:
        return self.check in ("identity", "scalar") and isinstance(self.value, jax.Array)

    def texts(self) -> tuple[str, str]:
        try:
            return self.expected.text, CHECKS[self.check].text(self.value)
        except Exception:  # Something of another kind is there now.
            return self.expected.text, text_of(self.value)


def _read(source: Source | None, values: dict[Source | None, Any]) -> Any:
    if source is not None and source not in values:
        values[source] = source.read_from(_read(source.parent, values))
    return values[source]


class Facts:
    """Immutable. A fact comes after those that make its path safe to follow."""

    def __init__(self, table: Mapping[Subject, Expected] | None = None) -> None:
        self.table = dict(table or {})
        self.inputs = tuple(sorted((s for s, check in self.table if check == "input"), key=repr))
        """The arrays that programs take as arguments, though the call does not pass them."""

    @functools.cached_property
    def _in_memory(self) -> frozenset[tuple[Subject, Expected]]:
        return frozenset(fact for fact in self.table.items() if CHECKS[fact[0][1]].observe)

    def __hash__(self) -> int:
        return hash(self._in_memory)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Facts) and self._in_memory == other._in_memory

    def __le__(self, other: "Facts") -> bool:
        return self is other or self._in_memory <= other._in_memory

    def __or__(self, other: "Facts") -> "Facts":
        """Both must hold now, or they might contradict each other."""
        if other <= self:
            return self
        return other if self <= other else Facts(self.table | other.table)

    def __and__(self, other: "Facts") -> "Facts":
        return Facts({k: fact for k, fact in self.table.items() if other.table.get(k) == fact})

    @property
    def can_hold(self) -> bool:
        return (FUNCTION, "never") not in self.table

    @functools.cached_property
    def check(self) -> Callable[[Roots], tuple[Any, ...] | None]:
        """Gives the `inputs` if all the facts hold, and otherwise None."""
        return write_check(self.table, self.inputs)

    def hold(self, roots: Roots) -> bool:
        return self.check(roots) is not None

    def failures(self, roots: Roots) -> Iterator[Failure]:
        """Each fact that fails, leaving out those that lie beyond an earlier one."""
        values: dict[Source | None, Any] = {None: roots}
        dead_ends: set[Source] = set()
        for (source, check), expected in self.table.items():
            if dead_ends and any(not dead_ends.isdisjoint(m.lineage()) for m in source.members):
                continue
            if isinstance(expected.key, Bindings):
                for key, old, new in expected.key.changes():
                    place = source.to("name", getattr(key, "name", key))
                    yield Failure(place, "binding", CHECKS["binding"].expect(old), new)
            elif not CHECKS[check].holds(value := _read(source, values), expected):
                if source.step == "type" and source.parent:
                    source = source.parent
                if check not in ("keys", "key set", "members"):
                    dead_ends.add(source)
                yield Failure(source, check, expected, value)


NO_FACTS = Facts()
NEVER = Facts({(FUNCTION, "never"): CHECKS["never"].expect(None)})
"""For a program that is right for one call only."""


def observe(subjects: Iterable[Subject], roots: Roots) -> Facts:
    """The facts that are true now. What cannot be observed is left out."""
    table = {}
    for source, check in subjects:
        with contextlib.suppress(Exception):
            table[source, check] = CHECKS[check].expect(source.read(roots))
    return Facts(table)
