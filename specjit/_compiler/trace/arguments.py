"""The copies of a call's trees that a trace gets, with the caller's order and aliasing."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compiler.trace import outputs
from specjit._compiler.trace.outputs import MUTABLE
from specjit._compiler.trace.writes import Writes, writes_between, written
from specjit._ground.errors import UncompilableError
from specjit._ground.facts import undoing
from specjit._ground.facts.arguments import children_with_paths
from specjit._ground.facts.checks import CHECKS
from specjit._ground.facts.facts import Failure, Role
from specjit._ground.facts.journal import holds_tracer
from specjit._ground.facts.reading import argument_paths
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source, group, member_path
from specjit._ground.facts.undoing import Change, Contents
from specjit._ground.integrations import for_class
from specjit._ground.jax_api import trees
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import is_constant, is_frozen
from specjit._ground.reasons import Reason, with_article
from specjit._ground.signatures import variables
from specjit._ground.signatures.signature import Call, TrueLengths


class NeedsAliasesError(UncompilableError):
    """Some arguments are one object, and the function can tell."""


class Part(NamedTuple):
    """A node or a leaf."""

    original: Any
    copy: Any
    path: Source
    argument: int

    @property
    def is_callers(self) -> bool:
        """Whether a write at its path reaches the caller. Flattening may make new containers."""
        return all(source.step != "child" for source in self.path.lineage())


def _parts(original: Any, copy: Any, path: Source, argument: int) -> Iterator[Part]:
    yield Part(original, copy, path, argument)
    if jax.tree_util.is_tree_node(type(original)) and type(copy) is type(original):
        copies = jax.tree_util.flatten_one_level(copy)[0]
        for (child, place), its in zip(children_with_paths(original, path), copies, strict=False):
            yield from _parts(child, its, place, argument)


def leaf_paths(call: Call) -> list[Source]:
    paths = argument_paths(call)[len(call.parameters.static_names) :]
    pairs = zip(call.dynamics, paths, strict=True)
    parts = (part for value, path in pairs for part in _parts(value, value, path, 0))
    return [part.path for part in parts if not jax.tree_util.is_tree_node(type(part.original))]


def _is_array(leaf: object) -> bool:
    return issubclass(type(leaf), np.ndarray) or isinstance(leaf, jax.Array)


def _is_object(node: object) -> bool:
    is_node = jax.tree_util.is_tree_node(type(node)) and type(node) is not TrueLengths
    return (
        is_node and node is not None and not isinstance(node, tuple) and type(node) not in MUTABLE
    )


class _Outline:
    """A tree's structure and the identity of its leaves."""

    def __init__(self, tree: object, stop_at_variables: bool) -> None:
        is_leaf = variables.is_variable if stop_at_variables else None
        self._leaves, self.structure = trees.flatten(tree, is_leaf)

    def same_as(self, other: "_Outline") -> bool:
        return bool(self.structure == other.structure) and undoing.are_same(
            self._leaves, other._leaves
        )


