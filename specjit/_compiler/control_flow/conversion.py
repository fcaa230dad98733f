"""The state of one trace that converts Python's control flow."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from specjit._compiler.control_flow import numbers
from specjit._compiler.control_flow.doubles import Doubles
from specjit._compiler.control_flow.numbers import Bounds, Number
from specjit._compiler.control_flow.refusals import Note, Refusal
from specjit._compiler.rewrite.rewriter import Fork
from specjit._ground.jax_api import context
from specjit._ground.reasons import Cause


@dataclass(eq=False)
class Region:
    """An arm or a loop body that is being staged. It must change nothing but variables."""

    site: Fork
    is_while: bool
    """Whether it ends up inside a `while_loop`, which no reverse derivative can reach."""
    changed: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """By id, the older dicts and lists that it has changed, each with a copy from before."""


class Surroundings(NamedTuple):
    """What the trace knows of its call."""

    is_abstract: bool
    """Whether an outer transformation hides the values, and may yet batch the program."""
    may_be_transposed: bool
    is_literal: Callable[[Any], bool]
    """Whether Python, not JAX, computes a tracer in the plain call."""
    make_jaxpr: Callable[..., Any]
    """`jax.make_jaxpr(body)(*inputs)`, for a body that may select with masks."""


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

    def close(self) -> None:
        """Let go of the tracers, and of the frames that a refusal holds."""
        self.refusal, self.inner_traces = None, []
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
