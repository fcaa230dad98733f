"""What the dispatcher knows about a specialization, whichever strategy made it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from specjit._cache.miss.program import FastCall, LeafCheck, Program
from specjit._compiler.trace.failure import describe_notes
from specjit._ground.facts.facts import NO_FACTS, Facts
from specjit._ground.observe.events import ResultShapes
from specjit._ground.reasons import Cause
from specjit._ground.signatures.signature import Call


class GuardFailure(Exception):
    """The fast path ran a program for another path. Its args are the decisions: made, and seen."""


class Selection(NamedTuple):
    """The way that one call goes. Nothing that its caller could notice has happened yet."""

    program: Program | None
    """None for the plain call."""
    run: Callable[[Call], Any]
    reason: Cause | None = None
    """Why it has no program."""


class Specialization:
    facts: Facts = NO_FACTS
    """What must hold for a call with its signature to use it."""
    programs: Sequence[Program] = ()
    has_fast_calls: bool = False
    """Whether some calls need no Python between the arguments and the executable."""
    revision: int = 0
    """Goes up when `fast_call` would answer differently."""
    host_checks: frozenset[LeafCheck] = frozenset()
    """The `host_check` of each of its fast calls."""
    is_guarded: bool = False
    """Whether a program may run for a call that it is wrong for."""
    is_per_shape: bool = False
    """A padded call with no program is not run. `Dynamic` makes it again, unpadded."""
    is_unproven: bool = False
    """Whether the plain call of its miss has yet to show that a failed trace was no bug of the
    user's. That call will announce the fallback."""
    result_shapes: ResultShapes | None = None

    def select(self, call: Call, failed: GuardFailure | None = None) -> Selection:
        raise NotImplementedError

    def fast_call(self, call: Call) -> FastCall | None:
        return None

    def programs_for(self, call: Call) -> Sequence[Program]:
        """Those that were built with the call's literal values."""
        return self.programs

    def prepare(self, call: Call) -> None:
        """Compile whatever running `call` would."""

    def is_stale(self, call: Call) -> bool:
        """Whether this must be built again for `call`, though the signature is the same."""
        return False

    def describe(self) -> list[str]:
        """How this runs and why, as lines for `explain`."""
        raise NotImplementedError

    def outline(self) -> str:
        """The same in a line for the report, which quotes no error's message."""
        notes = [program.storage.note for program in self.programs[:1] if program.storage.note]
        return "; ".join([self.describe()[0], *notes])


class SingleProgram(Specialization):
    """One program for every call with the signature."""

    def __init__(self, program: Program, call: Call) -> None:
        self._program, self._selection = program, Selection(program, program.run)
        self.facts, self.programs = program.facts, [program]
        self.has_fast_calls = program.fast_call(call) is not None
        if self.has_fast_calls and not program.spec.outputs.cuts:
            outputs = program.spec.outputs
            shapes = [info.shape for info in program.executable.out_info]
            for position, _ in outputs.constants:
                shapes.insert(position, ())
            self.result_shapes = outputs.tree, shapes

    def select(self, call: Call, failed: GuardFailure | None = None) -> Selection:
        return self._selection

    def fast_call(self, call: Call) -> FastCall | None:
        return self._program.fast_call(call)

    def is_stale(self, call: Call) -> bool:
        return self._program.is_stale(call)

    def describe(self) -> list[str]:
        updated = len(self._program.spec.outputs.updated)
        lifted = self._program.spec.lifted
        how = f"compiled, writing back {updated} NNX variables" if updated else "compiled"
        if len(lifted) > 1:
            how += f", taking {lifted[0]} and {len(lifted) - 1} more as arguments"
        elif lifted:
            how += f", taking {lifted[0]} as an argument"
        notes = describe_notes(self._program.spec.notes)
        return [how, *notes, *filter(None, [self._program.storage.note])]
