"""One attempt to trace a call, which leaves the caller's arguments as they were."""

import contextlib
import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from specjit._compiler.control_flow.conversion import Attempt, Surroundings
from specjit._compiler.control_flow.refusals import Note
from specjit._compiler.shapes.interpreter import run_padded
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.trace.concretize import Concretizer
from specjit._compiler.trace.converting import Converter, Converting
from specjit._compiler.trace.epilogue import Epilogue
from specjit._compiler.trace.failure import TraceFailure
from specjit._compiler.trace.long_loops import LongLoop, TripCounter
from specjit._compiler.trace.running import Run
from specjit._compiler.trace.selections import NO_PLAN, SelectionPlan, Selections, can_select
from specjit._compiler.trace.symbols import Symbols
from specjit._compiler.values.kinds import Kinds
from specjit._compiler.values.prologue import Computed, Guard, Prologue
from specjit._compiler.values.values import Values
from specjit._ground.errors import UncompilableError
from specjit._ground.facts import monitoring
from specjit._ground.facts.facts import Failure, Subject
from specjit._ground.facts.reading import NOTHING_READ, Reading
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import avals, context, jaxprs, stages, tracer_hooks
from specjit._ground.jax_api.features import GUARDS
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Reason
from specjit._ground.signatures.signature import WIDE_INT, Call, Level, is_host_scalar


class Mode(enum.Enum):
    """What a trace does when the function asks a tracer for its value."""

    JIT = "refuse, exactly as `jax.jit` does"
    REFUSE = "refuse, and fail if an `except` hides that"
    ANSWER = "work the value out, and add a guard or ask for a literal"


class TraceRequest(NamedTuple):
    """Describes one trace to try."""

    literals: tuple[int, ...] = ()
    """The scalars that stay concrete: leaves, and after those the `held` ones."""
    mode: Mode = Mode.ANSWER
    converting: Converting = Converting.NO
    plan: SelectionPlan = NO_PLAN
    """What to assume of the lengths of its selections."""
    forced: Sequence[bool] | None = None
    """If given, the device checks every decision, and the first ones get these answers."""
    notes: tuple[Note, ...] = ()
    """Why the function keeps to guards, once its conversion has failed."""
    held: tuple[Source, ...] = ()
    """Where objects and globals hold numbers that change."""
    is_lenient: bool = False
    """Whether a stand-in also passes for a JAX array."""
    shares: bool = False
    """Whether arguments that are one object are one in the trace too."""
    attempt: Attempt = Attempt(rolls=False)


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
    is_stretch: bool = False
    """No decorator takes this. It is for a part of a function that runs in segments."""

    @property
    def keyed(self) -> tuple[object, ...]:
        """All that shape a program. The order is part of stored digests."""
        own = self.generated, self.auto, self.static, self.donate_argnums, self.in_shardings
        return *own, self.out_shardings, self.buckets, self.jit_options, self.ignore

    @property
    def keywords(self) -> dict[str, Any]:
        """As a decorator takes them, and so as pickles have them."""
        own = {name: value for name, value in vars(self).items() if name != "is_stretch"}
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

    @property
    def is_pythons(self) -> bool:
        """Whether a call has Python's meaning. If not, it has `jax.jit`'s."""
        return self.options.auto and not self.is_handed_out and GUARDS.is_on()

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
    prologue: Prologue
    epilogue: Epilogue
    kinds: Kinds = dataclasses.field(default_factory=Kinds)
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
        return cls(tuple(range(len(call.leaves))), (), (), Prologue(), Epilogue(out_tree))

    def arguments(self, call: Call, computed: Computed | None = None) -> list[Any]:
        """The lifted arrays, what the prologue has `computed`, and the leaves."""
        leaves = call.leaves
        if len(self.inputs) != len(leaves):
            leaves = [leaves[i] for i in self.inputs]
        if count := len(self.prologue.inputs):
            leaves = [*(computed or self.prologue.run(call) or ())[:count], *leaves]
        if not self.lifted:
            return leaves
        roots = call.roots
        return [source.read(roots) for source in self.lifted] + leaves

    def for_kinds_of(self, call: Call) -> "ProgramSpec | None":
        """The same program, for a call that may have NumPy's leaves for JAX's or the reverse."""
        if (hosts := call.signature.hosts) == self.kinds.hosts:
            return self
        if (changed := self.kinds.changed_in(call.signature)) is None:
            return None
        is_literal_alike = changed.isdisjoint(self.literals)
        kinds = dataclasses.replace(self.kinds, hosts=hosts, watched=self.kinds.watched - changed)
        spec = dataclasses.replace(self, prologue=self.prologue.without(changed), kinds=kinds)
        return spec if is_literal_alike else None

    @property
    def is_for_every_call(self) -> bool:
        return not (self.literals or self.guards or self.prologue)

    @property
    def is_as_traced(self) -> bool:
        """Whether the first kind of trace that is tried gives it."""
        needs_values = self.literals or self.guards or self.prologue.guards
        return not (needs_values or self.has_masks or self.is_rewritten)


