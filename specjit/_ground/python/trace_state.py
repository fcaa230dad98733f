"""All that a thread knows of the trace, and of the miss, that it is in.

Hooks inside JAX and Python get no arguments of ours, so they look here. After an interrupt, a
`Recovery` puts all of it back.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from specjit._ground.python import cleanup

if TYPE_CHECKING:
    from specjit._cache.run.output import Recording
    from specjit._compiler.control_flow.conversion import Conversion
    from specjit._compiler.trace.effects import Effects
    from specjit._compiler.trace.probes import Probes
    from specjit._compiler.trace.stretches import Progress
    from specjit._ground.facts.monitoring import Listener
    from specjit._ground.jax_api import array_reads, selection_hooks, trace_cache, xla_compile
    from specjit._ground.jax_api.tracer_hooks import TracerListener
    from specjit._ground.observe.costs import Build
    from specjit._ground.observe.events import Event


class TraceState(threading.local):
    # Traces nest. Each tuple has the outermost first.
    recorders: tuple[Listener, ...] = ()
    """They hear what is read. Empty while one of them is at work."""
    tracer_listeners: tuple[TracerListener, ...] = ()
    """They hear when a tracer is asked for its value."""
    selectors: tuple[selection_hooks.Selector, ...] = ()
    """They are offered each mask that JAX would refuse."""
    array_logs: tuple[array_reads.ArrayLog, ...] = ()
    changing_arrays: Sequence[object] = ()
    numpy_copies: dict[int, tuple[object, Any]] | None = None
    """By id, the NumPy arrays that have met JAX, and what each held then."""
    effects: Effects | None = None
    """Set while prints and log lines are held back."""
    probes: Probes | None = None
    """It is to hear of each `type(x)` and `x is y` in rewritten code."""
    progress: Progress | None = None
    """It is to hear of each step of a stretch."""
    writing_trace: object = None
    """The trace that may change a library's variables from outside it."""
    conversion: Conversion | None = None
    """Set while loops and branches are being converted."""
    jit_watch: trace_cache.Watch | None = None
    """Set while a trace of `jax.jit`'s own is watched."""
    recording: Recording | None = None
    """It is to hear what that trace prints and warns."""

    # The miss around the trace.
    build: Build | None = None
    held_events: list[Event] | None = None
    load_saves: float | None = None
    """Set if the compile that JAX reports next is in fact a load."""
    provider: tuple[object, Callable[[xla_compile.Request], object]] | None = None
    """The module that is being compiled, and what gives its executable."""
    uses_jax_cache: bool | None = None
    bans = 0
    ignores_main_threads_ban = False

    @contextlib.contextmanager
    def having(self, **values: object) -> Iterator[None]:
        outer = {name: getattr(self, name) for name in values}
        try:
            vars(self).update(values)
            yield
        finally:
            vars(self).update(outer)

    def _save(self) -> cleanup.Undo:
        return functools.partial(self._restore, vars(self).copy())

    def _restore(self, saved: dict[str, object]) -> None:
        vars(self).clear()
        vars(self).update(saved)


current = TraceState()
cleanup.preserve(current._save)
