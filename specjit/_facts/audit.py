"""What keeps a trace from being skipped in another process, and which library code it ran."""

import builtins
import datetime
import pickle
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from specjit import _origins as origins
from specjit._facts import hazards
from specjit._facts.sites import Site, Use
from specjit._keys import library_state

UNWATCHED = "the trace cannot be watched, as at a debugger's prompt"


class Audit:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.effects: list[str] = []
        """What the trace did that a run which skips it would not."""
        self.library_code: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.library_state: library_state.State = {}
        self._generators = _generator_states()
        self._has_dates = False
        self._date_words: list[str] = []

    def library_started(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is hazards.LIST_VARIABLES:
            self.problems.append("the trace lists the environment variables")
        elif code is hazards.SEED and frame.f_locals["a"] is None:
            self.problems.append(f"the trace {hazards.RANDOM} (Random.seed)")

    def user_code_started(self, code: CodeType) -> None:
        """Notes what its attributes suggest, where their owner cannot be known."""
        if found := hazards.LOOKUP_ATTRIBUTES.intersection(code.co_names):
            self.problems.append(f"{code.co_qualname} {hazards.LOOKUP} ({min(found)})")
        texts = (constant for constant in code.co_consts if type(constant) is str)
        if found := hazards.DATE_ATTRIBUTES.intersection([*code.co_names, *texts]):
            self._date_words.append(f"{code.co_qualname} {hazards.CLOCK} ({min(found)})")

    def met(self, value: Any, code: CodeType | None) -> bool:
        """Whether `value` is a hazard. `code` is the user's that names it, if any does."""
        if isinstance(value, type):
            self._has_dates |= issubclass(value, datetime.date | np.datetime64)
        if (what := hazards.hazard_of(value)) is None:
            return False
        if code is None:
            self.problems.append(f"it holds a function that {what}")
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


def hazard_at(frame: FrameType, site: Site) -> str | None:
    """What a library's code is about to do at a site, if that is a hazard."""
    if site.chain.use is Use.MARK:  # Equinox tags each jitted call's frame with random bytes.
        return None
    value = frame.f_globals.get(site.name, vars(builtins).get(site.name))
    for step, name in site.chain.steps:
        if step != "attribute" or not issubclass(type(value), ModuleType | type):
            break
        value = getattr(value, name, None)
    what = hazards.hazard_of(value, in_library=True)
    if what and origins.is_stdlib(frame.f_code.co_filename):
        return f"the trace {what}"
    return what and f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname} {what}"


def _generator_states() -> tuple[Any, ...]:
    pythons, numpys = hazards.GLOBAL_GENERATORS
    return pythons.getstate(), pickle.dumps(numpys.get_state(legacy=False))
