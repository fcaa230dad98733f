"""Skips the lowering of a trace that has run: an eager operation's, or any that was not skipped."""

import os
import sys
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from specjit._cache.miss import machine_code
from specjit._cache.miss.machine_code import CodeOrigin
from specjit._cache.run import job, output
from specjit._cache.store import code_cache, entries, location, pickling, preloading, tiers
from specjit._cache.store.tiers import LOCAL, Tiers
from specjit._ground.errors import logger
from specjit._ground.jax_api import (
    cluster,
    context,
    persistent_cache,
    serialization,
    stages,
    trace_cache,
)
from specjit._ground.jax_api.jit_calls import FlatTrace
from specjit._ground.objects import libraries
from specjit._ground.objects.fingerprint import digest
from specjit._ground.observe import timeline
from specjit._ground.python import cleanup
from specjit._ground.python.trace_state import current
from specjit._ground.signatures import stored_key

_NO_OBJECTS = pickling.Known((), lambda number: None)


class Built(NamedTuple):
    compiled: Any
    origin: CodeOrigin


_last_key: list[tuple[object, str]] = []


def _process_key() -> str:
    """Once a trace has run, only JAX's settings can still change its program."""
    settings = context.trace_context(), jax.config.values, entries.signer()
    for known, key in _last_key:
        if known == settings:
            return key
    key = digest([*stored_key.describe_jax(settings[0]).items()], settings[2])
    _last_key[:] = [(settings, key)]
    return key


def start_preloading() -> None:
    """Only at a miss, since the program may configure JAX until it first uses a device."""
    if job.is_first_process() and not (preloading.has_started() or cluster.is_job()):
        script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", ""))
        key = digest(script, _process_key(), stored_key.describe_hardware(jax.devices()))
        preloading.start(tiers.at(location.current()), key)


def _entry_name(trace: FlatTrace) -> str | None:
    # A patch may run while JAX lowers, and ranks must all go the same way.
    if cluster.is_job() or not (own := trace.digest()) or libraries.jax_patches():
        return None
    return f"{LOCAL}{digest(own, _process_key())}.sjp"


def _load(store: Tiers, name: str) -> tuple[Built, output.Output] | None:
    started = time.perf_counter()
    try:
        header, payload = store.read(name)
        devices = serialization.devices_with(*header["devices"])
        if header["hardware"] != stored_key.describe_hardware(devices):
            return None
        said, parts = pickling.unpack(payload, _NO_OBJECTS)
        compiled = preloading.load(store, header["code"], parts, devices, local_only=True)
    except Exception:  # Whatever is wrong with an entry, a lowering replaces it.
        return None
    stages.own_constants(compiled)
    timeline.add_load(time.perf_counter() - started, header["seconds"])
    return Built(compiled, CodeOrigin(header["code"], is_loaded=True)), said


def _save(store: Tiers, name: str, built: Built, said: output.Output, seconds: float) -> None:
    devices = serialization.devices_of(built.compiled)
    header = {
        "code": built.origin.name,
        "seconds": seconds + built.origin.seconds,
        "devices": serialization.place_of(devices),
        "hardware": stored_key.describe_hardware(devices),
    }
    packer = pickling.Packer((), {}, lambda source: 0)
    store.write(name, header, packer.pack((said, serialization.parts_of(built.compiled))))


def load_or_build(trace: FlatTrace, compile_lowered: Any, name: str | None = None) -> Built:
    """`compile_lowered` gives an executable and its origin."""
    store, name = tiers.at(location.current()), name or _entry_name(trace)
    if name and (found := _load(store, name)):
        output.replay(found[1])
        return found[0]
    started = time.perf_counter()
    with output.recorded(sys._getframe()) as said:
        lowered = trace.stage().lower()
    seconds, built = time.perf_counter() - started, Built(*compile_lowered(lowered))
    if name and built.origin.name and not (said.problem or store.read_only):
        try:
            _save(store, name, built, tuple(said.events), seconds)
        except Exception as error:
            logger.debug("A lowering is not stored.", exc_info=error)
    return built


def _slot(jaxpr: object, key: Hashable) -> list[Any]:
    return []


_slots = trace_cache.weak_cache(_slot)


def find(trace: FlatTrace) -> Any:
    """A `jax.stages.Compiled`, or None if JAX is to go on by itself."""
    if current.recorders or not (code_cache.place() and persistent_cache.is_left_to_us()):
        return None
    try:
        if not (slot := _slots(trace.jaxpr, trace.key())):
            with cleanup.Recovery():
                start_preloading()
                slot.append((name := _entry_name(trace)) and _build_locally(trace, name))
        return slot[0]
    except Warning:
        raise
    except Exception as error:  # JAX raises it again, in its own words.
        logger.debug("A trace is lowered as usual.", exc_info=error)
        return None


def _build_locally(trace: FlatTrace, name: str) -> Any:
    """There are hundreds of these, each quicker to compile than to fetch from an object store."""
    store = tiers.at(location.current())

    def compile_lowered(lowered: Any) -> tuple[Any, CodeOrigin]:
        return machine_code.compile_or_load(store, lowered, trace.name, folder=LOCAL)

    return load_or_build(trace, compile_lowered, name).compiled
