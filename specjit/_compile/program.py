"""One compiled path through a function, for one set of literal values."""

from collections.abc import Callable, Collection, Sequence
from types import MethodType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compile.lowering import restage
from specjit._compile.replay import has_custom_rules, replay
from specjit._jax import buffers, context, cpp_dispatch, jaxprs, stages
from specjit._keys import kinds
from specjit._keys.literals import freeze, is_constant
from specjit._keys.signature import Call
from specjit._tracing.trace import (
    JitTarget,
    ProgramSpec,
    Trace,
)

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


class Storage(NamedTuple):
    """What the executable cache did for a program."""

    note: str = ""
    """For `explain`."""
    key: str = ""
    """The key that it is stored under, if it is."""
    is_loaded: bool = False


NOT_PERSISTED = Storage()


def _identities(call: Call) -> list[object]:
    objects = call.snapshot().objects
    return [kinds.identity(x) for x in objects if not (is_constant(x) or type(x) is MethodType)]


def _moves(executable: Any, spec: ProgramSpec, call: Call) -> dict[int, Any]:
    """The inputs that `jax.jit` would move to meet `in_shardings`, which an executable won't."""
    if not isinstance(executable, jax.stages.Compiled) or not call.parameters.in_shardings(
        call.dynamics
    ):
        return {}
    moves, signature = {}, call.signature
    for n, (i, wanted) in enumerate(zip(spec.inputs, executable.input_shardings[0], strict=True)):
        given = getattr(signature.placements[i], "sharding", signature.placements[i])
        if given and wanted and not given.is_equivalent_to(wanted, signature.leaves[i].ndim):
            moves[n] = wanted
    return moves


class Program:
    def __init__(
        self, spec: ProgramSpec, executable: Any, call: Call, storage: Storage = NOT_PERSISTED
    ) -> None:
        self.spec, self.executable = spec, executable
        self.decisions = [guard.value for guard in spec.guards]
        self.storage = storage
        self._called_back = _identities(call) if spec.calls_back else []
        self._moves = _moves(executable, spec, call)
        self.padding_checked: set[int] = set()

    def is_stale(self, call: Call) -> bool:
        """A callback must reach this call's objects, not equal ones from an earlier call."""
        return bool(self._called_back) and _identities(call) != self._called_back

    def fast_call(self, call: Call) -> FastCall | None:
        executable, outputs = self.executable, self.spec.outputs
        # C++ cannot see which variables are one object.
        if not isinstance(executable, jax.stages.Compiled) or call.signature.aliases:
            return None
        if self._called_back or self._moves:
            return None
        if outputs.needs_call or not cpp_dispatch.can_run(executable):
            return None
        tree = None if outputs.constants or self.spec.guards else outputs.tree
        finish = outputs.fill if outputs.constants else outputs.tree.unflatten
        host_check = self.spec.host.function() if self.spec.host.lines else None
        literals = self.spec.literals
        return FastCall(executable, literals, finish, tree, host_check, self.padding_checked)

    def run(self, call: Call) -> Any:
        return self.spec.outputs.deliver(self.execute(call), call)

    def guess(self, call: Call) -> list[Any]:
        """Run for a call that may take another path. The last output is the decisions seen."""
        try:
            return self.execute(call)
        except context.NanError:
            with jax.debug_nans(False), jax.debug_infs(False):
                arrays = self.execute(call)
            if np.asarray(arrays[-1]).tolist() == self.decisions:
                raise
            return arrays

    def execute(self, call: Call) -> list[Any]:
        leaves, inputs = call.leaves, self.spec.inputs
        if len(inputs) != len(leaves):
            leaves = [leaves[i] for i in inputs]
        if self._moves:
            leaves = [
                jax.device_put(leaf, self._moves[n]) if n in self._moves else leaf
                for n, leaf in enumerate(leaves)
            ]
        return self.executable(*leaves)  # type: ignore[no-any-return]


class StagedProgram(Program):
    """Goes through `jax.jit`'s own call, as transformations, PGLE and the key checker need."""

    def __init__(self, target: JitTarget, trace: Trace, call: Call) -> None:
        super().__init__(trace.spec, restage(target, trace, call), call)
        self._holds_tracers = jaxprs.closes_over_tracers(trace.traced)
        # A jaxpr shares the NumPy arrays that it was traced with, and their owner may change them.
        self._shared = [a for a in call.snapshot().objects if isinstance(a, np.ndarray)]
        self._shared_key = freeze(self._shared)
        jaxpr, constants = jaxprs.open_trace(trace.traced)
        if guards := trace.spec.guards:
            values = list(map(buffers.concrete_value, constants))
            self._decide = stages.fresh_jit(target.name, replay(jaxpr, values, guards, True))
            self._has_custom_rules = has_custom_rules(jaxpr)

    def guess(self, call: Call) -> list[Any]:
        # Gating reaches neither derivative rules nor JAX's checks, so the guards then go first.
        if self._has_custom_rules or context.checks_values():
            values = [buffers.concrete_value(call.leaves[i]) for i in self.spec.inputs]
            with jax.core.eval_context(), jax.debug_key_reuse(False):
                (observed,) = self._decide(*values)
            if np.asarray(observed).tolist() != self.decisions:
                return [observed]
        return self.execute(call)

    def is_stale(self, call: Call) -> bool:
        changed = bool(self._shared) and freeze(self._shared) != self._shared_key
        return self._holds_tracers or changed or super().is_stale(call)
