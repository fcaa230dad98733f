"""Runs the function inside a trace, and leaves the caller's objects as they were."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.trace import outputs, stretches
from specjit._compiler.trace.arguments import Arguments
from specjit._compiler.trace.concretize import Concretizer
from specjit._compiler.trace.converting import Converter
from specjit._compiler.trace.effects import Effects
from specjit._compiler.trace.epilogue import Epilogue
from specjit._compiler.trace.held import Held
from specjit._compiler.trace.probes import Probes, compares_with_bools
from specjit._compiler.trace.symbols import Symbols
from specjit._compiler.trace.writes import ChangesStateError, Settlement, Writes
from specjit._compiler.values.values import Values
from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.facts import hazards, journal, monitoring
from specjit._ground.facts.facts import Failure
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.integrations import INTEGRATIONS, for_module
from specjit._ground.jax_api import context, stand_ins
from specjit._ground.jax_api.dimension_hooks import is_length
from specjit._ground.objects.literals import is_constant
from specjit._ground.python import cleanup
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import Call, Level

if TYPE_CHECKING:
    from specjit._compiler.trace.trace import Options


def _has_effects(module: str) -> bool:
    return for_module(module).has_effects


def _may_have_effects(module: str) -> bool:
    return not hazards.may_be_traced_once(module)


def _is_mutable(value: object) -> bool:
    return not (isinstance(value, jax.Array | tuple) or is_constant(value) or callable(value))


def _objects(effects: Effects, values: Values) -> bool:
    """Whether the trace is sure to be thrown away, though it goes on."""
    return bool(effects.refusal or values.refusal or values.wanted)


class Run:
    def __init__(
        self,
        call: Call,
        recorder: Recorder,
        values: Values,
        concretizer: Concretizer,
        symbols: Symbols,
        options: "Options",
        literals: Collection[int],
    ) -> None:
        self._call, self._recorder, self._values, self._symbols = call, recorder, values, symbols
        self._options, self._literals = options, {*literals}
        # Under an outer jit or vmap, nothing can run on each call.
        self._has_each_call = values.is_pythons and call.signature.level is not Level.ABSTRACT
        self._settlement = Settlement(recorder, self._has_each_call)
        self._effects = Effects(recorder, values.texts, concretizer.guards)
        self._held, self._unsettled = Held(recorder), list[Failure]()
        concretizer.on_guard = self._settlement.note_guard
        self.progress = stretches.Progress(functools.partial(_objects, self._effects, values))

    @property
    def overwritten(self) -> Sequence[Failure]:
        return self._settlement.overwritten + self._unsettled

    def run(
        self,
        function: Callable[..., Any],
        leaves: list[Any],
        held: Mapping[int, Source],
        shares: bool,
        wrap: Callable[[Any], Any] | None,
        converter: Converter,
    ) -> tuple[list[Any], Epilogue]:
        call, recorder, values = self._call, self._recorder, self._values
        recorder.stops_at_effects = self._has_each_call
        is_stretch = recorder.audit.is_strict = self._options.is_stretch
        if self._has_each_call and self._options.fallback:
            recorder.audit.may_fall_back = True
            recorder.has_effects = _may_have_effects if is_stretch else _has_effects
        if is_stretch:  # Python would make each of its writes, even a count.
            self._settlement.note_guard()
        recorder.journal.has_epilogue = values.is_pythons
        recorder.audit.each_call.clear()
        self._check_refusals()
        if ignored := recorder.arguments.ignored:
            leaves = [ignored.get(id(leaf), [leaf])[0] for leaf in leaves]
        with monitoring.paused():
            arguments = Arguments(call, leaves, recorder, values.is_pythons, shares)
            donated = arguments.donated()
        with cleanup.Cleanup(self._abandon) as unfinished:
            with monitoring.paused():
                found = {
                    at: values.follow_held(n, at, at.read(call.roots)) for n, at in held.items()
                }
                self._held.place(found)
            with self._watching(Probes(values, arguments)), recorder.stoppable():
                result = call.run(function, arguments.shown, wrap)
            with monitoring.paused():
                recorder.audit.judge_the_rest()
                self._check_refusals()
                self._check_bools(held)
                self._check_memos()
                for place in (
                    recorder.journal.changed_in_libraries(call.roots) if is_stretch else ()
                ):
                    raise UncompilableError(Reason.CHANGES_STATE(place=place))
                outputs.require_tree(result, "its result")
                outcome = self._take_back(result, arguments, donated)
                self._held.remove()
                if is_stretch:
                    stretches.Outputs(
                        outcome, recorder, call.signature.tree, converter.mixed
                    ).check()
            unfinished.cancel()
        trimmed, numbers = self._symbols.trimmed, converter.numbers
        arrays, epilogue = outputs.split(outcome, recorder, values, trimmed, numbers)
        for array in (each for each in arrays if isinstance(each, jax.core.Tracer)):
            if outcome.writes and not context.is_live(array):
                raise UncompilableError(Reason.WRITES_INNER_TRACER())
        self._symbols.check(recorder, epilogue.tree)
        return arrays, epilogue

    @contextlib.contextmanager
    def _watching(self, probes: Probes) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._values.is_pythons:
                stack.enter_context(stand_ins.meeting_jax())
                stack.enter_context(current.having(probes=probes, progress=self.progress))
                stack.callback(setattr, self._recorder, "on_probe", None)
                self._recorder.on_probe = probes.reached
            if self._has_each_call:
                stack.enter_context(self._effects.watching())
                for integration in INTEGRATIONS.values():
                    stack.enter_context(integration.allowing_writes())
            yield

    def _abandon(self) -> None:
        with monitoring.paused():
            self._recorder.journal.undo(self._recorder.roots)
            self._held.remove()

    def _check_refusals(self) -> None:
        audit = self._recorder.audit
        if self._recorder.stops_at_unkeyable and audit.met_tracer:
            raise UncompilableError(Reason.LITERAL_HOLDS_TRACER())
        if self._recorder.stops_at_unkeyable and audit.unkeyable:
            raise outputs.UnkeyableReadError(Reason.UNKEYABLE(problem=audit.unkeyable[0]))
        each_call = audit.each_call if self._has_each_call else []
        for cause in filter(None, [*each_call, self._effects.refusal, self._values.refusal]):
            raise UncompilableError(cause)

    def _check_memos(self) -> None:
        """Each call would work such a result out anew, and a change to it would be lost."""
        may_refuse = self._has_each_call and self._options.fallback
        for result in self._recorder.journal.new_results() if may_refuse else ():
            signs = journal.holds_tracer(result), journal.holds(result, _is_mutable)
            if any(signs) if self._options.is_stretch else all(signs):
                raise UncompilableError(Reason.FILLS_MEMO())

    def _check_bools(self, held: Mapping[int, Source]) -> None:
        """Only the user's own `is True` is heard."""
        inputs = *held, *(at for at, _ in self._call.signature.hosts)
        bools = {at for at in inputs if type(self._values.given[at]) is bool} - self._literals
        libraries = self._recorder.coverage().library_code.values() if bools else ()
        codes = (code for code, _ in libraries if not origins.is_basic(code.co_filename))
        if any(map(compares_with_bools, codes)):
            self._values.wanted |= bools

    def _take_back(
        self, result: object, arguments: Arguments, donated: set[int]
    ) -> outputs.Outcome:
        call, recorder = self._call, self._recorder
        updates = arguments.updates()
        given: dict[int, Source | int] = {
            id(each): at for at, each in enumerate(arguments.variables)
        }
        if not self._values.is_pythons:
            self._settlement.refuse_changed_arguments()
            arguments.take_back(donated)
            return outputs.Outcome(result, updates, [], given, {})
        if recorder.coverage().asks_identity:
            arguments.compared(None)
        writes = self._settlement.take_back(arguments.is_passed)
        arguments.note_changed_elsewhere(writes)
        to_arguments, changed = arguments.take_back(donated)
        self._check_padding(writes, to_arguments)
        self._unsettled = arguments.unsettled

        roots, containers = call.roots, arguments.containers()
        objects = recorder.facts.objects.items()
        known = {
            n: path
            for n, (it, path) in objects
            if outputs.is_mutable_node(it) and path.read(roots) is it
        }
        # The result has to come from the program if that places it, pads it, or uses up its arrays.
        is_padded = bool(call.lengths or self._options.buckets)
        if is_padded or self._options.out_shardings is not None:
            holders = {write.holder for write, _ in writes}
            known = {number: path for number, path in known.items() if path in holders}
            donated = set(containers)
        for number, path in containers.items():
            if number in changed or (number not in donated and arguments.is_container(number)):
                known[number] = path
        values = recorder.facts.values.items()
        held = ((it, path) for (path, check), it in values if check in ("identity", "array"))
        arrays = (
            {
                id(it): path
                for it, path in held
                if hasattr(type(it), "dtype") and path.read(roots) is it
            }
            if writes or to_arguments or self._options.is_stretch
            else {}
        )
        leaves = {} if is_padded else arguments.arrays()
        arrays |= {number: path for number, path in leaves.items() if number not in donated}
        writes, is_exact = writes + to_arguments, self._options.is_stretch
        return outputs.Outcome(
            result, updates, writes, known | given, arrays, not donated, is_exact
        )

    def _check_padding(self, writes: Writes, to_arguments: Writes) -> None:
        for write, value in itertools.chain(writes, to_arguments):
            if self._options.buckets:
                raise ChangesStateError(Reason.WRITES_WITH_BUCKETS(place=write.place), [])
            if journal.holds(value, is_length):
                raise NoRuleError(
                    Reason.USES_LENGTH(use=f"Python stores a length in {write.place}")
                )
        lengths = self._call.lengths
        first = len(self._call.statics) + 1
        padded = {first + axis.argument for axis in lengths.axes} if lengths else ()
        for write, _ in to_arguments:
            if write.holder.root.key[0] in padded:
                raise NoRuleError(
                    Reason.USES_LENGTH(use=f"Python writes to {write.place}, beside a padded array")
                )
