"""Python's operators and truth, on values among which are Python numbers that a program holds."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specjit._compiler.control_flow import doubles, numbers
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.numbers import COMPARISONS, EVERYTHING, MANY, Interval, Number
from specjit._compiler.control_flow.refusals import Refusal, SoftRefusal
from specjit._compiler.values.operations import is_narrowed
from specjit._compiler.values.stand_ins import is_host
from specjit._compiler.values.values import is_number
from specjit._ground.jax_api import avals, dimensions
from specjit._ground.reasons import Reason

KINDS = {"b": bool, "i": int, "u": int, "f": float}
_SIZES = Interval(1, 1 << 15), Interval(1, MANY), Interval(0, 0), Interval(-MANY, -1)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _host_number(conversion: Conversion, tracer: Array, needs_bounds: bool) -> Number:
    """An argument that is a Python number. Python checks its bounds before each call."""
    if (kind := KINDS.get(tracer.dtype.kind)) is None:
        raise Refusal(Reason.PYTHON_ARITHMETIC(action="carries a Python complex number"))
    if kind is not int or not needs_bounds:
        return Number(kind, Interval(0, 1) if kind is bool else EVERYTHING)
    if id(tracer) not in conversion.host_numbers:
        size = next((each for each in _SIZES if each.low <= tracer <= each.high), None)
        number = Number(int, size) if size else numbers.constant(int(tracer))
        conversion.host_numbers[id(tracer)] = tracer, number
    return conversion.host_numbers[id(tracer)][1]


def describe(conversion: Conversion, value: Any, needs_bounds: bool = True) -> Number | None:
    """None unless the plain call may have a Python number here."""
    if type(value) in (bool, int, float):
        return numbers.constant(value)
    if is_number(value):
        return _host_number(conversion, value, needs_bounds)
    if dimensions.is_symbolic(value):
        return Number(int, Interval(0 if value >= 0 else -MANY, MANY))
    return conversion.number_of(value)


def is_array(conversion: Conversion, value: object) -> bool:
    return isinstance(value, jax.Array) and not describe(conversion, value, needs_bounds=False)


def check_fits(number: Number) -> None:
    if number.kind is int and not numbers.limits_of(int).covers(number.interval):
        raise Refusal(Reason.PYTHON_ARITHMETIC(action="computes a Python int that may be too wide"))


def may_be_int(conversion: Conversion, value: Any) -> bool:
    """Whether it is held as a float, though the plain call may have an int."""
    number = conversion.number_of(value)
    return number is not None and number.kind is int and jnp.issubdtype(value.dtype, jnp.floating)


def operate(conversion: Conversion, name: str, *values: object) -> object:
    function = getattr(operator, f"__{name}__")
    if conversion.marks.keys().isdisjoint(map(id, values)):
        result = function(*values)
        if conversion.region and not is_number(result) and _are_hosts(values):
            raise conversion.refuse(Reason.CAN_RAISE(error="in arithmetic on its Python arguments"))
        return result
    try:
        return _with_marks(conversion, name, function, values)
    except Refusal as refusal:
        conversion.refusal = refusal
        raise


def _are_hosts(values: Sequence[object]) -> bool:
    """Python follows arithmetic on these, unless it raises or gets out of hand."""
    others = [value for value in values if not is_number(value)]
    return len(others) < len(values) and {bool, int, float}.issuperset(map(type, others))


def _with_marks(conversion: Conversion, name: str, function: Any, values: Sequence[Any]) -> object:
    # Beside a Python number, a NumPy scalar is just as wide.
    plain = [v.item() if isinstance(v, np.number | np.bool_) else v for v in values]
    arrays = [v for v in plain if describe(conversion, v, needs_bounds=False) is None]
    is_mixed = any(may_be_int(conversion, value) for value in values)
    if arrays:
        if not isinstance(array := arrays[0], jax.Array):
            if name in ("eq", "ne") and (array is None or type(array) is str):
                return name == "ne"
            raise Refusal(Reason.NUMBER_ESCAPES(function=f"an operator of {type(array).__name__}"))
        if any(map(is_narrowed, arrays)):
            raise SoftRefusal(Reason.NUMPY_IN_LOOP())
        if is_mixed and name not in COMPARISONS and not jnp.issubdtype(array.dtype, jnp.inexact):
            raise SoftRefusal(Reason.INT_OR_FLOAT())
        if name == "pow" and (exponent := conversion.number_of(values[1])) and exponent.kind is int:
            conversion.costlier += array.shape != ()
            return _integer_power(array, values[1], exponent.interval)
        return function(*values)
    operands: Any = [describe(conversion, v, name not in COMPARISONS) for v in plain]
    if is_mixed and name in (*COMPARISONS, "floordiv", "mod"):
        operands = [dataclasses.replace(each, kind=float) for each in operands]
    if name == "truediv" and is_number(values[1]) and values[1]:
        number = dataclasses.replace(
            operands[0], kind=float, interval=EVERYTHING, constants=None, counter=None
        )
    else:
        number = numbers.result_of(name, operands)
    check_fits(number)
    if name in COMPARISONS:
        if_true, if_false = numbers.confined(name, values, operands)
        number = dataclasses.replace(number, if_true=if_true, if_false=if_false)
    inputs = [jnp.asarray(v) if dimensions.is_symbolic(v) else v for v in values]
    is_double = number.kind is float and number.is_pure
    if is_double and not any(
        getattr(v, "itemsize", 8) < 8 for v in values if isinstance(v, np.floating)
    ):
        if not doubles.are_possible():
            raise Refusal(Reason.PYTHON_ARITHMETIC(action="computes a Python float"))
        return conversion.mark(conversion.doubles.operate(name, inputs), number)
    result = (_divide if name == "truediv" else function)(*inputs)
    if number.is_pure and number.kind is not bool and not any(map(_is_numpys, values)):
        result = avals.converted(result, result.dtype, weak_type=True)
    return result if any(result is value for value in values) else conversion.mark(result, number)


def _divide(dividend: float | Array, divisor: float | Array) -> Array:
    """XLA multiplies by the inverse of a divisor that is constant, and `41 / 41` is then not 1."""
    dividend = dividend * 1.0
    return dividend / jnp.where(jnp.isnan(dividend), dividend, divisor * 1.0)


def _is_numpys(value: Any) -> bool:
    return isinstance(value, np.generic) or (
        is_traced(value) and not jax.typeof(value).weak_type and value.dtype != bool
    )


def truth(conversion: Conversion, value: Any) -> Any:
    """A bool, or a traced one that a program is to decide on."""
    if not is_traced(value) or (is_host(value) and value.owner.is_decided_on_host(value)):
        return bool(value)
    value = value.owner.decided_by_program(value) if is_host(value) else value
    if number := conversion.number_of(value):
        return value if number.kind is bool else operate(conversion, "ne", value, 0)
    if value.size != 1 or (not conversion.regions and conversion.surroundings.is_literal(value)):
        return bool(value)
    return value.reshape(()) if value.dtype == bool else value.reshape(()) != 0


def verdict(conversion: Conversion, predicate: object) -> Number:
    """What is known of a result of `truth`, as the Python bool that it is in the plain call."""
    number = describe(conversion, predicate)
    if number is None or not number.is_pure:
        return Number(bool, Interval(0, 1), since=-1)
    return number


def negate(conversion: Conversion, predicate: Any) -> object:
    if not is_traced(predicate):
        return not predicate
    known = verdict(conversion, predicate)
    opposite = dataclasses.replace(
        known, constants=None, if_true=known.if_false, if_false=known.if_true
    )
    return conversion.mark(jnp.logical_not(predicate), opposite)


def surely_is_float(conversion: Conversion, value: Array) -> Array:
    """For a value that `may_be_int`: whether no int that it could be is equal to it."""
    low, high = conversion.marks[id(value)][1].interval
    return (value < low) | (value > high) | (value != jnp.round(value))


_FUNCTIONS: dict[str, tuple[Interval, Interval]] = {
    "sqrt": (Interval(0, math.inf), Interval(0, math.inf)),
    "log": (Interval(math.ulp(0), math.inf), EVERYTHING),
    "exp": (Interval(-math.inf, 700), Interval(0, math.inf)),
    **dict.fromkeys(["sin", "cos", "tanh"], (EVERYTHING, Interval(-1, 1))),
}
"""Of `math`, each with the values that it takes without an error, and those that it gives."""


def from_math(conversion: Conversion, function: Any, value: Array) -> Array | None:
    """`function(value)` for a Python number that varies. None if that could raise."""
    name, number = getattr(function, "__name__", ""), conversion.number_of(value)
    if name not in _FUNCTIONS or function is not getattr(math, name) or not doubles.are_possible():
        return None
    domain, values = _FUNCTIONS[name]
    if not (number and number.is_pure and domain.covers(number.interval)):
        return None
    if name == "sqrt":
        values = Interval(*map(math.sqrt, number.interval))
    result = conversion.doubles.operate(name, [value])
    return conversion.mark(result, Number(float, values, since=number.since))  # type: ignore[no-any-return]


def as_int(conversion: Conversion, value: Any) -> object:
    """`int(value)` for a traced scalar, or None if a program cannot hold it."""
    if value.shape or value.dtype.kind not in "biu":
        return None
    limits = None if value.dtype == bool else np.iinfo(value.dtype)
    interval = Interval(limits.min, limits.max) if limits else Interval(0, 1)
    known = conversion.number_of(value)
    number = Number(int, interval, since=-1)
    if known and known.is_pure:
        number = dataclasses.replace(known, kind=int)
    check_fits(number)
    dtype = jax.dtypes.canonicalize_dtype(int)
    return conversion.mark(avals.converted(value, dtype, weak_type=True) + 0, number)


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    """Half precision would round the exponent, and so lose the sign of `(-1) ** 257`."""
    if base.dtype.itemsize < 4:
        return (base.astype(jnp.float32) ** exponent).astype(base.dtype)
    return base**exponent


def _derivative(tangent: Array, _: Array, base: Array, exponent: Array) -> Array:
    """JAX's own goes on to `0 * 0**-1`, so that a higher derivative at 0 is NaN."""
    return tangent * exponent * _power(base, jnp.where(exponent == 0, 0, exponent - 1))


_power.defjvps(_derivative, None)


def _integer_power(base: Array, exponent: Array, interval: Interval) -> Array:
    """`x ** k` for a Python int that varies. JAX's power of two arrays is not quite the same."""
    if jnp.issubdtype(exponent.dtype, jnp.integer):
        if jnp.issubdtype(base.dtype, jnp.inexact):
            return _power(base, exponent)
        if base.dtype != bool and Interval(0, 63).covers(interval):  # JAX reads six bits.
            return base**exponent
    raise SoftRefusal(Reason.PYTHON_ARITHMETIC(action="raises an array to a Python int"))
