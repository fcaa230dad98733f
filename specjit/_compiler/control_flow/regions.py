"""Traces an arm or a trip by itself, and joins the ways in which several of them end."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from specjit._compiler.control_flow import assumptions, dead_values, effects, forms, numbers
from specjit._compiler.control_flow.conversion import Conversion, Region
from specjit._compiler.control_flow.forms import DEAD, Combine, Form, Unifier
from specjit._compiler.control_flow.numbers import Number
from specjit._compiler.control_flow.refusals import Raises, Refusal, SoftRefusal
from specjit._compiler.rewrite.dataflow import Exit, Live, Names
from specjit._compiler.rewrite.rewriter import Fork
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._ground.errors import is_raised_by_hand
from specjit._ground.jax_api import avals, context, jaxprs
from specjit._ground.reasons import Cause, Reason, with_article

_MAX_RECURSION = 3
UNBOUND: Any = type("Unbound", (), {})()


class Outcome(NamedTuple):
    """How a block was left. A block that simply ends gives None in its place."""

    exits: Mapping[Exit, Any]
    """For each way that is possible, whether it is the one: True, or a traced bool."""
    value: Any = None
    """What is returned, if it is."""


def only(kind: Exit, value: object = None) -> Outcome:
    return Outcome({kind: True}, value)


NEXT = only(Exit.NEXT)
Block = Callable[[], Outcome | None]


class Slot:
    """A variable, or an item of one of the function's own dicts and lists."""

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key, self.is_variable = holder, key, type(holder) is CellType

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return type(other) is Slot and self.holder is other.holder and self.key == other.key

    def __str__(self) -> str:
        return (
            f"`{self.key}`"
            if self.is_variable
            else f"an item of {with_article(type(self.holder).__name__)}"
        )

    def get(self) -> Any:
        if not self.is_variable:
            return self.holder[self.key]
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, conversion: Conversion, value: Any) -> None:
        if not self.is_variable:
            effects.changing(conversion, self.holder)[self.key] = value
        elif value is not UNBOUND and value is not DEAD:
            self.holder.cell_contents = value
        elif self.get() is not UNBOUND:
            del self.holder.cell_contents


class Locals:
    """The variables of one call. `variables` is a closure over them all."""

    def __init__(self, conversion: Conversion, variables: FunctionType, captured: Names) -> None:
        cells = zip(variables.__closure__ or (), variables.__code__.co_freevars, strict=True)
        self.conversion, self.captured = conversion, captured
        self.slots = {name: Slot(cell, name) for cell, name in cells}
        self.failed = self.slots[assumptions.FAILED] = Slot(conversion.failed, assumptions.FAILED)


class End(NamedTuple):
    outcome: Outcome
    writes: Mapping[Slot, Any]
    jaxpr: Any = None
    tracers: Sequence[Any] = ()
    """Those in the outcome and the writes, for which the jaxpr's outputs stand."""
    differentiable: bool = False

    def is_live(self, slot: Slot, live: Live) -> bool:
        is_hidden = slot.key == assumptions.FAILED or not slot.is_variable
        return is_hidden or any(slot.key in live[kind] for kind in self.outcome.exits)

    def run(self, inputs: Sequence[Any] = (), is_reached: Any = None) -> forms.Read:
        """Stage it here. Returns a function from each of its values to the one here."""
        shields = self.differentiable and bool(inputs)
        outputs = _evaluate(self.jaxpr, inputs, is_reached, shields) if self.jaxpr else []
        # Each pair holds its tracer, so that the id stays its own.
        renewed = {id(pair[0]): pair for pair in zip(self.tracers, outputs, strict=True)}

        def read(value: object) -> Any:
            _, new = renewed.get(id(value), (value, value))
            if new is not value and forms.is_sized(new) and not forms.is_sized(value):
                raise Refusal(Reason.CANNOT_JOIN(detail="one passes on what a mask selects in it"))
            return new

        return read


def _item_writes(region: Region) -> Iterator[tuple[Slot, Any]]:
    for holder, before in region.changed.values():
        keys = list(holder) if type(holder) is dict else range(len(holder))
        if keys != (list(before) if type(holder) is dict else range(len(before))):
            if type(holder) is list:
                raise Refusal(Reason.LIST_GROWS())
            raise SoftRefusal(Reason.CHANGES_KEYS())
        yield from ((Slot(holder, k), holder[k]) for k in keys if holder[k] is not before[k])


def _why(error: Exception) -> Cause:
    """Never the error's message, which may quote a secret, and a reason may be stored."""
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return Reason.NEEDS_VALUE(what="a value while it is traced, as for a shape or an `assert`")
    if isinstance(error, NoRuleError | jax.errors.InconclusiveDimensionOperation):
        return Reason.NEEDS_VALUE(what="a guard on a length, or a padding rule that it lacks")
    if isinstance(error, NameError):
        return Reason.MAY_BE_UNBOUND(variable="a variable")
    return Reason.CAN_RAISE(error=type(error).__name__)


