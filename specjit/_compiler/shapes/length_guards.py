"""Python's comparisons, float arithmetic and `type` on lengths, which JAX's symbols get wrong.

A comparison that the symbols cannot decide gets a guard. Arithmetic is worked out ahead for every
length, since JAX would do it in 32 bits, where `0.3 * 50` is more than 15.
"""

import builtins
import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specjit._compiler.shapes.lengths import ON_NUMBERS, IntRange, NoRuleError, fits, roughly
from specjit._ground.integrations import for_module
from specjit._ground.jax_api import context, dimension_hooks, dimensions, tracer_hooks
from specjit._ground.jax_api.dimension_hooks import Comparison
from specjit._ground.jax_api.dimensions import is_symbolic, symbols_in
from specjit._ground.python.bytecode import Op, operations
from specjit._ground.reasons import Reason

# JAX's own `n == 0` only looks for a shortcut, except in these, where it picks another meaning.
_SPECIAL_CASES = tuple(
    f"jax._src.{name}" for name in ("numpy", "scipy", "nn", "random", "image", "ops", "third_party")
)
_ONLY_SHORTCUTS = frozenset({"matmul", "take_along_axis"})
"""Common ones among those, whose general way is right for the lengths 0 and 1 too."""


class LengthGuards:
    def __init__(self, limits: Mapping[str, int]) -> None:
        self._limits = dict(limits)
        """The most that each symbol can be."""
        self.selected: dict[str, Any] = {}
        """By the symbol of each selection, its indices. They are None once the trace is over."""
        self.ask: Callable[[Comparison, Any], bool | None] | None = None
        """Adds a guard. Derivative rules are traced too late for that, and get the old answers."""
        self._answers: dict[tuple[Comparison, Any], bool | None] = {}

    def add(self, name: str, indices: Array, most: object) -> int:
        """Gives the most that the symbol can be."""
        self.selected[name], self._limits[name] = indices, self._range(most).high
        return self._limits[name]

    def forget(self, length: object) -> None:
        for name in symbols_in(length):
            del self.selected[name]

    def release(self) -> list[Array]:
        """The selections' indices. The trace must return them, or JAX drops the unused ones."""
        indices, self.selected = list(self.selected.values()), dict.fromkeys(self.selected)
        self.ask = None
        return indices

    def is_selected(self, *sizes: Any) -> bool:
        """Whether any of these depends on a selection."""
        return any(not self.selected.keys().isdisjoint(symbols_in(size)) for size in sizes)

    def needs_truth(self, dimension: object, other: object, frame: FrameType) -> bool:
        """Whether JAX's code in `frame` may go wrong if it is just told that the two differ."""
        if type(other) is not int or not (other == 0 or self.is_selected(dimension)):
            return False
        # Once a selection is empty, only the shortcuts keep JAX from indexing into it.
        if other == 0 and False in self._answers.values():
            return True
        is_tentative = frame.f_code.co_name == "definitely_equal"
        while frame.f_back and frame.f_code.co_name.startswith(("<", "definitely_equal")):
            frame = frame.f_back
        if is_tentative and frame.f_code.co_name in _ONLY_SHORTCUTS:
            return False
        return str(frame.f_globals.get("__name__")).startswith(_SPECIAL_CASES)

    def decide(self, how: Comparison, difference: object) -> bool | None:
        """`how(difference, 0)`, or None if no guard can check it."""
        if not self.is_selected(difference):
            return None
        how, difference, is_negated = _normalized(how, difference)
        span = self._range(difference)
        if span.high < 0 or span.low > 0:
            return (how is operator.ge and span.low > 0) != is_negated
        if self.ask and (how, difference) not in self._answers:
            self._answers[how, difference] = self.ask(how, difference)
        answer = self._answers.get((how, difference))
        return None if answer is None else answer != is_negated

    def _range(self, dimension: object) -> IntRange:
        return roughly(dimension, self._limits)


def _normalized(how: Comparison, difference: Any) -> tuple[Comparison, Any, bool]:
    """As `>=` or `==`, and whether negated. So `n > 0`, `n >= 1` and `n != 0` are one guard."""
    if how in (operator.eq, operator.ne) and not dimension_hooks.decided(operator.ge, difference):
        return operator.eq, difference, how is operator.ne
    is_shifted = how not in (operator.ge, operator.lt)
    return operator.ge, difference - int(is_shifted), how in (operator.lt, operator.le, operator.eq)


