"""Writes the one function that checks a set of facts. Every hit runs it."""

import collections
import functools
import keyword
import operator
import re
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any

from specjit._ground.facts.bindings import FEW, Bindings, code_for_all
from specjit._ground.facts.checks import CHECKS, Expected, Namer
from specjit._ground.facts.sources import QUICK_CONTENTS, STEPS, Roots, Source
from specjit._ground.objects import kinds
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.python import dict_versions
from specjit._ground.python.dict_versions import Versions, dict_of

# ---- Facts about libraries, which are skipped while no dict on their paths changes ----

_IMMUTABLE = (tuple, frozenset, property, staticmethod, classmethod, MethodType, functools.partial)
_OF_THE_OBJECT = frozenset({"value", "identity", "object", "outline", "binding", "aliases"})
_OF_ITS_ITEMS = frozenset({"keys", "length", "size", "items", "set"})
_VIEWS = frozenset({"namespace", "contents", "keys", "values"})
"""The steps whose results stand for their parents."""
_STEPS = _VIEWS | {"attribute", "constant cell", "type", "name", "hooked", "item"}


def _holders_behind(source: Source, check: str, key: Hashable) -> list[Source] | None:
    """The dicts, and owners of dicts, that a fact depends on. None if it depends on more."""
    if isinstance(key, Bindings):
        return []
    if check not in _OF_THE_OBJECT | _OF_ITS_ITEMS:
        return None
    looked_into = [source] if check in _OF_ITS_ITEMS else []
    for member in source.members:
        *steps, root = member.lineage()
        if root.step != "module":
            return None
        looked_into += [way.parent for way in steps if way.parent and way.step != "type"]
        for way in steps:
            is_dynamic = way.step == "attribute" and not _is_immutable(way.parent)
            if is_dynamic or way.step not in _STEPS:
                return None
    holders = [at for at in looked_into if not (at.step in _VIEWS or _is_immutable(at))]
    return holders if all(_has_a_counter(at.read(())) for at in holders) else None


def _is_immutable(source: Source | None) -> bool:
    return source is not None and type(source.read(())) in _IMMUTABLE


def _has_a_counter(holder: object) -> bool:
    cls = type(holder)
    if issubclass(cls, dict):
        return cls in (dict, collections.defaultdict)
    is_plain = kinds.native_base(cls).__name__ in ("object", "function", "module", "type")
    is_counted = dict_versions.COUNTS_ATTRIBUTES or not _is_instance(holder)
    return is_plain and is_counted and bool(cls.__dictoffset__)


def _is_instance(holder: object) -> bool:
    """Whether its dict can be replaced."""
    return kinds.native_base(type(holder)) is object


class _VersionedCheck:
    def __init__(
        self,
        check: Callable[[Roots], Sequence[Any] | None],
        holders: Sequence[object],
        bindings: Sequence[Bindings],
    ) -> None:
        """`check` tests the facts, and gives what is now at the paths of the `holders`."""
        self._check, self._holders = check, holders
        self._instances = [(each, dict_of(each)) for each in holders if _is_instance(each)]
        dicts = [each if isinstance(each, dict) else dict_of(each) for each in holders]
        self._versions = Versions([sys.modules, *dicts, *(each.namespace for each in bindings)])
        self.checked: object = None

    def code(self, hold: Namer) -> str:
        """An expression that is true if the facts hold. It usually runs no Python function."""
        tests = [f"{self._versions.code(hold)} == {hold(self)}.checked"]
        for each, own in self._instances:
            if not any("__getattribute__" in vars(base) for base in type(each).__mro__[:-1]):
                tests.append(f"{hold(each)}.__dict__ is {hold(own)}")
            else:
                tests.append(f"object.__getattribute__({hold(each)}, '__dict__') is {hold(own)}")
        return f"{' and '.join(tests)} or {hold(self)}.hold()"

    def hold(self) -> bool:
        versions = self._versions.read()
        if (holders := self._check(())) is None:
            return False
        # Otherwise they are equal ones, with other counters.
        if all(map(operator.is_, holders, self._holders)):
            self.checked = versions if all(dict_of(a) is b for a, b in self._instances) else None
        return True


# ---- The generated function ----

Table = Mapping[tuple[Source, str], Expected]
Checker = Callable[[Roots], tuple[Any, ...] | None]
_VARIABLE = re.compile(r"\bvalue\d+\b")


def _is_attribute_name(key: str) -> bool:
    return key.isidentifier() and not (keyword.iskeyword(key) or _VARIABLE.match(key))


