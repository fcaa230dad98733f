"""Pads calls before the dispatcher sees them, and trims their results."""

from collections.abc import Sequence
from typing import Any

import jax

from specjit._cache.dispatch.dispatcher import Dispatcher
from specjit._cache.dispatch.fast_path import static_key
from specjit._cache.dispatch.specialization import Selection
from specjit._cache.padding.bucket import Extent, Padding
from specjit._cache.padding.padding_check import PaddingCheck
from specjit._ground.jax_api import context
from specjit._ground.signatures.signature import Call, Level


class Bucketed:
    def __init__(self, dispatcher: Dispatcher, padding: Padding) -> None:
        self.dispatcher, self.padding = dispatcher, padding
        self.check = PaddingCheck(dispatcher.builder, padding)

    def run(self, statics: tuple[object, ...], dynamics: tuple[object, ...]) -> Any:
        dispatcher, padding = self.dispatcher, self.padding
        if context.running_plain():
            return dispatcher.run_plain(statics, padding.unpadded(dynamics))
        call = _BucketedCall(self, dynamics)
        padded = padding.pad(dynamics, call.extents)
        total = padding.elements(padded)
        added = total - padding.elements(dynamics)
        dispatcher.monitor.counters.add(bucketed_elements=total, padded_elements=added)
        key = static_key(statics, call.checked_buckets)
        result, outcome = dispatcher.fast_path.call(key, statics, padded)
        if outcome is not None:
            result = dispatcher.resume(outcome, statics, padded, call)
        return result if call.has_true_lengths else padding.trim(result, call.extents)

    def precompile(self, statics: tuple[object, ...], dynamics: tuple[object, ...]) -> None:
        from tqdm import tqdm  # Slow to import, and needed only here.

        dispatcher, every = self.dispatcher, list(self.padding.every_extent(dynamics))
        calls = []
        # With disable=None, the bar shows only on a terminal.
        for extents in tqdm(
            every, desc=f"Compiling {dispatcher.name}", unit="bucket", disable=None
        ):
            padded = self.padding.pad(dynamics, extents)
            calls.append(Call.of(dispatcher.parameters, statics, padded, abstract=True))
            dispatcher.precompile(calls[-1])
        if calls[0].signature.level is Level.TOP:
            self._check_ahead(dynamics, every[::-1], calls[::-1])

    def _check_ahead(
        self, dynamics: tuple[object, ...], every: Sequence[Sequence[Extent]], calls: Sequence[Call]
    ) -> None:
        padding, check, programs_for = self.padding, self.check, self.dispatcher.programs_for
        has_values = not any(type(leaf) is jax.ShapeDtypeStruct for leaf in calls[0].leaves)

        def is_due(extents: Sequence[Extent], call: Call) -> bool:
            buckets = padding.to_check(padding.with_room(extents))
            due = [check.is_due(each, call, b) for each in programs_for(call) for b in buckets]
            return any(due)

        for extents, call in zip(every, calls, strict=True):
            for sample in (extents, padding.with_room(extents)) if has_values else ():
                if padding.to_check(sample) and is_due(extents, call):
                    short = padding.resized(dynamics, [Extent(n, n) for n, _ in sample])
                    padded = call.with_dynamics(padding.pad(short, sample))
                    exact = call.with_dynamics(padding.unpadded(short))
                    check.run_ahead(programs_for(padded), padded, exact, sample)
        if any([*map(is_due, every, calls)]):
            check.report_pending(has_values)


class _BucketedCall:
    """The dispatcher's `Padded`: it steps in when a call does not take the fast path."""

    def __init__(self, owner: Bucketed, dynamics: tuple[object, ...]) -> None:
        self._owner, self._dynamics = owner, dynamics
        self.extents = extents = owner.padding.measure(dynamics)
        self.checked_buckets = owner.padding.to_check(extents)
        self.has_true_lengths = False

    def unpadded(self) -> tuple[Any, ...]:
        self.has_true_lengths = True
        return self._owner.padding.unpadded(self._dynamics)

    def run(self, selection: Selection, call: Call) -> Any:
        program, buckets, owner = selection.program, self.checked_buckets, self._owner
        if program is None:  # Nothing checks an eager call, and it is surely right unpadded.
            return selection.run(call.with_dynamics(self.unpadded()))
        if buckets <= program.padding_checked:
            return selection.run(call)
        if call.signature.level is Level.ABSTRACT:  # There are no values to compare.
            return selection.run(call)
        return owner.check.run(selection, call, self.unpadded, self.extents, buckets)
