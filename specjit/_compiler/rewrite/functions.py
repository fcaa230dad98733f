"""Compiles a rewritten function, which shares the original's globals and cells."""

import copy
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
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
    original: CodeType
    code: CodeType
    sites: list[Fork]
    captured: dataflow.Names
    replaced: list[CodeType]
    """The original and its comprehensions, which no longer run."""
    replacements: list[CodeType]

    def function(self, like: FunctionType, new_frame: Callable[..., Any]) -> FunctionType:
        """`new_frame` gets a closure over the variables of each call."""
        cells = dict(zip(self.original.co_freevars, like.__closure__ or (), strict=True))
        cells[NEW_FRAME] = CellType(new_frame)
        closure = tuple(cells[name] for name in self.code.co_freevars)
        made = FunctionType(self.code, like.__globals__, like.__name__, like.__defaults__, closure)
        made.__kwdefaults__ = like.__kwdefaults__
        return made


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
    made.append(
        code.replace(co_consts=tuple(constants), co_name=like.co_name, co_qualname=like.co_qualname)
    )
    return made[-1]  # type: ignore[no-any-return]


def _check(code: CodeType, found: source.Found) -> None:
    if code.co_flags & _SUSPENDS:
        raise UncompilableError(Reason.NOT_REWRITABLE(action="is a generator"))
    looks = dataflow.read([found.definition]) & _SEES_FRAME
    looks |= {"_getframe", "currentframe", "__setattr__", *hazards.BYPASSES} & {*code.co_names}
    if looks:
        raise UncompilableError(Reason.NOT_REWRITABLE(action=f"uses {min(looks)}"))
    mangled = f"_{(found.class_name or '').lstrip('_')}__"
    if found.class_name and any(name.startswith(mangled) for name in code.co_varnames):
        raise UncompilableError(Reason.NOT_REWRITABLE(action="has a variable with a private name"))


def _rewrite(code: CodeType, namespace: dict[str, Any]) -> Rewritten:
    _check(code, found := source.find(code, namespace))
    body = Body(code.co_filename, copy.deepcopy(found.definition))
    module = source.compile_like(code, [body.enclosed(found.class_name, code.co_freevars)])
    compiled = next(each for each in source.inner_codes(module) if each.co_name == FUNCTION)
    if not {*compiled.co_freevars} <= {NEW_FRAME, *code.co_freevars}:
        raise UncompilableError(Reason.NOT_REWRITABLE(action="uses super() in an unusual way"))
    replaced, made = _inline_codes(code), list[CodeType]()
    nested = (c for each in replaced for c in each.co_consts if type(c) is CodeType)
    compiled = _restored(compiled, code, {_key(c): c for c in nested if c not in replaced}, made)
    return Rewritten(code, compiled, body.sites, body.captured, replaced, made)


# Each value holds its code, so the id stays its own.
@cachetools.cached(cachetools.LRUCache(1024), lambda code, _: id(code), cleanup.short_lock())
def _outcome(code: CodeType, namespace: dict[str, Any]) -> tuple[Rewritten | Cause, CodeType]:
    try:
        return _rewrite(code, namespace), code
    except UncompilableError as error:
        return error.cause, code
    except (SyntaxError, RecursionError):
        return Reason.NOT_REWRITABLE(action="has unusual syntax"), code


def rewritten(function: FunctionType) -> Rewritten | Cause:
    """The rewritten function, or what keeps it from being rewritten."""
    return _outcome(function.__code__, function.__globals__)[0]
