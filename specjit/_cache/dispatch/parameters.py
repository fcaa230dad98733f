"""Maps a function's parameters to the statics and dynamics of a call, and back."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground import origins
from specjit._ground.errors import OptionError
from specjit._ground.jax_api.trees import broadcast
from specjit._ground.objects.kinds import OMITTED, StrongToken, Wrapper
from specjit._ground.signatures import ignored
from specjit._ground.signatures.signature import LENGTHS_PARAMETER, is_dynamic, is_host_scalar
from specjit._ground.signatures.variables import ModuleReader

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)

Selection = Sequence[int | str]


class _Choice(NamedTuple):
    """An argument picked by an option, which a call may give by position or by keyword."""

    position: int | None
    name: str | None


def _parameters_of(function: Any, follow_wrapped: bool) -> list[Parameter]:
    call = type(function).__call__
    if not follow_wrapped and isinstance(function, functools.partial) and inspect.isfunction(call):
        function = MethodType(call, function)  # `inspect` may overlook a subclass's own.
    try:
        signature = inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):  # Many builtins do not say.
        signature = _ANY_ARGUMENTS
    return list(signature.parameters.values())


def _python_function(function: object) -> Any:
    """The one that declares a callable's parameters. None if it is not written in Python."""
    if type(function := origins.unbound(function)) is not FunctionType:
        function = inspect.getattr_static(type(function), "__call__", None)
    return function if type(function) is FunctionType else None


def _default_getter(function: Any, parameter: Parameter) -> Callable[[], Any]:
    """A program may replace a default, or a partial's keyword, at any time."""
    name, plain = parameter.name, _python_function(function)
    names = plain.__code__.co_varnames[: plain.__code__.co_argcount] if plain else ()
    index = names.index(name) - len(names) if name in names else None
    if isinstance(function, functools.partial) and name in function.keywords:
        return lambda: function.keywords[name]

    def declared() -> object:
        return plain.__kwdefaults__[name] if index is None else plain.__defaults__[index]

    with contextlib.suppress(AttributeError, LookupError, TypeError):  # `__signature__` may lie.
        if declared() is parameter.default:
            return declared
    return lambda: parameter.default


def _outline(function: Any) -> list[Any]:
    """All that a Python function's parameters come from."""
    if (function := _python_function(function)) is None:
        return []
    code, defaults = function.__code__, function.__defaults__ or ()
    header = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC).bit_count()
    keywords = {name: StrongToken(v) for name, v in (function.__kwdefaults__ or {}).items()}
    return [header, code.co_varnames[:count], [*map(StrongToken, defaults)], keywords]


def _resolve(option: str, selection: Selection, declared: list[Parameter]) -> list[_Choice]:
    positional = [p for p in declared if p.kind in _POSITIONAL]
    names = [p.name for p in declared]
    kinds = {p.kind for p in declared}
    has_more = Parameter.VAR_POSITIONAL in kinds
    choices = []
    for item in selection:
        if isinstance(item, str) and (item in names or Parameter.VAR_KEYWORD in kinds):
            position = next((i for i, p in enumerate(positional) if p.name == item), None)
            choices.append(_Choice(position, item))
        elif isinstance(item, int) and (0 if has_more else -len(positional)) <= item < len(
            positional
        ):
            choices.append(_Choice(item % len(positional), positional[item].name))
        elif isinstance(item, int) and has_more:
            choices.append(_Choice(item, None))
        else:
            valid = [
                f"{name!r} ({i})" if i < len(positional) else repr(name)
                for i, name in enumerate(names)
            ]
            raise OptionError(
                f"{option} has {item!r}, which is not a parameter. "
                f"The parameters are: {', '.join(valid) or 'none'}."
            )
    return list(dict.fromkeys(choices))


def _is_partial_of_arrays(function: object, auto: bool) -> bool:
    """Whether tracing its leaves, as `filter_jit` does, leaves it all that `jax.jit` does."""
    leaves = [*filter(is_dynamic, jax.tree.leaves(function))]
    others = (leaf for leaf in leaves if not isinstance(leaf, jax.Array))
    has_arrays = any(isinstance(leaf, jax.Array) for leaf in leaves)
    return has_arrays and all(auto and is_host_scalar(leaf) for leaf in others)


def _own_state(function: object, auto: bool) -> Any:
    """A pytree is an argument of its own calls, whatever it wraps."""
    if not jax.tree_util.is_tree_node(type(function)):
        return _state_of(function)
    is_argument = not isinstance(function, functools.partial) or _is_partial_of_arrays(
        function, auto
    )
    return function if is_argument else _state_of(function)


