"""Python's built-in functions that take a decision, or give a Python number."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from specjit._compiler.control_flow import arithmetic, branches, effects
from specjit._compiler.control_flow.arithmetic import is_traced, operate, truth
from specjit._compiler.control_flow.numbers import FLOATS_ALONE
from specjit._compiler.control_flow.refusals import Refusal
from specjit._compiler.control_flow.regions import Locals
from specjit._compiler.rewrite.rewriter import Fork
from specjit._ground.jax_api import dimensions
from specjit._ground.jax_api.tracer_hooks import NumberTracer
from specjit._ground.reasons import Reason

_COLLECTIONS: tuple[type, ...] = list, tuple, type({}.values())


def connect(scope: Locals, site: Fork, is_and: bool, first: Any, second: Callable[[], Any]) -> Any:
    """`and` or `or`, between results of `truth`."""
    if not is_traced(first):
        return second() if first is is_and else first
    conversion, seen = scope.conversion, []

    def other() -> Any:
        seen.append(arithmetic.verdict(conversion, result := second()))
        return result

    arms = (other, lambda: False) if is_and else (lambda: True, other)
    result = branches.choose(scope, site, first, *arms)
    if not is_traced(result) or not seen or site in conversion.refused:
        return result
    return conversion.mark(
        result, arithmetic.verdict(conversion, first).connected(is_and, seen[-1])
    )


def _extreme(name: str, scope: Locals, site: Fork, *values: Any) -> Any:
    """Python keeps the first of equals, and so the first NaN."""
    conversion = scope.conversion

    def better(best: Any, value: Any) -> Any:
        wins = truth(conversion, operate(conversion, name, value, best))
        return branches.choose(scope, site, wins, lambda: value, lambda: best)

    items = values if values[1:] else list(effects.iterated(conversion, values[0]))
    return functools.reduce(better, items) if items else min(items)


def _quantify(is_all: bool, scope: Locals, site: Fork, values: Iterable[Any]) -> Any:
    """Python draws no item past the one that decides, which matters if drawing runs code."""
    conversion, result = scope.conversion, is_all
    is_lazy = type(values) not in _COLLECTIONS and not isinstance(values, jax.Array)
    for value in effects.iterated(conversion, values):
        result = connect(scope, site, is_all, result, functools.partial(truth, conversion, value))
        if is_lazy and is_traced(result):
            reason = Reason.NOT_A_LIST(
                function="all" if is_all else "any", cls=type(values).__name__
            )
            result = branches.guard(conversion, site, result, Refusal(reason))
        if result is (not is_all):
            break
    return result


def _sum(scope: Locals, site: Fork, values: Iterable[Any], start: Any = 0) -> Any:
    conversion = scope.conversion
    items = list(effects.iterated(conversion, values))
    if not conversion.holds_marks([start, *items]):
        return sum(items, start)
    return functools.reduce(functools.partial(operate, conversion, "add"), items, start)


def _bool(scope: Locals, site: Fork, value: Any) -> Any:
    conversion = scope.conversion
    return arithmetic.negate(conversion, arithmetic.negate(conversion, truth(conversion, value)))


def _int(scope: Locals, site: Fork, value: Any) -> Any:
    """Outside a loop or an arm it is a guard, since it is likely to be a size."""
    conversion = scope.conversion
    is_staged = conversion.region or conversion.peeling or id(value) in conversion.marks
    if is_traced(value) and type(value) is not NumberTracer and is_staged:  # noqa: SIM102
        if (number := arithmetic.as_int(conversion, value)) is not None:
            return number
    if id(value) in conversion.marks:
        raise conversion.refuse(FLOATS_ALONE)
    return int(value)


def _float(scope: Locals, site: Fork, value: Any) -> Any:
    number = scope.conversion.number_of(value)
    return (
        operate(scope.conversion, "mul", value, 1.0) if number and number.is_pure else float(value)
    )


def _power(scope: Locals, site: Fork, base: Any, exponent: Any) -> Any:
    """`jnp.power`, which like `**` treats a Python int as no array."""
    conversion = scope.conversion
    if id(exponent) in conversion.marks:
        base = jax.numpy.asarray(base) if type(base) is int else base
        if arithmetic.is_array(conversion, base):
            return operate(conversion, "pow", base, exponent)
    effects.check_call(conversion, jax.numpy.power, [base, exponent], {})
    return jax.numpy.power(base, exponent)


def item(scope: Locals, site: Fork, value: Any) -> Any:
    if value.shape or value.dtype.kind not in "biu":
        return value.item()
    return (_bool if value.dtype == bool else _int)(scope, site, value)


class TracedRange(NamedTuple):
    start: Any
    stop: Any
    step: int


def traced_range(scope: Locals, *bounds: Any) -> TracedRange | range:
    """For the head of a `for`. A Python int that is an argument becomes a literal, as elsewhere."""
    conversion = scope.conversion

    def bound(value: Any) -> Any:
        if is_traced(value) and type(value) is not NumberTracer and value.dtype.kind in "iu":
            number = (
                None
                if conversion.surroundings.is_literal(value)
                else arithmetic.as_int(conversion, value)
            )
            return operator.index(value) if number is None else number
        if dimensions.is_symbolic(value):
            known = arithmetic.describe(conversion, value)
            return conversion.mark(jax.numpy.asarray(value), known)  # type: ignore[arg-type]
        return operator.index(value)

    if not 1 <= len(bounds) <= 3:
        return range(*bounds)
    start, stop = map(bound, bounds[:2] if bounds[1:] else (0, *bounds))
    step = operator.index(bounds[2]) if bounds[2:] else 1
    if step and (is_traced(start) or is_traced(stop)):
        return TracedRange(start, stop, step)
    return range(start, stop, step)


STAGED: dict[int, tuple[Callable[..., Any], range]] = {
    id(min): (functools.partial(_extreme, "lt"), range(1, 1 << 16)),
    id(max): (functools.partial(_extreme, "gt"), range(1, 1 << 16)),
    id(all): (functools.partial(_quantify, True), range(1, 2)),
    id(any): (functools.partial(_quantify, False), range(1, 2)),
    id(sum): (_sum, range(1, 3)),
    id(abs): (lambda scope, _, value: operate(scope.conversion, "abs", value), range(1, 2)),
    id(bool): (_bool, range(1, 2)),
    id(int): (_int, range(1, 2)),
    id(float): (_float, range(1, 2)),
    id(jax.numpy.power): (_power, range(2, 3)),
    id(jax.numpy.pow): (_power, range(2, 3)),
}
"""By the built-in's id, what takes its place, and for how many positional arguments."""
