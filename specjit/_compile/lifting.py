"""Turns the arrays that a trace closed over into inputs, once they have been seen to change."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax

from specjit._errors import UnkeyableError
from specjit._facts.checks import CHECKS, is_scalar
from specjit._facts.facts import Facts, Subject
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


def _buried(jaxpr: Any) -> Iterator[Any]:
    """The constants that `_evaluate` cannot replace."""
    for equation in jaxpr.eqns:
        inner = jaxprs.inlinable(equation)
        yield from jaxprs.nested_constants([equation]) if inner is None else _buried(inner)


def _evaluate(jaxpr: Any, inputs: Sequence[Any], replacements: dict[int, Any]) -> list[Any]:
    """Jitted helpers that close over a replaced constant are inlined."""

    def read(atom: Any) -> Any:
        return replacements.get(id(atom.val), atom.val) if jaxprs.is_literal(atom) else values[atom]

    given = (replacements.get(id(value), value) for value in inputs)
    values = dict(zip(jaxprs.jaxpr_inputs(jaxpr), given, strict=True))
    for equation in jaxpr.eqns:
        operands, inner = [*map(read, equation.invars)], jaxprs.inlinable(equation)
        held = () if inner is None else jaxprs.nested_constants([equation])
        if replacements.keys().isdisjoint(map(id, held)):
            outputs = jaxprs.bind(equation, operands)
        else:
            outputs = _evaluate(inner, [*inner.consts, *operands], replacements)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.jaxpr.outvars)]


def _liftable(
    trace: Trace, reading: Reading, changing: Collection[Source], values_read: set[int]
) -> list[list[Source]]:
    jaxpr, constants = jaxprs.open_trace(trace.traced)
    paths, nested = _paths_by_array(reading), jaxprs.nested_constants(jaxpr.eqns)
    used = {id(constant) for constant in (*constants, *nested) if _is_concrete(constant)}
    # An array with no path may have been computed from any of the others.
    if trace.spec.calls_back or reading.trail.is_blind or not paths.keys() >= used | values_read:
        return []
    fixed = values_read | set(map(id, _buried(jaxpr)))
    wanted = (sources for number, sources in paths.items() if number not in fixed)
    return [sorted(each, key=repr) for each in wanted if any(s in changing for s in each)]


def _with_facts(reading: Reading, gone: Iterable[Source], new: dict[Subject, Any]) -> Reading:
    """`new` facts, each with its value, take the place of the identity of the `gone` arrays."""
    table = dict(reading.facts.table)
    for source in gone:
        del table[source, "identity"]
    table |= {subject: CHECKS[subject[1]].expect(value) for subject, value in new.items()}
    return reading._replace(facts=Facts(table), values=reading.values | new)


def _with_inputs(reading: Reading, groups: list[list[Source]]) -> Reading:
    arrays = {first: reading.values[first, "identity"] for first, *_ in groups}
    new: dict[Subject, Any] = {(first, "input"): array for first, array in arrays.items()}
    for first, *others in groups:
        new |= {(group(first, other), "aliases"): [arrays[first]] * 2 for other in others}
    if len(arrays) > 1:  # The trace may have tested them with `is`, as for tied weights.
        new[group(*arrays), "aliases"] = [*arrays.values()]
    return _with_facts(reading, itertools.chain(*groups), new)


def _scalars_by_value(reading: Reading, changing: Collection[Source]) -> Reading:
    """A new 0-d array that has to stay a constant often has the old one's value."""
    held = ((s, reading.values.get((s, "identity"))) for s in changing)
    new = {
        (source, "scalar"): array
        for source, array in held
        if (source, "identity") in reading.facts.table and _is_concrete(array) and is_scalar(array)
    }
    return _with_facts(reading, (source for source, _ in new), new) if new else reading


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
        return trace, _scalars_by_value(reading, changing)
    reading = _scalars_by_value(_with_inputs(reading, groups), changing)
    sources, (jaxpr, constants) = reading.facts.inputs, jaxprs.open_trace(trace.traced)
    arrays = [reading.values[source, "input"] for source in sources]
    count = len(arrays)

    def run(*inputs: Any) -> list[Any]:
        replacements = dict(zip(map(id, arrays), inputs, strict=False))
        return _evaluate(jaxpr, [*constants, *inputs[count:]], replacements)

    options = dict(trace.input_options)
    options["donate_argnums"] = tuple(n + count for n in options["donate_argnums"])
    if "in_shardings" in options:
        options["in_shardings"] = (None,) * count + options["in_shardings"]
    spec = dataclasses.replace(trace.spec, lifted=sources)
    names = target.function, input_names(call, spec)
    jitted = stages.fresh_jit(target.name, run, names, **options, **target.jit_options)
    return Trace(jitted.trace(*spec.arguments(call)), spec, options), reading
