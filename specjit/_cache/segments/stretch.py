"""Some consecutive steps, outlined into a function that an ordinary dispatcher runs."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import CellType
from typing import Any, NoReturn

import jax

from specjit._cache.dispatch.binder import make_binder, make_caller
from specjit._cache.dispatch.dispatcher import Dispatcher, Padded
from specjit._cache.dispatch.fallback import Fallback
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.dispatch.specialization import Selection, Specialization
from specjit._cache.padding.dynamic import Dynamic
from specjit._cache.segments.breaks import NO_GAIN, PLACED, Break
from specjit._compiler.rewrite.outlining import Outlined
from specjit._compiler.rewrite.steps import Step
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.stretches import OutputError
from specjit._compiler.trace.trace import Options, Trace, abstract_arrays, leaf_names
from specjit._ground.errors import NotATreeError
from specjit._ground.facts import recorder
from specjit._ground.jax_api import context, jaxprs
from specjit._ground.objects.literals import is_frozen
from specjit._ground.observe import ban, events
from specjit._ground.observe.monitor import Monitor
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call, Level, is_dynamic

FREE_COMPILES, HITS_PER_COMPILE = 8, 32
"""A stretch may compile so often, and once more for so many hits and each new signature."""


class Declined(Exception):
    """Python is to run the steps this time. Nothing has happened yet."""


class Broken(Exception):
    """The same, and from now on. With no `steps`, it is not known which is at fault."""

    def __init__(self, steps: Collection[Step], why: Break, error: type | None = None) -> None:
        self.steps, self.why, self.error = steps, why, error


def _variables_in(paths: Collection[str]) -> set[str]:
    return {match[0] for path in paths if (match := re.match(r"\w+", path))}


def _found(cause: Cause, brief: str = "") -> Break:
    return Break(cause.reworded(cause.partition("\n")[0]), True, brief or cause)


class _Monitor(Monitor):
    """Its compiles count for the whole function. Its hits and misses are its own affair."""

    def __init__(self, whole: Monitor, maxsize: int | None) -> None:
        super().__init__(whole.name, maxsize, is_listed=False)
        self.whole = whole
        self.needy: set[int] = set()
        """The steps, by their position, at which some trace has failed."""

    def report(self, event: events.Occurrence) -> None:
        if isinstance(event, events.FailedTrace):
            self.needy.add(event.steps_passed)
        if isinstance(event, events.FOR_THE_WHOLE):
            self.whole.report(event)
        else:
            self.history.note(event)


class _Dispatcher(Dispatcher):
    """Where another would make the plain call, it leaves the steps to Python."""

    has_run = False

    def run_plain(self, statics: tuple[object, ...], dynamics: tuple[object, ...]) -> NoReturn:
        raise Declined

    def _is_inlined(self, call: Call) -> bool:
        if call.signature.level is Level.ABSTRACT or recorder.active():
            raise Declined
        return False

    def _specialize(self, call: Call) -> tuple[Specialization, events.Miss | None]:
        if ban.is_on() or context.running_plain():
            raise Declined
        return super()._specialize(call)

    def _runner(
        self, selection: Selection, call: Call, padded: Padded | None
    ) -> Callable[[Call], Any]:
        if selection.reason and not call.lengths:
            raise Broken((), _found(selection.reason, selection.reason.reason.name))
        self.has_run = True
        return super()._runner(selection, call, padded)

    def _run_without_signature(
        self, error: NotATreeError, statics: tuple[object, ...], dynamics: tuple[object, ...]
    ) -> NoReturn:
        raise error


class _Judge:
    """Decides whether a trace of the stretch is to be compiled."""

    def __init__(self, steps: Sequence[Step], outlined: Outlined, monitor: _Monitor) -> None:
        self.steps, self.outlined, self._monitor = steps, outlined, monitor
        self._built, self._misses_before = 0, monitor.whole.counters.snapshot().misses

    def vet(self, outcome: Trace | TraceFailure, call: Call, miss: events.Miss) -> None:
        if isinstance(outcome, TraceFailure):
            if not call.lengths:  # Otherwise it is made again unpadded.
                outcome.release()
                cause = outcome.refusal if outcome.refusal and outcome.is_final else outcome.cause
                why = _found(cause, outcome.explanation_for_file())
                raise Broken(self._at_fault(outcome), why, type(outcome.error))
            return
        if not jaxprs.computes(jaxprs.open_trace(outcome.traced)[0]):
            raise Broken(self.steps, NO_GAIN._replace(brief="no work on arrays"))
        if outcome.spec.calls_back:  # The callback would get the trace's copies of the variables.
            raise Broken((), _found(Reason.HOST_CODE(action="calls back")))
        if not call.lengths and (adrift := self._adrift(outcome, call)):
            raise Broken(self._last_to_assign(adrift), PLACED)
        literals = _variables_in(leaf_names(call, outcome.spec.literals))
        if varying := literals if miss.new_literals else literals & self.steps[0].varying:
            self._stop(varying, "the value of", onwards=False)
        self._built += 1
        signatures = self._monitor.whole.counters.snapshot().misses - self._misses_before
        hits = self._monitor.counters.snapshot().hits
        if self._built > FREE_COMPILES + signatures + hits // HITS_PER_COMPILE:
            is_shape = miss.reason.reason is Reason.NEW_SHAPE
            self._stop(_variables_in(miss.changed), "the shape of" if is_shape else "", is_shape)

    def _adrift(self, trace: Trace, call: Call) -> str | None:
        """An output that the plain call leaves free, and a program would commit to its devices."""
        spec, placements = trace.spec, call.signature.placements
        if not any(placements) or jax.device_count() == 1:
            return None
        others = len(spec.lifted) + len(spec.prologue.inputs)
        placed = [others + n for n, at in enumerate(spec.inputs) if placements[at]]
        arrays = abstract_arrays(trace)
        reached = jaxprs.outputs_reached(trace.traced.jaxpr, [*range(len(spec.lifted)), *placed])
        free = {id(each) for each, is_placed in zip(arrays, reached, strict=False) if not is_placed}
        values = spec.epilogue.build(arrays, call, spec.prologue.run(call) or ())[0] if free else ()
        pairs = zip(self.outlined.outputs, values, strict=False)
        return next((name for name, it in pairs if free & {*map(id, jax.tree.leaves(it))}), None)

    def _last_to_assign(self, name: str) -> Sequence[Step]:
        return [step for step in self.steps if name in step.stores][-1:]

    def _at_fault(self, failure: TraceFailure) -> Sequence[Step]:
        if isinstance(failure.error, OutputError):
            return self._last_to_assign(self.outlined.outputs[failure.error.position])
        return self.steps[failure.steps_passed :][:1]

    def _stop(self, variables: set[str], aspect: str, onwards: bool) -> NoReturn:
        """With `onwards`, what is computed from these variables keeps changing too."""
        variables &= {*self.outlined.inputs}
        affected, reached = [], {*variables}
        for step in self.steps:
            if step.reads & reached:
                affected.append(step)
                reached |= step.stores
        needy = [step for at, step in enumerate(self.steps) if at in self._monitor.needy]
        readers = [step for step in affected if step.reads & variables]
        if not onwards:
            affected = [step for step in needy if step in affected or not variables] or readers
        names = sorted(name for name in variables if not name.startswith("_specjit"))
        what = f"{aspect} {names[0]}".strip() if names else "something that it reads"
        raise Broken(affected or self.steps, _found(Reason.KEEPS_CHANGING(what=what)))


_RUN = """
def run(cells):
    try:
        inputs = ({inputs})
    except ValueError:  # One is unbound.
        raise Declined from None
    ({outputs}) = call(*inputs)
    ({dead}) = {nothing}
