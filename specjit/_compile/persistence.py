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
from specjit._facts.reading import Reading
from specjit._facts.sources import Source
from specjit._keys.fingerprint import digest
from specjit._keys.signature import Call
from specjit._observe import events
from specjit._observe.monitor import Monitor
from specjit._tracing.trace import JitTarget, Trace
from specjit._tracing.trials import TraceHint


class Lookup(NamedTuple):
    """What the cache had for a call. Without `cache`, nothing will be stored."""

    cache: ExecutableCache | None = None
    stored: Collection[Stored] = ()
    note: str = ""
    changing: Collection[Source] = ()
    """The paths at which other runs have found other arrays."""


@contextlib.contextmanager
def look_up(
    name: str, options: Any, call: Call, held: Collection[Variant], monitor: Monitor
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
            cache = ExecutableCache(name, call, options)
            if not (stored := cache.load(wanted)):
                locked.enter_context(cache.lock())
                stored = cache.load(wanted)
            lifted = {source for entry in stored for source in entry.spec.lifted}
            note = "" if stored else f"not loaded: {cache.why_missed}"
            lookup = Lookup(cache, stored, note, lifted if stored else cache.reader.changed_arrays)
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


def after_trace(lookup: Lookup, reading: Reading, monitor: Monitor) -> Lookup:
    """Give up the cache unless the facts account for all that the trace did."""
    if lookup.cache is None or not (objection := lookup.cache.objection(reading)):
        return lookup
    return Lookup(note=f"{_not_stored(NotStorableError(objection), monitor)}; {lookup.note}")


def save(
    lookup: Lookup,
    reading: Reading,
    trace: Trace,
    call: Call,
    stages: tuple[Any, Any],
    monitor: Monitor,
    is_new: bool,
) -> Storage:
    """`stages` are the lowered program and its executable, which may have run unless `is_new`."""
    if lookup.cache is None:
        return Storage(lookup.note)
    spec, started = trace.spec, time.perf_counter()
    variant = *variant_of(spec), digest(literal_values(call, spec.literals))
    try:
        name = lookup.cache.save(variant, spec, *stages, reading)
        if lookup.cache.stores_in_vain():
            monitor.report(events.StoredInVain(str(lookup.cache.why_missed)))
    except (NotStorableError, OSError) as error:
        is_expected = not is_new and isinstance(error, NotStorableError)
        return Storage(f"not stored: {error}" if is_expected else _not_stored(error, monitor))
    monitor.report(events.Store(lookup.note, seconds=time.perf_counter() - started))
    return Storage(f"stored; {lookup.note}", name)


def verify(
    lookup: Lookup,
    target: JitTarget,
    call: Call,
    trace_with: Callable[[TraceHint, Collection[Source]], Trace | None],
) -> None:
    """Trace anyway, and compare with the stored program for the path that this call takes."""
    stale = SpecjitError(
        f"SPECJIT_VERIFY: the stored program for {target.name} differs from a fresh trace, so it "
        "depends on something that specjit cannot see. Pass that as an argument or drop "
        "persist=True, then run `specjit clear`."
    )
    for hint, lifted in {(hint_of(entry.spec), entry.spec.lifted) for entry in lookup.stored}:
        if (trace := trace_with(hint, lifted)) is None:
            if hint.guarded:  # This call may take a path that raises.
                continue
            raise stale
        fresh = program_digest(lower(target, trace, call)), trace.spec.outputs
        for entry in (entry for entry in lookup.stored if entry.spec.lifted == lifted):
            variant = variant_of(entry.spec)
            is_for_this_call = variant == variant_of(trace.spec) or not variant[1]
            if is_for_this_call and (entry.program_digest, entry.spec.outputs) != fresh:
                raise stale
