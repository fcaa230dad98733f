"""What the dispatcher knows about a specialization, whichever strategy made it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from specjit._keys.signature import Call


class GuardFailure(Exception):
    """A shortcut ran a path that the call does not take. `run` goes on from what it saw."""


class FastCall(NamedTuple):
    """An executable for the arrays of a call, and what makes the result from its outputs.

    `finish` must not refer to the user's function: C++ hides what it holds from the collector.
    """

    compiled: Any
    built_in: tuple[int, ...]
    """The scalar leaves that it was compiled for, and does not take."""
    finish: Callable[[Sequence[Any]], Any]
    tree: Any = None
    """If `finish` only unflattens, its tree, so that C++ can do that too."""
    host_check: Callable[[Sequence[Any]], bool] | None = None
    """What must be true of the call's leaves."""
    padding_checked: Collection[int] = ()
    """The buckets for which its program has passed the padding check."""


class Selection(NamedTuple):
    """The way that one call goes. Nothing that its caller could notice has happened yet."""

    program: Any
    """A `Program`, or None for the plain call."""
    run: Callable[[Call], Any]


class Specialization:
    has_fast_calls: bool = False
    """Whether some calls need no Python between the arguments and the executable."""

    revision: int = 0
    """Goes up when `shortcut` would answer differently."""

    keep: bool = True
    """Whether to cache this. While it is false, the first run may still turn it true."""

    result_shapes: tuple[Any, list[tuple[int, ...]]] | None = None
    """The result's tree and the shape of each leaf, if they are known."""

    host_checks: frozenset[Callable[[Sequence[Any]], bool]] = frozenset()
    """The `host_check` of each of its shortcuts."""

    is_guarded: bool = False
    """Whether a program may run for a call that it is wrong for."""

    def select(self, call: Call) -> Selection:
        raise NotImplementedError

    def fast_call(self, call: Call) -> FastCall | None:
        return None

    def prepare(self, call: Call) -> None:
        """Compile whatever running `call` would."""

    def is_stale(self, call: Call) -> bool:
        """Whether this must be built again for `call`, though the signature is the same."""
        return False

    def describe(self) -> list[str]:
        """How this runs and why, as lines for `explain`."""
        raise NotImplementedError
