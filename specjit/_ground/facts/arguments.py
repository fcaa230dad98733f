"""Finds what a trace can read from its arguments besides arrays: literals and tree metadata."""

import collections
import enum
import functools
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.facts.definitions import Definitions, codes_behind
from specjit._ground.facts.facts import FactsBuilder, Role
from specjit._ground.facts.reads import CUSTOM_RULES, REFLECTION, Reads
from specjit._ground.facts.sources import Source, is_plain_key, member_path
from specjit._ground.integrations import for_class
from specjit._ground.jax_api import stages, trees
from specjit._ground.objects import kinds
from specjit._ground.objects.kinds import is_users_class
from specjit._ground.objects.literals import is_frozen
from specjit._ground.signatures.ignored import Ignored
from specjit._ground.signatures.metadata import has_numbers, needs_types
from specjit._ground.signatures.signature import TrueLengths, is_dynamic, key_text
from specjit._ground.signatures.variables import attribute_name


def children_with_paths(node: Any, source: Source) -> Iterator[tuple[object, Source]]:
    """In the order of its leaves, each with the quickest path to it."""
    keyed, _ = jax.tree_util.flatten_one_level_with_keys(node)
    cls, attributes = type(node), kinds.instance_dict(node)
    is_sequence = cls in (list, tuple) or (issubclass(cls, tuple) and not trees.pytree_rules(cls))
    is_mapping = cls in (*trees.SORTED, collections.OrderedDict) and all(map(is_plain_key, node))
    for index, (key, child) in enumerate(keyed):
        name = getattr(key, "name", None)
        if is_sequence or is_mapping:
            yield child, source.to("item", key.key if is_mapping else index)
        elif name in attributes and attributes[name] is child:
            yield child, source.to("fields", "__dict__").to("name", name)
        else:
            yield child, source.to("child", (index, key_text(key)))


def walk(value: object, source: Source) -> Iterator[tuple[object, Source, object]]:
    """Each node and leaf of an argument, with its path and its metadata."""
    pending = collections.deque([(value, source)])
    while pending:
        node, place = pending.popleft()
        metadata = None
        if jax.tree_util.is_tree_node(type(node)):
            pending += children_with_paths(node, place)
            if type(node) not in (list, tuple, dict) or not all(
                map(is_plain_key, node if type(node) is dict else ())
            ):
                metadata = jax.tree_util.flatten_one_level(node)[1]
        yield node, place, metadata


def _wraps_code(value: object) -> bool:
    """Whether it is a jitted, specialized or cached function, or one with a custom rule."""
    is_wrapper = issubclass(type(value), (kinds.Wrapper, kinds.LRU_CACHED, *CUSTOM_RULES))
    return (is_wrapper or stages.jit_options(value) is not None) and not origins.library_name(value)


def _partials_in(value: object) -> list[tuple[str, object]]:
    """JAX's `Partial` keeps a plain partial inside an object of its own."""
    attributes = (
        kinds.instance_dict(value) if origins.module_of(type(value)).startswith("jax.") else {}
    )
    return [
        (name, item) for name, item in attributes.items() if isinstance(item, functools.partial)
    ]


