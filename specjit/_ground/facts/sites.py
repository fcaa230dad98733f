"""Finds the instructions that read from outside a function, and what is done with each value."""

import dis
import enum
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple

from specjit._ground.facts.hazards import BYPASSES
from specjit._ground.facts.sources import Source, is_plain_key
from specjit._ground.objects import kinds
from specjit._ground.python.bytecode import Import, Op, call_of, callee_name, consumer, operations
from specjit._ground.reasons import Cause

# ---- Whether code shows the order of a set, which for strings follows the hash seed ----

_ORDERLESS_METHODS = frozenset(
    {"add", "discard", "remove", "update", "isdisjoint", "issubset", "issuperset"}
)
_TESTS = ("CONTAINS_OP", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNARY_NOT", "POP_", "FORMAT_")
_CONSTRUCTORS = frozenset({"set", "frozenset"})
_HIDING_CALLS = {*_CONSTRUCTORS, "len", "sorted", "bool", "min", "max", ".isdisjoint", ".issubset"}
_SHOWING_CALLS = frozenset({"list", "tuple", "enumerate", "zip", "iter", "map", ".fromkeys"})


class Order(enum.IntEnum):
    HIDDEN = enum.auto()
    UNKNOWN = enum.auto()
    """The set goes to other code."""
    SHOWN = enum.auto()


def _order_after(ops: Sequence[Op], at: int, variables: frozenset[str] = frozenset()) -> Order:
    """What becomes of the order of the set that the operation `at` gives."""
    if (found := consumer(ops, at)) is None:
        return Order.UNKNOWN
    index, above = found
    name, value = ops[index][:2]
    if name == "CALL":
        callee = callee_name(ops, index)
        if callee in _SHOWING_CALLS:
            return Order.SHOWN
        is_hidden = (value, above) == (1, 0) and callee in _HIDING_CALLS
    elif name == "BINARY_OP":
        if not (is_hidden := value in ("-", "-=") and not above):
            return _order_after(ops, index, variables)
    elif name == "STORE_FAST":
        loads = [i for i, op in enumerate(ops) if op[:2] == ("LOAD_FAST", value)]
        later = (_order_after(ops, i, variables | {value}) for i in loads if value not in variables)
        return max(later, default=Order.HIDDEN)
    elif name in ("GET_ITER", "LIST_EXTEND", "LOAD_FAST_AND_CLEAR"):  # Or a comprehension.
        return Order.SHOWN
    else:
        is_orderless_method = name == "LOAD_ATTR" and value in _ORDERLESS_METHODS
        is_hidden = is_orderless_method or name.startswith((*_TESTS, "SET_UPDATE"))
    return Order.HIDDEN if is_hidden else Order.UNKNOWN


def _orders_of_new_sets(ops: Sequence[Op]) -> Iterator[Order]:
    for at, (name, value, *_) in enumerate(ops):
        is_constant = name == "LOAD_CONST" and type(value) is frozenset
        if name == "BUILD_SET" or (is_constant and not kinds.NUMBERS.issuperset(map(type, value))):
            yield _order_after(ops, at)
        elif name == "LOAD_GLOBAL" and value in _CONSTRUCTORS:
            if (call := call_of(ops, at)) is None:
                yield Order.HIDDEN if "isinstance" in (op.value for op in ops) else Order.UNKNOWN
            elif ops[at + 1][:2] != ("LOAD_GLOBAL", "range"):
                yield _order_after(ops, call)
        elif name == "LOAD_ATTR" and value == "keys" and (call := call_of(ops, at)):
            user = consumer(ops, call)
            if user and ops[user[0]].name == "BINARY_OP":
                yield _order_after(ops, user[0])


@functools.lru_cache(maxsize=4096)
def order_in(code: CodeType) -> Order:
    """Of the sets that the code itself makes."""
    may_make_one = (
        dis.opmap["BUILD_SET"] in code.co_code[::2]
        or not (_CONSTRUCTORS | {"keys"}).isdisjoint(code.co_names)
        or frozenset in map(type, code.co_consts)
    )
    return max(_orders_of_new_sets(operations(code) if may_make_one else []), default=Order.HIDDEN)


# ---- Sites ----

_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"], "global"),
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "global"),
    **dict.fromkeys(["LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"], "cell"),
    **dict.fromkeys(["STORE_DEREF", "DELETE_DEREF"], "cell"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_SUPER_ATTR", "STORE_ATTR"], "attribute"),
}
_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")
_GET = "LOAD_ATTR", "get"
_STORES = "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR"
_BOUNDS = (int, type(None))
_CONTAINERS = "dict", "list", "tuple", "set", "str"


