"""Finds, before the signature is known, a set of facts that hold for a call.

C++ picks a program by the signature and a *world*: the facts of all the specializations that have
been valid together. So a hit runs one check, however many signatures there are.
"""

import itertools
from typing import Any

from specjit._ground.facts.facts import NO_FACTS, Facts
from specjit._ground.facts.sources import Roots
from specjit._ground.python import cleanup

MAX_WORLDS = 256
_tokens = itertools.count()


class World:
    __slots__ = ("check", "facts", "implied", "is_widest", "token")

    def __init__(self, facts: Facts) -> None:
        self.facts, self.check, self.token = facts, facts.check, next(_tokens)
        self.implied = {facts}
        self.is_widest = True
        """Whether no other world has all its facts. Otherwise it must not be tried before that."""

    def implies(self, facts: Facts) -> bool:
        if facts not in self.implied and facts <= self.facts:
            self.implied.add(facts)
        return facts in self.implied


_EMPTY = World(NO_FACTS)
_EMPTY.is_widest = False


class Worlds:
    def __init__(self) -> None:
        self._lock = cleanup.short_lock()
        self.clear()

    def clear(self) -> None:
        self.first, self._all = _EMPTY, [_EMPTY]

    def with_token(self, token: int) -> World:
        return next((world for world in self._all if world.token == token), _EMPTY)

    def search(self, roots: Roots, skip: World | None = None) -> tuple[World, tuple[Any, ...]]:
        """The first world that holds, and the arrays that its programs take."""
        for world in self._all:
            if world is not skip and (inputs := world.check(roots)) is not None:
                if world.is_widest and world is not self.first:
                    self._put_first(world)
                return world, inputs
        return _EMPTY, ()

    def learn(self, facts: Facts, roots: Roots) -> None:
        """`facts` hold for `roots`, and later calls like this one are to stay in C++."""
        current, _ = self.search(roots)
        if not current.implies(facts):
            wider = current.facts | facts
            world = next((each for each in self._all if each.facts == wider), None) or World(wider)
            for other in self._all:
                other.is_widest &= other is world or not other.facts <= wider
                world.is_widest &= other is world or not wider <= other.facts
            self._put_first(world)

    def _put_first(self, world: World) -> None:
        with self._lock:  # Readers go on with the list that they have.
            others = [each for each in self._all[:-1] if each is not world]
            self.first, self._all = world, [world, *others[:MAX_WORLDS], _EMPTY]
