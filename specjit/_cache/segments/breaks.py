"""Tells from a step's syntax, and the values at hand, that it is Python's to run.

This only saves a failed trace or a needless program. The trace of a stretch refuses whatever else
has to happen on each call.
"""

import ast
import builtins
import collections
import inspect
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, ModuleType
from typing import Any, NamedTuple

import jax
import jax.experimental
import numpy as np

from specjit._compiler.rewrite import dataflow
from specjit._compiler.rewrite.steps import Step, has_work
from specjit._ground import origins
from specjit._ground.facts import hazards, undoing
from specjit._ground.integrations import for_module
from specjit._ground.jax_api import stages
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import is_constant
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import is_dynamic


class Break(NamedTuple):
    """Why Python runs a step."""

    cause: Cause | None = None
    """None if a program would gain nothing."""
    follows: bool = False
    """Whether what it calls, or hands to a library, runs in segments too."""
    brief: str = ""
    """For files, if it took a trace to find."""


NO_GAIN, PLACED = Break(), Break(None, True, "placed")
UNKNOWN: Any = type("Unknown", (), {})()
_MAX_PARTS = 10_000
_CONTAINERS = list, dict, set, collections.deque
_READERS = frozenset({"get", "items", "keys", "values", "copy"})
_FETCHING = frozenset({"item", "tolist", "block_until_ready"})
_ON_HOST: tuple[Any, ...] = (
    *(float, str, type, repr, format, input, open, next, iter),
    *(jax.block_until_ready, jax.device_get, jax.device_put, jax.effects_barrier),
    *(jax.debug.callback, jax.pure_callback, jax.experimental.io_callback),
)


def _attribute(owner: object, name: str) -> Any:
    """It runs none of the user's code. For a method, it gives the plain function."""
    if isinstance(owner, ModuleType):
        return vars(owner).get(name, UNKNOWN)
    value = UNKNOWN if owner is UNKNOWN else inspect.getattr_static(owner, name, UNKNOWN)
    return UNKNOWN if hasattr(type(value), "__set__") else value


