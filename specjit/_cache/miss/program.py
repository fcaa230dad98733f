"""One compiled path through a function, for one set of literal values."""

import copy
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled

from specjit._cache.miss.lowering import restage
from specjit._cache.miss.persistence import Storage
from specjit._cache.miss.replay import has_custom_rules, replay
from specjit._compiler.trace import lockstep
from specjit._compiler.trace.arguments import leaf_paths
from specjit._compiler.trace.epilogue import Finish
from specjit._compiler.trace.trace import JitTarget, ProgramSpec, Trace
from specjit._compiler.values.prologue import Computed, Prologue
from specjit._ground.facts.check_writer import Writer
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sites import Coverage
from specjit._ground.facts.sources import Roots, Source
from specjit._ground.jax_api import buffers, context, cpp_dispatch, jaxprs, stages
from specjit._ground.objects.literals import freeze
from specjit._ground.signatures.signature import Call

_HOST_CLASSES = {bool, int, float, complex, np.ndarray, *np.sctypeDict.values()}


class FastPrologue(NamedTuple):
    """A prologue that finds its own values, so that it can run before the signature is known."""

    prologue: Prologue
    given: tuple[tuple[Source, type | None, Any], ...]
    """The path to each value, and the class and the shape of a leaf."""

    def function(self) -> Callable[[Roots], Computed | None]:
        writer, lines = Writer(), []
        for (number, _), (path, cls, shape) in zip(self.prologue.given, self.given, strict=True):
            lines.append(f"given{number} = {writer.name(path)}")
            classes = writer.hold({cls} if cls else _HOST_CLASSES)
            lines.append(f"if type(given{number}) not in {classes}: return")
            lines += [f"if given{number}.shape != {shape}: return"] if shape else []
        return self.prologue.function("roots", writer.following_paths(lines), writer.held)


class FastCall(NamedTuple):
    """An executable for the arrays of a call, and what makes the result from its outputs.

    `finish` must not refer to the user's function: C++ hides what it holds from the collector.
    """

    compiled: Any
    spec: ProgramSpec
    finish: Finish
    prologue: FastPrologue | None
    padding_checked: Collection[int]
    """The buckets for which its program has passed the padding check."""

    @property
    def needs_roots(self) -> bool:
        epilogue = self.spec.epilogue
        return bool(self.prologue or epilogue.borrowed or epilogue.writes)


NOT_PERSISTED = Storage()


def _moves(executable: Compiled, spec: ProgramSpec, call: Call) -> dict[int, Any]:
    """The inputs that `jax.jit` would move to meet `in_shardings`, which an executable won't."""
    if not isinstance(executable, jax.stages.Compiled) or not call.parameters.in_shardings(
        call.dynamics
    ):
        return {}
    moves, signature = {}, call.signature
    shardings = executable.input_shardings[0][
        (first := len(spec.lifted) + len(spec.prologue.inputs)) :
    ]
    for n, (i, wanted) in enumerate(zip(spec.inputs, shardings, strict=True), first):
        given = getattr(signature.placements[i], "sharding", signature.placements[i])
        if given and wanted and not given.is_equivalent_to(wanted, signature.leaves[i].ndim):
            moves[n] = wanted
    return moves


def _fast_prologue(prologue: Prologue, call: Call) -> FastPrologue:
    paths = leaf_paths(call)
    given = [
        (paths[at], type(call.leaves[at]), getattr(call.leaves[at], "shape", ()))
        if isinstance(at, int)
        else (at, None, ())
        for _, at in prologue.given
    ]
    return FastPrologue(prologue, tuple(given))


