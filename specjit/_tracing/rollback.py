"""Undoes what a trace wrote to the globals, closures and caches that its function can reach.

Half an undo is worse than none: reset the flag of code that runs once, and its other effects happen
twice. So a trace is undone only if all that it did is count, append and draw. Otherwise only its
dead tracers are removed.
"""

import collections
import contextlib
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import jax
import numpy as np

from specjit import _origins as origins
from specjit._keys import hazards, kinds
from specjit._keys.walk import Walk
from specjit._tracing.checkpoint import GROWN, Checkpoint

MAX_CONTAINER_ITEMS = 10_000
MAX_ARRAY_BYTES = 1 << 20
_GENERATORS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, bytearray)


class _Reach(Walk):
    """Collects the user's objects that are cheap and safe to put back. It makes no key."""

    def __init__(self, roots: Iterable[Any]) -> None:
        super().__init__()
        self.caches: list[Any] = []
        self.large: list[Any] = []
        self.has_stream = False
        """Whether there is an iterator or a file, whose position cannot be put back."""
        for root in roots:
            self.visit(root)
        with contextlib.suppress(Exception):
            self.finish()

    def visit(self, value: Any, step: Any = "") -> None:
        cls = type(value)
        if cls in kinds.ATOMS or self._items > self.MAX_ITEMS:
            return
        if _is_large(value, cls):
            self.large.append(value)
            return
        self.has_stream |= hasattr(cls, "__next__") and not kinds.is_inert(value)
        depth = len(self.path)
        with contextlib.suppress(Exception):  # What cannot be read cannot be undone either.
            super().visit(value, step)
        del self.path[depth:]

    def _ignore(self, *anything: Any) -> None:
        pass

    by_identity = opaque = device_array = jax_value = host_array = code = _ignore  # type: ignore[assignment]

    def memoized(self, function: Any) -> None:
        self.caches.append(function)

    def library_attribute(self, value: Any, name: str, users: Iterable[CodeType]) -> None:
        pass

    def instance(self, value: Any, cls: type) -> None:
        is_plain = cls.__module__ in ("collections", "types", "functools", "argparse")
        is_users = kinds.native_base(cls) is object and origins.library_name(cls) is None
        if is_plain or is_users or issubclass(cls, (*_CONTAINERS, *_GENERATORS, np.ndarray)):
            super().instance(value, cls)
        else:  # A library's state may go with a file or a thread. Only its functions are followed.
            self.objects.pop()
            self.visit_class(cls)
            self.sequence(filter(callable, kinds.attributes_of(value).values()))


def _is_large(value: Any, cls: type) -> bool:
    if issubclass(cls, np.ndarray):
        return bool(value.nbytes > MAX_ARRAY_BYTES)
    return cls in _CONTAINERS and len(value) > MAX_CONTAINER_ITEMS


def _holds_tracer(value: Any, depth: int = 6) -> bool:
    cls = type(value)
    if issubclass(cls, jax.core.Tracer):
        return True
    if not depth or cls in kinds.ATOMS or issubclass(cls, type | jax.Array | ModuleType):
        return False
    parts = [*kinds.attributes_of(value).values()]
    if issubclass(cls, _CONTAINERS):
        parts += dict.values(value) if issubclass(cls, dict) else value
    return any(_holds_tracer(part, depth - 1) for part in parts[:MAX_CONTAINER_ITEMS])


def _other_threads() -> dict[int, tuple[FrameType, int]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {thread: (frame, frame.f_lasti) for thread, frame in frames.items()}


class Rollback:
    """The state, before a trace, of what `roots` lead to."""

    def __init__(self, *roots: Any) -> None:
        self._threads = _other_threads()
        reach = _Reach([*roots, *hazards.GLOBAL_GENERATORS])
        self.codes = reach.codes
        """The user's code that the roots lead to."""
        self._checkpoint = Checkpoint(reach)
        self._caches = [(cache, set(kinds.memo_index(cache))) for cache in reach.caches]
        self._modules, self._has_stream = set(sys.modules), reach.has_stream
        self._lengths = [(large, len(large)) for large in reach.large]

    def undo(self) -> None:
        if self._only_accumulated() and self._ran_alone():
            self._checkpoint.restore()
        self.remove_tracers()

    def remove_tracers(self) -> None:
        self._checkpoint.restore(lambda old, new: _holds_tracer(new))
        self.clear_poisoned_caches()

    def clear_poisoned_caches(self) -> None:
        for index, key, result in self._new_results():
            if _holds_tracer(result):
                index.pop(key, None)

    def _new_results(self) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
        for cache, before in self._caches:
            if new := (index := kinds.memo_index(cache)).keys() - before:
                results = kinds.memoized_by(cache)
                yield from ((index, key, results.get(key)) for key in new)

    def _only_accumulated(self) -> bool:
        lasting = [result for _, _, result in self._new_results()]

        def note(old: Any, new: Any) -> bool:
            if not (old is GROWN or {type(old), type(new)} <= kinds.NUMBERS):
                lasting.append(new)
            return False

        self._checkpoint.restore(note)
        has_grown = any(len(large) != length for large, length in self._lengths)
        return not (self._has_stream or has_grown) and all(map(_holds_tracer, lasting))

    def _ran_alone(self) -> bool:
        # An import does not run again either, so what it registered has to stay.
        imported = (sys.modules.get(name) for name in sys.modules.keys() - self._modules)
        if not all(origins.is_library_module(m) for m in imported if type(m) is ModuleType):
            return False
        # A thread that is at the same place in the user's code may have gone round a loop.
        return self._threads == _other_threads() and all(
            origins.is_library_file(frame.f_code.co_filename) for frame, _ in self._threads.values()
        )
