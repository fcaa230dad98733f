"""Rewrites a function so that its branches, loops, operators and calls go through a frame object.

Each block becomes a closure that returns how it was left. The frame, a `control_flow.frames.Frame`,
can then run it as Python would, or trace it for `lax`. With the `_specjit_` prefixes left out,

    def halve(x):
        while x.sum() > 1:
            x = x / 2
        return x

becomes this, where 0 and 2 are positions in the list of `Fork`s:

    def function(x):
        frame = new_frame(lambda: (x,))  # The closure gives the frame the variables' cells.
        def block2():
            nonlocal x
            def block0():
                nonlocal x
                return frame.truth(frame.operate("gt", frame.call(2, x.sum)(), 1))
            def block1():
                nonlocal x
                x = frame.operate("truediv", x, 2)
                return frame.head()
            frame.while_loop(0, block0, block1, None)
            return frame.leave("RETURN", x)
        return frame.run(block2)
"""

import ast
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from specjit._compiler.rewrite import dataflow
from specjit._compiler.rewrite.dataflow import Exit, Live, Liveness, Names, blocks_of, jumps
from specjit._compiler.rewrite.source import Definition
from specjit._ground.errors import UncompilableError
from specjit._ground.reasons import Reason

BLOCK, FUNCTION, NEW_FRAME = "_specjit_block", "_specjit_function", "_specjit_new_frame"
_FRAME, _ITEM = "_specjit_frame", "_specjit_item"
_Node = TypeVar("_Node", bound=ast.AST)


@dataclass(frozen=True, eq=False)
class Fork:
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
    raising: int | None = None
    """For a branch, the position of an arm that always raises."""
    is_first_trip: bool = False
    """Whether it only decides if a loop makes any trip."""


def at(place: ast.AST, node: _Node) -> _Node:
    """Put the new parts of `node` on the first line of `place`, for tracebacks."""
    line, column = place.lineno, place.col_offset  # type: ignore[attr-defined]
    end = place.end_col_offset if place.end_lineno == line else column  # type: ignore[attr-defined]
    pending: list[Any] = [node]
    while pending:
        if not hasattr(part := pending.pop(), "lineno"):
            if "lineno" in part._attributes:
                part.lineno = part.end_lineno = line
                part.col_offset, part.end_col_offset = column, end
            pending += ast.iter_child_nodes(part)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def thunk(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters(), value)


def ask(place: ast.AST, method: str, *arguments: Any) -> ast.Call:
    """A call of one of the frame's methods."""
    given = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return at(place, ast.Call(ast.Attribute(load(_FRAME), method, ast.Load()), given, []))


