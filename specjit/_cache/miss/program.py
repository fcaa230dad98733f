"""One compiled path through a function, for one set of literal values."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled

from specjit._cache.miss.lowering import restage
from specjit._cache.miss.replay import has_custom_rules, replay
from specjit._compiler.trace import lockstep
from specjit._compiler.trace.outputs import Untrimmed
from specjit._compiler.trace.trace import JitTarget, ProgramSpec, Trace
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sites import Coverage
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import buffers, context, cpp_dispatch, jaxprs, stages
from specjit._ground.objects.literals import freeze
from specjit._ground.signatures.signature import Call

LeafCheck = Callable[[Sequence[Any]], bool]


class FastCall(NamedTuple):
    """An executable for the arrays of a call, and what makes the result from its outputs.

    `finish` must not refer to the user's function: C++ hides what it holds from the collector.
    """

    compiled: Any
    built_in: tuple[int, ...]
    """The scalar leaves that it was compiled for, and does not take."""
    finish: Callable[[Sequence[Any]], Any]
    tree: Any = None
    """If `finish` only unflattens, its tree, so that C++ can do that too."""
    host_check: LeafCheck | None = None
    """What must be true of the call's leaves."""
    padding_checked: Collection[int] = ()
    """The buckets for which its program has passed the padding check."""
    lifted: tuple[Source, ...] = ()


class Storage(NamedTuple):
    """What the executable cache did for a program."""

    note: str = ""
    """For `explain`."""
    key: str = ""
    """A digest of its manifest, if that is stored."""
    is_loaded: bool = False


NOT_PERSISTED = Storage()


def _moves(executable: Compiled, spec: ProgramSpec, call: Call) -> dict[int, Any]:
    """The inputs that `jax.jit` would move to meet `in_shardings`, which an executable won't."""
    if not isinstance(executable, jax.stages.Compiled) or not call.parameters.in_shardings(
        call.dynamics
    ):
        return {}
    moves, signature = {}, call.signature
    shardings = executable.input_shardings[0][len(spec.lifted) :]
    for n, (i, wanted) in enumerate(zip(spec.inputs, shardings, strict=True), len(spec.lifted)):
        given = getattr(signature.placements[i], "sharding", signature.placements[i])
        if given and wanted and not given.is_equivalent_to(wanted, signature.leaves[i].ndim):
            moves[n] = wanted
    return moves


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

    def fast_call(self, call: Call) -> FastCall | None:
        executable, outputs = self.executable, self.spec.outputs
        # C++ cannot see which variables are one object.
        if not isinstance(executable, jax.stages.Compiled) or call.signature.aliases:
            return None
        if (
            self._moves
            or self._needs_copies
            or self.devices_in_step
            or outputs.needs_call
            or not cpp_dispatch.can_run(executable)
        ):
            return None
        only_unflattens = not (outputs.constants or outputs.cuts)
        tree = outputs.tree if only_unflattens and not self.spec.guards else None
        finish = outputs.tree.unflatten if only_unflattens else outputs.fill
        if outputs.shapes:
            tree, finish = None, functools.partial(Untrimmed, shapes=outputs.shapes, finish=finish)
        host_check = self.spec.host.function() if self.spec.host.lines else None
        literals, checked, lifted = self.spec.literals, self.padding_checked, self.spec.lifted
        return FastCall(executable, literals, finish, tree, host_check, checked, lifted)

    def run(self, call: Call) -> Any:
        return self.spec.outputs.deliver(self.execute(call), call)

    def guess(self, call: Call) -> list[Any]:
        """Run for a call that may take another path. The last output is the decisions seen."""
        try:
            return self.execute(call)
        except context.NanError:
            with jax.debug_nans(False), jax.debug_infs(False):
                arrays = self.execute(call)
            if buffers.fetch(arrays[-1]) == self.decisions:
                raise
            return arrays

    def execute(self, call: Call) -> list[Any]:
        leaves = self.spec.arguments(call)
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

    def guess(self, call: Call) -> list[Any]:
        # Gating reaches neither derivative rules nor JAX's checks, so the guards then go first.
        if self._has_custom_rules or context.checks_values():
            values = list(map(buffers.concrete_value, self.spec.arguments(call)))
            with jax.core.eval_context(), jax.debug_key_reuse(False):
                (observed,) = self._decide(*values)
            if buffers.fetch(observed) != self.decisions:
                return [observed]
        return self.execute(call)

    def is_stale(self, call: Call) -> bool:
        changed = bool(self._shared) and freeze(self._shared) != self._shared_key
        return self._holds_tracers or changed
