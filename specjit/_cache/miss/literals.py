"""Makes scalar arguments literal. An error does not say which it needs, so this searches."""

from collections.abc import Iterable

import numpy as np

from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.trace import Trace
from specjit._compiler.trace.trials import Trials

MAX_TRACES = 24
"""Past this, the search settles for more literals than may be needed."""


def _likeliest_first(trials: Trials, pool: Iterable[int]) -> list[int]:
    rank = {leaf: place for place, leaf in enumerate(trials.suspects)}

    def order(i: int) -> tuple[bool, int]:
        is_float = isinstance(trials.call.leaves[i], float | np.floating)
        return is_float, rank.get(i, len(rank))

    return sorted(pool, key=order)


def attempt(trials: Trials, earlier: TraceFailure | None) -> Trace | None:
    if earlier is None or not trials.target.auto or earlier.is_final:
        return None
    needed = list(earlier.literals)
    pool = _likeliest_first(trials, [i for i in trials.scalars if i not in needed])
    if not pool:
        return None
    if best := trials.concretizing_or_none([*needed, pool[0]]):
        return best
    if len(pool) == 1 or not (best := trials.concretizing_or_none([*needed, *pool])):
        return None
    # From here `needed` fails, and with all of `pool` gives `best`.
    fails_at = 1
    while trials.count < MAX_TRACES:
        works_at, step = len(pool), 1
        while works_at - fails_at > 1 and trials.count < MAX_TRACES:
            size = min(fails_at + step, (fails_at + works_at) // 2)
            if trace := trials.concretizing_or_none([*needed, *pool[:size]]):
                best, works_at = trace, size
            else:
                fails_at, step = size, step * 4
        needed.append(pool[works_at - 1])
        if works_at == 1:
            break
        if trace := trials.concretizing_or_none(needed):
            return trace
        pool, fails_at = _likeliest_first(trials, pool[: works_at - 1]), 0
    return best
