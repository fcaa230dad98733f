"""Takes apart the symbolic dimensions of `jax.export`, and relaxes two checks that refuse them."""

import functools
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from specjit._ground.jax_api.features import PADDING
from specjit._ground.jax_api.patch import InPlace, Patch

Dimension = PADDING.need(".export.shape_poly:_DimExpr")
for _name in "_DimExpr._sorted_terms", "_DimTerm._factors", "_DimFactor.operands":
    PADDING.need(f".export.shape_poly:{_name}")
PADDING.need(".export.shape_poly:_DimExpr._get_vars")


def is_symbolic(dimension: object) -> bool:
    return isinstance(dimension, Dimension)


def symbols_in(dimension: object) -> set[str]:
    return dimension._get_vars() if is_symbolic(dimension) else set()


def evaluate(
    dimension: Any, values: Mapping[str, Any], operations: Mapping[str, Callable[[Any, Any], Any]]
) -> Any:
    """`values` must add and multiply. `operations` are floordiv, mod, max and min."""
    if not is_symbolic(dimension):
        return int(dimension)

    def factor(part: object) -> Any:
        if part.var is not None:
            return values[part.var]
        operands = (evaluate(operand, values, operations) for operand in part.operands)
        return operations[part.operation](*operands)

    def term(product: object, coefficient: int) -> Any:
        factors = [factor(part) for part, power in product._factors for _ in range(power)]
        if coefficient != 1 or not factors:
            factors.append(int(coefficient))
        return functools.reduce(operator.mul, factors)

    return functools.reduce(operator.add, (term(*each) for each in dimension._sorted_terms))


def _letting_symbols_pass(module: object) -> Any:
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


relaxed_checks = Patch(
    (*PADDING.place(".lax.convolution:operator"), _letting_symbols_pass),
    (InPlace(PADDING.need(".lax.slicing:_gather_shape_rule")), "body", _letting_batches_be_empty),
)
