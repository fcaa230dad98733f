"""Which variables may still be read, after each way out of each statement."""

import ast
import enum
from collections.abc import Iterator, Mapping

from specjit._compiler.rewrite import names
from specjit._compiler.rewrite.names import Names


class Exit(enum.IntEnum):
    NEXT = enum.auto()
    """On to the next statement."""
    RETURN = enum.auto()
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    AGAIN = enum.auto()
    """The loop's test has passed."""
    DONE = enum.auto()
    """The loop's test has failed."""


Live = Mapping[Exit, Names]


def blocks_of(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    if not isinstance(statement, names.SCOPES):
        for field in "body", "orelse", "finalbody":
            if block := getattr(statement, field, None):
                yield block
        for clause in *getattr(statement, "handlers", ()), *getattr(statement, "cases", ()):
            yield clause.body


def jumps(statement: ast.stmt) -> set[Exit]:
    """The ways in which control may leave a statement, other than by reaching its end."""
    kinds = {ast.Return: Exit.RETURN, ast.Break: Exit.BREAK, ast.Continue: Exit.CONTINUE}
    found = {kinds[type(statement)]} if type(statement) in kinds else set()
    for block in blocks_of(statement):
        inner = set().union(*map(jumps, block))
        is_loop_body = isinstance(statement, ast.While | ast.For) and block is statement.body
        found |= inner & {Exit.RETURN} if is_loop_body else inner
    return found


class Liveness:
    def __init__(self, body: list[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Live] = {}
        self.after_trip: dict[ast.stmt, Live] = {}
        """For each loop."""
        self._block(body, dict.fromkeys(Exit, frozenset()), frozenset())

    def _block(self, block: list[ast.stmt], after: Live, on_error: Names) -> Names:
        """What is live at its start. `on_error` is what a handler around it may read."""
        live = after[Exit.NEXT]
        for statement in reversed(block):
            exits = {**after, Exit.NEXT: live}
            self.after[statement] = {kind: each | on_error for kind, each in exits.items()}
            live = self._statement(statement, exits, on_error) | on_error
        return live

    def _statement(self, statement: ast.stmt, after: Live, on_error: Names) -> Names:
        match statement:
            case ast.While() | ast.For():
                return self._loop(statement, after, on_error)
            case ast.Return() | ast.Break() | ast.Continue():
                return after[jumps(statement).pop()] | names.read([statement])
            case ast.Raise():
                return names.read([statement])
            case ast.If(test, body, orelse):
                arms = self._block(body, after, on_error) | self._block(orelse, after, on_error)
                return _before(test, arms)
            case ast.With(items, body):
                live = self._block(body, after, on_error)
                return live - names.stored(items) | names.read(items)
            case ast.Try() | ast.TryStar():
                rest = *statement.handlers, *statement.orelse, *statement.finalbody
                on_error |= names.read(rest) | after[Exit.NEXT]
                blocks = list(blocks_of(statement))
                return frozenset().union(*(self._block(b, after, on_error) for b in blocks))
            case ast.Match():
                cases = [self._block(block, after, on_error) for block in blocks_of(statement)]
                return after[Exit.NEXT].union(names.read([statement]), *cases)
        return _before(statement, after[Exit.NEXT])

    def _loop(self, loop: ast.While | ast.For, after: Live, on_error: Names) -> Names:
        done, again = self._block(loop.orelse, after, on_error), frozenset[str]()
        if isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant) and loop.test.value:
            done = frozenset()
        while True:
            head = again | done
            head = _before(loop.test, head) if isinstance(loop, ast.While) else head
            exits = {**after, Exit.BREAK: after[Exit.NEXT], Exit.AGAIN: again, Exit.DONE: done}
            exits[Exit.NEXT] = exits[Exit.CONTINUE] = head
            start = self._block(loop.body, exits, on_error)
            start = _before(loop.target, start) if isinstance(loop, ast.For) else start
            if start <= again:
                break
            again |= start
        self.after_trip[loop] = {kind: each | on_error for kind, each in exits.items()}
        return _before(loop.iter, head) if isinstance(loop, ast.For) else head


def _before(node: ast.AST, live: Names) -> Names:
    return live - names.surely_bound(node) | names.read([node])