def _state_of(function: Any) -> Any:
    """What a callable carries besides its code: `self`, a partial's arguments, or itself."""
    if isinstance(function, functools.partial):
        return _state_of(function.func), function.args, function.keywords
    if isinstance(function, MethodType):
        return function.__self__
    is_code = isinstance(function, FunctionType | BuiltinFunctionType | type)
    if is_code or origins.library_name(function):
        return None
    if isinstance(function, Wrapper) or "__wrapped__" in getattr(function, "__dict__", ()):
        return _state_of(function.__wrapped__)
    return function


class Parameters:
    """The `ParameterMap` of one function.

    Statics are its own state, the static parameters, then the statics picked out of `*args` and
    `**kwargs`. Dynamics are its own state if that is a pytree, then the other parameters,
    and with `has_lengths` a hidden one for the true lengths of padded arrays.
    """

    def __init__(
        self,
        function: Any,
        static: Selection = (),
        donate: Selection = (),
        in_shardings: object = None,
        own_signature: bool = True,
        ignore: Sequence[str] = (),
        has_lengths: bool = False,
        auto: bool = False,
    ) -> None:
        # A wrapper's own signature says how to call it; the one that it copies only gives names.
        self.all = _parameters_of(function, follow_wrapped=not own_signature)
        self._outline = _outline(function)
        if isinstance(function, BuiltinFunctionType | np.ufunc):  # Their defaults only describe.
            self.all = list(_ANY_ARGUMENTS.parameters.values())
        optional = (p for p in self.all if p.default is not Parameter.empty)
        self.defaults = {p.name: _default_getter(function, p) for p in optional}
        declared = self._declared = _parameters_of(function, follow_wrapped=True)
        self._named_positions = sum(p.kind in _POSITIONAL for p in self.all)
        own = {p.name for p in self.all}
        self._statics = _resolve("static", static, declared)
        self._donated = _resolve("donate", donate, declared)
        if both := set(self._statics) & set(self._donated):
            raise OptionError(f"{both.pop().name!r} cannot be both static and donated.")
        self._in_shardings = tuple(in_shardings) if type(in_shardings) is list else in_shardings
        self.extra_statics = [choice for choice in self._statics if choice.name not in own]
        chosen = {choice.name for choice in self._statics}
        self.static = [p for p in self.all if p.name in chosen]
        self.dynamic = [p for p in self.all if p.name not in chosen]

        paths = [path for path in map(ignored.parse, ignore) if path.name in own]
        self.ignored = {name: [p for p in paths if p.name == name] for _, name, _ in paths}
        """By parameter, the parts that the binder hides from the signature."""
        self.function, self.reader = function, ModuleReader()
        self.with_bool_inputs = frozenset[int]()
        self.state = _own_state(function, auto)
        is_owner = self.state is function or isinstance(function, MethodType)
        is_tree = is_owner and jax.tree_util.is_tree_node(type(self.state))
        self.dynamic_state = self.state is not None and is_tree
        self.static_state = self.state is not None and not is_tree
        self.static_names: tuple[str, ...] = (
            *["self"] * self.static_state,
            *(p.name for p in self.static),
            *(choice.name or f"args[{choice.position}]" for choice in self.extra_statics),
        )
        self.has_lengths = has_lengths
        self.dynamic_names: tuple[str, ...] = (
            *["self"] * self.dynamic_state,
            *(p.name for p in self.dynamic),
            *[LENGTHS_PARAMETER] * has_lengths,
        )
        positional = tuple(p.name for p in self.all if p.kind in _POSITIONAL)
        is_simple = len(positional) == len(self.all) and not self.ignored
        self._is_positional = is_simple and positional == self.dynamic_names
        """Whether the dynamics are the arguments as they are, for which a fallback is quicker."""

    def are_outdated(self) -> bool:
        """Whether the function has had its parameters or defaults changed in place."""
        return _outline(self.function) != self._outline

    def outdate(self) -> None:
        self._outline = [None]

    def places_of(self, option: str, name: str) -> list[tuple[int, int | str | None]]:
        """The dynamics that may hold an argument, with its key in `*args` or `**kwargs`."""
        if name in self.dynamic_names:
            return [(self.dynamic_names.index(name), None)]
        (choice,) = _resolve(option, [name], self._declared)
        if choice in self._statics:
            raise OptionError(f"{name!r} cannot be both static and {option}.")
        keys: dict[Any, int | str] = {Parameter.VAR_KEYWORD: name}
        if choice.position is not None:
            keys[Parameter.VAR_POSITIONAL] = choice.position - self._named_positions
        return [
            (self.dynamic_names.index(p.name), keys[p.kind]) for p in self.dynamic if p.kind in keys
        ]

    def _index_in_args(self, choice: _Choice, count: int) -> int | None:
        if choice.position is None:
            return None
        index = choice.position + (count if choice.position < 0 else -self._named_positions)
        return index if 0 <= index < count else None

    def pick_statics(
        self, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        """Take the statics out of `*args`, leaving None, and out of `**kwargs`."""
        picked, rest = [], list(args)
        for choice in self.extra_statics:
            if (index := self._index_in_args(choice, len(args))) is not None:
                picked.append(args[index])
                rest[index] = None
            else:
                picked.append(kwargs.pop(choice.name or "", OMITTED))
        return picked, tuple(rest)

    def arguments(
        self, statics: Sequence[Any], dynamics: Sequence[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        if self._is_positional and not any([value is OMITTED for value in dynamics]):  # noqa: C419
            return [*dynamics], {}
        values = dict(zip(self.dynamic_names, dynamics, strict=True))
        named = statics[self.static_state :]
        values.update(zip((p.name for p in self.static), named, strict=False))
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for parameter in self.all:
            value = values[parameter.name]
            if parameter.name in self.ignored:
                value = ignored.reveal(value, self.ignored[parameter.name])
            if parameter.kind in _POSITIONAL:
                args.append(self.defaults[parameter.name]() if value is OMITTED else value)
            elif parameter.kind is Parameter.KEYWORD_ONLY:
                # The default may be a partial's keyword, of which a trace has its own copy.
                kwargs.update({} if value is OMITTED else {parameter.name: value})
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                args += value
            else:
                kwargs.update(value)
        for choice, value in zip(self.extra_statics, named[len(self.static) :], strict=True):
            index = self._index_in_args(choice, len(args) - self._named_positions)
            if index is not None:
                args[self._named_positions + index] = value
            elif value is not OMITTED:
                kwargs[choice.name or ""] = value
        return args, kwargs

    def revealed(self, dynamics: Sequence[object]) -> tuple[Any, ...]:
        named = zip(self.dynamic_names, dynamics, strict=True)
        return tuple(ignored.reveal(value, self.ignored.get(name, ())) for name, value in named)

    def callee(self, function: Callable[..., Any], dynamics: Sequence[object]) -> Any:
        if self.dynamic_state and function is self.state:
            return dynamics[0]
        if (
            self.dynamic_state
            and isinstance(function, MethodType)
            and function.__self__ is self.state
        ):
            return MethodType(function.__func__, dynamics[0])
        return function

    def _picks(self, choices: list[_Choice], key: int | str, count: int) -> bool:
        """Whether an argument is chosen, by its keyword or its place among `count` positional."""
        if isinstance(key, str):
            return any(choice.name == key for choice in choices)
        whole = [p.name for p in self.all if p.kind is Parameter.VAR_POSITIONAL]
        return any(
            choice.position in (key, key - count)
            or (key >= self._named_positions and choice.name in whole)
            for choice in choices
        )

    def is_static(self, key: int | str, count: int) -> bool:
        return self._picks(self._statics, key, count)

    def is_donated(self, key: int | str, count: int) -> bool:
        return self._picks(self._donated, key, count)

    def _spread(self, dynamics: Sequence[Any]) -> Iterator[tuple[int | str, int, Any]]:
        """Each argument in the order of the leaves: its key, the count for `_picks`, its value."""
        if self.dynamic_state:
            yield "", 0, dynamics[0]
        for parameter, value in zip(self.dynamic, dynamics[self.dynamic_state :], strict=False):
            if parameter.kind is Parameter.VAR_POSITIONAL:
                first = self._named_positions
                yield from ((i, first + len(value), item) for i, item in enumerate(value, first))
            elif parameter.kind is Parameter.VAR_KEYWORD:
                yield from ((name, 0, value[name]) for name in sorted(value))
            elif parameter.kind is Parameter.KEYWORD_ONLY:
                yield parameter.name, 0, value
            else:
                yield self.all.index(parameter), 0, value
        if self.has_lengths:
            yield "", 0, dynamics[-1]

    def is_variadic(self, index: int) -> bool:
        kinds = (p.kind for p in self.dynamic if p.name == self.dynamic_names[index])
        return next(kinds, None) in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

    def donated(self, dynamics: Sequence[object]) -> list[tuple[Any, bool]]:
        return [(value, self.is_donated(key, n)) for key, n, value in self._spread(dynamics)]

    def in_shardings(self, dynamics: Sequence[object]) -> list[Any] | None:
        if (asked := self._in_shardings) is None:
            return None
        remaining = list(asked) if type(asked) is tuple else None
        shardings = []
        for key, count, value in self._spread(dynamics):
            prefix = None
            if isinstance(key, int) and not self.is_static(key, count):
                prefix = asked if remaining is None else remaining.pop(0) if remaining else None
            shardings += broadcast(prefix, value, "in_shardings")
        if remaining:
            raise OptionError("in_shardings has more entries than there are dynamic arguments.")
        return shardings
