"""The first level: finds the stored programs of a signature whose facts hold, and adds new ones."""

import functools
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Lowered

from specjit._cache.store import entries, pickling, preloading
from specjit._cache.store.index import Index, Row
from specjit._cache.store.tiers import Tiers
from specjit._ground.errors import OptionError, SpecjitError, UnkeyableError
from specjit._ground.facts import manifest
from specjit._ground.facts.facts import Facts
from specjit._ground.facts.manifest import Mismatch
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sources import Roots
from specjit._ground.jax_api import serialization, stages
from specjit._ground.objects import libraries
from specjit._ground.objects.fingerprint import digest
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures import stored_key
from specjit._ground.signatures.signature import Call
from specjit._ground.signatures.stored_key import StoredSignature

_UNLISTED = "group", "variable", "bindings", "lowerings"


class NotStorableError(SpecjitError):
    """Its argument is the `Cause`."""


class Stored(NamedTuple):
    key: str
    spec: Any
    compiled: Any
    program_digest: str
    facts: Facts
    code: str
    seconds: float
    """How long it took to build."""


class Digests(NamedTuple):
    """What a trace read, taken before the compile, during which other threads can change it."""

    reading: Reading
    facts: manifest.Manifest
    paths: manifest.Paths
    files: libraries.Files