class Program:
    def __init__(
        self,
        spec: ProgramSpec,
        executable: Compiled,
        call: Call,
        facts: Facts,
        coverage: Coverage | None,
        storage: Storage = NOT_PERSISTED,
    ) -> None:
        self.spec, self.executable, self.facts, self.coverage = spec, executable, facts, coverage
        self.decisions = [guard.value for guard in spec.guards]
        self.devices_in_step = lockstep.devices_in_step(executable, call) if spec.guards else ()
        """Their ranks compare guesses before each run, so the fast path cannot make one."""
        self.storage = storage
        self._moves = _moves(executable, spec, call)
        self.padding_checked: set[int] = set()
        self._needs_copies = False
        """Whether a lifted array has also been a donated argument."""

    @property
    def can_outlive_its_function(self) -> bool:
        """Whether it is of use to later calls, and surely holds nothing of the function's."""
        holds_globals = any(source.root.step == "held" for source, _ in self.facts.table)
        return self.facts.can_hold and not (self.spec.calls_back or holds_globals)

    @property
    def holds_arrays(self) -> bool:
        return any(
            check == "identity" and fact.is_array for (_, check), fact in self.facts.table.items()
        )

    def is_stale(self, call: Call) -> bool:
        return False

    def for_kinds_of(self, call: Call) -> "Program | None":
        """The same executable, for a call that may have NumPy's leaves for JAX's or the reverse."""
        if (spec := self.spec.for_kinds_of(call)) is None or spec is self.spec:
            return None if spec is None else self
        (program := copy.copy(self)).spec = spec
        return program

    def fast_call(self, call: Call) -> FastCall | None:
        executable, spec = self.executable, self.spec
        # C++ cannot see which variables are one object.
        if not isinstance(executable, jax.stages.Compiled) or call.signature.aliases:
            return None
        if (
            self._moves
            or self._needs_copies
            or self.devices_in_step
            or spec.epilogue.needs_variables
            or not cpp_dispatch.can_run(executable)
        ):
            return None
        prologue = _fast_prologue(spec.prologue, call) if spec.prologue else None
        return FastCall(executable, spec, spec.epilogue.finish, prologue, self.padding_checked)

    def run(self, call: Call, computed: Computed = ()) -> Any:
        """`computed` is what its prologue has given."""
        return self.spec.epilogue.deliver(self.execute(call, computed), call, computed)

    def guess(self, call: Call, computed: Computed) -> list[Any]:
        """Run for a call that may take another path. The last output is the decisions seen."""
        try:
            return self.execute(call, computed)
        except context.NanError:
            with jax.debug_nans(False), jax.debug_infs(False):
                arrays = self.execute(call, computed)
            if buffers.fetch(arrays[-1]) == self.decisions:
                raise
            return arrays

    def execute(self, call: Call, computed: Computed) -> list[Any]:
        leaves = self.spec.arguments(call, computed)
        if self.spec.lifted and any(flag for _, flag in call.parameters.donated(call.dynamics)):
            count, passed = len(self.spec.lifted), set(map(id, call.leaves))
            for n in (n for n in range(count) if id(leaves[n]) in passed):
                leaves[n], self._needs_copies = leaves[n].copy(), True
        if self._moves:
            leaves = [
                jax.device_put(leaf, self._moves[n]) if n in self._moves else leaf
                for n, leaf in enumerate(leaves)
            ]
        return self.executable(*leaves)  # type: ignore[no-any-return]


class StagedProgram(Program):
    """Goes through `jax.jit`'s own call, as transformations, PGLE and the key checker need."""

    def __init__(self, target: JitTarget, trace: Trace, reading: Reading, call: Call) -> None:
        super().__init__(
            trace.spec, restage(target, trace, call), call, reading.facts, reading.coverage
        )
        self._holds_tracers = jaxprs.closes_over_tracers(trace.traced)
        # A jaxpr shares the NumPy arrays that it was traced with, and their owner may change them.
        self._shared = [value for (_, check), value in reading.values.items() if check == "array"]
        self._shared_key = freeze(self._shared)
        jaxpr, constants = jaxprs.open_trace(trace.traced)
        if guards := trace.spec.guards:
            values = list(map(buffers.concrete_value, constants))
            self._decide = stages.fresh_jit(target.name, replay(jaxpr, values, guards, True))
        self._has_custom_rules = has_custom_rules(jaxpr)

    @property
    def can_outlive_its_function(self) -> bool:
        is_plain = not (self._has_custom_rules or self._holds_tracers)
        return is_plain and super().can_outlive_its_function

    def guess(self, call: Call, computed: Computed) -> list[Any]:
        # Gating reaches neither derivative rules nor JAX's checks, so the guards then go first.
        if self._has_custom_rules or context.checks_values():
            values = list(map(buffers.concrete_value, self.spec.arguments(call, computed)))
            with jax.core.eval_context(), jax.debug_key_reuse(False):
                (observed,) = self._decide(*values)
            if buffers.fetch(observed) != self.decisions:
                return [observed]
        return self.execute(call, computed)

    def is_stale(self, call: Call) -> bool:
        changed = bool(self._shared) and freeze(self._shared) != self._shared_key
        return self._holds_tracers or changed
