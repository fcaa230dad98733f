"""Operations on Python numbers and NumPy arrays alone.

Each becomes an expression of the prologue, so it has Python's or NumPy's meaning. Where
`staging.py` knows that JAX agrees, the program does the operation itself.
"""

import cmath
import dataclasses
import dis
import math
import numbers
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any

import jax
import numpy as np

from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.values import staging
from specjit._compiler.values.boundary import (
    PYTHONS,
    Boundary,
    UnwritableError,
    is_in_converted_block,
)
from specjit._compiler.values.expressions import Expression
from specjit._compiler.values.kinds import Use
from specjit._compiler.values.staging import Operand, fits
from specjit._compiler.values.stand_ins import HostArray, HostValue, State, is_host
from specjit._ground import origins
from specjit._ground.jax_api import avals, context
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.jax_api.stand_ins import as_array
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import is_dynamic

MAX_STEPS = 10_000
_MAX_ITEMS = 64
_SYMBOLS = dict(
    zip(
        "add sub mul truediv floordiv mod matmul rshift and or xor lt le gt ge eq ne".split(),  # noqa: SIM905
        "+ - * / // % @ >> & | ^ < <= > >= == !=".split(),  # noqa: SIM905
        strict=True,
    )
)
_TEMPLATES = {name: f"{{}} {symbol} {{}}" for name, symbol in _SYMBOLS.items()} | {
    "neg": "-{}",
    "pos": "+{}",
    "invert": "~{}",
    "abs": "abs({})",
    "pow": "power({}, {})",
    "lshift": "shift({}, {})",
    "getitem": "{}[{}]",
}
_ONE_TO_ONE = frozenset({"add", "sub", "mul", "neg", "pos", "pow"})
_RING = frozenset({"add", "sub", "mul", "neg"})
"""On Python ints these never raise, and are right in a program if their last result fits."""
_PARTIAL = frozenset({"truediv", "floordiv", "mod", "pow"})
_COMBINING = frozenset({"concatenate", "einsum", "stack"})
_NUMPY_TYPES = np.float16, np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    name: str
    function: Callable[..., Any]
    template: str
    """Its code, with `{}` for each operand."""


