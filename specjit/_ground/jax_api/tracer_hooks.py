"""Looks into a trace in progress, and hears when something asks a tracer for its value."""

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from specjit._ground.jax_api import jaxprs
from specjit._ground.jax_api.features import GUARDS
from specjit._ground.jax_api.patch import Patch
from specjit._ground.python.trace_state import current

_StagedTracer = GUARDS.need(".interpreters.partial_eval:DynamicJaxprTracer")
_DERIVATIVE_TRACERS = tuple(
    GUARDS.need(f".interpreters.ad:{name}") for name in ("JVPTracer", "LinearizeTracer")
)
for _name in (
    "DynamicJaxprTracer.parent",
    "DynamicJaxprTracer.val",
    "DynamicJaxprTracer._line_info",
    "JaxprStackFrame.constvar_to_val",
    "TracingEqn.in_tracers",
):
    GUARDS.need(f".interpreters.partial_eval:{_name}")
for _name in "_bool", "_int", "_index", "_float":
    GUARDS.need(f"jax.core:ShapedArray.{_name}")


def staged_in(trace: object, value: object) -> Any:
    """The tracer of `trace` that `value` is, or wraps for a derivative. None if there is none."""
    while issubclass(type(value), _DERIVATIVE_TRACERS):
        value = value.primal
    return value if issubclass(type(value), _StagedTracer) and value._trace is trace else None


def is_staged(value: object) -> bool:
    return issubclass(type(value), _StagedTracer)


class Origin(NamedTuple):
    """Where a staged tracer comes from: an equation, a constant, or else an argument."""

    variable: Any
    equation: Any
    constant: Any


def atom_of(tracer: Any) -> Any:
    return tracer.val


def origin_of(tracer: Any) -> Origin:
    if jaxprs.is_literal(tracer.val):
        return Origin(None, None, tracer.val.val)
    return Origin(tracer.val, tracer.parent, tracer._trace.frame.constvar_to_val.get(tracer.val))


def inputs_of(tracing_equation: object) -> Sequence[Any]:
    return tracing_equation.in_tracers


def are_equivalent(first: object, second: object) -> bool:
    """Whether two tracers are computed alike, as the masks in `logits[y >= 0], y[y >= 0]` are."""
    pending, seen = [(first, second)], set()
    while pending:
        left, right = map(origin_of, pair := pending.pop())
        if left.variable is None or right.variable is None:
            if not jaxprs.is_same_literal(*(atom_of(each) for each in pair)):
                return False
        elif left.variable is not right.variable and (left.variable, right.variable) not in seen:
            if not _are_made_alike(left, right):
                return False
            seen.add((left.variable, right.variable))
            inputs = (inputs_of(each.equation) for each in (left, right))
            pending += zip(*inputs, strict=True)
    return True


def _are_made_alike(left: Origin, right: Origin) -> bool:
    if left.equation is None or right.equation is None or jaxprs.runs_python(left.equation):
        return False
    outlines = [
        (eqn.primitive, len(inputs_of(eqn)), eqn.outvars.index(variable), eqn.params)
        for variable, eqn, _ in (left, right)
    ]
    is_stateful = "rng_uniform" in jaxprs.primitives_in(left.equation)
    try:
        return outlines[0] == outlines[1] and not is_stateful
    except ValueError:  # A parameter is an array.
        return False


def _is_in_asarray(frame: FrameType) -> bool:
    nearest = itertools.islice(traceback.walk_stack(frame), 5)
    return any(caller.f_code is jnp.asarray.__code__ for caller, _ in nearest)


class NumberTracer(_StagedTracer):  # type: ignore[misc, valid-type]
    """Stands for a Python number, and tells `recorder.record` of each operator applied to it."""

    __slots__ = ("recorder", "step")
    recorder: Any
    step: int

    @classmethod
    def of(cls, tracer: Any, recorder: object, step: int) -> Any:
        number = cls(tracer._trace, tracer.aval, tracer.val, tracer._line_info, tracer.parent)
        number.recorder, number.step = recorder, step
        return number

    def __getattribute__(self, name: str) -> Any:
        caller = sys._getframe(1)
        if name in ("dtype", "to_concrete_value") and _is_in_asarray(caller):
            self.recorder.may_be_arrays.add(self.step)  # It hands back this very tracer.
        return super().__getattribute__(name)


