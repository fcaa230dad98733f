"""Answers the code that asks a Python number or a NumPy array for its value or its text."""

import contextlib
import operator
from collections.abc import Callable
from types import FrameType
from typing import Any

from specjit._compiler.values.kinds import Use
from specjit._compiler.values.operations import Operations
from specjit._compiler.values.prologue import Guard
from specjit._compiler.values.stand_ins import HostNumber, HostValue
from specjit._ground import origins
from specjit._ground.errors import UncompilableError
from specjit._ground.integrations import for_module
from specjit._ground.jax_api.tracer_hooks import Silent
from specjit._ground.python.trace_state import current


class Values(Operations):
    """Follows all those of one trace."""

    def needs_real(self, value: HostValue) -> None:
        """No stand-in will do. This raises nothing, and the trace goes on to its end."""
        if self._is_assumed(value):
            self._note(Use.IN_JAX, value)
        elif self.is_pythons:
            with contextlib.suppress(UncompilableError):
                self._literal(value)

    def is_decided_on_host(self, value: HostValue) -> bool:
        return not self._is_assumed(value) and (
            self.is_number(value) or not (value.state.is_staged and value.state.is_exact)
        )

    def decided_by_program(self, value: HostValue) -> Any:
        self._note(Use.ALIKE, value)
        return self.as_array(value)

    def decide(self, value: HostValue, wanted: Callable[[Any], Any]) -> Any:
        """`wanted(value)`, with a guard or a literal that keeps it right for later calls."""
        asker, expression = origins.asker().f_code, value.state.expression
        # JAX and its libraries try `int(x)` to look for a shortcut, and cope if it fails.
        is_tentative = origins.is_jax(asker.co_filename) or not self.answers
        if wanted is not bool and is_tentative and not (self.is_open and self._is_wide(value)):
            with current.having(tracer_listeners=tuple(map(Silent, current.tracer_listeners))):
                return wanted(self.as_array(value))
        if not (self.is_open and self.is_decided_on_host(value)):
            return wanted(self.decided_by_program(value))
        is_int = wanted in (int, operator.index)
        if not (
            wanted is bool or (is_int and not (expression.is_one_to_one and self.is_number(value)))
        ):
            self.could_follow_calls |= not (is_int or origins.is_library_file(asker.co_filename))
            return wanted(self._literal(value))
        name = "bool" if wanted is bool else "int"
        wanted(self.like(value))  # A float is no index.
        self._note(Use.ON_HOST, value)
        question = self._expressions.add(f"{name}({expression.name})", [expression])
        self._evaluated(question, name, [value])
        answer = wanted(self.example(value))
        if not self.may_decide():
            return wanted(self.as_array(value))
        if self._expressions.require(question, f"{{}} == {answer}"):
            self.guards.append(Guard(int(answer), wanted is bool, *origins.asking_line()))
        return answer

    def text(self, value: HostValue, show: Callable[[Any], str]) -> str:
        asker = origins.asker()
        if _ignores_values(asker) or not (
            self.shows_itself(value, asker) and self.is_number(value)
        ):
            return show(self.as_array(value)) if self.is_open else "a value of a finished trace"
        self.texts.add(text := show(self._literal(value)))
        return text

    def hash_of(self, value: HostValue) -> int:
        """A cache of traces may go by identity, since a miss there does no harm."""
        is_cache = _ignores_values(origins.asker())
        return id(value) >> 4 if is_cache or not self.is_open else hash(self._literal(value))

    def call_method(self, name: str, value: HostValue, /, *args: Any, **kwargs: Any) -> Any:
        if name == "item" and not args and value.state.dtype.kind in "biu":  # It may be a size.
            return self.decide(value, bool if value.state.dtype == bool else int)
        return super().call_method(name, value, *args, **kwargs)


def is_number(value: Any) -> bool:
    """Whether it stands for a scalar that the prologue has."""
    return type(value) is HostNumber and value.owner.is_number(value)


def _ignores_values(asker: FrameType) -> bool:
    function = asker.f_globals.get("__name__"), asker.f_code.co_name
    is_listed = function in for_module(function[0]).ignores_values
    return is_listed or origins.is_jax(asker.f_code.co_filename)
