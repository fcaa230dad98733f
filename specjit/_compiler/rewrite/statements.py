"""Rewrites a function's body. Each block becomes a closure that returns how it was left."""

import ast
import copy
import itertools
from collections.abc import Iterator

from specjit._compiler.rewrite import names
from specjit._compiler.rewrite.expressions import OPERATORS, Expressions, is_append, is_path
from specjit._compiler.rewrite.liveness import Exit, Live, Liveness, blocks_of, jumps
from specjit._compiler.rewrite.source import UnrewritableError
from specjit._compiler.rewrite.syntax import NO_ARGUMENTS, Site, ask, at, define, load, thunk
from specjit._ground.reasons import Reason

BLOCK = "_specjit_block"
_ITEM = "_specjit_item"
_NOTHING_LIVE: Live = dict.fromkeys(Exit, frozenset())


def _always_jumps(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def _nest_what_follows(block: list[ast.stmt]) -> None:
    """Move what follows `if c: break` into its `else`, so that one branch decides both."""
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
    """Rewrites `body`, which it changes. `variables` are the function's own."""

    def __init__(self, file: str, body: list[ast.stmt], parameters: list[str]) -> None:
        self._file, self._body = file, body
        self._globals = names.declared(body, ast.Global)
        self._outer = self._globals | names.declared(body, ast.Nonlocal)
        self.variables = (names.stored(body) | set(parameters)) - self._outer
        self.captured = names.captured(body) & self.variables
        self.sites: list[Site] = []
        self._numbers = itertools.count()
        self._protections = 0
        """How many `try` and `with` statements lie between here and the nearest loop."""
        body.append(at(body[-1], ast.Return(None)))
        _nest_what_follows(body)
        self._live = Liveness(body)
        nodes = list(names.walk(body))
        appended = {
            node.value.func.value.id  # type: ignore[attr-defined]
            for node in nodes
            if isinstance(node, ast.Expr) and is_append(node.value)
        }
        shadowed = names.stored(n.target for n in nodes if isinstance(n, ast.comprehension))
        self._lists = (self.variables & appended) - self.captured - shadowed
        self._expressions = Expressions(self._site, self._lists, next(iter(parameters), None))

    def rewritten(self) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        run = ask(self._body[0], "run", self._outline(self._body, out))
        return [*out, at(run, ast.Return(run))]

    def _site(self, node: ast.AST, after: Live = _NOTHING_LIVE) -> int:
        assert isinstance(node, ast.stmt | ast.expr)
        is_loop = isinstance(node, ast.While | ast.For)
        inner = [*itertools.chain(*blocks_of(node))] if isinstance(node, ast.stmt) else []
        self.sites.append(
            Site(
                self._file,
                node.lineno,
                "loop" if is_loop else "branch",
                after,
                self._live.after_trip[node] if is_loop else after,  # type: ignore[index]
                names.stored([node]) if is_loop else frozenset(),
                any(jumps(each) - {Exit.CONTINUE} for each in inner),
            )
        )
        return len(self.sites) - 1

    def _define(self, body: list[ast.stmt], out: list[ast.stmt], *parameters: str) -> ast.expr:
        own = sorted((self.variables | self._outer) - self._globals)
        declarations: list[ast.stmt] = [ast.Nonlocal(own)] if own else []
        declarations += [ast.Global(sorted(self._globals))] if self._globals else []
        arguments = copy.copy(NO_ARGUMENTS)
        arguments.args = [ast.arg(name) for name in parameters]
        name = f"{BLOCK}{next(self._numbers)}"
        out.append(at(body[0], define(name, arguments, [*declarations, *body])))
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
                    return ask(statement, "leave", expressions.visit_Call(value, "call_last"))
                return ask(statement, "leave", value and expressions.result(value))
            case ast.Break():
                return ask(statement, "stop")
            case ast.Continue():  # The loop's test must wait for any `finally`.
                return ask(statement, "skip" if self._protections else "head")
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
            raise UnrewritableError(
                Reason.NOT_REWRITABLE(action="jumps out of a `try` that has an `else`")
            )
        if any(map(jumps, getattr(statement, "finalbody", ()))):
            raise UnrewritableError(Reason.NOT_REWRITABLE(action="jumps out of a `finally`"))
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
        return at(statement, ast.Call(self._define([*before, statement], out), [], []))  # type: ignore[no-any-return]

    def _checks(self, node: ast.AST) -> list[ast.stmt]:
        """Statements that announce the stores in `node`, whose own bytecode must stay readable."""
        checks = []
        if outer := names.stored([node]) & self._outer:
            checks.append(ask(node, "changing_outer", min(outer)))
        is_simple = isinstance(node, ast.expr) or not any(blocks_of(node))
        for part in names.walk([node] if is_simple else getattr(node, "items", ())):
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
                is_append(call) and expressions.is_list(items)
            ):
                longer = ask(call, "append", self._site(call), items, expressions.visit(item))
                return [*before, at(statement, ast.Assign([ast.Name(name, ast.Store())], longer))]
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
                    raise UnrewritableError(
                        Reason.NOT_REWRITABLE(action="updates a computed slice in place")
                    )
                name = f"{_ITEM}_{field}"
                out += self._simple(at(statement, ast.Assign([ast.Name(name, ast.Store())], part)))
                setattr(target, field, at(statement, load(name)))
        old = copy.deepcopy(target)
        old.ctx = ast.Load()
        out += self._checks(statement)
        operands = [self._expressions.visit(each) for each in (old, statement.value)]
        new = ask(statement, "update", OPERATORS[type(statement.op)], *operands)
        return [*out, at(statement, ast.Assign([self._expressions.visit(target)], new))]
