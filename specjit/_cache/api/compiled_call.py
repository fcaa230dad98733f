"""Calls what `lower(...).compile()` returns, with the arguments as the user spells them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from specjit._compiler.trace.trace import ProgramSpec
from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import trees
from specjit._ground.objects.literals import freeze
from specjit._ground.signatures import variables
from specjit._ground.signatures.signature import Call

Arguments = dict[Any, Any]
"""A call's arguments by position or keyword."""


class Marker:
    """Takes a leaf's place, to show where binding puts it."""

    def __init__(self, leaf: object) -> None:
        self.leaf = leaf
        self.position = -1


def is_baked_in(value: object) -> bool:
    return isinstance(value, Marker) and value.position < 0


def split(arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple(value for key, value in arguments.items() if isinstance(key, int))
    return positional, {key: value for key, value in arguments.items() if isinstance(key, str)}


class Spelling(NamedTuple):
    """The arguments that a program was lowered with."""

    given: Arguments
    marked: Arguments
    """Without the statics, and with a `Marker` for each leaf."""
    kept: Arguments
    """The same without the literals: what the program itself takes."""


def other_path(name: str) -> str:
    return f"{name} was lowered for another path than this call takes."


class CompiledCall:
    """Calls the compiled program with all the arguments, all but the statics, or only its own."""

    def __init__(self, name: str, spec: ProgramSpec, call: Call, spelling: Spelling) -> None:
        spelled, marked, kept = spelling
        self._name, self._spec = name, spec
        self._forms = [list(kept), list(marked), list(spelled)]
        self._statics = {key: freeze(spelled[key]) for key in spelled if key not in marked}
        self._literals = {}
        for key, tree in marked.items():
            markers, structure = trees.flatten(tree)
            baked = {i: freeze(m.leaf) for i, m in enumerate(markers) if is_baked_in(m)}
            if baked:
                self._literals[key] = structure, baked
        self._positions = [marker.position for marker in jax.tree.leaves(split(kept))]
        self._numbers = {i: call.leaves[i] for i in self._spec.host.numbers}
        given = variables.flatten(split({key: spelled[key] for key in kept}))[2]
        self._aliases = variables.aliases(given)
        places = {id(variable): place for place, variable in enumerate(given)}
        updated = [call.variables[position] for position in self._spec.outputs.updated]
        if not all(id(variable) in places for variable in updated):
            raise SpecjitError(
                f"{self._name} updates NNX variables that are not in its arguments, which a "
                "lowered program cannot write back. Pass the module as an argument."
            )
        self._updated = [places[id(variable)] for variable in updated]

    def __call__(self, execute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for form in self._forms if self._statics or self._literals else ():
            positions = [key for key in form if isinstance(key, int)]
            if len(positions) == len(args) and kwargs.keys() == {*form} - {*positions}:
                args, kwargs = self._own_arguments(dict(zip(positions, args, strict=True)) | kwargs)
                break
        if self._spec.host.lines:
            leaves = dict(zip(self._positions, jax.tree.leaves((args, kwargs)), strict=False))
            numbers = {i: leaves.get(i, lowered) for i, lowered in self._numbers.items()}
            on_host = {i: jax.device_get(number) for i, number in numbers.items()}
            if not self._spec.host.function()(on_host):  # type: ignore[arg-type]
                raise jax.errors.JaxRuntimeError(other_path(self._name))
        if not self._updated:
            return execute(*args, **kwargs)
        given = variables.flatten((args, kwargs))[2]
        if variables.aliases(given) != self._aliases:
            raise TypeError(f"{self._name} was lowered for variables that are shared differently.")
        result, values = execute(*args, **kwargs)
        variables.write_back((given[place] for place in self._updated), values)
        return result

    def _own_arguments(self, given: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for key, value in given.items():
            if key in self._statics:
                self._require(self._statics[key], value, key)
            elif key in self._literals:
                structure, baked = self._literals[key]
                leaves = structure.flatten_up_to(value)
                for i, expected in baked.items():
                    if leaves[i] is not None:
                        self._require(expected, leaves[i], key)
                own = [None if i in baked else leaf for i, leaf in enumerate(leaves)]
                # Updates must reach the caller's own NNX variables, not copies.
                given[key] = variables.replace(
                    structure.unflatten(own), variables.flatten(value)[2]
                )
        return split({key: given[key] for key in self._forms[0]})

    def _require(self, expected: object, value: object, key: int | str) -> None:
        if freeze(value) != expected:
            raise TypeError(
                f"{self._name} was lowered for another value than {value!r} in its argument "
                f"{key}, and has that value built in. Lower it again."
            )
