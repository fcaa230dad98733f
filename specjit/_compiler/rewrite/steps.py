"""Takes a function apart into steps, between any two of which Python and a program can take turns.

Each step has at most one call or operator at its top, and Python's order of evaluation is kept. So

    log(f"{jnp.mean(x * x):.3f}")

becomes this, with the `_specjit_` prefixes left out:

    t0 = x * x
    t1 = jnp.mean(t0)
    log(f"{t1:.3f}")
    t0 = t1 = None  # Not a step. The values die when they would have.

A loop or a branch that no `return`, `break` or `continue` leaves is a step, made of further steps.
"""

import ast
import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from specjit._compiler.rewrite import dataflow
from specjit._compiler.rewrite.dataflow import Exit, Liveness, Names, blocks_of, jumps
from specjit._compiler.rewrite.rewriter import assign, at, load
from specjit._compiler.rewrite.source import Found

_OPERATIONS = ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript
_LAZY = ast.BoolOp | ast.IfExp | ast.ListComp | ast.SetComp | ast.DictComp
"""Python may skip or repeat their parts, so each stays one step."""
_DISPLAYS = ast.Tuple | ast.List | ast.Set | ast.Dict | ast.Slice | ast.JoinedStr
_LEFT_TO_PYTHON = ast.Delete | ast.Import | ast.ImportFrom | ast.ClassDef | ast.AsyncFunctionDef
_RELEASE = "lets go of temporaries"
_Operand = tuple[Any, Callable[[Any], None]]
"""An expression, and how to put another in its place."""


@dataclass(eq=False)
class Step:
    number: int
    node: ast.stmt
    """As a stretch has it. A loop or a branch is whole here."""
    varying: Names
    """What the loops around it assign."""
    end: int = 0
    """The number after its own and those of the steps inside it."""
    following: "Step | None" = None
    """The one that always comes next, unless Python has to do something first."""
    live: Names = frozenset()
    """What may be read after it."""

    @functools.cached_property
    def reads(self) -> Names:
        return dataflow.read([self.node])

    @functools.cached_property
    def stores(self) -> Names:
        return dataflow.stored([self.node])

    @property
    def is_compound(self) -> bool:
        return isinstance(self.node, ast.If | ast.While | ast.For)


