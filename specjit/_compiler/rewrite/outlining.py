"""Writes the code for a function that runs in segments: Python's part, and each stretch.

Python's part is the function itself, with a test before each step. `start` may run a stretch that
begins there, and gives the number of the next step that Python is to run. Without the prefixes,

    def step(w, x):
        w, loss = update(w, x)
        print(f"{jnp.sqrt(loss)}")
        return w

becomes these two, once it is known that only Python can print:

    def step(w, x):
        at, variables = 0, lambda: (loss, t0, w, x)  # The closure gives `start` the cells.
        if at <= 0 and (at := start(0, variables)) == 0:
            w, loss = follow(0, update)(w, x)
        if at <= 1 and (at := start(1, variables)) == 1:
            t0 = follow(1, jnp.sqrt)(loss)
        if at <= 2:
            print(f"{t0}")
        t0 = None
        return w

    def step(w, x):
        w, loss = update(w, x)
        passed()
        t0 = jnp.sqrt(loss)
        passed()
        return t0, w
"""

import ast
import copy
from collections.abc import Callable, Collection, Container, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from specjit._compiler.rewrite import dataflow, functions, source
from specjit._compiler.rewrite.dataflow import Liveness, Names, blocks_of
from specjit._compiler.rewrite.rewriter import (
    FUNCTION,
    assign,
    at,
    bare,
    declarations,
    define,
    enclosed,
    load,
    parameters,
    thunk,
)
from specjit._compiler.rewrite.steps import Step, Steps

START, FOLLOW = "_specjit_start", "_specjit_follow"
_AT, _VARIABLES, _PASSED = "_specjit_at", "_specjit_variables", "_specjit_passed"
NO_STEP = -1


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(load(name), [*arguments], [])


def _tuple(names: Collection[str]) -> ast.Tuple:
    return ast.Tuple([*map(load, sorted(names))], ast.Load())


def _follow_calls(nodes: Sequence[ast.AST], number: int) -> None:
    for node in [*dataflow.walk(nodes)]:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") != "super":
            node.func = at(node, _call(FOLLOW, ast.Constant(number), node.func))


def pythons_part(
    steps: Steps, like: CodeType, settled: Container[int], direct: Container[int]
) -> CodeType:
    """No stretch starts at the `settled` steps, and the calls of `direct` ones are not followed."""
    copies: dict[int, Any] = {}
    body = copy.deepcopy(steps.body, copies)
    numbers = {copies[id(statement)]: step.number for statement, step in steps.of.items()}

    def guarded(statement: ast.stmt) -> ast.stmt:
        number, blocks = numbers.get(statement, NO_STEP), [*blocks_of(statement)]
        if number not in direct and not isinstance(statement, dataflow.SCOPES):
            parts = ast.iter_child_nodes(statement)
            _follow_calls([each for each in parts if isinstance(each, ast.expr)], number)
        for block in blocks:
            block[:] = map(guarded, block)
            if not isinstance(statement, ast.If):  # It may follow a later step, as a trip does.
                block.insert(0, at(block[0], assign(_AT, ast.Constant(0))))
        if number == NO_STEP:
            return statement
        test: ast.expr = ast.Compare(load(_AT), [ast.LtE()], [own := ast.Constant(number)])
        if number not in settled:
            start = ast.NamedExpr(ast.Name(_AT, ast.Store()), _call(START, own, load(_VARIABLES)))
            test = ast.BoolOp(ast.And(), [test, ast.Compare(start, [ast.Eq()], [own])])
        return at(statement, ast.If(test, [statement], []))

    first = [assign(_AT, ast.Constant(0)), assign(_VARIABLES, thunk(_tuple(steps.variables)))]
    arguments = bare(copy.deepcopy(steps.definition.args))
    function = define(FUNCTION, arguments, [*first, *map(guarded, body)])
    whole = enclosed(function, steps.found.class_name, (START, FOLLOW, *like.co_freevars))
    return functions.compiled(at(steps.definition, whole), like, [START, FOLLOW])[0]


class Outlined(NamedTuple):
    function: FunctionType
    """From the `inputs` to a tuple of the `outputs`."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    dead: Names
    """The other variables that it assigns, whose old values Python lets go of."""


def captured_outside(steps: Steps, stretch: Sequence[Step]) -> Names:
    """The variables that some function or generator, made elsewhere, may read at any time."""
    inside = {_place(node) for node in dataflow.walk(step.node for step in stretch)}
    return frozenset().union(*(read for it, read in steps.closures if _place(it) not in inside))


def _place(node: Any) -> tuple[object, ...]:
    return type(node), getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def outline(
    steps: Steps,
    stretch: Sequence[Step],
    bound: Names,
    like: CodeType,
    namespace: dict[str, Any],
    passed: Callable[[], None],
) -> Outlined:
    """Only the `bound` variables have values at its start. It calls `passed` after each step."""
    stores = frozenset().union(*(step.stores for step in stretch))
    outputs = sorted(stores & (stretch[-1].live | captured_outside(steps, stretch)))
    body: list[ast.stmt] = []
    for step in stretch:
        body += copy.deepcopy(step.node), at(step.node, ast.Expr(_call(_PASSED)))
    body.append(at(body[-1], ast.Return(_tuple(outputs))))
    needed = Liveness(body, with_may_catch=True).at_start & steps.variables
    inputs = sorted(needed & bound)
    definition = define(FUNCTION, parameters(*inputs), [*declarations(needed - bound), *body])
    found = steps.found._replace(definition=at(body[0], definition))
    whole = at(definition, enclosed(definition, found.class_name, [_PASSED]))
    code = functions.compiled(whole, like, [_PASSED])[0]
    source.register(code, found)
    function = FunctionType(code, namespace, like.co_name, None, (CellType(passed),))
    return Outlined(function, inputs, outputs, stores - {*outputs})
