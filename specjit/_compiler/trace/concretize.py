"""Answers a trace that asks for a concrete value, by working it out from this call's arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from specjit._compiler.shapes import interpreter
from specjit._compiler.shapes.layouts import Value
from specjit._compiler.shapes.lengths import Lengths
from specjit._compiler.trace import lockstep, swallowed
from specjit._compiler.trace.symbols import Symbols
from specjit._compiler.values.boundary import computed
from specjit._compiler.values.prologue import Guard
from specjit._compiler.values.stand_ins import is_host
from specjit._compiler.values.values import Values
from specjit._ground import origins
from specjit._ground.facts import monitoring
from specjit._ground.jax_api import array_reads, buffers, context, jaxprs, tracer_hooks
from specjit._ground.jax_api.dimensions import symbols_in
from specjit._ground.jax_api.features import GUARDS
from specjit._ground.origins import asking_line
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call, Level, is_host_scalar

MAX_DECISIONS = 64
MAX_GUARDED_INT = 1 << 24

# Through these, a new argument nearly always means a new value, so a guard would always miss.
_ARITHMETIC = frozenset({"add", "sub", "mul", "neg", "convert_element_type", "integer_pow"})


class _Ancestry(NamedTuple):
    leaves: set[int]
    equations: list[Any]
    """In an order that can be run."""


class Concretizer:
    """Lives for one trace. `tracers` stand for the leaves of `call` at `positions`.

    With `forced`, the device checks every decision, and the first ones get these answers.
    """

    def __init__(
        self,
        call: Call,
        positions: Sequence[int],
        tracers: Sequence[object],
        symbols: Symbols,
        values: Values,
        forced: Sequence[bool] | None = None,
    ) -> None:
        self._call, self._answers, self._forced = call, values.answers, forced or ()
        self._trace = context.current_trace()
        known = zip(tracers, positions, strict=True) if GUARDS.is_on() else ()
        self._leaf_of = {tracer_hooks.origin_of(tracer).variable: at for tracer, at in known}
        self._symbols = symbols
        self._lengths: Lengths | None = None
        self._values: dict[Any, Value] = {}
        self._answered: dict[tuple[Any, type], Any] = {}
        self._refusals: list[tuple[Any, FrameType]] = []
        self._host, values.may_decide = values, self._may_decide
        self.on_guard: Callable[[], None] = lambda: None
        self.guards: list[Guard] = []
        self.predicates: list[Any] = []
        self.refusal: Cause | None = None
        self.decides_on_arrays = False
        self.stops_at_arrays = False
        """Whether to refuse such a decision, which the next trace is to convert."""
        self.may_guess = True
        """Whether such a decision may become a guard. Python takes those of a stretch."""

    def answer(self, value: object, wanted: type, asker: CodeType) -> Any:
        # JAX tries `int(x)` to see whether it can take a shortcut, and copes if it cannot.
        if wanted is not bool and origins.is_jax(asker.co_filename):
            return None
        self.refusal = None  # That of an earlier question has been dealt with.
        if wanted is not float and not self.decides_on_arrays:
            self.decides_on_arrays = not self.is_literal(value)
        if not self._answers or (self.decides_on_arrays and self.stops_at_arrays):
            return None
        if (tracer := tracer_hooks.staged_in(self._trace, value)) is None:
            return None
        question = tracer_hooks.origin_of(tracer).variable, wanted
        if question[0] is None or question not in self._answered:
            self._answered[question] = self._decide(tracer, wanted)
        return self._answered[question]

    def refused(self, value: object, frame: FrameType) -> None:
        if not isinstance(value, jax.core.Tracer):
            if context.current_trace() is self._trace:
                self._refusals.append((None, frame))
        elif (tracer := tracer_hooks.staged_in(self._trace, value)) is not None:
            self._refusals.append((tracer, frame))
            if frame.f_code.co_name == "__array__":
                self.refusal = Reason.NEEDS_ARRAY() if self._is_of_arrays(tracer) else None
        elif current.conversion:
            self._refusals.append((None, frame))

    def _is_of_arrays(self, tracer: Any) -> bool:
        """Whether no literal would give it a value, and no unrolling."""
        if current.conversion and id(tracer) in current.conversion.marks:
            return False
        return not all(is_host_scalar(self._host.given[i]) for i in self._ancestry(tracer).leaves)

    def is_literal(self, value: object) -> bool:
        """Whether a tracer's value is settled by Python numbers and constants alone."""
        if (tracer := tracer_hooks.staged_in(self._trace, value)) is None:
            return False
        leaves, equations = self._ancestry(tracer)
        if not all(is_host_scalar(self._host.given[i]) for i in leaves):
            return False
        if self._symbols.is_used and any(map(interpreter.involves_lengths, equations)):
            return True
        for constant in _constants(tracer, equations):
            if isinstance(constant, jax.core.Tracer) or array_reads.is_changing(constant):
                return False
        return not (leaves and self._answers)

    def want_literal(self, value: Any) -> None:
        if (tracer := tracer_hooks.staged_in(self._trace, value)) is not None:
            leaves, equations = self._ancestry(tracer)
            are_scalars = all(is_host_scalar(self._host.given[i]) for i in leaves)
            if are_scalars and all(map(_is_direct, equations)):
                self._host.wanted |= leaves

    def count_guards(self) -> int:
        return len(self.guards) + len(self._host.guards)

    def check_nothing_was_swallowed(self) -> None:
        swallowed.check(raiser for _, raiser in self._refusals)

    def close(self) -> None:
        """Let go of the frames, which lead back to us and hold on to the caller's variables."""
        self._refusals.clear()
        self.on_guard = lambda: None

    def _may_decide(self) -> bool:
        if self.count_guards() < MAX_DECISIONS:
            return True
        self._refuse(Reason.MANY_DECISIONS(limit=MAX_DECISIONS))
        return False

    def _decide(self, tracer: Any, wanted: type) -> Any:
        leaves, equations = self._ancestry(tracer)
        if any(map(jaxprs.runs_python, equations)):
            return self._refuse(Reason.DECIDES_ON_EFFECT())
        arrays = {i for i in leaves if not is_host_scalar(self._host.given[i])}
        has_lengths = self._symbols.is_used and any(map(interpreter.involves_lengths, equations))
        if has_lengths and not arrays:  # Python would work it out in 64 bits.
            return self._refuse(Reason.DECIDES_ON_LENGTH())
        if has_lengths and self._symbols.guards.selected and wanted is not float:
            return self.guard(tracer, wanted, asking_line())
        direct = all(map(_is_direct, equations))
        constants = _constants(tracer, equations)
        may_guard = wanted is bool and self._call.signature.level is not Level.ABSTRACT
        is_fixed = not (leaves or (may_guard and any(map(array_reads.is_changing, constants))))
        as_literal = not arrays and (wanted is float or (wanted is int and direct) or is_fixed)
        if not as_literal:
            if wanted is float:
                return self._refuse(Reason.FLOAT_OF_ARRAY())
            if not self.may_guess:
                return self._refuse(Reason.NEEDS_ARRAY())
            if self._call.signature.level is Level.ABSTRACT or not self._may_decide():
                return None
        if (concrete := self._evaluate(tracer, equations)) is None:
            return None
        result = wanted(concrete)
        if as_literal:
            self._host.wanted |= leaves
            for constant in constants:
                array_reads.note(constant)
            return result
        return self._add_guard(tracer, result, asking_line())

    def guard(self, tracer: Any, wanted: type, line: tuple[str, int], question: str = "") -> Any:
        """The value as a bool or an int, which the device will check. None if it cannot."""
        concrete = self.look_ahead(tracer) if self._may_decide() else None
        return (
            None if concrete is None else self._add_guard(tracer, wanted(concrete), line, question)
        )

    def look_ahead(self, tracer: Any) -> Any:
        """This call's value of a scalar that may depend on selections, or None."""
        equations = self._ancestry(tracer, self._symbols.guards.selected).equations
        if any(map(jaxprs.runs_python, equations)):
            return self._refuse(Reason.DECIDES_ON_EFFECT())
        has_values = self._call.signature.level is not Level.ABSTRACT
        return self._evaluate(tracer, equations) if has_values else None

    def _add_guard(
        self, tracer: Any, result: Any, line: tuple[str, int], question: str = ""
    ) -> Any:
        if abs(result) >= MAX_GUARDED_INT:
            return self._refuse(Reason.LARGE_INT(value=result))
        is_bool = type(result) is bool
        if len(self.guards) < len(self._forced):
            result = self._forced[len(self.guards)]
        self.on_guard()
        self.guards.append(Guard(int(result), is_bool, *line, question))
        self.predicates.append(tracer)
        return result

    def _refuse(self, why: Cause) -> None:
        self.refusal = why

    def _ancestry(self, tracer: Any, selected: Mapping[str, Any] = {}) -> _Ancestry:
        """An equation needs the `selected` indices whose length it uses, as well as its inputs."""
        found, seen = _Ancestry(set(), []), set()
        pending: list[tuple[Any, bool]] = [(tracer, False)]
        while pending:
            node, inputs_done = pending.pop()
            variable, equation, _ = tracer_hooks.origin_of(node)
            if inputs_done:
                found.equations.append(equation)
            elif variable in self._leaf_of:
                found.leaves.add(self._leaf_of[variable])
            elif equation is not None and id(equation) not in seen:
                seen.add(id(equation))
                if equation.primitive is computed:
                    found.leaves.update(equation.params["state"].origins)
                pending.append((node, True))
                pending += [(source, False) for source in tracer_hooks.inputs_of(equation)]
                sizes = interpreter.lengths_in(equation) if selected else ()
                names = sorted(selected.keys() & {n for size in sizes for n in symbols_in(size)})
                pending += [(selected[name], False) for name in names]
        return found

    def _read(self, tracer: Any) -> Value | None:
        variable, _, constant = tracer_hooks.origin_of(tracer)
        if variable in self._values:
            return self._values[variable]
        if variable in self._leaf_of:
            constant = self._call.leaves[self._leaf_of[variable]]
        value = buffers.concrete_value(constant)
        return None if value is None or isinstance(value, jax.ShapeDtypeStruct) else Value(value)

    def _apply(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        if not self._symbols.is_used:
            return [*map(Value, jaxprs.bind(equation, [each.array for each in inputs]))]
        if self._lengths is None:
            given = self._call.lengths
            self._lengths = Lengths(self._symbols.of_arguments(given and given.values))
        return interpreter.apply(equation, inputs, self._lengths, differentiable=False)

    def _evaluate(self, tracer: Any, equations: list[JaxprEqn]) -> Any:
        # This is a look ahead, which must neither use up a key nor count as the user's transfer.
        with (
            monitoring.paused(),
            current.having(array_logs=()),
            context.as_usual(),
            jax.core.eval_context(),
            jax.debug_key_reuse(False),
            jax.transfer_guard("allow"),
        ):
            for equation in equations:
                if equation.outvars[0] in self._values:
                    continue
                inputs = [self._read(source) for source in tracer_hooks.inputs_of(equation)]
                known = [value for value in inputs if value is not None]
                if len(known) < len(inputs):
                    return None
                lockstep.before_equation(self._call, equation, [each.array for each in known])
                outputs = self._apply(equation, known)
                self._values.update(zip(equation.outvars, outputs, strict=True))
            value = self._read(tracer)
            return None if value is None else jax.numpy.asarray(value.array).item()

    def suspects(self, traceback: TracebackType | None) -> list[int]:
        """Leaves behind the scalar tracers near a failure, nearest first."""
        frames = []
        while traceback is not None:
            if not origins.is_specjit(traceback.tb_frame.f_code.co_filename):
                frames.append(traceback.tb_frame)
            traceback = traceback.tb_next
        near = [list(frame.f_locals.values()) for frame in reversed(frames)]
        values = [value for local in near for value in _shallow_contents(local, 3)]
        return self.leaves_behind([*values, *(tracer for tracer, _ in self._refusals)])

    def leaves_behind(self, values: Sequence[Any]) -> list[int]:
        """The leaves that the scalar tracers among `values` are computed from."""
        found: list[int] = []
        for value in values if GUARDS.is_on() else ():
            tracer = tracer_hooks.staged_in(self._trace, value)
            if is_host(value) and value.owner is self._host:
                found += sorted(value.state.expression.origins)
            elif tracer is not None and getattr(tracer, "shape", None) == ():
                found += sorted(self._ancestry(tracer).leaves)
        return list(dict.fromkeys(found))


def _is_direct(equation: JaxprEqn) -> bool:
    return equation.primitive is computed or equation.primitive.name in _ARITHMETIC


def _constants(tracer: Any, equations: Sequence[JaxprEqn]) -> list[Any]:
    sources = tracer, *(source for each in equations for source in tracer_hooks.inputs_of(each))
    held = (tracer_hooks.origin_of(source).constant for source in sources)
    return [constant for constant in held if isinstance(constant, jax.Array)]


def _shallow_contents(value: Any, depth: int) -> Iterator[Any]:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) not in (tuple, list):
        yield value
    elif depth:
        for item in value[:64]:
            yield from _shallow_contents(item, depth - 1)
