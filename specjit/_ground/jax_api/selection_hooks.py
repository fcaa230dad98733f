"""Steps in where `jnp` needs to know which entries of a traced array are not zero."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from specjit._ground.jax_api.features import MASKS
from specjit._ground.jax_api.patch import InPlace, Patch
from specjit._ground.jax_api.stand_ins import as_array
from specjit._ground.python.trace_state import current

_Indexer = MASKS.need(".numpy.indexing:NDIndexer")
_IndexType = MASKS.need(".numpy.indexing:IndexType")
MASKS.need(".numpy.indexing:ParsedIndex.consumed_axes")
# They ask for a concrete array only to explain why `nonzero` is about to fail.
_ASK_EARLY = {
    MASKS.need(f".numpy.{name}.__code__")
    for name in ("setops:unique", "setops:_unique", "setops:setdiff1d", "lax_numpy:compress")
}

Selector = Callable[[Any], Sequence[Any] | None]
"""Gives `jnp.nonzero` of a traced mask, or None to leave it to JAX."""


def depth() -> int:
    return len(current.selectors)


def _lacks_value(array: Any) -> bool:
    is_traced = bool(current.selectors) and isinstance(array, jax.core.Tracer)
    return is_traced and array.to_concrete_value() is None


def _select(mask: object) -> Sequence[Any] | None:
    mask = as_array(mask)
    return next(filter(None, (select(mask) for select in reversed(current.selectors))), None)


def _selecting_nonzero(nonzero: Any) -> Any:
    def selected(a: Any, **options: Any) -> Any:
        is_plain = all(value is None for value in options.values())
        if is_plain and _lacks_value(a) and (found := _select(a if a.dtype == bool else a != 0)):
            return tuple(found)
        return nonzero(a, **options)

    return selected


def _expanded(index: Any, position: int, shape: Sequence[object]) -> list[Any]:
    if index.typ != _IndexType.BOOLEAN or not _lacks_value(index.index):
        return [index]
    if index.index.shape != (expected := tuple(shape[axis] for axis in index.consumed_axes)):
        raise IndexError(
            f"boolean index did not match shape of indexed array in index {position}: "
            f"incompatible shapes {index.index.shape} and {expected}"
        )
    if not (found := _select(index.index)):
        return [index]
    pairs = zip(found, index.consumed_axes, strict=True)
    return [type(index)(each, _IndexType.ARRAY, (axis,)) for each, axis in pairs]


def _is_gathered(index: object) -> bool:
    is_strided = isinstance(index.index, slice) and index.index.step is not None
    return bool(is_strided or index.typ == _IndexType.ARRAY)


def _selecting_indices(expand: Any) -> Any:
    def expanded(indexer: Any) -> Any:
        parts = (_expanded(each, at, indexer.shape) for at, each in enumerate(indexer.indices))
        indices = [index for part in parts for index in part]
        for index in filter(_is_gathered, indices):
            # A gather would ask only after JAX had passed over its shortcut for an empty result.
            with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
                _ = indexer.shape[index.consumed_axes[0]] > 0
        return expand(_Indexer(shape=indexer.shape, indices=indices))

    return expanded


def _asking_later(concrete_or_error: Any) -> Any:
    def concrete(force: Any, val: Any, context: str = "") -> Any:
        if force is None and sys._getframe(1).f_code in _ASK_EARLY and _lacks_value(val):
            return val
        return concrete_or_error(force, val, context)

    return concrete


_patch = Patch(
    # `jnp.nonzero` itself must stay, since a function that reads it has it as a fact.
    (InPlace(jax.numpy.nonzero), "body", _selecting_nonzero),
    (*MASKS.place(".numpy.indexing:NDIndexer.expand_bool_indices"), _selecting_indices),
    (*MASKS.place(".core:concrete_or_error"), _asking_later),
)


@contextlib.contextmanager
def selecting(selector: Selector) -> Iterator[None]:
    """On this thread, offer `selector` each mask that JAX would refuse."""
    with current.having(selectors=(*current.selectors, selector)), _patch.held():
        yield
