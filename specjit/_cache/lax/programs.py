"""Reuses a control-flow program for callbacks that are new objects with the old code."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, cast

import jax
import jax.extend
import numpy as np

from specjit._cache.dispatch.binder import make_binder
from specjit._cache.dispatch.lru import SpecializationCache
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.dispatch.specialization import Specialization
from specjit._cache.miss.persistence import ProgramStore
from specjit._cache.miss.pipeline import Frontend, Traced, build
from specjit._cache.miss.program import Program
from specjit._cache.miss.replay import replay
from specjit._compiler.trace import swallowed
from specjit._compiler.trace.trace import JitTarget, ProgramSpec, Trace
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts import monitoring
from specjit._ground.facts.arguments import note_number_types
from specjit._ground.facts.facts import Role
from specjit._ground.facts.reading import conclude
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import root
from specjit._ground.jax_api import buffers, context, jaxprs, stages
from specjit._ground.jax_api.jaxprs import calls_user_back
from specjit._ground.objects.kinds import OMITTED
from specjit._ground.objects.literals import literal_key
from specjit._ground.observe import events, timeline
from specjit._ground.observe.costs import Build
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import bytecode
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import Call, Level, Signature, is_dynamic

MAX_PROGRAMS = 128


def recorder_for(
    primitive: object, callbacks: Sequence[object], operands: Sequence[object]
) -> Recorder:
    with monitoring.paused():
        recorder = Recorder((primitive, *callbacks, *operands))
        for index, operand in enumerate(operands, 1 + len(callbacks)):
            note_number_types(recorder.facts, operand, root(index, "the operand"))
        # A bound such as `jnp.int32(3)` is a new object each time.
        recorder.reads.compares_scalars = True
        for index, callback in enumerate(callbacks, 1):
            recorder.reads.expose(callback, root(index, "the callback"), Role.PASSED)
        return recorder


def _outline(static: Any) -> Hashable:
    """Keeps apart the programs of different callbacks, so that few sets of facts are tried."""
    if type(static) in (list, tuple):
        return tuple(map(_outline, static))
    return (
        bytecode.essence(static.__code__) if type(static) is FunctionType else literal_key(static)
    )


class Reusable(Specialization):
    """Without a program, its callbacks read something from outside and are traced each time."""

    def __init__(self, program: Program, traced: Traced) -> None:
        reading, jaxpr = traced.reading, jaxprs.open_trace(traced.trace.traced)[0]
        is_repeatable = not (reading.problems or reading.unreachable_code or calls_user_back(jaxpr))
        self.facts, self.programs = reading.facts, [program] if is_repeatable else []
        self.occasion = context.OneOff()
        """It keeps JAX from using a trace that was made under other facts."""
        arrays = (value for value in reading.values.values() if isinstance(value, jax.Array))
        self._arrays = [weakref.ref(array) for array in arrays if array.shape]

    def is_stale(self, call: Call) -> bool:
        """Once one of the arrays that it read is gone, its facts can never hold again."""
        return any(array() is None for array in self._arrays)


class Primitive:
    """One function of `jax.lax`. `static` names the parameters that are not operands."""

    def __init__(
        self, function: Callable[..., Any], static: Sequence[str], monitor: Monitor
    ) -> None:
        self.monitor = monitor
        private = [name for name in inspect.signature(function).parameters if name[0] == "_"]
        self._parameters = Parameters(function, [*static, *private], own_signature=False)
        self._bind = make_binder(self._parameters, monitor.name)
        self._cache = SpecializationCache(MAX_PROGRAMS, monitor.counters, is_counted=False)
        jax.extend.backend.register_backend_cache(self, f"specjit {monitor.name}")

    def cache_clear(self) -> None:
        """`jax.clear_caches()` calls this."""
        self._cache.remove(self._cache.entries())

    def call_of(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> Call | None:
        """None if the call has no key, and has to go to the primitive as it is."""
        try:
            statics, dynamics = self._bind(*args, **kwargs)
            keys = jax.default_prng_impl.value, _outline(statics)
            leaves, tree = jax.tree.flatten([[] if x is OMITTED else [x] for x in dynamics])
            if not all(is_dynamic(leaf) or type(leaf) is bool for leaf in leaves):
                return None
            avals = tuple(map(buffers.aval_of, leaves))
        except (UnkeyableError, TypeError, ValueError, OverflowError):
            return None
        signature = Signature(keys, tree, avals, (), (), Level.TOP, False, context.trace_context())
        return Call(self._parameters, statics, dynamics, leaves, [], signature, False)

    def find(self, call: Call) -> Reusable | None:
        if (entry := self._cache.find(call)) is None:
            return None
        counters, found = self.monitor.counters, cast(Reusable, entry.specialization)
        entry.last_hit.append(counters.hit() if found.programs else counters.now())
        return found

    def build_and_run(self, call: Call, recorder: Recorder) -> Any:
        programs = build(front := _LaxFrontend(call, recorder, self.monitor))
        assert isinstance(programs, list)
        if programs[0].facts.can_hold:
            entries = self._cache.entries()
            self._cache.remove([each for each in entries if each.specialization.is_stale(call)])
            self._cache.add(call.signature, Reusable(programs[0], front.traced), {})
        return programs[0].run(call)


class _LaxFrontend(Frontend):
    needs_executable = False

    def __init__(self, call: Call, recorder: Recorder, monitor: Monitor) -> None:
        self.call, self._recorder, self.report = call, recorder, monitor.report
        self.target = JitTarget(monitor.name, call.parameters.function)

    def announce(self) -> Build:
        return timeline.build_for(self.target.function, events.Miss(Reason.NEW_CALLBACKS()))

    def trace(self, store: ProgramStore) -> Traced:
        call, recorder = self.call, self._recorder

        def structure(*leaves: Any) -> Any:
            boxes = call.signature.tree.unflatten(leaves)
            with swallowed.noticed():
                return call.run(call.parameters.function, [b[0] if b else OMITTED for b in boxes])

        with recorder.watching(), context.constants_listed():
            traced = stages.fresh_jit(self.target.name, structure).trace(*call.leaves)
            recorder.keep(traced.out_tree, True)
        trace = Trace(traced, ProgramSpec.plain(call, traced.out_tree), {})
        self.traced = Traced(trace, conclude(recorder))
        return self.traced

    def stage(self, traced: Traced) -> Program:
        """The program takes the callbacks' arrays before the operands, and holds none of them."""
        reading, (jaxpr, constants) = traced.reading, jaxprs.open_trace(traced.trace.traced)
        found = ((subject[0], reading.values.get(subject)) for subject in reading.facts.table)
        paths = {id(value): path for path, value in found if isinstance(value, jax.Array)}
        lifted = {n: paths[id(each)] for n, each in enumerate(constants) if id(each) in paths}
        # NumPy constants are copied, since their owner may change them.
        own = [
            None if n in lifted else np.array(c) if isinstance(c, np.ndarray) and c.ndim else c
            for n, c in enumerate(constants)
        ]
        run_trace = replay(jaxpr, [], ())

        def run(*inputs: Any) -> list[Any]:
            given = dict(zip(lifted, inputs, strict=False))
            return run_trace(*(given.get(n, c) for n, c in enumerate(own)), *inputs[len(lifted) :])

        spec = dataclasses.replace(traced.trace.spec, lifted=tuple(lifted.values()))
        jitted = stages.fresh_jit(self.target.name, run)
        return Program(spec, jitted, self.call, reading.facts, reading.coverage)
