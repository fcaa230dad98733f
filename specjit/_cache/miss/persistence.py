"""The steps of a miss that use stored manifests: load before the trace, and save after."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from specjit._cache.miss import agreement
from specjit._cache.miss.lowering import lower
from specjit._cache.miss.machine_code import Origin
from specjit._cache.miss.program import Storage
from specjit._cache.miss.variants import Variant, hint_of, literal_values, variant_of
from specjit._cache.store import location, tiers
from specjit._cache.store.executable_cache import (
    Digests,
    ExecutableCache,
    NotStorableError,
    Stored,
    program_digest,
)
from specjit._cache.store.tiers import Tiers
from specjit._compiler.trace.trace import JitTarget, Trace
from specjit._compiler.trace.trials import TraceHint
from specjit._ground.errors import SpecjitError
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import cluster, serialization
from specjit._ground.objects.fingerprint import digest
from specjit._ground.observe import events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.signatures.signature import Call

_HIDDEN_RANKS = "it spans processes, and neither its arguments nor its options show that"


class Lookup(NamedTuple):
    """What the store had for a call. Without `tiers`, nothing is stored or loaded."""

    tiers: Tiers | None = None
    cache: ExecutableCache | NotStorableError | None = None
    stored: Collection[Stored] = ()
    changing: Collection[Source] = ()
    """The paths at which other runs have found other arrays."""
    ranks: Sequence[int] = ()
    """The processes that make this call together, if it shows that several do."""
    refusal: str = ""
    """Why programs that were stored are not used."""

    def why_missed(self) -> str:
        cache = self.cache
        return self.refusal or str(cache.why_missed if type(cache) is ExecutableCache else cache)


@contextlib.contextmanager
def look_up(
    name: str,
    options: Any,
    call: Call,
    held: Collection[Variant],
    *,
    locks: bool,
    local_only: bool = False,
) -> Iterator[Lookup]:
    """Load the programs that are not `held`. If there are none, hold the lock for the block.

    So of the processes that start cold together, one compiles and the rest load.
    """

    def wanted(variant: list[Any]) -> bool:
        literals, decisions, values = variant
        is_new = (tuple(literals), tuple(decisions)) not in held
        return is_new and values == digest(literal_values(call, literals))

    store = tiers.at(location.current())
    with contextlib.ExitStack() as locked:
        try:
            cache = ExecutableCache(store, name, call, options)
        except NotStorableError as error:
            lookup = Lookup(store, NotStorableError(str(error)))
        else:
            stored = cache.load(wanted, local_only)
            if not stored and locks and locked.enter_context(store.lock(cache.key)):
                stored = cache.load(wanted, local_only=True)
            lifted = {source for entry in stored for source in entry.spec.lifted}
            lookup = Lookup(store, cache, stored, lifted if stored else cache.reader.changed_arrays)
        yield lookup


def agreed(lookup: Lookup, ranks: Sequence[int], ballot: str | None) -> Lookup:
    """Keep the programs that every rank has. With no `ballot`, the others may not be asking."""
    labels = {digest(variant_of(each.spec), each.spec.lifted): each for each in lookup.stored}
    if labels and not any(_ranks_of(each.compiled) for each in labels.values()):
        common = set(labels)
    else:
        common = agreement.held_by_all(ballot, ranks, labels) if ballot else set()
    stored = [each for label, each in labels.items() if label in common]
    agreement.settled.update(each.code for each in stored)
    refusal = "not every rank was known to have it" * bool(labels and not stored)
    lifted = {source for entry in stored for source in entry.spec.lifted}
    return lookup._replace(stored=stored, changing=lifted, ranks=ranks, refusal=refusal)


def _ranks_of(compiled: Any) -> tuple[int, ...]:
    return cluster.ranks_of(serialization.devices_of(compiled))


def digests_of(lookup: Lookup, reading: Reading, call: Call) -> Digests | str:
    """Or why the trace cannot be skipped."""
    if not isinstance(lookup.cache, ExecutableCache):
        return str(lookup.cache)
    is_read_only = lookup.tiers is None or lookup.tiers.read_only
    return "" if is_read_only else lookup.cache.digests_of(reading, call.roots)


def save(
    lookup: Lookup,
    digests: Digests | str,
    trace: Trace,
    call: Call,
    stages: tuple[Any, Any],
    origin: Origin,
    monitor: Monitor,
    seconds: float,
) -> Storage:
    """Let later processes skip the trace, which took `seconds` together with the lowering.

    `stages` are the lowered program and its executable.
    """
    store, cache, spec, started = lookup.tiers, lookup.cache, trace.spec, time.perf_counter()
    if store is None:
        return Storage()
    missed = origin.after_miss(lookup.why_missed())
    if store.read_only:
        return Storage(f"{missed}; the cache is read-only")
    if not origin.name:
        if origin.problem:
            monitor.report(events.NotStored(origin.problem))
        return Storage(f"not stored: {origin.problem or store.problem}")
    try:
        if isinstance(digests, str) or not isinstance(cache, ExecutableCache):
            raise NotStorableError(digests)
        if _ranks_of(stages[1]) not in ((), lookup.ranks):  # A rank without it could not vote.
            return _always_traced(_HIDDEN_RANKS, origin)
        variant = *variant_of(spec), digest(literal_values(call, spec.literals))
        if not (
            key := cache.save(variant, spec, stages, origin.name, digests, seconds + origin.seconds)
        ):
            return Storage(f"{missed}; not stored: {store.problem}")
    except NotStorableError as error:
        monitor.report(events.AlwaysTraced(str(error)))
        has_manifests = isinstance(cache, ExecutableCache) and cache.has_rejected()
        return _always_traced(f"{error}; {missed}" if has_manifests else str(error), origin)
    if cache.stores_in_vain():
        monitor.report(events.StoredInVain(str(cache.why_missed)))
    monitor.report(events.Store(missed, seconds=time.perf_counter() - started))
    return Storage(f"stored; {missed}", key)


def _always_traced(why: str, origin: Origin) -> Storage:
    what = "its machine code was loaded" if origin.is_loaded else "only its machine code is stored"
    return Storage(f"{what}; its trace is not stored: {why}")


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
