"""Takes apart the symbolic dimensions of `jax.export`."""

import functools
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from specjit._jax.features import PADDING
from specjit._jax.patch import Patch

Dimension = PADDING.need(".export.shape_poly:_DimExpr")
for _name in "_DimExpr._sorted_terms", "_DimTerm._factors", "_DimFactor.operands":
    PADDING.need(f".export.shape_poly:{_name}")
PADDING.need(".export.shape_poly:_DimExpr._get_vars")


def is_symbolic(dimension: Any) -> bool:
    return isinstance(dimension, Dimension)


def _letting_symbols_pass(module: Any) -> Any:
    def index(size: Any) -> Any:
        return size if is_symbolic(size) else operator.index(size)

    return SimpleNamespace(**vars(module) | {"index": index})


PADDING.need(".lax.convolution:operator")
in_convolutions = Patch((PADDING.need(".lax:convolution"), "operator", _letting_symbols_pass))
"""A strided convolution pads by a symbolic amount, which JAX's own derivative of it refuses."""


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
