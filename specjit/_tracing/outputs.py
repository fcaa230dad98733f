"""Splits a traced result into arrays and the rest, and puts later results back together."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax

from specjit._errors import SpecjitError
from specjit._keys.literals import Snapshot, is_constant
from specjit._keys.signature import Call, is_dynamic
from specjit._keys.variables import write_back

_VARIABLES = -1


class UncompilableError(SpecjitError):
    """The function traces, but a compiled program would not do all that it does."""


def _objects_by_owner(call: Call) -> Callable[[int], Sequence[Any]]:
    literals = call.literals()

    @functools.cache
    def objects(owner: int) -> Sequence[Any]:
        return call.variables if owner == _VARIABLES else Snapshot([("", literals[owner])]).objects

    return objects


@dataclass(frozen=True)
class Outputs:
    tree: Any
    constants: tuple[tuple[int, Any], ...]
    """Leaves that are the same on every call, by position."""
    borrowed: tuple[tuple[int, tuple[int, int]], ...]
    """Leaves that are objects in the arguments: the literal, then the place in its walk."""
    updated: tuple[int, ...]
    """The NNX variables to write back. If any, `tree` is of (result, their values)."""

    @property
    def needs_call(self) -> bool:
        return bool(self.borrowed or self.updated)

    def fill(self, arrays: Sequence[Any], others: Sequence[tuple[int, Any]] | None = None) -> Any:
        leaves = list(arrays)
        for position, value in self.constants if others is None else others:
            leaves.insert(position, value)
        return self.tree.unflatten(leaves)

    def build(self, arrays: Sequence[Any], call: Call) -> tuple[Any, Sequence[Any]]:
        """The result, and the new values of the updated variables."""
        others = None
        if self.borrowed:
            objects = _objects_by_owner(call)
            found = [(at, objects(owner)[place]) for at, (owner, place) in self.borrowed]
            others = sorted([*self.constants, *found], key=lambda pair: pair[0])
        filled = self.fill(arrays, others)
        return filled if self.updated else (filled, ())

    def deliver(self, arrays: Sequence[Any], call: Call) -> Any:
        result, values = self.build(arrays, call)
        if values:
            write_back(map(call.variables.__getitem__, self.updated), values)
        return result


def split(
    result: Any, updates: dict[int, Any], call: Call, variables: Sequence[Any]
) -> tuple[list[Any], Outputs]:
    """`variables` are the copies of the call's NNX variables that the function was given."""
    given = {id(variable): position for position, variable in enumerate(variables)}
    whole = (result, list(updates.values())) if updates else result
    leaves, tree = jax.tree.flatten(whole, is_leaf=lambda node: id(node) in given)
    arrays, constants, borrowed = [], [], []
    places = functools.cache(functools.partial(_places_in_literals, call))
    for position, leaf in enumerate(leaves):
        if id(leaf) in given:
            borrowed.append((position, (_VARIABLES, given[id(leaf)])))
        elif isinstance(leaf, jax.Ref):
            raise UncompilableError("it returns a jax.Ref, which a program cannot")
        elif is_dynamic(leaf):
            jax.typeof(leaf)  # An int that is too wide must fail here, as the function's doing.
            arrays.append(leaf)
        elif is_constant(leaf):
            constants.append((position, leaf))
        elif place := places().get(id(leaf)):
            borrowed.append((position, place))
        elif _is_closure_of_constants(leaf):
            constants.append((position, leaf))
        else:
            raise UncompilableError(
                f"it returns a {type(leaf).__name__}, which is neither a pytree nor immutable"
            )
    return arrays, Outputs(tree, tuple(constants), tuple(borrowed), tuple(updates))


def _places_in_literals(call: Call) -> dict[int, tuple[int, int] | None]:
    """By each object's id, its literal and its place there."""
    places: dict[int, tuple[int, int] | None] = {}
    objects = _objects_by_owner(call)
    for owner in range(len(call.literals())):
        for place, value in enumerate(objects(owner)):
            # Found in two, it is unclear which one a later call with two equal objects should get.
            places[id(value)] = None if id(value) in places else (owner, place)
    return places


def _is_closure_of_constants(leaf: Any) -> bool:
    if isinstance(leaf, functools.partial):
        held = [leaf.func, *leaf.args, *leaf.keywords.values()]
    elif isinstance(leaf, FunctionType):
        held = [leaf.__defaults__, *(cell.cell_contents for cell in leaf.__closure__ or ())]
    else:
        return False
    return all(is_constant(item) or _is_closure_of_constants(item) for item in held)
