"""All that can happen to a function, apart from a hit."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from specjit._ground.observe.differences import Description
from specjit._ground.reasons import Cause, Reason

Kind = Literal["miss", "compile", "load", "store", "fallback", "eviction"]
ResultShapes = tuple[Any, list[tuple[int, ...]]]
"""A result's tree, and the shape of each leaf."""


@dataclass(frozen=True)
class Occurrence:
    """An event as a step reports it to a `Monitor`. Listeners hear those that have a kind."""

    kind: ClassVar[Kind | None] = None
    counter: ClassVar[str | None] = None
    """The field of `Stats` that it adds one to."""
    reason: str
    seconds: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True)
class Miss(Occurrence):
    kind, counter = "miss", "misses"
    reason: Cause
    description: Description = field(default_factory=dict)
    nearest: Description = field(default_factory=dict)
    """The cached signature that differs least, in the parts named by `changed`."""
    changed: tuple[str, ...] = ()

    @property
    def was_evicted(self) -> bool:
        return self.reason.reason is Reason.EVICTED


class FailedTrace(Occurrence):
    counter = "failed_traces"


class Compile(Occurrence):
    kind, counter = "compile", "compiles"


class Load(Occurrence):
    kind = "load"


class DiskHit(Occurrence):
    """A stored record or executable answered a miss."""

    counter = "disk_hits"


class Store(Occurrence):
    kind = "store"


class NotStored(Occurrence):
    """The function cannot be stored, whatever the directory."""


class AlwaysTraced(Occurrence):
    """Only the function's machine code can be stored."""


class StoredInVain(Occurrence):
    """Run after run stores the function, and none loads it."""


class SlowCheck(Occurrence):
    """Comparing a table on each call takes longer than the program."""


class NotPadded(Occurrence):
    """Some lengths of a function with dynamic axes get a program each."""


class PaddingUnchecked(Occurrence):
    pass


@dataclass(frozen=True)
class Fallback(Occurrence):
    """The decision to run some calls as plain Python."""

    kind = "fallback"
    reason: Cause
    calls: str = "this signature"
    has_signature: bool = True
    """If not, these calls have no cache entry, and `explain` lists the reason by itself."""
    warns: bool = True
    sequel: Cause | None = None
    """The reason that the later calls will give, for which this warning stands too."""


@dataclass(frozen=True)
class Cached(Occurrence):
    """The specialization that a miss built has gone into the cache."""

    miss: Miss
    is_compiled: bool = False
    shapes: ResultShapes | None = None


@dataclass(frozen=True)
class Eviction(Occurrence):
    kind, counter = "eviction", "evictions"
    signature: Hashable = None
    facts: Any = None