class Use(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    """The end of the chain is assigned or deleted."""
    UPDATE = enum.auto()
    """It is assigned what is computed from its old value, which goes nowhere else: `n += 1`."""
    APPEND = enum.auto()
    LENGTH = enum.auto()
    MEMBERSHIP = enum.auto()
    """If it is a set or a dict, its order does not show."""
    TYPE_TEST = enum.auto()
    """It is what `isinstance` or `issubclass` compares with."""
    MARK = enum.auto()
    """It is called, and the result tags the frame, in a variable named like `__tracebackhide__`."""


class Chain(NamedTuple):
    """What is done at once with a value, which therefore goes nowhere else."""

    steps: tuple[tuple[str, Any], ...] = ()
    """Each is ("attribute", name) or ("item", constant) or ("slice", bounds)."""
    use: Use = Use.READ


NO_CHAIN = Chain()


class Site(NamedTuple):
    kind: str
    """One of "global", "cell", "attribute", "import" and "probe"."""
    name: Any
    chain: Chain = NO_CHAIN


Operand = tuple[tuple[str, Any], ...]
"""The operations that load a variable and parts of it. `ANYTHING` if there are others."""
ANYTHING: Operand = (("", None),)


TRIP = "for"


class Probe(NamedTuple):
    """`type(x)`, `x is y` or a trip of a `for`. No hook hears of it, so it reports each time."""

    question: str
    operands: tuple[Operand, ...]


def _operand_before(ops: list[Op], end: int) -> Operand:
    start = end - 1
    while ops[start].name == "LOAD_ATTR" or (
        ops[start].name == "BINARY_SUBSCR" and ops[start - 1].name in _SIMPLE_LOADS
    ):
        start -= 1 if ops[start].name == "LOAD_ATTR" else 2
    is_straight = not any(op.is_jump_target for op in ops[start + 1 : end + 1])
    is_simple = ops[start].name in _SIMPLE_LOADS and is_straight
    return tuple(op[:2] for op in ops[start:end]) if is_simple else ANYTHING


def _operands_of_is(ops: list[Op], at: int) -> tuple[Operand, ...]:
    right = _operand_before(ops, at)
    if right == (("LOAD_CONST", None),):
        return ()
    return ANYTHING if right is ANYTHING else _operand_before(ops, at - len(right)), right


def _is_compared_with_containers(ops: list[Op], call: int) -> bool:
    """Then a stand-in gets the answer that its value would, as in `type(x) in (list, tuple)`."""
    index, above = consumer(ops, call) or (call, 0)
    between = (op for op in ops[call + 1 : index] if op.name != "BUILD_TUPLE")
    is_test = above == 1 and ops[index].name in ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
    return is_test and all(op.name == "LOAD_GLOBAL" and op.value in _CONTAINERS for op in between)


def _argument_of_type(ops: list[Op], at: int) -> Operand | None:
    """None where `type` is not applied to anything, as in `isinstance(x, type)`."""
    if (call := call_of(ops, at)) is None:
        is_class = ops[at + 1].name in ("IS_OP", "LOAD_ATTR") or ops[at + 1][:2] == ("CALL", 2)
        return None if is_class else ANYTHING
    if _is_compared_with_containers(ops, call):
        return None
    operand = _operand_before(ops, call)
    return None if ops[call].value != 1 else operand if at + len(operand) + 1 == call else ANYTHING


def _chain(ops: list[Op], start: int) -> Chain:
    """What follows the load at `start`."""
    steps: list[tuple[str, Any]] = []
    at = start + 1
    while True:
        match [op[:2] for op in ops[at : at + 5]]:
            case [("LOAD_ATTR", "append" | "extend"), *_] if ops[at + 1].name != "LOAD_ATTR":
                return Chain(tuple(steps), Use.APPEND)
            case [("LOAD_ATTR", "get"), ("LOAD_CONST", key), ("CALL", 1), *_] if is_plain_key(key):
                return Chain((*steps, ("get", key)))
            case [("LOAD_ATTR", "get"), ("LOAD_CONST", key), (load, _), ("CALL", 2), *_] if (
                is_plain_key(key) and load in _SIMPLE_LOADS
            ):
                return Chain((*steps, ("get", key)))
            case [("LOAD_ATTR", name), *_]:
                steps.append(("attribute", name))
                at += 1
            case [("STORE_ATTR", name), *_]:
                return Chain((*steps, ("attribute", name)), Use.WRITE)
            case [("COPY", 1), ("LOAD_ATTR", name), *_]:
                return Chain((*steps, ("attribute", name)), Use.UPDATE)
            case [("LOAD_CONST", key), ("BINARY_SUBSCR", _), *_] if is_plain_key(key):
                steps.append(("item", key))
                at += 2
            case (
                [("LOAD_CONST", low), ("LOAD_CONST", high), ("BINARY_SLICE", _), *_]
                | [
                    ("LOAD_CONST", low),
                    ("LOAD_CONST", high),
                    ("BUILD_SLICE", 2),
                    ("BINARY_SUBSCR", _),
                    *_,
                ]
                | [("LOAD_CONST", slice(start=low, stop=high, step=None)), ("BINARY_SUBSCR", _), *_]
            ) if type(low) in _BOUNDS and type(high) in _BOUNDS:
                return Chain((*steps, ("slice", (low, high))))
            case [("LOAD_CONST", key), ("STORE_SUBSCR", _), *_] if is_plain_key(key):
                return Chain((*steps, ("item", key)), Use.WRITE)
            case [("LOAD_CONST", key), ("COPY", 2), ("COPY", 2), *_] if is_plain_key(key):
                return Chain((*steps, ("item", key)), Use.UPDATE)
            case _ if _has_item_assigned(ops, at - 1):
                return Chain((*steps, ("attribute", "__setitem__")))
            case [("LOAD_CONST", _), ("CALL", 1), ("STORE_FAST", name), *_] if name[-2:] == "__":
                return Chain(tuple(steps), Use.MARK)
            case [("CALL", 1), *_] if _op_before(ops, start, at)[:2] == ("LOAD_GLOBAL", "len"):
                return Chain(tuple(steps), Use.LENGTH)
            case [("CONTAINS_OP", _), *_] if _is_constant_key(op := _op_before(ops, start, at)):
                return Chain((*steps, ("get", op.value)), Use.MEMBERSHIP)
            case _:
                return _last_use(ops, at - 1, steps)


def _has_item_assigned(ops: list[Op], at: int) -> bool:
    index, above = consumer(ops, at) or (at, 0)
    return above == 1 and ops[index][:2] in (("STORE_SUBSCR", None), ("COPY", 2))


def _is_updated(ops: list[Op], start: int) -> bool:
    """Whether what is loaded goes only into arithmetic, whose result is stored in its place."""
    at = end = start
    while found := consumer(ops, at):
        op, is_first = ops[found[0]], at == end
        is_lookup = op.name == "BINARY_SUBSCR" or (op.name == "CALL" and ops[at][:2] == _GET)
        if is_first and (op.name == "LOAD_ATTR" or (is_lookup and found[1] > 0)):
            end = found[0]
        elif op.name != "BINARY_OP":
            break
        at = found[0]
    store = next((i for i in range(at, len(ops)) if ops[i].name.startswith(("STORE", "POP"))), at)
    target = ops[at + 1 : store + 1]
    if at == end or not target or target[-1].name not in _STORES:
        return False
    if target[0].name == "SWAP":
        return ops[start - 1].name == "COPY"
    loads = [op for op in ops[start : end + 1] if op.name[:4] == "LOAD" and op[:2] != _GET]
    place = [op.value for op in target if op.name.startswith(("LOAD", "STORE_"))]
    place = place[:-1] if target[-1].name == "STORE_SUBSCR" else place
    has_default = ops[end][:2] == ("CALL", 2)
    own = [op.value for op in loads[: -1 if has_default else None]]
    return place[-len(own) :] == own


def _last_use(ops: list[Op], at: int, steps: list[tuple[str, Any]]) -> Chain:
    is_method = ops[at].name == "LOAD_ATTR" and ops[at].value in _ORDERLESS_METHODS
    index, above = consumer(ops, at) or (at, 0)
    is_looked_up = (ops[index].name.endswith("_SUBSCR") and above == 1) or ops[at][:2] == _GET
    if is_method or is_looked_up or _order_after(ops, at) is Order.HIDDEN:
        return Chain(tuple(steps), Use.MEMBERSHIP)
    while (found := consumer(ops, at)) and ops[found[0]].name in ("BUILD_TUPLE", "BINARY_OP"):
        at = found[0]
    is_last_of_two = found and (ops[found[0]][:2], found[1]) == (("CALL", 2), 0)
    if found and is_last_of_two and callee_name(ops, found[0]) in ("isinstance", "issubclass"):
        return Chain(tuple(steps), Use.TYPE_TEST)
    return Chain(tuple(steps))


def _is_constant_key(op: Op) -> bool:
    return op.name == "LOAD_CONST" and is_plain_key(op.value)


def _op_before(ops: list[Op], start: int, end: int) -> Op:
    """The instruction before the expression that ends at `end`, if nothing jumps past it."""
    while start and ops[start].name == "LOAD_ATTR":
        start -= 1
    is_variable = ops[start].name in _SIMPLE_LOADS and type(ops[start].value) is str
    is_straight = not any(op.is_jump_target for op in ops[start : end + 1])
    return ops[start - 1] if start and is_variable and is_straight else Op("", None)


@functools.lru_cache(maxsize=4096)
def sites_of(code: CodeType) -> dict[int, Site]:
    """By offset. A site has all those from its prefixes to the end of its inline cache."""
    ops, sites = operations(code), {}
    for i, op in enumerate(ops):
        if i > 2 and ops[i - 1].name == "IMPORT_NAME":  # By now, the module is there.
            level, members, module = (earlier.value for earlier in ops[i - 3 : i])
            site = Site("import", Import(module, level, members or ()))
        elif op.name in _KINDS:
            chain = _chain(ops, i) if op.name.startswith("LOAD") else Chain((), Use.WRITE)
            if chain.use in (Use.READ, Use.MEMBERSHIP) and _is_updated(ops, i):
                chain = chain._replace(use=Use.UPDATE)
            site = Site(_KINDS[op.name], op.value, chain)
            if op[:2] == ("LOAD_GLOBAL", "type") and (operand := _argument_of_type(ops, i)):
                site = Site("probe", Probe("type", (operand,)))
        elif op.name == "IS_OP" and (operands := _operands_of_is(ops, i)):
            site = Site("probe", Probe("is", operands))
        elif op.name == "FOR_ITER":
            items = _operand_before(ops, i - 1) if ops[i - 1].name == "GET_ITER" else ANYTHING
            site = Site("probe", Probe(f"{TRIP} {op.offset}", (items,)))
        else:
            continue
        end = next(later.offset for later in ops[i + 1 : i + 3] if later.offset > op.offset)
        sites.update(dict.fromkeys(range(op.offset, end, 2), site))
    return sites


@functools.lru_cache(maxsize=4096)
def distinct_sites(code: CodeType) -> tuple[Site, ...]:
    return tuple(dict.fromkeys(sites_of(code).values()))


@functools.lru_cache(maxsize=4096)
def bypassed_names(code: CodeType) -> frozenset[str]:
    """The attributes that `code` may read through `object`, where no hook hears of it."""
    ops, names = operations(code), set()
    attributes = (i for i, op in enumerate(ops) if _KINDS.get(op.name) == "attribute")
    for at in (i for i in attributes if ops[i].value in BYPASSES):
        is_lookup = ops[at][:2] == ("LOAD_ATTR", "__getattribute__")
        match [op[:2] for op in ops[at + 1 : at + 4]]:
            case [("LOAD_FAST", _), ("LOAD_CONST", name), ("CALL", 2)] if is_lookup:
                names.add(name)
            case _:
                names.add("__dict__")
    return frozenset(names)


def outer_variables(code: CodeType) -> dict[int, tuple[CodeType, frozenset[str]]]:
    """By id, `code` and all written inside it, each with the free variables of `code` it sees."""
    found, pending = {}, [(code, frozenset(code.co_freevars))]
    while pending:
        inner, visible = pending.pop()
        found[id(inner)] = inner, visible
        nested = (constant for constant in inner.co_consts if type(constant) is CodeType)
        pending += [(each, visible.intersection(each.co_freevars)) for each in nested]
    return found


# ---- Where a trace went ----


class Coverage(NamedTuple):
    """From it, an outer trace learns what a nested hit would have read.

    It holds none of the user's objects.
    """

    codes: tuple[tuple[CodeType, str], ...] = ()
    """The user's code that ran, with the name of its module."""
    sites: tuple[tuple[CodeType, Site], ...] = ()
    library_code: Mapping[int, tuple[CodeType, dict[str, Any]]] = MappingProxyType({})
    library_sites: tuple[tuple[CodeType, Site], ...] = ()
    attributes: tuple[tuple[Source, str, Chain], ...] = ()
    process: tuple[tuple[Source, str], ...] = ()
    """The environment variables that it read and the modules that it sought, with their checks."""
    asks_identity: bool = False
    is_blind: bool = False
    """Whether some of its code ran where it could not be seen."""
    wholes: tuple[Source, ...] = ()
    triggers: frozenset[Hashable] = frozenset()
    problems: tuple[Cause, ...] = ()
    each_call: tuple[Cause, ...] = ()
