"""Finds the uses of `type` that could tell a symbolic length from the number that it stands for.

No hook hears `type(n)`. So each use in the code that ran is suspect, unless it is known to be safe.
"""

import builtins
import dis
import functools
from collections.abc import Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from specjit._ground.python.instructions import FILLERS

# These call `type` to find their own classes and containers, to raise, or after an `isinstance`.
_SAFE_PACKAGES = frozenset(
    {"equinox", "flax", "numpy", "opt_einsum", "optax", "typing_extensions", "wadler_lindig"}
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")

Ops = Sequence[dis.Instruction]


class _Use(NamedTuple):
    line: int
    rivals: list[list[str]]
    """The dotted names that the result is compared with, if that is all that is done with it."""


def line_of_type_call(code: CodeType, namespace: Mapping[str, Any]) -> int | None:
    """The first line on which the answer might be another for a length."""
    if "type" not in code.co_names or "type" in namespace:
        return None
    if str(namespace.get("__name__")).partition(".")[0] in _SAFE_PACKAGES:
        return None
    for line, rivals in _uses(code):
        if not (rivals and all(_is_other_class(name, namespace) for name in rivals)):
            return line
    return None


def _is_other_class(name: Sequence[str], namespace: Mapping[str, Any]) -> bool:
    """Whether a comparison with it fails for a number and for its symbol alike."""
    value = namespace.get(name[0], vars(builtins).get(name[0]))
    for part in name[1:]:
        value = vars(value).get(part) if isinstance(value, ModuleType | type) else None
    return isinstance(value, type) and value not in (int, float)


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> list[_Use]:
    ops = [each for each in dis.get_instructions(code) if each.opname not in FILLERS]
    return [
        _Use(_start(op)[0] or code.co_firstlineno, _rivals(ops, at))
        for at, op in enumerate(ops)
        if (op.opname, op.argval) == ("LOAD_GLOBAL", "type")
        and not any(is_safe(ops, at) for is_safe in _SAFE_USES)
    ]


def _start(op: dis.Instruction) -> tuple[int | None, int | None]:
    return (op.positions.lineno, op.positions.col_offset) if op.positions else (None, None)


def _end_of_name(ops: Ops, at: int) -> int:
    """Where the instructions that load `a.b.c` end, given the one that loads `a`."""
    at += 1
    while ops[at].opname in _ATTRIBUTE_LOADS:
        at += 1
    return at


def _end_of_call(ops: Ops, at: int) -> int | None:
    """Where `type(a.b.c)` ends. None for any other use."""
    if not ops[at + 1].opname.startswith("LOAD_"):
        return None
    end = _end_of_name(ops, at + 1)
    return end + 1 if (ops[end].opname, ops[end].arg) == ("CALL", 1) else None


def _rivals(ops: Ops, at: int) -> list[list[str]]:
    """The names on the right of `type(x) is A` or of `type(x) in (A, b.C)`."""
    names, end = [], _end_of_call(ops, at)
    while end and ops[end].opname == "LOAD_GLOBAL":
        start, end = end, _end_of_name(ops, end)
        names.append([op.argval for op in ops[start:end]])
    if not end:
        return []
    if ops[end].opname in ("BUILD_TUPLE", "BUILD_SET") and ops[end].arg == len(names):
        return names if ops[end + 1].opname == "CONTAINS_OP" else []
    return names if len(names) == 1 and ops[end].opname in ("IS_OP", "COMPARE_OP") else []


def _is_of_receiver(ops: Ops, at: int) -> bool:
    """`type(self)`."""
    return _end_of_call(ops, at) == at + 3 and ops[at + 1].argval in ("self", "cls")


def _is_not_called(ops: Ops, at: int) -> bool:
    """`isinstance(x, type)`, `x is type` and `type.__call__`."""
    after = ops[at + 1]
    if (after.opname, after.arg) == ("CALL", 2):
        return at > 1 and ops[at - 2].argval in ("isinstance", "issubclass")
    return after.opname in ("IS_OP", *_ATTRIBUTE_LOADS)


def _is_constructor(ops: Ops, at: int) -> bool:
    """`type(x)(...)`, which raises for a symbol."""
    end, start = _end_of_call(ops, at), _start(ops[at])
    if not end or None in start or ops[end].opname in _ATTRIBUTE_LOADS:
        return False
    return any(op.opname.startswith("CALL") and _start(op) == start for op in ops[end:])


def _is_for_an_error(ops: Ops, at: int) -> bool:
    """Whether the code raises before it next jumps or returns."""
    names = (op.opname for op in ops[at:])
    exits = (name for name in names if "JUMP" in name or name.startswith(("RAISE", "RET", "YIELD")))
    return next(exits, "") == "RAISE_VARARGS"


_SAFE_USES = _is_of_receiver, _is_not_called, _is_constructor, _is_for_an_error
