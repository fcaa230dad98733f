"""Compares padded with unpadded results, and says where padding leaked."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjit._cache.padding.bucket import BucketError, output_name
from specjit._ground.jax_api import buffers, trees
from specjit._ground.objects.literals import freeze

_MASK = (
    'Give the Bucket length="n", and mask what is past it: with `mask = jnp.arange(len(x)) < n`, '
    "use `jnp.mean(x, where=mask)` or `jnp.where(mask, x, 0)`. If the difference is meant, as for "
    "random draws, pass check=False."
)
_MASK_BEFORE = (
    "Masking the result is too late for gradients. Replace the padding before a norm, a division "
    "or a log: `x = jnp.where(mask, x, 1)`, or give the Bucket fill=1."
)
_NUDGES = 3


def is_inexact(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic) and bool(
        jnp.issubdtype(value.dtype, jnp.inexact)
    )


def _on_host(value: object) -> np.ndarray[Any, Any]:
    value = buffers.concrete_value(value)
    is_key = not isinstance(value.dtype, np.dtype)
    return buffers.to_host(jax.random.key_data(value) if is_key else value)


def _epsilon(dtype: object) -> float:
    return float(jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).eps)  # type: ignore[no-untyped-call]


def _tolerance(dtype: object) -> float:
    # Sums run in another order at another size, and accelerators multiply in fewer bits.
    return min(500 * _epsilon(dtype), 0.03) if jax.default_backend() == "cpu" else 0.03


def least_visible_share(outputs: object) -> float:
    """With less padding than this share of a size, even an unmasked mean is within rounding."""
    floats = filter(is_inexact, jax.tree.leaves(outputs))
    return max((5 * _tolerance(leaf.dtype) for leaf in floats), default=0)


def _nudge_size(dtype: object) -> float:
    return max(_tolerance(dtype) / 16, 2 * _epsilon(dtype))


def _nudged(value: Any, rng: np.random.Generator) -> Any:
    """The array with errors in it like those of rounding."""
    if not is_inexact(value) or not value.ndim:
        return value
    factors = 1 + _nudge_size(value.dtype) * rng.uniform(-1, 1, value.shape)
    moved = (buffers.to_host(value) * factors).astype(value.dtype)
    return buffers.put_like(moved, value) if isinstance(value, jax.Array) else moved


def _typical(sizes: np.ndarray[Any, Any]) -> float:
    sizes = sizes[sizes > 0]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def _allowance(expected: Any, nudged: Sequence[Any]) -> Any:
    """How far rounding alone can move each element.

    That follows its own size, except where large terms cancel. The nudged runs show where.
    """
    wide = expected.astype(np.complex128)
    size = np.nan_to_num(np.abs(wide), posinf=0)
    with np.errstate(invalid="ignore"):
        moves = np.nan_to_num([np.abs(other - wide) for other in nudged], posinf=0).max(0)
    tolerance = _tolerance(expected.dtype)
    if not moves.any():
        return tolerance * size.max(initial=0)
    noise = (moves + _typical(moves)) / _nudge_size(expected.dtype)
    return tolerance * (size + _typical(size) + noise)


def _difference(padded: object, unpadded: object, nudged: Sequence[object]) -> str | None:
    if not (isinstance(padded, jax.Array) and isinstance(unpadded, jax.Array)):
        is_same = padded is unpadded or freeze(padded) == freeze(unpadded)
        return None if is_same else f"it is {padded!r}, but {unpadded!r} unpadded"
    if padded.shape != unpadded.shape:
        return f"it has shape {padded.shape}, but {unpadded.shape} unpadded; check out_axes"
    ours, theirs = _on_host(padded), _on_host(unpadded)
    same = ours == theirs
    if is_inexact(theirs):
        allowance = _allowance(theirs, [_on_host(other).astype(np.complex128) for other in nudged])
        ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
        same = np.isclose(ours, theirs, rtol=0, atol=allowance, equal_nan=True)
    if same.all():
        return None
    at = np.unravel_index(np.argmin(same), same.shape)
    ours_there, theirs_there = (np.real_if_close(side[at]) for side in (ours, theirs))
    where = f" at {tuple(map(int, at))}" if at else ""
    return f"it is {ours_there:.6g}{where}, but {theirs_there:.6g} unpadded"


class Reference:
    """The unpadded result of `function(*inputs)`, and how rounding errors would move it."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> None:
        rng = np.random.default_rng(0)
        self.value = function(*inputs)
        with jax.debug_nans(False), jax.debug_infs(False):
            self._nudged = [
                function(*([_nudged(x, rng) for x in group] for group in inputs))
                for _ in range(_NUDGES)
            ]

    def part(self, pick: Callable[[Any], Any]) -> "Reference":
        part = copy.copy(self)
        part.value, part._nudged = pick(self.value), list(map(pick, self._nudged))
        return part

    def first_difference(self, padded: object) -> tuple[int, str] | None:
        leaves = map(jax.tree.leaves, (padded, self.value, *self._nudged))
        for position, (ours, theirs, *nudged) in enumerate(zip(*leaves, strict=True)):
            if difference := _difference(ours, theirs, nudged):
                return position, difference
        return None

    def compare_result(self, name: str, padded: object, what: str | None = None) -> None:
        if trees.flatten(padded)[1] != trees.flatten(self.value)[1]:
            raise BucketError(f"Padding changes the structure of {name}'s result. {_MASK}")
        if found := self.first_difference(padded):
            what = what or output_name(self.value, found[0])
            raise BucketError(
                f"Padding leaks into the result of {name}. {what} differs: {found[1]}. {_MASK}"
            )


def compare_gradients(
    name: str,
    padded: Callable[[list[Any]], Any],
    unpadded: Callable[[list[Any]], Any],
    leaves: list[Any],
    varying: Sequence[int],
    leaf_names: Sequence[str],
) -> None:
    """The functions take `leaves`, and are differentiated by those at `varying`."""

    def gradients(function: Callable[[list[Any]], Any], leaves: list[Any]) -> list[Any]:
        def differentiable(*values: Any) -> list[Any]:
            replaced = dict(zip(varying, values, strict=True))
            result = function([replaced.get(i, leaf) for i, leaf in enumerate(leaves)])
            return list(filter(is_inexact, jax.tree.leaves(result)))

        outputs, pull_back = jax.vjp(differentiable, *(leaves[i] for i in varying))
        # Equal weights would cancel through a softmax, and hide a leak.
        rng = np.random.default_rng(0)
        weights = [rng.uniform(0.5, 1.5, out.shape).astype(out.dtype) for out in outputs]
        return list(map(jnp.asarray, pull_back(weights)))

    try:
        expected = Reference(lambda leaves: gradients(unpadded, leaves), [leaves])
    except (ValueError, TypeError, NotImplementedError):  # It has only forward derivatives.
        return
    if found := expected.first_difference(gradients(padded, leaves)):
        raise BucketError(
            f"Padding leaks into the gradient of {name} with respect to "
            f"{leaf_names[varying[found[0]]]}: {found[1]}. {_MASK_BEFORE}"
        )
