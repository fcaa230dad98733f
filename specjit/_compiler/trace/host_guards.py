"""Decisions on Python numbers, which Python itself checks before each call.

In a program a Python number is 32 bits wide, so there `int(1.0 / 0.001)` is 999. A trace therefore
notes each operator that it applies to such numbers, and its program only runs for arguments on
which Python takes the same decisions. Arithmetic that no decision needs keeps `jax.jit`'s meaning.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._ground.jax_api import tracer_hooks
from specjit._ground.signatures.signature import is_host_scalar

MAX_STEPS = 1000
_MAX_BITS = 4096

_BINARY = dict(
    zip(
        "add sub mul truediv floordiv mod rshift and or xor lt le gt ge eq ne".split(),  # noqa: SIM905
        "+ - * / // % >> & | ^ < <= > >= == !=".split(),  # noqa: SIM905
        strict=True,
    )
)
_TEMPLATES = {name: f"{{}} {symbol} {{}}" for name, symbol in _BINARY.items()} | {
    "neg": "-{}",
    "pos": "+{}",
    "invert": "~{}",
}
# Through these, a new argument nearly always means a new value, so a guard would always miss.
_ONE_TO_ONE = frozenset({"add", "sub", "mul", "neg", "pos", "pow"})


def _pow(base: Any, exponent: Any) -> Any:
    # A check may meet values that a branch on data keeps from this line in the plain call.
    if type(base) is type(exponent) is int and abs(base) > 1 and exponent > _MAX_BITS:
        raise OverflowError
    return base**exponent


def _lshift(value: Any, bits: Any) -> Any:
    if bits > _MAX_BITS:
        raise OverflowError
    return value << bits


_NAMES: dict[str, Any] = {
    "pow": _pow,
    "lshift": _lshift,
    "is_number": is_host_scalar,
    "np": np,
    "inf": np.inf,
    "nan": np.nan,
}


class Guard(NamedTuple):
    """One decision that a path took, to be checked on every call."""

    value: int
    is_bool: bool
    file: str
    line: int
    question: str = ""
    """What it checks, if another path may check something else in its place."""


@dataclass(frozen=True)
class HostCheck:
    """The condition on a call's leaves for a program to be right. By default there is none."""

    lines: tuple[str, ...] = ()
    """Python statements, which return False if it does not hold."""
    numbers: tuple[int, ...] = ()
    """The leaves that these read."""
    arrays: tuple[int, ...] = ()
    """Scalar leaves that the device decided on, since they were not Python's numbers."""
    guards: tuple[Guard, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.lines or self.arrays)

    def holds(self, leaves: Sequence[object]) -> bool:
        if self.arrays and any(is_host_scalar(leaves[i]) for i in self.arrays):
            return False
        return not self.lines or self.function()(leaves)

    def function(self) -> Callable[[Sequence[Any]], bool]:
        """Evaluates `lines`. It is False for the leaves of a call that they make no sense for."""
        return _compile(self.lines, self.numbers)


@functools.lru_cache(maxsize=1024)
def _compile(lines: tuple[str, ...], numbers: tuple[int, ...]) -> Callable[[Sequence[Any]], bool]:
    tests = [f"if not is_number(leaves[{i}]): return False" for i in numbers]
    body = "\n        ".join([*tests, *lines])
    source = f"def holds(leaves):\n    try:\n        {body}\n"
    source += "    except (ArithmeticError, LookupError, TypeError, ValueError):\n"
    source += "        return False\n    return True"
    names = dict(_NAMES)
    exec(compile(source, f"{__file__}:generated", "exec"), names)
    return names["holds"]  # type: ignore[no-any-return]


class _Step(NamedTuple):
    expression: str
    inputs: tuple[int, ...]
    leaves: frozenset[int]
    is_one_to_one: bool
    is_uncertain: bool = False
    """Whether the plain call may round it otherwise than the operator does."""


def _source_of(constant: object) -> str | None:
    if type(constant) in (bool, int, float):
        return f"({constant!r})"
    if isinstance(constant, np.bool_ | np.integer | np.float16 | np.float32 | np.float64):
        return f"np.{constant.dtype.name}({constant.item()!r})"
    return None


