"""Reads from a code object which outside names it uses."""

import dis
import functools
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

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
