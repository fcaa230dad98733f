"""Finds the syntax tree that a code object was compiled from."""

import __future__

import ast
import builtins
import functools
import linecache
import warnings
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from specjit._ground.errors import UncompilableError
from specjit._ground.python import cleanup
from specjit._ground.reasons import Reason

Definition = ast.FunctionDef | ast.Lambda
_FUTURE_FLAGS = __future__.annotations.compiler_flag


class Found(NamedTuple):
    definition: Definition
    class_name: str | None
    """The class that it is written in, which mangles its private names."""
    module: Sequence[ast.stmt] = ()

    def rebound(self) -> frozenset[str]:
        """The names that its file declares `global` or `nonlocal`.

        With a dot before them, also the attributes that it assigns outside an `__init__`.
        """
        return _rebound(tuple(self.module))


@functools.lru_cache(maxsize=16)
def _rebound(module: tuple[ast.AST, ...]) -> frozenset[str]:
    found, pending = set(), [(node, False) for node in module]
    while pending:
        node, is_new = pending.pop()
        if isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, ast.Attribute) and not (is_new or isinstance(node.ctx, ast.Load)):
            found.add(f".{node.attr}")
        is_new = node.name == "__init__" if isinstance(node, ast.FunctionDef) else is_new
        pending += [(child, is_new) for child in ast.iter_child_nodes(node)]
    return frozenset(found)


_written: dict[int, Found] = {}
"""By the id of its code, each function that specjit wrote."""


def register(code: CodeType, found: Found) -> None:
    _written[id(code)] = found
    weakref.finalize(code, _written.pop, id(code))


def defined(text: str, filename: str) -> FunctionType:
    """The function that `text` defines. It counts as the user's."""
    code = next(inner_codes(compile(text, filename, "exec")))
    register(code, next(_definitions(_parse(text)[0], None)))
    return FunctionType(code, {"__builtins__": builtins})


def _filters_kept() -> cleanup.Cleanup:
    return cleanup.Cleanup(setattr, warnings, "filters", warnings.filters)


def compile_like(code: CodeType, statements: list[ast.stmt]) -> CodeType:
    with _filters_kept(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The first compile has warned.
        flags = code.co_flags & _FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(ast.Module(statements, []), code.co_filename, "exec", flags, True)  # type: ignore[no-any-return]


def inner_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield constant
            yield from inner_codes(constant)


def spans(code: CodeType) -> list[tuple[Any, Any]]:
    """Where each instruction starts and ends, as (line, column)."""
    return [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_column
    ]


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> list[ast.stmt]:
    with _filters_kept(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text).body


def first_line(node: Any) -> int:
    return int(min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]))


def _definitions(node: ast.AST, class_name: str | None) -> Iterator[Found]:
    if isinstance(node, Definition):
        yield Found(node, class_name)
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else class_name)


def _may_be(definition: Definition, code: CodeType) -> bool:
    if first_line(definition) != code.co_firstlineno:
        return False
    if isinstance(definition, ast.FunctionDef):
        return definition.name == code.co_name
    # The code of `lambda: lambda: 0` lies within the inner lambda too, but not within its body.
    is_inside = all(_lie_in(definition, code)) and any(_lie_in(definition.body, code))
    return code.co_name == "<lambda>" and is_inside


def _lie_in(node: ast.expr, code: CodeType) -> list[bool]:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return [start <= first and last <= end for first, last in spans(code)]


def _imports(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Python compiles `name.f()` differently if the module imports `name`."""
    found, pending = [], list[ast.AST](statements)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            found += [] if getattr(node, "module", None) == "__future__" else [node]
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            pending += ast.iter_child_nodes(node)
    return list(found)


def find(code: CodeType, namespace: dict[str, Any]) -> Found:
    """The tree is shared, so copy it before changing it."""
    if id(code) in _written:
        return _written[id(code)]
    try:
        module = _parse("".join(linecache.getlines(code.co_filename, namespace)))
    except (SyntaxError, ValueError):
        module = []
    for statement in module:
        if first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            # A notebook compiles each statement of a cell by itself.
            units = [*_imports(module), statement], [statement]
            matches = [each for each in _definitions(statement, None) if _may_be(each[0], code)]
            if matches and any(code in inner_codes(compile_like(code, unit)) for unit in units):
                return matches[-1]._replace(module=module)
    raise UncompilableError(Reason.NO_SOURCE())
