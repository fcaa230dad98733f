"""What specjit raises, warns and logs."""

import dis
import logging
import operator
import sys
import traceback
import warnings
from types import FrameType

from specjit._ground.origins import is_library_file, is_machinery
from specjit._ground.reasons import Cause

logger = logging.getLogger("specjit")


class SpecjitError(Exception):
    """The base of every error that specjit itself raises.

    One for a bad option is also a `ValueError` and a `TypeError`, and one for a file an `OSError`.
    """

    @classmethod
    def _named(cls, name: str) -> "type[SpecjitError]":
        """The subclass with this name, or this class if a later release has none."""
        found = (each._named(name) for each in cls.__subclasses__())
        return next((each for each in found if each.__name__ == name), cls)

    def __reduce__(self) -> tuple[object, ...]:
        # The subclasses are private, so a pickle must not name their modules.
        plain = next(cls for cls in type(self).__mro__ if "__str__" not in vars(cls))
        restore = operator.methodcaller("_unpickle", plain.__name__, str(self))
        return restore, (SpecjitError,), {"__notes__": getattr(self, "__notes__", [])}

    @classmethod
    def _unpickle(cls, name: str, message: str) -> "SpecjitError":
        error = (named := cls._named(name)).__new__(named)
        error.args = (message,)
        return error


class OptionError(SpecjitError, ValueError, TypeError):
    """A bad option. It is also the builtin errors that `jax.jit` raises for one."""


class UnkeyableError(SpecjitError, TypeError):
    """A value has no key: its state is hidden, or it is past a limit."""


class UncompilableError(SpecjitError):
    """A compiled program would not do all that the function does."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.with_cure())
        self.cause = cause


class NotATreeError(UncompilableError, ValueError):
    """JAX cannot flatten an argument, so the call has no signature."""


class CacheFileError(SpecjitError, OSError):
    """A file or directory of ours cannot be used."""


class StaleProgramError(SpecjitError):
    """Under `SPECJIT_VERIFY`, a stored program differs from a fresh trace."""

    @classmethod
    def of(cls, function: str) -> "StaleProgramError":
        return cls(
            f"SPECJIT_VERIFY: the stored program for {function} differs from a fresh trace, so it "
            "depends on something that specjit cannot see. Pass that as an argument, or do without "
            "persist=True or `specjit run`. Then run `specjit clear`."
        )


class FallbackWarning(UserWarning):
    """A call cannot be one program, so Python runs some of it or all of it."""


class RecompileWarning(UserWarning):
    """A function keeps compiling new specializations."""


class SlowCheckWarning(UserWarning):
    """Each call compares a large table, which takes longer than the function's own work."""


class CacheWarning(UserWarning):
    """Something could not be read from disk or stored there. Results are unaffected."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the nearest line that belongs to neither specjit nor JAX."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def is_raised_by_hand(error: BaseException) -> bool:
    """Whether it comes from a `raise` in the user's own code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
        and not is_library_file(frame.f_code.co_filename)
        for frame in frames[-1:]
    )


def drop_frames(error: BaseException) -> None:
    """For an error that has been dealt with, and those that led to it.

    A frame in a traceback often holds the error too, and that cycle would keep the variables of
    every frame on the stack, the user's arrays among them, until the collector runs.
    """
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
    pending, error.__traceback__ = [error.__cause__, error.__context__], None
    while pending:
        earlier = pending.pop()
        # One that was caught in a frame that still runs may be the user's own.
        if earlier is None or (path := earlier.__traceback__) is None or path.tb_frame in running:
            continue
        earlier.__traceback__ = None
        pending += earlier.__cause__, earlier.__context__
