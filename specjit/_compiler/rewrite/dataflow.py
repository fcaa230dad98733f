"""Which variables a piece of syntax reads and binds, and which may still be read after it."""

import ast
import enum
from collections.abc import Iterable, Iterator, Mapping

SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Names = frozenset[str]


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All the nodes, but not those inside a nested function or class."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def stored(nodes: Iterable[ast.AST]) -> Names:
    """The names that assignments, loops and the like may bind."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add((node.asname or node.name).partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            found.add(name)  # A definition, a handler or a pattern.
        if not isinstance(node, SCOPES):
            own = node.target if isinstance(node, ast.comprehension) else None
            found |= stored(child for child in ast.iter_child_nodes(node) if child is not own)
    return frozenset(found)


def parameters(arguments: ast.arguments) -> list[str]:
    named = *arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs
    return [each.arg for each in (*named, arguments.vararg, arguments.kwarg) if each]


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> Names:
    return frozenset(name for node in walk(nodes) if isinstance(node, kind) for name in node.names)


def read(nodes: Iterable[ast.AST | None]) -> Names:
    """The names whose present values the nodes, or functions written in them, may need."""
    found: set[str] = set()
    for node in filter(None, nodes):
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name):
            found |= set() if isinstance(node.ctx, ast.Store) else {node.id}
        elif isinstance(node, ast.AugAssign):
            found |= stored([node.target]) | read(children)
        elif isinstance(node, COMPREHENSIONS):
            own = stored(each.target for each in node.generators)
            found |= read(children) - own | read([node.generators[0].iter])
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            body = node.body if isinstance(node.body, list) else [node.body]
            own = stored(body) - declared(body, ast.Nonlocal) | set(parameters(node.args))
            found |= read(body) - own | read(child for child in children if child not in body)
        else:
            found |= read(children)
    return frozenset(found)


def surely_bound(node: ast.AST) -> Names:
    """The names that a simple statement or an expression binds whichever way it goes."""
    if isinstance(node, ast.Name | ast.alias | SCOPES):
        return stored([node])
    if isinstance(node, ast.BoolOp):
        return surely_bound(node.values[0])
    is_lazy = isinstance(node, ast.Compare) and len(node.ops) > 1
    is_bare = isinstance(node, ast.AnnAssign) and node.value is None
    if is_lazy or is_bare or isinstance(node, ast.IfExp | ast.Assert | COMPREHENSIONS):
        return frozenset()
    return frozenset().union(*map(surely_bound, ast.iter_child_nodes(node)))


def captured(nodes: Iterable[ast.AST]) -> Names:
    """The names that may be read later, by a nested function or a generator expression."""
    return read(node for node in walk(nodes) if isinstance(node, SCOPES | ast.GeneratorExp))


def appended_to(node: ast.AST) -> str | None:
    """The variable, if the node is a statement such as `items.append(item)`."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item], [])):
            return None if isinstance(item, ast.Starred) else name
    return None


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
    if not isinstance(statement, SCOPES):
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
    def __init__(self, body: list[ast.stmt], with_may_catch: bool = False) -> None:
        self._with_may_catch = with_may_catch
        self.after: dict[ast.stmt, Live] = {}
        self.after_trip: dict[ast.stmt, Live] = {}
        """For each loop."""
        self.at_start = self._block(body, dict.fromkeys(Exit, frozenset()), frozenset())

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
                return after[jumps(statement).pop()] | read([statement])
            case ast.Raise():
                return read([statement])
            case ast.If(test, body, orelse):
                arms = self._block(body, after, on_error) | self._block(orelse, after, on_error)
                return _before(test, arms)
            case ast.With(items, body):
                on_error |= after[Exit.NEXT] if self._with_may_catch else set()
                live = self._block(body, after, on_error)
                return live - stored(items) | read(items)
            case ast.Try() | ast.TryStar():
                rest = *statement.handlers, *statement.orelse, *statement.finalbody
                ways = {Exit.NEXT, *jumps(statement)}
                on_error = on_error.union(read(rest), *(after[way] for way in ways))
                blocks = list(blocks_of(statement))
                return frozenset().union(*(self._block(b, after, on_error) for b in blocks))
            case ast.Match():
                cases = [self._block(block, after, on_error) for block in blocks_of(statement)]
                return after[Exit.NEXT].union(read([statement]), *cases)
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
    return live - surely_bound(node) | read([node])
