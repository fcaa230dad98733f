"""Reuses a control-flow program for callbacks that are new objects with the old code."""

import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import cachetools
import jax
import jax.extend.backend
import numpy as np

from specjit._compile.replay import replay
from specjit._dispatch.binder import make_binder
from specjit._dispatch.parameters import Parameters
from specjit._errors import UnkeyableError
from specjit._jax import buffers, context, jaxprs, stages
from specjit._keys.hazards import WaryWalk
from specjit._keys.kinds import OMITTED
from specjit._keys.literals import Snapshot
from specjit._keys.signature import is_dynamic
from specjit._keys.walk import Walk
from specjit._observe import events
from specjit._observe.monitor import Monitor
from specjit._tracing import swallowed
from specjit._tracing.audit import Audit
from specjit._tracing.checkpoint import library_closures_kept
from specjit._tracing.concretize import calls_user_back

MAX_PROGRAMS = 128
NEW_CALLBACKS = "new callbacks or operands"


class _Callbacks(WaryWalk, Snapshot):
    """Everything that the callbacks can reach, methods and jitted helpers included."""

    def __init__(self, statics: Sequence[Any]) -> None:
        self.arrays: list[Any] = []
        super().__init__([("", tuple(statics))])

    def device_array(self, value: Any) -> None:
        self.arrays.append(value)
        if value.shape or not isinstance(value.dtype, np.dtype) or value.is_deleted():
            self.by_identity(value)
        else:  # A bound such as `jnp.int32(3)` is a new object each time.
            self.tokens += value.aval, np.asarray(value).tobytes()

    def parts_of(self, value: Any, cls: type) -> tuple[Any, ...] | None:
        return Walk.parts_of(self, value, cls)


class _Program(NamedTuple):
    run: Callable[..., Any]
    out_tree: Any
    borrowed: list[int]
    """Which of the callbacks' arrays it takes before the operands. It holds none of them."""
    variables: dict[str, str | None]
    lifelines: list[weakref.ref[Any]]
    """Once one of these arrays is gone, no call can have this key again."""


class Prepared(NamedTuple):
    key: Hashable
    statics: tuple[Any, ...]
    callbacks: _Callbacks
    leaves: list[Any]
    tree: Any


class ProgramCache:
    def __init__(
        self, primitive: Callable[..., Any], static: Sequence[str], monitor: Monitor
    ) -> None:
        self._primitive, self._monitor = primitive, monitor
        private = [name for name in inspect.signature(primitive).parameters if name[0] == "_"]
        self._parameters = Parameters(primitive, [*static, *private], own_signature=False)
        self._bind = make_binder(self._parameters, monitor.name)
        self._lock = threading.Lock()
        # None marks callbacks that read something from outside, and must be traced each time.
        self._programs: cachetools.LRUCache[Hashable, _Program | None]
        self._programs = cachetools.LRUCache(MAX_PROGRAMS)
        jax.extend.backend.register_backend_cache(self, f"specjit {monitor.name}")

    def cache_clear(self) -> None:
        """`jax.clear_caches()` calls this."""
        with self._lock:
            self._programs.clear()

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prepared | None:
        """None if the call has no key, and has to go to the primitive as it is."""
        try:
            statics, dynamics = self._bind(*args, **kwargs)
            callbacks = _Callbacks(statics)
            leaves, tree = jax.tree.flatten([[] if x is OMITTED else [x] for x in dynamics])
            if not all(is_dynamic(leaf) or type(leaf) is bool for leaf in leaves):
                return None
            avals = tuple(map(buffers.aval_of, leaves))
        except (UnkeyableError, TypeError, ValueError, OverflowError):
            return None
        settings = context.trace_context(), jax.default_prng_impl.value
        return Prepared((callbacks.key, tree, avals, settings), statics, callbacks, leaves, tree)

    def find(self, prepared: Prepared) -> _Program | None:
        with self._lock:
            program = self._programs.get(prepared.key)
        if program and all(os.environ.get(n) == value for n, value in program.variables.items()):
            return program
        return None

    def is_uncacheable(self, prepared: Prepared) -> bool:
        with self._lock:
            return self._programs.get(prepared.key, False) is None

    def run(self, program: _Program, prepared: Prepared) -> Any:
        borrowed = [prepared.callbacks.arrays[i] for i in program.borrowed]
        return program.out_tree.unflatten(program.run(borrowed, prepared.leaves))

    def compile_and_run(self, prepared: Prepared) -> Any:
        started, audit, callbacks = time.perf_counter(), Audit(), prepared.callbacks

        def structure(*leaves: Any) -> Any:
            dynamics = [box[0] if box else OMITTED for box in prepared.tree.unflatten(leaves)]
            args, kwargs = self._parameters.arguments(prepared.statics, dynamics)
            with swallowed.noticed():
                return self._primitive(*args, **kwargs)

        with (
            library_closures_kept(callbacks),
            audit.running(),
            context.constants_listed(),
        ):
            traced = stages.fresh_jit(self._monitor.name, structure).trace(*prepared.leaves)
        program = self._without_arrays(traced, callbacks, audit)
        is_repeatable = (
            audit.objection(callbacks) is None
            and self._is_unchanged(prepared)
            and not calls_user_back(jaxprs.open_trace(traced)[0])
        )
        with self._lock:
            for key, old in list(self._programs.items()):
                if old and any(lifeline() is None for lifeline in old.lifelines):
                    del self._programs[key]
            self._programs[prepared.key] = program if is_repeatable else None
        result = self.run(program, prepared)
        self._monitor.report(events.Compile(NEW_CALLBACKS, seconds=time.perf_counter() - started))
        return result

    def _is_unchanged(self, prepared: Prepared) -> bool:
        try:
            return _Callbacks(prepared.statics).key == prepared.callbacks.key
        except UnkeyableError:
            return False

    def _without_arrays(self, traced: Any, callbacks: _Callbacks, audit: Audit) -> _Program:
        jaxpr, constants = jaxprs.open_trace(traced)
        places = {id(array): i for i, array in enumerate(callbacks.arrays)}
        borrowed = {n: places[id(c)] for n, c in enumerate(constants) if id(c) in places}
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
            stages.fresh_jit(self._monitor.name, run),
            traced.out_tree,
            list(borrowed.values()),
            {name: os.environ.get(name) for name in audit.variables},
            [weakref.ref(array) for array in callbacks.arrays if array.shape],
        )
