"""The operations on NumPy arrays that a program may do in NumPy's place, since the two agree.

Any other runs in the prologue, so a missing entry costs speed and never a result.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground.jax_api.dimensions import is_symbolic


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("getitem T mT reshape transpose squeeze ravel swapaxes")
_MOVES = VIEWS | _names("copy flatten")
"""These commute with narrowing to 32 bits, so they agree for any dtype."""
COMPARISONS = _names("lt le gt ge eq ne")
_COUNTS = _names("argmax argmin")
_DIVISIONS = _names("floordiv mod pow lshift rshift")
"""On ints, these agree only for a second operand that is small and positive."""
_COMPUTATIONS = (
    COMPARISONS
    | _COUNTS
    | _DIVISIONS
    | _names("add sub mul truediv matmul neg pos abs invert and or xor astype real imag conj")
    | _names("sum prod mean std var min max any all cumsum cumprod dot clip round")
)
_KEYWORDS = _names("axis keepdims ddof decimals min max")
_LONG = 1 << 14


class Operand(NamedTuple):
    """A stand-in, as the rules see it."""

    cls: type
    dtype: Any
    """None for a Python number."""
    shape: tuple[Any, ...]
    is_exact: bool
    """Whether a program holds it with no loss beyond rounding."""


class Agreement(NamedTuple):
    """NumPy's result."""

    cls: type
    dtype: Any
    is_exact: bool


def fits(dtype: Any) -> bool:
    """Whether JAX keeps this dtype."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def _described(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return Operand(type(value), value.dtype, value.shape, fits(value.dtype))
    return value


def agreement(
    name: str, function: Callable[..., Any], given: Sequence[Any], keywords: Mapping[str, Any]
) -> Agreement | None:
    """`given` has an `Operand` for each stand-in, at any depth. None unless JAX agrees."""
    operands = [*map(_described, given)]
    arrays = [each for each in operands if type(each) is Operand and each.dtype is not None]
    is_plain = all(
        issubclass(a.cls, np.generic) or a.cls in (np.ndarray, np.memmap) for a in arrays
    )
    if not (arrays and is_plain and _KEYWORDS.issuperset(keywords)):
        return None
    try:
        if name in _MOVES:
            return _moved(name, operands[0], [*operands[1:], *keywords.values()])
        return _computed(name, function, operands, keywords) if name in _COMPUTATIONS else None
    except Exception:  # NumPy is to raise it, for the real values.
        return None


def _is_static(part: Any) -> bool:
    if type(part) is slice:
        return _is_static((part.start, part.stop, part.step))
    if type(part) in (tuple, list):
        return all(map(_is_static, part))
    return type(part) is int or part is None or part is ... or is_symbolic(part)


def _moved(name: str, array: Operand, rest: Sequence[Any]) -> Agreement | None:
    cls = np.ndarray if array.shape or name in ("reshape", "ravel", "flatten") else array.cls
    if name == "getitem":
        parts = rest[0] if type(rest[0]) is tuple else rest
        masks = [each for each in parts if type(each) is Operand and each.dtype == bool]
        others = [each for each in parts if not any(each is mask for mask in masks)]
        if list in map(type, others) or masks[1:] or not _is_static(others):
            return None
        if masks:
            is_alone = masks[0].shape and not any(type(each) is int for each in others)
            return Agreement(np.ndarray, array.dtype, array.is_exact) if is_alone else None
        # JAX would clamp an index that is out of range.
        shape = [_LONG if is_symbolic(size) else size for size in array.shape]
        index = [slice(None) if type(it) is slice else 0 if is_symbolic(it) else it for it in parts]
        cls = type(np.broadcast_to(np.zeros((), array.dtype), shape)[tuple(index)])
    return (
        Agreement(cls, array.dtype, array.is_exact)
        if name == "getitem" or _is_static(rest)
        else None
    )


def _miniature(operand: Any) -> Any:
    if type(operand) is not Operand:
        return 1 if is_symbolic(operand) else operand
    if issubclass(operand.cls, np.ndarray):
        return np.ones((1,) * len(operand.shape), operand.dtype)
    return operand.cls(1)  # type: ignore[call-arg]


def _computed(
    name: str, function: Callable[..., Any], operands: Sequence[Any], keywords: Mapping[str, Any]
) -> Agreement | None:
    arrays = [each for each in operands if type(each) is Operand and each.dtype is not None]
    # With ones, NumPy gives the type of its result. It would warn of a variance of one value.
    options = {key: _miniature(value) for key, value in keywords.items() if key != "ddof"}
    result = function(*map(_miniature, operands), **options)
    agreed = Agreement(type(result), result.dtype, True)
    if name == "astype":
        is_narrowed = result.dtype.kind == arrays[0].dtype.kind or arrays[0].is_exact
        if arrays[0].dtype.kind == "f" and result.dtype.kind in "iu" and result.dtype != np.int32:
            return None  # Out of range, NumPy wraps and JAX clips.
        return agreed if is_narrowed and fits(result.dtype) else None
    if not all(each.is_exact for each in arrays):
        return None
    if result.dtype.kind in "biu" and not _agree_on_ints(
        name, arrays, [*operands, *options.values()]
    ):
        return None
    is_count = name in _COUNTS or (name in ("sum", "cumsum") and arrays[0].dtype == bool)
    # Pixels and flags lose only rounding in 32 bits, and so does what was computed from them.
    is_coarse = all(each.dtype.itemsize <= 2 or each.dtype == np.float64 for each in arrays)
    is_rounded = result.dtype == np.float64 and is_coarse
    return agreed if fits(result.dtype) or is_count or is_rounded else None


def _agree_on_ints(name: str, arrays: Sequence[Operand], operands: Sequence[Any]) -> bool:
    ints = {each.dtype for each in arrays if each.dtype.kind in "iu"}
    if name in COMPARISONS and ints and len({each.dtype for each in arrays}) > 1:
        return False
    if any(map(is_symbolic, operands)):  # It may not fit.
        return False
    if name in _DIVISIONS and not (type(operands[1]) is int and operands[1] > 0):
        return False
    if name in ("pow", "lshift", "rshift") and operands[1] > 7:
        return False
    limits = [np.iinfo(jax.dtypes.canonicalize_dtype(dtype)) for dtype in ints]
    for each in operands if ints else ():
        if type(each) is int and not all(it.min <= each <= it.max for it in limits):
            return False
        is_number = type(each) is Operand and each.dtype is None
        if is_number and ints != {np.dtype(jax.dtypes.canonicalize_dtype(int))}:
            return False
    return True


OPERATOR_OF_UFUNC: Mapping[Any, str] = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.true_divide: "truediv",
    np.floor_divide: "floordiv",
    np.remainder: "mod",
    np.power: "pow",
    np.matmul: "matmul",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
    np.equal: "eq",
    np.not_equal: "ne",
}
"""An operator with a real NumPy array on its left reaches a stand-in as one of these."""


def operator_named(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")  # type: ignore[no-any-return]
