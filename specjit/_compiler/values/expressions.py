"""The expressions that one trace has built on Python and NumPy values, and their prologue."""

import pickle
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from specjit._compiler.values.prologue import NAMES, Guard, Prologue, Statement
from specjit._ground.facts import monitoring
from specjit._ground.facts.sources import Source


@dataclass(eq=False)
class Expression:
    name: str
    """The prologue's variable for it."""
    code: str
    operands: tuple["Expression", ...]
    origins: frozenset[int]
    """The arguments, and the numbers on objects, that it is computed from."""
    is_one_to_one: bool = False
    """Whether a new origin nearly always means a new value, so that a guard would always miss."""


def _read_only(value: Any) -> Any:
    """NumPy has many ways to write to an array. Each raises on this view."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


class Expressions:
    def __init__(self) -> None:
        self._all: dict[str, Expression] = {}
        """By their code, in the order in which they can be run."""
        self._values: dict[str, Any] = dict(NAMES)
        self._given: dict[Expression, tuple[int, int | Source]] = {}
        self._constants: dict[bytes, str] = {}
        self._tests: dict[Expression, dict[str, None]] = {}
        """Each of these has to run, and then to pass its tests."""
        self.guards: list[Guard] = []

    def __len__(self) -> int:
        return len(self._tests)

    def given(self, origin: int, place: int | Source, value: object) -> Expression:
        expression = Expression(name := f"given{origin}", name, (), frozenset([origin]), True)
        self._given[expression], self._all[name] = (origin, place), expression
        self._values[name] = _read_only(value)
        return expression

    def constant(self, value: object) -> str:
        """The name of a copy of `value`."""
        name = self._constants.setdefault(
            data := pickle.dumps(value), f"constant{len(self._constants)}"
        )
        self._values.setdefault(name, _read_only(pickle.loads(data)))
        return name

    def add(
        self, code: str, operands: Iterable[Expression], is_one_to_one: bool = False
    ) -> Expression:
        if code not in self._all:
            operands = tuple(operands)
            origins = frozenset[int]().union(*(each.origins for each in operands))
            is_one_to_one &= all(each.is_one_to_one for each in operands)
            name = f"v{len(self._all)}"
            self._all[code] = Expression(name, code, operands, origins, is_one_to_one)
        return self._all[code]

    def value(self, expression: Expression) -> Any:
        """For this call. Raises what the plain call does."""
        if expression.name not in self._values:
            # The prologue runs for this call too, and warns then.
            with (
                monitoring.paused(),
                np.errstate(all="ignore"),
                warnings.catch_warnings(action="ignore"),
            ):
                for each in self._behind([expression], self._values):
                    code = compile(each.code, f"{__file__}:generated", "eval")
                    self._values[each.name] = _read_only(eval(code, self._values))
        return self._values[expression.name]

    def _behind(self, wanted: Iterable[Expression], known: Mapping[str, Any]) -> list[Expression]:
        found, pending = set(), list(wanted)
        while pending:
            if (each := pending.pop()) not in found and each.name not in known:
                found.add(each)
                pending += each.operands
        return sorted(found, key=lambda each: -1 if each in self._given else int(each.name[1:]))

    def require(self, expression: Expression, test: str = "") -> bool:
        """Each call is to compute it, and to pass `test` with it for `{}`. True if that is new."""
        tests = self._tests.setdefault(expression, {})
        is_new = test not in tests
        tests[test] = None
        return is_new

    def prologue(self, inputs: Sequence[Expression], kept: Sequence[Expression]) -> Prologue:
        needed, statements = self._behind([*self._tests, *inputs, *kept], {}), []
        given = sorted((each for each in needed if each in self._given), key=lambda it: it.name)
        for each in given + needed[len(given) :]:
            lines = [] if each in self._given else [f"{each.name} = {each.code}"]
            tests = filter(None, self._tests.get(each, ()))
            lines += [f"if not {test.replace('{}', each.name)}: return None" for test in tests]
            statements += [Statement(line, each.origins) for line in lines]
        uses_constants = any("constant" in each.code for each in statements)
        return Prologue(
            tuple(statements),
            tuple(map(self._given.__getitem__, given)),
            tuple(self._constants) if uses_constants else (),
            tuple(each.name for each in inputs),
            tuple(each.name for each in kept),
            tuple(self.guards),
        )

    def forget_values(self) -> None:
        """A stand-in may live on in one of JAX's caches, and must not keep the arguments."""
        self._values = {}
