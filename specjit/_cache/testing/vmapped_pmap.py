"""`jax.pmap`'s interface, on one device, through `jax.vmap`."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from specjit._ground.jax_api import stages, trees

PMAP_OPTIONS = (
    "axis_name",
    "in_axes",
    "out_axes",
    "axis_size",
    "static_broadcasted_argnums",
    "devices",
    "backend",
    "donate_argnums",
)


def _along(function: Callable[[Any, Any], Any], axes: Any, tree: Any, option: str) -> Any:
    leaves, structure = trees.flatten(tree)
    return structure.unflatten(map(function, leaves, trees.broadcast(axes, tree, option)))


def vmapped_pmap(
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
    asked = static_broadcasted_argnums
    static_positions = (asked,) if isinstance(asked, int) else tuple(asked)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def add_axis(leaf: Any, axis: int | None) -> Any:
        return leaf if axis is None else jnp.expand_dims(leaf, axis)

    def place_axis(leaf: Any, axis: int | None) -> Any:
        # For None, pmap takes the first device's value, where vmap would refuse a mapped one.
        return leaf[0] if axis is None or fake_parallel_axis else jnp.moveaxis(leaf, 0, axis)

    @functools.wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= position < len(args) for position in static_positions):
            raise ValueError(
                f"static_broadcasted_argnums={static_positions}, but the call has only {len(args)} "
                "positional arguments. Static arguments must be passed by position."
            )
        statics = {position % len(args): args[position] for position in static_positions}
        dynamic = tuple(None if i in statics else arg for i, arg in enumerate(args))

        def one(dynamic: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return fun(*(statics.get(i, arg) for i, arg in enumerate(dynamic)), **kwargs)

        axes, operands = (in_axes, 0), (dynamic, kwargs)  # pmap maps every keyword over axis 0.
        operands = jax.tree.map(jnp.asarray, operands)  # vmap leaves unmapped ones as they are.
        if fake_parallel_axis:
            operands = _along(add_axis, axes, operands, "in_axes")
        batched = jax.vmap(one, in_axes=axes, axis_name=axis_name, axis_size=axis_size)
        result = (stages.jit(batched) if jit_result else batched)(*operands)
        return _along(place_axis, out_axes, result, "out_axes")

    return mapped
