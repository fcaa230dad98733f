"""One attempt to trace a call, which leaves the caller's arguments as they were."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from specjit._compiler.control_flow.refusals import Note
from specjit._compiler.shapes.interpreter import run_padded
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.trace import outputs
from specjit._compiler.trace.concretize import Concretizer, calls_user_back
from specjit._compiler.trace.converting import Converter, Converting
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.host_guards import Guard, HostCheck
from specjit._compiler.trace.outputs import Outputs
from specjit._compiler.trace.selections import NO_PLAN, SelectionPlan, Selections, can_select
from specjit._compiler.trace.symbols import Symbols
from specjit._ground.errors import UncompilableError
from specjit._ground.facts import monitoring
from specjit._ground.facts.reading import NOTHING_READ, Reading, changed_arguments
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import jaxprs, stages, tracer_hooks
from specjit._ground.jax_api.features import GUARDS
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Reason
from specjit._ground.signatures import variables
from specjit._ground.signatures.signature import Call, Level


class Mode(enum.Enum):
    """What a trace does when the function asks a tracer for its value."""

    JIT = "refuse, exactly as `jax.jit` does"
    REFUSE = "refuse, and fail if an `except` hides that"
    ANSWER = "work the value out, and add a guard or ask for a literal"


class TraceRequest(NamedTuple):
    """Describes one trace to try."""

    literals: tuple[int, ...] = ()
    """The scalar leaves that stay concrete."""
    mode: Mode = Mode.ANSWER
    converting: Converting = Converting.NO
    plan: SelectionPlan = NO_PLAN
    """What to assume of the lengths of its selections."""
    forced: Sequence[bool] | None = None
    """If given, the device checks every decision, and the first ones get these answers."""
    notes: tuple[Note, ...] = ()
    """Why the function keeps to guards, once its conversion has failed."""


@dataclass(frozen=True)
class Options:
    """The decorator's options, once they have been checked."""

    static: tuple[int | str, ...] = ()
    maxsize: int | None = 128
    auto: bool = True
    fallback: bool = True
    persist: bool = False
    buckets: tuple[Any, ...] = ()
    dynamic: bool | Mapping[str, tuple[int, ...]] = False
    ignore: tuple[str, ...] = ()
    generated: bool = False
    donate_argnums: tuple[int | str, ...] = ()
    in_shardings: object = None
    out_shardings: object = None
    jit_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those that `jax.jit` gets as they are."""

    @property
    def keyed(self) -> tuple[object, ...]:
        """All that shape a program. The order is part of stored digests."""
        own = self.generated, self.auto, self.static, self.donate_argnums, self.in_shardings
        return *own, self.out_shardings, self.buckets, self.jit_options, self.ignore

    @property
    def keywords(self) -> dict[str, Any]:
        """As a decorator takes them, and so as pickles have them."""
        own = dict(vars(self))
        return {**own.pop("jit_options"), **own}


class JitTarget(NamedTuple):
    """The function to trace, and the options that shape its trace."""

    name: str
    function: Callable[..., Any]
    options: Options = Options()
    factory: Reading = NOTHING_READ
    """What was read to make the function, if it is generated."""
    is_handed_out: bool = False
    """Whether the user gets the trace, and so may differentiate it, as `jax.export` can."""

    def jit(self, run: Callable[..., Any], input_names: Sequence[str], **options: Any) -> Any:
        """`run` stands for the function, and takes its arrays flat."""
        options |= self.options.jit_options
        return stages.fresh_jit(self.name, run, (self.function, input_names), **options)


@dataclass(frozen=True)
class ProgramSpec:
    """All there is to know about a program apart from its code."""

    inputs: tuple[int, ...]
    """The leaves that it takes."""
    literals: tuple[int, ...]
    """The scalar leaves whose values are built in."""
    guards: tuple[Guard, ...]
    host: HostCheck
    outputs: Outputs
    calls_back: bool = False
    """Whether it runs functions of the user's, which may hold their objects."""
    primitives: tuple[str, ...] = ()
    """The names and axes of those in the program, which tell it from others whatever its shapes."""
    lifted: tuple[Source, ...] = ()
    """The arrays that it takes first, which objects or globals hold."""
    has_masks: bool = False
    """Whether the shape of something in it depends on data, so that `jax.jit` cannot trace it."""
    is_rewritten: bool = False
    notes: tuple[Note, ...] = ()
    """What became of the function's loops and branches on arrays."""

    @classmethod
    def plain(cls, call: Call, out_tree: object) -> "ProgramSpec":
        """For a trace of JAX's own, which takes all the leaves and returns only arrays."""
        inputs, layout = tuple(range(len(call.leaves))), Outputs(out_tree, (), (), ())
        return cls(inputs, (), (), HostCheck(), layout)

    def arguments(self, call: Call) -> list[Any]:
        leaves = call.leaves
        if len(self.inputs) != len(leaves):
            leaves = [leaves[i] for i in self.inputs]
        if not self.lifted:
            return leaves
        roots = call.roots
        return [source.read(roots) for source in self.lifted] + leaves

    @property
    def is_for_every_call(self) -> bool:
        return not (self.literals or self.guards or self.host)

    @property
    def is_as_traced(self) -> bool:
        """Whether `jax.jit` would have made the same."""
        return self.is_for_every_call and not (self.has_masks or self.is_rewritten)


