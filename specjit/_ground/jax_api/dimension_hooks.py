"""Makes symbolic dimensions, and hears when Python treats one as the int that it stands for.

JAX answers some such questions silently and wrongly: `n == 40` is False, and `bool(n % 2)` True.
"""

import contextlib
import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from specjit._ground.jax_api.dimensions import Dimension, is_symbolic
from specjit._ground.jax_api.features import PADDING
from specjit._ground.jax_api.patch import Patch
from specjit._ground.jax_api.stand_ins import is_stand_in

Comparison = Callable[[Any, Any], Any]
"""One of the six in `operator`."""
_MAX_STEPS = 1 << 17
"""Some seconds' worth. The gradient of six strided convolutions takes a hundredth of them."""


class DimensionListener(Protocol):
    """`frame` is the one that asks. Any method may raise."""

    def compare(
        self, how: Comparison, dimension: object, other: object, frame: FrameType
    ) -> bool | None:
        """The answer, or None to let JAX give its own."""

    def used(self, use: str, frame: FrameType) -> None:
        """`use` is "hash", "text", "number" and so on: the watcher has a reason for each."""

    def looked_up(self, name: str, frame: FrameType) -> None:
        """The symbol, or the number that it stands for, has this attribute."""


class Scope(jax.export.SymbolicScope):
    listener: DimensionListener | None = None
    compute: Callable[[str, Sequence[Any]], Any] | None = None
    """Given an operator's name and its operands, the result, or None to leave that to JAX."""
    watch_again: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    steps = 0
    """How many JAX has taken to compare its dimensions."""

    def __deepcopy__(self, memo: object) -> "Scope":
        return self


def is_length(value: object) -> bool:
    """Whether it is a symbolic dimension of our own making."""
    return type(value) is Dimension and type(value.scope) is Scope


def watched(avals: object) -> contextlib.AbstractContextManager[Any]:
    """For tracing a derivative rule, which may be long after the trace that made the symbols."""
    sizes = (size for aval in jax.tree.leaves(avals) for size in getattr(aval, "shape", ()))
    scope = next((size.scope for size in sizes if is_length(size)), None)
    return scope.watch_again() if scope and not scope.listener else contextlib.nullcontext()


def bounded_scope(bounds: dict[str, tuple[int, int]]) -> Scope:
    """A scope in which each of these symbols lies between its two bounds."""
    pairs = ((f"{name} >= {low}", f"{name} <= {high}") for name, (low, high) in bounds.items())
    return Scope([constraint for pair in pairs for constraint in pair])


def symbols(names: Sequence[str], scope: Scope) -> Sequence[Any]:
    return jax.export.symbolic_shape(", ".join(names), scope=scope)


def source_of(dimension: object, names: Mapping[str, str] = {}) -> str:
    """An expression in the symbols, or their `names`, and `floordiv`, `mod`, `max` and `min`."""
    return re.sub(
        r"\w+", lambda word: names.get(word[0], word[0]), str(dimension).replace("^", "**")
    )


_ORDERS = operator.lt, operator.le, operator.gt, operator.ge
_unpatched = {how: getattr(Dimension, f"__{how.__name__}__") for how in _ORDERS}


def decided(how: Comparison, difference: object) -> bool | None:
    """`how(difference, 0)`, or None if that depends on the symbols' values."""
    if not is_symbolic(difference):
        return bool(how(difference, 0))
    if how not in _ORDERS:
        differs = decided(operator.gt, difference) or decided(operator.lt, difference)
        return how is operator.ne if differs else None
    try:
        return bool(_unpatched[how](difference, 0))
    except jax.errors.InconclusiveDimensionOperation:
        return None


_attribute = object.__getattribute__


def _listener(dimension: object) -> DimensionListener | None:
    return getattr(_attribute(dimension, "_scope"), "listener", None)


def _comparing(how: Comparison, method: Any) -> Any:
    def compare(dimension: Any, other: Any = 0) -> Any:
        listener = _listener(dimension)
        answer = listener and listener.compare(how, dimension, other, sys._getframe(1))
        if answer is not None:
            return answer
        return method(dimension, other) if method else True  # It has no `__bool__`.

    return compare


