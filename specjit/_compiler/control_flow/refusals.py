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
    """Nothing in the loop depends on arrays, so it is unrolled, as under `jax.jit`."""


class Note(NamedTuple):
    """What became of a loop or a branch, for `explain`."""

    file: str
    line: int
    kind: str
    cause: Cause | None = None
    """What kept it from converting. None if it converted."""