def define(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """Parsed, since the fields of a definition differ between versions of Python."""
    definition = ast.parse(f"def {name}(): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args, definition.body = arguments, body
    del definition.lineno
    return definition


def bare(arguments: ast.arguments) -> ast.arguments:
    """Without annotations and defaults, which the function object has."""
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    return arguments


def declarations(names: Iterable[str]) -> list[ast.stmt]:
    """They make the names local, and bind nothing."""
    return [
        ast.AnnAssign(ast.Name(n, ast.Store()), ast.Constant(0), None, 1) for n in sorted(names)
    ]


def enclosed(function: ast.stmt, class_name: str | None, free: Iterable[str]) -> ast.stmt:
    """Within a function that binds its `free` variables, and a class that mangles as its own."""
    if class_name:
        owner: Any = ast.parse(f"class {class_name}: pass").body[0]
        owner.body, owner.name, function = [function], "_" * 9 + class_name, owner
        del owner.lineno
    return define("_", parameters(*free), [function])


# ---- Statements ----


_MAX_NESTED = 8
_NOTHING_LIVE: Live = dict.fromkeys(Exit, frozenset())


def _always_jumps(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def _raises(statement: ast.stmt) -> bool:
    is_failing = isinstance(statement, ast.Assert) and getattr(statement.test, "value", 1) is False
    return isinstance(statement, ast.Raise) or (is_failing and __debug__)


def _raising_arm(node: ast.AST) -> int | None:
    arms = enumerate((node.body, node.orelse) if isinstance(node, ast.If) else ())
    ends = ((at, arm) for at, arm in arms if arm and _raises(arm[-1]))
    return next((at for at, arm in ends if not any(map(jumps, arm))), None)


def _group_jumps(block: list[ast.stmt]) -> None:
    """What follows a jump is nested in it. In groups, many early returns do not nest deeply."""
    while len(starts := [n for n, each in enumerate(block) if jumps(each)]) > _MAX_NESTED + 1:
        bounds = starts[:-1:_MAX_NESTED] + starts[-1:]
        groups = (block[start:end] for start, end in itertools.pairwise(bounds))
        wrapped = [at(some[0], ast.If(ast.Constant(True), some, [])) for some in groups]
        block[bounds[0] : bounds[-1]] = wrapped


def _nest_what_follows(block: list[ast.stmt]) -> None:
    """Move what follows `if c: break` into its `else`, so that one branch decides both."""
    _group_jumps(block)
    for position, statement in enumerate(block):
        if isinstance(statement, ast.Assert) and __debug__ and not _raises(statement):
            failing = ast.Assert(ast.Constant(False), statement.msg)
            block[position] = at(statement, ast.If(statement.test, [ast.Pass()], [failing]))
    for position, statement in enumerate(block, 1):
        if isinstance(statement, ast.If) and jumps(statement):
            open_arms = [
                arm for arm in (statement.body, statement.orelse) if not _always_jumps(arm)
            ]
            if len(open_arms) == 1:
                open_arms[0] += block[position:]
                del block[position:]
        if isinstance(statement, ast.While | ast.For):
            statement.body.append(at(statement, ast.Continue()))
        for inner in blocks_of(statement):
            _nest_what_follows(inner)


def _makes_list(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _makes_list(node.left) or _makes_list(node.right)
    is_call = isinstance(node, ast.Call) and ast.unparse(node.func) == "list"
    return is_call or isinstance(node, ast.List | ast.ListComp)


def _assigned_lists(target: ast.expr, value: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Name) and _makes_list(value):
        yield target.id
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        is_unpacking = any(isinstance(each, ast.Starred) for each in (*target.elts, *value.elts))
        for name, part in zip(target.elts, () if is_unpacking else value.elts, strict=False):
            yield from _assigned_lists(name, part)


class Body:
    """Rewrites the body of `node`, which it changes. `variables` are the function's own."""

    def __init__(self, file: str, node: Definition) -> None:
        body: list[ast.stmt]
        body = [at(node, ast.Return(node.body))] if isinstance(node, ast.Lambda) else node.body
        self._file, self._node, self._body = file, node, body
        self._parameters = dataflow.parameters(node.args)
        self._globals = dataflow.declared(body, ast.Global)
        self._outer = self._globals | dataflow.declared(body, ast.Nonlocal)
        self.variables = (dataflow.stored(body) | set(self._parameters)) - self._outer
        self.captured = dataflow.captured(body) & self.variables
        self.sites: list[Fork] = []
        self._numbers = itertools.count()
        self._protections = 0
        """How many `try` and `with` statements lie between here and the nearest loop."""
        body.append(at(body[-1], ast.Return(None)))
        _nest_what_follows(body)
        self._live = Liveness(body)
        nodes = list(dataflow.walk(body))
        appended = {name for node in nodes if (name := dataflow.appended_to(node))}
        shadowed = dataflow.stored(n.target for n in nodes if isinstance(n, ast.comprehension))
        self._lists = (self.variables & appended) - self.captured - shadowed
        self._expressions = Expressions(self._site, self._lists, next(iter(self._parameters), None))

    def enclosed(self, class_name: str | None, free: tuple[str, ...]) -> ast.stmt:
        out = declarations(self.variables - set(self._parameters))
        variables = thunk(ast.Tuple([*map(load, sorted(self.variables))], ast.Load()))
        out.append(assign(_FRAME, ast.Call(load(NEW_FRAME), [variables], [])))
        run = ask(self._body[0], "run", self._outline(self._body, out))
        function = define(FUNCTION, bare(self._node.args), [*out, at(run, ast.Return(run))])
        return at(self._node, enclosed(function, class_name, (NEW_FRAME, *free)))

    def _site(self, node: ast.AST, after: Live = _NOTHING_LIVE) -> int:
        assert isinstance(node, ast.stmt | ast.expr)
        is_loop = isinstance(node, ast.While | ast.For)
        inner = [*itertools.chain(*blocks_of(node))] if isinstance(node, ast.stmt) else []
        self.sites.append(
            Fork(
                self._file,
                node.lineno,
                "loop" if is_loop else "branch",
                after,
                self._live.after_trip[node] if is_loop else after,  # type: ignore[index]
                dataflow.stored([node]) if is_loop else frozenset(),
                any(jumps(each) - {Exit.CONTINUE} for each in inner),
                _raising_arm(node),
            )
        )
        return len(self.sites) - 1

    def _define(self, body: list[ast.stmt], out: list[ast.stmt], *names: str) -> ast.expr:
        own = sorted((self.variables | self._outer) - self._globals)
        scopes: list[ast.stmt] = [ast.Nonlocal(own)] if own else []
        scopes += [ast.Global(sorted(self._globals))] if self._globals else []
        name = f"{BLOCK}{next(self._numbers)}"
        out.append(at(body[0], define(name, parameters(*names), [*scopes, *body])))
        return load(name)

    def _outline(self, block: list[ast.stmt], out: list[ast.stmt]) -> ast.expr | None:
        """Add a function for `block` to `out`, and return its name."""
        return self._define(self._block(block), out) if block else None

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        for position, statement in enumerate(block, 1):
            is_jump = isinstance(statement, ast.Return | ast.Break | ast.Continue)
            may_jump = jumps(statement)
            rest_site = self._site(statement, self._live.after[block[-1]]) if may_jump else None
            if (outcome := self._statement(statement, out)) is None:
                continue
            if not may_jump:
                out.append(at(statement, ast.Expr(outcome)))
                continue
            if not is_jump and (rest := self._outline(block[position:], out)):
                outcome = ask(statement, "then", rest_site, outcome, rest)
            return [*out, at(statement, ast.Return(outcome))]
        return out or [at(block[0], ast.Pass())]

    def _statement(self, statement: ast.stmt, out: list[ast.stmt]) -> ast.expr | None:
        """An expression for its outcome, or None if `out` has all of it."""
        expressions = self._expressions
        match statement:
            case ast.Return(value):
                if isinstance(value, ast.Call):
                    result = expressions.visit_Call(value, "call_last")
                    return ask(statement, "leave", "RETURN", result)
                return ask(statement, "leave", "RETURN", value and expressions.result(value))
            case ast.Break():
                return ask(statement, "leave", "BREAK")
            case ast.Continue() if self._protections:  # The test must wait for any `finally`.
                return ask(statement, "leave", "CONTINUE")
            case ast.Continue():
                return ask(statement, "head")
            case ast.If(test, body, orelse):
                site = self._site(statement, self._live.after[statement])
                out += self._checks(test)
                arms = self._outline(body, out), self._outline(orelse, out)
                return ask(statement, "branch", site, expressions.test(test), *arms)
            case ast.While() | ast.For():
                return self._loop(statement, out)
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                return self._compound(statement, out)
        out += self._simple(statement)
        return None

    def _loop(self, loop: ast.While | ast.For, out: list[ast.stmt]) -> ast.expr:
        site = self._site(loop, self._live.after[loop])
        protections, self._protections = self._protections, 0
        body = self._block(loop.body)
        self._protections = protections
        orelse = self._outline(loop.orelse, out)
        if isinstance(loop, ast.While):
            test = [*self._checks(loop.test), ast.Return(self._expressions.test(loop.test))]
            blocks = self._define([at(loop, each) for each in test], out), self._define(body, out)
            return ask(loop, "while_loop", site, *blocks, orelse)
        first = self._simple(at(loop, ast.Assign([loop.target], load(_ITEM))))
        trip = self._define([*first, *body], out, _ITEM)
        out += self._checks(loop.iter)
        return ask(loop, "for_loop", site, self._expressions.iterable(loop.iter), trip, orelse)

    def _compound(
        self, statement: ast.Try | ast.TryStar | ast.With | ast.Match, out: list[ast.stmt]
    ) -> ast.expr | None:
        may_jump = jumps(statement)
        if getattr(statement, "orelse", None) and any(map(jumps, getattr(statement, "body"))):  # noqa: B009
            raise UncompilableError(Reason.NOT_REWRITABLE(action="leaves a `try` with an `else`"))
        if any(map(jumps, getattr(statement, "finalbody", ()))):
            raise UncompilableError(Reason.NOT_REWRITABLE(action="jumps out of a `finally`"))
        before = self._checks(statement)
        self._protections += 1
        for block in blocks_of(statement):
            block[:] = self._block(block)
        self._protections -= 1
        if not isinstance(statement, ast.Match):
            vetted = [ast.Expr(ask(statement, "raising")), ast.Raise()]
            vetting = ast.Try(statement.body, [ast.ExceptHandler(None, None, vetted)], [], [])
            statement.body = [at(statement, vetting)]
        for item in getattr(statement, "items", ()):
            self._expressions.visit(item)
        if isinstance(statement, ast.Match):
            subject = self._expressions.visit(statement.subject)
            statement.subject = ask(statement, "shown", subject)
            for case in statement.cases:
                case.guard = case.guard and self._expressions.visit(case.guard)
        if not may_jump:
            out += [*before, statement]
            return None
        return at(statement, ast.Call(self._define([*before, statement], out), [], []))

    def _checks(self, node: ast.AST) -> list[ast.stmt]:
        """Statements that announce the stores in `node`, whose own bytecode must stay readable."""
        checks = []
        if outer := dataflow.stored([node]) & self._outer:
            checks.append(ask(node, "changing_outer", min(outer)))
        is_simple = isinstance(node, ast.expr) or not any(blocks_of(node))
        for part in dataflow.walk([node] if is_simple else getattr(node, "items", ())):
            is_part = isinstance(part, ast.Subscript | ast.Attribute)
            if is_part and not isinstance(part.ctx, ast.Load) and is_path(part.value):  # type: ignore[attr-defined]
                holder = self._expressions.visit(copy.deepcopy(part.value))  # type: ignore[attr-defined]
                checks.append(ask(node, "will_change", thunk(holder)))
        return [at(node, ast.Expr(check)) for check in checks]

    def _simple(self, statement: ast.stmt) -> list[ast.stmt]:
        expressions, before, after = self._expressions, self._checks(statement), []
        match statement:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return []
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return [*before, statement]
            case ast.Import() | ast.ImportFrom():
                after.append(ask(statement, "imported"))
            case ast.AnnAssign(target, _, ast.expr() as value):
                return self._simple(at(statement, ast.Assign([target], value)))
            case ast.AugAssign():
                return self._augmented(statement)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name) as items), [item]) as call) if (
                dataflow.appended_to(statement) in self._lists
            ):
                longer = ask(call, "append", self._site(call), items, expressions.visit(item))
                return [*before, at(statement, assign(name, longer))]
            case ast.Assign([target], value):
                own = self._lists.intersection(_assigned_lists(target, value))
                after += [ask(statement, "own", load(name)) for name in sorted(own)]
        expressions.generic_visit(statement)
        if isinstance(statement, ast.Assign) and any(
            isinstance(target, ast.Tuple | ast.List) for target in statement.targets
        ):
            statement.value = ask(statement, "iterated", statement.value)
        return [*before, statement, *(at(statement, ast.Expr(each)) for each in after)]

    def _augmented(self, statement: ast.AugAssign) -> list[ast.stmt]:
        """`a[f()] += b` as plain assignments, with each part evaluated once."""
        target, out = statement.target, []
        for field in "value", "slice":
            if (part := getattr(target, field, None)) and not is_path(part):
                if any(isinstance(node, ast.Slice) for node in ast.walk(part)):
                    action = "updates a computed slice in place"
                    raise UncompilableError(Reason.NOT_REWRITABLE(action=action))
                name = f"{_ITEM}_{field}"
                out += self._simple(at(statement, assign(name, part)))
                setattr(target, field, at(statement, load(name)))
        old = copy.deepcopy(target)
        old.ctx = ast.Load()
        out += self._checks(statement)
        operands = [self._expressions.visit(each) for each in (old, statement.value)]
        new = ask(statement, "update", OPERATORS[type(statement.op)], *operands)
        return [*out, at(statement, ast.Assign([self._expressions.visit(target)], new))]


