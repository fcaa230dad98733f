"""What comes out of a trace: its result, split into arrays and the rest, and what it changed."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple

import jax

from specjit._compiler.shapes import resizing
from specjit._compiler.shapes.resizing import Cut, Trimmed
from specjit._ground.errors import UncompilableError, UnkeyableError
from specjit._ground.facts.facts import Subject
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import trees
from specjit._ground.jax_api.dimension_hooks import source_of
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.objects.literals import is_constant
from specjit._ground.reasons import Reason
from specjit._ground.signatures import variables
from specjit._ground.signatures.signature import MAX_TREE_DEPTH, Call, is_dynamic, is_too_deep
from specjit._ground.signatures.variables import write_back


class UnkeyableReadError(UncompilableError, UnkeyableError):
    """The function reads something in its arguments that has no key."""


class ChangesLiteralsError(UncompilableError):
    def __init__(self, changed: Sequence[Subject]) -> None:
        super().__init__(Reason.CHANGES_LITERALS())
        self.changed = changed


class Untrimmed(NamedTuple):
    """In place of a result whose shapes depend on the call's lengths, which its caller has."""

    arrays: Sequence[Any]
    shapes: tuple[tuple[int, str], ...]
    finish: Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Outputs:
    tree: Any
    constants: tuple[tuple[int, Any], ...]
    """Leaves that are the same on every call, by position."""
    borrowed: tuple[tuple[int, Source | int], ...]
    """Leaves that are the caller's objects, each with its path or its place among the variables."""
    updated: tuple[int, ...]
    """The NNX variables to write back. If any, `tree` is of (result, their values)."""
    cuts: tuple[Cut, ...] = ()
    """Leaves whose lengths the program computes."""
    shapes: tuple[tuple[int, str], ...] = ()
    """The arrays that come out padded, each with its true shape as Python source."""

    def with_shapes_of(self, traced: Any, is_cut: Callable[..., bool]) -> "Outputs":
        shapes = [(at, x.shape) for at, x in enumerate(traced.out_info) if not is_cut(*x.shape)]
        padded = [(at, shape) for at, shape in shapes if any(map(is_symbolic, shape))]
        sources = ((at, f"({', '.join(map(source_of, shape))},)") for at, shape in padded)
        return replace(self, shapes=tuple(sources))

    @property
    def needs_call(self) -> bool:
        return bool(self.borrowed or self.updated)

    def fill(
        self, arrays: Sequence[object], others: Sequence[tuple[int, Any]] | None = None
    ) -> Any:
        leaves, others = list(arrays), self.constants if others is None else others
        if self.cuts:
            leaves, trimmed = resizing.trim(arrays, self.cuts)
            others = sorted([*others, *trimmed], key=lambda pair: pair[0])
        for position, value in others:
            leaves.insert(position, value)
        return self.tree.unflatten(leaves)

    def build(self, arrays: Sequence[object], call: Call) -> tuple[Any, Sequence[Any]]:
        """The result, and the new values of the updated variables."""
        others = None
        if self.borrowed:
            found = [
                (at, call.variables[place] if isinstance(place, int) else place.read(call.roots))
                for at, place in self.borrowed
            ]
            others = sorted([*self.constants, *found], key=lambda pair: pair[0])
        filled = self.fill(arrays, others)
        return filled if self.updated else (filled, ())

    def deliver(self, arrays: Sequence[object], call: Call) -> Any:
        if self.shapes:
            return Untrimmed(arrays, self.shapes, functools.partial(self._deliver, call=call))
        return self._deliver(arrays, call)

    def _deliver(self, arrays: Sequence[object], call: Call) -> Any:
        result, values = self.build(arrays, call)
        if values:
            write_back(map(call.variables.__getitem__, self.updated), values)
        return result


def require_tree(value: object, name: str) -> None:
    """Call this before JAX flattens what the function made: failing costs it stack for good."""
    if is_too_deep(value, name):
        raise UncompilableError(Reason.TOO_DEEP(name=name, limit=MAX_TREE_DEPTH))


def _traceable_ignored(recorder: Recorder) -> dict[int, Source]:
    """By id, the ignored leaves that a result can have got from one place only."""
    held = [(id(leaf.value), path) for leaf, path in recorder.arguments.ignored.values()]
    counts = collections.Counter(number for number, _ in held)
    return {number: path for number, path in held if counts[number] == 1}


def _key_returned_parts(recorder: Recorder, leaves: list[Any]) -> None:
    """An ignored value does matter if the result seems to hold some part of it."""
    returned = set(map(id, leaves))
    hidden = {path: path.read(recorder.roots) for _, path in recorder.arguments.ignored.values()}
    for path, value in (hidden | recorder.facts.ignored_values).items():
        if not returned.isdisjoint(map(id, [value, *jax.tree.leaves(value)])):
            recorder.facts.note(path, "contents", value)


