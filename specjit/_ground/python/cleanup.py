"""Puts things back after a KeyboardInterrupt, which can also strike in `finally` or `__exit__`.

So no block can be trusted to clean up after itself. It registers its `Cleanup` before it changes
anything, and the `Recovery` around the miss runs those that were skipped or cut short.
"""

import contextlib
import dis
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType
from typing import Any, Self

from specjit._ground import origins

Undo = Callable[[], object]
"""It may run twice, or run although the change that it undoes was never made."""


class _Cleanups(threading.local):
    interrupts = 0
    """Goes up whenever one is noticed, which may be several times for the same one."""
    recoveries = 0

    def __init__(self) -> None:
        self.pending: dict[Cleanup, None] = {}


thread = _Cleanups()


class Cleanup:
    """Calls `undo` when its block ends, or else in a `Recovery`. After that it is inert."""

    def __init__(self, undo: Callable[..., object], *arguments: object) -> None:
        self._undo, self._arguments, self._pending = undo, arguments, thread.pending

    def __enter__(self) -> Self:
        self._pending[self] = None
        return self

    def __exit__(self, *exception: object) -> None:
        if self in self._pending:
            self._undo(*self._arguments)
            self.cancel()

    def cancel(self) -> None:
        self._pending.pop(self, None)


# ---- Locks ----

_short_locks: set[weakref.ref[object]] = set()


def short_lock() -> threading.RLock:
    """A lock that is never held across a miss, so that any `Recovery` may release it."""
    _short_locks.add(weakref.ref(lock := threading.RLock(), _short_locks.discard))
    return lock


def release_short_locks() -> None:
    """For an interrupt outside any `Recovery`. A debugger's hook can raise one as a `with` ends."""
    for lock in _short_locks.copy():
        _release(lock())


def _release(lock: Any) -> None:
    while lock is not None and lock._is_owned():
        lock.release()


@contextlib.contextmanager
def locked(lock: Any) -> Iterator[None]:
    """Hold an `RLock` across a miss."""
    with contextlib.nullcontext() if lock._is_owned() else Cleanup(_release, lock):
        if not lock._is_owned():
            lock.acquire()
        yield


# ---- The state of a thread ----

_savers: dict[int, Callable[[], Undo]] = {}


def preserve(save: Callable[[], Undo]) -> None:
    """Each `Recovery` calls `save` as it is entered, and what that gave if it has to recover."""
    _savers[id(save)] = save


# ---- Recovery ----


class Recovery:
    """Goes around a miss, outside any generator, and recovers if an interrupt passes.

    It changes nothing itself, so an interrupt in its own entry or exit leaves nothing behind.
    """

    def __enter__(self) -> None:
        self._pending, self._handled = set(thread.pending), sys.exception()
        self._restorers = [save() for save in tuple(_savers.values())]

    def __exit__(self, cls: object, error: BaseException | None, frames: object) -> None:
        # Our own BaseExceptions are on their way to an outer trace, which goes on.
        if error is None or isinstance(error, Exception) or cls.__module__.startswith("specjit."):
            return
        while True:
            try:
                return self._recover(error)
            except KeyboardInterrupt:  # People press Ctrl-C more than once.
                continue

    def _recover(self, error: BaseException) -> None:
        thread.recoveries += 1
        notice(error)
        for close in _abandoned_blocks(error, self._handled):
            with contextlib.suppress(Exception):
                close()
        release_short_locks()
        for cleanup in reversed([each for each in [*thread.pending] if each not in self._pending]):
            with contextlib.suppress(Exception):
                cleanup.__exit__()
            cleanup.cancel()
        for restore in self._restorers:
            restore()


def _abandoned_blocks(error: BaseException | None, older: BaseException | None) -> Iterator[Undo]:
    """Generators whose blocks were never left, JAX's among them.

    Each would else run its `finally` whenever the traceback dies, perhaps amid another trace.
    """
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    while error is not None and error is not older:
        for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
            if frame not in running and origins.is_machinery(frame.f_code.co_filename):
                for value in tuple(frame.f_locals.values()):
                    if issubclass(type(value), contextlib.ExitStack):
                        yield value.close
                    elif type(value) is contextlib._GeneratorContextManager:
                        yield getattr(value, "gen", contextlib.ExitStack()).close
        error = error.__context__


# ---- Interrupts that somebody swallows ----


def notice(error: BaseException) -> None:
    """Call this with any exception that is raised in a trace."""
    if isinstance(error, KeyboardInterrupt) and not _is_the_programs_own(error):
        thread.interrupts += 1


def _is_the_programs_own(error: BaseException) -> bool:
    """Whether a `raise` statement made it, other than in a signal handler, which gets a frame."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_code[last.tb_lasti] != dis.opmap["RAISE_VARARGS"]:
        return False
    return FrameType not in map(type, last.tb_frame.f_locals.values())


@contextlib.contextmanager
def interrupts_raised_again() -> Iterator[None]:
    """An interrupt that the block swallows may have cut short anything, so its work is void.

    Raising is true to the plain call, where the same interrupt could have come a moment later.
    """
    before = thread.interrupts
    try:
        yield
    except Exception:
        if thread.interrupts == before:
            raise
    if thread.interrupts != before:
        raise KeyboardInterrupt


# ---- Hooks and patches for the whole process ----

Install = Callable[[], Iterable[Undo]]
"""A generator that yields the way to undo each change before it makes that change."""


class _Installation:
    def __init__(self) -> None:
        self.holders: set[object] = set()
        self.steps: list[Undo] = []
        self.is_complete = False

    def undo(self) -> None:
        self.is_complete = False
        while self.steps:
            self.steps[-1]()
            self.steps.pop()


_lock = short_lock()
_installations: dict[Hashable, _Installation] = {}


class Hold(Cleanup):
    """The first hold with a key installs, and the last one to end uninstalls."""

    def __init__(self, key: Hashable, install: Install) -> None:
        self._key, self._install, self._token = key, install, object()
        super().__init__(_let_go, key, self._token)

    def __enter__(self) -> Self:
        super().__enter__()
        try:
            with _lock:
                installation = _installations.setdefault(self._key, _Installation())
                installation.holders.add(self._token)
                if not installation.is_complete:
                    installation.undo()  # An interrupt may have left it half done.
                    for step in self._install():
                        installation.steps.append(step)
                    installation.is_complete = True
        except BaseException:
            self.__exit__()
            raise
        return self


def _let_go(key: Hashable, token: object) -> None:
    with _lock:
        if installation := _installations.get(key):
            installation.holders.discard(token)
            if not installation.holders:
                installation.undo()
                del _installations[key]
