"""The steps of a miss that use the executable cache: load before the trace, and save after."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from specjit._cache import location
from specjit._cache.executable_cache import (
    ExecutableCache,
    NotStorableError,
    Stored,
    program_digest,
)
from specjit._compile.lowering import lower
from specjit._compile.program import Storage
from specjit._compile.variants import Variant, hint_of, literal_values, variant_of
from specjit._errors import SpecjitError
from specjit._keys.fingerprint import digest
from specjit._keys.signature import Call
from specjit._observe import events
from specjit._observe.monitor import Monitor
from specjit._tracing.audit import Audit
from specjit._tracing.checkpoint import library_closures_kept
from specjit._tracing.failure import TraceFailure
from specjit._tracing.trace import JitTarget, Trace
from specjit._tracing.trials import TraceHint


class Lookup(NamedTuple):
    """What the cache had for a call. Without `cache`, nothing will be stored."""

    cache: ExecutableCache | None = None
    stored: Collection[Stored] = ()
    note: str = ""


@contextlib.contextmanager
def look_up(
    name: str, keyed: tuple[Any, Any], call: Call, held: Collection[Variant], monitor: Monitor
) -> Iterator[Lookup]:
    """Load the programs that are not `held`. If there are none, hold the lock for the block.

    So of the processes that start cold together, one compiles and the rest load.
    """

    def wanted(variant: list[Any]) -> bool:
        literals, decisions, values = variant
        is_new = (tuple(literals), tuple(decisions)) not in held
        return is_new and values == digest(literal_values(call, literals))

    with contextlib.ExitStack() as locked:
        try:
            cache = ExecutableCache(name, keyed[0], call, keyed[1])
            if not (stored := cache.load(wanted)):
                locked.enter_context(cache.lock())
                stored = cache.load(wanted)
            lookup = Lookup(cache, stored, "" if stored else f"not loaded: {cache.why_missed()}")
        except (NotStorableError, OSError) as error:
            lookup = Lookup(note=_not_stored(error, monitor))
        yield lookup


def _not_stored(error: Exception, monitor: Monitor) -> str:
    if not isinstance(error, OSError):
        monitor.report(events.NotStored(str(error)))
        return f"not stored: {error}"
    directory = location.directory()
    why = f"cannot use {directory}: {location.cause(error)}"
    location.warn_once(directory, f"Executables are not stored: {why}.")
    return f"not stored: {why}"


@contextlib.contextmanager
def auditing(lookup: Lookup) -> Iterator[Audit]:
    audit = Audit()
    if lookup.cache is None:
        yield audit
    else:
        with library_closures_kept(lookup.cache.walk), audit.running():
            yield audit


def after_audit(lookup: Lookup, audit: Audit, monitor: Monitor) -> Lookup:
    """Give up the cache unless its key accounts for all that the trace did."""
    try:
        if lookup.cache is not None:
            if objection := audit.objection(lookup.cache.walk):
                raise NotStorableError(objection)
            lookup.cache.require_unchanged()
    except NotStorableError as error:
        return Lookup(note=f"{_not_stored(error, monitor)}; {lookup.note}")
    return lookup


def save(
    lookup: Lookup,
    audit: Audit,
    trace: Trace,
    call: Call,
    stages: tuple[Any, Any],
    monitor: Monitor,
) -> Storage:
    """`stages` are the lowered program and its executable."""
    if lookup.cache is None:
        return Storage(lookup.note)
    spec, started = trace.spec, time.perf_counter()
    variant = *variant_of(spec), digest(literal_values(call, spec.literals))
    try:
        lookup.cache.save(variant, spec, *stages, audit.library_code.values(), audit.variables)
    except (NotStorableError, OSError) as error:
        return Storage(_not_stored(error, monitor))
    monitor.report(events.Store(lookup.note, seconds=time.perf_counter() - started))
    return Storage(f"stored; {lookup.note}", lookup.cache.key)


def verify(
    lookup: Lookup, target: JitTarget, call: Call, trace_with: Callable[[TraceHint], Trace]
) -> None:
    """Trace anyway, and compare with the stored program for the path that this call takes."""
    stale = SpecjitError(
        f"SPECJIT_VERIFY: the stored program for {target.name} differs from a fresh trace, so it "
        "depends on something that specjit cannot see. Pass that as an argument or drop "
        "persist=True, then run `specjit clear`."
    )
    for hint in {hint_of(entry.spec) for entry in lookup.stored}:
        try:
            with auditing(lookup):
                trace = trace_with(hint)
        except TraceFailure:
            if hint.guarded:  # This call may take a path that raises.
                continue
            raise stale from None
        fresh = program_digest(lower(target, trace, call)), trace.spec.outputs
        for entry in lookup.stored:
            variant = variant_of(entry.spec)
            is_for_this_call = variant == variant_of(trace.spec) or not variant[1]
            if is_for_this_call and (entry.program_digest, entry.spec.outputs) != fresh:
                raise stale
