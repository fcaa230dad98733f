"""Reuses a control-flow program for callbacks that are new objects with the old code."""

import inspect
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import cachetools
import jax
import jax.extend.backend
import numpy as np

from specjit._cache.dispatch.binder import make_binder
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.miss.replay import replay
from specjit._compiler.trace import swallowed
from specjit._compiler.trace.concretize import calls_user_back
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts import monitoring
from specjit._ground.facts.arguments import note_number_types
from specjit._ground.facts.facts import NEVER, Facts, Role
from specjit._ground.facts.reading import Reading, conclude
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source, root
from specjit._ground.jax_api import buffers, context, jaxprs, stages
from specjit._ground.objects.kinds import OMITTED
from specjit._ground.objects.literals import literal_key
from specjit._ground.observe import events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.python import bytecode, cleanup
from specjit._ground.signatures.signature import is_dynamic

MAX_PROGRAMS = 128
NEW_CALLBACKS = "new callbacks or operands"


class _Program(NamedTuple):
    facts: Facts
    run: Callable[..., Any] | None
    """None for callbacks that read something from outside, and must be traced each time."""
    out_tree: Any = None
    borrowed: Sequence[Source] = ()
    """The callbacks' arrays that it takes before the operands. It holds none of them."""
    lifelines: Sequence[weakref.ref[Any]] = ()
    """Once one of these arrays is gone, its facts can never hold again."""
    occasion: context.OneOff | None = None
    """Without `run`, it keeps JAX from using a trace that was made under other facts."""


class Prepared(NamedTuple):
    key: Hashable
    statics: tuple[Any, ...]
    dynamics: tuple[Any, ...]
    leaves: list[Any]
    tree: Any

    @property
    def roots(self) -> tuple[Any, ...]:
        return *self.statics, *self.dynamics


def recorder_for(callbacks: Sequence[Any], operands: Sequence[Any]) -> Recorder:
    with monitoring.paused():
        recorder = Recorder((*callbacks, *operands))
        for index, operand in enumerate(operands, len(callbacks)):
            note_number_types(recorder.facts, operand, root(index, "the operand"))
        # A bound such as `jnp.int32(3)` is a new object each time.
        recorder.reads.compares_scalars = True
        for index, callback in enumerate(callbacks):
            recorder.reads.expose(callback, root(index, "the callback"), Role.PASSED)
        return recorder


def _outline(static: Any) -> Hashable:
    """Keeps apart the programs of different callbacks, so that few sets of facts are tried."""
    if type(static) in (list, tuple):
        return tuple(map(_outline, static))
    return (
        bytecode.essence(static.__code__) if type(static) is FunctionType else literal_key(static)
    )


