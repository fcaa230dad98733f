"""Tries a JAX function, and runs a Python twin where that cannot be traced."""

import functools
import pkgutil
import traceback
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import cachetools
import jax

from specjit._cache.dispatch import autoreload
from specjit._cache.lax.programs import Primitive, recorder_for
from specjit._cache.store.records import FunctionRecords
from specjit._compiler.trace.failure import TraceFailure
from specjit._ground import origins
from specjit._ground.errors import OptionError
from specjit._ground.facts import monitoring
from specjit._ground.facts import recorder as recorders
from specjit._ground.facts.recorder import Recorder
from specjit._ground.jax_api import context, trees
from specjit._ground.jax_api.features import COMPILING
from specjit._ground.observe import events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.origins import copy_metadata, name_of
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.describe import array_text
from specjit._ground.signatures.portable import portable_key
from specjit._ground.signatures.signature import is_dynamic

MAX_FAILURES = 1024


def _outline(leaf: object) -> Any:
    try:
        return array_text(jax.typeof(leaf)) if is_dynamic(leaf) or type(leaf) is bool else leaf
    except OverflowError:
        return "wide int"


class FailureCache:
    """Keys are portable ones, so a new lambda with the same code is the same signature."""

    def __init__(
        self, name: str, wrapped: object, cache: MutableMapping[Hashable, bool] | None
    ) -> None:
        self.name = name
        self.cache = cachetools.LRUCache(MAX_FAILURES) if cache is None else cache
        self.monitor = Monitor(name)
        self._records = FunctionRecords(name, wrapped)
        self._lock = cleanup.short_lock()

    def key(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> str:
        try:
            leaves, tree = jax.tree.flatten((args, kwargs))
        except ValueError:  # A dict whose keys do not sort.
            trees.restore_recursion_levels()
            return portable_key("arguments", (args, kwargs))
        return portable_key("arguments", (tree, tuple(map(_outline, leaves))))

    def recall(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call is known to fail. If it is, it has been counted."""
        has_records = self._records.has_records()
        if not self.cache and not has_records:
            return False
        key = self.key(args, kwargs)
        with self._lock:
            is_known = self.cache.get(key) is False
        if is_known:
            self.monitor.counters.hit()
            if not self.monitor.history.uncached_fallbacks:  # Another wrapper shares the cache.
                self._remember(key, Reason.KNOWN_FAILURE())
            return True
        if not (has_records and (record := self._records.find(key))):
            return False
        self.monitor.report(events.Miss(reason := Reason.STORED_RECORD(reason=record.reason)))
        self.monitor.report(events.DiskHit(""))
        self._remember(key, reason)
        return True

    def add(self, key: str, failure: TraceFailure) -> None:
        self._records.write(key, eager=True, reason=failure.explanation_for_file())
        self._remember(key, failure.cause)

    def _remember(self, key: str, reason: Cause) -> None:
        with self._lock:
            self.cache[key] = False
            self.monitor.counters.size = len(self.cache)
        self.monitor.report(events.Fallback(reason, has_signature=False))

    def explain(self) -> str:
        reasons = list(self.monitor.history.uncached_fallbacks)
        lines = "".join(
            f"\n  {line}" for reason in reasons for line in reason.with_cure().splitlines()
        )
        return f"{self.name}: {len(self.cache)} signatures run in Python{lines}"


P = ParamSpec("P")
R = TypeVar("R")

_REFUSALS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_MAYBE_REFUSALS = (TypeError, IndexError, ValueError, OverflowError, AttributeError)


def _may_need_python(error: Exception) -> bool:
    """JAX also refuses with builtin errors, which only the plain run can tell from a bug."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    # JAX hides its frames from an error that it passes on, and leaves a note or a cause instead.
    left = "".join(getattr(error, "__notes__", ())) + type(error.__cause__).__module__
    through_jax = any(map(origins.is_jax, files)) or "jax" in left.lower()
    return isinstance(error, _REFUSALS) or (isinstance(error, _MAYBE_REFUSALS) and through_jax)


def _callbacks(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from filter(callable, argument if type(argument) in (list, tuple) else [argument])


def _roll_back(recorder: Recorder) -> None:
    with monitoring.paused():
        recorder.journal.undo(recorder.roots)


def _has_replaced(new: Any, old: Any) -> bool:
    """Whether `new` is what the decorator made when the module of `old` ran again."""
    first, second = old.fallback, new.fallback
    names = [
        (getattr(f, "__module__", None), getattr(f, "__qualname__", None)) for f in (first, second)
    ]
    # A cell that defines a name again leaves the old function as it was.
    return first is not second and names[0] == names[1] and first.__module__ != "__main__"


class LaxWrapper(autoreload.Reloadable, Generic[P, R]):
    """Calls `wrapped`. If that cannot trace, warns once and calls `fallback` for that signature.

    `JAXTypeError` and `JAXIndexError` mean that it cannot, and so does a `TypeError`, `IndexError`,
    `ValueError`, `OverflowError` or `AttributeError` that came through JAX. `success_cache` holds
    one entry, False, for each signature that failed, by default the latest 1,024.
    """

    __slots__ = ("__dict__", "__weakref__", "_failures", "fallback")
    __wrapped__: Callable[P, R]

    def __init__(
        self,
        wrapped: Callable[P, R],
        fallback: Callable[..., Any],
        success_cache: MutableMapping[Hashable, bool] | None = None,
    ) -> None:
        if not (callable(wrapped) and callable(fallback)):
            raise OptionError(f"Expected two functions, not {wrapped!r} and {fallback!r}.")
        copy_metadata(self, wrapped)
        self.fallback = fallback
        prefix = "lax." if getattr(jax.lax, name_of(wrapped), None) is wrapped else ""
        self._failures = FailureCache(prefix + name_of(wrapped), wrapped, success_cache)
        autoreload.follow(self)

    def _after_reload(self) -> None:
        # It has the module and name of what it wraps, so IPython does not take it for the user's.
        namespace = getattr(self.fallback, "__globals__", {})
        new = namespace.get(getattr(self.fallback, "__qualname__", ""))
        if type(new) is type(self) is LaxWrapper and _has_replaced(new, self):
            self._copy_from(new)

    @property
    def success_cache(self) -> MutableMapping[Hashable, bool]:
        return self._failures.cache

    def keyed_parts(self) -> tuple[Any, ...]:
        return self.__wrapped__, self.fallback

    def __reduce__(self) -> Any:
        return LaxWrapper, (self.__wrapped__, self.fallback)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        def attempt(recorder: Recorder) -> R:
            with recorder.watching(afresh=False):
                return self.__wrapped__(*args, **kwargs)

        return self._try(attempt, [*_callbacks((*args, *kwargs.values()))], args, kwargs)  # type: ignore[no-any-return]

    def _is_trace_failure(self, error: Exception) -> bool:
        return _may_need_python(error)

    def _try(
        self,
        attempt: Callable[[Recorder], Any],
        callbacks: Sequence[object],
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        operands: Sequence[object] = (),
    ) -> Any:
        failures = self._failures
        debugging = context.running_plain() or context.is_disabled()
        if not debugging and failures.recall(args, kwargs):
            try:
                return self._fall_back(args, kwargs)
            except _REFUSALS:
                # The key leaves data out, so the primitive may yet work where Python cannot.
                if context.at_top_level():
                    raise
        elif not debugging:
            failures.monitor.report(events.Miss(Reason.NEW_CALLBACKS()))
        with cleanup.Recovery(), events.held_back():
            recorder = recorder_for(self.__wrapped__, callbacks, operands)
            try:
                with cleanup.Cleanup(_roll_back, recorder) as unfinished:
                    result = attempt(recorder)
                    unfinished.cancel()
            except Exception as error:
                if not self._is_trace_failure(error):
                    raise
                (failure := TraceFailure(error)).release()
            else:
                with monitoring.paused():
                    recorder.journal.clear_poisoned_caches()
                return result
        if debugging:
            return self.fallback(*args, **kwargs)
        failures.monitor.report(events.FailedTrace(type(failure.error).__name__))
        key = failures.key(args, kwargs)
        try:
            result = self._fall_back(args, kwargs)
        except _REFUSALS as error:
            error.args = (
                f"{failures.name} cannot be compiled, and cannot run in Python either, since an "
                f"outer jit or vmap traces a value that Python needs. It cannot be compiled "
                f"because of {failure.cause}\nMake the callbacks traceable, or use "
                f"specjit.specialize for the outer function. In Python: {error}",
            )
            raise
        failures.add(key, failure)
        return result

    def _fall_back(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        result = self.fallback(*args, **kwargs)
        self._failures.monitor.counters.add(fallbacks=1)
        return result


class ControlFlow(LaxWrapper[P, R]):
    """A `jax.lax` primitive. Outside jit, its program is kept for callbacks with the same code."""

    __slots__ = ("_primitive",)

    def __init__(
        self, wrapped: Callable[P, R], fallback: Callable[..., Any], static: Sequence[str]
    ) -> None:
        super().__init__(wrapped, fallback)
        self._primitive = Primitive(wrapped, static, self._failures.monitor)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"specjit.lax:{self.__wrapped__.__name__}",)

    def _is_trace_failure(self, error: Exception) -> bool:
        return isinstance(error, _MAYBE_REFUSALS)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        primitive = self._primitive
        may_reuse = COMPILING.is_on() and context.at_top_level() and not context.running_plain()
        # An outer trace has to see what the callbacks read.
        call = primitive.call_of(args, kwargs) if may_reuse and not recorders.active() else None
        if call and (found := primitive.find(call)):
            if found.programs:
                return found.programs[0].run(call)  # type: ignore[no-any-return]
            with cleanup.Recovery(), context.afresh(found.occasion):
                return super().__call__(*args, **kwargs)
        if call is None or context.is_disabled():
            return super().__call__(*args, **kwargs)
        attempt = functools.partial(primitive.build_and_run, call)
        return self._try(attempt, call.statics, args, kwargs, call.dynamics)  # type: ignore[no-any-return]


def lax_wrapper(wrapped: Callable[P, R]) -> Callable[[Callable[..., Any]], LaxWrapper[P, R]]:
    """Decorate a Python function to make it the fallback of `wrapped`."""
    return functools.partial(LaxWrapper, wrapped)
