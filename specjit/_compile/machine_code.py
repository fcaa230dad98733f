"""Gets the executable for a lowered program: from the store, from the first rank, or from XLA."""

import time
from typing import Any, NamedTuple

import jax

from specjit._cache import code_cache
from specjit._cache.tiers import Tiers
from specjit._compile import agreement
from specjit._jax import cluster, stages, xla_compile
from specjit._jax.xla_compile import Request
from specjit._keys.signature import Call


class Origin(NamedTuple):
    """Where an executable's machine code came from, and went."""

    name: str = ""
    """In the store, if it is there."""
    is_loaded: bool = False
    problem: str = ""
    """Why XLA could not hand it over."""


def is_lost(tiers: Tiers | None, origin: Origin) -> bool:
    """Whether stored code has been evicted or damaged. Only a new compile can store it again."""
    return bool(
        tiers and origin.name and not (tiers.read_only or code_cache.read(tiers, origin.name))
    )


def compile_or_load(tiers: Tiers, lowered: Any, function: str, call: Call) -> tuple[Any, Origin]:
    origin = Origin(problem="JAX has no key for the program")

    def provide(request: Request) -> Any:
        nonlocal origin
        if request.key is None:
            return request.compile()
        executable, origin = _obtain(tiers, request, lowered, function, call)
        return executable

    stages.own_constants(compiled := xla_compile.compile_with(lowered, provide))
    return compiled, origin


def _obtain(
    tiers: Tiers, request: Request, lowered: Any, function: str, call: Call
) -> tuple[Any, Origin]:
    try:
        name = code_cache.name_for(request)
    except jax.errors.JaxRuntimeError as error:
        return request.compile(), Origin(problem=f"the devices cannot be identified ({error})")
    executable, sharing = code_cache.load(tiers, name, request), None
    if (ranks := cluster.ranks_of(request.devices)) and name not in agreement.settled:
        agreement.settled.add(name)
        ballot = agreement.open_ballot(agreement.topic_of("code", function, call), ranks)
        if not agreement.held_by_all(ballot, ranks, ["code"] * bool(executable)):
            executable, sharing = None, agreement.sharing_for(ballot, ranks, lowered)
    if executable:
        return executable, Origin(name, is_loaded=True)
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
    is_saved = code and code_cache.save(tiers, name, code, function, time.perf_counter() - started)
    return executable, Origin(name if is_saved else "", problem=problem)
