"""The last resort: the plain call."""

from collections.abc import Callable
from typing import Any

from specjit._keys.signature import Call
from specjit._observe.stats import Counters
from specjit._strategies.specialization import Selection, Specialization


class Eager(Specialization):
    def __init__(self, function: Callable[..., Any], counters: Counters, reason: str) -> None:
        self._function, self._counters, self._reason = function, counters, reason

    def select(self, call: Call) -> Selection:
        return Selection(None, self.run)

    def run(self, call: Call) -> Any:
        self._counters.add(fallbacks=1)
        return call.run(self._function)

    def describe(self) -> list[str]:
        return [f"eager: {self._reason}"]


class OnTrial(Eager):
    """Eager, if the plain call works. If that raises too, the failed trace was the user's bug.

    `confirm` hears whether the call changed its literals. Their old value, which the signature
    describes, is then gone, and is not worth a place in the cache.
    """

    keep = False

    def __init__(
        self,
        function: Callable[..., Any],
        counters: Counters,
        reason: str,
        confirm: Callable[[bool], None],
    ) -> None:
        super().__init__(function, counters, reason)
        self._confirm = [confirm]

    def _settle(self, changed: bool) -> None:
        try:
            confirm = self._confirm.pop()
        except IndexError:  # Another thread, or a recursive call, was first.
            return
        self.keep = not changed
        confirm(changed)

    def run(self, call: Call) -> Any:
        if not self._confirm:
            return super().run(call)
        result = call.run(self._function)
        self._counters.add(fallbacks=1)
        self._settle(call.literals_changed())
        return result

    def prepare(self, call: Call) -> None:
        self._settle(False)
