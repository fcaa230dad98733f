"""Pads calls before the dispatcher sees them, and trims their results."""

from typing import Any

from specjit._dispatch.dispatcher import Dispatcher
from specjit._dispatch.fast_path import static_key
from specjit._jax import modes
from specjit._keys.signature import Call, Level
from specjit._shapes.padding import Padding
from specjit._shapes.padding_check import PaddingCheck
from specjit._strategies.specialization import Selection


class Bucketed:
    def __init__(self, dispatcher: Dispatcher, padding: Padding) -> None:
        self.dispatcher, self.padding = dispatcher, padding
        self.check = PaddingCheck(dispatcher.builder, padding)

    def run(self, statics: tuple[Any, ...], dynamics: tuple[Any, ...]) -> Any:
        dispatcher, padding = self.dispatcher, self.padding
        if modes.running_plain():
            return dispatcher.run_plain(statics, padding.unpadded(dynamics))
        call = _PaddedCall(self, dynamics)
        padded = padding.pad(dynamics, call.extents)
        total = padding.elements(padded)
        added = total - padding.elements(dynamics)
        dispatcher.monitor.counters.add(bucketed_elements=total, padded_elements=added)
        key = static_key(statics, call.checked_buckets)
        result, outcome = dispatcher.fast_path.call(key, statics, padded)
        if outcome is not None:
            result = dispatcher.resume(outcome, statics, padded, call)
        return result if call.has_true_lengths else padding.trim(result, call.extents)

    def precompile(self, statics: tuple[Any, ...], dynamics: tuple[Any, ...]) -> None:
        from tqdm import tqdm  # Slow to import, and needed only here.

        dispatcher, every = self.dispatcher, list(self.padding.every_extent(dynamics))
        # With disable=None, the bar shows only on a terminal.
        for extents in tqdm(
            every, desc=f"Compiling {dispatcher.name}", unit="bucket", disable=None
        ):
            padded = self.padding.pad(dynamics, extents)
            dispatcher.precompile(Call.of(dispatcher.parameters, statics, padded, abstract=True))


class _PaddedCall:
    """The dispatcher's `Padded`: it steps in when a call does not take the fast path."""

    def __init__(self, owner: Bucketed, dynamics: tuple[Any, ...]) -> None:
        self._owner, self._dynamics = owner, dynamics
        self.extents = extents = owner.padding.measure(dynamics)
        self.checked_buckets = frozenset(
            position
            for position, bucket in enumerate(owner.padding.buckets)
            if bucket.check and extents[position].length != extents[position].size
        )
        self.has_true_lengths = False

    def unpadded(self) -> tuple[Any, ...]:
        self.has_true_lengths = True
        return self._owner.padding.unpadded(self._dynamics)

    def run(self, selection: Selection, call: Call) -> Any:
        program, buckets, owner = selection.program, self.checked_buckets, self._owner
        if not buckets or (program and buckets <= program.padding_checked):
            return selection.run(call)
        if program is None:  # Nothing checks an eager call, and it is surely right unpadded.
            return selection.run(call.with_dynamics(self.unpadded()))
        if call.signature.level is Level.ABSTRACT:  # There are no values to compare.
            return selection.run(call)
        result = owner.check.run(selection, call, self.unpadded, self.extents, buckets)
        if buckets <= program.padding_checked:
            owner.dispatcher.fast_path.reset()
        return result