def _record_operator(name: str, reflected: bool) -> None:
    method = f"__{'r' * reflected}{name}__"
    stage = getattr(jax.core.Tracer, method)

    def apply(*operands: Any) -> Any:
        result = stage(*operands)
        if not isinstance(result, _StagedTracer):
            return result
        return operands[0].recorder.record(name, operands[::-1] if reflected else operands, result)

    setattr(NumberTracer, method, apply)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    _record_operator(_name, False)
    _record_operator(_name, True)
for _name in "lt le gt ge eq ne neg pos abs invert round".split():  # noqa: SIM905
    _record_operator(_name, False)
setattr(NumberTracer, "__divmod__", lambda a, b: (a // b, a % b))  # noqa: B010
setattr(NumberTracer, "__rdivmod__", lambda b, a: (a // b, a % b))  # noqa: B010


class TracerListener(Protocol):
    def answer(self, tracer: Any, wanted: type, asker: CodeType) -> Any:
        """The value for a conversion that JAX is about to refuse, or None to let it."""

    def refused(self, tracer: Any, frame: FrameType) -> None:
        """`frame` is about to raise, since `tracer` has no value. It may be only an aval."""


class Silent(NamedTuple):
    """A listener that gives no answers."""

    listener: TracerListener

    def answer(self, tracer: Any, wanted: type, asker: CodeType) -> None:
        return None

    def refused(self, tracer: Any, frame: FrameType) -> None:
        self.listener.refused(tracer, frame)


def _ask(tracer: Any, wanted: type, asker: CodeType) -> Any:
    for listener in reversed(current.tracer_listeners):
        if (value := listener.answer(tracer, wanted, asker)) is not None:
            return value
    return None


def _answering(wanted: type, refuse: Any) -> Any:
    def convert(aval: Any, tracer: Any) -> Any:
        # One frame up is the tracer's own `__bool__`, `__int__` and so on.
        value = _ask(tracer, wanted, sys._getframe(2).f_code)
        return refuse(aval, tracer) if value is None else value

    return convert


def _answering_item(refuse: Any) -> Any:
    def item(tracer: Any, *index: int) -> Any:
        wanted = {"b": bool, "i": int, "u": int, "f": float}.get(getattr(tracer.dtype, "kind", ""))
        if wanted and tracer.size == 1 and not index:
            value = _ask(tracer, wanted, sys._getframe(1).f_code)
            if value is not None:
                return value
        return refuse(tracer, *index)

    return item


def _reporting(initialize: Any) -> Any:
    def report(error: Any, tracer: Any, *args: Any, **kwargs: Any) -> None:
        for listener in current.tracer_listeners:
            listener.refused(tracer, sys._getframe(1))
        initialize(error, tracer, *args, **kwargs)

    return report


_tracer_patch = Patch(
    (jax.core.ShapedArray, "_bool", functools.partial(_answering, bool)),
    (jax.core.ShapedArray, "_int", functools.partial(_answering, int)),
    (jax.core.ShapedArray, "_index", functools.partial(_answering, int)),
    (jax.core.ShapedArray, "_float", functools.partial(_answering, float)),
    (jax.core.Tracer, "item", _answering_item),
    (jax.errors.ConcretizationTypeError, "__init__", _reporting),
    (jax.errors.NonConcreteBooleanIndexError, "__init__", _reporting),
    (jax.errors.TracerArrayConversionError, "__init__", _reporting),
    (jax.errors.TracerBoolConversionError, "__init__", _reporting),
    (jax.errors.TracerIntegerConversionError, "__init__", _reporting),
)


@contextlib.contextmanager
def listening(listener: TracerListener) -> Iterator[None]:
    """On this thread, tell `listener` whenever something asks a tracer for its value."""
    with (
        current.having(tracer_listeners=(*current.tracer_listeners, listener)),
        _tracer_patch.held() if GUARDS.is_on() else contextlib.nullcontext(),
    ):
        yield
