"""Runs a jaxpr that was traced with symbolic lengths, on padded arrays.

Padding may hold anything, NaN too. Each rule masks only what would otherwise reach a true entry.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from specjit._compiler.shapes import arrays, layouts, rules
from specjit._compiler.shapes.layouts import PACKED, Spread, Value
from specjit._compiler.shapes.lengths import Length, Lengths, NoRuleError, lengths_in
from specjit._compiler.shapes.table import RULES, Kind, Operation, Rule, opened
from specjit._ground.jax_api import jaxprs
from specjit._ground.jax_api.dimensions import is_symbolic, symbols_in
from specjit._ground.reasons import Reason

__all__ = ["apply", "involves_lengths", "lengths_in", "run_padded"]
_MAX_GROWTH = 1 << 27
"""In entries. A selection is padded to its whole mask, however few entries it has."""


def run_padded(
    jaxpr: Any,
    consts: Sequence[object],
    lengths: Mapping[str, Length],
    *padded_args: Array,
    differentiable: bool = True,
) -> list[Array]:
    """The jaxpr's results, with zeros after their true entries.

    Without `differentiable` it masks less, and JAX must not differentiate what it stages.
    """
    scope = Lengths(lengths)
    values = [Value(array) for array in (*consts, *padded_args)]
    results = _run_equations(jaxpr, values, scope, differentiable)
    pairs = zip(results, opened(jaxpr).outvars, strict=True)
    with _as_no_rule():
        return [_finished(scope, value, atom.aval, differentiable) for value, atom in pairs]


@contextlib.contextmanager
def _as_no_rule() -> Iterator[None]:
    """JAX may refuse what a rule stages, say for its dtype or its sharding."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError, jaxprs.ShardingTypeError) as error:
        raise NoRuleError.after(error) from error


def _finished(lengths: Lengths, value: Value, aval: Any, differentiable: bool) -> Any:
    """A result, packed, and with no NaN in its padding for `debug_nans` to find."""
    shape = _shape(aval)
    if not any(map(is_symbolic, shape)):
        return value.array
    array = layouts.laid_out(lengths, value, shape, PACKED, differentiable)
    if arrays.has_numbers(array):
        array = arrays.where(layouts.validity(lengths, shape, range(len(shape))), array, 0)
    return _typed(array, aval)


def _run_equations(
    jaxpr: Any, inputs: Sequence[Value], lengths: Lengths, differentiable: bool
) -> list[Value]:
    """`inputs` are the constants, then the arguments. Selections are added to `lengths`."""
    run = functools.partial(apply, lengths=lengths, differentiable=differentiable)
    return jaxprs.evaluate(jaxpr, inputs, run, Value)


def evaluate(
    jaxpr: Any, operands: Sequence[Value], lengths: Lengths, differentiable: bool
) -> list[Value]:
    """Run a jaxpr that is nested in an equation."""
    inputs = [*map(Value, getattr(jaxpr, "consts", ())), *operands]
    return _run_equations(jaxpr, inputs, lengths.nested(), differentiable)


def _shape(aval: Any) -> tuple[Any, ...]:
    return tuple(getattr(aval, "shape", ()))


def involves_lengths(equation: JaxprEqn) -> bool:
    return next(lengths_in(equation), None) is not None


def apply(
    equation: JaxprEqn, operands: Sequence[Value], lengths: Lengths, differentiable: bool
) -> list[Value]:
    """Run one equation, of a jaxpr or of a trace in progress."""
    if not involves_lengths(equation):
        results = jaxprs.bind(equation, [operand.array for operand in operands])
        return [*map(Value, results)]
    op = Operation(equation, lengths, differentiable, evaluate)
    try:
        with jaxprs.context_of(equation), _as_no_rule():
            if (body := rules.calls.inlined(op)) is not None:
                values = evaluate(body, operands, lengths, differentiable)
                for variable in equation.outvars:
                    lengths.shape(_shape(variable.aval))  # A selection must not escape.
                return values
            if (rule := RULES.get(equation.primitive.name)) is None:
                raise NoRuleError
            return _follow(rule, op, operands)
    except NoRuleError as error:
        error.locate(equation)
        raise


def _spread(rule: Rule, op: Operation, operands: Sequence[Value]) -> Spread:
    """The selections that this equation can leave as they are."""
    if rule.ordered is None or not op.lengths.masks:
        return PACKED
    packed = list(rule.ordered(op))
    for operand, atom in zip(operands, op.equation.invars, strict=True):
        packed += [size for size in _shape(atom.aval) if size not in operand.spread]
    for variable in op.equation.outvars:
        packed += [size for size in _shape(variable.aval) if size not in op.lengths.masks]
    names = {name for size in packed for name in symbols_in(size)}
    return frozenset(size for size in op.lengths.masks if names.isdisjoint(symbols_in(size)))


def _check_size(op: Operation, operands: Sequence[Value]) -> None:
    """Pairs from a few selected rows fit in memory, where pairs of all the rows may not."""
    shapes = [_shape(variable.aval) for variable in op.equation.outvars]
    room = max([_MAX_GROWTH, *(np.size(operand.array) for operand in operands)])
    for shape in shapes:
        has_selection = any(size in op.lengths.masks for size in shape)
        if has_selection and (count := math.prod(op.lengths.shape(shape))) > room:
            raise NoRuleError(Reason.SELECTION_TOO_LARGE(count=count))


def _follow(rule: Rule, op: Operation, operands: Sequence[Value]) -> list[Value]:
    equation, lengths = op.equation, op.lengths
    if lengths.masks:
        _check_size(op, operands)
    op.spread, op.origins = _spread(rule, op, operands), [each.origin for each in operands]

    def guarded(array: Any, aval: Any) -> Any:
        if op.differentiable and rule.kind is Kind.MIXES and arrays.is_inexact(aval):
            return op.mask(array, aval.shape, 0)
        return array

    inputs = []
    for operand, atom in zip(operands, equation.invars, strict=True):
        array = layouts.laid_out(lengths, operand, _shape(atom.aval), op.spread, op.differentiable)
        inputs.append(guarded(array, atom.aval))
    results = rule.run(op, *inputs)
    values: list[Value] = []
    for result, variable in zip(
        results if equation.primitive.multiple_results else [results], equation.outvars, strict=True
    ):
        if shape := _shape(variable.aval):
            result = guarded(arrays.resize(result, lengths.shape(shape)), variable.aval)
        origin = layouts.origin_of(equation, op.origins, len(values))
        values.append(Value(_typed(result, variable.aval), op.spread, origin))
    return values


def _typed(array: Any, aval: Any) -> Any:
    """Masking loses a weak type."""
    weak = getattr(aval, "weak_type", False)
    if getattr(jax.typeof(array), "weak_type", False) == weak:
        return array
    convert = lax.convert_element_type_p
    return convert.bind(array, new_dtype=aval.dtype, weak_type=weak, sharding=None)
