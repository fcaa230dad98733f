"""Why a function missed lately, and the warning when it keeps doing so."""

import collections
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import cachetools

from specjit._dispatch.lru import Entry
from specjit._errors import RecompileWarning, warn
from specjit._keys.describe import Description, change_text, differences, summary
from specjit._keys.signature import Signature

COMPILES_BEFORE_WARNING = 32
RETURNS_BEFORE_WARNING = 3
_RECENT = 20

Shapes = tuple[Any, list[tuple[int, ...]]]


class Miss(NamedTuple):
    why: str
    description: Description
    nearest: Description
    changed: list[str]
    was_evicted: bool


class History:
    def __init__(self, name: str, maxsize: int | None, parameters: Sequence[str]) -> None:
        self._name, self._maxsize, self._parameters = name, maxsize, parameters
        self._lock = threading.Lock()
        self.recent: collections.deque[Miss] = collections.deque(maxlen=_RECENT)
        self._evicted: cachetools.LRUCache[Signature, None] = cachetools.LRUCache(1024)
        self._culprits: collections.Counter[str] = collections.Counter()
        self._returns = 0
        self._last_compile: tuple[Description, Shapes | None] = {}, None
        self._warned = False

    def evicted(self, signature: Signature) -> None:
        with self._lock:
            self._evicted[signature] = None

    def missed(self, signature: Signature, description: Description, entries: list[Entry]) -> Miss:
        with self._lock:
            if signature in self._evicted:
                why = f"{summary(description)} had been evicted, with maxsize={self._maxsize}"
                return Miss(why, description, {}, [], True)
            latest = sorted(entries, key=lambda entry: -entry.last_hit[0])[: 2 * _RECENT]
            others = [entry.description for entry in latest]
        if not others:
            return Miss(f"first call {summary(description)}", description, {}, [], False)
        compared = ((differences(other, description), other) for other in others)
        changed, nearest = min(compared, key=lambda pair: len(pair[0]))
        texts = [change_text(name, nearest, description) for name in changed[:4]]
        texts += [f"and {len(changed) - 4} more"] * (len(changed) > 4)
        why = "; ".join(texts) or "the metadata of a pytree changed, though it prints the same"
        return Miss(why, description, nearest, changed, False)

    def record(self, miss: Miss, compiled: bool, shapes: Shapes | None) -> None:
        with self._lock:
            self.recent.append(miss)
            if not compiled or self._warned:
                return
            message = self._complaint(miss, shapes)
            self._last_compile, self._warned = (miss.description, shapes), bool(message)
        if message:
            warn(f"{message} specjit.explain() has the details.", RecompileWarning)

    def _complaint(self, miss: Miss, shapes: Shapes | None) -> str | None:
        self._returns += miss.was_evicted
        if self._returns >= RETURNS_BEFORE_WARNING:
            return (
                f"{self._name} is compiling signatures again that it had to evict: it cycles over "
                f"more than maxsize={self._maxsize}. Raise maxsize, or pad to fewer shapes with "
                "specjit.Bucket."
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

    def _cure(self, miss: Miss, name: str, shapes: Shapes | None) -> str:
        part = miss.description[name]
        if part.kind == "literal":
            return (
                f"If {part.argument} is a number, take it out of `static`; otherwise pass what "
                "changes as an array, or keep it to a few values."
            )
        if part.kind == "array" and (bucket := self._bucket(miss.description, shapes)):
            return f"Pad it to a few sizes, and mask the padding: buckets=specjit.{bucket}"
        if part.shape:
            return "Keep its type the same, or pad it with a specjit.Bucket on its own parameter."
        return "Keep it the same from call to call."

    def _bucket(self, new: Description, shapes: Shapes | None) -> str | None:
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