class Operations(Boundary):
    def operate(self, name: str, *operands: Any) -> Any:
        if not self.is_open:
            return NotImplemented
        if len(operands) > 2:
            return self.call(pow, *operands)
        operation = Operation(name, staging.operator_named(name), _TEMPLATES[name])
        is_array = HostArray in map(type, operands)
        if name == "add" and self._is_sum_of_floats(operands):
            return self._summed(*operands)
        if (
            not is_array
            and name != "getitem"
            and any(type(v) in (list, tuple, str) for v in operands)
        ):
            return (
                NotImplemented  # Python goes on to repeat the sequence, or to compare identities.
            )
        try:
            return self._apply(operation, operands, {})
        except UnwritableError as error:
            (other,) = error.args
        if isinstance(other, numbers.Number) and not is_array:  # Its own operator expects a number.
            return operation.function(*(self._literal(v) if is_host(v) else v for v in operands))
        if name == "getitem" or isinstance(other, np.ndarray):
            self._refuse(Reason.NEEDS_NUMPY_VALUES())
        return NotImplemented

    def _is_sum_of_floats(self, operands: Sequence[Any]) -> bool:
        kinds = {each.state.cls if is_host(each) else type(each) for each in operands}
        is_ours = all(each.owner is self for each in operands if is_host(each))
        if not (self.is_pythons and is_ours and float in kinds and kinds <= {int, float}):
            return False
        code, at = (asker := origins.asker()).f_code, asker.f_lasti
        return "sum" in code.co_names and dis.opname[code.co_code[at]] != "BINARY_OP"

    def _summed(self, total: Any, term: Any) -> Any:
        """`sum` carries its rounding errors along, but only over real floats."""
        found = list[Expression]()
        if is_host(total) and total.state.expression.code.startswith("sum(v"):
            found += total.state.expression.operands
            before = f"*{found[0].name}"
        else:
            before = self._source(total, found)
        terms = self._expressions.add(f"({before}, {self._source(term, found)})", found, True)
        self._note(Use.ON_HOST, *filter(is_host, (total, term)))
        return self._evaluated(
            self._expressions.add(f"sum({terms.name})", [terms], True), "add", []
        )

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a function of NumPy's or Python's that computes from its arguments alone."""
        name = getattr(function, "__name__", "")
        is_mixed = any(map(_is_jaxs, _parts(args))) and function is getattr(np, name, None)
        if (
            is_mixed
            and name in _COMBINING
            and origins.is_library_file(origins.asker().f_code.co_filename)
        ):
            # A library has picked NumPy by the first operand. Under `jax.jit` it picks JAX.
            return getattr(jax.numpy, name)(*map(_as_arrays, args), **kwargs)
        template = f"{self._expressions.constant(function)}({', '.join(['{}'] * len(args))}"
        return self._call(Operation("", function, template), args, kwargs)

    def call_method(self, name: str, value: HostValue, /, *args: Any, **kwargs: Any) -> Any:
        def method(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(receiver, name)(*args, **kwargs)

        template = f"{{}}.{name}({', '.join(['{}'] * len(args))}"
        return self._call(Operation(name, method, template), (value, *args), kwargs)

    def attribute(self, name: str, value: HostValue) -> Any:
        return self._call(Operation(name, operator.attrgetter(name), f"{{}}.{name}"), [value], {})

    def _call(self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if kwargs.get("out") is not None:
            self.refuse_write()
        if "(" in (template := operation.template):
            named = "".join(f", {key}={{}}" for key in kwargs)
            template = f"{template}{named})".replace("(, ", "(")
        try:
            return self._apply(dataclasses.replace(operation, template=template), args, kwargs)
        except UnwritableError:
            args, kwargs = jax.tree.map(
                lambda v: self._literal(v) if is_host(v) else v, (args, kwargs)
            )
        return operation.function(*args, **kwargs)

    def update(self, name: str, target: HostValue, operand: object) -> Any:
        """`target += operand` and the like, on an array."""
        state = target.state
        if _is_jaxs(operand):  # NumPy gives way to it, so nothing is changed in place.
            return NotImplemented
        if self._is_assumed(target):
            self._note(Use.IN_JAX, target)
            return staging.operator_named(name)(state.tracer, operand)
        if state.is_shared or context.current_trace() is not self.trace:
            self.refuse_write()
        result = self.operate(name, target, operand)
        if not is_host(result) or (result.state.cls, result.state.dtype) != (
            state.cls,
            state.dtype,
        ):
            self.refuse_write()
        if result.aval.shape != target.aval.shape:
            self.refuse_write()
        target.state = result.state
        return target

    def _apply(self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Raises UnwritableError."""
        name, found = operation.name, list[Expression]()
        hosts = [each for each in _parts([*args, *kwargs.values()]) if is_host(each)]

        def in_jax() -> Any:
            return operation.function(
                *map(_as_arrays, args), **{k: _as_arrays(v) for k, v in kwargs.items()}
            )

        try:
            sources = [self._source(each, found) for each in (*args, *kwargs.values())]
        except UnwritableError as error:
            if not (name and (isinstance(error.args[0], jax.Array) or is_symbolic(error.args[0]))):
                raise
            ints = [each for each in hosts if each.state.cls is int]
            if is_symbolic(error.args[0]) and name in _RING and ints and self.is_pythons:
                # The length of a selection, which the prologue cannot know. The result is an int.
                return operation.function(*(self._literal(v) if is_host(v) else v for v in args))
            if is_in_converted_block() and any(map(is_narrowed, hosts)):
                self._refuse(Reason.NUMPY_IN_LOOP())
            return in_jax()
        if not (self.is_pythons or name):
            raise UnwritableError
        code, is_total = operation.template.format(*sources), False
        if name in _PARTIAL and all(each.state.dtype is None for each in hosts) and _is_in_cond():
            is_total = all(type(each) in PYTHONS or is_host(each) for each in args)
            code = f"as_jax_would({name!r}, {', '.join(sources)})" if is_total else code
        expression = self._expressions.add(code, found, name in _ONE_TO_ONE)
        if state := self._staged(operation, args, kwargs, expression, in_jax):
            if name not in staging.VIEWS:
                self._note(Use.ALIKE, *hosts)
        elif self._is_assumed(*hosts):
            self._note(Use.IN_JAX, *hosts)
            return in_jax()
        else:
            self._note(Use.ON_HOST, *hosts)
            result = self._evaluated(expression, name, hosts)
            if not (is_host(result) and self.is_pythons):
                return result if self.is_pythons else in_jax()
            state = result.state
            state.in_jax = in_jax
        if name in staging.VIEWS or state.is_shared:
            for each in state, *(host.state for host in hosts):
                each.is_shared = True
        return self._stand_in(state)

    def _staged(
        self,
        operation: Operation,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        expression: Expression,
        in_jax: Callable[[], Any],
    ) -> State | None:
        name, hosts = operation.name, [each for each in _parts(args) if is_host(each)]
        if not self.is_pythons:
            try:
                value = self._expressions.value(expression)
            except Exception:
                return None
            with self._in_own_trace():
                return State(expression, type(value), getattr(value, "dtype", None), in_jax(), True)
        if name in _RING and all(map(_is_staged_int, args)):
            with self._in_own_trace():
                tracer = operation.function(*(v.state.tracer if is_host(v) else v for v in args))
            return State(expression, int, None, tracer, True)
        arrays = [each for each in hosts if each.state.dtype is not None]
        if not all(each.state.is_staged or _is_mask_of(name, each, args) for each in arrays):
            return None
        if any(map(self._is_wide, hosts)) or not arrays:
            return None
        described = [*map(self._described, args)]
        options = {key: self._described(value) for key, value in kwargs.items()}
        if not (agreed := staging.agreement(name, operation.function, described, options)):
            return None
        try:
            with self._in_own_trace():
                tracer = in_jax()
                if tracer.dtype != jax.dtypes.canonicalize_dtype(agreed.dtype):
                    return None
                tracer = avals.converted(tracer, tracer.dtype, weak_type=False)
        except (TypeError, ValueError, NotImplementedError) as error:
            if isinstance(error, NoRuleError) or any(
                is_symbolic(n) for a in arrays for n in a.shape
            ):
                raise
            return None
        is_padded = name == "getitem" and expression.origins & self._padded - self._assumed
        if is_padded and not arrays[0].state.expression.operands[0].operands:
            self._expressions.require(expression)  # The index may be out of range.
        return State(expression, agreed.cls, agreed.dtype, tracer, True, agreed.is_exact)

    def _described(self, operand: Any) -> Any:
        if type(operand) in (tuple, list):
            return type(operand)(map(self._described, operand))
        if not is_host(operand):
            return operand
        state = operand.state
        return Operand(state.cls, state.dtype, operand.aval.shape, state.is_exact)

    def _evaluated(self, expression: Expression, name: str, hosts: Sequence[Any]) -> Any:
        expressions = self._expressions
        if len(expressions) > MAX_STEPS:
            raise UnwritableError(0)
        try:
            value = expressions.value(expression)
        except Exception as error:
            if not self.is_pythons:
                return None
            if "read-only" in str(error):
                self.refuse_write()
            # The function may catch it, and this path is then for the calls that raise it too.
            failure = expressions.add(f"error_of(lambda: {expression.code})", expression.operands)
            expressions.require(failure, f"{{}} == {type(error).__name__!r}")
            self.has_raised = True
            raise
        if isinstance(value, tuple | list) and 0 < len(value) <= _MAX_ITEMS:
            expressions.require(expression, f"len({{}}) == {len(value)}")
            parts = (
                expressions.add(f"{expression.name}[{i}]", [expression]) for i in range(len(value))
            )
            items = [self._evaluated(part, "", hosts) for part in parts]
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        cls = type(value)
        dtype: Any = getattr(value, "dtype", None)
        is_numpys = issubclass(cls, np.ndarray | np.generic) and not issubclass(
            cls, np.ma.MaskedArray
        )
        if not (cls in PYTHONS or (is_numpys and is_dynamic(value))):
            raise UnwritableError(value)
        if name not in _RING | staging.COMPARISONS or dtype is not None:  # It may raise.
            has_fixed_type = name in _TEMPLATES and name != "pow"
            test = (
                f"type({{}}) is {cls.__name__}"
                if dtype is None
                else f"{{}}.dtype == {dtype.name!r}"
            )
            expressions.require(expression, "" if has_fixed_type else test)
        state = State(expression, cls, dtype, is_exact=dtype is None or fits(dtype))
        if issubclass(cls, np.ndarray):
            arrays = (self.example(each) for each in hosts if type(each) is HostArray)
            state.is_shared = any(np.may_share_memory(value, each) for each in arrays)
        return self._stand_in(state)


