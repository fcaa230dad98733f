"""Stand-ins for jit and pmap, so that `print` and a debugger see real values."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self, TypeVar, overload

import jax
import jax.numpy as jnp

from specjit._cache.api.settings import JIT_OPTIONS, OWN_OPTIONS, reject_unknown
from specjit._ground import origins
from specjit._ground.errors import OptionError
from specjit._ground.jax_api import context, stages, trees


def _vmapped_pmap(
    fun: Callable[..., Any],
    axis_name: Hashable = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_size: int | None = None,
    static_broadcasted_argnums: int | Iterable[int] = (),
    devices: Any = None,
    backend: Any = None,
    donate_argnums: Any = (),
    jit_result: bool = False,
    fake_parallel_axis: bool = False,
) -> Callable[..., Any]:
    """`jax.pmap`'s interface, on one device, through `jax.vmap`."""
    asked = static_broadcasted_argnums
    static_positions = (asked,) if isinstance(asked, int) else tuple(asked)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    # cloudpickle takes all this by value, so it must name none of our private modules.
    jit: Any = stages.jit if jit_result else lambda function: function
    flatten = trees.flatten

    def along(function: Callable[[Any, Any], object], axes: object, tree: object) -> Any:
        leaves, structure = flatten(tree)
        spread = jax.tree.broadcast(axes, tree, is_leaf=lambda axis: axis is None)
        return structure.unflatten(map(function, leaves, structure.flatten_up_to(spread)))

    def add_axis(leaf: Any, axis: int | None) -> Any:
        return leaf if axis is None else jnp.expand_dims(leaf, axis)

    def place_axis(leaf: Any, axis: int | None) -> object:
        # For None, pmap takes the first device's value, where vmap would refuse a mapped one.
        return leaf[0] if axis is None or fake_parallel_axis else jnp.moveaxis(leaf, 0, axis)

    @functools.wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> object:
        if not all(-len(args) <= position < len(args) for position in static_positions):
            raise ValueError(
                f"static_broadcasted_argnums={static_positions}, but the call has only {len(args)} "
                "positional arguments. Static arguments must be passed by position."
            )
        statics = {position % len(args): args[position] for position in static_positions}
        dynamic = tuple(None if i in statics else arg for i, arg in enumerate(args))

        def one(dynamic: tuple[object, ...], kwargs: dict[str, Any]) -> object:
            return fun(*(statics.get(i, arg) for i, arg in enumerate(dynamic)), **kwargs)

        axes, operands = (in_axes, 0), (dynamic, kwargs)  # pmap maps every keyword over axis 0.
        operands = jax.tree.map(jnp.asarray, operands)  # vmap leaves unmapped ones as they are.
        if fake_parallel_axis:
            operands = along(add_axis, axes, operands)
        batched = jax.vmap(one, in_axes=axes, axis_name=axis_name, axis_size=axis_size)
        return along(place_axis, out_axes, jit(batched)(*operands))

    return mapped


F = TypeVar("F", bound=Callable[..., Any])

_COMPILE_OPTIONS = (*JIT_OPTIONS, *OWN_OPTIONS)
_COLLECTIVES = (
    "all_gather",
    "all_to_all",
    "pmax",
    "pmean",
    "pmin",
    "psum",
    "psum_scatter",
    "pswapaxes",
)


class _PmapFlags(NamedTuple):
    jit_result: bool = False
    ignore_axis_index_groups: bool = False
    fake_parallel_axis: bool = False


def _unjitted(fun: object = None, /, **options: Any) -> object:
    # A library that is first imported under a fake must not stay slow for good.
    caller = sys._getframe(1).f_code.co_filename
    if origins.is_installed(caller) and origins.is_library_file(caller):
        return stages.jit(*filter(None, [fun]), **options)
    reject_unknown(options, JIT_OPTIONS)
    return (lambda function: function) if fun is None else fun


