"""Why a trace failed, in words for a warning, a file or an error."""

import functools
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import jax

from specjit._compiler.control_flow.refusals import Note
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.trace.concretize import MAX_DECISIONS
from specjit._compiler.trace.selections import SelectionPlan
from specjit._compiler.values.prologue import Guard, Prologue
from specjit._ground import origins
from specjit._ground.errors import SpecjitError, UncompilableError, drop_frames, is_raised_by_hand
from specjit._ground.origins import source_line
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call

_FINAL = (
    *(Reason.UNKEYABLE, Reason.LITERAL_HOLDS_TRACER, Reason.EACH_CALL),
    *(Reason.LONG_LOOP, Reason.RAISES, Reason.GUESSED_WRONG, Reason.FILLS_MEMO),
)


@dataclass(frozen=True, eq=False)
class TraceFailure:
    """The function's own code could not be traced."""

    error: Exception
    literals: tuple[int, ...] = ()
    guards: tuple[Guard, ...] = ()
    prologue: Prologue = field(default_factory=Prologue)
    notes: tuple[Note, ...] = ()
    refusal: Cause | None = None
    """Why it got no answer when it asked for a value."""

    # What to change for the next trace.
    wanted: frozenset[int] = frozenset()
    """The scalar leaves that must be literals."""
    suspects: Sequence[int] = ()
    """The scalar leaves near the failure, nearest first."""
    plan: SelectionPlan | None = None
    """For its selections."""
    decides_on_arrays: bool = False
    could_follow_calls: bool = False
    """Whether rewritten code could keep a number out of `wanted`, as for `math.cos(step)`."""
    could_be_lenient: bool = False
    """Whether the function may have taken a Python or NumPy value for a JAX array."""
    has_long_loop: bool = False
    has_moving_slice: bool = False
    has_rolled: bool = False
    steps_passed: int = sys.maxsize
    """For a stretch, the position of the step that failed. Past its end if that is not known."""

    @functools.cached_property
    def _place(self) -> tuple[str, int] | None:
        frames = [*traceback.walk_tb(self.error.__traceback__)][::-1]
        return origins.users_place((frame.f_code.co_filename, line) for frame, line in frames)

    def release(self) -> None:
        """Once its error is not to be raised. It can still explain itself."""
        _ = self._place
        drop_frames(self.error)

    @property
    def cause(self) -> Cause:
        if isinstance(self.error, UncompilableError):
            notes = self.unconverted if self.reason is Reason.LONG_LOOP else ()
            return self.error.cause.reworded("\n  ".join([self.error.cause, *notes]))
        if isinstance(self.error, NoRuleError):
            return self.error.summary.reworded(str(self.error))
        message = str(self.error).strip().partition("\n")[0][:200]
        cause = Reason.TRACE_ERROR(error=f"{type(self.error).__name__}: {message}")
        lines = [f"{cause} ({self.refusal})" if self.refusal else cause]
        if self.refusal and isinstance(self.error, jax.errors.JAXTypeError):
            lines = [f"{self.refusal} ({type(self.error).__name__})"]  # JAX's words add nothing.
        if self._place:
            lines.append(f"at {source_line(*self._place)}")
        return (self.refusal or cause).reworded("\n  ".join([*lines, *self.unconverted]))

    @property
    def unconverted(self) -> list[str]:
        return describe_notes(note for note in self.notes if note.cause)

    def explanation_for_file(self) -> str:
        """For files: no directory, and no message, since that may quote a secret."""
        if isinstance(self.error, UncompilableError):
            return str(self.error.cause)
        text, place = type(self.error).__name__, self._place
        if isinstance(self.error, NoRuleError):
            text, place = self.error.summary, self.error.place
        return f"{text} at {os.path.basename(place[0])}:{place[1]}" if place else text

    @property
    def needs_rewriting(self) -> bool:
        return self.decides_on_arrays or self.has_long_loop or self.has_moving_slice

    def may_work_unconverted(self) -> bool:
        """For the rewritten function, which may have failed on a value that a guard can give."""
        if self.is_final or len(self.guards) + len(self.prologue.guards) >= MAX_DECISIONS:
            return False
        nothing_was_converted = all(note.cause for note in self.notes)
        return not (nothing_was_converted and is_raised_by_hand(self.error))

    def as_note(self) -> Note:
        """Why a trace of the rewritten function failed."""
        place = self._place or (self.notes[0][:2] if self.notes else ("", 0))
        if isinstance(self.error, UncompilableError):
            return Note(*place, "function", self.cause.reworded(self.cause.removeprefix("it ")))
        return Note(*place, "function", Reason.FAILS_CONVERTED(error=type(self.error).__name__))

    @property
    def reason(self) -> Reason | None:
        """None unless the error is our own."""
        return self.error.cause.reason if isinstance(self.error, UncompilableError) else None

    @property
    def is_final(self) -> bool:
        """Whether every further trace of the call would fail alike."""
        is_refused = isinstance(self.error, jax.errors.JAXTypeError) and not self.wanted
        refusal = self.refusal.reason if is_refused and self.refusal else None
        return self.reason in _FINAL or refusal in (Reason.FLOAT_OF_ARRAY, Reason.NEEDS_ARRAY)

    def is_refusal(self) -> bool:
        """Whether tracing is surely the cause, as opposed to a bug in the function."""
        refusals = jax.errors.JAXTypeError, jax.errors.JAXIndexError, UncompilableError
        return isinstance(self.error, refusals)

    def may_be_a_bug(self) -> bool:
        """If so the plain call raises too, and its stretches are not worth compiling yet."""
        return not (self.is_refusal() or self.refusal or isinstance(self.error, NoRuleError))

    def ahead_of_time(self, call: Call, name: str) -> Exception:
        """The error to raise when there is no plain call to fall back on."""
        unknown = [leaf for leaf in call.leaves if isinstance(leaf, jax.ShapeDtypeStruct)]
        if self.is_refusal() or any(leaf.shape == () for leaf in unknown):
            cure = " Pass real values in place of ShapeDtypeStructs." if unknown else ""
            return SpecjitError(f"{name} cannot be compiled ahead.{cure} {self.cause}")
        return self.error


def describe_notes(notes: Iterable[Note]) -> list[str]:
    lines: list[str] = []
    for file, line, kind, reason in notes:
        place = f" at {source_line(file, line)}" if file else ""
        if reason:
            lines += f"{kind}{place}  (not converted: it {reason})", f"  {reason.cure}"
        else:
            lines.append(f"{kind}{place}  (converted)")
    return lines
