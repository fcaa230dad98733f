"""Rewrites expressions. Nested functions stay as they are, until they are called."""

import ast
from collections.abc import Callable
from typing import Any

from specjit._compiler.rewrite import names
from specjit._compiler.rewrite.names import Names
from specjit._compiler.rewrite.syntax import ask, at, load, thunk

OPERATORS: dict[type, str] = {
    getattr(ast, node): name
    for node, name in zip(
        "Add Sub Mult MatMult Div FloorDiv Mod Pow LShift RShift BitAnd BitOr BitXor "  # noqa: SIM905
        "USub UAdd Invert Lt LtE Gt GtE Eq NotEq".split(),
        "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor "  # noqa: SIM905
        "neg pos invert lt le gt ge eq ne".split(),
        strict=True,
    )
}


def _can_wait(*nodes: ast.AST) -> bool:
    """In a lambda, `:=` would bind the lambda's own variable."""
    return not any(isinstance(node, ast.NamedExpr) for node in names.walk(nodes))


def is_append(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name(), "append"), [item], []):
            return not isinstance(item, ast.Starred)
    return False


class Expressions(ast.NodeTransformer):
    """`site` numbers a decision. `lists` are the variables that may hold a history."""

    def __init__(self, site: Callable[[ast.AST], int], lists: Names, receiver: str | None) -> None:
        self._site, self._lists, self._receiver = site, lists, receiver

    def is_list(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self._lists

    def test(self, node: ast.expr) -> ast.expr:
        """An expression for the truth of `node`: a bool, or a traced one."""
        match node:
            case ast.BoolOp(op, [first, *rest]) if _can_wait(*rest):
                others = at(node, ast.BoolOp(op, rest)) if rest[1:] else rest[0]
                operands = self.test(first), thunk(self.test(others))
                return ask(node, "connect", self._site(node), isinstance(op, ast.And), *operands)
            case ast.UnaryOp(ast.Not(), operand):
                return ask(node, "negate", self.test(operand))
        return ask(node, "truth", node if self.is_list(node) else self.visit(node))

    def result(self, node: ast.expr) -> ast.expr:
        """Like `visit`, but a history in it may stay one."""
        if self.is_list(node):
            return node
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = [*map(self.result, node.elts)]
        elif isinstance(node, ast.Dict) and all(node.keys):
            node.keys = [self.visit(key) for key in node.keys if key]
            node.values = [*map(self.result, node.values)]
        else:
            return self.visit(node)  # type: ignore[no-any-return]
        return node if isinstance(node, ast.Tuple) else ask(node, "made", node)

    def iterable(self, node: ast.expr) -> ast.expr:
        """Like `visit`, but a `range` in it may have traced bounds."""
        match node:
            case ast.Call(ast.Name("range") as function, bounds, []):
                given = self._site(node), function, *map(self.visit, bounds)
                return at(node, ast.Call(ask(node, "call_range", *given), [], []))  # type: ignore[no-any-return]
        return self.visit(node)  # type: ignore[no-any-return]

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.generic_visit(node.args)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = self.is_list(node) and isinstance(node.ctx, ast.Load)
        return ask(node, "whole", node.id, node) if is_read else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if self.is_list(node.value) and ast.unparse(node.slice) == "-1":  # noqa: SIM102
            if isinstance(node.ctx, ast.Load):
                return ask(node, "last", self._site(node), node.value)
        return self._part(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._part(node)

    def _part(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        is_plain = is_path(node.value)
        self.generic_visit(node)
        if not (is_plain or isinstance(node.ctx, ast.Load)):
            node.value = ask(node, "changing", node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        first, *rest = node.values
        if not _can_wait(*rest):
            return self.generic_visit(node)
        others = at(node, ast.BoolOp(node.op, rest)) if rest[1:] else rest[0]
        operands = self.visit(first), thunk(self.visit(others))
        return ask(node, "pick", self._site(node), isinstance(node.op, ast.And), *operands)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_wait(node.body, node.orelse):
            return self.generic_visit(node)
        arms = thunk(self.visit(node.body)), thunk(self.visit(node.orelse))
        return ask(node, "choose", self._site(node), self.test(node.test), *arms)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return self.test(node)
        if isinstance(node.operand, ast.Constant):
            return node
        return ask(node, "operate", OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        operands = self.visit(node.left), self.visit(node.right)
        return ask(node, "operate", OPERATORS[type(node.op)], *operands)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operators = tuple(OPERATORS.get(type(op)) for op in node.ops)
        if all(operators) and _can_wait(*node.comparators[1:]):
            first, second, *rest = map(self.visit, [node.left, *node.comparators])
            if not rest:
                return ask(node, "operate", operators[0], first, second)
            return ask(node, "chain", self._site(node), operators, first, second, *map(thunk, rest))
        with_none = ast.unparse(node.comparators[0]) == "None"
        self.generic_visit(node)
        if not with_none or node.ops[1:]:
            is_identity = any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops)
            check = "identified" if is_identity else "iterated"
            node.left = ask(node, check, node.left)
            node.comparators = [ask(each, check, each) for each in node.comparators]
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        node.value = ask(node.value, "shown", node.value)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = ask(node, "iterated", node.value)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        source = node.iter
        self.generic_visit(node)
        node.iter = ask(source, "iterated", node.iter)
        return node

    def _display(self, node: Any) -> Any:
        self.generic_visit(node)
        is_target = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return node if is_target else ask(node, "made", node)

    visit_List = visit_Dict = visit_Set = _display
    visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _display

    def visit_Call(self, node: ast.Call, method: str = "call") -> ast.expr:
        match node:
            case ast.Call(ast.Name("super"), [], []) if self._receiver:
                node.args = [at(node, load("__class__")), at(node, load(self._receiver))]
                return node
            case ast.Call(function, [ast.Name(name) as items, *rest]) if self.is_list(items):
                given = name, self.visit(function), items, *map(self.visit, rest)
                prepared = ask(node, "call_on_list", self._site(node), *given)
            case _:
                given = self.visit(node.func), *map(self.visit, node.args)
                prepared = ask(node, method, self._site(node), *given)
        prepared.keywords = [*map(self.visit, node.keywords)]
        # The user's own frame makes the call, as whatever looks at its caller expects.
        return at(node, ast.Call(prepared, [], []))  # type: ignore[no-any-return]


def is_path(node: ast.AST) -> bool:
    """Whether evaluating it twice is harmless."""
    if isinstance(node, ast.Subscript):
        return is_path(node.value) and is_path(node.slice)
    if isinstance(node, ast.Attribute):
        return is_path(node.value)
    if isinstance(node, ast.Slice | ast.Tuple):
        return all(is_path(part) for part in ast.iter_child_nodes(node))
    return isinstance(node, ast.Name | ast.Constant | ast.Load)
