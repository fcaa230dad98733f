"""Finds the uses of `type` that could tell a symbolic length from the number that it stands for.

No hook hears `type(n)`. So each use in the code that ran is suspect, unless it is known to be safe.
"""

import builtins
import functools
from collections.abc import Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from specjit._ground.integrations import for_module
from specjit._ground.python.bytecode import Op, operations

# These call `type` to find their own classes and containers, to raise, or after an `isinstance`.
_SAFE_PACKAGES = "numpy", "opt_einsum", "typing_extensions"
Ops = Sequence[Op]


class _Use(NamedTuple):
    line: int
    compared_with: list[list[str]]
    """The dotted names that the result is compared with, if that is all that is done with it."""


def line_of_type_call(code: CodeType, namespace: Mapping[str, Any]) -> int | None:
    """The first line on which the answer might be another for a length."""
    if "type" not in code.co_names or "type" in namespace:
        return None
    module = str(namespace.get("__name__"))
    if module.partition(".")[0] in _SAFE_PACKAGES or for_module(module).tests_types_safely:
        return None
    for line, names in _uses(code):
        if not (names and all(_is_other_class(name, namespace) for name in names)):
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
    ops, positions = operations(code), list(code.co_positions())
    # An operation's prefixes lie elsewhere in the source, so take the end of its bytecode.
    ends = [*(op.offset // 2 for op in ops[1:]), len(positions)]
    starts = [positions[end - 1][::2] for end in ends]
    return [
        _Use(starts[at][0] or code.co_firstlineno, _compared_with(ops, at))
        for at, op in enumerate(ops)
        if op[:2] == ("LOAD_GLOBAL", "type")
        and not _is_constructor(ops, at, starts)
        and not (_is_of_receiver(ops, at) or _is_not_called(ops, at) or _is_for_an_error(ops, at))
    ]


def _end_of_name(ops: Ops, at: int) -> int:
    """Where the instructions that load `a.b.c` end, given the one that loads `a`."""
    at += 1
    while ops[at].name == "LOAD_ATTR":
        at += 1
    return at


def _end_of_call(ops: Ops, at: int) -> int | None:
    """Where `type(a.b.c)` ends. None for any other use."""
    if not ops[at + 1].name.startswith("LOAD_"):
        return None
    end = _end_of_name(ops, at + 1)
    return end + 1 if ops[end][:2] == ("CALL", 1) else None


def _compared_with(ops: Ops, at: int) -> list[list[str]]:
    """The names on the right of `type(x) is A` or of `type(x) in (A, b.C)`."""
    names, end = [], _end_of_call(ops, at)
    while end and ops[end].name == "LOAD_GLOBAL":
        start, end = end, _end_of_name(ops, end)
        names.append([op.value for op in ops[start:end]])
    if not end:
        return []
    if ops[end].name in ("BUILD_TUPLE", "BUILD_SET") and ops[end].value == len(names):
        return names if ops[end + 1].name == "CONTAINS_OP" else []
    return names if len(names) == 1 and ops[end].name in ("IS_OP", "COMPARE_OP") else []


def _is_of_receiver(ops: Ops, at: int) -> bool:
    """`type(self)`."""
    return _end_of_call(ops, at) == at + 3 and ops[at + 1].value in ("self", "cls")


def _is_not_called(ops: Ops, at: int) -> bool:
    """`isinstance(x, type)`, `x is type` and `type.__call__`."""
    after = ops[at + 1]
    if after[:2] == ("CALL", 2):
        return at > 1 and ops[at - 2].value in ("isinstance", "issubclass")
    return after.name in ("IS_OP", "LOAD_ATTR")


def _is_constructor(ops: Ops, at: int, starts: Sequence[tuple[int | None, ...]]) -> bool:
    """`type(x)(...)`, which raises for a symbol."""
    end, start = _end_of_call(ops, at), starts[at]
    if not end or None in start or ops[end].name == "LOAD_ATTR":
        return False
    return any(ops[i].name.startswith("CALL") and starts[i] == start for i in range(end, len(ops)))


def _is_for_an_error(ops: Ops, at: int) -> bool:
    """Whether the code raises before it next jumps or returns."""
    names = (op.name for op in ops[at:])
    exits = (name for name in names if "JUMP" in name or name.startswith(("RAISE", "RET", "YIELD")))
    return next(exits, "") == "RAISE_VARARGS"