class HostNumbers:
    """Follows the Python numbers through one trace. `leaves` are those of the call."""

    def __init__(self, leaves: Sequence[object]) -> None:
        self._values = {**_NAMES, "leaves": leaves}
        self._steps: list[_Step] = []
        self._conditions: dict[int, list[str]] = {}
        self.guards: list[Guard] = []
        self.needed_literals: set[int] = set()
        """Leaves behind a decision that no check can stand for."""
        self.rounded: set[Any] = set()
        """The trace's variables that Python computes otherwise than the program."""
        self.may_be_arrays: set[int] = set()
        """The steps that went through `jnp.asarray`."""

    def follow(self, position: int, tracer: Any) -> Any:
        """The tracer to pass to the function for a leaf."""
        if not is_host_scalar(self._values["leaves"][position]):
            return tracer
        return self._add(_Step(f"leaves[{position}]", (), frozenset([position]), True), tracer)

    def step_of(self, value: Any) -> _Step | None:
        is_ours = type(value) is tracer_hooks.NumberTracer and value.recorder is self
        return self._steps[value.step] if is_ours else None

    def record(self, name: str, operands: Sequence[Any], result: Any) -> Any:
        sources = [f"v{x.step}" if self.step_of(x) else _source_of(x) for x in operands]
        if None in sources:
            if not any(isinstance(x, jax.Array) and not self.step_of(x) for x in operands):
                self.rounded.add(tracer_hooks.origin_of(result).variable)  # NumPy's doing.
            return result
        inputs = tuple(x.step for x in operands if self.step_of(x))
        earlier = [self._steps[i] for i in inputs]
        template = _TEMPLATES.get(name)
        # `sum`, which starts from 0, adds real floats more exactly than `+` does.
        is_sum = name == "add" and sources[0] == "(0)"
        may_be_array = not self.may_be_arrays.isdisjoint(inputs)
        is_uncertain = result.dtype.kind == "f" and (is_sum or may_be_array)
        step = _Step(
            template.format(*sources) if template else f"{name}({', '.join(map(str, sources))})",
            inputs,
            frozenset().union(*(other.leaves for other in earlier)),
            name in _ONE_TO_ONE and all(other.is_one_to_one for other in earlier),
            is_uncertain or any(other.is_uncertain for other in earlier),
        )
        try:
            number = self._add(step, result) if len(self._steps) < MAX_STEPS else result
        except (ArithmeticError, TypeError, ValueError):
            number = result
        is_exact = result.dtype.kind not in "fc" or name in ("neg", "pos", "abs")
        if number is result or name == "pow" or not is_exact:
            self.rounded.add(tracer_hooks.origin_of(result).variable)
        return number

    def _add(self, step: _Step, tracer: Any) -> Any:
        index = len(self._steps)
        with np.errstate(all="ignore"):
            code = compile(step.expression, f"{__file__}:generated", "eval")
            value = self._values[f"v{index}"] = eval(code, self._values)
        if type(value) is int and value.bit_length() > _MAX_BITS:  # A hash that means to wrap.
            raise OverflowError
        self._steps.append(step)
        return tracer_hooks.NumberTracer.of(tracer, self, index)

    def decide(self, number: Any, wanted: type, place: tuple[str, int]) -> Any:
        """Python's answer for a tracer that `step_of` knows. Later calls must get the same."""
        step = self._steps[number.step]
        if wanted is float or step.is_uncertain or (wanted is int and step.is_one_to_one):
            self.needed_literals |= step.leaves
            return wanted(self._values[f"v{number.step}"])
        try:
            answer = wanted(self._values[f"v{number.step}"])
        except (OverflowError, ValueError):  # Only these values raise, so only they may.
            self.needed_literals |= step.leaves
            raise
        condition = f"{wanted.__name__}(v{number.step}) == {answer}"
        if condition not in (conditions := self._conditions.setdefault(number.step, [])):
            conditions.append(condition)
            self.guards.append(Guard(int(answer), wanted is bool, *place))
        return answer

    def check(self, arrays: set[int]) -> HostCheck:
        needed = set(self._conditions)
        for index in reversed(range(len(self._steps))):
            if index in needed:
                needed.update(self._steps[index].inputs)
        lines = []
        for index in sorted(needed):
            lines.append(f"v{index} = {self._steps[index].expression}")
            lines += [f"if not {c}: return False" for c in self._conditions.get(index, ())]
        numbers = sorted({leaf for index in needed for leaf in self._steps[index].leaves})
        return HostCheck(tuple(lines), tuple(numbers), tuple(sorted(arrays)), tuple(self.guards))