def split(
    result: object,
    updates: dict[int, Any],
    recorder: Recorder,
    variables: Sequence[object],
    mark: Callable[[Any], Any],
) -> tuple[list[Any], Outputs]:
    """`variables` are the copies of the call's NNX variables that the function was given.

    `mark` turns the leaves that must be cut into `Trimmed` ones.
    """
    given: dict[int, Source | int] = {id(variable): at for at, variable in enumerate(variables)}
    whole = (result, list(updates.values())) if updates else result

    given |= _traceable_ignored(recorder)
    leaves, tree = jax.tree.flatten(whole, is_leaf=lambda node: id(node) in given)
    _key_returned_parts(recorder, [leaf for leaf in leaves if id(leaf) not in given])
    arrays, constants, borrowed, trimmed = [], [], [], {}
    for position, leaf in enumerate(map(mark, leaves)):
        if id(leaf) in given:
            borrowed.append((position, given[id(leaf)]))
        elif type(leaf) is Trimmed:
            trimmed[position] = leaf
        elif isinstance(leaf, jax.Ref):
            raise UncompilableError(Reason.RETURNS_REF())
        elif is_symbolic(leaf):
            arrays.append(jax.numpy.asarray(leaf))
        elif is_dynamic(leaf):
            jax.typeof(leaf)  # An int that is too wide must fail here, as the function's doing.
            arrays.append(leaf)
        elif is_constant(leaf):
            constants.append((position, leaf))
        elif place := recorder.facts.path_to(leaf):
            borrowed.append((position, place))
        elif _is_closure_of_constants(leaf):
            constants.append((position, leaf))
        else:
            raise UncompilableError(Reason.RETURNS_OBJECT(type=type(leaf).__name__))
    padded, cuts = resizing.flatten(trimmed)
    recorder.keep((tree, [*(leaf for _, leaf in constants), *(cut.tree for cut in cuts)]), True)
    return arrays + padded, Outputs(tree, tuple(constants), tuple(borrowed), tuple(updates), cuts)


def _is_closure_of_constants(leaf: object) -> bool:
    if isinstance(leaf, functools.partial):
        held = [leaf.func, *leaf.args, *leaf.keywords.values()]
    elif isinstance(leaf, FunctionType):
        held = [leaf.__defaults__, *(cell.cell_contents for cell in leaf.__closure__ or ())]
    else:
        return False
    return all(is_constant(item) or _is_closure_of_constants(item) for item in held)


_CONTAINERS = (dict, list, tuple, collections.OrderedDict, collections.defaultdict)


def _is_object(node: object) -> bool:
    return node is not None and type(node) not in _CONTAINERS and not hasattr(type(node), "_fields")


class _State:
    """A tree's structure and the identity of its leaves."""

    def __init__(self, tree: object, stop_at_variables: bool) -> None:
        is_leaf = variables.is_variable if stop_at_variables else None
        self._leaves, self.structure = trees.flatten(tree, is_leaf)

    def same_as(self, other: "_State") -> bool:
        pairs = zip(self._leaves, other._leaves, strict=False)
        return bool(self.structure == other.structure) and all(a is b for a, b in pairs)


class Mutations:
    """Dicts and lists are copies by convention. A change to any other object must not be lost."""

    def __init__(self, arguments: object) -> None:
        self.variables = variables.flatten(arguments)[2]
        self._values = [_State(variable, False) for variable in self.variables]
        nodes = jax.tree.leaves(arguments, is_leaf=_is_object)
        states = [
            (node, _State(node, True)) for node in nodes if jax.tree_util.is_tree_node(type(node))
        ]
        # An object that flattens to something new each time would always seem changed.
        self._objects = [(node, s) for node, s in states if s.same_as(_State(node, True))]

    def updates(self, donated: Sequence[object]) -> dict[int, Any]:
        """New values by variable. The `donated` ones always get one: their old buffers are gone."""
        require_tree([[node for node, _ in self._objects], donated], "an argument that it changes")
        for node, before in self._objects:
            if not before.same_as(_State(node, True)):
                what = f"a {type(node).__name__} argument in place"
                raise UncompilableError(Reason.CHANGES_TREE(what=what))
        pending = {id(variable) for variable in self.variables}
        gone = set(map(id, variables.flatten(donated)[2]))
        updates = {}
        for position, (variable, before) in enumerate(
            zip(self.variables, self._values, strict=True)
        ):
            after = _State(variable, False)
            if before.structure.node_data() != after.structure.node_data():
                what = f"the metadata of a {type(variable).__name__}"
                raise UncompilableError(Reason.CHANGES_TREE(what=what))
            if id(variable) in pending and (id(variable) in gone or not before.same_as(after)):
                updates[position] = variables.value_of(variable)
            pending.discard(id(variable))
        return updates
