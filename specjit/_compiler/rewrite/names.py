"""Which variables a piece of syntax reads and binds."""

import ast
from collections.abc import Iterable, Iterator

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
