"""Builds the pieces of syntax that rewritten code is made of."""

import ast
from dataclasses import dataclass
from typing import Any

from specjit._compiler.rewrite.liveness import Live
from specjit._compiler.rewrite.names import Names

FRAME = "_specjit_frame"
NO_ARGUMENTS = ast.arguments([], [], None, [], [], None, [])


@dataclass(frozen=True, eq=False)
class Site:
    """A place where control may go two ways."""

    file: str
    line: int
    kind: str
    """"branch" or "loop"."""
    after: Live
    after_trip: Live
    assigned: Names
    leaves_loop: bool
    """Whether a `break` or `return` in it ends the loop around it, or that it is."""


def at(place: ast.AST, node: Any) -> Any:
    """Put the new parts of `node` on the first line of `place`, for tracebacks."""
    line, column = place.lineno, place.col_offset  # type: ignore[attr-defined]
    end = place.end_col_offset if place.end_lineno == line else column  # type: ignore[attr-defined]
    pending = [node]
    while pending:
        if not hasattr(part := pending.pop(), "lineno"):
            if "lineno" in part._attributes:
                part.lineno = part.end_lineno = line
                part.col_offset, part.end_col_offset = column, end
            pending += ast.iter_child_nodes(part)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def thunk(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(NO_ARGUMENTS, value)


def ask(place: ast.AST, method: str, *arguments: Any) -> ast.Call:
    """A call of one of the frame's methods."""
    given = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    call: ast.Call = at(place, ast.Call(ast.Attribute(load(FRAME), method, ast.Load()), given, []))
    return call


def define(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """Parsed, since the fields of a definition differ between versions of Python."""
    definition = ast.parse(f"def {name}(): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args, definition.body = arguments, body
    del definition.lineno
    return definition
