"""Tells a thread's listeners which functions start, and which of their sites are reached."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from specjit._ground import origins
from specjit._ground.facts import hazards
from specjit._ground.facts.sites import Site, distinct_sites, sites_of
from specjit._ground.python import cleanup
from specjit._ground.python.cleanup import Hold
from specjit._ground.python.trace_state import current

_MAX_OPCODES = 20_000
_get_ident = threading.get_ident  # Its module may be watched.


class Listener(Protocol):
    settled: set[int]
    """The ids of the code whose later starts it need not hear of."""
    stepped: dict[int, set[Site]]
    """By the id of each code that it follows, the sites that it has yet to hear of."""
    is_complete: bool
    """Set to False if it may have missed something, so that its trace must not be kept."""

    def started(self, frame: FrameType) -> None: ...

    def reached(self, frame: FrameType, site: Site) -> None: ...

    def touched(self, owner: object, name: str, caller: FrameType, writes: bool) -> None: ...

    def touched_elsewhere(self, owner: object, name: str) -> None: ...


everywhere: dict[int, tuple[Listener, ...]] = {}
"""Each thread's listeners."""


def paused() -> contextlib.AbstractContextManager[None]:
    return current.having(recorders=())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    outer, me = current.recorders, _get_ident()
    registered, recoveries = everywhere.get(me, ()), cleanup.thread.recoveries
    with cleanup.interrupts_raised_again(), cleanup.Cleanup(_register, me, registered):
        _register(me, (*registered, listener))
        with _events():
            try:
                current.recorders = (*outer, listener)
                yield
            finally:
                current.recorders = outer
                # A `Recovery` inside may have taken its hooks away.
                listener.is_complete &= cleanup.thread.recoveries == recoveries


def _register(ident: int, listeners: tuple[Listener, ...]) -> None:
    if listeners:
        everywhere[ident] = listeners
    else:
        everywhere.pop(ident, None)


