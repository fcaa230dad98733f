"""Why a loop or a branch stays Python's."""

from typing import NamedTuple

from specjit._ground.reasons import Cause


class Refusal(BaseException):
    """Staging could change the result. No `except Exception` takes this. "It" precedes `cause`."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class SoftRefusal(Refusal):
    """A loop's first trip may differ from the others, so staging may work after it."""


class StaticLoop(Refusal):
    """The loop is short and decides on no array, so it is unrolled, as under `jax.jit`."""


class Raises(SoftRefusal):
    """The block comes to a `raise` of the user's."""


class GiveUp(BaseException):
    """This trace is to end, and no loop or arm around this point can help that."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class Note(NamedTuple):
    """What became of a loop or a branch, for `explain`."""

    file: str
    line: int
    kind: str
    cause: Cause | None = None
    """What kept it from converting. None if it converted."""
