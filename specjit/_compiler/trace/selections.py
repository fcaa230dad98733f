"""Gives `x[mask]` and `jnp.nonzero` a symbolic length, in a trace that may add guards."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from specjit._compiler.shapes.interpreter import run_padded
from specjit._compiler.shapes.rules.selections import select
from specjit._compiler.trace.concretize import Concretizer
from specjit._compiler.trace.symbols import Symbols
from specjit._compiler.trace.watcher import needs_number
from specjit._ground.errors import UncompilableError
from specjit._ground.jax_api import context, dimension_hooks, selection_hooks, tracer_hooks
from specjit._ground.jax_api.dimension_hooks import Comparison
from specjit._ground.jax_api.dimensions import symbols_in
from specjit._ground.jax_api.features import GUARDS, MASKS, PADDING
from specjit._ground.origins import asking_line
from specjit._ground.reasons import Reason

_MISMATCH = re.compile("ncompatible|nconsistent|same s|must (match|be equal|have equal)|differ")
_LONG_ENOUGH = 3


def can_select() -> bool:
    return GUARDS.is_on() and PADDING.is_on() and MASKS.is_on()


class Assumption(NamedTuple):
    """What a trace takes for granted of a selection's length. A guard checks it."""

    kind: Literal["as long as selection", "exactly", "at least"]
    number: int


class SelectionPlan(NamedTuple):
    """What the earlier traces of a call have shown that the next one needs."""

    assumed: Mapping[int, Assumption] = {}
    """By the order in which the selections are made."""
    watches_early: bool = False
    """In `len(x[mask])`, Python gets `len` before the first symbol would start the watcher."""


NO_PLAN = SelectionPlan()


class _Selection(NamedTuple):
    mask: Any
    indices: Sequence[Any]
    count: Any
    line: tuple[str, int]

    @property
    def length(self) -> Any:
        return self.indices[0].shape[0]


class _Body(NamedTuple):
    """The trace of the function itself, or of one of its converted loops or arms."""

    trace: Any
    made: list[_Selection]


