"""Tells whether another thread may have run the user's code during a trace."""

import sys
import threading
from types import FrameType

from specjit._ground import origins

Positions = dict[int, tuple[FrameType, int]]
_STORE_THREADS = "specjit ", "fsspecIO"
"""They talk to an object store, and run none of the user's code."""


def positions() -> Positions:
    frames = sys._current_frames()
    ours = {each.ident for each in threading.enumerate() if each.name.startswith(_STORE_THREADS)}
    del frames[threading.get_ident()]  # This very frame, which would then hold itself.
    return {
        thread: (frame, frame.f_lasti) for thread, frame in frames.items() if thread not in ours
    }


def are_at_work() -> bool:
    """Whether another thread is in the user's code, other than to wait for a thread."""
    for frame, _ in positions().values():
        is_waiting = frame.f_globals is vars(threading)
        while frame.f_back and origins.is_library_file(frame.f_code.co_filename):
            frame = frame.f_back
        if not (is_waiting or origins.is_library_file(frame.f_code.co_filename)):
            return True
    return False


def ran_since(earlier: Positions) -> bool:
    # A thread that is at the same place in the user's code may have gone round a loop.
    return earlier != positions() or not all(
        origins.is_library_file(frame.f_code.co_filename) for frame, _ in earlier.values()
    )
