"""A function's bytecode, in one spelling for all versions of Python."""

import dis
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

_ALIASES = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "DELETE_ATTR": "STORE_ATTR",
    "DELETE_SUBSCR": "STORE_SUBSCR",
}
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
FILLERS = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "KW_NAMES", "NOT_TAKEN")
_STACK_EFFECTS = {
    **dict.fromkeys(["LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF"], (0, 1)),
    **dict.fromkeys(["LOAD_ATTR", "UNARY_NEGATIVE"], (1, 1)),
    **dict.fromkeys(["BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP"], (2, 1)),
    "SET_UPDATE": (1, 0),
    "STORE_SUBSCR": (3, 0),
}
"""How many values each takes and gives, not counting the NULL or `self` that goes with a callee."""


class Op(NamedTuple):
    name: str
    value: Any
    is_jump_target: bool = False
    offset: int = 0
    """That of its first prefix."""


def operations(code: CodeType) -> list[Op]:
    ops, start, is_target = [], None, False
    for each in dis.get_instructions(code):
        start = each.offset if start is None else start
        is_target |= each.is_jump_target
        if each.opname in FILLERS:
            continue
        if each.opname in _FUSED:
            for name, value in zip(_FUSED[each.opname], each.argval, strict=True):
                ops.append(Op(name, value, is_target, start))
        elif each.opname == "BINARY_OP":
            name = "BINARY_SUBSCR" if each.argrepr == "[]" else each.opname
            ops.append(Op(name, each.argrepr, is_target, start))
        else:
            ops.append(Op(_ALIASES.get(each.opname, each.opname), each.argval, is_target, start))
        start, is_target = None, False
    return ops


def _stack_effect(op: Op) -> tuple[int, int] | None:
    if op.name == "CALL":
        return op.value + 1, 1
    if op.name in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET"):
        return op.value, 1
    return _STACK_EFFECTS.get(op.name)


def consumer(ops: Sequence[Op], at: int) -> tuple[int, int] | None:
    """The operation that takes the value which the one `at` gives, and how many lie above it then.

    None if that is hard to tell.
    """
    above = 0
    for index in range(at + 1, len(ops)):
        if (effect := _stack_effect(ops[index])) is None:
            return (index, above) if not above or ops[index].name == "CONTAINS_OP" else None
        if effect[0] > above:
            return index, above
        above += effect[1] - effect[0]
    return None


def call_of(ops: Sequence[Op], at: int) -> int | None:
    """Where the value that the operation `at` gives is called."""
    index, above = consumer(ops, at) or (at, -1)
    return index if ops[index][:2] == ("CALL", above) else None


def callee_name(ops: Sequence[Op], call: int) -> str | None:
    """The global or the method that is called, where no branch lies among the arguments."""
    for at in range(call - 1, max(call - 40, -1), -1):
        if ops[at].name in ("LOAD_GLOBAL", "LOAD_ATTR") and call_of(ops, at) == call:
            name = f".{ops[at].value}" if ops[at].name == "LOAD_ATTR" else ops[at].value
            is_straight = not any(op.is_jump_target for op in ops[at + 1 : call + 1])
            return name if is_straight else None
    return None
