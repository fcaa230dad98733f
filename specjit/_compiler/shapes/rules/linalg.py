"""Linear algebra and FFTs, where a length is only ever the number of separate problems."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from specjit._compiler.shapes.table import Operation, require_static, rule, unordered


@rule("cholesky eig eigh lu qr svd", unordered)
def _factorize(op: Operation, matrices: Array) -> Any:
    """An iteration on an arbitrary matrix may never end."""
    require_static("the size of the matrix", *op.shape()[-2:])
    identity = jnp.eye(matrices.shape[-2], matrices.shape[-1], dtype=matrices.dtype)
    return op.bind(op.mask(matrices, op.shape(), jnp.broadcast_to(identity, matrices.shape)))


@rule("lu_pivots_to_permutation", unordered)
def _permutation(op: Operation, pivots: Array) -> Any:
    require_static("the size of the matrix", op.shape()[-1], op.out_shape[-1])
    return op.bind(op.mask(pivots, op.shape(), 0))


@rule("triangular_solve", unordered)
def _solve(op: Operation, matrices: Array, sides: Array) -> Any:
    require_static("the size of the matrix", *op.shape()[-2:])
    return op.bind(matrices, sides)


@rule("fft", unordered)
def _fft(op: Operation, x: Array) -> Any:
    require_static("the size of the transform", *op.params["fft_lengths"])
    return op.bind(x)
