"""One compiled path through a function, for one set of literal values."""

import struct
from collections.abc import Hashable, Sequence
from types import MethodType
from typing import Any

import jax
import numpy as np

from specjit._compile import replay as gating
from specjit._jax import jax_private
from specjit._jax.trees import broadcast
from specjit._keys import kinds
from specjit._keys.literals import freeze, is_constant
from specjit._keys.signature import Call
from specjit._strategies.search import can_be_literal
from specjit._strategies.specialization import Shortcut
from specjit._tracing.trace import (
    Recipe,
    Subject,
    Trace,
    abstract_arrays,
    fresh_jit,
    input_names,
)


def literal_values(call: Call, positions: Sequence[int]) -> tuple[Hashable, ...]:
    """A key for the scalars at `positions`, with the same `repr` in every process."""
    return tuple([_value_key(call.leaves[position]) for position in positions])


def _value_key(leaf: Any) -> Hashable:
    if type(leaf) is int:
        return leaf
    if type(leaf) is float:
        return struct.pack("d", leaf)
    return (type(leaf).__name__, np.asarray(leaf).tobytes()) if can_be_literal(leaf) else None


def _out_shardings(subject: Subject, trace: Trace, call: Call) -> list[Any]:
    shapes = abstract_arrays(trace)
    result, _ = trace.recipe.outputs.build(shapes, call)
    shardings = broadcast(subject.out_shardings, result, "out_shardings")
    by_array = dict(zip(map(id, jax.tree.leaves(result)), shardings, strict=True))
    return [by_array.get(id(shape)) for shape in shapes] + [None] * bool(trace.recipe.guards)


def restage(subject: Subject, trace: Trace, call: Call) -> Any:
    """A jitted function that replays a trace, and holds no argument."""
    options = {**trace.input_options, **subject.jit_options}
    if trace.recipe.guards:  # A wrong guess must leave the buffers for the right path.
        del options["donate_argnums"]
    if subject.out_shardings is not None:
        options["out_shardings"] = _out_shardings(subject, trace, call)
    run = gating.replay(*jax_private.open_trace(trace.traced), trace.recipe.guards)
    names = subject.function, input_names(call, trace.recipe.inputs)
    return fresh_jit(subject.name, run, names, **options)


def lower(subject: Subject, trace: Trace, call: Call) -> Any:
    if not trace.recipe.guards and subject.out_shardings is None:
        return trace.traced.lower()
    return restage(subject, trace, call).lower(*(call.leaves[i] for i in trace.recipe.inputs))


def _identities(call: Call) -> list[object]:
    objects = call.snapshot().objects
    return [kinds.identity(x) for x in objects if not (is_constant(x) or type(x) is MethodType)]


def _moves(executable: Any, recipe: Recipe, call: Call) -> dict[int, Any]:
    """The inputs that `jax.jit` would move to meet `in_shardings`, which an executable won't."""
    if not isinstance(executable, jax.stages.Compiled) or not call.layout.in_shardings(
        call.dynamics
    ):
        return {}
    moves, signature = {}, call.signature
    for n, (i, wanted) in enumerate(zip(recipe.inputs, executable.input_shardings[0], strict=True)):
        given = getattr(signature.placements[i], "sharding", signature.placements[i])
        if given and wanted and not given.is_equivalent_to(wanted, signature.leaves[i].ndim):
            moves[n] = wanted
    return moves


class Program:
    def __init__(
        self, recipe: Recipe, executable: Any, call: Call, note: str = "", stored_key: str = ""
    ) -> None:
        self.recipe, self.executable = recipe, executable
        self.decisions = [guard.value for guard in recipe.guards]
        self.note = note
        """What `explain` says about the store."""
        self.stored_key = stored_key
        self._called_back = _identities(call) if recipe.calls_back else []
        self._moves = _moves(executable, recipe, call)
        self.padding_checked: set[int] = set()

    def is_stale(self, call: Call) -> bool:
        """A callback must reach this call's objects, not equal ones from an earlier call."""
        return bool(self._called_back) and _identities(call) != self._called_back

    def shortcut(self, call: Call) -> Shortcut | None:
        executable, outputs = self.executable, self.recipe.outputs
        # C++ cannot see which variables are one object.
        if not isinstance(executable, jax.stages.Compiled) or call.signature.aliases:
            return None
        if self._called_back or self._moves:
            return None
        if outputs.needs_call or not jax_private.supports_shortcut(executable):
            return None
        tree = None if outputs.constants or self.recipe.guards else outputs.tree
        finish = outputs.fill if outputs.constants else outputs.tree.unflatten
        host_check = self.recipe.host.function() if self.recipe.host.lines else None
        literals = self.recipe.literals
        return Shortcut(executable, literals, finish, tree, host_check, self.padding_checked)

    def run(self, call: Call) -> Any:
        return self.recipe.outputs.deliver(self.execute(call), call)

    def guess(self, call: Call) -> list[Any]:
        """Run for a call that may take another path. The last output is the decisions seen."""
        try:
            return self.execute(call)
        except jax_private.NanError:
            with jax.debug_nans(False), jax.debug_infs(False):
                arrays = self.execute(call)
            if np.asarray(arrays[-1]).tolist() == self.decisions:
                raise
            return arrays

    def execute(self, call: Call) -> list[Any]:
        leaves, inputs = call.leaves, self.recipe.inputs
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

    def __init__(self, subject: Subject, trace: Trace, call: Call) -> None:
        super().__init__(trace.recipe, restage(subject, trace, call), call)
        self._holds_tracers = jax_private.closes_over_tracers(trace.traced)
        # A jaxpr shares the NumPy arrays that it was traced with, and their owner may change them.
        self._shared = [a for a in call.snapshot().objects if isinstance(a, np.ndarray)]
        self._shared_key = freeze(self._shared)
        jaxpr, constants = jax_private.open_trace(trace.traced)
        if guards := trace.recipe.guards:
            values = list(map(jax_private.concrete_value, constants))
            self._decide = fresh_jit(subject.name, gating.replay(jaxpr, values, guards, True))
            self._has_custom_rules = gating.has_custom_rules(jaxpr)

    def guess(self, call: Call) -> list[Any]:
        # Gating reaches neither derivative rules nor JAX's checks, so the guards then go first.
        if self._has_custom_rules or jax_private.checks_values():
            values = [jax_private.concrete_value(call.leaves[i]) for i in self.recipe.inputs]
            with jax_private.eval_context(), jax.debug_key_reuse(False):
                (observed,) = self._decide(*values)
            if np.asarray(observed).tolist() != self.decisions:
                return [observed]
        return self.execute(call)

    def is_stale(self, call: Call) -> bool:
        changed = bool(self._shared) and freeze(self._shared) != self._shared_key
        return self._holds_tracers or changed or super().is_stale(call)