def _ignoring_groups(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def ungrouped(*args: Any, axis_index_groups: object = None, **kwargs: Any) -> object:
        return collective(*args, **kwargs)

    return ungrouped


class _Patches:
    """Keeps JAX as the contexts now entered want it, in whatever order they leave."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entered: list[FakeContext] = []
        self._undo = contextlib.ExitStack()

    def enter(self, context: "FakeContext") -> None:
        with self._lock:
            self._entered.append(context)
            self._apply()

    def leave(self, context: "FakeContext") -> None:
        with self._lock:
            if context in self._entered:
                self._entered.reverse()
                self._entered.remove(context)
                self._entered.reverse()
                self._apply()

    def _apply(self) -> None:
        self._undo.close()
        faked = set()
        if any(context._jit for context in self._entered):
            faked.add("jit")
            self._patch(jax, "jit", _unjitted)
            was_disabled = context.set_jit_disabled_everywhere(True)
            self._undo.callback(context.set_jit_disabled_everywhere, was_disabled)
        if flags := next((c._pmap for c in reversed(self._entered) if c._pmap), None):
            faked.add("pmap")
            options = flags._asdict()
            ignores_groups = options.pop("ignore_axis_index_groups")
            self._patch(jax, "pmap", functools.partial(_vmapped_pmap, **options))
            for name in _COLLECTIVES if ignores_groups else ():
                if hasattr(jax.lax, name):
                    faked.add(name)
                    self._patch(jax.lax, name, _ignoring_groups(getattr(jax.lax, name)))
        context.faking.set_global(frozenset(faked))

    def _patch(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


_patches = _Patches()


class FakeContext:
    """Fakes jit or pmap for all threads, between `start()` and `stop()` or in a `with` block."""

    def __init__(self, jit: bool, pmap: _PmapFlags | None) -> None:
        self._jit, self._pmap = jit, pmap

    def start(self) -> None:
        _patches.enter(self)

    def stop(self) -> None:
        _patches.leave(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _function_in(args: tuple[object, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The function that a fake was given, or None, and the other positional arguments."""
    if args and (callable(args[0]) or args[0] is None):
        return args[0], args[1:]
    return kwargs.pop("fn", None), args


def _flags(
    args: tuple[object, ...], kwargs: dict[str, Any], defaults: dict[str, bool]
) -> list[bool]:
    reject_unknown(kwargs, list(defaults))
    by_position = dict(zip(defaults, args, strict=False))
    if len(args) > len(defaults) or by_position.keys() & kwargs.keys():
        raise OptionError(f"Expected a function, or each of {', '.join(defaults)} at most once.")
    values = {**defaults, **by_position, **kwargs}
    for name, value in values.items():
        if value not in (True, False):
            raise OptionError(f"Expected a function, or True or False for {name}, not {value!r}.")
    return list(map(bool, values.values()))


def _vmapped(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ignored: tuple[str, ...]
) -> object:
    _, *used = inspect.signature(_vmapped_pmap).parameters
    reject_unknown(kwargs, list(dict.fromkeys((*used, *ignored))))
    return _vmapped_pmap(fn, *args, **{name: kwargs[name] for name in used if name in kwargs})


@overload
def fake_jit(fn: F, /, **compile_options: Any) -> F: ...
@overload
def fake_jit(enable_patching: bool = True) -> FakeContext: ...
def fake_jit(*args: Any, **kwargs: Any) -> object:
    """Given a function, return it uncompiled. Given none, return a context that fakes jit.

    With `enable_patching=False` the context does nothing. Contexts may be nested and reused.
    """
    fn, args = _function_in(args, kwargs)
    if fn is None:
        (enabled,) = _flags(args, kwargs, {"enable_patching": True})
        return FakeContext(enabled, None)
    if args:
        raise OptionError("fake_jit takes its compile options by keyword.")
    reject_unknown(kwargs, _COMPILE_OPTIONS)
    return fn


@overload
def fake_pmap(
    fn: Callable[..., Any], /, axis_name: Any = None, **options: Any
) -> Callable[..., Any]: ...
@overload
def fake_pmap(
    enable_patching: bool = True,
    jit_result: bool = False,
    ignore_axis_index_groups: bool = False,
    fake_parallel_axis: bool = False,
) -> FakeContext: ...
def fake_pmap(*args: Any, **kwargs: Any) -> object:
    """Given a function, return it vmapped. Given none, return a context that fakes pmap.

    Args:
        args: The function and pmap's own arguments, or the context's flags.
        kwargs: The same by name. `enable_patching=False` makes the context do nothing,
            `jit_result` compiles the vmapped function, `ignore_axis_index_groups` drops that
            argument of collectives, and `fake_parallel_axis` adds a leading axis of 1 to the
            arguments and takes it off the results.
    """
    fn, args = _function_in(args, kwargs)
    if fn is not None:
        return _vmapped(fn, args, kwargs, ())
    enabled, *flags = _flags(args, kwargs, {"enable_patching": True, **_PmapFlags._field_defaults})
    return FakeContext(False, _PmapFlags(*flags) if enabled else None)


@overload
def fake_pmap_and_jit(
    fn: Callable[..., Any], /, axis_name: Any = None, **options: Any
) -> Callable[..., Any]: ...
@overload
def fake_pmap_and_jit(
    enable_pmap_patching: bool = True, enable_jit_patching: bool = True
) -> FakeContext: ...
def fake_pmap_and_jit(*args: Any, **kwargs: Any) -> object:
    """Both fakes. `enable_pmap_patching` and `enable_jit_patching` switch each one off."""
    fn, args = _function_in(args, kwargs)
    if fn is not None:
        return _vmapped(fn, args, kwargs, _COMPILE_OPTIONS)
    pmap, jit = _flags(args, kwargs, {"enable_pmap_patching": True, "enable_jit_patching": True})
    return FakeContext(jit, _PmapFlags() if pmap else None)
