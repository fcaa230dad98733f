"""The Python that runs before a program: it computes on Python and NumPy values, and checks guards.

For `x * (1 - 0.9**step) if step > 10 else x`, where `step` is the second leaf, it is:

    def prologue(given1):
        v1 = given1 > (10)
        if not bool(v1) == True: return None
        v2 = (0.9) ** given1
        v3 = (1) - v2
        return (v3,)
"""

import dataclasses
import functools
import math
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from specjit._ground.facts.sources import Source
from specjit._ground.signatures.signature import Call

Computed = tuple[Any, ...]
"""The program's first inputs, and then what the epilogue takes."""
_MAX_BITS = 1 << 16


def _power(base: Any, exponent: Any) -> Any:
    # The prologue may meet values that a branch on arrays keeps from this line in the plain call.
    if type(base) is type(exponent) is int and abs(base) > 1 and exponent > _MAX_BITS:
        raise OverflowError
    return base**exponent


def _shift(value: Any, bits: Any) -> Any:
    if type(bits) is int and bits > _MAX_BITS:
        raise OverflowError
    return value << bits


def _as_jax_would(name: str, left: float, right: float) -> float:
    """For an arm of `lax.cond`, which is traced though it may not be taken."""
    try:
        if type(result := getattr(operator, name)(left, right)) is not complex:
            return result  # type: ignore[no-any-return]
    except ArithmeticError:
        if name in ("floordiv", "mod") and float not in (type(left), type(right)):
            return 0
    with np.errstate(all="ignore"):
        return float(getattr(operator, name)(np.float64(left), right))


def _error_of(step: Callable[[], object]) -> str | None:
    try:
        step()
    except Exception as error:
        return type(error).__name__
    return None


def _padded(array: Any, shape: Sequence[int]) -> Any:
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


NAMES: Mapping[str, Any] = {
    "power": _power,
    "shift": _shift,
    "as_jax_would": _as_jax_would,
    "error_of": _error_of,
    "padded": _padded,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "np": np,
    "inf": math.inf,
    "nan": math.nan,
    "infj": complex(0, math.inf),
    "nanj": complex(0, math.nan),
}
"""What its expressions may use besides the built-ins."""


class Guard(NamedTuple):
    """One decision that a path took, to be checked on every call."""

    value: int
    is_bool: bool
    file: str
    line: int
    question: str = ""
    """What it checks, if another path may check something else in its place."""


class Statement(NamedTuple):
    code: str
    origins: frozenset[int]


@dataclass(frozen=True)
class Prologue:
    """By default it does nothing, and is false."""

    statements: tuple[Statement, ...] = ()
    given: tuple[tuple[int, int | Source], ...] = ()
    """What it starts from: each origin's number, and the leaf or the path that has its value."""
    constants: tuple[bytes, ...] = ()
    """Pickled, so that they compare and hash."""
    inputs: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    """The expressions for the program, and those for the epilogue."""
    guards: tuple[Guard, ...] = ()
    """Those of its tests that stand for the function's own decisions."""

    def __bool__(self) -> bool:
        return bool(self.statements or self.inputs or self.kept)

    def without(self, origins: Set[int]) -> "Prologue":
        statements = tuple(each for each in self.statements if origins.isdisjoint(each.origins))
        given = tuple(pair for pair in self.given if pair[0] not in origins)
        return dataclasses.replace(self, statements=statements, given=given)

    def run(self, call: Call) -> Computed | None:
        """None if the call takes another path, or if Python raises on the way."""
        if not self:
            return ()
        leaves, roots = call.leaves, call.roots
        return self._function(
            *[leaves[at] if isinstance(at, int) else at.read(roots) for _, at in self.given]
        )

    def run_on(self, values: Sequence[object]) -> Computed | None:
        return self._function(*values)

    def function(
        self, parameters: str, first_lines: Sequence[str] = (), names: Mapping[str, Any] = {}
    ) -> Callable[..., Computed | None]:
        """The `first_lines` have to set each `given` variable that is no parameter."""
        results = "".join(f"{each}, " for each in (*self.inputs, *self.kept))
        lines = [*first_lines, *(each.code for each in self.statements), f"return ({results})"]
        body = "\n        ".join(lines)
        text = f"def prologue({parameters}):\n    try:\n        {body}\n    except Exception: pass"
        constants = {f"constant{n}": pickle.loads(data) for n, data in enumerate(self.constants)}
        namespace = {**NAMES, **constants, **names}
        exec(compile(text, f"{__file__}:generated", "exec"), namespace)
        return namespace.pop("prologue")  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    @functools.cached_property
    def _function(self) -> Callable[..., Computed | None]:
        return self.function(", ".join(f"given{number}" for number, _ in self.given))
