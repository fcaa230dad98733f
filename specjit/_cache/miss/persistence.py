"""The steps of a miss that use the store: load before the trace, and save after the compile."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jax.stages import Lowered

from specjit._cache.miss import agreement, machine_code
from specjit._cache.miss.machine_code import CodeOrigin
from specjit._cache.store import code_cache, location, tiers
from specjit._cache.store.executable_cache import Digests, ExecutableCache, NotStorableError, Stored
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import cluster, serialization
from specjit._ground.observe import ban, events
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call


class Storage(NamedTuple):
    """What the executable cache did for a program."""

    note: str = ""
    """For `explain`."""
    key: str = ""
    """A digest of its manifest, if that is stored."""
    is_loaded: bool = False


class Compiled(NamedTuple):
    spec: Any
    reading: Reading
    lowered: Any
    executable: Any
    origin: CodeOrigin
    seconds: float
    """What the trace and the lowering took."""


class ProgramStore:
    """Has nothing and keeps nothing, as for a function without `persist`."""

    def has_local_entries(self) -> bool:
        return False

    def load(self, held: Collection[object], locks: contextlib.ExitStack) -> list[Stored]:
        """The programs that are not `held`. If there are none, it may take a lock in `locks`."""
        return []

    def changed_arrays(self) -> Collection[Source]:
        """The paths at which other runs have found other arrays."""
        return ()

    def why_missed(self) -> str:
        return ""

    def digests_of(self, reading: Reading) -> Digests | Cause | None:
        """Or why the trace cannot be skipped."""
        return None

    def has_lost(self, origin: CodeOrigin) -> bool:
        """Whether stored code has been evicted or damaged. Only a compile can store it again."""
        return False

    def compile(self, lowered: Lowered) -> tuple[Any, CodeOrigin]:
        return machine_code.compile_here(lowered), CodeOrigin()

    def save(self, compiled: Compiled, digests: Digests | Cause | None) -> Storage:
        """Lets later processes skip the trace."""
        return Storage()


class PersistentStore(ProgramStore):
    """`ranks` make this call together. With no `ballot`, the others may not be asking."""

    may_copy = False
    """Whether a result may hold copies of the objects that the trace made, which are not equal."""

    def __init__(
        self,
        name: str,
        options: object,
        call: Call,
        report: Callable[[events.Occurrence], None],
        ranks: Sequence[int] = (),
        ballot: str | None = None,
    ) -> None:
        self._name, self._call, self._report = name, call, report
        self._ranks, self._ballot = ranks, ballot
        self._tiers = tiers.at(location.current())
        self._cache: ExecutableCache | None = None
        self._refusal: Cause | None = None
        """Why the signature has no key, or why programs that were found are not used."""
        try:
            self._cache = ExecutableCache(self._tiers, name, call, options)
        except NotStorableError as error:
            self._refusal = error.args[0]

    def has_local_entries(self) -> bool:
        return bool(self._cache and self._tiers.local_index(self._cache.key).rows)

    def load(self, held: Collection[object], locks: contextlib.ExitStack) -> list[Stored]:
        wanted = functools.partial(self._is_wanted, held=held)
        stored = self._usable(self._cache.load(wanted), held) if self._cache else []
        # Of the processes that start cold together, one compiles and the rest load.
        waits = self._cache and not stored and self._may_lock()
        if waits and self._cache and locks.enter_context(self._tiers.lock(self._cache.key)):
            stored = self._usable(self._cache.load(wanted, local_only=True), held)
        return self._held_by_all(stored) if self._ranks else stored

    def _variant(self, spec: Any) -> object:
        """Plain data that tells the programs of one signature apart."""
        return ()

    def _is_wanted(self, variant: Any, held: Collection[object]) -> bool:
        return True

    def _usable(self, found: list[Stored], held: Collection[object]) -> list[Stored]:
        return found

    def _label(self, spec: Any) -> str:
        """What the ranks vote on."""
        return "program"

    def _may_lock(self) -> bool:
        # A rank that held a lock could be waiting, in a collective, for one that wants it.
        return not (ban.is_on() or cluster.is_job())

    def _held_by_all(self, stored: list[Stored]) -> list[Stored]:
        labels = {self._label(each.spec): each for each in stored}
        if labels and not any(_ranks_of(each.compiled) for each in labels.values()):
            common = set(labels)
        elif self._ballot:
            common = agreement.held_by_all(self._ballot, self._ranks, labels)
        else:
            common = set()
        if labels and not common:
            self._refusal = Reason.RANKS_DIFFER()
        agreement.settled.update(labels[label].code for label in common)
        return [each for label, each in labels.items() if label in common]

    def changed_arrays(self) -> Collection[Source]:
        # A rank that knew more than the others would make another program.
        return self._cache.reader.changed_arrays if self._cache and not self._ranks else ()

    def why_missed(self) -> str:
        return self._refusal or str(self._cache and self._cache.why_missed)

    def digests_of(self, reading: Reading) -> Digests | Cause | None:
        if self._cache is None or self._tiers.read_only:
            return self._refusal
        return self._cache.digests_of(reading, self._call.roots)

    def has_lost(self, origin: CodeOrigin) -> bool:
        is_stored = origin.name and not self._tiers.read_only
        return bool(is_stored and not code_cache.is_there(self._tiers, origin.name))

    def compile(self, lowered: Lowered) -> tuple[Any, CodeOrigin]:
        return machine_code.compile_or_load(self._tiers, lowered, self._name, self._call)

    def save(self, compiled: Compiled, digests: Digests | Cause | None) -> Storage:
        spec, _, lowered, executable, origin, seconds = compiled
        cache, started = self._cache, time.perf_counter()
        missed = origin.after_miss(self.why_missed())
        if self._tiers.read_only:
            return Storage(f"{missed}; the cache is read-only")
        if not origin.name:
            if origin.problem:
                self._report(events.Complaint(Reason.NO_MACHINE_CODE(problem=origin.problem)))
            return Storage(f"not stored: {origin.problem or self._tiers.problem}")
        if isinstance(digests, Cause):
            return self._always_traced(digests, compiled)
        assert cache and digests
        if _ranks_of(executable) not in ((), self._ranks):  # A rank without it could not vote.
            return _only_machine_code(Reason.HIDDEN_RANKS(), origin)
        try:
            stages, seconds = (lowered, executable), seconds + origin.seconds
            key = cache.save(
                self._variant(spec), spec, stages, origin.name, digests, seconds, self.may_copy
            )
        except NotStorableError as error:
            return self._always_traced(error.args[0], compiled)
        if not key:
            return Storage(f"{missed}; not stored: {self._tiers.problem}")
        if cache.stores_in_vain():
            self._report(events.Complaint(Reason.STORED_IN_VAIN(change=cache.why_missed)))
        self._report(events.Store(missed, seconds=time.perf_counter() - started))
        return Storage(f"stored for later runs; {missed}", key)

    def _always_traced(self, why: Cause, compiled: Compiled) -> Storage:
        text = f"is traced in every process, and only its machine code is stored: {why}"
        self._report(events.Complaint(why.reworded(text)))
        if self._cache and self._cache.has_rejected():
            why = why.reworded(f"{why}; {compiled.origin.after_miss(self.why_missed())}")
        return _only_machine_code(why, compiled.origin)


def _ranks_of(executable: Any) -> tuple[int, ...]:
    return cluster.ranks_of(serialization.devices_of(executable))


def _only_machine_code(why: str, origin: CodeOrigin) -> Storage:
    what = "its machine code was loaded" if origin.is_loaded else "only its machine code is stored"
    return Storage(f"{what}; its trace is not stored: {why}")
