"""The stored programs of one signature: finds those whose facts hold, and adds new ones."""

import contextlib
import functools
import hashlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._cache import entries, location, pickling
from specjit._cache.byte_store import DirectoryStore
from specjit._errors import SpecjitError, UnkeyableError
from specjit._facts import manifest
from specjit._facts.facts import Facts
from specjit._facts.manifest import Mismatch
from specjit._facts.reading import Reading
from specjit._jax import serialization, stages
from specjit._keys import environment, libraries
from specjit._keys.fingerprint import digest
from specjit._keys.signature import Call
from specjit._keys.stored_signature import StoredSignature

_ENTRIES_COMPARED = 8
_UNUSED_BEFORE_WARNING = 3
_SECONDS_TO_WRITE = 0.5
_RUN = uuid.uuid4().hex


class NotStorableError(SpecjitError):
    """Says what keeps a program from being stored."""


class Stored(NamedTuple):
    name: str
    spec: Any
    compiled: Any
    program_digest: str
    facts: Facts


def program_digest(lowered: Any) -> str:
    text, constants = serialization.program_text(lowered)
    summary = hashlib.sha256(text.encode())
    for constant in constants:
        if jax.numpy.issubdtype(constant.dtype, jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        summary.update(np.asarray(constant).tobytes())
    return summary.hexdigest()


@functools.cache
def _own_source() -> str:
    """Entries hold our pickled classes, so any change to specjit makes them miss."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:32]


def _this_process() -> str:
    return digest(_RUN, os.getpid())[:16]


class ExecutableCache:
    """Raises NotStorableError if the signature has no digest, or OSError for a bad directory."""

    def __init__(self, name: str, call: Call, options: Any) -> None:
        self._store = DirectoryStore.for_executables(location.directory())
        libraries.forget_class_labels()
        self._name, self.reader = name, manifest.Reader(call.roots)
        try:
            self.signature = StoredSignature(call, options)
        except UnkeyableError as error:
            raise NotStorableError(str(error)) from None
        except Exception as error:  # Users' objects can raise anything, and must not stop a call.
            raise NotStorableError(f"fingerprinting it raised {error!r}") from None
        try:
            process = environment.describe_process(call)
        except (AttributeError, TypeError, jax.errors.JaxRuntimeError) as error:
            raise NotStorableError(f"the devices cannot be identified ({error})") from None
        self._parts = {**self.signature.parts, **process, "specjit": _own_source()}
        self.key = digest(sorted(self._parts.items()))
        self._function_prefix = digest(name)[:16]
        self._prefix = f"{self._function_prefix}-{self.key}-"
        self._rejections: dict[str, Mismatch] = {}

    def load(self, wanted: Callable[[Any], bool]) -> list[Stored]:
        """For each `wanted` variant, the entry that was used last of those that are still right."""
        found: dict[str, Stored] = {}
        for name, _, _ in entries.find(self._store, self._prefix):
            try:
                header = entries.read_header(self._store, name)
                variant = repr(header["variant"])
                if header["key"] != self.key or variant in found or not wanted(header["variant"]):
                    continue
                if isinstance(facts := self._check(header), Mismatch):
                    self._rejections[name] = facts
                    continue
                found[variant] = self._read(name, header, facts)
            except Exception as error:  # Whatever is wrong with an entry, a compile replaces it.
                why = f"the stored entry could not be used: {error}"
                self._rejections[name] = Mismatch("", why, is_code=True)
                continue
            self._store.touch(name)
        return list(found.values())

    def _check(self, header: entries.Header) -> Facts | Mismatch:
        if isinstance(facts := self.reader.check(header["manifest"]), Mismatch):
            return facts
        change = libraries.first_change(header["bindings"], header["files"], header["packages"])
        return Mismatch("", change, is_code=True) if change else facts

    def _read(self, name: str, unchecked: entries.Header, facts: Facts) -> Stored:
        header, payload = entries.decode(self._store.read(name))
        if header != unchecked:
            raise entries.DamagedEntryError("it was replaced meanwhile")
        sources = self.reader.sources(header["manifest"])
        known = pickling.Known(self.signature.objects, lambda n: self.reader.value(sources[n]))
        spec, parts = pickling.unpack(payload, known)
        stages.own_constants(compiled := serialization.deserialize(parts))
        return Stored(name, spec, compiled, header["program"], facts)

    def _recent_headers(self) -> list[tuple[entries.Header, float]]:
        found = []
        for name, _, used in entries.find(self._store, self._function_prefix)[:_ENTRIES_COMPARED]:
            with contextlib.suppress(OSError):
                found.append((entries.read_header(self._store, name), used))
        return found

    @functools.cached_property
    def why_missed(self) -> Mismatch:
        if self._rejections:
            return next(iter(self._rejections.values()))
        candidates = [self._changed_parts(header["parts"]) for header, _ in self._recent_headers()]
        if not candidates:
            return Mismatch("", "nothing was stored for this function")
        if not (changed := min(candidates, key=len)):
            return Mismatch("", "this path or these literal values were not stored")
        more = f" and {len(changed) - 4} more" if len(changed) > 4 else ""
        is_code = not {"the function", "specjit"}.isdisjoint(changed)
        return Mismatch(f"{', '.join(changed[:4])}{more}", is_code=is_code)

    def _changed_parts(self, stored: dict[str, str]) -> list[str]:
        changed = [n for n in {**self._parts, **stored} if stored.get(n) != self._parts.get(n)]
        # A part on one side alone mostly follows from a change to what refers to it.
        return [name for name in changed if name in stored and name in self._parts] or changed

    def stores_in_vain(self) -> bool:
        """Whether run after run has stored this function for one cause, and none has loaded it."""
        cause = self.why_missed
        if cause.is_code or not cause.path:
            return False
        recent = self._recent_headers()
        if any(used - header["created"] > _SECONDS_TO_WRITE for header, used in recent):
            return False
        runs = {header.get("process") for header, _ in recent if header.get("missed") == cause.path}
        everyone = {header.get("process") for header, _ in recent}
        # The first run had nothing to miss.
        return min(len(runs) + 1, len(everyone)) >= _UNUSED_BEFORE_WARNING

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return entries.lock(self._store, self.key)

    def objection(self, reading: Reading) -> str | None:
        """Why the facts do not account for a trace, if they do not."""
        if reading.problems:
            return reading.problems[0]
        strays = [code for code in reading.strays if code not in self.signature.codes]
        try:
            covered = set(manifest.covered_code(reading)) if strays else set()
        except UnkeyableError:
            covered = set()
        if names := [code.co_qualname for code in strays if id(code) not in covered]:
            return (
                f"the trace ran {min(names)}, which the function and its arguments do not lead to"
            )
        return None

    def save(self, variant: Any, spec: Any, lowered: Any, compiled: Any, reading: Reading) -> str:
        """`variant` is plain data that tells the programs of one signature apart."""
        try:
            bindings, files = libraries.survey(reading.trail.library_code.values())
            facts = manifest.write(reading, paths := manifest.Paths())
            packer = pickling.Packer(self.signature.objects, reading.places, paths.number)
            payload = packer.pack((spec, serialization.serialize(compiled)))
            if not packer.survives(spec):
                raise ValueError("the structure of its result would not come back the same")
            program = program_digest(lowered)
        except Exception as error:  # Pickling runs users' code, which can raise anything.
            raise NotStorableError(f"{error}") from None
        sources = list(dict.fromkeys(source for source, _ in reading.facts.table))
        header = {
            "function": self._name,
            "key": self.key,
            "variant": variant,
            "jax": jax.__version__,
            "program": program,
            "parts": self._parts,
            "manifest": facts,
            "reads": [
                *dict.fromkeys(str(s) for s in sources if s.step not in ("group", "variable"))
            ],
            "variables": [source.key for source in sources if source.step == "variable"],
            "bindings": bindings,
            "files": files,
            "packages": libraries.imported_packages(),
            "process": _this_process(),
            "missed": self.why_missed.path,
            "created": time.time(),
        }
        name = f"{self._prefix}{digest(variant, facts)[:16]}.sjx"
        entries.write(self._store, name, header, payload)
        return name
