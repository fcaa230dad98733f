"""What a trace prints and warns, kept so that a run which skips the trace can say it again."""

import contextlib
import functools
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from specjit._ground import origins
from specjit._ground.facts import monitoring
from specjit._ground.jax_api.patch import Patch
from specjit._ground.python.cleanup import Hold, Undo
from specjit._ground.python.trace_state import current

MAX_EVENTS = 10_000


class Written(NamedTuple):
    stream: str
    text: str | None
    """None for a flush."""

    def is_current(self) -> bool:
        return True

    def replay(self) -> None:
        if (stream := getattr(sys, self.stream)) is not None:
            stream.flush() if self.text is None else stream.write(self.text)


class Warned(NamedTuple):
    """Also one that the filters hid, since those of the next run may differ."""

    category: type[Warning]
    text: str
    file: str
    line: int
    module: str
    source: str
    """That of the line, if it is the user's. An edit above it moves it, and changes no fact."""

    def is_current(self) -> bool:
        is_in_place = not self.source or linecache.getline(self.file, self.line) == self.source
        return is_in_place and not self.would_raise()

    def would_raise(self) -> bool:
        """The trace may catch that, and go another way."""
        for action, message, category, module, line in own_filters():
            patterns = (message, self.text), (module, self.module)
            fits = all(
                not it or (it == text if type(it) is str else it.match(text))
                for it, text in patterns
            )
            if fits and issubclass(self.category, category) and line in (0, self.line):
                return bool(action == "error")
        return False

    def replay(self, message: Warning | None = None) -> None:
        namespace = getattr(sys.modules.get(self.module), "__dict__", {})
        shown = namespace.setdefault("__warningregistry__", {})
        place = self.file, self.line, self.module
        warnings.warn_explicit(message or self.text, self.category, *place, shown)


def own_filters() -> list[Any]:
    """The program's."""
    return [each for each in warnings.filters if not isinstance(each[3], _WhileRecording)]


Output = tuple[Written | Warned, ...]


def replay(output: Iterable[Written | Warned]) -> None:
    for event in output:
        event.replay()


class Recording:
    def __init__(self, frame: FrameType, is_muted: bool) -> None:
        self.is_muted = is_muted
        self.events: list[Written | Warned] = []
        self.problem = ""
        """What the trace did that cannot be replayed."""
        self.warning_module: str | None = None
        self.is_passing_on = self._is_kept = False
        self._frame = id(frame)
        self._shower = _shower()

    @property
    def writes(self) -> int:
        return sum(type(event) is Written for event in self.events)

    def _is_importing(self) -> bool:
        """An import happens once, wherever that is."""
        frame: FrameType | None = sys._getframe()
        while frame and id(frame) != self._frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return id(frame) != self._frame

    def note_write(self, stream: object, text: object) -> None:
        if self.is_passing_on:
            return
        is_plain = (stream is sys.stdout) != (stream is sys.stderr)  # A stream's buffer is neither.
        is_plain &= text is None or type(text) is str
        if is_plain and len(self.events) < MAX_EVENTS and not self._is_importing():
            self.events.append(Written("stderr" if stream is sys.stderr else "stdout", text))  # type: ignore[arg-type]
        elif text:
            self.problem = "prints in a way that cannot be repeated"

    def note_warning(self, warning: Any, show: Any) -> None:
        module, self.warning_module = self.warning_module, None
        is_collected = _shower() != self._shower  # By the trace itself.
        if module is None:  # It has passed the program's own filters.
            if not (self._is_kept or is_collected):
                self.problem = "warns in a way that cannot be repeated"
            show(warning)
            return
        message, file, line = warning.message, warning.filename, warning.lineno
        source = "" if origins.is_library_file(file) else linecache.getline(file, line)
        event = Warned(warning.category, str(message), file, line, module, source)
        is_plain = message.args == (event.text,) and not vars(message) and warning.source is None
        is_kept = is_plain and len(self.events) < MAX_EVENTS and not self._is_importing()
        if is_collected:
            self.problem = "collects warnings, as far as the program's filters allow"
        elif is_kept:
            self.events.append(event)
        try:
            self.is_passing_on, self._is_kept = True, is_kept
            if event.would_raise():
                self.problem = "warns, and that is an error"
            if not (is_kept and self.is_muted):
                event.replay(message)
        finally:
            self.is_passing_on = self._is_kept = False


def _shower() -> tuple[object, object]:
    return warnings.showwarning, vars(warnings).get("_showwarnmsg_impl")


class _WhileRecording:
    """Stands for a filter's pattern of modules. It lets all of a recording thread's warnings by."""

    def match(self, module: str) -> bool:
        if (recording := current.recording) is None or recording.is_passing_on:
            return False
        recording.warning_module = module
        return True


def _let_warnings_by() -> Iterator[Undo]:
    filters: Any = warnings.filters
    ours = "always", None, Warning, _WhileRecording(), 0

    def remove() -> None:
        for each in filters, vars(warnings)["filters"]:
            with contextlib.suppress(ValueError):
                each.remove(ours)

    yield remove
    filters.insert(0, ours)


def _noting_warnings(show: Any) -> Any:
    def noted(warning: Any) -> None:
        if (recording := current.recording) is None:
            show(warning)
            return
        with monitoring.paused():
            recording.note_warning(warning, show)

    return noted


_warnings = Patch((warnings, "_showwarnmsg", _noting_warnings))


def _noting_writes_to(stream: Any) -> Hold:
    """`print` looks `write` up on the stream itself, so the stream can stay the same object."""
    attributes = getattr(stream, "__dict__", {})

    def noted(method: Any, *text: Any) -> Any:
        if recording := current.recording:
            recording.note_write(stream, text[0] if text else None)
            if text and recording.is_muted and not recording.is_passing_on:
                return len(text[0])
        with current.having(recorders=(), recording=None):
            return method(*text)

    def install() -> Iterator[Undo]:
        for name in filter(functools.partial(hasattr, stream), ("write", "flush")):
            if name in attributes:
                yield functools.partial(attributes.__setitem__, name, attributes[name])
            else:
                yield functools.partial(attributes.pop, name, None)
            attributes[name] = functools.partial(noted, getattr(stream, name))

    return Hold(("write", id(stream)), install)


@contextlib.contextmanager
def recorded(frame: FrameType, is_muted: bool = False) -> Iterator[Recording]:
    """Unless it `is_muted`, all comes out as usual. `frame` is the one that has this block."""
    recording, streams = Recording(frame, is_muted), (sys.stdout, sys.stderr)
    if any(stream is not None and not hasattr(stream, "__dict__") for stream in streams):
        recording.problem = "may print to a stream that cannot be watched"
    with contextlib.ExitStack() as stack:
        stack.enter_context(_warnings.held())
        stack.enter_context(Hold(("filters", id(warnings.filters)), _let_warnings_by))
        for stream in *streams, *(getattr(each, "buffer", None) for each in streams):
            stack.enter_context(_noting_writes_to(stream))
        stack.enter_context(current.having(recording=recording))
        yield recording


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For a trace whose output has been replayed."""
    with recorded(sys._getframe(3), is_muted=True) as recording:
        yield
    if (outer := current.recording) and recording.writes:
        outer.problem = "calls a jitted helper that prints"
    elif outer:
        outer.events += recording.events
