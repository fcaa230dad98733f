"""Remembers what each signature needed, past evictions and in the signature file."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cachetools

from specjit._cache.miss.pipeline import Uncompiled
from specjit._cache.store.records import FunctionRecords
from specjit._compiler.trace.strategy import VERSION
from specjit._compiler.trace.trace import Options
from specjit._compiler.trace.variants import TraceHint
from specjit._ground.facts.facts import NO_FACTS, Facts, Subject
from specjit._ground.jax_api import cluster
from specjit._ground.objects.fingerprint import digest
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.portable import portable_call_key
from specjit._ground.signatures.signature import Call, Signature

_REMEMBERED = 4096


class Recalled(NamedTuple):
    way: TraceHint | Uncompiled | None = None
    facts: Facts = NO_FACTS
    is_from_record: bool = False


class DecisionCache:
    def __init__(self, records: FunctionRecords, options: Options) -> None:
        self.records, self._auto, self._fallback = records, options.auto, options.fallback
        self._persist = options.persist
        self._lock = cleanup.short_lock()
        self._known: cachetools.LRUCache[Signature, Recalled] = cachetools.LRUCache(_REMEMBERED)
        self._changing: cachetools.LRUCache[Hashable, tuple[Cause, Sequence[Subject]] | None]
        self._changing = cachetools.LRUCache(_REMEMBERED)

    def clear(self) -> None:
        with self._lock:
            self._known.clear()
            self._changing.clear()

    def record_key(self, call: Call) -> str:
        return digest(portable_call_key(call), self._auto)

    def would_fetch_records(self) -> bool:
        """Whether `recall` would wait for an object store."""
        return self._persist and self.records.has_unread_tier() and not cluster.is_job()

    def recall(self, call: Call, local_only: bool = False) -> Recalled:
        with self._lock:
            known = self._known.get(call.signature)
        if known is not None and known.facts.hold(call.roots):
            return known
        # A rank that knew more than the others would make other traces, and so other collectives.
        if cluster.is_job() or not self.records.has_records(local_only):
            return Recalled()
        if not (record := self.records.find(self.record_key(call))):
            return Recalled()
        if not record.eager:
            hint = TraceHint(record.literals, record.guarded, record.path, record.converts)
            return Recalled(hint if record.path else hint.for_another_path(), is_from_record=True)
        if record.strategies < VERSION or not self._fallback:
            return Recalled()
        eager = Uncompiled(Reason.STORED_RECORD(reason=record.reason), NO_FACTS, record=record)
        return Recalled(eager, is_from_record=True)

    def note_hint(self, call: Call, hint: TraceHint, known: TraceHint | None, facts: Facts) -> None:
        with self._lock:
            self._known[call.signature] = Recalled(hint, facts)
        if hint != known:
            how = hint._replace(path=hint.path or "")._asdict()
            self.records.write(self.record_key(call), eager=False, strategies=VERSION, **how)

    def note_eager(self, signature: Signature, why: Uncompiled, facts: Facts) -> None:
        with self._lock:
            self._known[signature] = Recalled(why._replace(failure=None), facts)

    def record_eager(self, key: str, reason: str, breaks: object) -> None:
        self.records.write(key, eager=True, reason=reason, strategies=VERSION, breaks=breaks)

    def changed_state(self, call: Call) -> tuple[Cause, Sequence[Subject]] | None:
        """What the last call with these statics changed that no program can, and why it cannot."""
        if not self._changing:
            return None
        with self._lock:
            return self._changing.get(call.signature.statics)

    def note_changed_state(self, call: Call, why: Cause, changed: Sequence[Subject]) -> None:
        with self._lock:
            if changed or call.signature.statics in self._changing:
                self._changing[call.signature.statics] = (why, changed) if changed else None