"""


def _is_object(value: object) -> bool:
    is_data = is_dynamic(value) or jax.tree_util.is_tree_node(type(value))
    return not (is_data or isinstance(value, tuple) or is_frozen(value))


class Stretch:
    def __init__(
        self,
        steps: Sequence[Step],
        outlined: Outlined,
        variables: Mapping[str, Any],
        whole: Monitor,
        options: Options,
    ) -> None:
        self.steps, self.end = steps, steps[-1].end
        # A static is keyed once, where C++ would ask for a literal leaf's key on each call.
        static = [name for name in outlined.inputs if _is_object(variables[name])]
        parameters = Parameters(
            outlined.function, static, has_lengths=bool(options.dynamic), auto=True
        )
        monitor = _Monitor(whole, options.maxsize)
        self.dispatcher = dispatcher = _Dispatcher(parameters, options, monitor, Fallback())
        dispatcher.builder.vet = _Judge(steps, outlined, monitor).vet
        if options.dynamic:
            dynamic, bind = Dynamic(dispatcher, True), make_binder(parameters, whole.name)
            call = lambda *inputs: dynamic.run(*bind(*inputs))  # noqa: E731
        else:
            call = make_caller(parameters, whole.name, dispatcher)

        def cells(names: Collection[str]) -> str:
            return "".join(f"cells[{[*variables].index(name)}].cell_contents, " for name in names)

        parts = {part: cells(getattr(outlined, part)) for part in ("inputs", "outputs", "dead")}
        text = _RUN.format(**parts, nothing=(None,) * len(outlined.dead))
        namespace: Any = {"call": call, "Declined": Declined}
        exec(compile(text, f"{__file__}:generated", "exec"), namespace)
        self.run: Callable[[Sequence[CellType]], None] = namespace.pop("run")
        """It takes its inputs from the cells of the `variables`, and puts its outputs there."""
