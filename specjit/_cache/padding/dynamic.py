"""`dynamic=`: pads the axes that change before the dispatcher sees them, and trims the results."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, SequenceKey

from specjit._cache.dispatch.dispatcher import Dispatcher
from specjit._cache.dispatch.fast_path import OUT_OF_STACK, static_key
from specjit._cache.dispatch.specialization import Selection
from specjit._cache.padding.plan import (
    Flat,
    Groups,
    Place,
    Plan,
    Resizer,
    Seen,
    Sizes,
    joined,
    one_length_per_program,
)
from specjit._ground.errors import OptionError
from specjit._ground.jax_api import buffers, context, trees
from specjit._ground.jax_api.features import PADDING
from specjit._ground.observe import events
from specjit._ground.signatures import variables
from specjit._ground.signatures.signature import Call, is_dynamic

_REMEMBERED = 4096
_NO_PROGRAM = object()
_COMMON_ARRAYS = (buffers.ConcreteArray, np.ndarray)
_flatten = jax.tree_util.default_registry.flatten


def _shape(leaf: object) -> tuple[int, ...] | None:
    if isinstance(leaf, jax.ShapeDtypeStruct) or (is_dynamic(leaf) and type(leaf) is not jax.Ref):
        return getattr(leaf, "shape", None)
    return None


def _key(flat: Flat) -> tuple[Any, ...]:
    # A tree's hash covers its structure, and keeps none of its metadata alive.
    return tuple(
        [
            (hash(tree), *[x.shape if type(x) in _COMMON_ARRAYS else _shape(x) for x in leaves])
            for leaves, tree in flat.values()
        ]
    )


class _Named(NamedTuple):
    name: str
    argument: int
    key: int | str | None
    """Where it is in that argument, which is then a wrapper's `*args` or `**kwargs`."""
    axes: tuple[int, ...]

    def places(self, argument: object, shapes: Mapping[int, tuple[int, ...]]) -> Iterator[Place]:
        """`shapes` are those of the argument's arrays, by leaf."""
        if self.key is not None:
            keys = [path[0] for path, _ in jax.tree_util.tree_leaves_with_path(argument)]
            own = SequenceKey(self.key) if isinstance(self.key, int) else DictKey(self.key)
            shapes = {leaf: shape for leaf, shape in shapes.items() if keys[leaf] == own}
        for axis in self.axes:
            ranks = {leaf: len(s) for leaf, s in shapes.items() if -len(s) <= axis < len(s)}
            if shapes and not ranks:
                raise OptionError(
                    f"dynamic names axis {axis} of {self.name}, which has the shape "
                    f"{max(shapes.values(), key=len)}. Name an axis that it has."
                )
            yield from (Place(self.argument, leaf, axis % rank) for leaf, rank in ranks.items())


class _PaddedCall:
    """The dispatcher's `Padded`. What has no padded program is left to an exact call."""

    def __init__(self, dispatcher: Dispatcher, dynamics: tuple[object, ...]) -> None:
        self._dispatcher, self._dynamics = dispatcher, dynamics

    def unpadded(self) -> tuple[Any, ...]:
        return self._dynamics

    def run(self, selection: Selection, call: Call) -> Any:
        if selection.program is not None:
            return selection.run(call)
        if selection.reason:
            self._dispatcher.monitor.report(events.NotPadded(selection.reason))
        return _NO_PROGRAM