# ---- Expressions. Nested functions stay as they are, until they are called ----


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
    return not any(isinstance(node, ast.NamedExpr) for node in dataflow.walk(nodes))


class Expressions(ast.NodeTransformer):
    """`site` numbers a decision. `lists` are the variables that may hold a growing list."""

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
        """Like `visit`, but a growing list in it may stay one."""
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
        """Like `visit`, but a `range` may have traced bounds, and a `zip` is not yet made."""
        match node:
            case ast.Call(ast.Name("range" | "enumerate" | "zip" | "reversed") as function, parts):
                given = self._site(node), function, *map(self.iterable, parts)
                prepared = ask(node, "call_in_head", *given)
                prepared.keywords = [*map(self.visit, node.keywords)]
                return at(node, ast.Call(prepared, [], []))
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
        is_fixed = not dataflow.read([node.slice])
        self.visit_Attribute(node)
        if is_fixed or not isinstance(node.ctx, ast.Load):
            return node
        return at(node, ast.Call(ask(node, "item", node.value, node.slice), [], []))

    def visit_Attribute(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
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

    def _display(self, node: Any) -> object:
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
        return at(node, ast.Call(prepared, [], []))


def is_path(node: ast.AST) -> bool:
    """Whether evaluating it twice is harmless."""
    if isinstance(node, ast.Subscript):
        return is_path(node.value) and is_path(node.slice)
    if isinstance(node, ast.Attribute):
        return is_path(node.value)
    if isinstance(node, ast.Slice | ast.Tuple):
        return all(is_path(part) for part in ast.iter_child_nodes(node))
    return isinstance(node, ast.Name | ast.Constant | ast.Load)
