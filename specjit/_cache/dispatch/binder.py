"""Writes, once per function, Python code that sorts its arguments into statics and dynamics.

The code has the function's own parameters, so the interpreter does the binding: every spelling
of a call comes out the same, and a bad call raises the usual TypeError.
"""

import inspect
import weakref
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any

import jax

from specjit._cache.dispatch.fast_path import OUT_OF_STACK, RECOVERABLE, StaticKey, static_key
from specjit._cache.dispatch.parameters import Parameters
from specjit._ground.errors import OptionError
from specjit._ground.jax_api import trees
from specjit._ground.objects.kinds import OMITTED
from specjit._ground.objects.literals import is_constant, is_keyed_by_type
from specjit._ground.signatures import ignored
from specjit._ground.signatures.signature import is_dynamic

Binder = Callable[..., tuple[tuple[Any, ...], tuple[Any, ...]]]

_BIND = """
def function{header}:
    {prologue}
    return ({statics}), ({dynamics})
"""

# The hot path. A hit never leaves the `try`.
_CALL = """
def function{header}:
    {prologue}
    try:
        _sj_key, _sj_last_prng, {lasts} = _sj_memo[0]
        if _sj_prng.value is not _sj_last_prng{changed}:
            _sj_key = _sj_new_key({statics})
        _sj_world, _sj_roots = _sj_worlds.first, (_sj_function, {statics}{dynamics})
        if (_sj_lifted := _sj_world.check(_sj_roots)) is None:
            _sj_world, _sj_lifted = _sj_worlds.search(_sj_roots, _sj_world)
        if (_sj_route := _sj_fast_path.direct) is not None:
            _sj_result, _sj_outcome = _sj_route(_sj_key, _sj_world.token, _sj_lifted, {dynamics})
        else:
            _sj_route = _sj_fast_path.route
            _sj_result, _sj_outcome = _sj_route(_sj_key, _sj_world.token, _sj_lifted, _sj_roots)
        if _sj_outcome is None:
            return _sj_result
    except _sj_out_of_stack as _sj_error:
        _sj_leave_recursive_call()  # Inline, since there may be no stack left for a Python call.
        _sj_leave_recursive_call()
        _sj_leave_recursive_call()
        _sj_outcome = _sj_fast_path.recover(_sj_error, ({dynamics}))
    except _sj_recoverable as _sj_error:
        _sj_outcome = _sj_fast_path.recover(_sj_error, ({dynamics}))
    return _sj_dispatcher.resume(_sj_outcome, ({statics}), ({dynamics}))
"""


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def _stands_in(default: object) -> bool:
    """Whether giving a default as the argument would change nothing."""
    is_leaf = jax.tree_util.all_leaves([default]) and not is_dynamic(default)
    return default is None or (is_constant(default) and is_leaf)


def _generate(
    template: str, parameters: Parameters, name: str, supplied: Collection[str] = (), **names: Any
) -> Any:
    names.update(_sj_state=parameters.state, _sj_pick=parameters.pick_statics, _sj_omitted=OMITTED)
    header, variadic, filling = [], {}, []
    for parameter in parameters.all:
        own, default = parameter.name, parameter.default
        if own in supplied:
            default = None
        elif default is not Parameter.empty:
            if parameter in parameters.static or _stands_in(default):
                names[f"_sj_default_{own}"] = parameters.defaults[own]
                filling.append(f"{own} = _sj_default_{own}() if {own} is _sj_omitted else {own}")
            default = _Name("_sj_omitted")
        header.append(Parameter(parameter.name, parameter.kind, default=default))
        variadic[parameter.kind] = parameter.name
    extras = [f"_sj_extra{i}" for i in range(len(parameters.extra_statics))]
    args, kwargs = variadic.get(Parameter.VAR_POSITIONAL), variadic.get(Parameter.VAR_KEYWORD)
    pick = f"[{', '.join(extras)}], {args or '_sj_'} = _sj_pick({args or '()'}, {kwargs or '{}'})"
    statics = [p.name for p in parameters.static] + extras
    dynamics = [p.name for p in parameters.dynamic]
    if parameters.static_state or parameters.dynamic_state:
        (statics if parameters.static_state else dynamics).insert(0, "_sj_state")
    dynamics += ["None"] if parameters.has_lengths else []
    names.update(_sj_hide=ignored.hide, _sj_ignored=parameters.ignored)
    hiding = [f"{each} = _sj_hide({each}, _sj_ignored[{each!r}])" for each in parameters.ignored]
    try:
        signature = inspect.Signature(header)
    except ValueError:
        raise OptionError(f"Put {', '.join(supplied)} after the required parameters.") from None
    source = template.format(
        header=signature,
        prologue="; ".join([*filling, *[pick] * bool(extras), *hiding]),
        statics="".join(f"{static}, " for static in statics),
        lasts="".join(f"_sj_last{i}, _sj_type{i}, " for i in range(len(statics))),
        changed="".join(
            f" or {static} is not _sj_last{i} and type({static}) is not _sj_type{i}()"
            for i, static in enumerate(statics)
        ),
        dynamics="".join(f"{dynamic}, " for dynamic in dynamics),
    )
    # Under this directory, so that warnings look past it; in no file, so no wrong line is shown.
    exec(compile(source, f"{__file__}:generated", "exec"), names)
    function = names.pop("function")
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def make_binder(parameters: Parameters, name: str, supplied: Collection[str] = ()) -> Binder:
    """Callers may leave out the `supplied` parameters, which then come out as None."""
    return _generate(_BIND, parameters, name, supplied)  # type: ignore[no-any-return]


def _no_type() -> None:
    pass


def _memo_of(static: object) -> tuple[Any, Callable[[], type | None]]:
    """It keeps none of the user's objects alive."""
    if not is_keyed_by_type(static):
        return static, _no_type
    # Only tuples that hold objects are keyed by type, so theirs does not tell.
    return _no_type, _no_type if type(static) is tuple else weakref.ref(type(static))


def make_caller(parameters: Parameters, name: str, dispatcher: Any) -> Callable[..., Any]:
    # A static's key is the last one's if it is that very object, or is keyed by that type alone.
    memo: list[tuple[Any, ...]] = [(None, None, *(None, _no_type) * len(parameters.static_names))]

    def new_key(*statics: Any) -> StaticKey:
        prng = jax.default_prng_impl.value
        key = static_key(statics)
        memo[0] = key, prng, *(part for static in statics for part in _memo_of(static))
        return key

    return _generate(  # type: ignore[no-any-return]
        _CALL,
        parameters,
        name,
        _sj_dispatcher=dispatcher,
        _sj_fast_path=dispatcher.fast_path,
        _sj_worlds=dispatcher.fast_path.worlds,
        _sj_function=parameters.function,
        _sj_prng=jax.default_prng_impl,
        _sj_memo=memo,
        _sj_new_key=new_key,
        _sj_recoverable=RECOVERABLE,
        _sj_out_of_stack=OUT_OF_STACK,
        _sj_leave_recursive_call=trees.leave_recursive_call,
    )
