"""Random numbers, which must be the very ones that the true shape would get."""

import math
from typing import Any

import jax
from jax import Array

from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.shapes.rules.movement import reshaped
from specjit._compiler.shapes.table import Kind, Operation, rule, unordered
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.reasons import Reason


def _require_generator(keys: Array, *known: str) -> None:
    if str(jax.random.key_impl(keys)) not in known:
        raise NoRuleError(Reason.PADDING_SHOWS(case="with this random generator"))


@rule("random_clone random_unwrap random_wrap", unordered)
def _relabel(op: Operation, keys: Array) -> Any:
    return op.bind(keys)


@rule("random_seed", unordered)
def _seed(op: Operation, seeds: Array) -> Any:
    _require_generator(keys := op.bind(seeds), "threefry2x32", "rbg", "unsafe_rbg")
    return keys


@rule("random_fold_in", unordered)
def _fold_in(op: Operation, keys: Array, data: Array) -> Any:
    """Not for `unsafe_rbg`, which draws for a whole batch from its first entry."""
    _require_generator(keys, "threefry2x32", "rbg")
    return op.bind(keys, data)


@rule("random_bits random_split", lambda op: op.params["shape"], Kind.KEEPS_APART)
def _draw(op: Operation, keys: Array) -> Any:
    """With partitionable Threefry, a draw depends only on its key and its flat position."""
    shape = op.params["shape"]
    _require_generator(keys, "threefry2x32")
    if op.params.get("num_streams", 1) != 1:
        raise NoRuleError(Reason.PADDING_SHOWS(case="with several streams"))
    if not any(map(is_symbolic, shape)):
        return op.bind(keys)
    if not jax.threefry_partitionable.value:
        raise NoRuleError(Reason.PADDING_SHOWS(case="without jax_threefry_partitionable"))
    if not any(map(is_symbolic, shape[1:])):
        return op.bind(keys, shape=op.lengths.shape(shape))
    count = math.prod(shape)
    flat = op.bind(keys, shape=(op.lengths.padded(count),))
    before, after = [*keys.shape, count], [*keys.shape, *shape]
    return jax.tree.map(lambda bits: reshaped(op.lengths, bits, before, after), flat)