@contextlib.contextmanager
def _entered(scope: Locals, region: Region) -> Iterator[dict[Slot, Any]]:
    """Yields the variables as they are. All is as it was once this is left."""
    conversion = scope.conversion
    if conversion.refusal:
        raise conversion.refusal
    if sum(outer.site is region.site for outer in conversion.regions) >= _MAX_RECURSION:
        raise Refusal(Reason.RECURSIVE())
    before = {slot: slot.get() for slot in scope.slots.values()}
    # What a block inside changes shows here too.
    state = None if conversion.regions else effects.state_around(before.values())
    conversion.regions.append(region)
    try:
        yield before
    except Exception as error:
        kind = Raises if is_raised_by_hand(error) else SoftRefusal
        raise conversion.refusal or kind(_why(error)) from None
    finally:
        conversion.regions.pop()
        conversion.refusal = conversion.refusal if conversion.is_aborted else None
        for slot, value in before.items():
            slot.set(conversion, value)
        for holder, old in region.changed.values():
            holder.clear()
            holder.update(old) if type(holder) is dict else holder.extend(old)
        if state and state != effects.state_around(before.values()):
            conversion.abort(Reason.CHANGES_OBJECT(what="an object in place, or draws from one"))


def trace(
    scope: Locals,
    site: Fork,
    block: Callable[..., Outcome | None],
    inputs: Sequence[Any] = (),
    carried: Iterable[Slot] = (),
    is_certain: bool = False,
) -> End:
    """Raises Refusal if running `block` once, whatever the program decides, could be noticed."""
    conversion, ends = scope.conversion, list[End]()
    region = Region(site)

    def run(*arrays: Any) -> list[Any]:
        conversion.inner_traces.append(context.current_trace())
        outcome = block(*arrays) or NEXT
        if conversion.refusal:
            raise conversion.refusal
        writes = {slot: now for slot, old in before.items() if (now := slot.get()) is not old}
        writes.update([*_item_writes(region), *((slot, slot.get()) for slot in carried)])
        held = [*outcome.exits.values(), outcome.value, *writes.values()]
        tracers = list({id(each): each for each in forms.tracers_in(held)}.values())
        tracers += conversion.doubles.beside(tracers)
        ends.append(End(outcome, writes, None, tracers))
        return tracers

    with _entered(scope, region) as before:
        differentiable = conversion.may_be_differentiated
        jaxpr = conversion.surroundings.make_jaxpr(run, *inputs, differentiable=differentiable)
    if conversion.refusal:
        raise conversion.refusal
    # Under `vmap`, each lane runs every arm and trip.
    is_exact = not (conversion.surroundings.is_abstract or context.is_batched()) or is_certain
    effectful = filter(jaxprs.runs_python, jaxpr.eqns)
    if not all(is_exact and jaxprs.only_calls_back(equation) for equation in effectful):
        raise Refusal(Reason.HAS_CALLBACK())
    if differentiable and inputs and jaxprs.has_effect_to_hoist(jaxpr):
        raise Refusal(Reason.HAS_CALLBACK())
    return ends[0]._replace(jaxpr=jaxpr, differentiable=differentiable)


