"""Chooses the way that a new signature runs, and remembers the choice."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
import jax
import numpy as np

from specjit._cache.records import FunctionRecords
from specjit._compile.options import Options
from specjit._errors import FallbackWarning, SpecjitError, logger, warn
from specjit._jax import context
from specjit._keys import kinds
from specjit._keys.fingerprint import digest, portable_call_key
from specjit._keys.signature import WIDE_INT, Call, Literal, Signature
from specjit._observe.stats import Counters
from specjit._strategies.compiled import Compiled
from specjit._strategies.compiler import LOADED, Compiler
from specjit._strategies.eager import Eager, OnTrial
from specjit._strategies.paths import Paths
from specjit._strategies.search import TraceHint
from specjit._strategies.specialization import Specialization
from specjit._tracing import audit as watch
from specjit._tracing.outputs import UncompilableError
from specjit._tracing.trace import CHANGES_LITERALS, JitTarget, TraceFailure

_REMEMBERED = 4096


def _outline(call: Call) -> Hashable:
    """The signature without the values of objects, which stays the same while they change."""
    arrays = tuple(kind for kind in call.signature.leaves if type(kind) is not Literal)
    literals = (v if type(v) in kinds.EXACT else kinds.identity(type(v)) for v in call.literals())
    return call.signature.tree, arrays, call.signature.level, *literals


def needs_values(failure: TraceFailure, call: Call, name: str) -> Exception:
    """The error for a trace that failed when there is no plain call to fall back on."""
    error = failure.error
    unknown = [leaf for leaf in call.leaves if isinstance(leaf, jax.ShapeDtypeStruct)]
    if _is_jax_refusal(error) or any(leaf.shape == () for leaf in unknown):
        cure = " Pass real values in place of ShapeDtypeStructs." * bool(unknown)
        return SpecjitError(f"{name} cannot be compiled ahead.{cure} {failure.explanation()}")
    return error


def _is_jax_refusal(error: Exception) -> bool:
    refusals = jax.errors.JAXTypeError, jax.errors.JAXIndexError, UncompilableError
    return isinstance(error, refusals)


class Builder:
    def __init__(
        self, name: str, function: Callable[..., Any], options: Options, counters: Counters
    ) -> None:
        self.name, self.function, self._options, self._counters = name, function, options, counters
        self.compiler = Compiler(counters, options, (function, options.keyed))
        self.records = FunctionRecords(name, function, options.persist)
        self._lock = threading.Lock()
        # These outlast evictions: the hint or the reason to run eagerly, for each signature.
        self._known: cachetools.LRUCache[Signature, TraceHint | str] = cachetools.LRUCache(
            _REMEMBERED
        )
        self._changing: cachetools.LRUCache[Hashable, bool] = cachetools.LRUCache(_REMEMBERED)

    def forget(self) -> None:
        with self._lock:
            self._known.clear()
            self._changing.clear()

    def describe(self) -> list[str]:
        with self._lock:
            changing = any(self._changing.values())
        return [f"Some calls run eagerly and are not cached: {CHANGES_LITERALS}."] * changing

    def target(self, call: Call) -> JitTarget:
        options, function = self._options, self.function
        if options.generated:
            with jax.core.eval_context():
                function = call.run(function, _abstract_arguments(call))
            if not callable(function):
                raise SpecjitError(
                    f"The factory {self.name} must return the implementation, a function with "
                    f"the same parameters, but it returned a {type(function).__name__}."
                )
        return JitTarget(self.name, function, options.jit_options, options.out_shardings)

    def for_changing_literals(self, call: Call) -> Specialization | None:
        """Once calls like this one change their literals, each new value would trace in vain."""
        if not self._changing or watch.is_auditing():
            return None
        outline = _outline(call)
        with self._lock:
            if not self._changing.get(outline):
                return None

        def confirm(changed: bool) -> None:
            trial.keep = False  # A call that changed nothing may compile next time.
            with self._lock:
                self._changing[outline] = changed

        trial = OnTrial(self.target(call).function, self._counters, CHANGES_LITERALS, confirm)
        return trial

    def build(self, call: Call, why: str) -> Specialization:
        target = self.target(call)
        if call.snapshot().has_tracer:
            inline = Eager(target.function, self._counters, "a literal holds a tracer")
            inline.keep = False
            return inline
        with self._lock:
            known = self._known.get(call.signature)
        from_file = known is None and (known := self._recall(call)) is not None
        if isinstance(known, str):
            self._counters.add(disk_hits=from_file)
            signature, outline, reason = call.signature, _outline(call), known

            def confirm(changed: bool) -> None:
                self._note_eager(signature, outline, reason, changed)
                if from_file:
                    self._warn_eager(reason)

            return OnTrial(target.function, self._counters, known, confirm)
        try:
            programs = self.compiler.programs(target, call, known or TraceHint(), why)
        except TraceFailure as caught:
            failure = caught
        else:
            self._counters.add(disk_hits=from_file or programs[0].note == LOADED)
            spec = programs[0].spec
            if not (spec.literals or spec.guards or spec.host):
                specialization: Specialization = Compiled(programs[0], call)
            else:
                on_hint = self._lesson_taker(call, known)
                fallback = self._options.fallback
                specialization = Paths(target, self.compiler, fallback, on_hint, programs, call)
            specialization.keep = not watch.is_auditing()
            return specialization
        return self._fall_back(target, call, failure, known)

    def _record_key(self, call: Call) -> str:
        return digest(portable_call_key(call), self._options.auto)

    def _recall(self, call: Call) -> TraceHint | str | None:
        if not self.records.has_records():
            return None
        if (record := self.records.find(self._record_key(call))) is None:
            return None
        if not record.eager:
            return TraceHint(record.literals, record.guarded)
        return f"{record.reason} (from a stored record)" if self._options.fallback else None

    def _lesson_taker(self, call: Call, known: TraceHint | None) -> Callable[[TraceHint], None]:
        signature, key = call.signature, self._record_key(call)

        def take(hint: TraceHint) -> None:
            if known is not None:
                literals = tuple(sorted({*known.literals, *hint.literals}))
                hint = TraceHint(literals, known.guarded or hint.guarded)
            with self._lock:
                self._known[signature] = hint.for_another_path()
            if hint != known:
                self.records.write(key, "", eager=False, **hint._asdict())

        return take

    def _note_eager(
        self, signature: Signature, outline: Hashable, reason: str, changed: bool
    ) -> None:
        with self._lock:
            self._known[signature] = reason
            if changed:
                self._changing[outline] = True

    def _fall_back(
        self, target: JitTarget, call: Call, failure: TraceFailure, known: TraceHint | None
    ) -> Specialization:
        if call.abstract:
            has_values = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves)
            if not (has_values and self._options.fallback and _is_jax_refusal(failure.error)):
                raise needs_values(failure, call, self.name)
        if not self._options.fallback:
            raise failure.error
        signature, outline, key = call.signature, _outline(call), self._record_key(call)
        reason, for_file = failure.explanation(), failure.discreet_explanation()

        def confirm(changed: bool) -> None:
            if watch.is_auditing():  # The signature holds a context that never comes again.
                trial.keep = False
                return
            self._note_eager(signature, outline, reason, changed)
            if known is None or not (
                failure.guards or failure.host.guards
            ):  # Else another path is known to compile.
                self.records.write(key, for_file, eager=True)
            self._warn_eager(reason)

        trial = OnTrial(target.function, self._counters, reason, confirm)
        return trial

    def _warn_eager(self, reason: str) -> None:
        logger.info("%s runs eagerly: %s", self.name, reason)
        if not context.is_staging():  # There, it still becomes part of a program.
            warn(f"{self.name} runs eagerly for this signature: {reason}", FallbackWarning)


def _abstract_arguments(call: Call) -> tuple[Any, ...]:
    def abstract(leaf: Any, kind: Any, placement: Any) -> Any:
        if type(kind) is Literal:
            return leaf
        if kind is WIDE_INT:
            return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(np.int64), weak_type=True)
        weak = getattr(kind, "weak_type", False)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=weak, sharding=placement)

    signature = call.signature
    leaves = map(abstract, call.leaves, signature.leaves, signature.placements)
    return signature.tree.unflatten(leaves)  # type: ignore[no-any-return]
