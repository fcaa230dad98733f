"""Turns the arrays that a trace closed over into inputs, once they have been seen to change."""

import collections
import dataclasses
from collections.abc import Collection
from typing import Any

import jax

from specjit._compile.replay import replay
from specjit._errors import UnkeyableError
from specjit._facts.checks import CHECKS
from specjit._facts.facts import Facts
from specjit._facts.reading import Reading
from specjit._facts.sources import Source, group
from specjit._jax import jaxprs, stages
from specjit._keys.literals import Snapshot
from specjit._keys.signature import Call
from specjit._tracing.trace import JitTarget, Trace, input_names


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _paths_by_array(reading: Reading) -> dict[int, list[Source]]:
    """Raises UnkeyableError. Leaves out the arrays that the trace may have got in other ways."""
    paths = collections.defaultdict(list)
    hidden: set[int] = set()
    for source, check in reading.facts.table:
        value = reading.values[source, check]
        is_large_container = check == "identity" and isinstance(value, Collection)
        if check == "identity" and _is_concrete(value):
            paths[id(value)].append(source)
        elif (check == "contents" or is_large_container) and not hasattr(value, "dtype"):
            hidden.update(map(id, Snapshot([("", value)], lenient=True).objects))
    return {number: [] if number in hidden else sources for number, sources in paths.items()}


def _liftable(
    trace: Trace, reading: Reading, changing: Collection[Source], values_read: set[int]
) -> list[list[Source]]:
    jaxpr, constants = jaxprs.open_trace(trace.traced)
    paths, nested = _paths_by_array(reading), jaxprs.nested_constants(jaxpr)
    used = {id(constant) for constant in (*constants, *nested) if _is_concrete(constant)}
    # An array with no path may have been computed from any of the others.
    if trace.spec.calls_back or not paths.keys() >= used | values_read:
        return []
    fixed = values_read | set(map(id, nested))
    wanted = (sources for number, sources in paths.items() if number not in fixed)
    return [sorted(each, key=repr) for each in wanted if any(s in changing for s in each)]


def _with_inputs(reading: Reading, groups: list[list[Source]]) -> Reading:
    table, values = dict(reading.facts.table), dict(reading.values)
    for first, *others in groups:
        array = values[first, "identity"]
        for source in first, *others:
            del table[source, "identity"]
        new = {(first, "input"): array} | {
            (group(first, s), "aliases"): [array] * 2 for s in others
        }
        values |= new
        table |= {subject: CHECKS[subject[1]].expect(value) for subject, value in new.items()}
    return reading._replace(facts=Facts(table), values=values)


def lift(
    target: JitTarget,
    call: Call,
    trace: Trace,
    reading: Reading,
    changing: Collection[Source],
    values_read: set[int],
) -> tuple[Trace, Reading]:
    """The same trace, taking those arrays before its other inputs."""
    try:
        groups = _liftable(trace, reading, changing, values_read)
    except UnkeyableError:
        groups = []
    if not groups:
        return trace, reading
    reading = _with_inputs(reading, groups)
    sources, (jaxpr, constants) = reading.facts.inputs, jaxprs.open_trace(trace.traced)
    arrays = [reading.values[source, "input"] for source in sources]
    places = {id(array): place for place, array in enumerate(arrays)}
    taken = [places.get(id(constant)) for constant in constants]
    kept = [c if place is None else None for c, place in zip(constants, taken, strict=True)]
    run_trace, count = replay(jaxpr, [], ()), len(arrays)

    def run(*inputs: Any) -> list[Any]:
        given = (c if at is None else inputs[at] for c, at in zip(kept, taken, strict=True))
        return run_trace(*given, *inputs[count:])

    options = dict(trace.input_options)
    options["donate_argnums"] = tuple(n + count for n in options["donate_argnums"])
    if "in_shardings" in options:
        options["in_shardings"] = (None,) * count + options["in_shardings"]
    spec = dataclasses.replace(trace.spec, lifted=sources)
    names = target.function, input_names(call, spec)
    jitted = stages.fresh_jit(target.name, run, names, **options, **target.jit_options)
    return Trace(jitted.trace(*spec.arguments(call)), spec, options), reading
