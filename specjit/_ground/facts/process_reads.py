"""What a trace learns about its process: environment variables, settings, and what imports."""

import gc
import importlib
import sys
from types import CodeType, FrameType, ModuleType

from specjit._ground import origins
from specjit._ground.facts import hazards
from specjit._ground.facts.facts import Role
from specjit._ground.facts.reads import Reads
from specjit._ground.facts.sources import ENVIRONMENT, Source
from specjit._ground.reasons import Reason


def _is_housekeeping(frame: FrameType) -> bool:
    code = frame.f_code
    collectors = (getattr(callback, "__code__", None) for callback in gc.callbacks)
    if code.co_name == "__del__" or any(code is each for each in collectors):
        return True
    is_named = str(frame.f_globals.get("__name__")).startswith(hazards.HOUSEKEEPING)
    return is_named and origins.is_library_file(code.co_filename)


class Callers:
    """Tells the work that is part of a trace from what merely happens during it."""

    def __init__(self) -> None:
        self.outer_frames: set[FrameType] = set()
        """Those that were there before the trace."""
        self._verdicts: dict[int, tuple[bool, CodeType]] = {}

    def is_housekeeping(self, frame: FrameType | None) -> bool:
        """Whether nothing that it does reaches the program, as under logging or an import."""
        verdicts, outer = self._verdicts, self.outer_frames
        while frame is not None and frame not in outer:
            if (number := id(frame.f_code)) not in verdicts:
                verdicts[number] = _is_housekeeping(frame), frame.f_code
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


class ProcessReads:
    def __init__(self, reads: Reads, callers: Callers) -> None:
        self._facts, self._audit = reads.facts, reads.audit
        self._reads, self._callers = reads, callers
        self.checks: dict[Source, str] = {}
        self._imports: set[str] = set()
        """The modules that the trace has tried to import."""
        self._sought_by_imports: set[str] = set()
        self.unwatched_modules: set[str] = set()
        """Those that `import_module` gave the trace before they could be watched."""

    def note(self, source: Source, check: str = "value") -> None:
        self.checks[source] = check
        self._facts.note(source, check, source.read(()))

    def started(self, frame: FrameType) -> None:
        """For one of `hazards.WATCHED_CALLS`."""
        if frame.f_code is hazards.READ_VARIABLE:
            self._variable_read(frame)
        elif frame.f_code is hazards.IMPORT or frame.f_code is hazards.FIND_MODULE:
            self._module_sought(frame)
        elif not self._callers.is_for_the_user(frame):
            return
        elif frame.f_code is hazards.LIST_VARIABLES:
            self._audit.hazard("lists the environment variables")
            self._audit.settings.add(ENVIRONMENT)
        elif frame.f_code is hazards.SEED and frame.f_locals["a"] is None:
            self._audit.hazard(f"{hazards.RANDOM} (Random.seed)")

    def _variable_read(self, frame: FrameType) -> None:
        if type(name := frame.f_locals["key"]) is str and not self._callers.is_housekeeping(frame):
            check = "secret" if self._callers.is_for_the_user(frame) else "stored contents"
            self.note(Source(None, "variable", name), check)

    def _module_sought(self, frame: FrameType) -> None:
        name, caller = frame.f_locals["name"], frame
        while caller.f_back and caller.f_code.co_filename == frame.f_code.co_filename:
            caller = caller.f_back
        if not self._callers.is_for_the_user(caller):
            self._sought_by_imports.add(name)
        elif isinstance(module := sys.modules.get(name), ModuleType):  # As by `import_module`.
            self._reads.expose(module, Source(None, "module", name), Role.LIBRARY)
        else:
            self.note(Source(None, "importable", name))
            if frame.f_code is hazards.IMPORT:
                self._imports.add(name)
            if caller.f_code is importlib.import_module.__code__:
                self.unwatched_modules.add(name)

    def finish(self) -> None:
        for name in self._audit.settings:
            self.note(Source(None, "setting", name))
        for name in self._imports - sys.modules.keys():
            # It is there, and raised. Most likely it lacks another.
            if self._facts.values.get((Source(None, "importable", name), "value")):
                self._audit.problems.append(Reason.IMPORT_FAILED(module=name))
                for needed in self._sought_by_imports - sys.modules.keys():
                    self.note(Source(None, "importable", needed))
