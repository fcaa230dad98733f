"""Puts specjit between `jax.jit` and XLA, and takes it away again."""

import contextlib
import threading

from specjit._cache.run import lowerings, skipped_traces, storing
from specjit._cache.store import code_cache, location
from specjit._ground.jax_api import jit_calls, persistent_cache, trace_cache, xla_compile
from specjit._ground.jax_api.features import INTERCEPTION
from specjit._ground.observe import timeline

_lock = threading.Lock()
_patches: list[contextlib.ExitStack] = []


def enable() -> None:
    location.current()  # A bad SPECJIT_CACHE_DIR should fail here, where it can be seen.
    with _lock:
        if not _patches and INTERCEPTION.is_on():
            _patches.append(stack := contextlib.ExitStack())
            stack.enter_context(
                trace_cache.sharing_traces(
                    storing.forget, timeline.add_trace, skipped_traces.will_use
                ).held()
            )
            stack.enter_context(persistent_cache.keeping_in(code_cache.place).held())
            stack.enter_context(xla_compile.patch.held())  # Else each compile looks like a patch.
            hooks = jit_calls.Hooks(storing.handle, skipped_traces.trace, lowerings.find)
            stack.enter_context(jit_calls.intercepting(hooks).held())


def disable() -> None:
    with _lock:
        while _patches:
            _patches.pop().close()
