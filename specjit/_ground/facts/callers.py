"""Tells the work that is part of a trace from what merely happens during it."""

import gc
from types import CodeType, FrameType

from specjit._ground import origins
from specjit._ground.facts import hazards


def _keeps_house(frame: FrameType) -> bool:
    code = frame.f_code
    collectors = (getattr(callback, "__code__", None) for callback in gc.callbacks)
    if code.co_name == "__del__" or any(code is each for each in collectors):
        return True
    is_named = str(frame.f_globals.get("__name__")).startswith(hazards.HOUSEKEEPING)
    return is_named and origins.is_library_file(code.co_filename)


class Callers:
    def __init__(self) -> None:
        self.outer_frames: set[FrameType] = set()
        """Those that were there before the trace."""
        self._verdicts: dict[int, tuple[bool, CodeType]] = {}

    def is_housekeeping(self, frame: FrameType | None) -> bool:
        """Whether nothing that it does reaches the program, as under logging or an import."""
        verdicts, outer = self._verdicts, self.outer_frames
        while frame is not None and frame not in outer:
            if (number := id(frame.f_code)) not in verdicts:
                verdicts[number] = _keeps_house(frame), frame.f_code
            if verdicts[number][0]:
                return True
            frame = frame.f_back
        return False

    def is_for_the_user(self, frame: FrameType) -> bool:
        """Whether the standard library or NumPy is at work for something other than JAX."""
        caller = frame
        while caller.f_back and origins.is_basic(caller.f_code.co_filename):
            caller = caller.f_back
        return not (origins.is_machinery(caller.f_code.co_filename) or self.is_housekeeping(frame))