def program_digest(lowered: Lowered) -> str:
    text, constants = serialization.program_text(lowered)
    summary = hashlib.sha256(text.encode())
    for constant in constants:
        if jax.numpy.issubdtype(constant.dtype, jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        summary.update(np.asarray(constant).tobytes())
    return summary.hexdigest()


class ExecutableCache:
    """Raises NotStorableError if the signature has no digest."""

    def __init__(self, tiers: Tiers, name: str, call: Call, options: object) -> None:
        libraries.forget_class_labels()
        self._tiers, self._name, self.reader = tiers, name, manifest.Reader(call.roots)
        try:
            self.signature = StoredSignature(call, options)
        except Exception as error:  # Users' objects can raise anything, and must not stop a call.
            is_ours = isinstance(error, UnkeyableError)
            problem = str(error) if is_ours else f"fingerprinting it raised {error!r}"
            raise NotStorableError(Reason.NO_FINGERPRINT(problem=problem)) from None
        try:
            process = stored_key.describe_process(call.signature.context)
        except UnkeyableError as error:
            raise NotStorableError(Reason.NO_PROCESS_KEY(problem=error)) from None
        except (AttributeError, TypeError, jax.errors.JaxRuntimeError) as error:
            problem = f"the devices cannot be identified ({error})"
            raise NotStorableError(Reason.NO_PROCESS_KEY(problem=problem)) from None
        parts = {**self.signature.parts, **process}
        parts["what the program has patched into JAX"] = digest(libraries.jax_patches())
        self._parts = parts
        self.key = digest(name, sorted(parts.items()), entries.signer())
        self._history = _MissHistory(tiers, name, parts)
        self._rejections: dict[Any, Mismatch] = {}
        self.known_objection: Cause | None = None
        """Why an earlier run, with the same facts, could not store its trace."""

    def load(self, wanted: Callable[[Any], bool], local_only: bool = False) -> list[Stored]:
        """For each `wanted` variant, the newest program of those that are still right."""
        found = self._load_from(self._tiers.local_index(self.key), wanted, True, local_only)
        if found or local_only:
            return found
        return self._load_from(self._tiers.shared_index(self.key), wanted, False, False)

    def _load_from(
        self, index: Index, wanted: Callable[[Any], bool], is_local: bool, local_only: bool
    ) -> list[Stored]:
        found: dict[str, tuple[Row, Stored]] = {}
        if index.problem:
            self._reject(None, index.problem)
        for row in (row for row in index.rows if row not in self._rejections):
            try:
                if "objection" in (header := row.unpack()):
                    if not self.known_objection:
                        self._consider_objection(header)
                    continue
                if (variant := repr(header["variant"])) in found or not wanted(header["variant"]):
                    continue
                if isinstance(facts := self._check(header), Mismatch):
                    self._rejections[row] = facts
                    continue
                found[variant] = row, self._read(header, facts, local_only)
            except (OptionError, Warning):
                raise
            except Exception as error:  # Whatever is wrong with an entry, a compile replaces it.
                self._reject(row, error)
        if found:
            self._tiers.note_used(self.key, index, [row for row, _ in found.values()], is_local)
        return [stored for _, stored in found.values()]

    def _consider_objection(self, header: entries.Header) -> None:
        if not isinstance(self.reader.check(header["manifest"]), Mismatch):
            self.known_objection = Reason.KNOWN_OBJECTION(why=header["objection"])
            self.known_objection.cure = header["cure"]

    def _reject(self, row: Row | None, problem: object) -> None:
        self._rejections[row] = Mismatch("", Reason.ENTRY_UNUSABLE(problem=problem), is_code=True)

    def _check(self, header: entries.Header) -> Facts | Mismatch:
        devices = serialization.devices_with(*header["devices"])
        if header["hardware"] != stored_key.describe_hardware(devices):
            return Mismatch("the hardware")
        if isinstance(facts := self.reader.check(header["manifest"]), Mismatch):
            return facts
        change = libraries.first_change(header["files"], header["packages"])
        return Mismatch("", change, is_code=True) if change else facts

    def _read(self, header: entries.Header, facts: Facts, local_only: bool) -> Stored:
        payload = self._tiers.read(header["payload"], local_only)
        sources = self.reader.sources(header["manifest"])
        known = pickling.Known(self.signature.objects, lambda n: self.reader.value(sources[n]))
        spec, parts = pickling.unpack(payload.payload, known)
        devices = serialization.devices_with(*header["devices"])
        compiled = preloading.load(self._tiers, header["code"], parts, devices, local_only)
        stages.own_constants(compiled)
        key, program, name, seconds = (header[n] for n in ("key", "program", "code", "seconds"))
        return Stored(key, spec, compiled, program, facts, name, seconds)

    @functools.cached_property
    def why_missed(self) -> Mismatch:
        # What this run has stored is for other calls, and hides what changed since the last.
        rows = sorted(self._rejections, key=lambda row: bool(row) and row.created > _STARTED)
        return self._rejections[rows[0]] if rows else self._history.nearest_change

    def has_rejected(self) -> bool:
        return bool(self._rejections)

    def has_run_before(self) -> bool:
        """Whether another process has stored this function, with any signature."""
        return self.has_rejected() or self._history.has_other_runs()

    def stores_in_vain(self) -> bool:
        return self._history.is_in_vain(self.why_missed)

    def digests_of(self, reading: Reading, roots: Roots) -> Digests | Cause:
        """Or why the facts do not account for the trace."""
        if reading.problems:
            return reading.problems[0]
        if names := [
            c.co_qualname for c in reading.unreachable_code if c not in self.signature.codes
        ]:
            return Reason.STRAY_CODE(function=min(names))
        try:
            facts = manifest.write(reading, paths := manifest.Paths())
            files = libraries.files_of(each for _, each in reading.coverage.library_code.values())
        except Exception as error:  # Users' objects can raise anything.
            problem = str(error) or f"fingerprinting it raised {error!r}"
            return Reason.NO_FINGERPRINT(problem=problem)
        if not reading.facts.hold(roots):
            changed = next(reading.facts.failures(roots), None)
            return Reason.CHANGED_AFTER_READ(what=changed.source if changed else "what it read")
        return Digests(reading, facts, paths, files)

    def save(
        self,
        variant: object,
        spec: object,
        stages: Sequence[Any],
        code: str,
        digests: Digests,
        seconds: float,
        may_copy: bool,
    ) -> str:
        """Add a manifest for the machine code named `code`. Returns its key if that worked.

        `variant` is plain data that tells the programs of one signature apart, and `stages` are
        the lowered and the compiled program.
        """
        lowered, compiled = stages
        reading, facts, paths, files = digests
        try:
            packer = pickling.Packer(self.signature.objects, reading.places, paths.number)
            payload = packer.pack((spec, serialization.parts_of(compiled)))
            if not packer.survives(spec, may_copy):
                raise ValueError("the structure of its result would not come back the same")
            program = program_digest(lowered)
        except Exception as error:  # Pickling runs users' code, which can raise anything.
            problem = str(error) or f"pickling it raised {error!r}"
            raise NotStorableError(Reason.NOT_PICKLABLE(problem=problem)) from None
        sources = list(dict.fromkeys(source for source, _ in reading.facts.table))
        devices = serialization.devices_of(compiled)
        key, packages = digest(self.key, variant, facts, code), libraries.imported_packages()
        payload_name = f"payloads/{digest(key, hashlib.sha256(payload).hexdigest())}.sjp"
        header = {
            "key": key,
            "variant": variant,
            "code": code,
            "payload": payload_name,
            "payload_size": len(payload),
            "seconds": seconds,
            "program": program,
            "devices": serialization.place_of(devices),
            "hardware": stored_key.describe_hardware(devices),
            "manifest": facts,
            "reads": [
                *self._parts,
                *dict.fromkeys(str(s) for s in sources if s.step not in _UNLISTED),
            ],
            "variables": [source.key for source in sources if source.step == "variable"],
            "files": files,
            "packages": packages,
        }
        cause = self.why_missed
        if not self._tiers.write(payload_name, {}, payload):
            return ""
        # Machines with other packages keep rows of their own, and do not replace each other's.
        row = Row(time.time(), digest(key, packages), entries.pack(header))
        self._tiers.add_row(self.key, row)
        self._history.add(key, payload_name, cause)
        return key

    def save_objection(self, objection: Cause, reading: Reading) -> None:
        """Let later runs know that this trace cannot be skipped, until its facts change."""
        try:
            facts = manifest.write(reading, manifest.Paths())
        except Exception:  # Some have no digest, so it stands until the code changes.
            facts = manifest.write_code(reading)
        _add_objection(self._tiers, self.key, facts, objection)

    def withdrawal(self) -> Callable[[Cause], None]:
        """What saves an objection that stands whatever the facts. It holds no argument."""
        return functools.partial(_add_objection, self._tiers, self.key, {"paths": [], "facts": []})


def _add_objection(tiers: Tiers, key: str, facts: manifest.Manifest, objection: Cause) -> None:
    row = {"objection": str(objection), "cure": objection.cure, "manifest": facts}
    tiers.add_row(key, Row(time.time(), digest(key, row), entries.pack(row)))


_KEPT = 8
_UNUSED_BEFORE_WARNING = 3
_SECONDS_TO_WRITE = 0.5
_RUN, _STARTED = uuid.uuid4().hex, time.time()


def _this_process() -> str:
    return digest(_RUN, os.getpid())[:16]


class _MissHistory:
    """Says why a function was not loaded, from a summary of what was last stored for it."""

    def __init__(self, tiers: Tiers, function: str, parts: dict[str, str]) -> None:
        self._tiers, self._parts = tiers, parts
        self._key = digest("history", function, entries.signer())

    def _local(self) -> list[entries.Header]:
        return [row.unpack() for row in self._tiers.local_index(self._key).rows[:_KEPT]]

    @functools.cached_property
    def nearest_change(self) -> Mismatch:
        recent = self._local() or [row.unpack() for row in self._tiers.shared_index(self._key).rows]
        if (shared := self._tiers.shared) and shared.outage:
            return Mismatch("", shared.outage)
        if not recent:
            with_key = " with this SPECJIT_CACHE_KEY" if entries.signer() else ""
            return Mismatch("", Reason.NOTHING_STORED(detail=with_key))
        if not (changed := min((self._changed_parts(each["parts"]) for each in recent), key=len)):
            return Mismatch("", Reason.PATH_NOT_STORED())
        more = f" and {len(changed) - 4} more" if len(changed) > 4 else ""
        is_code = not {"the function", "specjit"}.isdisjoint(changed)
        return Mismatch(f"{', '.join(changed[:4])}{more}", is_code=is_code)

    def _changed_parts(self, stored: dict[str, str]) -> list[str]:
        changed = [n for n in {**self._parts, **stored} if stored.get(n) != self._parts.get(n)]
        # A part on one side alone mostly follows from a change to what refers to it.
        return [name for name in changed if name in stored and name in self._parts] or changed

    def add(self, row_key: str, payload: str, cause: Mismatch) -> None:
        now = time.time()
        summary = {"parts": self._parts, "process": _this_process(), "missed": cause.path}
        data = entries.pack(summary | {"payload": payload, "created": now})
        self._tiers.add_row(self._key, Row(now, digest(self._key, row_key), data), _KEPT)

    def has_other_runs(self) -> bool:
        return any(each["process"] != _this_process() for each in self._local())

    def is_in_vain(self, cause: Mismatch) -> bool:
        """Whether run after run has stored this function for one cause, and none has loaded it."""
        if cause.is_code or not cause.path:
            return False
        recent, last_used = self._local(), self._tiers.local.last_used
        if any(last_used(each["payload"]) - each["created"] > _SECONDS_TO_WRITE for each in recent):
            return False
        runs = {each["process"] for each in recent if each["missed"] == cause.path}
        everyone = {each["process"] for each in recent}
        # The first run had nothing to miss.
        return min(len(runs) + 1, len(everyone)) >= _UNUSED_BEFORE_WARNING
