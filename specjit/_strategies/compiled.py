"""The first way to run: one program for every call with the signature."""

from typing import Any

from specjit._compile.program import Program
from specjit._keys.signature import Call
from specjit._strategies.specialization import Selection, Shortcut, Specialization
from specjit._tracing.outputs import Outputs


class Compiled(Specialization):
    def __init__(self, program: Program, call: Call) -> None:
        self._program = program
        executable, outputs = program.executable, program.recipe.outputs
        self.has_shortcuts = program.shortcut(call) is not None
        if self.has_shortcuts:
            self.result_shapes = outputs.tree, _shapes(executable, outputs)

    def shortcut(self, call: Call) -> Shortcut | None:
        return self._program.shortcut(call)

    def select(self, call: Call) -> Selection:
        return Selection(self._program, self._program.run)

    def is_stale(self, call: Call) -> bool:
        return self._program.is_stale(call)

    def describe(self) -> list[str]:
        updated = len(self._program.recipe.outputs.updated)
        how = "compiled" + f", writing back {updated} NNX variables" * bool(updated)
        return [how, *filter(None, [self._program.note])]


def _shapes(executable: Any, outputs: Outputs) -> list[tuple[int, ...]]:
    shapes = [info.shape for info in executable.out_info]
    for position, _ in outputs.constants:
        shapes.insert(position, ())
    return shapes
