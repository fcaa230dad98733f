"""Reads what a code object assigns, to tell a count from a setting that is filled in."""

import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from specjit._ground.python.bytecode import Op, operations

_OPERANDS = {"STORE_ATTR": 1, "STORE_SUBSCR": 2}
COMPUTED = object()
"""In place of a key that is no constant."""


class Assignment(NamedTuple):
    key: object
    """The name that is assigned, or an item's key."""
    holder: object
    """The last name in the expression for an item's container, unless that is a local variable."""
    is_tally: bool
    """Whether it adds to the old value, as in `n += 1` or `d[k] = d.get(k) + 1`.
    Not if the old one also decides whether, or by how much, as when a size is rounded up."""
    is_augmented: bool
    may_start_tally: bool
    """Whether the value is 0 or 1."""


def _last_operand(ops: list[Op]) -> Op | None:
    """Takes a variable and its attributes off the end, and gives the last of those loads."""
    last = ops[-1] if ops else None
    while ops and ops[-1].name == "LOAD_ATTR":
        ops.pop()
    return last if ops and ops.pop().name.startswith("LOAD_") else None


def _assignment(ops: list[Op], store: Op, tested: list[Any], through: list[Any]) -> Assignment:
    """`tested` is what earlier conditions read, and `through` what its local variables got.

    It takes the target off `ops`, and leaves the value.
    """
    is_item, names, values = store.name == "STORE_SUBSCR", [op.name for op in ops], _loaded(ops)
    is_augmented = names[-1:] == ["BINARY_OP"] and ops[-1].value.endswith("=")
    adds_in_place = is_augmented and _adds(ops)
    if is_augmented and "COPY" in names:
        del ops[names.index("COPY") :]
    key = _last_operand(ops) if is_item else store
    holder = _last_operand(ops) if key and store.name in _OPERANDS else store
    read = _loaded(ops) + through if _adds(ops) else []
    name = key.value if key and (key is store or key.name == "LOAD_CONST") else COMPUTED
    decides = name in tested or (is_augmented and (values + through).count(name) > 1)
    return Assignment(
        name,
        holder.value if is_item and key and holder and holder.name != "LOAD_FAST" else None,
        not decides and (adds_in_place or all(op and op.value in read for op in (key, holder))),
        is_augmented,
        [op[:2] for op in ops] in ([("LOAD_CONST", 0)], [("LOAD_CONST", 1)]),
    )


def _adds(ops: list[Op]) -> bool:
    return bool(ops) and ops[-1].name == "BINARY_OP" and ops[-1].value in ("+", "-", "+=", "-=")


def _tested(condition: list[Op], jump: Op) -> list[Any]:
    """Asking only whether something is there yet is how a tally starts."""
    names = {op.name for op in condition}
    if names & {"COMPARE_OP", "BINARY_OP"}:
        return _loaded(condition)
    is_for_none = "NONE" in jump.name or "IS_OP" in names
    return [] if is_for_none else _loaded([op for op in condition if op.name != "LOAD_CONST"])


def _appends(statement: list[Op], tested: list[Any]) -> Iterator[Assignment]:
    """`items.append(x)` counts as `items += [x]`."""
    for holder, method in itertools.pairwise(statement):
        if method.name == "LOAD_ATTR" and method.value in ("append", "extend"):
            decides = holder.value in tested or _loaded(statement).count(holder.value) > 1
            yield Assignment(holder.value, None, not decides, True, False)


def _loaded(ops: list[Op]) -> list[Any]:
    return [op.value for op in ops if op.name.startswith("LOAD_")]


@functools.lru_cache(maxsize=1024)
def assignments_in(code: CodeType) -> tuple[Assignment, ...]:
    """All but those to local variables."""
    found, statement, tested, local = [], list[Op](), list[Any](), dict[Any, list[Any]]()
    values: list[Op] = []
    for op in (op for op in operations(code) if op.name != "SWAP"):
        if op.name == "BINARY_SUBSCR" and statement and statement[-1].name == "LOAD_CONST":
            op = statement.pop()._replace(name="LOAD_ATTR")
        if not op.name.startswith(("STORE_", "POP_")):
            statement.append(op)
            continue
        variables = (each.value for each in statement if each.name == "LOAD_FAST")
        through = [name for variable in variables for name in local.get(variable, ())]
        if op.name == "STORE_FAST":
            values = statement or values  # Unpacking gives each variable a part of one value.
            local[op.value] = _loaded(values) + through
        elif op.name.startswith("STORE_"):
            # In `a, b = a + 1, b + 1`, both values come before the first store.
            is_parallel = len(statement) == _OPERANDS.get(op.name, 0)
            values = values + statement if is_parallel else statement
            found.append(_assignment(values, op, tested, through))
        elif "JUMP" in op.name and (asked := _tested(statement, op)):
            tested += asked + through
        elif op.name == "POP_TOP":
            found += _appends(statement, tested)
        statement, values = [], values if op.name.startswith("STORE_") else []
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def constant_keys(code: CodeType) -> list[object]:
    """Those in `d[key]` and in `d.get(key)`, or any other method's."""
    ops = operations(code)
    return [
        op.value
        for before, op, after in zip(ops, ops[1:], ops[2:], strict=False)
        if op.name == "LOAD_CONST" and (before.name == "LOAD_ATTR" or after.name == "BINARY_SUBSCR")
    ]
