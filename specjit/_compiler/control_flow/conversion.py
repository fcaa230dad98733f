"""The state of one trace that converts Python's control flow."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

import jax
from jax import Array

from specjit._compiler.control_flow import numbers
from specjit._compiler.control_flow.doubles import Doubles
from specjit._compiler.control_flow.numbers import Bounds, Number
from specjit._compiler.control_flow.refusals import GiveUp, Note, Refusal
from specjit._compiler.rewrite.rewriter import Fork
from specjit._ground.jax_api import context
from specjit._ground.reasons import Cause


@dataclass(eq=False)
class Region:
    """An arm or a loop body that is being staged. It must change nothing but variables."""

    site: Fork
    changed: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """By id, the older dicts and lists that it has changed, each with a copy from before."""
    masks: list[Any] = field(default_factory=list)
    """Those of its slices."""


MOST_CAUTION = 2


class Attempt(NamedTuple):
    """How much one trace ventures. Each field changes for the next if it led to a failure."""

    rolls: bool = True
    """Whether long loops are rolled, though they decide on nothing."""
    caution: int = 0
    """The higher, the more room it gives to lists and to slices of unknown width."""
    widens_ints: bool = True
    """Whether a Python int may join an array of floats, so long as nothing can tell."""


class Surroundings(NamedTuple):
    """What the trace knows of its call."""

    is_abstract: bool
    """Whether an outer transformation hides the values, and may yet batch the program."""
    may_be_transposed: bool
    is_handed_out: bool
    may_give_up: bool
    """Whether the call can run in segments instead."""
    attempt: "Attempt"
    is_literal: Callable[[Any], bool]
    """Whether Python, not JAX, computes a tracer in the plain call."""
    make_jaxpr: Callable[..., Any]
    """`jax.make_jaxpr(body)(*inputs)`, for a body that may select with masks."""
    select: Callable[[Any, int], Any]
    """The indices of a mask that selects at least so many. None if it cannot be a selection."""
    want_literal: Callable[[Any], None]
    """If Python computes the tracer in the plain call, has the trace made again with its value."""
    count_guards: Callable[[], int]
    guard: Callable[[Any, tuple[str, int]], bool | None] | None
    """This call's value of a traced bool, which each call will check."""

    @property
    def is_most_cautious(self) -> bool:
        return self.attempt.caution == MOST_CAUTION


