"""The first way to run: one program for every call with the signature."""

from typing import Any

from specjit._compile.program import Program
from specjit._keys.signature import Call
from specjit._strategies.specialization import FastCall, Selection, Specialization
from specjit._tracing.outputs import Outputs


class Compiled(Specialization):
    def __init__(self, program: Program, call: Call) -> None:
        self._program = program
        executable, outputs = program.executable, program.spec.outputs
        self.has_fast_calls = program.fast_call(call) is not None
        if self.has_fast_calls:
            self.result_shapes = outputs.tree, _shapes(executable, outputs)

    def fast_call(self, call: Call) -> FastCall | None:
        return self._program.fast_call(call)

    def select(self, call: Call) -> Selection:
        return Selection(self._program, self._program.run)

    def is_stale(self, call: Call) -> bool:
        return self._program.is_stale(call)

    def describe(self) -> list[str]:
        updated = len(self._program.spec.outputs.updated)
        how = "compiled" + f", writing back {updated} NNX variables" * bool(updated)
        return [how, *filter(None, [self._program.note])]


def _shapes(executable: Any, outputs: Outputs) -> list[tuple[int, ...]]:
    shapes = [info.shape for info in executable.out_info]
    for position, _ in outputs.constants:
        shapes.insert(position, ())
    return shapes
