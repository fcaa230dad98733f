"""Concrete arrays: where they are, and how to make one like another."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format

from specjit._ground.jax_api.features import COMPILING

ConcreteArray: Any = COMPILING.need(".array:ArrayImpl")
aval_of: Callable[[Any], Any] = COMPILING.need(".core:shaped_abstractify")
concrete_value: Callable[[Any], Any] = COMPILING.need(".core:to_concrete_value")
_batched_device_put = COMPILING.need(".interpreters.pxla:batched_device_put")
_is_default_layout = COMPILING.need(".interpreters.pxla:is_default_layout")
_canonicalize = COMPILING.need(".dtypes:canonicalize_value")
COMPILING.need(".array:ArrayImpl._pjrt_layout")
COMPILING.need(".array:ArrayImpl._committed")


def forget_stale_conversion(array: Any) -> None:
    """JAX keeps the 32-bit copy of a NumPy array by identity, and misses a change in place."""
    if type(array) is np.ndarray and array.dtype.kind in "iufc" and weakref.getweakrefcount(array):
        converted = _canonicalize(array)
        if converted.dtype != array.dtype and (
            np.asarray(converted).tobytes() != array.astype(converted.dtype).tobytes()
        ):
            for reference in weakref.getweakrefs(converted):  # As if the copy had died.
                if reference.__callback__:
                    reference.__callback__(reference)


def fetch(array: Any) -> Any:
    """A small array's values as Python's, also where implicit transfers are disallowed."""
    try:
        return np.asarray(array).tolist()  # Quicker than `device_get`.
    except jax.errors.JaxRuntimeError:
        return jax.device_get(array).tolist()


def spans_processes(array: Any) -> bool:
    return type(array) is ConcreteArray and not array.is_fully_addressable


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """For an array that spans processes, each of them has to call this."""
    if spans_processes(array) and not array.is_fully_replicated:
        array = jax.device_put(array, array.sharding.update(spec=jax.sharding.PartitionSpec()))
    return np.asarray(array)


def type_test(array: Any) -> Callable[[str, Callable[[object], str]], str]:
    """Writes a quick test that another array has this one's type, and is as uncommitted."""
    cls, impl, data = (
        type(array),
        getattr(array, "_impl", None),
        getattr(array, "_base_array", array),
    )
    aval = data.aval if type(data) is ConcreteArray and not data.committed else None

    def code(name: str, hold: Callable[[object], str]) -> str:
        tests = [f"type({name}) is {hold(cls)}"]
        if impl is not None:  # A typed key works out its aval anew each time.
            tests += [f"{name}._impl is {hold(impl)}"]
            name = f"{name}._base_array"
        tests += [f"{name}.aval is {hold(aval)}", f"not {name}._committed"]
        return " and ".join(tests) if aval else ""

    return code


def put_like(values: np.ndarray[Any, Any], model: object) -> Any:
    """Put host values where the array `model` is. On one device, keep its weak type too."""
    if spans_processes(model):
        return jax.make_array_from_callback(values.shape, model.sharding, values.__getitem__)
    if model.sharding.num_devices > 1:
        return jax.device_put(values, model.sharding)
    aval = model.aval.update(shape=values.shape)
    devices = list(model.devices())
    return _batched_device_put(aval, model.sharding, [values], devices, model.committed)


def aval_and_placement(leaf: object) -> tuple[Any, Any]:
    if type(leaf) is ConcreteArray:
        return leaf.aval, placement_of(leaf) if leaf.committed else None
    return aval_of(leaf), leaf.sharding if getattr(leaf, "committed", False) else None


def placement_of(committed: object) -> Any:
    """The sharding of a committed array or a ShapeDtypeStruct, or its Format if that says more."""
    if type(committed) is ConcreteArray and committed.ndim > 1 and not committed.is_deleted():
        key = committed._pjrt_layout, committed.sharding, committed.aval
        if (placement := _placements.get(key)) is None:
            if len(_placements) > 1024:
                _placements.clear()
            placement = _placements[key] = _shortest_placement(committed)
        return placement
    return _shortest_placement(committed) if committed.ndim > 1 else committed.sharding


_placements: dict[Any, Any] = {}


def _shortest_placement(committed: object) -> Any:
    layout, sharding = getattr(committed, "format", Format()).layout, committed.sharding
    is_default = not hasattr(layout, "major_to_minor") or _is_default_layout(
        layout, sharding, aval_of(committed)
    )
    return sharding if is_default else Format(layout, sharding)
