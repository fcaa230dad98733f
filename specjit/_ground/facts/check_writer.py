"""Writes the one function that checks a set of facts. Every hit runs it."""

import collections
import keyword
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specjit._ground.facts.bindings import FEW, Bindings, code_for_all
from specjit._ground.facts.checks import CHECKS, Expected
from specjit._ground.facts.sources import QUICK_CONTENTS, STEPS, Roots, Source
from specjit._ground.facts.steady import Steady, holders_behind
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.python import dict_versions

Table = Mapping[tuple[Source, str], Expected]
Checker = Callable[[Roots], tuple[Any, ...] | None]
_VARIABLE = re.compile(r"\bvalue\d+\b")


def _is_attribute_name(key: str) -> bool:
    return key.isidentifier() and not (keyword.iskeyword(key) or _VARIABLE.match(key))


class _Writer:
    def __init__(self) -> None:
        self.held: dict[str, Any] = {"ordered_items": collections.OrderedDict.items}
        self.expressions: dict[str, str] = {}
        self._held_names: dict[int, str] = {}
        self._names: dict[Source, str] = {}

    def hold(self, value: Any) -> str:
        name = self._held_names.setdefault(id(value), f"held{len(self.held)}")
        self.held[name] = value
        return name

    def test(self, source: Source, check: str, expected: Expected) -> str:
        if check != "value" or expected.witness is not ABSENT or source.parent is None:
            return CHECKS[check].code(self.name(source), expected, self.hold)
        parent = self.name(source.parent)
        if source.step == "name":
            return f"{self.hold(source.key)} not in {parent}"
        return f"{self.hold(source.read_from)}({parent}) is {self.hold(ABSENT)}"

    def name(self, source: Source) -> str:
        if source.step == "group":
            return f"[{', '.join(map(self.name, source.members))}]"
        if source not in self._names:
            expression = self._expression(source)
            self._names[source] = f"value{len(self._names)}"
            self.expressions[self._names[source]] = expression
        return self._names[source]

    def _expression(self, source: Source) -> str:
        step, key = STEPS[source.step], source.key
        if source.step == "root":
            return f"roots[{key[0]}]"
        if source.step == "module":
            return f"{self.hold(sys.modules)}[{self.hold(key)}]"
        parent = "roots" if source.parent is None else self.name(source.parent)
        if source.step == "contents" and key in QUICK_CONTENTS:
            return QUICK_CONTENTS[key].format(parent=parent)
        is_spelt = step.code.endswith(".{key}")
        if step.code and (not is_spelt or _is_attribute_name(key)):
            return step.code.format(parent=parent, key=key, held=self.hold(key))
        return f"{self.hold(step.read)}({parent}, {self.hold(key)})"


def _inlined(lines: list[str], expressions: dict[str, str]) -> list[str]:
    """Few variables make a large function quicker, so each is given up after its last use."""
    uses = collections.Counter(_VARIABLE.findall(" ".join([*lines, *expressions.values()])))
    written: list[str] = []
    variables: dict[str, str] = {}
    free: list[str] = []
    spent: list[str] = []

    def use(match: re.Match[str]) -> str:
        uses[name := match[0]] -= 1
        if name not in variables:
            expression = _VARIABLE.sub(use, expressions[name])
            if not uses[name]:
                return expression
            variables[name] = free.pop() if free else f"local{len(variables)}"
            written.append(f"{variables[name]} = {expression}")
        spent.extend([variables[name]] * (not uses[name]))
        return variables[name]

    for line in lines:
        written.append(_VARIABLE.sub(use, line))
        free += spent
        spent.clear()
    return written


def write_check(table: Table, inputs: Sequence[Source]) -> Checker:
    """It gives the values at `inputs` if all the facts hold, and otherwise None."""
    table = {subject: fact for subject, fact in table.items() if CHECKS[subject[1]].observe}
    if not dict_versions.HAS_COUNTERS:
        return _write(table, inputs)
    behind = {subject: holders_behind(*subject, fact.key) for subject, fact in table.items()}
    steady = {subject: fact for subject, fact in table.items() if behind[subject] is not None}
    if len(steady) + sum(len(each.keys) for each in _bindings_in(steady)) <= FEW:
        return _write(table, inputs)
    holders = dict.fromkeys(source for subject in steady for source in behind[subject] or ())
    rest = {subject: fact for subject, fact in table.items() if subject not in steady}
    found = [source.read(()) for source in holders]
    return _write(rest, inputs, Steady(_write(steady, [*holders]), found, _bindings_in(steady)))


def _bindings_in(table: Table) -> list[Bindings]:
    return [fact.key for fact in table.values() if isinstance(fact.key, Bindings)]


def _write(table: Table, inputs: Sequence[Source], steady: Steady | None = None) -> Checker:
    writer = _Writer()
    tests = [steady.code(writer.hold)] if steady else []
    tests += (
        writer.test(*subject, fact) for subject, fact in table.items() if subject[1] != "bindings"
    )
    if bindings := _bindings_in(table):
        tests.append(code_for_all(bindings, writer.hold))
    lines = [f"if not ({test}): return None" for test in dict.fromkeys(tests)]
    lines.append(f"return ({''.join(writer.name(source) + ', ' for source in inputs)})")
    body = "\n        ".join(_inlined(lines, writer.expressions))
    text = f"def check(roots):\n    try:\n        {body}\n    except Exception: return None"
    exec(compile(text, f"{__file__}:generated", "exec"), writer.held)
    return writer.held.pop("check")  # type: ignore[no-any-return]
