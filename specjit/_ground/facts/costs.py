"""Estimates whether checking a program's facts takes longer than running it.

It counts work and reads no clock, so a program always gets the same answer.
"""

from collections.abc import Sized
from typing import Any

from jax.stages import Compiled

from specjit._ground.facts.reading import Reading
from specjit._ground.objects import tables

# In nanoseconds, as on a server's CPU.
_BYTE, _OPERATION, _ITEM, _PICKLED_BYTE, _TOKEN = 0.05, 0.02, 10, 3, 300
_NOTICEABLE = 40_000


def _of_token(token: object) -> float:
    if isinstance(token, tables.Copy):
        return token.nbytes * _BYTE
    return _TOKEN + (len(token) * _PICKLED_BYTE if type(token) is bytes else 0)


def _of_fact(check: str, key: Any, value: Any) -> float:
    if check == "contents":
        return sum(map(_of_token, key)) if isinstance(value, Sized) else 0
    if check == "items":
        return len(value) * _ITEM
    return _of_token(key) if isinstance(key, tables.Copy) else 0


def slower_than(executable: Compiled, reading: Reading) -> str | None:
    """The path of the largest table, if the tables together cost more than the program."""
    costs = {
        source: _of_fact(check, fact.key, reading.values.get((source, check)))
        for (source, check), fact in reading.facts.table.items()
    }
    largest = max(costs, key=costs.__getitem__, default=None)
    if largest is None or costs[largest] < _NOTICEABLE / 2 or sum(costs.values()) < _NOTICEABLE:
        return None
    work = executable.cost_analysis() or {}
    program = work.get("bytes accessed", 0) * _BYTE + work.get("flops", 0) * _OPERATION
    if sum(costs.values()) <= program + _NOTICEABLE or " while(" in (executable.as_text() or ""):
        return None  # XLA counts only one trip of a loop.
    return str(largest.parent if largest.step in ("keys", "values") else largest)
