"""A set of facts: each is a path, and something that was true of the value there."""

import collections
import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from specjit._ground.facts.bindings import Bindings
from specjit._ground.facts.check_writer import write_check
from specjit._ground.facts.checks import CHECKS, Expected
from specjit._ground.facts.sources import FUNCTION, Roots, Source, group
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


def _read(source: Source | None, values: dict[Source | None, Any]) -> object:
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
    def changing(self) -> tuple[Source, ...]:
        """Where any array or number will do that is of the same kind."""
        return tuple(source for source, check in self.table if check in ("input", "kind"))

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
            elif CHECKS[check].observe and not CHECKS[check].holds(
                value := _read(source, values), expected
            ):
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


# ---- While a trace runs ----


class Role(enum.IntEnum):
    """How a value came to the trace. A later role promises more."""

    LIBRARY = enum.auto()
    """In an installed library's own state. Writes happen once, and are never undone."""
    AMBIENT = enum.auto()
    """In the user's globals or closures. Writes happen once."""
    PASSED = enum.auto()
    """In the globals or closure of a function that is an argument."""
    METADATA = enum.auto()
    """In a pytree's metadata. No write may be lost."""
    ARGUMENT = enum.auto()
    """In a literal. No write may be lost."""

    @property
    def inside_function(self) -> "Role":
        return Role.PASSED if self.is_passed else min(self, Role.AMBIENT)

    @property
    def is_passed(self) -> bool:
        return self in (Role.PASSED, Role.ARGUMENT)

    @property
    def keeps_writes(self) -> bool:
        return self >= Role.METADATA


class FactsBuilder:
    def __init__(self, ignored: Sequence[str]) -> None:
        self.table: dict[Subject, Expected] = {}
        self.values: dict[Subject, Any] = {}
        self.roles: dict[Source, Role] = {}
        self.objects: dict[int, tuple[object, Source]] = {}
        """By id, each object whose identity might matter, and the first path to it."""
        self.places: dict[int, tuple[object, Source]] = {}
        """The same for other objects that a program may hold: classes, cells and inner parts."""
        self.read: set[Source] = set()
        """The paths that the user's code names other than to assign them."""
        self.written: set[Source] = set()
        """Those that it names to assign them, or to add to them."""
        self.ignored_values: dict[Source, object] = {}
        self._ways: dict[Source, object] = {}
        self._ignored = tuple(ignored)

    def is_ignored(self, source: Source) -> bool:
        return bool(self._ignored) and any(str(s) in self._ignored for s in source.lineage())

    def skips(self, source: Source, value: object) -> bool:
        """Whether to leave `value` out. None stays in, since a result may hold it unseen."""
        if value is None or not self.is_ignored(source):
            return False
        self.ignored_values.setdefault(source, value)
        return True

    def pass_through(self, source: Source, value: object) -> None:
        """Note the type of `value` only once some fact lies beyond it."""
        self._ways[source] = value

    def note(self, source: Source, check: str, value: object, role: Role = Role.AMBIENT) -> None:
        """The first value counts: any later one is the trace's own work, or another thread's."""
        if (source, check) not in self.table:
            for member in source.members if self._ways else ():
                for way in reversed([s for s in member.lineage() if s in self._ways]):
                    self.note(way.to("type"), "object", type(self._ways.pop(way)), Role.LIBRARY)
            self.table[source, check] = CHECKS[check].expect(value)
            self.values[source, check] = value
        self.roles[source] = max(role, self.roles.get(source, role))

    def role_of(self, source: Source) -> Role:
        places = (place for member in source.members for place in (member, member.to("type")))
        return max((self.roles[at] for at in places if at in self.roles), default=Role.AMBIENT)

    def first_path(self, value: object, source: Source) -> Source:
        """The first path to an object. Any other has to lead to the same one."""
        first = self.objects.setdefault(id(value), (value, source))[1]
        if first == source:
            return first
        is_also_librarys = {first.root.step, source.root.step} == {"root", "module"}
        if is_also_librarys and type(value).__weakrefoffset__:
            # Apart, the long path into a library's module can be skipped on most hits.
            for each in first, source:
                self.note(each, "object", value, Role.LIBRARY)
            self.note(group(first, source), "stored aliases", [value, value])
        else:
            self.note(group(first, source), "aliases", [value, value])
        return first

    def place(self, value: object, source: Source) -> None:
        self.places.setdefault(id(value), (value, source))

    def path_to(self, value: object) -> Source | None:
        found = self.objects.get(id(value)) or self.places.get(id(value))
        return found and found[1]

    def note_distinct_objects(self) -> None:
        """Code can tell two equal objects from one, with `is` or by writing to one."""
        with_facts = {s for source, _ in self.table for s in source.lineage()}
        by_type = collections.defaultdict(list)
        for value, source in self.objects.values():
            is_table = type(value) in (list, dict) and self.role_of(source) is Role.LIBRARY
            if source in with_facts and not (
                callable(value) or is_table or source.step == "globals"
            ):
                by_type[type(value)].append((source, value))
        for alike in by_type.values():
            if len(alike) > 1:
                sources, values = zip(*alike, strict=True)
                self.note(group(*sources), "aliases", list(values))

    def forget(self, dropped: set[Source], exactly: Collection[Subject] = ()) -> None:
        """Drop the facts at or beyond the `dropped` paths, and those about `exactly`."""
        for source, check in [*self.table]:
            is_dropped = any(not dropped.isdisjoint(each.lineage()) for each in source.members)
            if is_dropped or (source, check) in exactly:
                del self.table[source, check]
        self.objects = {
            number: held
            for number, held in self.objects.items()
            if dropped.isdisjoint(held[1].lineage())
        }