def _test_for_zero(dimension: object) -> Comparison:
    """An order if one will do, since that is answered for JAX's own code too."""
    if decided(operator.ge, dimension):
        return operator.le
    return operator.ge if decided(operator.le, dimension) else operator.eq


def _check_divisor(dividend: object, divisor: object, frame: FrameType) -> None:
    is_python = is_symbolic(dividend) or type(dividend) in (int, float)
    listener = is_python and is_symbolic(divisor) and _listener(divisor)
    if listener and listener.compare(_test_for_zero(divisor), divisor, 0, frame):
        raise ZeroDivisionError("division by zero")


def _using(use: str, method: Any) -> Any:
    def used(dimension: Any, *arguments: Any) -> Any:
        if listener := _listener(dimension):
            listener.used(use, sys._getframe(1))
        if method is None:  # It has no `__index__`.
            raise TypeError("a symbolic dimension cannot be interpreted as an integer")
        return method(dimension, *arguments)

    return used


def _computing(name: str, is_reflected: bool, method: Any) -> Any:
    def compute(dimension: Any, other: Any, *modulo: Any) -> Any:
        operands = (other, dimension) if is_reflected else (dimension, other)
        if is_stand_in(other):  # Its own operator computes with a length as Python does.
            return NotImplemented if not is_reflected else method(dimension, other.as_array())
        if name in ("truediv", "floordiv", "mod", "divmod"):
            _check_divisor(*operands, sys._getframe(1))
        is_typed = issubclass(type(other), np.generic) and type(other) is not np.float64
        if is_typed and (listener := _listener(dimension)):  # The result would have its dtype.
            listener.used("numpy", sys._getframe(1))
        own = getattr(_attribute(dimension, "_scope"), "compute", None)
        result = own(name, operands) if own and name != "divmod" else None
        return method(dimension, other, *modulo) if result is None else result

    return compute


def visible_names(*classes: type) -> frozenset[str]:
    """Their attributes, less the private ones, which JAX reads all the time and no one else."""
    return frozenset(name for each in classes for name in dir(each) if not re.match("_[^_]", name))


# `isinstance` reads the first when the type itself does not match, and NumPy the second.
_ATTRIBUTES = {"__class__": "type", "__array_interface__": "numpy"}
_NAMES = visible_names(int, Dimension)


def _reading(method: Any) -> Any:
    def read(dimension: Any, name: str) -> Any:
        if name in _ATTRIBUTES and (listener := _listener(dimension)):
            listener.used(_ATTRIBUTES[name], sys._getframe(1))
        elif name in _NAMES and (listener := _listener(dimension)):
            listener.looked_up(name, sys._getframe(1))
        return method(dimension, name)

    return read


def _comparing_types(method: Any) -> Any:
    """JAX keeps one object for each array type, so that `==` on two never comes to their shapes."""

    def equal(aval: Any, other: Any) -> Any:
        if aval is not other and type(other) is type(aval) and aval.ndim == other.ndim:
            for sizes in zip(aval.shape, other.shape, strict=True):
                if sizes[0] is not sizes[1]:
                    _tell_of(sizes, "equal types", sys._getframe(1))
        return method(aval, other)

    return equal


def _hashing_types(method: Any) -> Any:
    def hashed(aval: Any) -> Any:
        if Dimension in map(type, aval.shape):
            _tell_of(aval.shape, "hashed type", sys._getframe(1))
        return method(aval)

    return hashed


def _tell_of(sizes: Sequence[object], use: str, frame: FrameType) -> None:
    for size in filter(is_symbolic, sizes):
        if listener := _listener(size):
            listener.used(use, frame)


def _as_exponent(to_array: Any) -> Any:
    """JAX's power of two arrays differs from that of an array and an int, as past 63."""

    def converted(dimension: Any) -> Any:
        frame = sys._getframe(1)
        name = {"power": "x2", "_operator_pow": "other"}.get(frame.f_code.co_name)
        if name and frame.f_locals.get(name) is dimension and (listener := _listener(dimension)):
            listener.used("exponent", frame)
        return to_array(dimension)

    return converted


