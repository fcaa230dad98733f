"""The state that libraries keep for `with` blocks: stacks of handlers, and thread-local settings.

No path leads to it from a call, so it is described as it was when the trace first came to it.
"""

import collections
import contextvars
import hashlib
import sys
import threading
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit._keys import kinds

State = dict[str, str]
"""By `module:name`, a digest."""
_STACKS = (list, collections.deque)
_HOLDERS = (*_STACKS, threading.local, contextvars.ContextVar)
_DEPTH, _ITEMS, _ARRAY_BYTES = 4, 64, 1 << 20


def _outline(value: Any, depth: int) -> Any:
    cls = type(value)
    if cls in kinds.ATOMS:
        return value
    if issubclass(cls, np.ndarray | np.generic | jax.Array) and not issubclass(
        cls, jax.core.Tracer
    ):
        return _array_outline(value)
    if issubclass(cls, type | FunctionType | ModuleType | np.dtype):
        return getattr(value, "__qualname__", None) or getattr(value, "name", "")
    if not depth:
        return cls.__name__
    if issubclass(cls, dict):  # An int as a key is mostly an address.
        items = [(key if type(key) is str else "", item) for key, item in dict.items(value)]
    elif issubclass(cls, (*_STACKS, tuple)):
        items = [("", item) for item in value]
    elif cls is contextvars.ContextVar:
        items = [("", value.get(None))]
    else:
        items = list(
            (
                vars(value) if isinstance(value, threading.local) else kinds.attributes_of(value)
            ).items()
        )
    return (
        cls.__name__,
        len(items),
        [(key, _outline(item, depth - 1)) for key, item in items[:_ITEMS]],
    )


def _array_outline(array: Any) -> Any:
    is_readable = not isinstance(array, jax.Array) or (
        array.is_fully_addressable and not array.is_deleted()
    )
    if not is_readable or array.size * array.dtype.itemsize > _ARRAY_BYTES:
        return array.shape
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        data = np.asarray(
            array if isinstance(array.dtype, np.dtype) else jax.random.key_data(array)
        )
    return (
        data.shape,
        str(data.dtype),
        b"" if data.dtype.hasobject else hashlib.sha256(data.tobytes()).digest(),
    )


def _digest(holder: Any) -> str:
    return hashlib.sha256(ascii(_outline(holder, _DEPTH)).encode()).hexdigest()[:16]


def _holder(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def note(state: State, code: CodeType, namespace: dict[str, Any]) -> None:
    """Add what `code`, which is about to run, names."""
    for name in code.co_names:
        is_state = issubclass(type(holder := namespace.get(name)), _HOLDERS)
        if is_state and (place := f"{namespace.get('__name__')}:{name}") not in state:
            state[place] = _digest(holder)


def first_change(state: State) -> str | None:
    """What has not been imported yet is as it starts out."""
    for place, digest in state.items():
        if (holder := _holder(place)) is not None and _digest(holder) != digest:
            return place.replace(":", ".")
    return None


def first_written(state: State) -> str | None:
    """A stack whose handlers have taken something from the trace, as a recording one does."""
    return first_change({p: d for p, d in state.items() if isinstance(_holder(p), _STACKS)})
