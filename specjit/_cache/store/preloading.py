"""Loads machine code in other threads, in the order in which a script's last run asked for it."""

import atexit
import collections
import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from specjit._cache.store import object_store
from specjit._cache.store.tiers import LOCAL, Tiers
from specjit._ground.jax_api import serialization
from specjit._ground.jax_api.serialization import Place, place_of
from specjit._ground.python import cleanup

_THREADS = 2
_AHEAD = 32
"""How many it loads beyond the last that was asked for. This run may go another way."""
_MAX_PROGRAMS = 10_000


class _Plan:
    def __init__(self, tiers: Tiers, key: str) -> None:
        self.tiers, self.process, self._name = tiers, os.getpid(), f"{LOCAL}{key}.sjp"
        self.used: dict[str, Place] = {}
        self._planned: dict[str, Place] = {}
        with contextlib.suppress(OSError):
            programs = tiers.read(self._name).header["programs"]
            self._planned = {name: (platform, tuple(ids)) for name, (platform, ids) in programs}
        self._positions = {name: position for position, name in enumerate(self._planned)}
        self._names = [*self._planned]
        self._lock = cleanup.short_lock()
        self._loads: dict[str, Future[Any]] = {}
        self._queue: collections.deque[tuple[str, Future[Any]]] = collections.deque()
        self._end = self._working = 0
        self._threads: list[Future[Any]] = []
        self._advance(0)

    def _advance(self, position: int) -> None:
        with self._lock:
            for name in [name for name in self._loads if self._positions[name] < position - _AHEAD]:
                self._loads.pop(name).cancel()
            for name in self._names[max(self._end, position) : position + _AHEAD]:
                if name not in self.used:
                    self._queue.append((name, self._loads.setdefault(name, Future())))
            self._end = max(self._end, position + _AHEAD)
            while self._working < min(_THREADS, len(self._queue)):
                self._working += 1
                self._threads = [each for each in self._threads if not each.done()]
                self._threads.append(object_store.start_thread(self._work, "preload"))

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._working -= 1
                    return
                name, load = self._queue.popleft()
            if load.set_running_or_notify_cancel():
                try:
                    code = bytes(self.tiers.read(name, local_only=True).payload)
                    devices = serialization.devices_with(*self._planned[name])
                    load.set_result((serialization.load(code, devices, ()), code))
                except Exception:  # Whoever needs it meets the same error.
                    load.set_result(None)

    def take(self, name: str, place: Place) -> tuple[Any, bytes] | None:
        if self._planned.get(name) != place:
            return None
        with self._lock:
            load = self._loads.pop(name, None)
        has_begun = load is not None and not load.cancel()
        self._advance(self._positions[name] + 1)
        return load.result() if load and has_begun else None

    def finish(self) -> None:
        if self.process != os.getpid():
            return
        with self._lock:
            self._queue.clear()
        wait(self._threads)  # XLA must not be at work in one as Python shuts down.
        self._loads.clear()
        if (used := [*self.used.items()][:_MAX_PROGRAMS]) != [*self._planned.items()]:
            self.tiers.write(self._name, {"programs": used}, b"")


_plans: list[_Plan] = []


def start(tiers: Tiers, key: str) -> None:
    """`key` stands for the script, and for all that decides which code its devices can run."""
    _plans.append(plan := _Plan(tiers, key))
    atexit.register(plan.finish)


def has_started() -> bool:
    return bool(_plans)


def _plan_for(tiers: Tiers) -> _Plan | None:
    return next((it for it in _plans if it.tiers is tiers and it.process == os.getpid()), None)


def expect(tiers: Tiers, name: str, devices: Sequence[Any]) -> None:
    """The next run is likely to ask for this, which has no callbacks."""
    if plan := _plan_for(tiers):
        plan.used.setdefault(name, place_of(devices))


def load(
    tiers: Tiers, name: str, parts: serialization.Parts, devices: Any, local_only: bool = False
) -> Any:
    """A `jax.stages.Compiled`."""
    plan, found = None if parts.callbacks else _plan_for(tiers), None
    if plan:
        expect(tiers, name, devices)
        found = plan.take(name, place_of(devices))
    code = found[1] if found else bytes(tiers.read(name, local_only).payload)
    serialization.prepare_kernels(code)
    executable = found[0] if found else serialization.load(code, devices, parts.callbacks)
    return serialization.deserialize(parts, executable, devices)
