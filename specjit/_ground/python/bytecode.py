"""Reads a code object: the outside names that it uses, and its instructions on any Python."""

import dis
import functools
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

_OPS = dis.opmap
_LOAD_GLOBAL, _LOAD_ATTR = _OPS["LOAD_GLOBAL"], _OPS["LOAD_ATTR"]
_LOAD_METHOD = _OPS["LOAD_METHOD"] if sys.version_info < (3, 12) else -1
_LOAD_NAME = {_OPS["LOAD_NAME"], _OPS.get("LOAD_FROM_DICT_OR_GLOBALS", -1)}
_STORE_GLOBAL = {_OPS["STORE_GLOBAL"], _OPS["DELETE_GLOBAL"]}
_STORE_DEREF, _IMPORT_NAME, _CACHE = _OPS["STORE_DEREF"], _OPS["IMPORT_NAME"], _OPS["CACHE"]
# From 3.12, LOAD_ATTR keeps a flag in its lowest bit, as LOAD_GLOBAL does.
_ATTRIBUTE_SHIFT = int(sys.version_info >= (3, 12))

Chain = tuple[str, ...]
"""A global and the attributes read from it at once: `("jnp", "linalg", "norm")`."""


@dataclass(frozen=True, slots=True)
class Import:
    module: str
    level: int
    names: tuple[str, ...]

    def module_names(self, namespace: dict[str, Any]) -> list[str]:
        """The modules that this statement may bind, for code whose globals are `namespace`."""
        try:
            relative = "." * self.level + self.module
            name = importlib.util.resolve_name(relative, namespace.get("__package__"))
        except ImportError:
            return []
        return [name.partition(".")[0], name, *(f"{name}.{member}" for member in self.names)]


@dataclass(frozen=True, slots=True)
class Uses:
    chains: tuple[Chain, ...]
    imports: tuple[Import, ...]
    rebound: frozenset[str]
    """The globals and closure variables that the code assigns."""


def _instructions(code: CodeType) -> Iterator[tuple[int, int]]:
    # `dis.get_instructions` is twenty times slower, and a trace runs thousands of functions.
    raw, extension = code.co_code, 0
    for op, argument in zip(raw[::2], raw[1::2], strict=True):
        if op == dis.EXTENDED_ARG:
            extension = (extension | argument) << 8
        elif op != _CACHE:
            yield op, extension | argument
            extension = 0


def _imports(code: CodeType) -> Iterator[Import]:
    # These are rare, and each Python version encodes them anew, so `dis` reads them.
    steps = [step for step in dis.get_instructions(code) if step.opcode != dis.EXTENDED_ARG]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode == _IMPORT_NAME:
            wanted = members.argval if isinstance(members.argval, tuple) else ()
            yield Import(step.argval, level.argval, wanted)


@functools.lru_cache(maxsize=16384)
def own_uses(code: CodeType) -> Uses:
    """What `code` uses, leaving out the code nested in it."""
    names = code.co_names
    chains: list[list[str]] = []
    imports: list[Import] = []
    rebound: set[str] = set()
    in_chain = False
    for op, argument in _instructions(code):
        if op in (_LOAD_ATTR, _LOAD_METHOD):
            if in_chain:
                chains[-1].append(names[argument >> _ATTRIBUTE_SHIFT])
            continue
        in_chain = op == _LOAD_GLOBAL or op in _LOAD_NAME
        if in_chain:
            chains.append([names[argument >> (op == _LOAD_GLOBAL)]])
        elif op in _STORE_GLOBAL:
            rebound.add(names[argument])
            chains.append([names[argument]])
        elif op == _STORE_DEREF:
            cells = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            rebound.add(tuple(dict.fromkeys(cells))[argument])
        elif op == _IMPORT_NAME and not imports:
            imports = list(_imports(code))
    return Uses(tuple(dict.fromkeys(map(tuple, chains))), tuple(imports), frozenset(rebound))


@functools.lru_cache(maxsize=4096)
def all_uses(code: CodeType) -> tuple[tuple[CodeType, Uses], ...]:
    """For `code`, and every function, lambda and class body written inside it."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (code, own_uses(code)), *(pair for each in inner for pair in all_uses(each))


@functools.lru_cache(maxsize=4096)
def essence(code: CodeType) -> str:
    """Everything about `code` that decides what it does: no file name and no line number."""
    return repr(
        (
            code.co_name,
            code.co_code,
            code.co_exceptiontable,
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
            [_constant(constant) for constant in code.co_consts],
        )
    )


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return essence(value)
    if isinstance(value, frozenset):  # Its order follows the hash seed.
        return "frozenset", sorted(map(repr, value))
    return repr(value)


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
            return (
                (index, above) if not above or ops[index].name in ("CONTAINS_OP", "COPY") else None
            )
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
