"""Audits a trace: which code runs, and what it reads from outside the program."""

import contextlib
import functools
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import jax

from specjit import _origins as origins
from specjit._keys import hazards

# What happens below these frames is housekeeping, and does not reach the program.
_HOUSEKEEPING = (
    "importlib._bootstrap",
    "jax._src.compiler",
    "jax._src.monitoring",
    "jax._src.xla_bridge",
    "linecache",
    "logging",
    "traceback",
    "warnings",
    "_py_warnings",
    "inspect",
    "coverage",
)
_TELLTALES = {
    "random": {"SystemRandom.getrandbits": hazards.RANDOM, "SystemRandom.random": hazards.RANDOM},
    "uuid": {"uuid1": hazards.RANDOM, "uuid4": hazards.RANDOM},
    "os": {"_Environ.__iter__": "lists the environment variables"},
    "genericpath": dict.fromkeys(
        ("exists", "isfile", "isdir", "getsize", "getmtime"), hazards.FILES
    ),
    "pathlib": {"Path.stat": hazards.FILES},
    "pathlib._local": {"Path.stat": hazards.FILES},
}
_AUDITED = {
    "open": "opens a file",
    "os.listdir": "lists a directory",
    "os.scandir": "lists a directory",
    "os.system": "runs a command",
    "subprocess.Popen": "runs a command",
    "pickle.find_class": "unpickles an object",
    "socket.connect": "uses the network",
    "sqlite3.connect": "opens a database",
}
_READ_VARIABLE = type(os.environ).__getitem__.__code__

_one_off = jax.make_user_context(None)
# Python has one set of monitoring callbacks for all threads.
_lock = threading.RLock()


class _Active(threading.local):
    audits: tuple["Audit", ...] = ()


_active = _Active()


def is_auditing() -> bool:
    return bool(_active.audits)


class Audit:
    """What one trace did."""

    def __init__(self) -> None:
        self.user_code: set[CodeType] = set()
        self.library_code: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.variables: set[str] = set()
        self.problems: list[str] = []
        self._outer_frames: set[FrameType] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _install_audit_hook()
        self._outer_frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        # The new context makes jitted helpers run again, though JAX has their traces.
        with _lock, _one_off(object()), _monitoring():
            outer = _active.audits
            _active.audits = (*outer, self)
            generators = _generator_states()
            _canary()
            if id(_canary.__code__) not in self.library_code:
                self.problems.append("cannot be watched, as at a debugger's prompt")
            try:
                yield
            finally:
                if _generator_states() != generators:
                    self.problems.append(f"{hazards.RANDOM} (a global generator)")
                _active.audits, self._outer_frames = outer, set()

    def objection(self, walk: hazards.WaryWalk) -> str | None:
        """Why the key from `walk` does not account for this trace, if it does not."""
        if self.problems:
            return f"the trace {self.problems[0]}"
        for what, users in walk.hazards:
            if users is None:
                return f"it holds a function that {what}"
            if ran := next((code for code in users if code in self.user_code), None):
                return f"{ran.co_qualname} {what}"
        for code in self.user_code:
            if suspected := walk.hazard_in(code):
                return f"{code.co_qualname} {suspected}"
        if unknown := self.user_code.difference(walk.codes):
            name = min(code.co_qualname for code in unknown)
            return f"the trace ran {name}, which the function and its arguments do not lead to"
        return None

    def is_housekeeping(self, frame: FrameType | None) -> bool:
        while frame is not None and frame not in self._outer_frames:
            if str(frame.f_globals.get("__name__")).startswith(_HOUSEKEEPING) and (
                origins.is_library_file(frame.f_code.co_filename)
            ):
                return True
            frame = frame.f_back
        return False

    def started(self, frame: FrameType) -> bool:
        """Note that a function began. Returns whether its later calls can go unreported."""
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code is _READ_VARIABLE:
            if not self.is_housekeeping(frame):
                with contextlib.suppress(TypeError):
                    self.variables.add(os.fsdecode(frame.f_locals["key"]))
            return False
        if module == "random" and code.co_qualname == "Random.seed":
            what = hazards.RANDOM if frame.f_locals["a"] is None else None
            self._note(what, frame)
            return False
        if what := _TELLTALES.get(module, {}).get(code.co_qualname):
            self._note(what, frame)
            return False
        if _is_users(code, frame.f_globals):
            if self.is_housekeeping(frame):
                return False
            self.user_code.add(code)
        else:
            self.library_code[id(code)] = code, frame.f_globals
        return True

    def _note(self, what: str | None, frame: FrameType) -> None:
        if what and not self.is_housekeeping(frame):
            self.problems.append(f"{what} ({frame.f_code.co_qualname})")


def _canary() -> None:
    """Python calls no monitoring callback from inside another one. Then this goes unseen."""


def _generator_states() -> tuple[Any, ...]:
    pythons, numpys = hazards.GLOBAL_GENERATORS
    return pythons.getstate(), pickle.dumps(numpys.get_state(legacy=False))


def _is_users(code: CodeType, namespace: dict[str, Any]) -> bool:
    if not code.co_filename.startswith("<"):
        return not origins.is_library_file(code.co_filename)
    # Generated code is the user's only where it runs in their module, as in a notebook.
    module = sys.modules.get(namespace.get("__name__", ""))
    if module is None or vars(module) is not namespace or "__create_fn__" in code.co_qualname:
        return False
    return not origins.is_library_module(module)


def _started(frame: FrameType) -> bool:
    verdicts = [audit.started(frame) for audit in _active.audits]
    return bool(verdicts) and all(verdicts)


@functools.cache
def _install_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _AUDITED:
            for audit in _active.audits:
                if not audit.is_housekeeping(sys._getframe(1)):
                    detail = f" ({arguments[0]})" if event == "open" else ""
                    audit.problems.append(_AUDITED[event] + detail)

    sys.addaudithook(hook)


if sys.version_info >= (3, 12):

    @contextlib.contextmanager
    def _monitoring() -> Iterator[None]:
        monitoring, start = sys.monitoring, sys.monitoring.events.PY_START
        monitoring.restart_events()
        if _active.audits:
            yield
            return
        tool = next(number for number in (4, 3, 5, 2) if monitoring.get_tool(number) is None)

        def on_start(code: CodeType, offset: int) -> Any:
            return monitoring.DISABLE if _started(sys._getframe(1)) else None

        monitoring.use_tool_id(tool, "specjit")
        monitoring.register_callback(tool, start, on_start)
        monitoring.set_events(tool, start)
        try:
            yield
        finally:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, start, None)
            monitoring.free_tool_id(tool)

else:

    @contextlib.contextmanager
    def _monitoring() -> Iterator[None]:
        # A trace function that returns None hears of calls alone: far fewer than a profiler.
        previous = sys.gettrace()
        reported: dict[int, CodeType] = {}

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            if id(frame.f_code) not in reported and _started(frame):
                reported[id(frame.f_code)] = frame.f_code
            if previous is None:
                return None
            local = previous(frame, event, argument)
            sys.settrace(on_call)  # Coverage's tracer puts itself back when it is called.
            return local

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