def _module_of(function: Any, owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__ if origins.is_library_module(owner) else _module_of(function, None)
    if inspect.isfunction(function := origins.unbound(function)):
        return "" if origins.is_users_function(function) else function.__globals__["__name__"]
    if inspect.isbuiltin(function) and function.__module__:
        return str(function.__module__)
    cls = getattr(function, "__objclass__", function)
    cls = cls if isinstance(cls, type) else type(getattr(function, "__self__", function))
    return "" if kinds.is_users_class(cls) else origins.module_of(cls)


class Scope:
    """The values of the names at the start of a stretch, as its steps are looked at in turn."""

    def __init__(self, variables: Mapping[str, Any], namespace: Mapping[str, Any]) -> None:
        """The variables that are unbound are UNKNOWN."""
        self._variables, self._made = variables, dict[str, Any]()
        self._names = collections.ChainMap[str, Any](
            self._made, {**variables}, {**namespace}, vars(builtins)
        )

    def passes(self, step: Step) -> None:
        self._made.update(dict.fromkeys(step.stores, 0 if self._is_of_numbers(step) else UNKNOWN))

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return _attribute(self._value(node.value), node.attr)
        return self._names.get(node.id, UNKNOWN) if isinstance(node, ast.Name) else UNKNOWN

    def _is_of_numbers(self, step: Step) -> bool:
        nodes = (each for each in dataflow.walk([step.node]) if isinstance(each, ast.expr))
        is_plain = not any(isinstance(each, ast.Call | ast.Attribute) for each in nodes)
        types = {type(self._names.get(name, UNKNOWN)) for name in step.reads}
        return is_plain and all(cls in kinds.ATOMS or issubclass(cls, np.generic) for cls in types)

    def is_light(self, step: Step) -> bool:
        """Whether it surely does no work on arrays."""
        if isinstance(step.node, ast.Assign) and isinstance(step.node.targets[0], ast.Attribute):
            return False  # A trace that sees this write takes the attribute as an input at once.
        is_definition = isinstance(step.node, ast.FunctionDef)
        return is_definition or self._is_of_numbers(step) or not _may_work(step.node)

    def break_at(self, step: Step, appended: dataflow.Names) -> Break | None:
        if any(type(self._names.get(name)) is list for name in step.reads & appended):
            return Break(follows=True)  # Each new length would be another signature.
        if any(_is_no_input(self._variables.get(name)) for name in step.reads - self._made.keys()):
            return Break(follows=True)
        if any(undoing.is_summarized(self._names.get(name)) for name in step.reads):
            return Break(follows=True)  # A data frame is slow to compare, and is no JAX array.
        if self._only_passes_numbers(step):
            return self._break_in_call(step.node.value) or Break(follows=True)  # type: ignore[attr-defined]
        # A loop is worth a trace even so, since it may never come to its host code.
        is_loop = isinstance(step.node, ast.While | ast.For)
        nodes = [*(_surely_run(step.node) if is_loop else dataflow.walk([step.node]))]
        for found in filter(None, (self._break_in(node, step) for node in nodes)):
            if not step.is_compound:
                has_others = sum(isinstance(node, ast.Call) for node in nodes) > 1
                return found._replace(follows=found.follows or has_others)
            if found.cause:
                return Break(follows=True)
        return None

    def _only_passes_numbers(self, step: Step) -> bool:
        """As in `log(loss)` on a Python float, which is there for its effect."""
        match step.node:
            case ast.Expr(ast.Call(_, [_, *_] as args, keywords)):
                names = dataflow.read([*args, *keywords]) - self._made.keys()
                types = {type(self._names.get(name, UNKNOWN)) for name in names}
                return names == dataflow.read([*args, *keywords]) and types <= kinds.ATOMS
        return False

    def _break_in(self, node: ast.AST, step: Step) -> Break | None:
        match node:
            case ast.FormattedValue():
                return Break(Reason.HOST_CODE(action="formats a value"), follows=True)
            case ast.Subscript(holder, index, context):
                cls = type(self._value(holder))
                is_lookup = dataflow.read([index]) or not isinstance(context, ast.Load)
                if cls is np.ndarray or (cls in (*_CONTAINERS, tuple) and is_lookup):
                    return Break(follows=True)
            case ast.Call(callee) if not dataflow.read([callee]) & step.stores:
                return self._break_in_call(node)
        return None

    def _break_in_call(self, call: ast.Call) -> Break | None:
        callee = call.func
        function, name = self._value(callee), getattr(callee, "attr", "")
        owner = self._value(callee.value) if isinstance(callee, ast.Attribute) else None
        text = ast.unparse(callee)
        text = f".{name}" if text.startswith("_specjit") else text
        module = "" if function is UNKNOWN else _module_of(function, owner)
        calls_back = for_module(module).only_calls_functions
        on_host = Break(Reason.HOST_CODE(action=f"calls {text}"), calls_back)
        if name in _FETCHING or function is print:
            return on_host
        if type(function) is BuiltinMethodType:
            owner, name = function.__self__, function.__name__
        if type(owner) in _CONTAINERS:
            return None if name in _READERS else NO_GAIN
        if type(function) is kinds.LRU_CACHED:
            return NO_GAIN
        if function is UNKNOWN or not dataflow.read([*call.args, *call.keywords]) | {name} - {""}:
            return None
        is_jitted = isinstance(function, kinds.Wrapper) or stages.jit_options(function) is not None
        if is_jitted and not origins.library_name(function):
            return NO_GAIN  # It keeps its own programs, and may use up its arguments.
        if any(function is each for each in _ON_HOST) or calls_back:
            return on_host
        is_for_jax = hazards.may_be_traced_once(module) and module.partition(".")[0] != "numpy"
        return on_host if module and not is_for_jax else None


def _is_no_input(value: object) -> bool:
    """Whether it is or holds a file, a generator or the like, or has too many parts to key."""
    pending: list[Any] = [value]
    for node in pending:
        if (cls := type(node)) in (list, tuple, dict):
            pending += node.values() if cls is dict else node
        elif kinds.is_native(cls) and not (is_dynamic(node) or is_constant(node) or callable(node)):
            return not isinstance(node, ModuleType | range)
        if len(pending) > _MAX_PARTS:
            return True
    return False


def _may_work(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.AugAssign) or has_work(statement)


def _surely_run(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a loop that run in every trip."""
    yield node
    if isinstance(node, ast.If | ast.IfExp | ast.Assert):
        yield from _surely_run(node.test)
    elif not isinstance(node, dataflow.SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _surely_run(child)
