"""Flax: NNX, whose variables are updated in place, and Linen."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Set
from typing import Any

from specjit._ground.integrations import Integration, VariableType
from specjit._ground.jax_api import trees
from specjit._ground.jax_api.patch import Patch
from specjit._ground.origins import module_of
from specjit._ground.python.trace_state import current

_VARIABLE_FLAGS = frozenset({"eager_sharding", "has_ref", "hijax", "is_hijax", "is_mutable", "ref"})


def _nnx(name: str) -> Any:
    return getattr(sys.modules.get("flax.nnx"), name, ())


def _settings() -> dict[str, object]:
    config = getattr(sys.modules.get("flax"), "config", None)
    return {"Flax's settings": getattr(config, "_values", None)}


def _tree_attributes(node: object) -> Set[str] | None:
    stock = getattr(_nnx("Pytree"), "_pytree__flatten", None)
    is_stock = trees.pytree_rules(type(node))[:1] == (stock,)
    return vars(node).keys() - {"_pytree__nodes"} if is_stock else None


def _without_flags(node: object, metadata: Any) -> object:
    if isinstance(node, _nnx("Variable")):
        return [pair for pair in metadata if not _is_flag(pair)]
    is_flags = (module_of(type(node)), type(node).__name__) == ("flax.nnx.pytreelib", "PytreeState")
    return None if is_flags else metadata


def _bound_module(receiver: object) -> str | None:
    is_bound = getattr(receiver, "__dict__", {}).get("scope") is not None
    return "a bound Flax module" if is_bound else None


def _valid_in_our_trace(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def check(state: Any) -> bool:
        return is_valid(state) or current.writing_trace == type(state)().jax_trace

    return check


@functools.cache
def _trace_state_patch(cls: type) -> Patch:
    return Patch((cls, "is_valid", _valid_in_our_trace))


@contextlib.contextmanager
def _allowing_writes() -> Iterator[None]:
    """NNX forbids them since a tracer would be left behind, but the epilogue writes real values."""
    if (cls := getattr(sys.modules.get("flax.nnx.tracers"), "TraceState", None)) is None:
        yield
        return
    with current.having(writing_trace=cls().jax_trace), _trace_state_patch(cls).held():
        yield


def _is_flag(pair: object) -> bool:
    return type(pair) is tuple and len(pair) == 2 and pair[0] in _VARIABLE_FLAGS


INTEGRATION = Integration(
    is_pure=True,
    tests_types_safely=True,
    keeps_state=_bound_module,
    has_orderless_sets=True,
    caches=[
        "flax.ids.uuid",
        "flax.nnx.graphlib.GRAPH_REGISTRY",
        "flax.nnx.graphlib.JAX_PYTREE_REGISTRY",
        "flax.nnx.graphlib.PYTREE_REGISTRY",
        "flax.serialization._STATE_DICT_REGISTRY",
        "flax.serialization._error_context",
    ],
    # Linen's `scan` and `vmap` put lengths in a set only to raise if there are several.
    harmless_hashes=[("flax.core.lift", "inner")],
    environment_prefixes=["FLAX_"],
    settings=_settings,
    unsupported_shardings={
        "StateSharding": "nnx.StateSharding works only with nnx.jit. Shard the variables "
        "beforehand with jax.device_put, or give a pytree of shardings, as for jax.jit."
    },
    serial_numbers={("flax.ids", "FlaxId"): "id"},
    variable=VariableType(
        "flax.nnx", "Variable", "get_raw_value", "set_raw_value", "_raw_value", "_var_metadata"
    ),
    allowing_writes=_allowing_writes,
    tree_attributes=_tree_attributes,
    wrapped_dict=lambda node: "_mapping" if type(node) is _nnx("State") else None,
    without_flags=_without_flags,
)
