"""A Python bool is a literal. Several of them that keep changing are data, and become inputs."""

from collections.abc import Iterable

from specjit._cache.dispatch.lru import Entry
from specjit._cache.miss.program import Program
from specjit._ground.signatures.signature import Call

_SEVERAL = 3


def changed_arguments(call: Call, cached: Iterable[Entry]) -> set[int]:
    """The dynamics that hold only bools, in which the call differs from one with its tree."""
    signature, found, start = call.signature, set(), 0
    others = [e.signature.leaves for e in cached if e.signature.tree == signature.tree]
    for number, tree in enumerate(signature.tree.children() if others else ()):
        span, start = slice(start, start + tree.num_leaves), start + tree.num_leaves
        is_data = tree.num_leaves >= _SEVERAL and {*map(type, call.leaves[span])} == {bool}
        if is_data and all(each[span] != signature.leaves[span] for each in others):
            found.add(number)
    return found


def decides_on_numbers(program: Program) -> bool:
    """Then each set of bools needs a program anyway, and as literals they have more room."""
    return bool(program.spec.literals or program.spec.prologue.guards)
