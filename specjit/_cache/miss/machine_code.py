"""Gets a lowered program's executable: from the store, from the first rank, or from XLA."""

import time
from typing import Any, NamedTuple

import jax
from jax.stages import Lowered

from specjit._cache.miss import agreement
from specjit._cache.store import code_cache, preloading
from specjit._cache.store.tiers import Tiers
from specjit._ground.jax_api import cluster, serialization, stages, xla_compile
from specjit._ground.jax_api.xla_compile import Request
from specjit._ground.observe import timeline
from specjit._ground.signatures.signature import Call


class CodeOrigin(NamedTuple):
    """Where an executable's machine code came from, and went."""

    name: str = ""
    """In the store, if it is there."""
    is_loaded: bool = False
    problem: str = ""
    """Why XLA could not hand it over."""
    seconds: float = 0.0
    """How long the compile took, whenever that was."""

    def after_miss(self, why: object) -> str:
        """For `explain`: what came of a call whose trace could not be skipped."""
        return f"{'traced, and its machine code loaded' if self.is_loaded else 'built anew'}: {why}"


def compile_here(lowered: Lowered) -> Any:
    stages.own_constants(executable := lowered.compile())
    return executable


def compile_or_load(
    tiers: Tiers, lowered: Lowered, function: str, call: Call | None = None, folder: str = ""
) -> tuple[Any, CodeOrigin]:
    """Ranks agree through the `call`, which only a process on its own may leave out."""
    if serialization.partitioners(lowered):  # What they compute is in no key.
        problem = "its custom_partitioning rules run only while XLA compiles"
        return compile_here(lowered), CodeOrigin(problem=problem)
    origin = CodeOrigin(problem="JAX has no key for the program")

    def provide(request: Request) -> Any:
        nonlocal origin
        if request.key is None:
            return request.compile()
        executable, origin = _obtain(tiers, request, lowered, function, call, folder)
        return executable

    stages.own_constants(compiled := xla_compile.compile_with(lowered, provide))
    if origin.name and not serialization.has_callbacks(lowered):
        preloading.expect(tiers, origin.name, serialization.devices_of(compiled))
    return compiled, origin


def _obtain(
    tiers: Tiers, request: Request, lowered: Lowered, function: str, call: Call | None, folder: str
) -> tuple[Any, CodeOrigin]:
    try:
        name = folder + code_cache.name_for(request)
    except jax.errors.JaxRuntimeError as error:
        return request.compile(), CodeOrigin(problem=f"the devices cannot be identified ({error})")
    started = time.perf_counter()
    loaded, sharing = code_cache.load(tiers, name, request), None
    if call and (ranks := cluster.ranks_of(request.devices)) and name not in agreement.settled:
        agreement.settled.add(name)
        ballot = agreement.open_ballot(agreement.topic_of("code", function, call), ranks)
        if not agreement.held_by_all(ballot, ranks, ["code"] if loaded else []):
            loaded, sharing = None, agreement.sharing_for(ballot, ranks, lowered)
    if loaded:
        timeline.add_load(time.perf_counter() - started, loaded[1])
        return loaded[0], CodeOrigin(name, is_loaded=True, seconds=loaded[1])
    started, problem = time.perf_counter(), ""
    if code := sharing and sharing.receive():
        executable = request.load(code)
    else:
        executable, code = request.compile(), b""
        try:
            code = request.serialize(executable) if sharing or not tiers.read_only else b""
        except jax.errors.JaxRuntimeError as error:
            problem = str(error)
        if sharing:
            sharing.send(code)
    seconds = time.perf_counter() - started
    is_saved = code and code_cache.save(tiers, name, code, function, seconds)
    return executable, CodeOrigin(name if is_saved else "", problem=problem, seconds=seconds)
