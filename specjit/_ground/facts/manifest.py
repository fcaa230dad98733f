"""Facts as they are stored: each path with a digest, for another process to check."""

import contextlib
import importlib
import sys
from typing import Any, NamedTuple

import jax

from specjit._ground import integrations, origins
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts.bindings import Bindings
from specjit._ground.facts.checks import CHECKS
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sources import Roots, Source
from specjit._ground.objects import kinds
from specjit._ground.objects.fingerprint import digest

Manifest = dict[str, list[Any]]
"""Plain data. "paths" has each one's parent, step and key. "facts" has each one's path, check,
digest, and a text if the value is a number."""


class Mismatch(NamedTuple):
    path: str
    change: str = ""
    is_code: bool = False
    is_librarys: bool = False
    """Whether it is in the state of an installed library."""

    def __str__(self) -> str:
        if not self.path:
            return self.change
        return f"{self.path}: {self.change}" if self.change else f"{self.path} changed"


def _shown(value: object) -> str:
    """Anything but a number might be a secret."""
    return repr(value) if value is None or type(value) in (bool, int, float) else ""


def _tuples(key: Any) -> object:
    return tuple(map(_tuples, key)) if type(key) in (list, tuple) else key


class _Digests(dict[tuple[str, int], tuple[str, Any]]):
    """Many facts are about one class."""

    def of(self, check: str, value: object) -> str:
        if (key := (check, id(value))) not in self:
            self[key] = CHECKS[check].portable(value), value  # type: ignore[misc]
        return self[key][0]


class Paths:
    """Numbers each path, its parents first."""

    def __init__(self) -> None:
        self.rows: list[object] = []
        self._numbers: dict[Source, int] = {}

    def number(self, source: Source) -> int:
        if source not in self._numbers:
            if source.step == "held":
                raise UnkeyableError("the trace ran code that belongs to no module")
            parent = None if source.parent is None else self.number(source.parent)
            key = [*map(self.number, source.key)] if source.step == "group" else source.key
            self._numbers[source] = len(self.rows)
            self.rows.append([parent, source.step, key])
        return self._numbers[source]


def write(reading: Reading, paths: Paths) -> Manifest:
    """Raises UnkeyableError."""
    table = reading.facts.table
    found = {s: (table[s], reading.values[s]) for s in table if s not in reading.after_writes}
    digests, facts = _Digests(), []
    for (source, check), (expected, value) in (found | dict(reading.before_writes)).items():
        try:
            if CHECKS[check].has_portable_key:  # The value may have changed since.
                stored = digest(expected.key)
            else:
                stored = digests.of(check, value) if CHECKS[check].portable else ""
        except UnkeyableError as error:
            raise UnkeyableError(f"{source}{error}") from None
        facts.append([paths.number(source), check, stored, _shown(value)])
    return {"paths": paths.rows, "facts": facts}


def write_code(reading: Reading) -> Manifest:
    """Only the facts about code, and of those the ones that have a path and a digest."""
    paths, facts = Paths(), []
    for (source, check), fact in reading.facts.table.items():
        if check == "code" and (source, check) not in reading.after_writes:
            with contextlib.suppress(UnkeyableError):
                facts.append([paths.number(source), check, digest(fact.key), ""])
    return {"paths": paths.rows, "facts": facts}


def _is_global_of_imported_module(source: Source) -> bool:
    owner = source.parent.parent if source.parent and source.step == "name" else None
    return owner is not None and owner.step == "module" and owner.key in sys.modules


def is_in_library(source: Source) -> bool:
    start = source.members[0].root
    module = sys.modules.get(start.key) if start.step == "module" else None
    return module is not None and origins.is_library_module(module)


class Reader:
    """Checks manifests against one call."""

    def __init__(self, roots: Roots) -> None:
        integrations.prepare()
        self._roots, self._digests = roots, _Digests()
        self._values: dict[Source, object] = {}
        self.changed_arrays: set[Source] = set()

    def sources(self, manifest: Manifest) -> list[Source]:
        found: list[Source] = []
        for parent, step, key in manifest["paths"]:
            key = tuple(found[n] for n in key) if step == "group" else _tuples(key)
            found.append(Source(None if parent is None else found[parent], step, key))
        return found

    def value(self, source: Source) -> Any:
        if source not in self._values:
            if source.step == "module" and source.key not in sys.modules:
                importlib.import_module(source.key)  # As the trace would.
            for member in source.members if source.step == "group" else ():
                self.value(member)
            parent = self._roots if source.parent is None else self.value(source.parent)
            self._values[source] = source.read_from(parent)
        return self._values[source]

    def check(self, manifest: Manifest) -> Facts | Mismatch:
        sources, table, first = self.sources(manifest), {}, None
        # The trace may have found a submodule missing, and then imported it, as `value` will.
        for number, check, *_ in manifest["facts"]:
            if check == "value" and _is_global_of_imported_module(sources[number]):
                self.value(sources[number])
        for number, check, stored, shown in manifest["facts"]:
            source, value = sources[number], None
            with contextlib.suppress(Exception):  # Something of another kind is there now.
                value = self.value(source)
                found = kinds.memoized_by(value) if check == "memo" else value
                if not stored or self._digests.of(check, found) == stored:
                    table[source, check] = CHECKS[check].expect(value)
                    continue
            if isinstance(value, Bindings):
                key = value.first_difference(stored)
                name = source.to("name", getattr(key, "name", key))
                return first or Mismatch("", f"{name} was replaced", is_code=True)
            place = source.parent if source.step == "type" and source.parent else source
            change = f"{shown} -> {_shown(value)}" if shown and _shown(value) else ""
            is_code = check in ("code", "members")
            first = first or Mismatch(
                str(place) or "the function", change, is_code, is_in_library(source)
            )
            if check != "identity" or not isinstance(value, jax.Array):
                return first if first.is_code else self._first_edit(manifest, sources) or first
            self.changed_arrays.add(source)
        return first or Facts(table)

    def _first_edit(self, manifest: Manifest, sources: list[Source]) -> Mismatch | None:
        """An edit explains a miss best. Other facts may differ as the entry is another call's."""
        for number, check, stored, _ in manifest["facts"]:
            source = sources[number]
            with contextlib.suppress(Exception):
                code = source.read(self._roots) if check == "code" else None  # It imports nothing.
                if callable(code) and self._digests.of(check, code) != stored:
                    return Mismatch(str(source) or "the function", is_code=True)
        return None
