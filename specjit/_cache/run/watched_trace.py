"""Watches `jax.jit`'s own trace, changes nothing in it, and says if a later run may skip it."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._cache.run import output
from specjit._ground import origins
from specjit._ground.errors import logger
from specjit._ground.facts import monitoring
from specjit._ground.facts import recorder as recorders
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.reading import NOTHING_READ, Reading, conclude, pin_objects, recorder_for
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import HASH_SEED, Source
from specjit._ground.jax_api import trace_cache
from specjit._ground.jax_api.jaxprs import calls_user_back
from specjit._ground.jax_api.jit_calls import JitCall, JitTrace
from specjit._ground.jax_api.patch import Patch
from specjit._ground.objects.literals import Snapshot
from specjit._ground.origins import name_of
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call


class Watched(NamedTuple):
    traced: JitTrace
    reading: Reading
    """The first of its problems says why the trace cannot be skipped."""
    recorder: Recorder | None = None
    said: output.Output = ()
    helpers: tuple[Any, ...] = ()
    """The user's other functions that JAX traced meanwhile, and whose traces it keeps."""
    may_copy: bool = False
    """Whether the objects that it made and returned are in no helper's result as well."""


def unwatched(traced: JitTrace, why: Cause) -> Watched:
    return Watched(traced, NOTHING_READ._replace(problems=(why,)))


def _noting(what: str) -> Callable[[Any], Any]:
    def wrap(original: Any) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            for recorder in recorders.active():
                recorder.audit.effects.append(Reason.TRACE_HAS_EFFECT(effect=what))
            with monitoring.paused():
                return original(*args, **kwargs)

        return noted

    return wrap


def _noting_the_users_logging(is_enabled: Any) -> Any:
    """A message that is below the level in this run may not be in the next."""

    def noted(logger: logging.Logger, level: int) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals is vars(logging):
            frame = frame.f_back
        if origins.is_users_code(frame.f_code, frame.f_globals):
            return _noting("logs")(is_enabled)(logger, level)
        # A library may log for the user, as absl does.
        if not origins.is_machinery(frame.f_code.co_filename):
            for recorder in recorders.active():
                with monitoring.paused():
                    recorder.process.note(Source(None, "log level", (logger.name, level)))
        return is_enabled(logger, level)

    return noted


_effects = Patch(
    (logging.Logger, "isEnabledFor", _noting_the_users_logging),
    (type(os.environ), "__setitem__", _noting("sets an environment variable")),
    (logging.Logger, "callHandlers", _noting("logs")),
)


def trace_watched(jit_call: JitCall, call: Call) -> Watched:
    """Raises only what the trace does."""
    try:
        recorder = recorder_for(call, (), stops_at_unkeyable=False)
    except Exception as error:
        return unwatched(jit_call.trace(), _our_failure(error))
    recorder.is_forgiving, watch, settings = True, trace_cache.Watch(), _settings()
    with (
        _effects.held(),
        output.recorded(sys._getframe()) as said,
        current.having(jit_watch=watch),
        recorder.watching(afresh=False),
    ):
        traced = jit_call.trace()
        recorder.keep(traced.out_tree, True)
    if not recorder.is_complete:
        return unwatched(traced, Reason.WATCH_CUT_SHORT())
    try:
        with monitoring.paused():
            helpers = [
                it for it in watch.inner if recorder.facts.path_to(origins.unbound(it.function))
            ]
            if any(each.has_printed for each in helpers):  # It does so only at its first trace.
                said.problem = "calls a jitted helper that prints"
            for effect in filter(None, [said.problem, _changed_setting(settings)]):
                recorder.audit.effects.append(Reason.TRACE_HAS_EFFECT(effect=effect))
            may_copy = not _shares_objects(helpers, traced, recorder)
            reading = _conclude(recorder, traced)
    except Exception as error:
        return unwatched(traced, _our_failure(error))
    finally:  # JAX's cache holds the watch.
        watch.in_place_of.clear()
        watch.inner.clear()
    if watch.reused or not watch.has_traced:
        name = name_of(watch.reused[0] if watch.reused else jit_call.function)
        return unwatched(traced, Reason.TRACED_EARLIER(name=name))
    watch.has_no_effects = not (reading.problems or said.events)
    functions = dict.fromkeys(origins.unbound(each.function) for each in helpers)
    users = tuple(filter(origins.is_users_function, functions))
    return Watched(traced, reading, recorder, tuple(said.events), users, may_copy)


def _settings() -> tuple[int, dict[str, object], list[object]]:
    numpys = {"NumPy's error options": np.geterr(), "NumPy's print options": np.get_printoptions()}
    return len(sys.modules), {**jax.config.values, **numpys}, output.own_filters()


def _changed_setting(earlier: tuple[int, dict[str, object], list[object]]) -> str:
    (modules, settings, filters), (modules_now, now, filters_now) = earlier, _settings()
    changed = [name for name, value in settings.items() if now[name] != value]
    if modules == modules_now and filters != filters_now:  # An import may add its own.
        changed.append("the filters of warnings")
    return f"changes {changed[0]}" if changed else ""


def _shares_objects(
    helpers: list[trace_cache.InnerTrace], traced: JitTrace, recorder: Recorder
) -> bool:
    def made(tree: object) -> set[int]:
        held = filter(callable, Snapshot(tree, lenient=True).parts_inside)
        return {
            id(it) for it in held if not (recorder.facts.path_to(it) or origins.library_name(it))
        }

    own = made(traced.out_tree) if helpers else set()
    return bool(own) and any(own & made(each.out_tree) for each in helpers)


def _conclude(recorder: Recorder, traced: JitTrace) -> Reading:
    written = recorder.journal.first_write()
    if calls_user_back(traced.flat.jaxpr):
        pin_objects(recorder)
    recorder.note_lowering_rules(traced.flat.jaxpr)
    with recorder.journal.scratch_left_alone():
        reading = conclude(recorder, goes_on=True)
    if (HASH_SEED, "stored contents") in reading.facts.table and not has_fixed_hash_seed():
        recorder.audit.problems.append(Reason.ORDER_OF_SETS())
        # The objection is for every seed.
        table = {each: fact for each, fact in reading.facts.table.items() if each[0] != HASH_SEED}
        earlier = {each: it for each, it in reading.before_writes.items() if each[0] != HASH_SEED}
        reading = reading._replace(facts=Facts(table), before_writes=earlier)
    wrote = [Reason.TRACE_HAS_EFFECT(effect=f"writes {written}")] if written else []
    recorder.audit.problems[:0] = *recorder.audit.effects, *wrote
    return reading._replace(problems=tuple(recorder.audit.problems))


def has_fixed_hash_seed() -> bool:
    return os.environ.get("PYTHONHASHSEED", "").isdigit()


def _our_failure(error: Exception) -> Cause:
    logger.debug("Watching a trace failed.", exc_info=error)
    return Reason.WATCH_FAILED(error=type(error).__name__)