_MAX_ENTRIES = 1 << 20
_ARITHMETIC = frozenset({"add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_NAMES = dimension_hooks.visible_names(float, jax.core.Tracer, jax.core.ShapedArray) - {"aval"}


class _LengthFloat(tracer_hooks.NumberTracer):
    """Stands for a float that Python would have, so the watcher must hear of its uses too."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            self.recorder.tell("type", sys._getframe(1))
        elif name in _NAMES:
            self.recorder.tell_of_look_up(name, sys._getframe(1))
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        self.recorder.tell("text", sys._getframe(1))
        return str(super().__repr__())

    def __format__(self, specification: str = "") -> str:
        self.recorder.tell("text", sys._getframe(1))
        return "a length"

    __str__ = __format__


class Tables:
    """A recorder for `_LengthFloat`s, each of which stands for a table of values by length."""

    def __init__(self, ranges: Mapping[str, tuple[int, int]], scope: dimension_hooks.Scope) -> None:
        self._ranges, self._scope = dict(ranges), scope
        self._tables: list[Any] = []
        self.may_be_arrays: set[int] = set()

    def add(self, name: str, most: int) -> None:
        """A selection's symbol. Its axis comes first, so that the older tables still broadcast."""
        self._ranges = {name: (1, most), **self._ranges}

    def tell(self, use: str, frame: FrameType) -> None:
        if listener := self._scope.listener:
            listener.used(use, frame)

    def tell_of_look_up(self, name: str, frame: FrameType) -> None:
        if listener := self._scope.listener:
            listener.looked_up(name, frame)

    def compute(self, name: str, operands: Sequence[object]) -> Any:
        """An operator on a dimension. None if the result is no float, or not Python's own."""
        is_float = name == "truediv" or any(
            isinstance(each, float) or self._is_ours(each) for each in operands
        )
        if name == "pow" and type(operands[0]) is int and abs(operands[0]) > 1:
            raise NoRuleError(Reason.LENGTH_ARITHMETIC(problem="raises an int to its power"))
        is_inverse = name == "pow" and type(operands[1]) is int and operands[1] < 0
        if not ((is_float or is_inverse) and all(map(self._is_known, operands))):
            return None
        arrays = [jnp.asarray(each) * 1.0 if is_symbolic(each) else each for each in operands]
        return self.record(name, operands, getattr(operator, name)(*arrays))

    def record(self, name: str, operands: Sequence[object], result: object) -> Any:
        """`result` is what JAX has made of an operator."""
        if name not in _ARITHMETIC | _COMPARISONS or not all(map(self._is_known, operands)):
            return result
        values = [*map(self._values, operands)]
        if name == "truediv" and is_symbolic(operands[1]) and not np.all(values[1]):
            if operands[1] == 0:
                raise ZeroDivisionError("division by zero")
            values[1] = np.where(values[1], values[1], 1)  # A guard keeps those lengths away.
        if math.prod(np.broadcast_shapes(*map(np.shape, values))) > _MAX_ENTRIES:
            raise NoRuleError(Reason.LENGTH_ARITHMETIC(problem="gives floats for too many lengths"))
        with np.errstate(all="ignore"):
            table = getattr(operator, name)(*values)
        if name in _COMPARISONS:
            return bool(table.all()) if table.all() == table.any() else self._look_up(table, result)
        if not np.isfinite(table).all() and all(np.isfinite(each).all() for each in values):
            raise NoRuleError(Reason.LENGTH_ARITHMETIC(problem="fails for some of these lengths"))
        number = self._look_up(table, result)
        if tracer_hooks.staged_in(context.current_trace(), number) is not number:
            return number
        self._tables.append(table)
        return _LengthFloat.of(number, self, len(self._tables) - 1)

    def _is_ours(self, value: Any) -> bool:
        is_ours = type(value) is _LengthFloat and value.recorder is self
        return is_ours and value.step not in self.may_be_arrays

    def _is_known(self, value: Any) -> bool:
        if is_symbolic(value):
            return value.scope is self._scope and symbols_in(value).issubset(self._ranges)
        return isinstance(value, int | float) or self._is_ours(value)

    def _values(self, operand: Any) -> Any:
        if not is_symbolic(operand):
            return self._tables[operand.step] if self._is_ours(operand) else operand
        if not fits(operand, {name: high for name, (_, high) in self._ranges.items()}, np.int64):
            raise NoRuleError(Reason.LENGTH_ARITHMETIC(problem="may overflow 64 bits"))
        used, ranges = symbols_in(operand), self._ranges.items()
        grid = np.ix_(
            *(np.arange(low, (high if n in used else low) + 1) for n, (low, high) in ranges)
        )
        lengths = dict(zip(self._ranges, grid, strict=True))
        return dimensions.evaluate(operand, lengths, ON_NUMBERS).astype(np.float64)

    def _look_up(self, table: Any, like: Any) -> Any:
        symbols = dimension_hooks.symbols(list(self._ranges), self._scope)
        table = table.reshape((1,) * (len(symbols) - table.ndim) + table.shape)
        places = zip(symbols, self._ranges.values(), table.shape, strict=True)
        index = tuple(jnp.asarray(n - low) if size > 1 else 0 for n, (low, _), size in places)
        entry = jnp.asarray(table.astype(like.dtype))[index]
        convert = jax.lax.convert_element_type_p
        return convert.bind(entry, new_dtype=like.dtype, weak_type=like.weak_type, sharding=None)


# These call `type` to find their own classes and containers, to raise, or after an `isinstance`.
_SAFE_PACKAGES = "numpy", "opt_einsum", "typing_extensions"
Ops = Sequence[Op]


class _Use(NamedTuple):
    line: int
    compared_with: list[list[str]]
    """The dotted names that the result is compared with, if that is all that is done with it."""


def line_of_type_call(code: CodeType, namespace: Mapping[str, Any]) -> int | None:
    """The first line on which `type` could tell a symbol from the number that it stands for.

    No hook hears `type(n)`. So each use in the code that ran is suspect, unless known to be safe.
    """
    if "type" not in code.co_names or "type" in namespace:
        return None
    module = str(namespace.get("__name__"))
    if module.partition(".")[0] in _SAFE_PACKAGES or for_module(module).tests_types_safely:
        return None
    for line, names in _uses(code):
        if not (names and all(_is_other_class(name, namespace) for name in names)):
            return line
    return None


def _is_other_class(name: Sequence[str], namespace: Mapping[str, Any]) -> bool:
    """Whether a comparison with it fails for a number and for its symbol alike."""
    value = namespace.get(name[0], vars(builtins).get(name[0]))
    for part in name[1:]:
        value = vars(value).get(part) if isinstance(value, ModuleType | type) else None
    return isinstance(value, type) and value not in (int, float)


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> list[_Use]:
    ops, positions = operations(code), list(code.co_positions())
    # An operation's prefixes lie elsewhere in the source, so take the end of its bytecode.
    ends = [*(op.offset // 2 for op in ops[1:]), len(positions)]
    starts = [positions[end - 1][::2] for end in ends]
    return [
        _Use(starts[at][0] or code.co_firstlineno, _compared_with(ops, at))
        for at, op in enumerate(ops)
        if op[:2] == ("LOAD_GLOBAL", "type")
        and not _is_constructor(ops, at, starts)
        and not (_is_of_receiver(ops, at) or _is_not_called(ops, at) or _is_for_an_error(ops, at))
    ]


def _end_of_name(ops: Ops, at: int) -> int:
    """Where the instructions that load `a.b.c` end, given the one that loads `a`."""
    at += 1
    while ops[at].name == "LOAD_ATTR":
        at += 1
    return at


def _end_of_call(ops: Ops, at: int) -> int | None:
    """Where `type(a.b.c)` ends. None for any other use."""
    if not ops[at + 1].name.startswith("LOAD_"):
        return None
    end = _end_of_name(ops, at + 1)
    return end + 1 if ops[end][:2] == ("CALL", 1) else None


def _compared_with(ops: Ops, at: int) -> list[list[str]]:
    """The names on the right of `type(x) is A` or of `type(x) in (A, b.C)`."""
    names, end = [], _end_of_call(ops, at)
    while end and ops[end].name == "LOAD_GLOBAL":
        start, end = end, _end_of_name(ops, end)
        names.append([op.value for op in ops[start:end]])
    if not end:
        return []
    if ops[end].name in ("BUILD_TUPLE", "BUILD_SET") and ops[end].value == len(names):
        return names if ops[end + 1].name == "CONTAINS_OP" else []
    return names if len(names) == 1 and ops[end].name in ("IS_OP", "COMPARE_OP") else []


def _is_of_receiver(ops: Ops, at: int) -> bool:
    """`type(self)`."""
    return _end_of_call(ops, at) == at + 3 and ops[at + 1].value in ("self", "cls")


def _is_not_called(ops: Ops, at: int) -> bool:
    """`isinstance(x, type)`, `x is type` and `type.__call__`."""
    after = ops[at + 1]
    if after[:2] == ("CALL", 2):
        return at > 1 and ops[at - 2].value in ("isinstance", "issubclass")
    return after.name in ("IS_OP", "LOAD_ATTR")


def _is_constructor(ops: Ops, at: int, starts: Sequence[tuple[int | None, ...]]) -> bool:
    """`type(x)(...)`, which raises for a symbol."""
    end, start = _end_of_call(ops, at), starts[at]
    if not end or None in start or ops[end].name == "LOAD_ATTR":
        return False
    return any(ops[i].name.startswith("CALL") and starts[i] == start for i in range(end, len(ops)))


def _is_for_an_error(ops: Ops, at: int) -> bool:
    """Whether the code raises before it next jumps or returns."""
    names = (op.name for op in ops[at:])
    exits = (name for name in names if "JUMP" in name or name.startswith(("RAISE", "RET", "YIELD")))
    return next(exits, "") == "RAISE_VARARGS"
