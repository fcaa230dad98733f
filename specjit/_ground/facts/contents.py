"""Facts for the values whose use cannot be seen, such as lists and arrays: all they hold."""

import types
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

from specjit._ground.errors import UnkeyableError
from specjit._ground.facts.audit import Audit
from specjit._ground.facts.facts import FactsBuilder, Role
from specjit._ground.facts.sources import (
    HASH_SEED,
    Source,
    contents,
    contents_path,
    group,
    is_plain_key,
)
from specjit._ground.facts.worklist import Worklist
from specjit._ground.facts.writes import Writes
from specjit._ground.integrations import (
    for_module,
)
from specjit._ground.jax_api import buffers
from specjit._ground.objects import kinds, tables
from specjit._ground.objects.children import CONTAINERS, SETS, children
from specjit._ground.objects.literals import Snapshot, all_frozen

SMALL_ITEMS = 1000


def _is_large(value: object) -> bool:
    pending, count = [value], 0
    while pending:
        if issubclass(type(item := pending.pop()), CONTAINERS):
            if (count := count + len(items := children(item).items)) > SMALL_ITEMS:
                return True
            pending += items
    return False


class ContentReads:
    """`expose` is told of each value inside another."""

    def __init__(
        self,
        facts: FactsBuilder,
        worklist: Worklist,
        writes: Writes,
        audit: Audit,
        expose: Callable[[Any, Source, Role], None],
    ) -> None:
        self._facts, self._worklist, self._writes, self._audit = facts, worklist, writes, audit
        self._expose = expose
        self.covered: dict[int, CodeType] = {}
        """The user's code inside values that count whole."""
        self.unkeyable: list[str] = []
        """What was read and has no key."""
        self.met_tracer = False
        self.looked_up: set[Source] = set()
        """A library's dicts whose order has not shown. It may follow the hash seed."""
        self._addresses: list[tuple[int, Source, Role]] = []

    def fields(self, value: object, source: Source, role: Role) -> None:
        """What a wrapper or a container was made with, and what a reference leads to."""
        inside = children(value)
        for name, field in inside.fields.items():
            is_code = name == "__func__" and type(value) is types.MethodType and not source.parent
            self._expose(field, source.to("attribute", name), Role.AMBIENT if is_code else role)
        for step, target in inside.targets.items():
            self._expose(target, source.to(step), role)

    def array(self, array: Any, source: Source, role: Role) -> None:
        buffers.forget_stale_conversion(array)
        is_too_large = tables.bytes_to_compare(array) > Snapshot.MAX_BYTES
        if array.dtype.hasobject or array.dtype.kind == "T" or is_too_large:
            self.whole(array, source, role)
        else:
            self._facts.note(source, "array", array, role)
            self._writes.save(array, source, role)

    def _table(self, value: Any, source: Source, role: Role) -> None:
        """A container with too many items for a fact on each."""
        base: Any = kinds.native_base(type(value))
        if is_mapping := hasattr(base, "items"):
            views = [source.to(step, base.__len__(value)) for step in ("keys", "values")]
        else:
            views = [source if type(value) is base else contents_path(value, (), source)]
        parts = [tuple(value if view is source else view.read_from(value)) for view in views]
        if not all(map(all_frozen, parts)):
            self.whole(value, source, role)
            return
        self._writes.save(value, source, role)
        if is_mapping:  # Apart from the rest, which stays true if the trace adds more.
            self._facts.note(source, "size", value, role)
        for view, items in zip(views, parts, strict=True):
            self._facts.note(view, "items", items, role)

    def container(self, value: Any, source: Source, role: Role) -> None:
        cls = type(value)
        self.fields(value, source, role)
        if _is_large(value):
            self._table(value, source, role)
            return
        self._writes.save(value, source, role)
        if cls is list:
            self.items(value, source, role)
        elif cls is dict and all(map(is_plain_key, value)):
            self._entries(value, source, role)
        elif kinds.native_base(cls) is tuple and hasattr(cls, "_fields"):
            for name in cls._fields:
                self._expose(getattr(value, name), source.to("attribute", name), role)
        else:
            plain = contents(value)
            view = contents_path(value, plain, source)
            if type(plain) is dict:
                self._entries(plain, view, role)
            elif isinstance(value, dict) and all(type(key) is int for key, _ in plain):
                self._by_address(plain, view, role)
            else:
                self.items(plain, view, role)

    def _by_address(self, pairs: tuple[Any, ...], source: Source, role: Role) -> None:
        """A dict with very large ints as keys, which may come from `id()`."""
        self._facts.note(source, "length", pairs, role)
        for index, (key, item) in enumerate(pairs):
            self._addresses.append((key, source.to("item", index).to("item", 0), role))
            self._expose(item, source.to("item", index).to("item", 1), role)

    def note_addresses(self) -> None:
        """Call this once all objects are known. An address differs between processes."""
        while self._addresses:
            key, source, role = self._addresses.pop()
            if known := self._facts.objects.get(key):
                self._facts.roles[source] = role
                self._facts.note(group(source, known[1]), "address", [key, known[0]])
            else:
                self._facts.note(source, "value", key, role)

    def members(self, value: Any, source: Source, role: Role) -> None:
        """A set's members. `order` adds their order."""
        if not all_frozen(members := contents(value)):
            self.whole(value, source, role)
        else:
            self._writes.save(value, source, role)
            place = source if type(value) in SETS else contents_path(value, members, source)
            self._facts.note(place, "set", members, role)

    def order(self, value: Any, source: Source, role: Role) -> None:
        """The trace may iterate over a set, or over another that it makes from this one."""
        if role is Role.LIBRARY and for_module(str(source)).has_orderless_sets:
            return
        members = contents(value)
        if len(members) > 1 and not kinds.NUMBERS.issuperset(map(type, members)):
            self.hash_seed()
            if not kinds.EXACT.issuperset(map(type, members)):  # Those may go by their addresses.
                place = contents_path(value, members, source)
                self._facts.note(place, "stored contents", members, role)

    def hash_seed(self) -> None:
        self._facts.note(HASH_SEED, "stored contents", HASH_SEED.read(()))

    def sequence(self, value: tuple[Any, ...], source: Source, role: Role) -> None:
        if all_frozen(value):
            self._facts.note(source, "value", value, role)
        elif _is_large(value):
            self.whole(value, source, role)
        else:
            self._facts.note(source.to("type"), "identity", tuple, role)
            self.items(value, source, role)

    def items(self, items: Any, source: Source, role: Role) -> None:
        if all_frozen(items):
            self._facts.note(source, "items", tuple(items), role)
            return
        self._facts.note(source, "length", items, role)
        for index, item in enumerate(items):
            self._expose(item, source.to("item", index), role)

    def _entries(self, mapping: Mapping[Any, Any], source: Source, role: Role) -> None:
        self._facts.note(source, "key set" if source in self.looked_up else "keys", mapping, role)
        for key, item in tuple(mapping.items()):
            self._expose(item, source.to("item", key), role)

    def whole(self, value: Any, source: Source, role: Role) -> None:
        try:
            snapshot = Snapshot([("", value)])
        except UnkeyableError as error:
            self.opaque(value, source, role, str(error).strip())
            return
        self.met_tracer |= snapshot.has_tracer and role.is_passed
        self.covered.update({id(code): code for code in snapshot.codes})
        self._facts.note(source, "contents", value, role)
        is_undone = role.keeps_writes or not _is_large(value)
        for index, held in enumerate(snapshot.parts_inside):
            buffers.forget_stale_conversion(held)
            self._audit.met(held if callable(held) else type(held), None, in_library=True)
            self._facts.place(held, source.to("part", index))
            if is_undone or held is value:
                self._writes.save(held, source, role)
            if issubclass(type(held), SETS) and held is not value:
                self.order(held, source.to("part", index), role)

    def opaque(self, value: Any, source: Source, role: Role, problem: str) -> None:
        path = str(source)
        path = path if len(path) < 200 else f"{path[:80]}..."
        text = path + " " * (problem[0] not in ".[") + problem
        self._writes.has_stream |= isinstance(value, Iterator)
        self._audit.problems.append(text)
        if role is Role.LIBRARY and isinstance(value, Iterator):  # Using it up is its own effect.
            self._facts.note(source, "object", value, role)
        else:
            self._facts.note(source.to("type"), "object", type(value), role)
            self.unkeyable.append(text)
