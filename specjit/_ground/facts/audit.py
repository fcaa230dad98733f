"""What keeps a trace from being skipped in another process."""

import datetime
import pickle
from types import CodeType, FrameType
from typing import Any

import numpy as np

from specjit._ground import origins
from specjit._ground.facts import hazards, process_settings
from specjit._ground.objects import kinds

UNWATCHED = "the trace cannot be watched, as at a debugger's prompt"
_LEVEL_TESTS = frozenset({"isEnabledFor", "getEffectiveLevel"})
_HOLDS = "it holds something that"


class Audit:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.effects: list[str] = []
        """What the trace did that a run which skips it would not."""
        self.settings: set[str] = set()
        """The `process_settings` that it may have read."""
        self._generators = _generator_states()
        self._has_dates = False
        self._date_words: list[str] = []

    def library_started(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is hazards.LIST_VARIABLES:
            self.problems.append("the trace lists the environment variables")
            self.settings.add(process_settings.ENVIRONMENT)
        elif code is hazards.SEED and frame.f_locals["a"] is None:
            self.problems.append(f"the trace {hazards.RANDOM} (Random.seed)")

    def user_code_started(self, code: CodeType) -> None:
        """Notes what its attributes suggest, where their owner cannot be known."""
        if found := hazards.LOOKUP_ATTRIBUTES.intersection(code.co_names):
            self.problems.append(f"{code.co_qualname} {hazards.LOOKUP} ({min(found)})")
        names = {*code.co_names}
        if names & _LEVEL_TESTS or names >= {"getLogger", "level"}:
            self.settings.add(process_settings.LOG_LEVELS)
        texts = (constant for constant in code.co_consts if type(constant) is str)
        if found := hazards.DATE_ATTRIBUTES.intersection([*code.co_names, *texts]):
            self._date_words.append(f"{code.co_qualname} {hazards.CLOCK} ({min(found)})")

    def met(self, value: Any, code: CodeType | None, in_library: bool = False) -> bool:
        """Whether `value` is a hazard. `code` is the one that names it, if any does."""
        if isinstance(value, type):
            self._has_dates |= issubclass(value, datetime.date | np.datetime64)
            if issubclass(value, datetime.date):
                self.settings.add(process_settings.TIME_ZONE)
            elif kinds.native_base(value).__module__ == "decimal":
                self.settings.add(process_settings.DECIMAL)
        if (what := hazards.hazard_of(value, in_library)) is None:
            return False
        if code is None:
            self.problems.append(f"{_HOLDS} {what}")
        elif origins.is_stdlib(code.co_filename):
            self.problems.append(f"the trace {what}")
        elif code.co_name != "__hash__":
            self.problems.append(f"{code.co_qualname} {what}")
        return True

    def met_quietly(self, value: Any) -> bool:
        """Whether `value` is a hazard, which its use will report."""
        return hazards.hazard_of(value) is not None

    def finish(self) -> None:
        if _generator_states() != self._generators:
            self.problems.append(f"the trace {hazards.RANDOM} (a global generator)")
        self.problems += self._date_words[: self._has_dates]
        self.problems.sort(key=lambda problem: problem.startswith(_HOLDS))  # Those say least.


def _generator_states() -> tuple[Any, ...]:
    pythons, numpys = hazards.GLOBAL_GENERATORS
    return pythons.getstate(), pickle.dumps(numpys.get_state(legacy=False))