def _is_irrelevant(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether no listener will ever care about this code."""
    filename = code.co_filename
    if origins.is_jax(filename) or origins.is_specjit(filename):
        return code.co_name != "canary"
    return hazards.is_listed(code, namespace) and "__getattribute__" not in code.co_names


def canary() -> None:
    """Python calls no monitoring callback from inside another one. Then this goes unseen."""


def _started(frame: FrameType, listeners: tuple[Listener, ...]) -> bool:
    """Returns whether some listener has begun to follow this code's sites."""
    number, began = id(frame.f_code), False
    for listener in listeners:
        if number not in listener.settled:
            was_following = number in listener.stepped
            listener.started(frame)
            began |= not was_following and number in listener.stepped
    return began


def _reached(frame: FrameType, site: Site) -> bool:
    """Returns whether no listener of this thread waits for the site any more."""
    number, listeners = id(frame.f_code), current.recorders
    for listener in listeners:
        if site in listener.stepped.get(number, ()):
            listener.reached(frame, site)
    return bool(listeners) and not any(site in each.stepped.get(number, ()) for each in listeners)


if sys.version_info >= (3, 12):
    _monitoring = sys.monitoring
    _START, _INSTRUCTION = _monitoring.events.PY_START, _monitoring.events.INSTRUCTION
    _tool: list[int] = []
    _HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
    """Without it, another thread may begin to listen between a test and the disabling."""
    _instrumented: dict[int, tuple[CodeType, dict[int, Site]]] = {}
    _relevant: dict[int, CodeType] = {}

    def _on_start(code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if id(code) not in _relevant:
            if _is_irrelevant(code, frame.f_globals):
                return _monitoring.DISABLE
            _relevant[id(code)] = code
        if (listeners := current.recorders) and _started(frame, listeners):
            _instrumented[id(code)] = code, sites_of(code)
            _monitoring.set_local_events(_tool[0], code, 0)  # Forgets what was disabled.
            _monitoring.set_local_events(_tool[0], code, _INSTRUCTION)
        elif _HAS_GIL and listeners and id(code) in listeners[0].settled:
            # No call comes after this test, so no other listener can have begun meanwhile.
            return _monitoring.DISABLE if everywhere == {_get_ident(): listeners[:1]} else None
        return None

    def _on_instruction(code: CodeType, offset: int) -> Any:
        if (site := _instrumented.get(id(code), (code, {}))[1].get(offset)) is None:
            return _monitoring.DISABLE
        # Disabling is for all threads, and another one's trace may have yet to come this way.
        is_done = _reached(sys._getframe(1), site) and _HAS_GIL
        return _monitoring.DISABLE if is_done and everywhere.keys() == {_get_ident()} else None

    def restart() -> None:
        """Call this when code is no longer settled."""
        _monitoring.restart_events()

    def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
        if type(error) is KeyboardInterrupt:
            cleanup.notice(error)

    def _install() -> Iterator[cleanup.Undo]:
        # With none free, the canary goes unseen.
        for tool in [n for n in (4, 3, 5, 2) if _monitoring.get_tool(n) is None][:1]:
            yield functools.partial(_uninstall, tool)
            _monitoring.use_tool_id(tool, "specjit")
            _tool[:] = [tool]
            _monitoring.register_callback(tool, _START, _on_start)
            _monitoring.register_callback(tool, _INSTRUCTION, _on_instruction)
            _monitoring.register_callback(tool, _monitoring.events.RAISE, _on_raise)
            _monitoring.set_events(tool, _START | _monitoring.events.RAISE)

    def _uninstall(tool: int) -> None:
        if _monitoring.get_tool(tool) == "specjit":
            _monitoring.set_events(tool, 0)
            for code, _ in _instrumented.values():
                _monitoring.set_local_events(tool, code, 0)
            _instrumented.clear()
            _relevant.clear()
            _monitoring.free_tool_id(tool)

    @contextlib.contextmanager
    def _events() -> Iterator[None]:
        with Hold(__name__, _install):
            _monitoring.restart_events()  # What the last listener had settled is news to this one.
            yield

else:

    def restart() -> None:
        """A trace function hears of every start."""

    def _reach_all(frame: FrameType) -> None:
        for site in distinct_sites(frame.f_code):
            _reached(frame, site)

    _tracing = threading.local()

    def _note_stop(error: BaseException) -> None:
        """Python unsets a trace function that raises. A listener may do that to end its trace."""
        cleanup.notice(error)
        _tracing.was_stopped = not isinstance(error, Exception | KeyboardInterrupt | SystemExit)

    def _on_exception(frame: FrameType, event: str, argument: object) -> None:
        if event == "exception" and argument[0] is KeyboardInterrupt:
            cleanup.notice(argument[1].with_traceback(argument[2]))

    def _trace_function(previous: object) -> Any:
        irrelevant: dict[int, CodeType] = {}
        relevant: dict[int, CodeType] = {}
        budgets: dict[int, int] = {}

        def on_opcode(frame: FrameType, event: str, argument: object) -> Any:
            try:
                number = id(frame.f_code)
                budgets[number] = budget = budgets.get(number, _MAX_OPCODES) - 1
                if event == "exception":
                    _on_exception(frame, event, argument)
                elif budget < 0:  # A long loop: it is quicker to suppose that it goes everywhere.
                    _reach_all(frame)
                    frame.f_trace_opcodes = False
                elif event == "opcode" and (site := sites_of(frame.f_code).get(frame.f_lasti)):
                    _reached(frame, site)
            except BaseException as error:
                _note_stop(error)
                raise
            return on_opcode

        def follow(frame: FrameType) -> bool:
            try:
                code, listeners = frame.f_code, current.recorders
                if id(code) not in relevant and _is_irrelevant(code, frame.f_globals):
                    irrelevant[id(code)] = code
                    return False
                relevant[id(code)] = code
                _started(frame, listeners)
                return any(listener.stepped.get(id(code)) for listener in listeners)
            except BaseException as error:
                _note_stop(error)
                raise

        def alone(frame: FrameType, event: str, argument: object) -> Any:
            if id(frame.f_code) in irrelevant:
                return None
            frame.f_trace_lines = False
            if follow(frame):
                frame.f_trace_opcodes = True
                return on_opcode
            return _on_exception if frame.f_code.co_exceptiontable else None

        def beside_another(frame: FrameType, event: str, argument: object) -> Any:
            if id(frame.f_code) not in irrelevant and follow(frame):
                _reach_all(frame)  # A frame has one trace function, and the other tool needs it.
            local = previous(frame, event, argument)
            sys.settrace(beside_another)  # Coverage's tracer puts itself back when it is called.
            return local

        return alone if previous is None else beside_another

    @contextlib.contextmanager
    def _events() -> Iterator[None]:
        previous = sys.gettrace()
        is_nested = getattr(previous, "__module__", None) == __name__
        ours = previous if is_nested else _trace_function(previous)
        with cleanup.Cleanup(sys.settrace, previous):
            try:
                sys.settrace(ours)
                yield
            finally:
                was_stopped = vars(_tracing).pop("was_stopped", False)
                if sys.gettrace() is not ours and not was_stopped:
                    for listener in everywhere.get(_get_ident(), ()):
                        listener.is_complete = False
