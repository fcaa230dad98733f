"""Takes apart the symbolic dimensions of `jax.export`."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from specjit._ground.jax_api.features import PADDING

Dimension = PADDING.need(".export.shape_poly:_DimExpr")
for _name in "_DimExpr._sorted_terms", "_DimTerm._factors", "_DimFactor.operands":
    PADDING.need(f".export.shape_poly:{_name}")
PADDING.need(".export.shape_poly:_DimExpr._get_vars")


def is_symbolic(dimension: Any) -> bool:
    return isinstance(dimension, Dimension)


def symbols_in(dimension: Any) -> set[str]:
    return dimension._get_vars() if is_symbolic(dimension) else set()


def evaluate(
    dimension: Any, values: Mapping[str, Any], operations: Mapping[str, Callable[[Any, Any], Any]]
) -> Any:
    """`values` must add and multiply. `operations` are floordiv, mod, max and min."""
    if not is_symbolic(dimension):
        return int(dimension)

    def factor(part: Any) -> Any:
        if part.var is not None:
            return values[part.var]
        operands = (evaluate(operand, values, operations) for operand in part.operands)
        return operations[part.operation](*operands)

    def term(product: Any, coefficient: int) -> Any:
        factors = [factor(part) for part, power in product._factors for _ in range(power)]
        if coefficient != 1 or not factors:
            factors.append(int(coefficient))
        return functools.reduce(operator.mul, factors)

    return functools.reduce(operator.add, (term(*each) for each in dimension._sorted_terms))
