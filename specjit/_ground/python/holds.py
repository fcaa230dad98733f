"""Keeps a hook or a patch installed, for the whole process, while any thread needs it."""

from collections.abc import Callable, Hashable, Iterable
from typing import Self

from specjit._ground.python.cleanup import Cleanup, Undo, short_lock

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
