"""Follows the Python numbers and NumPy arrays of one trace.

An operation on them alone becomes an expression of the prologue, so it has Python's or NumPy's
meaning. Its result becomes an input of the program once it meets JAX. Where `staging.py` knows that
JAX agrees, the program does the operation itself.
"""

import cmath
import contextlib
import dataclasses
import functools
import math
import numbers
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FrameType
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive

from specjit._compiler.shapes.lengths import ON_NUMBERS, NoRuleError
from specjit._compiler.shapes.rules.movement import unpad
from specjit._compiler.values import staging
from specjit._compiler.values.expressions import Expression, Expressions
from specjit._compiler.values.kinds import Kinds, Use
from specjit._compiler.values.prologue import Guard, Prologue
from specjit._compiler.values.staging import Operand, fits
from specjit._compiler.values.stand_ins import HostArray, HostNumber, HostValue, State, is_host
from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.facts.sources import Source
from specjit._ground.integrations import for_module
from specjit._ground.jax_api import avals, context, dimension_hooks, dimensions
from specjit._ground.jax_api.dimensions import is_symbolic, symbols_in
from specjit._ground.jax_api.stand_ins import as_array
from specjit._ground.jax_api.tracer_hooks import Silent
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call, is_dynamic, is_host_scalar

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
_NUMPY_TYPES = np.float16, np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64
_PYTHONS = (bool, int, float, complex)

computed = Primitive("computed_by_prologue")
"""Has no operand. Once the trace is over, its result becomes an input."""
computed.def_abstract_eval(lambda state, aval: aval)
computed.def_impl(lambda state, aval: jax.numpy.asarray(state.value()))


class _Unwritable(Exception):
    """An operand that no expression can hold. It is the argument."""


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    name: str
    function: Callable[..., Any]
    template: str
    """Its code, with `{}` for each operand."""


