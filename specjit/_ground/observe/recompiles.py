"""Notices that a function keeps compiling, and works out what would cure it."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from specjit._ground.observe.differences import Description, change_text
from specjit._ground.observe.events import Cached, Miss, ResultShapes
from specjit._ground.python import cleanup
from specjit._ground.reasons import Reason

COMPILES_BEFORE_WARNING = 32
RETURNS_BEFORE_WARNING = 3
_DYNAMIC = "With dynamic=True, its lengths share a few programs, and the function needs no change."


def _way_out(path: str) -> str:
    whole = re.sub(r"(\[\d+\])+$", "", path)  # A list of names is better ignored whole.
    return f'If the result does not depend on it, pass ignore="{whole}".'


class RecompileAdvisor:
    def __init__(self, name: str, maxsize: int | None, parameters: Sequence[str]) -> None:
        self._name, self._maxsize, self._parameters = name, maxsize, parameters
        self._lock = cleanup.short_lock()
        self._culprits: collections.Counter[str] = collections.Counter()
        self._returns = 0
        self._last_compile: tuple[Description, ResultShapes | None] = {}, None
        self._not_padded: Sequence[str] = ()
        self._has_advised = False

    def advise(self, compiled: Cached, not_padded: Sequence[str]) -> str | None:
        """The text of a warning, once in the function's life. `not_padded` is `History`'s."""
        with self._lock:
            self._not_padded = not_padded
            advice = None if self._has_advised else self._complaint(compiled.miss, compiled.shapes)
            self._last_compile = compiled.miss.description, compiled.shapes
            self._has_advised |= bool(advice)
            return advice

    def _complaint(self, miss: Miss, shapes: ResultShapes | None) -> str | None:
        self._returns += miss.was_evicted
        if self._returns >= RETURNS_BEFORE_WARNING:
            return (
                f"{self._name} is compiling signatures again that it had to evict: it cycles over "
                f"more than maxsize={self._maxsize}. {Reason.EVICTED.cure}"
            )
        changed = {
            name: miss.description[name] for name in miss.changed if name in miss.description
        }
        self._culprits.update({part.argument or name for name, part in changed.items()})
        for name, part in changed.items():
            culprit = part.argument or name
            if self._culprits[culprit] >= COMPILES_BEFORE_WARNING - 1:
                return (
                    f"{self._name} has compiled {COMPILES_BEFORE_WARNING} times because {culprit} "
                    f"keeps changing ({change_text(name, miss.nearest, miss.description)}), and "
                    f"keeps maxsize={self._maxsize} of them. {self._cure(miss, name, shapes)}"
                )
        return None

    def _cure(self, miss: Miss, name: str, shapes: ResultShapes | None) -> str:
        part = miss.description[name]
        if part.kind == "literal":
            return (
                f"If {part.argument} is a number, take it out of `static`; otherwise pass what "
                f"changes as an array, or keep it to a few values. {_way_out(part.argument)}"
            )
        if part.kind == "fact":
            return f"Pass it as an array argument, or keep it to a few values. {_way_out(name)}"
        if name in miss.nearest and miss.nearest[name].shape != part.shape:
            cure = _DYNAMIC
            if self._not_padded:
                cure = f"`dynamic` cannot pad it: {self._not_padded[-1]}\n"
            if bucket := self._bucket(miss.description, shapes):
                cure += f" To pad it and mask the padding yourself: buckets=specjit.{bucket}"
            return cure
        return miss.reason.cure

    def _bucket(self, new: Description, shapes: ResultShapes | None) -> str | None:
        """The Bucket for the axis that changed since the last compile."""
        old, old_shapes = self._last_compile
        axes: dict[str, int] = {}
        lengths = None
        for name, part in new.items():
            before = old[name].shape if name in old else ()
            for axis, pair in enumerate(zip(before, part.shape, strict=False)):
                parameter = name.partition("[")[0].partition(".")[0]
                if pair[0] != pair[1] and lengths in (None, pair) and parameter in self._parameters:
                    lengths = pair
                    axes.setdefault(parameter, axis)
        # A Bucket pads every array in a parameter.
        for name, part in new.items():
            axis = axes.get(name.partition("[")[0].partition(".")[0], -1)
            if part.shape and axis >= 0 and lengths and part.shape[axis : axis + 1] != lengths[1:]:
                return None
        if not axes:
            return None
        out_axes: Any = 0
        if shapes and old_shapes and shapes[0] == old_shapes[0]:
            found = [
                next(
                    (a for a, pair in enumerate(zip(*both, strict=False)) if pair == lengths), None
                )
                for both in zip(old_shapes[1], shapes[1], strict=True)
            ]
            out_axes = (
                shapes[0].unflatten(found) if len(set(found)) > 1 else next(iter(found), None)
            )
        return f"Bucket({axes!r}, out_axes={out_axes!r})".replace("'", '"')
