"""Makes arrays of an exact abstract type, weakness included."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from specjit._ground.jax_api.features import LOOPS

_convert = LOOPS.need(".lax.lax:_convert_element_type")
_At = LOOPS.need(".numpy.array_methods:_IndexUpdateHelper")


def array_behind_at(value: Any) -> Any:
    """The `x` of `x.at`. None for any other value."""
    return value.array if type(value) is _At else None


def is_about_slices(error: Exception) -> bool:
    """Whether JAX has refused a slice with a traced bound."""
    return type(error) is IndexError and bool(
        re.match(r"(Array s|S)lice \w+ must .*static", str(error))
    )


def converted(value: object, dtype: object, weak_type: bool) -> Any:
    aval = jax.typeof(value)
    if (aval.dtype, aval.weak_type) == (dtype, weak_type):
        return value
    return _convert(value, dtype, weak_type=weak_type)


def _varying(aval: Any) -> frozenset[Any]:
    """The axes of a `shard_map` along which it differs."""
    kind = getattr(aval, "manual_axis_type", None)
    return frozenset(kind.varying if kind else getattr(aval, "vma", ()))


def conformed(value: object, aval: Any) -> Any:
    """`value`, which may be a Python number, as an array of this type."""
    value = converted(
        value if isinstance(value, jax.Array) else jnp.asarray(value), aval.dtype, aval.weak_type
    )
    return varying_like(value, aval)


def varying_like(value: Any, aval: Any) -> Any:
    """Inside `shard_map`, `value` as one that differs between devices wherever that type does."""
    missing = _varying(aval) - _varying(jax.typeof(value))
    return lax.pcast(value, tuple(missing), to="varying") if missing else value


def scalar_beside(aval: Any, dtype: str) -> Any:
    """The type of a number that differs between devices as this type does."""
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(shape=(), dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)


def zeros(aval: Any) -> Any:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    return conformed(
        jnp.zeros(aval.shape, aval.dtype) if is_key else ad.zeros_like_aval(aval), aval
    )


def widest(avals: Sequence[object]) -> Any:
    """The type that holds each of these, which have one shape and dtype."""
    best = max(avals, key=lambda aval: len(_varying(aval)))
    return best.update(weak_type=all(aval.weak_type for aval in avals))


def stacked(aval: Any, count: object) -> Any:
    return jax.typeof(jnp.broadcast_to(zeros(aval), (count, *aval.shape)))


def select(predicate: Any, first: Any, second: Any) -> Any:
    return lax.select(predicate, jnp.asarray(first), jnp.asarray(second))


def anew(array: Any) -> Any:
    """The same value as another object, which can be told from the first by its id."""
    return lax.copy_p.bind(array)