class Arguments:
    """Without `is_pythons`, dicts and lists are copies by convention, as under `jax.jit`.

    With `shares`, what is one object in the call is one in the trace, and a fact says so.
    """

    def __init__(
        self, call: Call, leaves: Sequence[Any], recorder: Recorder, is_pythons: bool, shares: bool
    ) -> None:
        self._call, self._recorder, self._is_pythons, self._shares = (
            call,
            recorder,
            is_pythons,
            shares,
        )
        if shares:
            first = kinds.aliases(call.leaves)
            leaves = [leaves[i if _is_array(call.leaves[i]) else at] for at, i in enumerate(first)]
        self.trees = variables.share(call.signature.tree.unflatten(leaves), call.signature.aliases)
        self.trees = trees.put_in_order(self.trees, call.dynamics) if is_pythons else self.trees
        self._all = self._find_parts()
        if shares:
            self._share()
        for part in self._all if is_pythons else ():
            self._share_other_attributes(part)
        self.variables = variables.flatten(self.trees)[2]
        self._values = [_Outline(variable, False) for variable in self.variables]
        outlines = ((part, _Outline(part.copy, True)) for part in self._outermost_objects())
        # An object that flattens to something new each time would always seem changed.
        self._objects = [(p.copy, it) for p, it in outlines if it.same_as(_Outline(p.copy, True))]
        mutable = (p for p in self._all if type(p.copy) in MUTABLE or _is_object(p.copy))
        self._saved = {
            id(part.copy): (part, Contents.of(part.copy), [*undoing.saved(part.copy)])
            for part in (mutable if is_pythons else ())
            if part.is_callers and not variables.is_variable(part.copy)
        }
        self.unsettled: list[Failure] = []
        """The changes that give the next call another signature, such as a list's new length."""
        self._compared: set[int] = set()
        self.shown = call.parameters.revealed(self.trees)
        """What the function gets. On the way to an ignored part, it has copies of `trees`."""
        pairs = zip(self.trees, self.shown, argument_paths(call)[len(call.statics) :], strict=True)
        parts = (part for tree, shown, at in pairs for part in _parts(tree, shown, at, 0))
        self._copies = [
            (part, Contents.of(part.copy))
            for part in (parts if is_pythons else ())
            if part.copy is not part.original and type(part.copy) is type(part.original)
        ]
        for part in self._all if is_pythons else ():
            if type(part.original) in trees.SORTED and len(part.original) > 1:
                recorder.facts.note(part.path, "keys", part.original)

    def _find_parts(self) -> list[Part]:
        call = self._call
        roots = zip(
            call.dynamics, self.trees, argument_paths(call)[len(call.statics) :], strict=True
        )
        return [part for n, root in enumerate(roots) for part in _parts(*root, n)]

    def _share_other_attributes(self, part: Part) -> None:
        """A pytree of the user's may leave some out, so that its copy lacks them or starts anew."""
        cls, recorder = type(part.original), self._recorder
        if not (part.is_callers and _is_object(part.copy) and kinds.is_users_class(cls)):
            return
        if for_class(cls).tree_attributes(part.original) is not None:
            return
        own, children = (
            kinds.instance_dict(part.copy),
            jax.tree_util.flatten_one_level(part.copy)[0],
        )
        for name, value in kinds.instance_dict(part.original).items():
            is_child = name in own and any(own[name] is child for child in children)
            is_metadata = own.get(name) is value and not is_frozen(value)
            if not (is_child or is_metadata or holds_tracer(own.get(name))):
                own[name], place = value, member_path(part.path, name)
                expose = functools.partial(recorder.reads.expose, value, place, Role.METADATA)
                recorder.worklist.when([name], expose)
        recorder.worklist.drain()

    def _outermost_objects(self) -> list[Part]:
        outermost = set(map(id, jax.tree.leaves(self.trees, is_leaf=_is_object)))
        return [p for p in self._all if id(p.copy) in outermost and _is_object(p.copy)]

    def _share(self) -> None:
        copies: dict[int, Any] = {}
        by_path, roots = {part.path: part for part in self._all}, list(self.trees)
        for part in (p for p in self._all if type(p.copy) in MUTABLE or _is_object(p.copy)):
            if (first := copies.setdefault(id(part.original), part.copy)) is part.copy:
                continue
            path = part.path
            if path.parent is None:
                roots[part.argument] = first
            elif path.step == "name" and path.parent.parent:
                kinds.set_attribute(by_path[path.parent.parent].copy, path.key, first)
            elif type(holder := by_path[path.parent].copy) in MUTABLE:
                holder[path.key] = first
            elif type(holder) is tuple and path.parent.parent is None:  # As `*args` is.
                items = roots[part.argument]
                roots[part.argument] = (*items[: path.key], first, *items[path.key + 1 :])
            else:
                raise UncompilableError(Reason.SHARED_ARGUMENT(place=path))
        self.trees = tuple(roots)
        self._all = self._find_parts()

    def compared(self, values: Iterable[object] | None) -> None:
        """The function asks whether these are one object. None stands for any."""
        parts = (part.copy for part in self._all)
        self._compared.update(map(id, parts if values is None else values))

    def is_given(self, value: object) -> bool:
        return any(part.copy is value for part in self._all)

    def is_passed(self, value: Any) -> bool:
        """Whether the caller has passed this object, or an array that may have its memory."""
        if not issubclass(type(value), np.ndarray):
            return any(part.original is value for part in self._all)
        arrays = (leaf for leaf in self._call.leaves if issubclass(type(leaf), np.ndarray))
        return any(np.may_share_memory(value, each) for each in arrays)

    def updates(self) -> dict[int, Any]:
        """New values by variable. A donated one always gets one: its old buffer is gone."""
        donated = [tree for tree, flag in self._call.parameters.donated(self.trees) if flag]
        outputs.require_tree(self.trees, "an argument that it changes")
        pending = {id(variable) for variable in self.variables}
        gone, updates = set(map(id, variables.flatten(donated)[2])), {}
        for position, (variable, before) in enumerate(
            zip(self.variables, self._values, strict=True)
        ):
            after = _Outline(variable, False)
            if before.structure.node_data() != after.structure.node_data():
                what = f"the metadata of {with_article(type(variable).__name__)}"
                raise UncompilableError(Reason.CHANGES_TREE(what=what))
            if id(variable) in pending and (id(variable) in gone or not before.same_as(after)):
                updates[position] = variables.value_of(variable)
            pending.discard(id(variable))
        return updates

    def donated(self) -> set[int]:
        """The ids of the parts whose arrays the program may use up. Ask before the call."""
        trees_given = [tree for tree, flag in self._call.parameters.donated(self.trees) if flag]
        return {
            id(part.copy)
            for tree in trees_given
            for part in _parts(tree, tree, self._all[0].path, 0)
        }

    def take_back(self, donated: set[int]) -> tuple[Writes, set[int]]:
        """The writes to the caller's containers and objects, and the ids of the copies of those."""
        for part, before in self._copies:
            for write, _ in writes_between(part.copy, part.path, before, Contents.of(part.copy)):
                raise UncompilableError(Reason.CHANGES_STATE(place=write.place))
        by_part: dict[int, Writes] = {}
        afters = {number: Contents.of(part.copy) for number, (part, _, _) in self._saved.items()}
        for number, (part, before, undos) in self._saved.items():
            is_variadic = part.path.parent is None and self._call.parameters.is_variadic(
                part.argument
            )
            if not is_variadic and (
                found := writes_between(part.copy, part.path, before, afters[number])
            ):
                by_part[number] = found
                if len(before.items or ()) != len(afters[number].items or ()):
                    length = CHECKS["length"].expect(part.original)
                    self.unsettled.append(Failure(part.path, "length", length, None))
                for change in undoing.differences(
                    "attribute", before.attributes, afters[number].attributes
                ):
                    if is_frozen(change.old) and is_frozen(change.new) and change.old != change.new:
                        place = member_path(part.path, change.key)
                        self.unsettled.append(
                            Failure(place, "value", CHECKS["value"].expect(change.old), None)
                        )
                for undo in undos:
                    undo(undoing.everything)
        for node, outline in self._objects:
            if not outline.same_as(_Outline(node, True)):
                raise UncompilableError(
                    Reason.CHANGES_TREE(
                        what=f"{with_article(type(node).__name__)} argument in place"
                    )
                )
        used_up = {self._saved[number][0].argument for number in by_part if number in donated}
        for number, (part, _, _) in self._saved.items():
            if number in donated and part.argument in used_up:
                by_part[number] = self._with_all_arrays(
                    part, afters[number], by_part.get(number, [])
                )
        writes = [write for some in by_part.values() for write in some]
        for write, value in writes:
            if not (is_constant(write.key) and outputs.can_be_rebuilt(value, self._recorder)):
                raise UncompilableError(Reason.CHANGES_STATE(place=write.place))
        self._note_aliases({*by_part, *self._compared}, by_part)
        return writes, set(by_part)

    def _with_all_arrays(self, part: Part, after: Contents, writes: Writes) -> Writes:
        """The caller goes on using this container, so it must not be left with donated arrays."""
        items = dict(enumerate(after.items)) if isinstance(after.items, list) else after.items
        kind, held = ("attribute", after.attributes) if items is None else ("item", items)
        keys = {write.key for write, _ in writes}
        others = (Change(kind, key, it, it) for key, it in held.items() if key not in keys)
        arrays = (c for c in others if id(c.new) not in self._saved and _has_tracers(c.new))
        return writes + [written(part.copy, part.path, change) for change in arrays]

    def _note_aliases(self, telling: set[int], changed: Iterable[int]) -> None:
        """A write, or an `is`, can tell one object from two equal ones."""
        facts, changed = self._recorder.facts, set(changed)
        by_kind = collections.defaultdict(list)
        for part in self._all:
            if id(part.copy) in self._saved:
                by_kind[type(part.original)].append(part)
            elif _is_array(part.original) and (id(part.copy) in telling or self._shares):
                by_kind[jax.Array].append(part)
        for kind, parts in by_kind.items():
            if not self._shares and telling.isdisjoint(id(part.copy) for part in parts):
                continue
            originals = [part.original for part in parts]
            if kinds.aliases(originals) != kinds.aliases(part.copy for part in parts):
                raise NeedsAliasesError(Reason.SHARED_ARGUMENT(place=parts[0].path))
            others = [(it, path) for path, it in self._read_elsewhere() if type(it) is kind]
            for part in parts:
                is_elsewhere = any(part.original is it for it, _ in others)
                if is_elsewhere and id(part.copy) in telling:
                    raise UncompilableError(Reason.SHARED_ARGUMENT(place=part.path))
            if len(parts) + len(others) > 1:
                paths = [*(part.path for part in parts), *(path for _, path in others)]
                facts.note(group(*paths), "aliases", [*originals, *(it for it, _ in others)])

    def _read_elsewhere(self) -> Iterator[tuple[Source, object]]:
        """Each object that the facts lead through, apart from the trees and libraries' own."""
        facts, own = self._recorder.facts, {part.path for part in self._all}
        sources = (s for s, _ in [*facts.table] if facts.role_of(s) is not Role.LIBRARY)
        paths = {at: None for s in sources for member in s.members for at in member.lineage()}
        for path in paths:
            if path not in own and path.step in (
                "root",
                "name",
                "item",
                "cell",
                "slot",
                "attribute",
            ):
                yield path, path.read(self._call.roots)

    def note_changed_elsewhere(self, writes: Writes) -> None:
        """An object that the function has written by another path must not be an argument too."""
        holders = {write.holder: write.holder.read(self._call.roots) for write, _ in writes}
        for path, holder in holders.items():
            parts = [p for p, _, _ in self._saved.values() if type(p.original) is type(holder)]
            if any(part.original is holder for part in parts):
                raise UncompilableError(Reason.SHARED_ARGUMENT(place=path))
            if parts and path.step not in ("globals", "namespace"):
                paths, values = (
                    [path, *(p.path for p in parts)],
                    [holder, *(p.original for p in parts)],
                )
                self._recorder.facts.note(group(*paths), "aliases", values)

    def containers(self) -> dict[int, Source]:
        """By id, the path to each copy that stands for a container or an object of the caller's."""
        return {number: part.path for number, (part, _, _) in self._saved.items()}

    def is_container(self, number: int) -> bool:
        part = self._saved[number][0]
        is_variadic = part.path.parent is None and self._call.parameters.is_variadic(part.argument)
        return type(part.copy) in MUTABLE and not is_variadic

    def arrays(self) -> dict[int, Source]:
        """The same for the leaves."""
        leaves = (part for part in self._all if isinstance(part.copy, jax.core.Tracer))
        return {id(part.copy): part.path for part in leaves}


def _has_tracers(value: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
