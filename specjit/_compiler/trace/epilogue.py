"""The Python that runs after a program: it makes the function's writes, and builds its result.

For a method that ends with `self.w = w; self.losses.append(loss); return loss`, it is:

    def epilogue(arrays, roots, computed, variables):
        holder0 = roots[1]
        holder1 = roots[1].__dict__['losses']
        result, values = arrays[0], [arrays[1], arrays[2]]
        holder0.__dict__['w'] = values[0]
        list.append(holder1, values[1])
        return result
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compiler.shapes import resizing
from specjit._compiler.shapes.resizing import Cut
from specjit._compiler.values.prologue import Computed
from specjit._ground.facts.check_writer import Writer
from specjit._ground.facts.sources import Roots, Source
from specjit._ground.jax_api import buffers
from specjit._ground.jax_api.dimension_hooks import source_of
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.objects import kinds
from specjit._ground.signatures.signature import Call
from specjit._ground.signatures.variables import write_back

Finish = Callable[[Sequence[Any], Roots, Computed, Sequence[Any]], Any]
"""From the program's arrays, and the call's roots, what its prologue gave, and its variables."""


def _as_number(array: Any) -> Any:
    """A float comes as its 64 bits."""
    value = buffers.fetch(buffers.concrete_value(array))
    return np.array(value, np.uint32).view(np.float64).item() if array.shape else value


def _wait(arrays: Sequence[Any]) -> None:
    """A program gives all its arrays at once."""
    if arrays:
        buffers.concrete_value(arrays[0]).block_until_ready()
    else:
        jax.effects_barrier()


_NAMES = {
    "wait": _wait,
    "as_number": _as_number,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
    "deque": collections.deque,
    "set_attribute": kinds.set_attribute,
    "ABSENT": kinds.ABSENT,
    "trim": resizing.trim,
    "write_back": write_back,
}


class Write(NamedTuple):
    holder: Source
    statement: str
    """Python, with `{holder}`, `{key}` and `{value}`."""
    key: Any
    place: Source
    """For a person."""


class Untrimmed(NamedTuple):
    """In place of a result whose shapes depend on the call's lengths, which its caller has."""

    arrays: Sequence[Any]
    shapes: tuple[tuple[int, str], ...]
    finish: Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Epilogue:
    """Its leaves are the program's arrays, apart from those that are listed here by position."""

    tree: Any
    """That of the result. If `has_parts`, that of (the shared containers, the result, the values
    to write)."""
    constants: tuple[tuple[int, Any], ...] = ()
    borrowed: tuple[tuple[int, Source | int], ...] = ()
    """The caller's objects, each with its path or its place among the variables."""
    kept: tuple[tuple[int, int], ...] = ()
    """What the prologue computes, counted from the end."""
    shared: tuple[tuple[int, int], ...] = ()
    """New containers that appear more than once, by their number."""
    again: tuple[tuple[int, int], ...] = ()
    """Arrays that appear earlier too, by their number."""
    numbers: tuple[int, ...] = ()
    """The arrays that become Python numbers."""
    updated: tuple[int, ...] = ()
    """The variables to write back. Their values come first."""
    writes: tuple[Write, ...] = ()
    cuts: tuple[Cut, ...] = ()
    """Leaves whose lengths the program computes."""
    shapes: tuple[tuple[int, str], ...] = ()
    """The arrays that come out padded, each with its true shape as Python source."""
    waits: bool = False
    """Whether Python must not go on before the program has ended."""

    def with_shapes_of(self, traced: Any, others: int, is_cut: Callable[..., bool]) -> "Epilogue":
        """The last so many `others` of the trace's outputs are not its program's."""
        arrays = traced.out_info[: len(traced.out_info) - others]
        shapes = [(at, x.shape) for at, x in enumerate(arrays) if not is_cut(*x.shape)]
        padded = [(at, shape) for at, shape in shapes if any(map(is_symbolic, shape))]
        sources = ((at, f"({', '.join(map(source_of, shape))},)") for at, shape in padded)
        return replace(self, shapes=tuple(sources))

    @property
    def has_parts(self) -> bool:
        return bool(self.shared or self.updated or self.writes)

    @property
    def only_unflattens(self) -> bool:
        others = self.constants, self.borrowed, self.kept, self.cuts, self.again, self.numbers
        return not (self.has_parts or self.waits or any(others))

    @property
    def needs_variables(self) -> bool:
        return bool(self.updated) or any(isinstance(place, int) for _, place in self.borrowed)

    def build(
        self, arrays: Sequence[object], call: Call, computed: Computed
    ) -> tuple[Any, Sequence[Any]]:
        """The result, and the new values of the updated variables. Nothing is written."""
        result, values = self._function(False)(arrays, call.roots, computed, call.variables)
        return result, values[: len(self.updated)]

    def deliver(self, arrays: Sequence[object], call: Call, computed: Computed) -> Any:
        return self.finish(arrays, call.roots, computed, call.variables)

    @functools.cached_property
    def finish(self) -> Finish:
        """It holds none of the user's objects but the constants."""
        finish, shapes = self._function(True), self.shapes
        if not shapes:
            return finish
        return lambda arrays, *rest: Untrimmed(arrays, shapes, lambda cut: finish(cut, *rest))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "finish"}

    def _function(self, writes: bool) -> Finish:
        writer = Writer()
        lines = ["wait(arrays)"] if self.waits and writes else []
        lines += ["arrays, trimmed = trim(arrays, cuts)"] if self.cuts else []
        # All that the paths lead to is read before any of it is written.
        lines += [f"holder{n} = {writer.name(it.holder)}" for n, it in enumerate(self.writes)]
        leaves = self._leaves(writer)

        def built(tree: Any) -> str:
            parts = ", ".join(next(leaves) for _ in range(tree.num_leaves))
            return f"{writer.hold(tree.unflatten)}([{parts}])" if tree.node_data() else parts

        if self.has_parts:
            shared, result, values = self.tree.children()
            lines += [f"shared{n} = {built(tree)}" for n, tree in enumerate(shared.children())]
            lines += [f"result = {built(result)}"]
            lines += [f"values = [{', '.join(map(built, values.children()))}]"]
        else:
            lines += [f"result, values = {built(self.tree)}, ()"]
        if writes and (count := len(self.updated)):
            lines.append(
                f"write_back(map(variables.__getitem__, {self.updated}), values[:{count}])"
            )
        for n, write in enumerate(self.writes if writes else ()):
            names = {"key": writer.hold(write.key), "value": f"values[{len(self.updated) + n}]"}
            lines.append(write.statement.format(holder=f"holder{n}", **names))
        lines.append("return result" if writes else "return result, values")
        header = "epilogue(arrays, roots, computed, variables)"
        return writer.function(header, lines, {**_NAMES, "cuts": self.cuts})  # type: ignore[no-any-return]

    def _leaves(self, writer: Writer) -> Iterator[str]:
        others = {at: writer.hold(value) for at, value in self.constants}
        for at, place in self.borrowed:
            others[at] = f"variables[{place}]" if isinstance(place, int) else writer.name(place)
        others |= {at: f"computed[{index}]" for at, index in self.kept}
        others |= {at: f"shared{number}" for at, number in self.shared}
        others |= {at: f"arrays[{number}]" for at, number in self.again}
        others |= {cut.position: f"trimmed[{n}]" for n, cut in enumerate(self.cuts)}
        arrays = (
            f"as_number(arrays[{n}])" if n in self.numbers else f"arrays[{n}]"
            for n in range(self.tree.num_leaves)
        )
        return (others.get(at) or next(arrays) for at in range(self.tree.num_leaves))