class Trace(NamedTuple):
    traced: Any
    """A `jax.stages.Traced` from the inputs to the result's arrays, then each guard's predicate."""
    spec: ProgramSpec
    input_options: dict[str, Any]
    overwritten: Sequence[Failure] = ()
    """The facts that its epilogue ends."""
    held: tuple[Source, ...] = ()
    """The numbers on objects and in globals that it does not have built in."""

    @property
    def unsettled(self) -> list[Subject]:
        """What it has built in, and changes. So does a container that it makes another tree of."""
        facts = (each for each in self.overwritten if not each.is_new_array)
        return [each[:2] for each in facts if each.source not in self.held]


def leaf_names(call: Call, positions: Sequence[int]) -> list[str]:
    names = call.leaf_names()
    return [names[i] for i in positions]


def input_names(call: Call, spec: ProgramSpec) -> list[str]:
    return [*map(str, spec.lifted), *spec.prologue.inputs, *leaf_names(call, spec.inputs)]


def _input_options(call: Call, inputs: Sequence[int]) -> dict[str, Any]:
    donated = call.parameters.donated(call.dynamics)
    by_leaf = [flag for argument, flag in donated for _ in jax.tree.leaves(argument)]
    options = {"donate_argnums": tuple(n for n, i in enumerate(inputs) if by_leaf[i])}
    if (shardings := call.parameters.in_shardings(call.dynamics)) is not None:
        options["in_shardings"] = tuple(shardings[i] for i in inputs)
    return options


def with_first_inputs(options: Mapping[str, Any], count: int) -> dict[str, Any]:
    """For a program that takes so many more inputs before its others."""
    options = {**options, "donate_argnums": tuple(n + count for n in options["donate_argnums"])}
    if "in_shardings" in options:
        options["in_shardings"] = (None,) * count + options["in_shardings"]
    return options


def _leaves_for_function(
    call: Call, request: TraceRequest, tracers: Mapping[int, Any], symbols: Symbols, values: Values
) -> list[Any]:
    leaves = symbols.unpadded([tracers.get(*pair) for pair in enumerate(call.leaves)])
    if lengths := call.lengths:
        values.follow_lengths(dict(zip(lengths.names, lengths.ranges, strict=True)))
    for at in call.array_positions()[: -1 if lengths else None]:
        if at in request.literals:  # An array can be written to.
            leaves[at] = np.copy(leaves[at]) if type(leaves[at]) is np.ndarray else leaves[at]
        elif request.mode is not Mode.JIT and request.forced is None and GUARDS.is_on():
            leaves[at] = values.follow(at, leaves[at] if at in tracers else None, call.abstract)
    return leaves


def _surroundings(
    target: JitTarget,
    call: Call,
    request: TraceRequest,
    concretizer: Concretizer,
    selections: Selections,
) -> Surroundings:
    is_abstract = call.signature.level is Level.ABSTRACT
    has_plain_call = not (is_abstract or target.is_handed_out)
    # The calls that fail one trace's assumptions may pass those of a more cautious one.
    question = f"assumptions at caution {request.attempt.caution}"
    return Surroundings(
        is_abstract,
        call.signature.may_be_transposed,
        target.is_handed_out,
        has_plain_call and target.options.fallback and not call.lengths,
        request.attempt,
        concretizer.is_literal,
        selections.make_jaxpr,
        selections.select,
        concretizer.want_literal,
        concretizer.count_guards,
        (lambda failed, line: concretizer.guard(failed, bool, line, question))
        if has_plain_call
        else None,
    )