class Junction:
    """Where several ends meet: the form of each slot that any of them wrote, and of the outcome."""

    def __init__(
        self, scope: Locals, live: Live, ends: Sequence[End], since: float, combine: Combine | None
    ) -> None:
        self._scope, self._live = scope, live
        unifier = Unifier(scope.conversion, combine or _joining(since), is_carry=bool(combine))
        self.exits = sorted({kind for end in ends for kind in end.outcome.exits})
        self.forms: dict[Slot, Form] = {}
        self._before = {slot: slot.get() for end in ends for slot in end.writes}
        for slot in self._before:
            try:
                self.forms[slot] = self._form(slot, ends, unifier)
            except SoftRefusal:
                if any(end.is_live(slot, live) for end in ends):
                    raise
                # Only a closure may read it, which would then raise NameError.
                self.forms[slot] = forms.Fixed(DEAD)
        try:
            returning = Unifier(scope.conversion, _joining(since), is_result=True)
            self.result = returning.unify([*map(_returned, ends)])
        except SoftRefusal as refusal:
            raise Refusal(Reason.RETURNS_DIFFER(how=refusal.cause)) from None
        flag = avals.widest([jax.typeof(f) for end in ends for f in end.outcome.exits.values()])
        flags = [flag] * len(self.exits) if self.exits[1:] else []
        parts = *self.forms.values(), self.result
        self.avals = flags + [aval for form in parts for aval in forms.avals_of(form)]

    def is_read(self, end: End, slot: Slot) -> bool:
        return end.is_live(slot, self._live) or slot.key in self._scope.captured

    def value(self, end: End, slot: Slot) -> Any:
        return end.writes.get(slot, self._before[slot]) if self.is_read(end, slot) else DEAD

    def _form(self, slot: Slot, ends: Sequence[End], unifier: Unifier) -> Form:
        values = [self.value(end, slot) for end in ends]
        live = [value for value in values if value is not DEAD]
        if all(value is self._before[slot] for value in live):
            return forms.Fixed(live[0] if live else DEAD)
        if any(value is UNBOUND for value in live):
            raise SoftRefusal(Reason.MAY_BE_UNBOUND(variable=slot))
        try:
            return unifier.unify(values)
        except SoftRefusal as refusal:
            raise SoftRefusal(Reason.CHANGES_TYPE(what=slot, how=refusal.cause)) from None

    def flatten(self, end: End, read: forms.Read) -> list[Any]:
        """The arrays that `end` sends, with None for those that nothing will read."""
        flags = [read(end.outcome.exits.get(kind, False)) for kind in self.exits]
        arrays = [avals.conformed(flag, self.avals[0]) for flag in flags] if flags[1:] else []
        for slot, form in self.forms.items():
            arrays += forms.flatten(form, self.value(end, slot), read)
        return arrays + forms.flatten(self.result, _returned(end), read)

    def parts(self, arrays: Sequence[Any]) -> tuple[dict[Exit, Any], dict[Slot, list[Any]]]:
        rest = iter(arrays)
        flags = {kind: next(rest) if self.exits[1:] else True for kind in self.exits}
        by_slot = {s: [next(rest) for _ in forms.avals_of(f)] for s, f in self.forms.items()}
        return flags, by_slot

    def arrive(self, arrays: Sequence[Any]) -> Outcome:
        """Give the slots their values after the junction."""
        conversion = self._scope.conversion
        flags, by_slot = self.parts(arrays)
        if failed := by_slot.get(self._scope.failed):
            by_slot[self._scope.failed] = [assumptions.noted(conversion, *failed)]
        for slot, form in self.forms.items():
            slot.set(conversion, forms.build(conversion, form, iter(by_slot[slot]), is_final=True))
        rest = arrays[len(arrays) - len(forms.avals_of(self.result)) :]
        return Outcome(flags, forms.build(conversion, self.result, iter(rest)))


def _joining(since: float) -> Combine:
    """Joins numbers under a decision, which they depend on from then on."""

    def join(known: Sequence[Number | None]) -> Number | None:
        number = numbers.join(known)
        return number and dataclasses.replace(number, since=min(number.since, since))

    return join


def _returned(end: End) -> object:
    return end.outcome.value if Exit.RETURN in end.outcome.exits else DEAD


@contextlib.contextmanager
def staging() -> Iterator[None]:
    """JAX may refuse to join two values, as for their shardings."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError, jaxprs.ShardingTypeError) as error:
        raise Refusal(Reason.CANNOT_JOIN(detail=type(error).__name__)) from None


def _evaluate(
    closed: Any, inputs: Sequence[Any], is_reached: Any = None, shields: bool = False
) -> list[Any]:
    """Stage a jaxpr. Unless `is_reached` is None, its loops only go on while that holds.

    Under `vmap` all lanes run every arm and trip. A loop must not spin for one that is elsewhere.
    """

    def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        nonlocal is_reached
        if equation.primitive is assumptions.gate:
            is_reached = ~operands[0] if is_reached is None else is_reached & ~operands[0]
            return operands
        if shields:
            return dead_values.shielded(equation, operands, lambda inner: stage(equation, inner))
        return stage(equation, operands)

    def stage(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if is_reached is None or not jaxprs.may_hang(equation):
            return jaxprs.bind(equation, operands)
        with jaxprs.context_of(equation):
            return _gated(equation, operands, is_reached)

    return jaxprs.evaluate(closed, [*getattr(closed, "consts", ()), *inputs], apply)


def _gated(equation: JaxprEqn, operands: list[Any], is_reached: Any) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params

    def run(jaxpr: Any, *inputs: Any) -> list[Any]:
        return _evaluate(jaxpr, inputs, is_reached)

    if name == "while":
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: run(params["cond_jaxpr"], *operands[:start], *carry)[0] & is_reached,
            lambda carry: run(params["body_jaxpr"], *operands[start:end], *carry),
            operands[end:],
        )
    if name == "cond":
        arms = [lambda arm=arm: run(arm, *operands[1:]) for arm in params["branches"]]
        return lax.switch(operands[0], arms)  # type: ignore[no-any-return]
    if name == "scan":
        fixed, carried = jaxprs.scan_sizes(equation)

        def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = run(params["jaxpr"], *operands[:fixed], *carry, *rows)
            return outputs[:carried], outputs[carried:]

        options = {option: params[option] for option in ("length", "reverse", "unroll")}
        initial, stacked = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, results = lax.scan(step, initial, stacked, **options)
        return [*carry, *results]
    if (inner := jaxprs.inlinable(equation)) is not None:
        return run(inner, *operands)
    if name in jaxprs.MAY_HANG:  # These iterate until they converge, which they do on ones.
        operands = [
            jnp.where(is_reached, each, 1) if jnp.issubdtype(each.dtype, jnp.inexact) else each
            for each in map(jnp.asarray, operands)
        ]
    return jaxprs.bind(equation, operands)