class Selections:
    """Lives for one trace. It stages each where its mask was, wherever the function asks for it."""

    def __init__(self, symbols: Symbols, concretizer: Concretizer, plan: SelectionPlan) -> None:
        self._symbols, self._concretizer, self._plan = symbols, concretizer, plan
        self._trace, self._depth = context.current_trace(), selection_hooks.depth()
        self._made: list[_Selection] = []
        self._bodies, self._numbers = [_Body(self._trace, self._made)], itertools.count()
        self.better_plan: SelectionPlan | None = None
        """With which another trace may get past this one's failure."""

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._symbols.guards.ask = self._compare
        if self._plan.watches_early:
            _ = self._symbols.scope
        was_watching = self._symbols.is_used
        try:
            with selection_hooks.selecting(self.select):
                yield
        except Exception as error:
            self._guard_assumptions()
            plan = self._plan
            if cure := self._cure_for(error):
                self.better_plan = plan._replace(assumed={**plan.assumed, **cure})
            elif not was_watching and needs_number(error):
                self.better_plan = plan._replace(watches_early=True)
            raise
        else:
            self._guard_assumptions()

    def make_jaxpr(
        self, function: Callable[..., list[Any]], *inputs: Any, differentiable: bool
    ) -> Any:
        """Trace a converted body. Its selections are padded at once, so no length leaves it."""
        made: list[_Selection] = []

        def run(*arrays: Any) -> list[Any]:
            self._bodies.append(_Body(context.current_trace(), made))
            try:
                return [*function(*arrays), *(each.indices[0] for each in made)]
            finally:
                self._bodies.pop()

        try:
            with self._symbols.watcher.attempting():
                jaxpr = jax.make_jaxpr(run)(*inputs)
            if not made:
                return jaxpr
            padded = functools.partial(
                run_padded, jaxpr, jaxpr.consts, {}, differentiable=differentiable
            )
            return jax.make_jaxpr(lambda *arrays: padded(*arrays)[: -len(made)])(*inputs)
        finally:
            for selection in made:
                self._symbols.guards.forget(selection.length)

    def select(self, value: object, least: int = 0) -> Sequence[Any] | None:
        """The indices of a mask, which is known to select at `least` so many."""
        if self._symbols.guards.ask is None:  # This trace allows none.
            return None
        # The plain call has no value either for a mask made in a scan's body, a jit or a vmap.
        for trace, made in self._bodies:
            if (mask := tracer_hooks.staged_in(trace, value)) is None or not mask.ndim:
                continue
            if same := next(
                (each for each in made if tracer_hooks.are_equivalent(each.mask, mask)), None
            ):
                return same.indices
            assumed = self._plan.assumed.get(len(made)) if made is self._made else None
            assumed = assumed or Assumption("at least", least)
            with context.staging_in(trace):
                made.append(
                    _Selection(mask, self._indices(mask, assumed), mask.sum(), asking_line())
                )
            return made[-1].indices
        return None

    def _indices(self, mask: Any, assumed: Assumption) -> Sequence[Any]:
        kind, number = assumed
        if kind == "exactly" or mask.size == 0:
            return jnp.nonzero(mask, size=number)
        if kind == "as long as selection":
            return [*select.bind(mask, length=self._made[number].length, is_new=False)]
        name = f"selected{next(self._numbers)}" + "_" * self._depth  # An outer trace has its own.
        (symbol,) = dimension_hooks.symbols([name], self._symbols.scope)
        indices = [*select.bind(mask, length=symbol - 1 + number, is_new=True)]
        most = self._symbols.guards.add(name, indices[0], mask.size + 1 - number)
        self._symbols.tables.add(name, most)
        return indices

    def _compare(self, how: Comparison, difference: object) -> bool | None:
        inner = (each.length for _, made in self._bodies[1:] for each in made)
        if any(symbols_in(length) & symbols_in(difference) for length in inner):
            return None  # It may differ from trip to trip.
        with context.staging_in(self._trace):
            predicate = how(jnp.asarray(difference), 0)
        return self._concretizer.guard(predicate, bool, asking_line())  # type: ignore[no-any-return]

    def _guard_assumptions(self) -> None:
        """These come last, since another path through the function may not need them."""
        for at, assumption in self._plan.assumed.items():
            if at < len(self._made):
                self._guard(at, assumption)

    def _guard(self, at: int, assumed: Assumption) -> None:
        count = self._made[at].count
        if assumed.kind == "as long as selection":
            count -= self._made[assumed.number].count
        elif assumed.kind == "at least":
            count = jnp.minimum(count, assumed.number)
        question = f"{at} {assumed.kind} {assumed.number * (assumed.kind != 'exactly')}"
        if self._concretizer.guard(count, int, self._made[at].line, question) is None:
            raise UncompilableError(Reason.UNGUARDED_LENGTH())

    def _cure_for(self, error: Exception) -> dict[int, Assumption]:
        """JAX cannot tell that two lengths are equal for this call. Its message says which two."""
        if not _MISMATCH.search(message := str(error).partition("\n\n")[0]):
            return {}
        free = (pair for pair in enumerate(self._made) if pair[0] not in self._plan.assumed)
        named = {at: each for at, each in free if _mentions(each.length, message)}
        counts = {at: self._concretizer.look_ahead(named[at].count) for at in [*named][:2]}
        if not counts or None in counts.values():
            return {}
        first, last = min(counts), max(counts)
        if first != last and counts[first] == counts[last]:
            return {last: Assumption("as long as selection", first)}
        for at, count in counts.items():
            # Slices such as `x[1:]` and `x[:-1]` are alike to JAX only where neither is cut short.
            is_derived = not _is_only_an_axis(named[at].length, message)
            if is_derived and count >= _LONG_ENOUGH:
                return {at: Assumption("at least", _LONG_ENOUGH)}
            if is_derived or first == last or count == 1:  # It meets a fixed size, or broadcasts.
                return {at: Assumption("exactly", count)}
        # So that only the calls whose selections disagree take this path.
        self._guard(last, Assumption("as long as selection", first))
        return {}


def _mentions(length: object, message: str) -> int:
    return sum(len(re.findall(rf"\b{name}\b", message)) for name in symbols_in(length))


def _is_only_an_axis(length: object, message: str) -> bool:
    as_axis = re.findall(rf"(?<!min\(|max\()\b{length}(?=[,)\].]| and|$)", message)
    return len(as_axis) == _mentions(length, message)
