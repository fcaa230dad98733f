"""Python floats that are computed from one counter, worked out ahead for each of its values.

In 32 bits `1 - k * 0.1` may end just below 0, where a square root is NaN.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjit._compiler.control_flow.conversion import Conversion, Schedule

_MAX_ENTRIES = 1 << 20


def _schedule_of(conversion: Conversion, value: Any) -> Schedule | None:
    if id(value) in conversion.schedules:
        return conversion.schedules[id(value)]
    number = conversion.number_of(value)
    if not (number and number.is_pure and jnp.issubdtype(value.dtype, jnp.integer)):
        return None
    low, high = number.interval
    if not high - low < _MAX_ENTRIES:
        return None
    return Schedule(value, int(low), np.arange(low, high + 1, dtype=np.float64))


def compute(conversion: Conversion, name: str, values: Sequence[Any]) -> Schedule | None:
    """None unless the operands are constants, and schedules of one counter."""
    operands = [v if type(v) in (int, float) else _schedule_of(conversion, v) for v in values]
    varying = [each for each in operands if type(each) is Schedule]
    counters = {(id(each.counter), each.first, len(each.table)) for each in varying}
    if len(counters) != 1 or any(each is None for each in operands):
        return None
    tables = (each.table if type(each) is Schedule else each for each in operands)
    with np.errstate(all="ignore"):
        return varying[0]._replace(table=getattr(operator, name)(*tables))


def look_up(schedule: Schedule, dtype: Any) -> Any:
    with np.errstate(over="ignore"):
        table = schedule.table.astype(dtype)
    return jnp.take(table, schedule.counter - schedule.first, mode="clip")