def is_pure_function(function: Any) -> bool:
    """Whether it is native code that takes a number's value, and so cannot be given a stand-in."""
    is_numpys = any(function is each for each in (np.array, np.asarray, *_NUMPY_TYPES))
    is_maths = type(function) is BuiltinFunctionType and (
        function.__self__ is math or function.__self__ is cmath
    )
    return function is float or is_maths or is_numpys


def is_narrowed(value: Any) -> bool:
    """Whether it stands for NumPy values of 64 bits, of which a program would hold 32."""
    return is_host(value) and not (value.state.is_exact or value.state.dtype is None)


def _is_jaxs(value: object) -> bool:
    return not is_host(value) and isinstance(value, jax.Array)


def _is_staged_int(value: Any) -> bool:
    if is_host(value):
        return value.state.cls is int and value.state.is_staged
    return type(value) is int and abs(value) < 1 << 31


def _is_mask_of(name: str, value: Any, args: Sequence[Any]) -> bool:
    return name == "getitem" and value is not args[0] and value.state.dtype == bool


def _parts(value: Any) -> Iterator[Any]:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) in (tuple, list):
        for item in value:
            yield from _parts(item)
    else:
        yield value


def _as_arrays(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_as_arrays, value))
    return as_array(value)


def _is_in_cond() -> bool:
    """Whether this is an arm that JAX traces whether or not it is taken."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        c.co_name in ("cond", "switch", "_cond") and origins.is_jax(c.co_filename) for c in frames
    )