class Trace(NamedTuple):
    traced: Any
    """A `jax.stages.Traced` from the inputs to the result's arrays, then each guard's predicate."""
    spec: ProgramSpec
    input_options: dict[str, Any]


def leaf_names(call: Call, positions: Sequence[int]) -> list[str]:
    names = call.leaf_names()
    return [names[i] for i in positions]


def input_names(call: Call, spec: ProgramSpec) -> list[str]:
    return [*map(str, spec.lifted), *leaf_names(call, spec.inputs)]


def _input_options(call: Call, inputs: Sequence[int]) -> dict[str, Any]:
    donated = call.parameters.donated(call.dynamics)
    by_leaf = [flag for argument, flag in donated for _ in jax.tree.leaves(argument)]
    options = {"donate_argnums": tuple(n for n, i in enumerate(inputs) if by_leaf[i])}
    if (shardings := call.parameters.in_shardings(call.dynamics)) is not None:
        options["in_shardings"] = tuple(shardings[i] for i in inputs)
    return options


def trace_once(
    target: JitTarget, call: Call, recorder: Recorder, request: TraceRequest
) -> Trace | TraceFailure:
    literals, mode, converting, plan, forced, earlier_notes = request
    if jax.no_tracing.value:
        raise RuntimeError(f"re-tracing function {target.name}, but 'no_tracing' is set")
    inputs = tuple(i for i in call.array_positions() if i not in literals)
    outcome: ProgramSpec | TraceFailure | None = None
    symbols = Symbols(call)

    def run(*tracers: Any) -> list[Any]:
        nonlocal outcome
        concretizer = Concretizer(call, inputs, tracers, symbols, mode is Mode.ANSWER, forced)
        follows_numbers = mode is Mode.ANSWER and forced is None and GUARDS.is_on()
        selections = Selections(symbols, concretizer, plan)
        # A mask may pick a bucket's padding on some calls only, which no one check would see.
        selects = mode is Mode.ANSWER and not target.options.buckets and can_select()
        leaves = list(call.leaves)
        for position in literals:
            if isinstance(leaves[position], np.ndarray):  # It can be written to.
                leaves[position] = leaves[position].copy()
        for position, tracer in zip(inputs, tracers, strict=True):
            leaves[position] = (
                concretizer.numbers.follow(position, tracer) if follows_numbers else tracer
            )
        concretizer.stops_at_arrays = converting is Converting.WHEN_NEEDED
        converter = Converter(call, recorder, concretizer.is_literal, selections.make_jaxpr)
        wrap = converter.wrap if converting is Converting.YES else None
        try:
            with symbols, tracer_hooks.listening(concretizer), current.having(conversion=None):
                converter.mark_numbers(leaves := symbols.unpadded(leaves))
                with selections.allowed() if selects else contextlib.nullcontext():
                    arrays, layout = _run_once(
                        target.function, call, leaves, recorder, symbols, wrap
                    )
                    symbols.check(recorder, layout.tree)
            if mode is not Mode.JIT:
                concretizer.check_nothing_was_swallowed()
            if concretizer.wanted:
                raise UncompilableError(Reason.NEEDS_SCALAR())
            if layout.cuts and call.signature.level is Level.ABSTRACT:
                raise UncompilableError(Reason.DATA_DEPENDENT())
        except Exception as error:
            if (
                isinstance(error, jax.errors.NonConcreteBooleanIndexError)
                and target.options.buckets
            ):
                concretizer.refusal = Reason.MASK_ON_BUCKET()
            outcome = TraceFailure(
                error,
                literals,
                tuple(concretizer.guards),
                concretizer.host_check(),
                converter.notes or earlier_notes,
                concretizer.refusal,
                wanted=frozenset(concretizer.wanted),
                suspects=concretizer.suspects(error.__traceback__),
                plan=selections.better_plan,
                decides_on_arrays=concretizer.decides_on_arrays,
            )
            raise
        finally:
            concretizer.close()
            indices = symbols.guards.release()
        outcome = ProgramSpec(
            inputs,
            literals,
            tuple(concretizer.guards),
            concretizer.host_check(),
            layout,
            has_masks=bool(indices),
            is_rewritten=bool(wrap),
            notes=converter.notes or earlier_notes,
        )
        return [*arrays, *concretizer.predicates, *indices]

    options = _input_options(call, inputs)
    with monitoring.paused():  # Naming the leaves runs the user's rules, but not for the trace.
        names = leaf_names(call, inputs)
    jitted = target.jit(run, names, **options)
    try:
        traced = jitted.trace(*(call.leaves[i] for i in inputs))
    except Exception as error:
        if isinstance(outcome, TraceFailure):
            return outcome
        if isinstance(error, OverflowError):  # An argument that is too wide an int.
            return TraceFailure(error, literals, notes=earlier_notes)
        raise  # Not the function's doing: bad options, say.
    assert isinstance(outcome, ProgramSpec)
    if symbols.is_used:
        differentiable = call.signature.level is not Level.TOP or target.is_handed_out
        jitted = target.jit(_on_padding(traced, symbols, differentiable), names, **options)
        layout = outcome.outputs.with_shapes_of(traced, symbols.guards.is_selected)
        outcome = dataclasses.replace(outcome, outputs=layout)
        try:
            traced = jitted.trace(*(call.leaves[i] for i in inputs))
        except NoRuleError as error:
            return TraceFailure(error, literals, outcome.guards, outcome.host, earlier_notes)
    jaxpr = jaxprs.open_trace(traced)[0]
    equations = list(jaxprs.equations_in(jaxpr.eqns))
    runs_alone = call.signature.level is Level.TOP and mode is not Mode.JIT
    if runs_alone and any(map(_is_check, equations)):
        refusal = UncompilableError(Reason.HAS_CHECK())
        return TraceFailure(refusal, literals, outcome.guards, outcome.host, earlier_notes)
    spec = dataclasses.replace(
        outcome,
        calls_back=calls_user_back(jaxpr),
        primitives=tuple(sorted({*map(_outline, equations)})),
    )
    return Trace(traced, spec, options)


