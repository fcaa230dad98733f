"""`type(x)` and `x is y` can tell a stand-in from its value, and none of its hooks hears them."""

import builtins
import dis
import inspect
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import jax

from specjit._compiler.trace.arguments import Arguments
from specjit._compiler.values.stand_ins import is_host
from specjit._compiler.values.values import Values
from specjit._ground.facts import journal
from specjit._ground.facts.sites import ANYTHING, Operand, Probe
from specjit._ground.jax_api.buffers import ConcreteArray
from specjit._ground.reasons import Reason

UNKNOWN = object()
_OUTLINE = "shape", "size", "ndim", "dtype"


def value_of(operand: Operand, frame: FrameType) -> Any:
    """Without running any of the user's code."""
    if operand is ANYTHING:
        return UNKNOWN
    stack: list[Any] = []
    for name, argument in operand:
        if name == "LOAD_CONST":
            stack.append(argument)
        elif name == "LOAD_GLOBAL":
            stack.append(frame.f_globals.get(argument, vars(builtins).get(argument)))
        elif name == "LOAD_ATTR" and is_host(stack[-1]) and argument in _OUTLINE:
            return None
        elif name == "LOAD_ATTR":
            value = inspect.getattr_static(holder := stack.pop(), argument, UNKNOWN)
            is_field = isinstance(holder, tuple) and argument in getattr(holder, "_fields", ())
            is_computed = hasattr(type(value), "__get__") and not callable(value)
            stack.append(
                getattr(holder, argument) if is_field else UNKNOWN if is_computed else value
            )
        elif name == "BINARY_SUBSCR":
            key, holder = stack.pop(), stack.pop()
            is_plain = type(holder) in (dict, list, tuple) and type(key) in (int, str)
            try:
                stack.append(holder[key] if is_plain else UNKNOWN)
            except (LookupError, TypeError):
                return None
        else:
            stack.append(frame.f_locals.get(argument))
        if stack[-1] is UNKNOWN:
            return UNKNOWN
    return stack[-1]


def _stand_ins_near(frame: FrameType) -> list[Any]:
    found: list[Any] = []

    def note(part: object) -> bool:
        found.extend([part] if is_host(part) else [])
        return False

    variables = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    journal.holds(variables, note, depth=4)
    return found


class Probes:
    def __init__(self, values: Values, arguments: Arguments) -> None:
        self._values, self._arguments = values, arguments

    def reached(self, probe: Probe, frame: FrameType) -> None:
        operands = [value_of(operand, frame) for operand in probe.operands]
        self.ask(probe.question, operands, frame)

    def ask(self, question: str, operands: Sequence[Any], frame: FrameType) -> None:
        """Nothing is raised here: the trace goes on, and is refused at its end."""
        is_unknown = any(each is UNKNOWN for each in operands)
        known = [each for each in operands if each is not UNKNOWN]
        stand_ins = [*filter(is_host, known), *(_stand_ins_near(frame) if is_unknown else ())]
        if is_unknown and question == "is":  # It may have no name, as in `(n > 1) is True`.
            stand_ins += self._values.bools.values()
        is_for_bools = question == "is" and not any(
            each is not None and not is_host(each) and type(each) is not bool for each in known
        )
        for each in (each for each in stand_ins if each.owner is self._values):
            if question == "type" or (is_for_bools and each.state.cls is bool):
                self._values.needs_real(each)
        if question == "is" and all(map(_may_be_given, known)):
            self._arguments.compared(None if is_unknown and not known else known)
            if is_unknown and any(map(self._arguments.is_given, known)):
                self._arguments.compared(None)
            is_array = [type(each) is ConcreteArray for each in known]
            if any(is_array) and any(map(self._arguments.is_given, known)):
                self._values.refusal = Reason.EACH_CALL(
                    action="asks whether an argument is an array that it holds"
                )

    def compared(self, value: Any) -> None:
        """For one operand of an `is` in rewritten code."""
        if is_host(value) and value.state.cls is bool:
            value.owner.needs_real(value)
        self._arguments.compared([value])


def _may_be_given(value: object) -> bool:
    is_node = value is not None and jax.tree_util.is_tree_node(type(value))
    return is_node or isinstance(value, jax.Array)


def compares_with_bools(code: CodeType) -> bool:
    """Whether it may have an `is True` or an `is False`."""
    has_bools = any(type(constant) is bool for constant in code.co_consts)
    return has_bools and dis.opmap["IS_OP"] in code.co_code[::2]
