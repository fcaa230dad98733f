"""What a trace must see to if it is of a stretch, whose variables go back to Python."""

from collections.abc import Callable, Container
from types import FunctionType
from typing import Any

import jax
import numpy as np

from specjit._compiler.trace import outputs
from specjit._compiler.values.stand_ins import HostArray
from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.facts import journal, monitoring
from specjit._ground.facts.recorder import Recorder
from specjit._ground.jax_api import trees
from specjit._ground.jax_api.dimension_hooks import is_length
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import is_frozen
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason, with_article


class OutputError(UncompilableError):
    """A program could not give Python the value of one of the stretch's variables."""

    def __init__(self, cause: Cause, position: int) -> None:
        super().__init__(cause)
        self.position = position


class Progress:
    """Counts the steps that have passed with no objection."""

    def __init__(self, objects: Callable[[], bool]) -> None:
        self.steps, self.objects = 0, objects


def passed() -> None:
    """A stretch calls this after each step."""
    if progress := current.progress:
        with monitoring.paused():
            progress.steps += not progress.objects()


def _metadata(tree: Any) -> list[tuple[type, Any]]:
    own = [data] if (data := tree.node_data()) and not is_frozen(data[1]) else []
    return own + [each for child in tree.children() for each in _metadata(child)]


class Outputs:
    """A whole function's caller expects a copy or an array. The steps after a stretch do not."""

    def __init__(
        self, outcome: outputs.Outcome, recorder: Recorder, given: Any, mixed: Container[int]
    ) -> None:
        """`given` is the arguments' tree. `mixed` are arrays that may be Python numbers instead."""
        self._outcome, self._recorder, self._mixed = outcome, recorder, mixed
        self._given = _metadata(given)

    def check(self) -> None:
        outcome: Any = self._outcome
        for position, value in enumerate(outcome.result):
            if what := self._objection(value):
                raise OutputError(Reason.PYTHONS_VALUE(what=what), position)
        for _, value in outcome.writes:
            if what := self._objection(value):
                raise UncompilableError(Reason.PYTHONS_VALUE(what=what))

    def _objection(self, value: Any) -> str | None:
        outcome, cls = self._outcome, type(value)
        if id(value) in outcome.given or id(value) in outcome.arrays:
            return None
        if is_length(value):
            return "a length that only the program knows"
        if id(value) in self._mixed:
            return "a value that is a Python number on some paths only"
        if cls is HostArray or issubclass(cls, np.ndarray):  # Python may write to it or to a view.
            return "a NumPy array"
        if value is None or not jax.tree_util.is_tree_node(cls):
            is_fine = outputs.can_be_rebuilt(value, self._recorder) and not self._is_new_code(value)
            return None if is_fine else with_article(cls.__name__)
        children, metadata = jax.tree_util.flatten_one_level(value)
        if not self._is_whole(value, children, metadata):
            return with_article(cls.__name__)
        return next(filter(None, map(self._objection, children)), None)

    def _is_new_code(self, value: object) -> bool:
        """It would go on reading the trace's variables, and not Python's."""
        function = origins.unbound(value)
        is_new = type(function) is FunctionType and self._recorder.facts.path_to(function) is None
        return is_new and "<locals>" in function.__qualname__

    def _is_whole(self, node: object, children: Any, metadata: object) -> bool:
        """Whether unflattening makes such an object again."""
        if type(node) in (dict, list, tuple):
            return not journal.holds_tracer(metadata)
        leaf = jax.tree.structure(0)
        tree = trees.tree_node(data := (type(node), metadata), [leaf] * len(children))
        is_known = is_frozen(metadata) or any(data == each for each in self._given)
        if not is_known and journal.holds(metadata, self._is_of_the_trace):
            return False
        if not kinds.is_users_class(type(node)) or isinstance(node, tuple):
            return True
        return (
            kinds.instance_dict(node).keys() <= kinds.instance_dict(tree.unflatten(children)).keys()
        )

    def _is_of_the_trace(self, part: object) -> bool:
        return issubclass(type(part), jax.core.Tracer) or self._is_new_code(part)