class Writer:
    """Writes a function that follows paths from its parameter `roots`."""

    def __init__(self) -> None:
        self.held: dict[str, Any] = {"ordered_items": collections.OrderedDict.items}
        self.expressions: dict[str, str] = {}
        self._held_names: dict[int, str] = {}
        self._names: dict[Source, str] = {}

    def hold(self, value: object) -> str:
        name = self._held_names.setdefault(id(value), f"held{len(self.held)}")
        self.held[name] = value
        return name

    def key(self, key: object) -> str:
        """A constant is quicker to load than a global."""
        is_word = type(key) is str and _is_attribute_name(key)
        return repr(key) if is_word or type(key) is int else self.hold(key)

    def test(self, source: Source, check: str, expected: Expected) -> str:
        if check != "value" or expected.witness is not ABSENT or source.parent is None:
            return CHECKS[check].code(self.name(source), expected, self.hold)
        parent = self.name(source.parent)
        if source.step == "name":
            return f"{self.key(source.key)} not in {parent}"
        return f"{self.hold(source.read_from)}({parent}) is {self.hold(ABSENT)}"

    def name(self, source: Source) -> str:
        if source.step == "group":
            return f"[{', '.join(map(self.name, source.members))}]"
        if source not in self._names:
            expression = self._expression(source)
            self._names[source] = f"value{len(self._names)}"
            self.expressions[self._names[source]] = expression
        return self._names[source]

    def following_paths(self, lines: Sequence[str]) -> list[str]:
        """With code for each path in place of its `name`."""
        return _inlined(lines, self.expressions)

    def function(self, header: str, lines: Sequence[str], names: Mapping[str, Any] = {}) -> Any:
        namespace, body = {**names, **self.held}, "\n    ".join(self.following_paths(lines))
        exec(compile(f"def {header}:\n    {body}", f"{__file__}:generated", "exec"), namespace)
        return namespace.pop(header.partition("(")[0])

    def _expression(self, source: Source) -> str:
        step, key = STEPS[source.step], source.key
        if source.step == "root":
            return f"roots[{key[0]}]"
        if source.step == "module":
            return f"{self.hold(sys.modules)}[{self.hold(key)}]"
        parent = "roots" if source.parent is None else self.name(source.parent)
        if source.step == "contents" and key in QUICK_CONTENTS:
            return QUICK_CONTENTS[key].format(parent=parent)
        if source.step == "filled" and key[0] in ("item", "name") and type(key[1]) is str:
            filled = self.hold(key[2].value)
            return f"({filled} if (found := {parent}.get({self.key(key[1])})) is None else found)"
        is_spelt = step.code.endswith(".{key}")
        if step.code and (not is_spelt or _is_attribute_name(key)):
            return step.code.format(parent=parent, key=key, held=self.key(key))
        return f"{self.hold(step.read)}({parent}, {self.hold(key)})"


def _inlined(lines: Sequence[str], expressions: dict[str, str]) -> list[str]:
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
        if not uses[name]:
            spent.append(variables[name])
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
    behind = {subject: _holders_behind(*subject, fact.key) for subject, fact in table.items()}
    stable = {subject: fact for subject, fact in table.items() if behind[subject] is not None}
    if len(stable) + sum(len(each.keys) for each in _bindings_in(stable)) <= FEW:
        return _write(table, inputs)
    holders = dict.fromkeys(source for subject in stable for source in behind[subject] or ())
    rest = {subject: fact for subject, fact in table.items() if subject not in stable}
    found = [source.read(()) for source in holders]
    return _write(
        rest, inputs, _VersionedCheck(_write(stable, [*holders]), found, _bindings_in(stable))
    )


def _bindings_in(table: Table) -> list[Bindings]:
    return [fact.key for fact in table.values() if isinstance(fact.key, Bindings)]


def _write(
    table: Table, inputs: Sequence[Source], stable: _VersionedCheck | None = None
) -> Checker:
    writer = Writer()
    tests = [stable.code(writer.hold)] if stable else []
    tests += (
        writer.test(*subject, fact) for subject, fact in table.items() if subject[1] != "bindings"
    )
    if bindings := _bindings_in(table):
        tests.append(code_for_all(bindings, writer.hold))
    lines = [f"if not ({test}): return None" for test in dict.fromkeys(tests)]
    lines.append(f"return ({''.join(writer.name(source) + ', ' for source in inputs)})")
    body = "\n        ".join(writer.following_paths(lines))
    text = f"def check(roots):\n    try:\n        {body}\n    except Exception: return None"
    exec(compile(text, f"{__file__}:generated", "exec"), writer.held)
    return writer.held.pop("check")  # type: ignore[no-any-return]
