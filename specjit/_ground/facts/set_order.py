"""Finds out whether code shows the order of a set, which for strings follows the hash seed."""

import dis
import enum
import functools
from collections.abc import Iterator, Sequence
from types import CodeType

from specjit._ground.objects import kinds
from specjit._ground.python.instructions import Op, call_of, callee_name, consumer, operations

ORDERLESS_METHODS = frozenset(
    {"add", "discard", "remove", "update", "isdisjoint", "issubset", "issuperset"}
)
_TESTS = ("CONTAINS_OP", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNARY_NOT", "POP_", "FORMAT_")
_CONSTRUCTORS = frozenset({"set", "frozenset"})
_ORDERLESS_CALLS = _CONSTRUCTORS | {
    "len",
    "sorted",
    "bool",
    "min",
    "max",
    ".isdisjoint",
    ".issubset",
}
_ITERATING_CALLS = frozenset({"list", "tuple", "enumerate", "zip", "iter", "map", ".fromkeys"})


class Order(enum.IntEnum):
    HIDDEN = enum.auto()
    UNKNOWN = enum.auto()
    """The set goes to other code."""
    SHOWN = enum.auto()


def order_after(ops: Sequence[Op], at: int, variables: frozenset[str] = frozenset()) -> Order:
    """What becomes of the order of the set that the operation `at` gives."""
    if (found := consumer(ops, at)) is None:
        return Order.UNKNOWN
    index, above = found
    name, value = ops[index][:2]
    if name == "CALL":
        callee = callee_name(ops, index)
        if callee in _ITERATING_CALLS:
            return Order.SHOWN
        is_hidden = (value, above) == (1, 0) and callee in _ORDERLESS_CALLS
    elif name == "BINARY_OP":
        if not (is_hidden := value in ("-", "-=") and not above):
            return order_after(ops, index, variables)
    elif name == "STORE_FAST":
        loads = [i for i, op in enumerate(ops) if op[:2] == ("LOAD_FAST", value)]
        later = (order_after(ops, i, variables | {value}) for i in loads if value not in variables)
        return max(later, default=Order.HIDDEN)
    elif name in ("GET_ITER", "LIST_EXTEND", "LOAD_FAST_AND_CLEAR"):  # Or a comprehension.
        return Order.SHOWN
    else:
        is_orderless_method = name == "LOAD_ATTR" and value in ORDERLESS_METHODS
        is_hidden = is_orderless_method or name.startswith((*_TESTS, "SET_UPDATE"))
    return Order.HIDDEN if is_hidden else Order.UNKNOWN


def _orders_of_new_sets(ops: Sequence[Op]) -> Iterator[Order]:
    for at, (name, value, *_) in enumerate(ops):
        is_constant = name == "LOAD_CONST" and type(value) is frozenset
        if name == "BUILD_SET" or (is_constant and not kinds.NUMBERS.issuperset(map(type, value))):
            yield order_after(ops, at)
        elif name == "LOAD_GLOBAL" and value in _CONSTRUCTORS:
            if (call := call_of(ops, at)) is None:
                yield Order.HIDDEN if "isinstance" in (op.value for op in ops) else Order.UNKNOWN
            elif ops[at + 1][:2] != ("LOAD_GLOBAL", "range"):
                yield order_after(ops, call)
        elif name == "LOAD_ATTR" and value == "keys" and (call := call_of(ops, at)):
            user = consumer(ops, call)
            if user and ops[user[0]].name == "BINARY_OP":
                yield order_after(ops, user[0])


@functools.lru_cache(maxsize=4096)
def order_in(code: CodeType) -> Order:
    """Of the sets that the code itself makes."""
    may_make_one = (
        dis.opmap["BUILD_SET"] in code.co_code[::2]
        or not (_CONSTRUCTORS | {"keys"}).isdisjoint(code.co_names)
        or frozenset in map(type, code.co_consts)
    )
    return max(_orders_of_new_sets(operations(code) if may_make_one else []), default=Order.HIDDEN)