class Values:
    """`given` has the value of each origin: the call's leaves, then the numbers that objects hold.

    Without `is_pythons`, arithmetic is `jax.jit`'s and only decisions are Python's. With
    `is_lenient`, a stand-in also passes for a JAX array, as code that was written for `jax.jit`
    may expect.
    """

    def __init__(
        self, call: Call, follows: bool, is_pythons: bool, is_lenient: bool, answers: bool
    ) -> None:
        self.trace, self._mesh = context.current_trace(), jax.sharding.get_abstract_mesh()
        self.given = dict(enumerate(call.leaves))
        self._hosts, self.is_pythons, self._is_lenient = (
            call.signature.hosts,
            is_pythons,
            is_lenient,
        )
        self._expressions = Expressions()
        self._watched: set[int] = set()
        self._assumed: set[int] = set()
        """The leaves of a call to `precompile`, which may be NumPy's or JAX's when they come."""
        self._uses: set[tuple[frozenset[int], Use]] = set()
        self._padded: set[int] = set()
        self._lengths: dict[str, tuple[Expression, int]] = {}
        """By its symbol, each dynamic length and the most that it can be."""
        self._inputs: dict[Expression, Any] = {}
        self._kept: dict[Expression, int] = {}
        self.is_open = True
        self._follows, self.answers = follows, answers
        """Whether to give a number's value to code that asks for it."""
        self.may_decide: Callable[[], bool] = lambda: True
        self.wanted: set[int] = set()
        """The origins whose values the trace needs. It must be made again with them as literals."""
        self.has_denied = False
        """Whether code has been told that a stand-in is no JAX array."""
        self.has_raised = False
        self.could_follow_calls = False
        """Whether the user's code has passed a number to a native function, such as `math.cos`."""
        self.texts: set[str] = set()
        """What numbers have been shown as."""
        self.refusal: Cause | None = None

    # ---- The start and the end ----

    def follow(self, position: int, tracer: Any, is_abstract: bool) -> Any:
        """What to pass to the function for a leaf. A wide int has no `tracer`."""
        leaf, is_assumed = self.given[position], position not in dict(self._hosts)
        if not self._follows:
            return tracer
        if is_assumed:
            is_plain = (
                isinstance(getattr(leaf, "dtype", None), np.dtype) and type(leaf) is not jax.Ref
            )
            if not (is_abstract and self.is_pythons and is_plain):
                return tracer
            self._assumed.add(position)
        elif not (self.is_pythons or (is_host_scalar(leaf) and tracer is not None)):
            return leaf if tracer is None else tracer
        self._watched.add(position)
        expression = self._expressions.given(position, position, None if is_assumed else leaf)
        cls, dtype = (
            (np.ndarray, tracer.dtype) if is_assumed else (type(leaf), getattr(leaf, "dtype", None))
        )
        shape = () if tracer is None else tracer.shape
        if any(map(is_symbolic, shape)):
            self._padded.add(position)
            found = [expression]
            index = ", ".join(f":{self._source(size, found)}" for size in shape)
            expression = self._expressions.add(f"{expression.name}[{index}]", found)
        is_exact = tracer is not None and (dtype is None or fits(dtype))
        return self._stand_in(
            State(expression, cls, dtype, tracer, tracer is not None, is_exact, True)
        )

    def follow_lengths(self, ranges: Mapping[str, tuple[int, int]]) -> None:
        """Their values are the call's last leaf."""
        last = len(self.given) - 1
        vector = self._expressions.given(last, last, self.given[last])
        vector.origins = frozenset()  # It is no leaf of the user's, and can be no literal.
        for at, (name, (_, most)) in enumerate(ranges.items()):
            self._lengths[name] = self._expressions.add(f"int({vector.name}[{at}])", [vector]), most

    def follow_held(self, origin: int, source: Source, value: object) -> Any:
        """The stand-in for a value that an object or a global holds."""
        self.given[origin] = value
        expression = self._expressions.given(origin, source, value)
        dtype = getattr(value, "dtype", None)
        is_exact = dtype is None or fits(dtype)
        return self._stand_in(State(expression, type(value), dtype, None, False, is_exact, True))

    def leaving(self, value: Any, as_it_is: bool) -> Any:
        """For a leaf of the result. A stand-in becomes an array, or a `Kept`.

        With `as_it_is`, it is written somewhere, and must be what the plain call writes.
        """
        if not (is_host(value) and value.owner is self):
            is_array = type(value) is np.ndarray and self.is_pythons and is_dynamic(value)
            if not (is_array and (as_it_is or not fits(value.dtype))):
                return as_array(value)
            name = self._expressions.constant(value)
            return self._keep(self._expressions.add(f"{name}.copy()", []))
        state = value.state
        self._note(Use.ALIKE, value)
        is_count = state.is_staged and state.is_exact and state.dtype != np.float64
        is_plain = state.cls in (np.ndarray, np.memmap) or not issubclass(state.cls, np.ndarray)
        if state.dtype is None:
            is_array = state.cls is not bool and not self._is_wide(value)
        else:
            is_array = is_plain and (fits(state.dtype) or is_count)
        if (is_array and not as_it_is) or not self.is_pythons:
            return self.as_array(value)
        if self._is_assumed(value):
            self._note(Use.IN_JAX, value)
            return state.tracer
        self._note(Use.ON_HOST, value)
        if state.cls is int and not as_it_is:
            self._expressions.require(state.expression, f"not {self._fits('{}')}")
        return self._keep(state.expression)

    def _keep(self, expression: Expression) -> "Kept":
        return Kept(self._kept.setdefault(expression, len(self._kept)))

    def count_kept(self) -> int:
        return len(self._kept)

    def prologue(self, is_finished: bool = True) -> Prologue:
        wanted = ([*self._inputs], [*self._kept]) if is_finished else ([], [])
        return self._expressions.prologue(*wanted)

    def inputs(self) -> tuple[list[Any], list[Any]]:
        """The tracers for the prologue's `inputs`, and their values in this call."""
        return [*self._inputs.values()], [*map(self._expressions.value, self._inputs)]

    @property
    def guards(self) -> list[Guard]:
        return self._expressions.guards

    def kinds(self) -> Kinds:
        return Kinds(self._hosts, frozenset(self._watched), frozenset(self._uses))

    def close(self) -> None:
        self.is_open, self.given, self.may_decide = False, {}, lambda: False
        self._expressions.forget_values()

    # ---- What a stand-in is ----

    def _stand_in(self, state: State) -> Any:
        return (HostArray if issubclass(state.cls, np.ndarray) else HostNumber)(self, state)

    def _note(self, use: Use, *values: Any) -> None:
        self._uses.add((frozenset[int]().union(*(v.state.expression.origins for v in values)), use))

    def _is_assumed(self, *values: Any) -> bool:
        return any(not self._assumed.isdisjoint(each.state.expression.origins) for each in values)

    def is_number(self, value: HostValue) -> bool:
        """Whether it comes from scalars alone, which could be literals."""
        return all(is_host_scalar(self.given[at]) for at in value.state.expression.origins)

    def example(self, value: HostValue) -> Any:
        return self._expressions.value(value.state.expression)

    def like(self, value: Any) -> Any:
        """Something of its type and dtype."""
        if not is_host(value):
            return value
        return (
            value.state.cls(0) if value.state.dtype is None else np.zeros((), self.dtype_of(value))
        )

    def dtype_of(self, value: HostValue) -> Any:
        self._note(Use.ALIKE, value)
        return value.state.dtype

    def shows_itself(self, value: HostValue, asker: FrameType) -> bool:
        """Whether `asker` is to see the type that it stands for, and not a tracer."""
        file = asker.f_code.co_filename
        if origins.is_machinery(file) or not (self.is_pythons and self.is_open):
            return False
        if self._is_assumed(value):
            self._note(Use.IN_JAX, value)
            return False
        self._note(Use.ON_HOST, value)
        return not (self._is_lenient and type(value) is HostArray and origins.is_library_file(file))

    def allows_jax_use(self) -> bool:
        self.has_denied = not self._is_lenient
        return self._is_lenient or not self.is_pythons

    @contextlib.contextmanager
    def _in_own_trace(self) -> Iterator[None]:
        """An expression is the same in every arm and trip, so it is staged outside them all."""
        with context.staging_in(self.trace), jax.sharding.use_abstract_mesh(self._mesh):
            yield

    def _fits(self, name: str) -> str:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        return f"({limits.min} <= {name} <= {limits.max})"

    def _is_wide(self, value: HostValue) -> bool:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        return value.state.cls is int and not limits.min <= self.example(value) <= limits.max

    def aval_of(self, value: HostValue) -> Any:
        state = value.state
        if state.tracer is not None:
            return state.tracer.aval
        if not self.is_open:
            return jax.typeof(0)
        if type(value) is HostArray and not self._padded.isdisjoint(state.expression.origins):
            return self.as_array(value).aval
        example = 0 if state.cls is int else self.example(value)
        if type(value) is HostArray:
            self._expressions.require(state.expression, f"{{}}.shape == {example.shape}")
        with self._in_own_trace():
            return jax.typeof(np.asarray(example) if type(value) is HostArray else example)

    def as_array(self, value: HostValue) -> Any:
        state = value.state
        if not self.is_open:
            if state.tracer is None:
                raise jax.errors.UnexpectedTracerError("A Python number has outlived its trace.")
            return state.tracer
        is_leaf = state.is_staged and not state.expression.operands  # Its signature has its width.
        if state.cls is int and self.is_pythons and not is_leaf:
            if self._is_wide(value):  # JAX takes such an int in some places, but no tracer of one.
                self._literal(value)
                raise OverflowError("Python int too large to convert to a JAX array")
            self._expressions.require(state.expression, self._fits("{}"))
        if state.tracer is None:
            self._note(Use.ON_HOST, value)
            with self._in_own_trace():
                state.tracer = self._input(value)
        return state.tracer

    def _input(self, value: HostValue) -> Any:
        expression, shape = value.state.expression, None
        if type(value) is HostArray and not self._padded.isdisjoint(expression.origins):
            shape = self._symbolic_shape(value)
            true = self._source(shape, operands := [expression])
            limits = {name: most for name, (_, most) in self._lengths.items()}
            most = tuple(int(dimensions.evaluate(size, limits, ON_NUMBERS)) for size in shape)
            check = self._expressions.add(f"{expression.name}.shape == {true}", operands)
            self._expressions.require(check, "{}")
            expression = self._expressions.add(f"padded({expression.name}, {most})", [expression])
            aval = jax.typeof(self._expressions.value(expression))
        else:
            aval = self.aval_of(value)
            if value.state.cls is bool:  # The dispatcher takes a Python bool for a literal.
                expression = self._expressions.add(f"np.bool({expression.name})", [expression])
        if expression not in self._inputs:
            state = Computed(
                expression.origins, functools.partial(self._expressions.value, expression)
            )
            self._inputs[expression] = computed.bind(state=state, aval=aval)
        tracer = self._inputs[expression]
        return unpad.bind(tracer, shape=shape) if shape and any(map(is_symbolic, shape)) else tracer

    def _symbolic_shape(self, value: HostValue) -> tuple[Any, ...]:
        try:
            assert value.state.in_jax is not None
            shape = tuple(value.state.in_jax().shape)
            assert all(symbols_in(size) <= self._lengths.keys() for size in shape)
        except Exception:
            use = "NumPy computes an array from one of dynamic length"
            raise NoRuleError(Reason.USES_LENGTH(use=use)) from None
        return shape

    # ---- Operations ----

    def _source(self, operand: Any, found: list[Expression]) -> str:
        """Code for an operand. The expressions that it names are added to `found`."""
        cls = type(operand)
        if is_host(operand) and operand.owner is self:
            found.append(operand.state.expression)
            return found[-1].name
        if cls in (tuple, list):
            items = "".join(f"{self._source(item, found)}, " for item in operand)
            return f"({items})" if cls is tuple else f"[{items}]"
        if cls is slice:
            return f"slice{self._source((operand.start, operand.stop, operand.step), found)}"
        if cls in _PYTHONS or cls is str or operand is None or operand is ...:
            return f"({operand!r})"
        if dimension_hooks.is_length(operand) and symbols_in(operand) <= self._lengths.keys():
            names = {name: self._lengths[name][0] for name in symbols_in(operand)}
            found += names.values()
            return f"({dimension_hooks.source_of(operand, {n: e.name for n, e in names.items()})})"
        is_numpys = issubclass(cls, np.generic | np.dtype) or cls in (np.ndarray, np.matrix)
        if (is_numpys and getattr(operand, "dtype", None) != object) or _is_dtype(operand):
            return self._expressions.constant(operand)
        raise _Unwritable(operand)

    def operate(self, name: str, *operands: Any) -> Any:
        if not self.is_open:
            return NotImplemented
        if len(operands) > 2:
            return self.call(pow, *operands)
        operation = Operation(name, staging.operator_named(name), _TEMPLATES[name])
        is_array = HostArray in map(type, operands)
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
        except _Unwritable as error:
            (other,) = error.args
        if isinstance(other, numbers.Number) and not is_array:  # Its own operator expects a number.
            return operation.function(*(self._literal(v) if is_host(v) else v for v in operands))
        if name == "getitem" or isinstance(other, np.ndarray):
            self._refuse(Reason.NEEDS_NUMPY_VALUES())
        return NotImplemented

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a function of NumPy's or Python's that computes from its arguments alone."""
        template = f"{self._expressions.constant(function)}({', '.join(['{}'] * len(args))}"
        return self._call(Operation("", function, template), args, kwargs)

    def call_method(self, name: str, value: HostValue, /, *args: Any, **kwargs: Any) -> Any:
        if name == "item" and not args and value.state.dtype.kind in "biu":  # It may be a size.
            return self.decide(value, bool if value.state.dtype == bool else int)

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
        except _Unwritable:
            args, kwargs = jax.tree.map(
                lambda v: self._literal(v) if is_host(v) else v, (args, kwargs)
            )
        return operation.function(*args, **kwargs)

    def update(self, name: str, target: HostValue, operand: object) -> Any:
        """`target += operand` and the like, on an array."""
        state = target.state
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
        """Raises _Unwritable."""
        name, found = operation.name, list[Expression]()
        hosts = [each for each in _parts([*args, *kwargs.values()]) if is_host(each)]

        def in_jax() -> Any:
            return operation.function(
                *map(_as_arrays, args), **{k: _as_arrays(v) for k, v in kwargs.items()}
            )

        try:
            sources = [self._source(each, found) for each in (*args, *kwargs.values())]
        except _Unwritable as error:
            if not (name and (isinstance(error.args[0], jax.Array) or is_symbolic(error.args[0]))):
                raise
            if _is_in_converted_block() and any(map(is_narrowed, hosts)):
                self._refuse(Reason.NUMPY_IN_LOOP())
            return in_jax()
        if not (self.is_pythons or name):
            raise _Unwritable
        code, is_total = operation.template.format(*sources), False
        if name in _PARTIAL and all(each.state.dtype is None for each in hosts) and _is_in_cond():
            is_total = all(type(each) in _PYTHONS or is_host(each) for each in args)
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
        if name == "getitem" and expression.origins & self._padded - self._assumed:
            if (
                not arrays[0].state.expression.operands[0].operands
            ):  # The index may be out of range.
                self._expressions.require(expression)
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
            raise _Unwritable(0)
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
        cls, dtype = type(value), getattr(value, "dtype", None)
        is_numpys = issubclass(cls, np.ndarray | np.generic) and not issubclass(
            cls, np.ma.MaskedArray
        )
        if not (cls in _PYTHONS or (is_numpys and dtype.kind in "biufc" and dtype.isnative)):
            raise _Unwritable(value)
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

    # ---- Asking for the value ----

    def _refuse(self, cause: Cause) -> NoReturn:
        if not _is_in_converted_block():  # That gives way by itself. Here an `except` may hide it.
            self.refusal = self.refusal or cause
        raise UncompilableError(cause)

    def refuse_write(self) -> NoReturn:
        self._refuse(Reason.CHANGES_NUMPY_ARRAY())

    def _literal(self, value: HostValue) -> Any:
        """Its value, with which this trace goes on. The next one has it from the start."""
        self._note(Use.ON_HOST, value)
        if not (self.is_number(value) and value.state.expression.origins):
            self._refuse(Reason.NEEDS_NUMPY_VALUES())
        self.wanted |= value.state.expression.origins
        return self.example(value)

    def needs_real(self, value: HostValue) -> None:
        """No stand-in will do. This raises nothing, and the trace goes on to its end."""
        if self._is_assumed(value):
            self._note(Use.IN_JAX, value)
        elif self.is_pythons:
            with contextlib.suppress(UncompilableError):
                self._literal(value)

    def is_decided_on_host(self, value: HostValue) -> bool:
        return not self._is_assumed(value) and (
            self.is_number(value) or not (value.state.is_staged and value.state.is_exact)
        )

    def decided_by_program(self, value: HostValue) -> Any:
        self._note(Use.ALIKE, value)
        return self.as_array(value)

    def decide(self, value: HostValue, wanted: Callable[[Any], Any]) -> Any:
        """`wanted(value)`, with a guard or a literal that keeps it right for later calls."""
        asker, expression = origins.asker().f_code, value.state.expression
        # JAX and its libraries try `int(x)` to see whether they can take a shortcut, and cope if not.
        is_tentative = origins.is_jax(asker.co_filename) or not self.answers
        if wanted is not bool and is_tentative and not (self.is_open and self._is_wide(value)):
            with current.having(tracer_listeners=tuple(map(Silent, current.tracer_listeners))):
                return wanted(self.as_array(value))
        if not (self.is_open and self.is_decided_on_host(value)):
            return wanted(self.decided_by_program(value))
        is_int = wanted in (int, operator.index)
        if not (
            wanted is bool or (is_int and not (expression.is_one_to_one and self.is_number(value)))
        ):
            self.could_follow_calls |= not (is_int or origins.is_library_file(asker.co_filename))
            return wanted(self._literal(value))
        name = "bool" if wanted is bool else "int"
        wanted(self.like(value))  # A float is no index.
        self._note(Use.ON_HOST, value)
        question = self._expressions.add(f"{name}({expression.name})", [expression])
        self._evaluated(question, name, [value])
        answer = wanted(self.example(value))
        if not self.may_decide():
            return wanted(self.as_array(value))
        if self._expressions.require(question, f"{{}} == {answer}"):
            self.guards.append(Guard(int(answer), wanted is bool, *origins.asking_line()))
        return answer

    def text(self, value: HostValue, show: Callable[[Any], str]) -> str:
        asker = origins.asker()
        if not (self.shows_itself(value, asker) and self.is_number(value)):
            return show(self.as_array(value)) if self.is_open else "a value of a finished trace"
        self.texts.add(text := show(self._literal(value)))
        return text

    def hash_of(self, value: HostValue) -> int:
        """A cache of traces may go by identity, since a miss there does no harm."""
        asker = origins.asker()
        function = asker.f_globals.get("__name__"), asker.f_code.co_name
        is_cache = (
            origins.is_jax(asker.f_code.co_filename)
            or function in for_module(function[0]).trace_caches
        )
        return id(value) >> 4 if is_cache or not self.is_open else hash(self._literal(value))


@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    origins: frozenset[int]
    value: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Kept:
    """A leaf of the result that the prologue gives."""

    position: int


def is_number(value: Any) -> bool:
    """Whether it stands for a scalar that the prologue has."""
    return type(value) is HostNumber and value.owner.is_number(value)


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


def _is_dtype(value: object) -> bool:
    return isinstance(value, type) and (
        value in _PYTHONS or issubclass(value, np.generic) or hasattr(value, "dtype")
    )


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


def _is_in_converted_block() -> bool:
    return bool(current.conversion and current.conversion.region)


def _is_in_cond() -> bool:
    """Whether this is an arm that JAX traces whether or not it is taken."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        c.co_name in ("cond", "switch", "_cond") and origins.is_jax(c.co_filename) for c in frames
    )
