"""What the dispatcher knows about a specialization, whichever strategy made it."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from jax.stages import Compiled

from specjit._cache.miss.program import FastCall, FastPrologue, Program
from specjit._compiler.trace.failure import describe_notes
from specjit._compiler.values.prologue import Prologue
from specjit._ground.facts.facts import NO_FACTS, Facts
from specjit._ground.jax_api import cpp_dispatch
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
    prologues: frozenset[FastPrologue | None] = frozenset()
    """Those of its fast calls that need the roots. None stands for an epilogue alone."""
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

    def fast_call(self, call: Call, allowed: Container[Prologue]) -> FastCall | None:
        """The `allowed` prologues are those that the call has passed."""
        return None

    def programs_for(self, call: Call) -> Sequence[Program]:
        """Those that were built with the call's literal values."""
        return self.programs

    def prepare(self, call: Call) -> None:
        """Compile whatever running `call` would."""

    def is_stale(self, call: Call) -> bool:
        """Whether this must be built again for `call`, though the signature is the same."""
        return False

    def _note_fast_call(self, program: Program, call: Call) -> None:
        if fast := program.fast_call(call):
            self.prologues |= {fast.prologue} if fast.needs_roots else set()
            self.has_fast_calls = True

    def describe(self) -> list[str]:
        """How this runs and why, as lines for `explain`."""
        raise NotImplementedError

    def outline(self) -> str:
        """The same in a line for the report, which quotes no error's message."""
        notes = [program.storage.note for program in self.programs[:1] if program.storage.note]
        return "; ".join([self.describe()[0], *notes])


def result_shapes(program: Program) -> ResultShapes | None:
    epilogue = program.spec.epilogue
    if epilogue.has_parts or epilogue.cuts or not isinstance(program.executable, Compiled):
        return None
    if not cpp_dispatch.can_run(program.executable):  # With refs, it cannot list its outputs.
        return None
    shapes = [info.shape for info in program.executable.out_info]
    for position in sorted(
        at for at, _ in (*epilogue.constants, *epilogue.borrowed, *epilogue.kept)
    ):
        shapes.insert(position, ())
    return epilogue.tree, shapes


def _some(places: Sequence[object]) -> str:
    return f"{places[0]} and {len(places) - 1} more" if places[1:] else str(places[0])


def inputs_and_writes(program: Program) -> str:
    """For `explain`."""
    epilogue, changing = program.spec.epilogue, program.facts.changing
    places = list(dict.fromkeys(str(write.place) for write in epilogue.writes))
    parts = [f"writing back {len(epilogue.updated)} NNX variables"] if epilogue.updated else []
    parts += [f"writing {_some(places)}"] if places else []
    if changing:
        what = "arguments" if changing[1:] else "an argument"
        parts.append(f"taking {_some(sorted(changing, key=repr))} as {what}")
    return "".join(f", {part}" for part in parts)


class SingleProgram(Specialization):
    """One program for every call with the signature."""

    def __init__(self, program: Program, call: Call) -> None:
        self._program, self._selection = program, Selection(program, program.run)
        self.facts, self.programs = program.facts, [program]
        self.result_shapes = result_shapes(program)
        self._note_fast_call(program, call)

    def select(self, call: Call, failed: GuardFailure | None = None) -> Selection:
        return self._selection

    def fast_call(self, call: Call, allowed: Container[Prologue]) -> FastCall | None:
        return self._program.fast_call(call)

    def is_stale(self, call: Call) -> bool:
        return self._program.is_stale(call)

    def describe(self) -> list[str]:
        how = f"compiled{inputs_and_writes(self._program)}"
        notes = describe_notes(self._program.spec.notes)
        return [how, *notes, *filter(None, [self._program.storage.note])]
