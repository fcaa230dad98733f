"""Relaxes two of JAX's checks of shapes, which refuse symbolic lengths that the rules can run."""

import operator
from types import SimpleNamespace
from typing import Any

from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.jax_api.features import PADDING
from specjit._ground.jax_api.patch import InPlace, Patch


def _letting_symbols_pass(module: Any) -> Any:
    """A strided convolution pads by a symbolic amount, which JAX's own derivative refuses."""

    def index(size: Any) -> Any:
        return size if is_symbolic(size) else operator.index(size)

    return SimpleNamespace(**vars(module) | {"index": index})


def _letting_batches_be_empty(shape_rule: Any) -> Any:
    """A gather takes 1 entry from each batch axis, and JAX would ask whether there is one."""

    def result_shape(operand: Any, indices: Any, **params: Any) -> Any:
        batch = params["dimension_numbers"].operand_batching_dims
        sizes = tuple(
            0 if axis in batch and is_symbolic(operand.shape[axis]) else size
            for axis, size in enumerate(params["slice_sizes"])
        )
        return shape_rule(operand, indices, **params | {"slice_sizes": sizes})

    return result_shape


PADDING.need(".lax.convolution:operator")
relaxed = Patch(
    (PADDING.need(".lax:convolution"), "operator", _letting_symbols_pass),
    (InPlace(PADDING.need(".lax.slicing:_gather_shape_rule")), "body", _letting_batches_be_empty),
)
