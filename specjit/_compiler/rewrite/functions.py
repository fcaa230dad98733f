"""Compiles a rewritten function, which shares the original's globals and cells."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import cachetools

from specjit._compiler.rewrite import dataflow, source
from specjit._compiler.rewrite.rewriter import BLOCK, FUNCTION, NEW_FRAME, Body, Fork
from specjit._ground.errors import UncompilableError
from specjit._ground.facts import hazards
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_FRAME = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint"})
_INLINE = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})


class Rewritten(NamedTuple):
    code: CodeType
    sites: list[Fork]
    captured: dataflow.Names
    replaced: list[CodeType]
    """The original and its comprehensions, which no longer run."""
    replacements: list[CodeType]

    def function(self, like: FunctionType, new_frame: Callable[..., Any]) -> FunctionType:
        """`new_frame` gets a closure over the variables of each call."""
        return twin(self.code, like, {NEW_FRAME: CellType(new_frame)})


def twin(code: CodeType, like: FunctionType, hooks: Mapping[str, CellType]) -> FunctionType:
    """`like` with other code, whose further free variables are the `hooks`."""
    if like.__closure__:
        hooks = dict(zip(like.__code__.co_freevars, like.__closure__, strict=True), **hooks)
    closure = tuple(map(hooks.__getitem__, code.co_freevars))
    made = FunctionType(code, like.__globals__, like.__name__, like.__defaults__, closure)
    made.__kwdefaults__, made.__dict__ = like.__kwdefaults__, like.__dict__
    return made


def with_function(callee: Any, replace: Callable[[FunctionType], FunctionType | None]) -> Any:
    """The callable with the Python function behind it replaced. None if there is no such thing."""
    cls = type(callee)
    if cls is FunctionType:
        return replace(callee)
    if cls is MethodType:
        inner = with_function(callee.__func__, replace)
        return inner and MethodType(inner, callee.__self__)
    if cls is functools.partial:
        inner = with_function(callee.func, replace)
        return inner and functools.partial(inner, *callee.args, **callee.keywords)
    method = next(
        (vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base)), None
    )
    if type(method) is not FunctionType:
        return None
    return with_function(MethodType(method, callee), replace)


def _inline_codes(code: CodeType) -> list[CodeType]:
    inner = (c for c in code.co_consts if type(c) is CodeType and c.co_name in _INLINE)
    return [code, *(each for constant in inner for each in _inline_codes(constant))]


def _key(code: CodeType) -> tuple[Any, ...]:
    ends = (end for _, end in source.spans(code))
    return code.co_name, code.co_firstlineno, max(ends, default=None), code.co_freevars


def _restored(code: CodeType, like: CodeType, nested: dict[Any, Any], made: list[Any]) -> CodeType:
    """With the user's own code for nested functions, and the user's name for the blocks."""
    if _key(code) in nested:
        return nested[_key(code)]  # type: ignore[no-any-return]
    is_block = code.co_name.startswith((BLOCK, FUNCTION))
    if not (is_block or code.co_name in _INLINE or code.co_name == "<lambda>"):
        raise UncompilableError(Reason.NOT_REWRITABLE(action=f"defines {code.co_name}"))
    constants = (
        _restored(each, like, nested, made) if type(each) is CodeType else each
        for each in code.co_consts
    )
    name = code.co_name if code.co_name in _INLINE else like.co_name
    made.append(
        code.replace(co_consts=tuple(constants), co_name=name, co_qualname=like.co_qualname)
    )
    return made[-1]  # type: ignore[no-any-return]


def rewritable(code: CodeType, namespace: dict[str, Any]) -> source.Found:
    """Raises UncompilableError unless other code could take its place unnoticed."""
    found = source.find(code, namespace)
    if code.co_flags & _SUSPENDS:
        raise UncompilableError(Reason.NOT_REWRITABLE(action="is a generator"))
    looks = dataflow.read([found.definition]) & _SEES_FRAME
    looks |= {"_getframe", "currentframe", "__setattr__", *hazards.BYPASSES} & {*code.co_names}
    if looks:
        raise UncompilableError(Reason.NOT_REWRITABLE(action=f"uses {min(looks)}"))
    mangled = f"_{(found.class_name or '').lstrip('_')}__"
    if found.class_name and any(name.startswith(mangled) for name in code.co_varnames):
        raise UncompilableError(Reason.NOT_REWRITABLE(action="has a variable with a private name"))
    return found


def compiled(
    enclosing: ast.stmt, like: CodeType, hooks: Collection[str]
) -> tuple[CodeType, list[CodeType]]:
    """The code of the function in `enclosing`, and all the code that is new in it."""
    try:
        module = source.compile_like(like, [enclosing])
    except SyntaxError:
        raise UncompilableError(Reason.NOT_REWRITABLE(action="has unusual syntax")) from None
    code = next(each for each in source.inner_codes(module) if each.co_name == FUNCTION)
    if not {*code.co_freevars} <= {*hooks, *like.co_freevars}:
        raise UncompilableError(Reason.NOT_REWRITABLE(action="uses super() in an unusual way"))
    replaced, made = _inline_codes(like), list[CodeType]()
    nested = (c for each in replaced for c in each.co_consts if type(c) is CodeType)
    return _restored(code, like, {_key(c): c for c in nested if c not in replaced}, made), made


def _rewrite(code: CodeType, namespace: dict[str, Any]) -> Rewritten:
    found = rewritable(code, namespace)
    body = Body(code.co_filename, copy.deepcopy(found.definition))
    new, made = compiled(body.enclosed(found.class_name, code.co_freevars), code, [NEW_FRAME])
    return Rewritten(new, body.sites, body.captured, _inline_codes(code), made)


# Each value holds its code, so the id stays its own.
@cachetools.cached(cachetools.LRUCache(1024), lambda code, _: id(code), cleanup.short_lock())
def _outcome(code: CodeType, namespace: dict[str, Any]) -> tuple[Rewritten | Cause, CodeType]:
    try:
        return _rewrite(code, namespace), code
    except UncompilableError as error:
        return error.cause, code
    except RecursionError:
        return Reason.NOT_REWRITABLE(action="has unusual syntax"), code


def rewritten(function: FunctionType) -> Rewritten | Cause:
    """The rewritten function, or what keeps it from being rewritten."""
    return _outcome(function.__code__, function.__globals__)[0]