def _on_padding(traced: Any, symbols: Symbols, differentiable: bool) -> Callable[..., list[Any]]:
    """A trace with symbolic lengths, as a function that keeps the padding out of its results."""
    jaxpr, constants = jaxprs.open_trace(traced)

    def run(*inputs: Any) -> list[Any]:
        lengths = symbols.of_arguments(inputs[-1] if inputs else None)
        with symbols.watching():  # Derivative rules are traced only now.
            results = run_padded(jaxpr, constants, lengths, *inputs, differentiable=differentiable)
        return results[: len(results) - len(symbols.guards.selected)]

    return run


def _outline(equation: JaxprEqn) -> str:
    axes = [equation.params.get(name) for name in ("axes", "axis", "dimension", "dimensions")]
    return str(equation.primitive.name) + "".join(str(each) for each in axes if each is not None)


def _is_check(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "check" and not equation.params["debug"]


def _require_keys(recorder: Recorder) -> None:
    audit = recorder.audit
    if recorder.stops_at_unkeyable and audit.met_tracer:
        raise UncompilableError(Reason.LITERAL_HOLDS_TRACER())
    if recorder.stops_at_unkeyable and audit.unkeyable:
        raise outputs.UnkeyableReadError(Reason.UNKEYABLE(problem=audit.unkeyable[0]))


def _run_once(
    function: Callable[..., Any],
    call: Call,
    leaves: list[Any],
    recorder: Recorder,
    symbols: Symbols,
    wrap: Callable[[Any], Any] | None,
) -> tuple[list[Any], Outputs]:
    _require_keys(recorder)
    if ignored := recorder.arguments.ignored:
        leaves = [ignored.get(id(leaf), [leaf])[0] for leaf in leaves]
    arguments = variables.share(call.signature.tree.unflatten(leaves), call.signature.aliases)
    with monitoring.paused():
        changes = outputs.Mutations(arguments)
    try:
        with recorder.stoppable():
            result = call.run(function, arguments, wrap)
        _require_keys(recorder)
        if changed := changed_arguments(recorder):
            raise outputs.ChangesLiteralsError(changed)
    finally:
        with monitoring.paused():
            recorder.writes.restore_scratch()
            recorder.writes.restore_arguments()
    with monitoring.paused():
        outputs.require_tree(result, "its result")
        donated = [argument for argument, flag in call.parameters.donated(arguments) if flag]
        updates = changes.updates(donated)
    return outputs.split(result, updates, recorder, changes.variables, symbols.trimmed)


def abstract_arrays(trace: Trace) -> list[jax.ShapeDtypeStruct]:
    arrays = list(trace.traced.out_info)
    return arrays[: len(arrays) - len(trace.spec.guards)]
