"""Prints and log lines in a trace.

One with a traced value in it has to happen on each call, so the call runs eagerly. Any other is
held back until the trace is kept, so that a trace that is thrown away shows nothing.
"""

import builtins
import contextlib
import functools
import io
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NoReturn

import jax

from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.facts.journal import holds
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api.patch import Patch
from specjit._ground.jax_api.tracer_hooks import NumberTracer
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason


def _is_users(frame: FrameType) -> bool:
    return origins.is_users_code(frame.f_code, frame.f_globals)


def _holds_array(value: object) -> bool:
    """A length is the watcher's to refuse."""
    return holds(value, lambda part: issubclass(type(part), jax.core.Tracer))


def _is_debugging() -> bool:
    return type(getattr(sys.gettrace(), "__self__", None)).__name__.lower().endswith("pdb")


def _holding_print(print_now: Callable[..., None]) -> Callable[..., None]:
    def hold(*values: object, file: Any = None, flush: bool = False, **options: Any) -> None:
        effects, file = current.effects, sys.stdout if file is None else file
        if (
            not (effects and file in effects.streams and _is_users(origins.asker()))
            or _is_debugging()
        ):
            return print_now(*values, file=file, flush=flush, **options)
        if _holds_array(values):
            effects.refuse(Reason.EACH_CALL(action="prints a traced value"))
        print_now(*values, file=(text := io.StringIO()), **options)
        write = functools.partial(print_now, text.getvalue(), end="", file=file, flush=flush)
        effects.hold(text.getvalue(), write)

    return hold


def _watching_levels(is_enabled: Callable[..., bool]) -> Callable[..., bool]:
    def watch(logger: logging.Logger, level: int) -> bool:
        answer, caller = is_enabled(logger, level), sys._getframe(1)
        effects = current.effects
        if effects and not origins.is_machinery(origins.asker().f_code.co_filename):
            arguments = caller.f_locals if caller.f_globals is vars(logging) else {}
            if effects.is_stretch or _holds_array([arguments.get("msg"), arguments.get("args")]):
                effects.will_log(logger, level, answer)
        return answer

    return watch


def _holding_records(handle: Callable[..., None]) -> Callable[..., None]:
    def hold(logger: logging.Logger, record: logging.LogRecord) -> None:
        if (effects := current.effects) and _is_users(origins.asker()):
            effects.hold(record.getMessage(), functools.partial(handle, logger, record))
        else:
            handle(logger, record)

    return hold


def _refusing_text(show: Callable[..., str]) -> Callable[..., str]:
    def text(tracer: object, *specification: str) -> str:
        effects, is_length = current.effects, issubclass(type(tracer), NumberTracer)
        if effects and _is_users(origins.asker()) and not (is_length or _is_debugging()):
            effects.refuse(Reason.EACH_CALL(action="turns an array into text"))
        return show(tracer, *specification)

    return text


_patch = Patch(
    (builtins, "print", _holding_print),
    (logging.Logger, "isEnabledFor", _watching_levels),
    (logging.Logger, "handle", _holding_records),
    (jax.core.Tracer, "__repr__", _refusing_text),
    (jax.core.Tracer, "__format__", _refusing_text),
)


class Effects:
    """Lives for one trace. `texts` are what its Python numbers have been shown as."""

    def __init__(
        self, recorder: Recorder, texts: Collection[str], guards: Collection[object]
    ) -> None:
        self._recorder, self._texts, self._guards = recorder, texts, guards
        self.streams = sys.stdout, sys.stderr
        self.refusal: Cause | None = None

    @property
    def is_stretch(self) -> bool:
        return self._recorder.audit.is_strict

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with current.having(effects=self), _patch.held():
            yield

    def refuse(self, cause: Cause) -> NoReturn:
        if (conversion := current.conversion) and conversion.region:
            raise conversion.refuse(Reason.MAY_HAVE_EFFECT(action="shows a value"))
        self.refusal = self.refusal or cause  # An `except` may hide the error.
        raise UncompilableError(cause)

    def hold(self, text: str, write: Callable[[], object]) -> None:
        if self.is_stretch:
            self.refuse(Reason.EACH_CALL(action="prints or logs"))
        if any(shown in text for shown in self._texts):
            self.refuse(Reason.EACH_CALL(action="prints or logs a number that it was given"))
        if self._guards or (current.conversion and current.conversion.region):
            self.refuse(Reason.EACH_CALL(action="prints or logs after a decision on arrays"))
        self._recorder.journal.held_output.append(write)

    def will_log(self, logger: logging.Logger, level: int, is_enabled: bool) -> None:
        if is_enabled:
            self.refuse(
                Reason.EACH_CALL(action="logs" if self.is_stretch else "logs a traced value")
            )
        self._recorder.process.note(Source(None, "log level", (logger.name, level)))
