"""The symbolic lengths of one trace."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import jax

from specjit._compiler.shapes.length_guards import LengthGuards, Tables
from specjit._compiler.shapes.lengths import Length, NoRuleError
from specjit._compiler.shapes.resizing import Trimmed
from specjit._compiler.shapes.rules.movement import unpad
from specjit._compiler.trace.watcher import Watcher
from specjit._ground import origins
from specjit._ground.facts import monitoring
from specjit._ground.facts.journal import holds
from specjit._ground.facts.recorder import Recorder, active
from specjit._ground.jax_api import dimension_hooks
from specjit._ground.jax_api.dimension_hooks import is_length
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.objects.literals import Snapshot
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import Call


def _code_that_ran(recorder: Recorder) -> list[tuple[CodeType, dict[str, Any]]]:
    """With its globals. JAX's own is left out, and the standard library's."""
    coverage = recorder.coverage()
    own = [(code, getattr(sys.modules.get(name), "__dict__", {})) for code, name in coverage.codes]
    libraries = coverage.library_code.values()
    return [*own, *(each for each in libraries if not origins.is_stdlib(each[0].co_filename))]


class Symbols(contextlib.ExitStack):
    """From the first symbol until it is closed, this watches what Python does with them."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        # Not the call itself: a program keeps the function that it staged, and so this.
        self._given = call.lengths and dataclasses.replace(call.lengths, values=None)
        self._axes = self._given.axes_by_leaf(call.signature.tree) if self._given else {}
        given = self._given
        self._bounds = dict(zip(given.names, given.ranges, strict=True)) if given else {}
        self.guards = LengthGuards({name: most for name, (_, most) in self._bounds.items()})
        self.watcher = Watcher(self.guards, call.signature.may_be_transposed)
        self.is_used = False

    @functools.cached_property
    def scope(self) -> dimension_hooks.Scope:
        scope, self.is_used = dimension_hooks.bounded_scope(self._bounds), True
        self.tables = Tables(self._bounds, scope)
        scope.compute = self.tables.compute
        scope.watch_again = self.watching
        self.callback(self.watcher.close)
        self.enter_context(self.watcher.watching(scope))
        return scope

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch again, after this has been closed."""
        with contextlib.closing(self.watcher), self.watcher.watching(self.scope):
            yield
            recorders = active()  # Without one, the rule has been traced before, and reviewed.
            with monitoring.paused():
                self.watcher.review(_code_that_ran(recorders[-1]) if recorders else ())

    def unpadded(self, leaves: Sequence[Any]) -> list[Any]:
        """The call's leaves as the function sees them: the padded ones have symbolic shapes."""
        leaves = list(leaves)
        if given := self._given:
            symbols = dimension_hooks.symbols(given.names, self.scope)
            for position, axes in self._axes.items():
                sizes = {axis.axis: symbols[axis.length] + axis.extra for axis in axes}
                shape = tuple(sizes.get(*pair) for pair in enumerate(leaves[position].shape))
                leaves[position] = unpad.bind(leaves[position], shape=shape)
        return leaves

    def of_arguments(self, values: Any) -> dict[str, Length]:
        """`values` is the call's last leaf, or what stands for it."""
        if not (given := self._given):
            return {}
        pairs = enumerate(zip(given.names, given.ranges, strict=True))
        return {name: Length(padded, values[at]) for at, (name, (_, padded)) in pairs}

    def trimmed(self, leaf: object) -> Any:
        """A leaf of the result. If a selection gave it its shape, it is marked to be cut."""
        if not (isinstance(leaf, jax.core.Tracer) and self.guards.is_selected(*leaf.shape)):
            return leaf
        return Trimmed(leaf, {at: size for at, size in enumerate(leaf.shape) if is_symbolic(size)})

    def check(self, recorder: Recorder, result_tree: object) -> None:
        """Call this once the function has returned."""
        if not self.is_used:
            return
        with monitoring.paused():
            self.watcher.review(_code_that_ran(recorder))
            for entry in (e for e in recorder.journal.entries() if holds(e.change.new, is_length)):
                use = f"Python stores a length in {entry.place}"
                raise NoRuleError(Reason.USES_LENGTH(use=use))
        if any(map(is_symbolic, Snapshot(result_tree, lenient=True).objects)):
            use = "it returns a length in the static part of a pytree"
            raise NoRuleError(Reason.USES_LENGTH(use=use))
