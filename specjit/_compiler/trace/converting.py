"""Runs the function of one trace with its loops and branches converted, if that is asked for."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from specjit._compiler.control_flow import (
    arithmetic,
    effects,
    forms,
    frames,
    growing_lists,
)
from specjit._compiler.control_flow import conversion as conversions
from specjit._compiler.control_flow.conversion import Conversion, Surroundings
from specjit._compiler.control_flow.forms import GrowingList
from specjit._compiler.control_flow.numbers import EVERYTHING, Number
from specjit._compiler.control_flow.refusals import GiveUp, Note, Refusal
from specjit._compiler.shapes.resizing import Trimmed
from specjit._ground.errors import UncompilableError
from specjit._ground.facts.recorder import Recorder
from specjit._ground.jax_api import context, jaxprs
from specjit._ground.jax_api.tracer_hooks import staged_in
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import Call


class Converting(enum.Enum):
    NO = "a decision on arrays is a guard"
    WHEN_NEEDED = "a decision on arrays ends the trace, so that the next can convert"
    YES = "the function is rewritten"


class NotConvertedError(UncompilableError):
    """Something that was staged cannot stand, so the whole function keeps to guards."""


class Converter:
    def __init__(self, call: Call, recorder: Recorder, surroundings: Surroundings) -> None:
        self._call, self._recorder, self._conversion = call, recorder, Conversion(surroundings)
        self.numbers: dict[int, tuple[Any, Any]] = {}
        """By id, the tracers that are Python numbers in the plain call, each with its digits."""
        self.mixed: dict[int, Any] = {}
        """The same for those that are Python numbers on some paths only."""

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._conversion.all_notes()

    @property
    def has_rolled(self) -> bool:
        return self._conversion.has_rolled

    def mark_numbers(self, leaves: Sequence[Any]) -> None:
        """An outer trace may have turned the caller's Python numbers into these tracers."""
        for given, leaf in zip(self._call.leaves, leaves, strict=True):
            if arithmetic.is_traced(given) and jax.typeof(given) == jax.typeof(0.0):
                rounded = Number(float, EVERYTHING, False, frozenset(), since=-1)
                self._conversion.mark(leaf, rounded)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._run, function)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        conversion = self._conversion
        overhear = functools.partial(effects.check_frame, conversion)
        conversion.failed.cell_contents = jax.numpy.zeros((), bool)
        try:
            with current.having(conversion=conversion), self._recorder.reporting_calls(overhear):
                result = frames.follow(function, is_outermost=True)(*args, **kwargs)
            if ending := conversion.given_up or conversion.refusal:
                raise ending
            self._check_nothing_leaked(result)
            self._check_types(
                result := growing_lists.replace_all(conversion, result, self._trimmed)
            )
            self._note_numbers()
            return result
        except (Refusal, GiveUp) as refusal:
            error = (UncompilableError if type(refusal) is GiveUp else NotConvertedError)(
                refusal.cause
            )
            raise error.with_traceback(refusal.__traceback__) from None
        finally:
            error = None  # type: ignore[assignment]  # Its traceback leads back to this frame.
            conversion.close()

    def _note_numbers(self) -> None:
        conversion = self._conversion
        for key, (tracer, number) in conversion.marks.items():
            is_whole = number.kind is not float and tracer.dtype.kind in "biu"
            exact = [tracer] if is_whole else conversion.doubles.beside([tracer])
            if exact and number.is_pure and not conversion.surroundings.is_abstract:
                self.numbers[key] = tracer, exact[0]
            else:
                self.mixed[key] = tracer

    def _trimmed(self, history: GrowingList) -> Any:
        if type(history.length) is int:
            return growing_lists.listed(self._conversion, history)
        if self._conversion.surroundings.is_abstract:
            raise Refusal(Reason.RETURNS_GROWN_LIST())
        if (rows := growing_lists.padded(self._conversion, history)) is None:
            return growing_lists.listed(self._conversion, history)
        return Trimmed(rows, {0: history.length}, as_list=True)

    def _check_nothing_leaked(self, result: object) -> None:
        for value in *forms.tracers_in(result), *context.closed_over_so_far():
            if any(staged_in(trace, value) is not None for trace in self._conversion.inner_traces):
                raise Refusal(Reason.ARRAY_ESCAPES())

    def _check_types(self, result: object) -> None:
        conversion = self._conversion
        # Under `vmap` all lanes have one dtype, whatever the plain calls would give.
        leaves = () if conversion.surroundings.is_abstract else conversions.leaves_of(result)
        if unsure := [leaf for leaf in leaves if arithmetic.may_be_int(conversion, leaf)]:
            sure = jax.numpy.stack([arithmetic.surely_is_float(conversion, it) for it in unsure])
            guard = conversion.surroundings.guard
            if (
                not guard
                or guard(~sure.all(), self.notes[0][:2] if self.notes else ("", 0)) is not False
            ):
                raise Refusal(Reason.INT_OR_FLOAT())
        # A Python number would have taken the narrower type, where the joined array does not.
        for equation in jaxprs.equations_in(context.staged_so_far() if conversion.promoted else ()):
            if equation.primitive.name == "convert_element_type":
                old, new = equation.invars[0].aval, equation.outvars[0].aval
                if new.dtype in conversion.promoted and _is_narrower(old, new.dtype):
                    raise Refusal(Reason.NUMBER_AMONG_ARRAYS(dtype=old.dtype))


def _is_narrower(aval: Any, dtype: Any) -> bool:
    kinds = jax.numpy.floating, jax.numpy.integer
    is_alike = any(
        all(jax.numpy.issubdtype(d, kind) for d in (aval.dtype, dtype)) for kind in kinds
    )
    return is_alike and not aval.weak_type and aval.dtype.itemsize < dtype.itemsize