class Arguments:
    def __init__(self, reads: Reads, definitions: Definitions) -> None:
        self._facts, self._worklist = reads.facts, reads.worklist
        self._reads, self._definitions = reads, definitions
        self._types: set[type] = set()
        self.ignored: dict[int, tuple[Ignored, Source]] = {}
        """By the id of each leaf that `ignore=` made, what the trace gets for it, and its path."""

    def add_literal(self, value: object, source: Source) -> None:
        if type(value) is Ignored:
            self.ignored[id(value)] = value.unique(), source.to("slot", "value")
        elif not is_frozen(value):  # Otherwise the signature has all of it.
            self._reads.expose(value, source, Role.ARGUMENT)

    def add_tree(self, tree: object, source: Source) -> None:
        note_number_types(self._facts, tree, source)
        for node, place, metadata in walk(tree, source):
            if not jax.tree_util.is_tree_node(cls := type(node)):
                is_named = kinds.is_library_definition(node)
                if not (is_named or is_dynamic(node) or cls is jax.ShapeDtypeStruct):
                    self.add_literal(node, place)
                continue
            self._facts.pass_through(place, node)
            self._reads.on_library(cls)
            if cls not in self._types and any(map(is_users_class, cls.__mro__)):
                self._types.add(cls)
                self._definitions.add_class(cls, place.to("type"), Role.METADATA, as_value=False)
            if not is_frozen(metadata):
                self._metadata(node, place, metadata)

    def _metadata(self, node: object, source: Source, metadata: object) -> None:
        """The signature compares it with `==`, which misses a change made in place."""
        names = {id(value): name for name, value in kinds.instance_dict(node).items()}
        own = {origins.package_of(base) for base in type(node).__mro__[:-1]}
        pending: list[tuple[Any, Source, str]] = [(metadata, source.to("metadata"), "")]
        while pending:
            value, place, name = pending.pop()
            cls = type(value)
            if is_frozen(value) or issubclass(cls, enum.Enum | jax.Array):
                continue
            if value is node:
                place = source
            elif id(value) in names:
                name = names[id(value)]
                place = member_path(source, name)
            if issubclass(cls, tuple) or (cls in (list, dict) and not name):  # Made by flattening.
                self._facts.pass_through(place, value)
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                pending += [(v, place.to("item", k), name) for k, v in pairs if is_plain_key(k)]
            elif isinstance(node, functools.partial) and (inner := _partials_in(value)):
                self._facts.pass_through(place, value)
                pending += [(v, member_path(place, k), "") for k, v in inner]
            elif _wraps_code(value) or (isinstance(node, functools.partial) and callable(value)):
                self._reads.expose(value, place, Role.METADATA)
            elif is_users_class(cls) or origins.package_of(cls) not in own:
                self._defer(value, place, name)

    def _defer(self, value: Any, source: Source, name: str) -> None:
        cls = type(value)
        expose = functools.partial(self._reads.expose, value, source, Role.METADATA)
        if issubclass(cls, FunctionType | MethodType | functools.partial):
            if any(codes_behind(value)):  # At once: a library may read from it before that runs.
                expose()
        elif issubclass(cls, type):
            if is_users_class(value):
                expose()
        elif kinds.native_base(cls) is object and not origins.module_of(cls).startswith("jax."):
            if not kinds.is_inert(value) and self._facts.first_path(value, source) == source:
                self._facts.pass_through(source, value)
                self._reads.watch(value, source, Role.METADATA)
                if is_users_class(cls) and cls not in self._types:
                    self._types.add(cls)
                    self._definitions.add_class(cls, source.to("type"), Role.METADATA, False)
        elif (
            name and not origins.module_of(cls).startswith("jax") and not issubclass(cls, np.ufunc)
        ):
            self._worklist.when([name, REFLECTION], expose)


# ---- The types of the numbers in metadata ----
# The signature has compared their values. Every hit follows these paths, so they go straight to the
# attributes of the classes that are known to keep their metadata there.

_Places = Iterator[tuple[Any, Source]]


def note_number_types(facts: FactsBuilder, tree: object, source: Source) -> None:
    pending = collections.deque([(tree, source)])
    while pending:
        node, place = pending.popleft()
        if jax.tree_util.is_tree_node(type(node)) and type(node) is not TrueLengths:
            pending += _note_node(facts, node, place)


def _note_node(facts: FactsBuilder, node: object, source: Source) -> _Places:
    """Yields the children."""
    keyed, own = jax.tree_util.flatten_one_level_with_keys(node)
    keyed, fields = list(keyed), source.to("fields", "__dict__")
    if (statics := _static_attributes(node, [key for key, _ in keyed])) is not None:
        for name, value in statics.items():
            if has_numbers(value):
                facts.note(fields.to("name", name), "number types", value)
        yield from ((child, fields.to("name", attribute_name(key))) for key, child in keyed)
        return
    facts.pass_through(source, node)
    cls = type(node)
    wrapped = for_class(cls).wrapped_dict(node)
    if wrapped and type(mapping := vars(node).get(wrapped)) is dict:
        yield mapping, fields.to("name", wrapped)
        return
    if cls is dict:
        if has_numbers(own):
            facts.note(source, "key types", node)
    elif needs_types(node, own):
        facts.note(source if own is node else source.to("metadata"), "number types", own)
    is_sequence = cls in (list, tuple) or (issubclass(cls, tuple) and not trees.pytree_rules(cls))
    for index, (key, child) in enumerate(keyed):
        if is_sequence or (cls is dict and is_plain_key(key.key)):
            yield child, source.to("item", index if is_sequence else key.key)
        else:
            yield child, source.to("child", (index, key_text(key)))


def _static_attributes(node: object, keys: list[Any]) -> dict[str, Any] | None:
    """None unless the node is known to flatten into its attributes, as they are."""
    attributes, rules = kinds.instance_dict(node), trees.pytree_rules(type(node))
    if not (attributes and rules):
        return None
    is_dataclass = type(rules[0]) is str  # A registered one has its fields in place of functions.
    names = set(rules[:-1]) if is_dataclass else for_class(type(node)).tree_attributes(node)
    if names is None or not names | (children := {*map(attribute_name, keys)}) <= attributes.keys():
        return None
    return {name: attributes[name] for name in sorted(names - children)}