def _is_constant(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        return all(_is_constant(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))
    return isinstance(node, ast.Constant)


def has_work(node: ast.AST) -> bool:
    parts = dataflow.walk([node]) if not isinstance(node, ast.GeneratorExp) else ()
    return any(isinstance(each, _OPERATIONS | _LAZY) and not _is_constant(each) for each in parts)


def _operands(node: Any) -> Iterator[_Operand]:
    """In the order of evaluation. Building a display has no effect, so its items count instead."""
    places: list[tuple[Any, Any]] = []
    for name, value in ast.iter_fields(node):
        is_list = type(value) is list
        places += [(value, n) for n in range(len(value))] if is_list else [(vars(node), name)]
    if isinstance(node, ast.Dict):
        places = [(side, n) for n in range(len(node.keys)) for side in (node.keys, node.values)]
    for holder, key in places:
        child, put = holder[key], functools.partial(holder.__setitem__, key)
        if isinstance(child, ast.keyword):
            yield from _operands(child) if child.arg else [(child, put)]
        elif isinstance(node, ast.Dict) and holder is node.values and node.keys[key] is None:
            yield at(child, ast.keyword(None, child)), lambda new, put=put: put(new.value)  # type: ignore[misc]
        elif isinstance(child, ast.Starred) and getattr(node, "args", None) == [child]:
            yield child.value, functools.partial(setattr, child, "value")  # It is unpacked last.
        elif isinstance(child, _DISPLAYS):
            yield from _operands(child)
        elif isinstance(child, ast.expr):
            yield child, put


class Steps:
    """`body` is the function's, with each step as a statement."""

    def __init__(self, found: Found, free: tuple[str, ...]) -> None:
        node = self.definition = copy.deepcopy(found.definition)
        body: list[ast.stmt]
        body = [at(node, ast.Return(node.body))] if isinstance(node, ast.Lambda) else node.body
        body = body[1:] if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) else body
        self.found, self.all = found, list[Step]()
        self.of: dict[ast.stmt, Step] = {}
        outer = dataflow.declared(body, ast.Global) | dataflow.declared(body, ast.Nonlocal)
        own = (dataflow.stored(body) | set(dataflow.parameters(node.args))) - outer
        inner = (each for statement in body for each in ast.walk(statement))
        shared = {n for each in inner if isinstance(each, ast.Nonlocal) for n in each.names}
        self._rebound = (found.rebound() - own) | shared | outer
        """The names whose value any call may change. An attribute's starts with a dot."""
        self._pinned = self._rebound & {*own, *free} | {"super", "__class__"}
        self._outer, self._varying, self._temporaries = outer, frozenset[str](), list[str]()
        self.body = self._block(body)
        self.variables = frozenset({*own, *free, *self._temporaries})
        live, named = Liveness(self.body, with_may_catch=True), _named_in_strings(body)
        for statement, step in self.of.items():
            step.live = live.after[statement][Exit.NEXT] | named
        self.closures = [
            (each, dataflow.read([each]) & self.variables)
            for each in dataflow.walk(self.body)
            if isinstance(each, dataflow.SCOPES | ast.GeneratorExp)
        ]
        """The functions and generators that it defines, each with the variables that it reads."""
        self.appended = frozenset(filter(None, map(dataflow.appended_to, dataflow.walk(body))))

    # ---- Statements ----

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        for statement in block:
            start, first = len(out), len(self._temporaries)
            self._statement(statement, out)
            made = dataflow.stored(each for each in out[start:] if isinstance(each, ast.Assign))
            if names := [name for name in self._temporaries[first:] if name in made]:
                targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
                out.append(at(statement, ast.Assign(targets, ast.Constant(None), _RELEASE)))
        acting = (each for each in out if not _is_inert(each))
        for before, after in itertools.pairwise(map(self.of.get, acting)):
            if before:
                before.following = after
        return out

    def _add(self, statement: ast.stmt, out: list[ast.stmt]) -> Step | None:
        """Python alone runs what is no step."""
        out.append(statement)
        is_pinned = dataflow.read([statement]) & self._pinned
        is_pinned |= dataflow.stored([statement]) & (self._pinned | self._outer)
        if is_pinned or any(isinstance(n, _LEFT_TO_PYTHON) for n in dataflow.walk([statement])):
            return None
        number = len(self.all)
        step = self.of[statement] = Step(number, statement, self._varying, number + 1)
        self.all.append(step)
        return step

    def _statement(self, statement: ast.stmt, out: list[ast.stmt]) -> None:
        own = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr))
        is_whole = any(isinstance(each, ast.NamedExpr) for each in dataflow.walk(own))
        if any(blocks_of(statement)):
            return self._compound(statement, is_whole, out)
        match statement:
            case ast.Return(value):
                statement.value = self._light(value, out) if value and not is_whole else value
                return out.append(statement)
            case ast.Raise() | ast.Break() | ast.Continue():
                return out.append(statement)
            case _ if _is_inert(statement):
                return out.append(statement)
            case _ if is_whole:
                pass
            case ast.AnnAssign(ast.Name() as target, _, ast.expr() as value):
                return self._statement(at(statement, ast.Assign([target], value)), out)
            case ast.Assign(targets, value):
                is_own = not dataflow.stored(targets) & (self._pinned | self._outer)
                parts = dataflow.walk(targets)
                is_own &= not any(isinstance(n, ast.Attribute | ast.Subscript) for n in parts)
                statement.value = (self._flat if is_own else self._light)(value, out)
            case ast.AugAssign():
                return self._augmented(statement, out)
            case ast.Expr(value):
                statement.value = self._flat(value, out)
            case ast.Assert(test) if __debug__:
                statement.test = self._test(test, out)
        self._add(statement, out)
        return None

    def _augmented(self, statement: ast.AugAssign, out: list[ast.stmt]) -> None:
        target = statement.target
        if self._is_stable(target):
            statement.value = self._light(statement.value, out)
            self._add(statement, out)
            return
        for operand, put in _operands(target):
            put(self._held(self._light(operand, out), out))
        old = copy.deepcopy(target)
        old.ctx = ast.Load()
        name = self._temporary(old, out).id
        statement.target = at(target, ast.Name(name, ast.Store()))
        self._augmented(statement, out)
        self._add(at(target, ast.Assign([target], load(name))), out)

    def _compound(self, statement: Any, is_whole: bool, out: list[ast.stmt]) -> None:
        if isinstance(statement, ast.If) and not is_whole:
            statement.test = self._test(statement.test, out)
        if isinstance(statement, ast.If | ast.While | ast.For) and not jumps(statement):
            step = self._add(statement, out)
        else:
            step = None
            out.append(statement)
        if step:
            step.node = copy.deepcopy(statement)
        varying = self._varying
        if isinstance(statement, ast.While | ast.For):
            self._varying |= dataflow.stored([statement])
        if isinstance(statement, ast.While) and has_work(test := statement.test):  # noqa: SIM102
            if not (statement.orelse or is_whole):
                leave = ast.If(ast.UnaryOp(ast.Not(), test), [ast.Break()], [])
                statement.test = at(test, ast.Constant(True))
                statement.body.insert(0, at(test, leave))
        for block in blocks_of(statement):
            block[:] = self._block(block)
        self._varying = varying
        if step:
            step.end = len(self.all)

    # ---- Expressions ----

    def _test(self, node: ast.expr, out: list[ast.stmt]) -> ast.expr:
        """Only the operand that is always evaluated moves."""
        match node:
            case ast.BoolOp(values=values):
                values[0] = self._test(values[0], out)
            case ast.UnaryOp(ast.Not(), operand):
                node.operand = self._test(operand, out)
            case _:
                node = self._light(node, out)
        return node

    def _flat(self, node: Any, out: list[ast.stmt]) -> Any:
        """The same expression, with no work below its top."""
        if isinstance(node, _LAZY) or getattr(node, "ops", ())[1:] or not has_work(node):
            return node
        operands = list(_operands(node))
        if isinstance(node, ast.Call) and self._can_wait(callee := node.func):
            while isinstance(getattr(callee, "value", None), ast.Attribute):
                callee = callee.value  # type: ignore[attr-defined]
            operands[:1] = _operands(callee)
        last = max((n for n, (each, _) in enumerate(operands) if has_work(each)), default=-1)
        for position, (operand, put) in enumerate(operands[: last + 1]):
            operand = self._light(operand, out)
            put(self._held(operand, out) if position < last else operand)
        return node

    def _light(self, node: Any, out: list[ast.stmt]) -> Any:
        """An expression for the same value that does no work."""
        node = self._flat(node, out)
        return self._temporary(node, out) if has_work(node) else node

    def _held(self, node: Any, out: list[ast.stmt]) -> Any:
        """The same for one that later work could not change."""
        if self._is_stable(node):
            return node
        match node:
            case ast.Starred():
                return at(node, ast.Starred(self._wrapped(ast.Tuple, node, out), ast.Load()))
            case ast.keyword(None, value):
                copied = self._temporary(at(node, ast.Dict([None], [value])), out)
                return at(node, ast.keyword(None, copied))
            case ast.FormattedValue():
                return at(node, ast.FormattedValue(self._wrapped(ast.JoinedStr, node, out), -1))
        return self._temporary(node, out)

    def _wrapped(self, display: Any, item: ast.expr, out: list[ast.stmt]) -> ast.Name:
        context = [ast.Load()] if display is ast.Tuple else []
        return self._temporary(at(item, display([item], *context)), out)

    def _temporary(self, node: ast.expr, out: list[ast.stmt]) -> ast.Name:
        self._temporaries.append(name := f"_specjit_t{len(self._temporaries)}")
        self._add(at(node, assign(name, node)), out)
        return at(node, load(name))

    def _is_stable(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Lambda):
            return not (node.args.defaults or any(node.args.kw_defaults))
        return node.id not in self._rebound if isinstance(node, ast.Name) else _is_constant(node)

    def _can_wait(self, callee: ast.expr) -> bool:
        """Whether `a.b.c` may be looked up after its arguments, so that it needs no variable."""
        if not isinstance(callee, ast.Attribute) or f".{callee.attr}" in self._rebound:
            return False
        return not isinstance(callee.value, ast.Attribute) or self._can_wait(callee.value)


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it makes no difference if this runs after a stretch, rather than within it."""
    is_bare = isinstance(statement, ast.AnnAssign) and statement.value is None
    is_release = getattr(statement, "type_comment", None) == _RELEASE
    return is_bare or is_release or isinstance(statement, ast.Pass | ast.Global | ast.Nonlocal)


def _named_in_strings(body: list[ast.stmt]) -> Names:
    """A library may look into its caller's frame, as for pandas' `query("a > @limit")`."""
    texts = (n.value for n in dataflow.walk(body) if isinstance(n, ast.Constant))
    return frozenset(re.findall(r"\w+", " ".join(each for each in texts if type(each) is str)))
