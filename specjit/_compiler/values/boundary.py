"""Where the Python numbers and NumPy arrays of a trace enter it, meet JAX, and leave it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NoReturn, cast

import jax
import numpy as np
from jax.extend.core import Primitive

from specjit._compiler.shapes.lengths import ON_NUMBERS, NoRuleError
from specjit._compiler.shapes.rules.movement import unpad
from specjit._compiler.values.expressions import Expression, Expressions
from specjit._compiler.values.kinds import Kinds, Use
from specjit._compiler.values.prologue import Guard, Prologue
from specjit._compiler.values.staging import fits
from specjit._compiler.values.stand_ins import HostArray, HostNumber, HostValue, State, is_host
from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.facts.sources import Source
from specjit._ground.integrations import for_module
from specjit._ground.jax_api import context, dimension_hooks, dimensions
from specjit._ground.jax_api.dimensions import is_symbolic, symbols_in
from specjit._ground.jax_api.stand_ins import as_array
from specjit._ground.python import bytecode
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call, is_dynamic, is_host_scalar

if TYPE_CHECKING:
    from specjit._compiler.values.values import Values

PYTHONS = (bool, int, float, complex)

computed = Primitive("computed_by_prologue")
"""Has no operand. Once the trace is over, its result becomes an input."""
computed.def_abstract_eval(lambda state, aval: aval)
computed.def_impl(lambda state, aval: jax.numpy.asarray(state.value()))


class UnwritableError(Exception):
    """An operand that no expression can hold. It is the argument."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Input:
    origins: frozenset[int]
    value: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Kept:
    """A leaf of the result that the prologue gives."""

    position: int


class Boundary:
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
        self.bools = weakref.WeakValueDictionary[int, HostValue]()
        """The stand-ins for Python bools that are still in use."""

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
        cls = HostArray if issubclass(state.cls, np.ndarray) else HostNumber
        value = cls(cast("Values", self), state)
        if state.cls is bool:
            self.bools[id(value)] = value
        return value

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
        if not origins.is_library_file(file):
            return True
        # A library that converts real numbers has another way for tracers, which needs no value.
        if type(value) is HostArray:
            return not self._is_lenient
        return not (
            _converts(asker.f_code) or for_module(asker.f_globals.get("__name__")).sees_tracers
        )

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
        example: Any = 0 if state.cls is int else self.example(value)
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
            state = _Input(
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
        if cls in PYTHONS or cls is str or operand is None or operand is ...:
            return f"({operand!r})"
        if dimension_hooks.is_length(operand) and symbols_in(operand) <= self._lengths.keys():
            names = {name: self._lengths[name][0] for name in symbols_in(operand)}
            found += names.values()
            return f"({dimension_hooks.source_of(operand, {n: e.name for n, e in names.items()})})"
        is_numpys = issubclass(cls, np.generic | np.dtype) or cls in (np.ndarray, np.matrix)
        if (is_numpys and getattr(operand, "dtype", None) != np.dtype("O")) or _is_dtype(operand):
            return self._expressions.constant(operand)
        raise UnwritableError(operand)

    # ---- When no stand-in will do ----

    def _refuse(self, cause: Cause) -> NoReturn:
        if not is_in_converted_block():  # That gives way by itself. Here an `except` may hide it.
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


@functools.lru_cache(maxsize=1024)
def _converts(code: CodeType) -> bool:
    """Whether it calls `float` or `int`."""
    ops = bytecode.operations(code) if {"float", "int"} & {*code.co_names} else []
    loads = (at for at, op in enumerate(ops) if op.name == "LOAD_GLOBAL")
    return any(ops[at].value in ("float", "int") and bytecode.call_of(ops, at) for at in loads)


def _is_dtype(value: object) -> bool:
    return isinstance(value, type) and (
        value in PYTHONS or issubclass(value, np.generic) or hasattr(value, "dtype")
    )


def is_in_converted_block() -> bool:
    return bool(current.conversion and current.conversion.region)
