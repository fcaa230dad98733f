"""Keeps the ranks of a job from running different collectives for one call of a guarded function.

Working out a guard on a global array runs collectives, and so may each wrong guess. A rank that ran
them alone would hang, or be paired with another collective. So the ranks first compare steps.
"""

import contextlib
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.stages import Compiled

from specjit._ground.errors import SpecjitError
from specjit._ground.jax_api import buffers, cluster, jaxprs
from specjit._ground.jax_api.cluster import Devices
from specjit._ground.python.trace_state import current
from specjit._ground.signatures.signature import Call

_TRACING, _PLAIN_CALL = -1, -2
"""Any other step is a checksum of the decisions of the program that is about to run."""
_STEPS = {_TRACING: "is tracing it", _PLAIN_CALL: "runs it eagerly"}

_traced_together: weakref.WeakKeyDictionary[Any, set[Devices]] = weakref.WeakKeyDictionary()
"""By a function's parameters. It outlasts an eviction, and so is the same on every rank."""


class _OutOfStep(BaseException):
    """No `except Exception` takes this, since the plain call would be this rank's alone too."""


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Make the traces inside this."""
    try:
        yield
    except _OutOfStep as error:
        raise SpecjitError(*error.args) from None


def _split_among(values: Iterable[object]) -> Devices:
    arrays = filter(buffers.spans_processes, map(buffers.concrete_value, values))
    return cluster.shared_devices(x.sharding for x in arrays if not x.is_fully_replicated)


def _compare(devices: Devices, step: int) -> None:
    steps = cluster.gather(devices, step)
    ranks = {each: rank for rank, each in reversed(steps.items())}
    if len(ranks) == 1:
        return
    ways = " while ".join(
        f"rank {rank} {_STEPS.get(each, 'runs a program that it has compiled')}"
        for each, rank in sorted(ranks.items(), key=lambda pair: pair[1])
    )
    build = current.build
    here = f" This rank traces {build.function.name} for: {build.reason}." if build else ""
    raise _OutOfStep(
        f"The ranks are out of step in a function that branches on a global array: {ways}. "
        f"Something that it reads has changed on some ranks only, or they alone have evicted it."
        f"{here} Name that value in `ignore=`, raise `maxsize`, or branch with jax.lax.cond."
    )


def before_equation(call: Call, equation: JaxprEqn, inputs: Sequence[object]) -> None:
    """A trace is about to run `equation`, to work out a guard."""
    if not cluster.is_job():
        return
    nested = jaxprs.equations_in([equation])
    named = (each.params.get(name) for each in nested for name in ("sharding", "mesh"))
    if devices := _split_among(inputs) or cluster.shared_devices(filter(None, named)):
        _compare(devices, _TRACING)
        _traced_together.setdefault(call.parameters, set()).add(devices)


def devices_in_step(executable: Compiled, call: Call) -> Devices:
    """Those that must all run a guarded program together. Empty if it has no collectives."""
    if not cluster.is_job():
        return ()
    if isinstance(executable, jax.stages.Compiled):
        return cluster.communicating_devices(executable)
    return _split_among(call.leaves)


def before_guess(devices: Devices, decisions: Sequence[int]) -> None:
    if devices:
        with reporting():
            _compare(devices, zlib.crc32(repr(decisions).encode()) >> 1)


def before_plain_call(call: Call) -> None:
    met = _traced_together.get(call.parameters, ()) if _traced_together else ()
    if met and (devices := _split_among(call.leaves)) in met:
        with reporting():
            _compare(devices, _PLAIN_CALL)