def trace_once(
    target: JitTarget, call: Call, recorder: Recorder, request: TraceRequest
) -> Trace | TraceFailure:
    mode, converting, earlier_notes = request.mode, request.converting, request.notes
    if jax.no_tracing.value:
        raise RuntimeError(f"re-tracing function {target.name}, but 'no_tracing' is set")
    literals = tuple(i for i in request.literals if i < len(call.leaves))
    wide = [
        i for i, kind in enumerate(call.signature.leaves) if kind is WIDE_INT and target.is_pythons
    ]
    inputs = tuple(i for i in call.array_positions() if i not in (*literals, *wide))
    numbered = enumerate(request.held, len(call.leaves))
    held = {origin: source for origin, source in numbered if origin not in request.literals}
    outcome: ProgramSpec | TraceFailure | None = None
    symbols, overwritten, examples = Symbols(call), list[Failure](), list[Any]()

    def run(*tracers: Any) -> list[Any]:
        nonlocal outcome
        follows = target.options.auto and mode is not Mode.JIT
        values = Values(call, follows, target.is_pythons, request.is_lenient, mode is Mode.ANSWER)
        concretizer = Concretizer(call, inputs, tracers, symbols, values, request.forced)
        concretizer.stops_at_arrays = converting is Converting.WHEN_NEEDED
        concretizer.may_guess = not target.options.is_stretch
        selections = Selections(symbols, concretizer, request.plan)
        # A mask may pick a bucket's padding on some calls only, which no one check would see.
        selects = mode is Mode.ANSWER and not target.options.buckets and can_select()
        around = _surroundings(target, call, request, concretizer, selections)
        converter = Converter(call, recorder, around)
        is_counting = request.attempt.rolls and converting is not Converting.YES
        recorder.on_trip = TripCounter(sys._getframe()).reached if is_counting else None
        wrap = converter.wrap if converting is Converting.YES else None
        running = Run(call, recorder, values, concretizer, symbols, target.options, literals)
        try:
            with symbols, tracer_hooks.listening(concretizer), current.having(conversion=None):
                given = dict(zip(inputs, tracers, strict=True))
                leaves = _leaves_for_function(call, request, given, symbols, values)
                converter.mark_numbers(leaves)
                with selections.allowed() if selects else contextlib.nullcontext():
                    arrays, epilogue = running.run(
                        target.function, leaves, held, request.shares, wrap, converter
                    )
            if mode is not Mode.JIT:
                concretizer.check_nothing_was_swallowed()
            if values.wanted:
                raise UncompilableError(Reason.NEEDS_SCALAR())
            if epilogue.cuts and call.signature.level is Level.ABSTRACT:
                raise UncompilableError(Reason.DATA_DEPENDENT())
        except LongLoop:
            stop = UncompilableError(Reason.STATIC_LOOP())
            outcome = TraceFailure(stop, request.literals, has_long_loop=True, steps_passed=0)
            raise UncompilableError(Reason.STATIC_LOOP()) from None
        except Exception as error:
            is_mask = isinstance(error, jax.errors.NonConcreteBooleanIndexError)
            suspects = concretizer.suspects(error.__traceback__)
            # A Python number there is better made a literal.
            is_literal = bool(suspects) and is_host_scalar(values.given[suspects[0]])
            outcome = TraceFailure(
                error,
                request.literals,
                tuple(concretizer.guards),
                values.prologue(is_finished=False),
                converter.notes or earlier_notes,
                Reason.MASK_ON_BUCKET()
                if is_mask and target.options.buckets
                else concretizer.refusal,
                wanted=frozenset(values.wanted),
                suspects=suspects,
                has_moving_slice=avals.is_about_slices(error) and not is_literal,
                plan=selections.better_plan,
                decides_on_arrays=concretizer.decides_on_arrays,
                could_follow_calls=values.could_follow_calls,
                could_be_lenient=values.has_denied
                and not (values.has_raised or target.options.is_stretch),
                has_rolled=converter.has_rolled,
                steps_passed=running.progress.steps,
            )
            raise
        else:
            outcome = ProgramSpec(
                inputs,
                literals,
                tuple(concretizer.guards),
                values.prologue(),
                epilogue,
                values.kinds(),
                has_masks=bool(symbols.guards.selected),
                is_rewritten=bool(wrap),
                notes=converter.notes or earlier_notes,
            )
            overwritten[:], (computed, examples[:]) = running.overwritten, values.inputs()
        finally:
            recorder.on_trip = None
            concretizer.close()
            values.close()
            indices = symbols.guards.release()
        return [*arrays, *concretizer.predicates, *indices, *computed]

    options = _input_options(call, inputs)
    with monitoring.paused():  # Naming the leaves runs the user's rules, but not for the trace.
        names = leaf_names(call, inputs)
    leaves = [call.leaves[i] for i in inputs]
    try:
        # A jitted helper must not keep what it read in another trace, where that was a stand-in.
        with context.afresh() if request.held else contextlib.nullcontext():
            traced = target.jit(run, names, **options).trace(*leaves)
    except Exception as error:
        if isinstance(outcome, TraceFailure):
            return outcome
        if isinstance(error, OverflowError):  # An argument that is too wide an int.
            return TraceFailure(error, literals, notes=earlier_notes)
        raise  # Not the function's doing: bad options, say.
    assert isinstance(outcome, ProgramSpec)
    decided = literals, outcome.guards, outcome.prologue, earlier_notes
    if symbols.is_used or examples:
        differentiable = call.signature.level is not Level.TOP or target.is_handed_out
        run_again = _restaged(traced, len(examples), symbols, differentiable)
        options = with_first_inputs(options, len(examples))
        if symbols.is_used:
            epilogue = outcome.epilogue.with_shapes_of(
                traced, len(examples), symbols.guards.is_selected
            )
            outcome = dataclasses.replace(outcome, epilogue=epilogue)
        try:
            jitted = target.jit(run_again, input_names(call, outcome), **options)
            traced = jitted.trace(*examples, *leaves)
        except NoRuleError as error:
            return TraceFailure(error, *decided)
    jaxpr = jaxprs.open_trace(traced)[0]
    equations = list(jaxprs.equations_in(jaxpr.eqns))
    runs_alone = call.signature.level is Level.TOP and mode is not Mode.JIT
    if runs_alone and any(map(_is_check, equations)):
        return TraceFailure(UncompilableError(Reason.HAS_CHECK()), *decided)
    # What follows a stretch may print, or refill a buffer that the program reads in place.
    has_buffers = any(isinstance(each, np.ndarray) and each.ndim for each in (*examples, *leaves))
    waits = target.options.is_stretch and bool(has_buffers or jaxpr.effects)
    spec = dataclasses.replace(
        outcome,
        epilogue=dataclasses.replace(outcome.epilogue, waits=waits),
        calls_back=jaxprs.calls_user_back(jaxpr),
        primitives=tuple(sorted({*map(_outline, equations)})),
    )
    return Trace(traced, spec, options, overwritten, tuple(held.values()))


def _restaged(
    traced: Any, count: int, symbols: Symbols, differentiable: bool
) -> Callable[..., list[Any]]:
    """A trace as a function that first takes the `count` values from the prologue.

    If it has symbolic lengths, the function keeps the padding out of its results.
    """
    closed, constants = jaxprs.open_trace(traced)
    jaxpr = jaxprs.last_outputs_as_inputs(closed, count)

    def run(*inputs: Any) -> list[Any]:
        if not symbols.is_used:
            return jaxprs.evaluate(jaxpr, [*constants, *inputs], jaxprs.bind)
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


def abstract_arrays(trace: Trace) -> list[jax.ShapeDtypeStruct]:
    arrays = list(trace.traced.out_info)
    return arrays[: len(arrays) - len(trace.spec.guards)]