class Conversion:
    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings, self._trace = surroundings, context.current_trace()
        self.regions: list[Region] = []
        self.inner_traces: list[Any] = []
        """Those of all regions so far."""
        self.bounds: list[Bounds] = []
        """What the tests around this point have shown."""
        self.clock = itertools.count()
        self.decisions: list[float] = []
        """The `since` of each that was staged."""
        self.peeling = 0
        """How many loops are running a first trip by itself."""
        self.refusal: Refusal | None = None
        """The one on its way out, which the user's `except` or `finally` may have dropped."""
        self.is_aborted = False
        self.refused: dict[Fork, Cause] = {}
        self.notes: dict[tuple[str, int, str], Cause | None] = {}
        self.unconverted: dict[tuple[str, int], Cause] = {}
        """By their places, why functions were not rewritten."""
        self.promoted: set[Any] = set()
        """The dtypes of the weakly typed values that were joined with strongly typed ones."""
        # Each of these is by id, and holds its objects so that the ids stay theirs.
        self.marks: dict[int, tuple[Any, Number]] = {}
        self.created_in: dict[int, tuple[Any, Region | None]] = {}
        """The containers and iterators that the function made, each with the region it was in."""
        self.own_lists: dict[int, Any] = {}
        """The lists that just one variable refers to."""
        self.joined: dict[int, Any] = {}
        """The values that stand for several objects, and the containers among those objects."""
        self.numpy_arrays: dict[int, Any] = {}
        """The joined values that may be a NumPy array of the caller's."""
        self.host_numbers: dict[int, tuple[Any, Number]] = {}
        self.doubles = Doubles()
        self.has_growing_lists = False
        self.limits_lists = False
        """Whether some loop may end long before its bound, and a list's buffer is then a guess."""
        self.failed = CellType()
        """See `assumptions`."""
        self.has_guessed = self.has_rolled = False
        self.masks: list[Any] = []
        self.has_loose_slices = self.trusts_slices = False
        """Whether some slice may be cut short at an edge, and whether to assume that none is."""
        self.unlike_numpy = 0
        """How often a NumPy argument has been indexed as if it were JAX's."""
        self.costlier = 0
        """How often something was staged that is far quicker if the counter is a constant."""
        self.trips_around, self.trips_inside = 1, 1
        """Of the loops that hold this point, and the most of any nest that has run since it."""
        self.given_up: GiveUp | None = None

    def close(self) -> None:
        """Let go of the tracers, and of the frames that a refusal holds."""
        self.refusal, self.inner_traces, self.masks = None, [], []
        self.given_up, self.failed = None, CellType()
        for table in self.marks, self.created_in, self.own_lists, self.joined, self.host_numbers:
            table.clear()
        self.doubles.clear()
        self.numpy_arrays.clear()

    @contextlib.contextmanager
    def attempting(self) -> Iterator[None]:
        """If staging is refused in here, what it had noted is forgotten."""
        saved = dict(self.notes), dict(self.joined), set(self.promoted), list(self.decisions)
        try:
            yield
        except Refusal:
            self.notes, self.joined, self.promoted, self.decisions = saved
            raise

    @contextlib.contextmanager
    def within_loop(self, trips: int | None) -> Iterator[None]:
        """For one trip. Afterwards, `trips_inside` is for that trip."""
        around, self.trips_inside = self.trips_around, 1
        self.trips_around *= trips or 1
        try:
            yield
        finally:
            self.trips_around = around

    @property
    def region(self) -> Region | None:
        return self.regions[-1] if self.regions else None

    @property
    def is_transformed(self) -> bool:
        """Whether the function itself has put this point under `vmap`, `grad` or the like."""
        return context.is_transformed_since(self._trace)

    def decisions_from_now(self) -> Callable[[], bool]:
        """Will tell whether one was staged on arrays, or on a number that varies already."""
        now, count = next(self.clock), len(self.decisions)
        return lambda: any(since < now for since in self.decisions[count:])

    @property
    def may_be_differentiated(self) -> bool:
        outside = self.surroundings
        return outside.may_be_transposed or outside.is_handed_out or self.is_transformed

    def give_up(self, reason: Cause) -> GiveUp:
        self.given_up = GiveUp(reason)  # The user's `except` or `finally` may drop it.
        return self.given_up

    def refuse(self, reason: Cause, kind: type[Refusal] = Refusal) -> Refusal:
        self.refusal = kind(reason)
        return self.refusal

    def abort(self, reason: Cause) -> None:
        """Something may have happened that cannot be taken back, short of a new trace."""
        self.is_aborted = True
        self.refuse(reason)

    def note(self, site: Fork, reason: Cause | None = None) -> None:
        key = site.file, site.line, site.kind
        self.notes[key] = self.notes.get(key) or reason

    def all_notes(self) -> tuple[Note, ...]:
        functions = {(*place, "function"): why for place, why in self.unconverted.items()}
        return tuple(Note(*key, why) for key, why in sorted((self.notes | functions).items()))

    def mark(self, tracer: Array, number: Number) -> Any:
        self.marks[id(tracer)] = tracer, number
        return tracer

    def number_of(self, value: object) -> Number | None:
        """What is known of a marked tracer, here."""
        if (marked := self.marks.get(id(value))) is None:
            return None
        interval = marked[1].interval
        for bounds in self.bounds:
            interval = interval.meet(bounds.get(id(value), (None, numbers.EVERYTHING))[1])
        if interval == marked[1].interval or interval.low > interval.high:
            return marked[1]
        return dataclasses.replace(marked[1], interval=interval)

    def holds_marks(self, value: object) -> bool:
        return bool(self.marks) and any(id(leaf) in self.marks for leaf in leaves_of(value))

    def is_older(self, container: object) -> bool:
        """Whether it is known to have been made outside the regions that have ended."""
        created = self.created_in.get(id(container))
        return created is not None and created[1] in (None, *self.regions)

    def note_new(self, value: object) -> Any:
        self.created_in[id(value)] = value, self.region
        return value


def leaves_of(value: Any) -> Iterator[Any]:
    """Like `jax.tree.leaves`, but a dict's keys need not sort."""
    if type(value) in (dict, list, tuple):
        for item in value.values() if type(value) is dict else value:
            yield from leaves_of(item)
    elif jax.tree_util.is_tree_node(type(value)) or isinstance(value, tuple):
        yield from jax.tree.leaves(value)
    else:
        yield value