class ProgramCache:
    def __init__(
        self, primitive: Callable[..., Any], static: Sequence[str], monitor: Monitor
    ) -> None:
        self._primitive, self._monitor = primitive, monitor
        private = [name for name in inspect.signature(primitive).parameters if name[0] == "_"]
        self._parameters = Parameters(primitive, [*static, *private], own_signature=False)
        self._bind = make_binder(self._parameters, monitor.name)
        self._lock = cleanup.short_lock()
        self._programs: cachetools.LRUCache[tuple[Hashable, Facts], _Program]
        self._programs = cachetools.LRUCache(MAX_PROGRAMS)
        self._facts: cachetools.LRUCache[Hashable, list[Facts]] = cachetools.LRUCache(MAX_PROGRAMS)
        jax.extend.backend.register_backend_cache(self, f"specjit {monitor.name}")

    def cache_clear(self) -> None:
        """`jax.clear_caches()` calls this."""
        with self._lock:
            self._programs.clear()
            self._facts.clear()

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prepared | None:
        """None if the call has no key, and has to go to the primitive as it is."""
        try:
            statics, dynamics = self._bind(*args, **kwargs)
            outline = _outline(statics)
            leaves, tree = jax.tree.flatten([[] if x is OMITTED else [x] for x in dynamics])
            if not all(is_dynamic(leaf) or type(leaf) is bool for leaf in leaves):
                return None
            avals = tuple(map(buffers.aval_of, leaves))
        except (UnkeyableError, TypeError, ValueError, OverflowError):
            return None
        settings = context.trace_context(), jax.default_prng_impl.value
        return Prepared((outline, tree, avals, settings), statics, dynamics, leaves, tree)

    def find(self, prepared: Prepared) -> _Program | None:
        roots = prepared.roots
        try:
            with self._lock:
                candidates = self._facts.get(prepared.key, [])
            facts = next((each for each in candidates if each.hold(roots)), NEVER)
            with self._lock:
                return self._programs.get((prepared.key, facts))
        except KeyboardInterrupt:
            cleanup.release_short_locks()
            raise

    def run(self, program: _Program, prepared: Prepared) -> Any:
        assert program.run is not None
        borrowed = [source.read(prepared.statics) for source in program.borrowed]
        return program.out_tree.unflatten(program.run(borrowed, prepared.leaves))

    def compile_and_run(self, prepared: Prepared, recorder: Recorder) -> Any:
        """`recorder` is for the roots."""
        started = time.perf_counter()

        def structure(*leaves: Any) -> Any:
            dynamics = [box[0] if box else OMITTED for box in prepared.tree.unflatten(leaves)]
            args, kwargs = self._parameters.arguments(prepared.statics, dynamics)
            with swallowed.noticed():
                return self._primitive(*args, **kwargs)

        with recorder.watching(), context.constants_listed():
            traced = stages.fresh_jit(self._monitor.name, structure).trace(*prepared.leaves)
            recorder.keep(traced.out_tree, True)
        reading = conclude(recorder)
        program = self._without_arrays(traced, reading)
        is_repeatable = not (
            reading.problems or reading.strays or calls_user_back(jaxprs.open_trace(traced)[0])
        )
        if reading.facts.can_hold:
            passed_on = _Program(reading.facts, None, occasion=context.OneOff())
            self._keep(prepared.key, program if is_repeatable else passed_on)
        result = self.run(program, prepared)
        self._monitor.report(events.Compile(NEW_CALLBACKS, seconds=time.perf_counter() - started))
        return result

    def _keep(self, key: Hashable, program: _Program) -> None:
        with self._lock:
            for place, old in list(self._programs.items()):
                if any(lifeline() is None for lifeline in old.lifelines):
                    del self._programs[place]
            self._programs[key, program.facts] = program
            others = (facts for facts in self._facts.get(key, []) if (key, facts) in self._programs)
            self._facts[key] = [program.facts, *others]

    def _without_arrays(self, traced: Any, reading: Reading) -> _Program:
        jaxpr, constants = jaxprs.open_trace(traced)
        found = (
            (source, reading.values.get((source, check))) for source, check in reading.facts.table
        )
        arrays = {id(value): (at, value) for at, value in found if isinstance(value, jax.Array)}
        borrowed = {n: arrays[id(c)][0] for n, c in enumerate(constants) if id(c) in arrays}
        # NumPy constants are copied, since their owner may change them.
        own = [
            None if n in borrowed else np.array(c) if isinstance(c, np.ndarray) and c.ndim else c
            for n, c in enumerate(constants)
        ]
        run_trace = replay(jaxpr, [], ())

        def run(arrays: list[Any], leaves: list[Any]) -> list[Any]:
            given = dict(zip(borrowed, arrays, strict=True))
            return run_trace(*(given.get(n, constant) for n, constant in enumerate(own)), *leaves)

        return _Program(
            reading.facts,
            stages.fresh_jit(self._monitor.name, run),
            traced.out_tree,
            list(borrowed.values()),
            [weakref.ref(array) for _, array in arrays.values() if array.shape],
        )