def _iterating(method: Any) -> Any:
    def rows(tracer: Any) -> Any:
        _tell_of(getattr(tracer.aval, "shape", ())[:1], "rows", sys._getframe(1))
        return method(tracer)

    return rows


class _FreshShape(property):
    """From Python 3.14 a tuple keeps its hash, so no hook hears of one that JAX has hashed."""

    def __init__(self, shape: object) -> None:
        super().__init__(lambda tracer: (*shape.fget(tracer),))


def _on_fresh_shapes(cached: Any) -> Any:
    """This cache of JAX's would hash the caller's own tuples."""
    return lambda *shapes: cached(*((*each,) if type(each) is tuple else each for each in shapes))


def _indexing_by_value(parse: Any) -> Any:
    """JAX takes a dimension in a slice, but not in `x[n - 1]`."""

    def parse_indices(indices: tuple[Any, ...], shape: Any) -> Any:
        return parse(tuple(jnp.asarray(i) if is_length(i) else i for i in indices), shape)

    return parse_indices


def _constant_by_value(constant: Any) -> Any:
    """`psum` and `pmean` make a constant of the size of a named axis."""

    def like(example: Any, value: Any) -> Any:
        if not is_length(value):
            return constant(example, value)
        if type(example) in (int, float):
            return value * type(example)(1)
        return jnp.asarray(value).astype(jnp.result_type(example))

    return like


def _keeping_dimensions(canonicalize: Any) -> Any:
    """JAX's own gets there by an error that it keeps, in a cycle with every frame of the call."""
    return lambda size: size if is_symbolic(size) else canonicalize(size)


def _counting(step: Any) -> Any:
    """JAX's search for bounds is exponential in the nesting of `//`, `min` and `max`."""

    def counted(search: Any, scope: Any, *arguments: Any) -> Any:
        if listener := getattr(scope, "listener", None):
            scope.steps += 1
            if scope.steps > _MAX_STEPS:
                listener.used("algebra", sys._getframe(1))
        return step(search, scope, *arguments)

    return counted


_SEARCH = ".export.shape_poly_decision:_DecisionByElimination._bounds_for_sorted_terms"
_FRESH_TUPLES = (
    (jax.core.Tracer, "shape", _FreshShape),
    (*PADDING.place(".lax.lax:_broadcast_shapes_cached"), _on_fresh_shapes),
)
_COMPARISONS = {f"__{how.__name__}__": how for how in (operator.eq, operator.ne, *_ORDERS)}
_COMPARISONS["__bool__"] = operator.ne
_USES = {"__hash__": "hash", "__int__": "number", "__index__": "number"}
_USES |= dict.fromkeys(["__str__", "__repr__", "__format__"], "text")
_patch = Patch(
    *((Dimension, name, functools.partial(_comparing, how)) for name, how in _COMPARISONS.items()),
    *((Dimension, name, functools.partial(_using, use)) for name, use in _USES.items()),
    *(
        (Dimension, f"__{prefix}{name}__", functools.partial(_computing, name, bool(prefix)))
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow")
        for prefix in ("", "r")
    ),
    (Dimension, "__getattribute__", _reading),
    (jax.core.ShapedArray, "__eq__", _comparing_types),
    (jax.core.ShapedArray, "__hash__", _hashing_types),
    (Dimension, "__jax_array__", _as_exponent),
    (*PADDING.place(_SEARCH), _counting),
    (jax.core.Tracer, "__iter__", _iterating),
    *(_FRESH_TUPLES if sys.version_info >= (3, 14) else ()),
    (*PADDING.place(".numpy.indexing:_parse_indices"), _indexing_by_value),
    (*PADDING.place(".lax.lax:_const"), _constant_by_value),
    (*PADDING.place(".core:_canonicalize_dimension"), _keeping_dimensions),
)


@contextlib.contextmanager
def listening(scope: Scope, listener: DimensionListener) -> Iterator[None]:
    scope.listener = listener
    try:
        with _patch.held():
            yield
    finally:
        scope.listener = None
