"""Settings of the whole process, which Python's own modules read where no hook can see it."""

import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from specjit._ground.objects.fingerprint import digest


def _decimal_context() -> Any:
    context = sys.modules["decimal"].getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax, context.clamp


def _log_levels() -> Any:
    root = logging.getLogger()
    loggers = tuple(root.manager.loggerDict.items())
    levels = [(name, level) for name, each in loggers if (level := getattr(each, "level", 0))]
    return root.level, root.manager.disable, *sorted(levels)


DECIMAL, LOG_LEVELS = "the decimal context", "the levels of loggers"
TIME_ZONE, ENVIRONMENT = "the time zone", "the environment"

READERS: dict[str, Callable[[], Any]] = {
    DECIMAL: _decimal_context,
    LOG_LEVELS: _log_levels,
    TIME_ZONE: lambda: (time.tzname, time.timezone, time.altzone),
    ENVIRONMENT: lambda: digest([*os.environ.items()]),
}
