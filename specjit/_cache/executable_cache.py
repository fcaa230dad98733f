"""The stored programs of one signature: finds those that are still right, and adds new ones."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._cache import entries, location, pickling
from specjit._cache.byte_store import DirectoryStore
from specjit._errors import SpecjitError, UnkeyableError
from specjit._jax import serialization
from specjit._keys import environment, libraries
from specjit._keys.fingerprint import Strict, digest
from specjit._keys.signature import Call

_ENTRIES_COMPARED = 8


class NotStorableError(SpecjitError):
    """Says what keeps a program from being stored."""


class Stored(NamedTuple):
    spec: Any
    compiled: Any
    program_digest: str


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


class ExecutableCache:
    """Raises NotStorableError if the call has no strict key, or OSError for a bad directory."""

    def __init__(self, name: str, function: Any, call: Call, options: Any) -> None:
        self._store = DirectoryStore.for_executables(location.directory())
        self._name = name
        self._take_fingerprint = functools.partial(Strict, function, call, options)
        self.walk = self._fingerprint()
        try:
            process = environment.describe_process(call)
        except (AttributeError, TypeError, jax.errors.JaxRuntimeError) as error:
            raise NotStorableError(f"the devices cannot be identified ({error})") from None
        self._parts = {**self.walk.parts, **process, "specjit": _own_source()}
        self.key = digest(sorted(self._parts.items()))
        self._function_prefix = digest(name)[:16]
        self._prefix = f"{self._function_prefix}-{self.key}-"
        self._rejection: str | None = None

    def _fingerprint(self) -> Strict:
        try:
            return self._take_fingerprint()
        except UnkeyableError as error:
            raise NotStorableError(str(error)) from None
        except Exception as error:  # Users' objects can raise anything, and must not stop a call.
            raise NotStorableError(f"fingerprinting it raised {error!r}") from None

    def load(self, wanted: Callable[[Any], bool]) -> list[Stored]:
        """The entries that are still right, among those whose variant is `wanted`."""
        found = []
        for name, _, _ in entries.find(self._store, self._prefix):
            try:
                header, payload = entries.decode(self._store.read(name))
                if header["key"] != self.key or not wanted(header["variant"]):
                    continue
                if change := self._change_since(header):
                    self._rejection = change
                    continue
                spec, parts = pickling.unpack(payload, self.walk.objects)
                found.append(Stored(spec, serialization.deserialize(parts), header["program"]))
            except Exception as error:  # Whatever is wrong with an entry, a compile replaces it.
                self._rejection = f"the stored entry could not be used: {error}"
                continue
            self._store.touch(name)
        return found

    def _change_since(self, header: entries.Header) -> str | None:
        now = environment.variable_digests(header["variables"])
        for name, expected in header["variables"].items():
            if now[name] != expected:
                return f"the environment variable {name} changed"
        return libraries.first_change(header["bindings"], header["files"])

    def why_missed(self) -> str:
        if self._rejection:
            return self._rejection
        candidates = []
        for name, _, _ in entries.find(self._store, self._function_prefix)[:_ENTRIES_COMPARED]:
            with contextlib.suppress(OSError):
                header = entries.read_header(self._store, name)
                candidates.append(self._changed_parts(header["parts"]))
        if not candidates:
            return "nothing was stored for this function"
        if not (changed := min(candidates, key=len)):
            return "this path or these literal values were not stored"
        more = f" and {len(changed) - 4} more" if len(changed) > 4 else ""
        return f"{', '.join(changed[:4])}{more} changed"

    def _changed_parts(self, stored: dict[str, str]) -> list[str]:
        changed = [n for n in {**self._parts, **stored} if stored.get(n) != self._parts.get(n)]
        # A part on one side alone mostly follows from a change to what refers to it.
        return [name for name in changed if name in stored and name in self._parts] or changed

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return entries.lock(self._store, self.key)

    def require_unchanged(self) -> None:
        """Check that a trace has changed nothing that the key covers."""
        before, after = self.walk.settled, self._fingerprint().settled
        if changed := [name for name in before if before[name] != after.get(name)]:
            raise NotStorableError(f"the trace changed {changed[0]}")

    def save(
        self,
        variant: Any,
        spec: Any,
        lowered: Any,
        compiled: Any,
        library_code: Iterable[tuple[CodeType, dict[str, Any]]],
        variables_read: Iterable[str],
    ) -> None:
        """`variant` is plain data that tells the programs of one signature apart."""
        try:
            bindings, files = libraries.survey(library_code)
            known = self.walk.objects
            payload = pickling.pack((spec, serialization.serialize(compiled)), known)
            if pickling.unpack(pickling.pack(spec, known), known) != spec:
                raise ValueError("the structure of its result would not come back the same")
            program = program_digest(lowered)
        except Exception as error:  # Pickling runs users' code, which can raise anything.
            raise NotStorableError(f"{error}") from None
        variables = environment.variable_digests(variables_read)
        header = {
            "function": self._name,
            "key": self.key,
            "variant": variant,
            "created": time.time(),
            "jax": jax.__version__,
            "program": program,
            "parts": self._parts,
            "variables": variables,
            "bindings": bindings,
            "files": files,
        }
        name = f"{self._prefix}{digest(variant, variables)[:16]}.sjx"
        entries.write(self._store, name, header, payload)
