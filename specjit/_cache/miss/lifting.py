"""Turns the arrays that a trace closed over into inputs, once they have been seen to change."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence, Set
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from specjit._compiler.trace.trace import JitTarget, Trace, input_names, with_first_inputs
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts.checks import CHECKS, is_scalar
from specjit._ground.facts.facts import Facts, Subject
from specjit._ground.facts.reading import Reading
from specjit._ground.facts.sources import Source, group
from specjit._ground.jax_api import jaxprs
from specjit._ground.objects.literals import Snapshot
from specjit._ground.signatures.signature import Call


def _is_concrete(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _paths_by_array(reading: Reading) -> dict[int, list[Source]]:
    """Raises UnkeyableError. Leaves out the arrays that the trace may have got in other ways."""
    paths = collections.defaultdict(list)
    hidden: set[int] = set()
    for source, check in reading.facts.table:
        value = reading.values[source, check]
        if check == "identity" and _is_concrete(value):
            paths[id(value)].append(source)
        elif check == "contents" and not hasattr(value, "dtype"):
            hidden.update(map(id, Snapshot(value, lenient=True).objects))
    return {n: [] if n in hidden else sorted(sources, key=repr) for n, sources in paths.items()}


def _buried(jaxpr: Any) -> Iterator[Any]:
    """The constants that `_evaluate` cannot replace."""
    for equation in jaxpr.eqns:
        inner = jaxprs.inlinable(equation)
        yield from jaxprs.nested_constants([equation]) if inner is None else _buried(inner)


def _evaluate(jaxpr: Any, inputs: Sequence[object], replacements: dict[int, Any]) -> list[Any]:
    """Jitted helpers that close over a replaced constant are inlined."""

    def replaced(value: object) -> Any:
        return replacements.get(id(value), value)

    def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        held = jaxprs.nested_constants([equation]) if (inner := jaxprs.inlinable(equation)) else ()
        if replacements.keys().isdisjoint(map(id, held)):
            return jaxprs.bind(equation, operands)
        return _evaluate(inner, [*inner.consts, *operands], replacements)

    return jaxprs.evaluate(jaxpr, [*map(replaced, inputs)], apply, replaced)


def _replaceable(
    trace: Trace, reading: Reading, known: Set[int], values_read: set[int]
) -> Set[int]:
    """Of the `known` ids of arrays, those whose values the trace can do without."""
    jaxpr, constants = trace.traced.jaxpr, jaxprs.all_constants(trace.traced)
    used = {id(constant) for constant in constants if _is_concrete(constant)}
    # An array with no path may have been computed from any of the others.
    if trace.spec.calls_back or reading.coverage.is_blind or not known >= used | values_read:
        return set()
    return known - values_read - set(map(id, _buried(jaxpr)))


def _loosened(reading: Reading, paths: dict[int, list[Source]], checks: dict[int, str]) -> Reading:
    """`checks` has, by id, what takes the place of an array's identity."""
    table = dict(reading.facts.table)
    arrays = {n: reading.values[sources[0], "identity"] for n, sources in paths.items() if sources}
    new: dict[Subject, Any] = {}
    for number, check in checks.items():
        first, *others = paths[number]
        for source in first, *others:
            del table[source, "identity"]
        new[first, check] = arrays[number]
        new |= {(group(first, other), "aliases"): [arrays[number]] * 2 for other in others}
    # The trace may have compared them with `is`, as for tied weights.
    shapes = {arrays[number].shape for number in checks}
    alike = {paths[number][0]: array for number, array in arrays.items() if array.shape in shapes}
    if len(alike) > 1:
        new[group(*alike), "aliases"] = [*alike.values()]
    table |= {subject: CHECKS[subject[1]].expect(value) for subject, value in new.items()}
    return reading._replace(facts=Facts(table), values={**reading.values, **new})


def lift(
    target: JitTarget,
    call: Call,
    trace: Trace,
    reading: Reading,
    changing: Collection[Source],
    values_read: set[int],
) -> tuple[Trace, Reading]:
    """The same trace, taking the `changing` arrays before its other inputs."""
    try:
        paths = _paths_by_array(reading)
    except UnkeyableError:
        return trace, reading
    replaceable, checks = _replaceable(trace, reading, paths.keys(), values_read), {}
    for number in (n for n, sources in paths.items() if not set(sources).isdisjoint(changing)):
        if number in replaceable:
            checks[number] = "input"
        elif is_scalar(reading.values[paths[number][0], "identity"]):
            checks[number] = "scalar"  # It stays a constant, but a new one often has the old value.
    reading = _loosened(reading, paths, checks)
    if not reading.facts.inputs:
        return trace, reading
    sources, (jaxpr, constants) = reading.facts.inputs, jaxprs.open_trace(trace.traced)
    arrays = [reading.values[source, "input"] for source in sources]
    count = len(arrays)

    def run(*inputs: Any) -> list[Any]:
        replacements = dict(zip(map(id, arrays), inputs, strict=False))
        return _evaluate(jaxpr, [*constants, *inputs[count:]], replacements)

    options = with_first_inputs(trace.input_options, count)
    spec = dataclasses.replace(trace.spec, lifted=sources)
    jitted = target.jit(run, input_names(call, spec), **options)
    traced = jitted.trace(*spec.arguments(call))
    return trace._replace(traced=traced, spec=spec, input_options=options), reading
