"""Work that waits for something to happen in a trace, such as some code being run."""

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Any

Action = Callable[[], Any]


class Worklist:
    """Actions run in `drain`, so that a long chain of them takes no stack."""

    def __init__(self) -> None:
        self.happened: set[Hashable] = set()
        self.assumes_everything = False
        self._waiting: dict[Hashable, list[Action]] = collections.defaultdict(list)
        self._due: collections.deque[Action] = collections.deque()

    def now(self, action: Action) -> None:
        self._due.append(action)

    def when(self, triggers: Iterable[Hashable], action: Action) -> None:
        """Run `action` after each of the triggers."""
        for trigger in triggers:
            if self.assumes_everything or trigger in self.happened:
                self._due.append(action)
                return
            self._waiting[trigger].append(action)

    def fire(self, triggers: Iterable[Hashable]) -> None:
        for trigger in set(triggers) - self.happened:
            self.happened.add(trigger)
            self._due += self._waiting.pop(trigger, ())

    def assume_everything(self) -> None:
        self.assumes_everything = True
        self.fire(self._waiting)

    def drain(self) -> None:
        while self._due:
            self._due.popleft()()

    def clear(self) -> None:
        self._waiting.clear()
        self._due.clear()