class Dynamic:
    def __init__(self, dispatcher: Dispatcher, axes: bool | Mapping[str, tuple[int, ...]]) -> None:
        self._dispatcher = dispatcher
        parameters = dispatcher.parameters
        self._named = [
            _Named(name, argument, key, own)
            for name, own in (axes.items() if isinstance(axes, Mapping) else ())
            for argument, key in parameters.places_of("dynamic", name)
        ]
        named = sorted({each.argument for each in self._named})
        self._arguments = named or range(len(parameters.dynamic_names) - 1)
        self._modules: set[type] = set()
        """The types of arguments that have held NNX variables, and are slow to flatten."""
        self._seen: dict[Hashable, Seen] = {}
        self._plans: dict[Hashable, Plan | None] = {}
        """By the arguments' shapes. None is for an exact call."""

    def cache_clear(self) -> None:
        self._seen.clear()
        self._plans.clear()

    def run(self, statics: tuple[object, ...], dynamics: tuple[object, ...]) -> Any:
        if context.running_plain():
            return self._dispatcher.run_plain(statics, dynamics)
        if not (flat := self._flattened(dynamics)):
            return self._call(statics, dynamics)
        if (key := _key(flat)) in self._plans:
            plan = self._plans.get(key)
            if plan is None:
                return self._call(statics, dynamics)
            if (result := self._call_padded(plan, statics, dynamics, flat)) is not _NO_PROGRAM:
                return result
        family, sizes, seen = self._learn(dynamics, flat)
        for plan in self._plans_for(seen, sizes, dynamics, flat):
            if (result := self._call_padded(plan, statics, dynamics, flat)) is not _NO_PROGRAM:
                break
        else:
            plan, result = None, self._call(statics, dynamics)
        # Only now, since a call that raises may have had shapes that make no sense.
        self._remember(family, seen, key, plan)
        return result

    def _call(
        self,
        statics: tuple[object, ...],
        dynamics: tuple[object, ...],
        padded: _PaddedCall | None = None,
    ) -> Any:
        dispatcher = self._dispatcher
        result, outcome = dispatcher.fast_path.call(static_key(statics), statics, dynamics)
        return result if outcome is None else dispatcher.resume(outcome, statics, dynamics, padded)

    def _call_padded(
        self, plan: Plan, statics: tuple[object, ...], dynamics: tuple[object, ...], flat: Flat
    ) -> Any:
        dispatcher = self._dispatcher
        result = self._call(statics, plan.pad(dynamics, flat), _PaddedCall(dispatcher, dynamics))
        if result is not _NO_PROGRAM:
            counters = dispatcher.monitor.counters
            counters.add(
                bucketed_elements=plan.resizer.elements, padded_elements=plan.resizer.added
            )
        return plan.trim(result)

    def _flattened(self, dynamics: tuple[object, ...]) -> Flat:
        """Empty for a call that is not to be padded."""
        # The program around this one is for one shape anyway.
        if context.is_staging() or not PADDING.is_on():
            return {}
        try:
            return {
                at: _flatten(None if type(dynamics[at]) in self._modules else dynamics[at])
                for at in self._arguments
            }
        except OUT_OF_STACK:  # The dispatcher says what is wrong with a tree.
            for _ in 1, 2, 3:
                trees.leave_recursive_call()
            trees.restore_recursion_levels()
        except ValueError:
            pass
        return {}

    def _sizes(self, dynamics: tuple[object, ...], flat: Flat) -> Sizes:
        places: list[Place] = []
        for at, (leaves, _) in flat.items():
            found = variables.flatten(dynamics[at])[2]
            if found and type(dynamics[at]) not in (dict, list, tuple):
                self._modules.add(type(dynamics[at]))
                continue
            # Updates must reach the caller's own variables, so those are never padded.
            held = set(map(id, jax.tree.leaves(found)))
            arrays = ((leaf, _shape(x)) for leaf, x in enumerate(leaves) if id(x) not in held)
            shapes = {leaf: shape for leaf, shape in arrays if shape}
            for named in (each for each in self._named if each.argument == at):
                places += named.places(dynamics[at], shapes)
            for leaf, shape in () if self._named else shapes.items():
                places += [Place(at, leaf, axis) for axis in range(len(shape))]
        return {place: flat[place[0]][0][place.leaf].shape[place.axis] for place in sorted(places)}

    def _learn(self, dynamics: tuple[object, ...], flat: Flat) -> tuple[Hashable, Sizes, Seen]:
        sizes = self._sizes(dynamics, flat)
        if seen := self._seen.get(family := tuple(sizes)):
            return family, sizes, seen.after(sizes)
        return family, sizes, Seen.named(sizes) if self._named else Seen(sizes)

    def _plans_for(
        self, seen: Seen, sizes: Sizes, dynamics: tuple[object, ...], flat: Flat
    ) -> Iterator[Plan]:
        """In the order to try them. The first shape keeps its exact program."""
        if self._named or sizes != seen.first:
            for groups in dict.fromkeys([seen.groups, joined(seen.groups, sizes)]):
                yield from filter(None, [Plan(groups, sizes, dynamics, flat)])

    def _remember(self, family: Hashable, seen: Seen, key: Hashable, plan: Plan | None) -> None:
        for table in self._seen, self._plans:
            if len(table) >= _REMEMBERED:
                table.clear()
        self._seen[family], self._plans[key] = seen, plan

    def precompile(self, statics: tuple[object, ...], dynamics: tuple[object, ...]) -> None:
        """For these arguments, and for each padded size below theirs."""
        from tqdm import tqdm  # Slow to import, and needed only here.

        flat = self._flattened(dynamics)
        family, sizes, seen = self._learn(dynamics, flat)
        plan = self._precompile(statics, dynamics, seen, sizes, is_given=True)
        self._remember(family, seen, _key(flat), plan)
        shorter = list(_shorter(seen.groups, sizes))
        name = self._dispatcher.name
        # With disable=None, the bar shows only on a terminal.
        for each in tqdm(
            shorter, f"Compiling {name}", unit="size", disable=None if shorter else True
        ):
            shortened = Resizer(each, dynamics, flat).apply(dynamics, flat, None)
            with contextlib.suppress(Exception):  # The function may not be meant for so few.
                self._precompile(statics, shortened, seen, {**sizes, **each}, is_given=False)

    def _precompile(
        self,
        statics: tuple[object, ...],
        dynamics: tuple[object, ...],
        seen: Seen,
        sizes: Sizes,
        is_given: bool,
    ) -> Plan | None:
        dispatcher, flat = self._dispatcher, self._flattened(dynamics)
        plans = list(self._plans_for(seen, sizes, dynamics, flat))
        for plan in plans:
            call = Call.of(dispatcher.parameters, statics, plan.pad(dynamics, flat), abstract=True)
            dispatcher.precompile(call)
            if dispatcher.programs_for(call):
                return plan
        if is_given or not plans:
            dispatcher.precompile(Call.of(dispatcher.parameters, statics, dynamics, abstract=True))
        return None


def _shorter(groups: Groups, sizes: Sizes) -> Iterator[Sizes]:
    """The sizes of the changing axes, once for each program that shorter calls can need."""
    choices = []
    for group in groups:
        length = min(sizes[place] for place in group)
        lengths = list(one_length_per_program(length)) or [length]
        choices.append([{p: sizes[p] - length + each for p in group} for each in lengths])
    for choice in itertools.islice(itertools.product(*choices), 1, None):
        yield {place: size for each in choice for place, size in each.items()}
