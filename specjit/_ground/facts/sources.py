"""Paths from a call to the values that its trace read, such as `self.config.depth`."""

import collections
import functools
import importlib.util
import itertools
import logging
import operator
import os
import sys
import time
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import jax

from specjit._ground.facts.bindings import Bindings
from specjit._ground.jax_api import rules, trees
from specjit._ground.objects import kinds
from specjit._ground.objects.fingerprint import digest
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.objects.literals import Snapshot
from specjit._ground.python.dict_versions import dict_of

# ---- Settings of the process, which Python's own modules read where no hook can see it ----


def _decimal_context() -> object:
    context = sys.modules["decimal"].getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax, context.clamp


def _log_levels() -> object:
    root = logging.getLogger()
    loggers = tuple(root.manager.loggerDict.items())
    levels = [(name, level) for name, each in loggers if (level := getattr(each, "level", 0))]
    return root.level, root.manager.disable, *sorted(levels)


DECIMAL, LOG_LEVELS = "the decimal context", "the levels of loggers"
TIME_ZONE, ENVIRONMENT = "the time zone", "the environment"

_SETTINGS: dict[str, Callable[[], Any]] = {
    DECIMAL: _decimal_context,
    LOG_LEVELS: _log_levels,
    TIME_ZONE: lambda: (time.tzname, time.timezone, time.altzone),
    ENVIRONMENT: lambda: digest([*os.environ.items()]),
}


# ---- Paths ----

Roots = tuple[Any, ...]
"""Where paths start: the function, then its static and its dynamic arguments."""


def contents(value: object) -> Any:
    """A plain copy of what a container holds, made without running any of its own code."""
    base: Any = kinds.native_base(type(value))
    if not hasattr(base, "items"):
        return tuple(base.__iter__(value))
    pairs = tuple(base.items(value))
    return dict(pairs) if all(is_plain_key(key) for key, _ in pairs) else pairs


def is_plain_key(key: object) -> bool:
    """Whether a path can hold this key, also on disk."""
    if type(key) is tuple:
        return all(map(is_plain_key, key))
    return type(key) in (str, bool, bytes, type(None)) or (type(key) is int and abs(key) < 1 << 32)


QUICK_CONTENTS = {
    "list": "list.copy({parent})",
    "set": "[*set.__iter__({parent})]",
    "mappingproxy": "{parent}",
    "dict": "dict(dict.items({parent}))",
    "defaultdict": "dict(dict.items({parent}))",
    "OrderedDict": "dict(ordered_items({parent}))",
    "pairs": "[*dict.items({parent})]",
}
"""Generated code for `contents`, by the key of the step."""


def contents_path(container: object, plain: object, source: "Source") -> "Source":
    """The path to `plain`, which is `contents(container)`."""
    kind = kinds.native_base(type(container)).__name__
    has_odd_keys = hasattr(type(container), "items") and type(plain) is tuple
    return source.to("contents", {"dict": "pairs"}.get(kind) if has_odd_keys else kind)


def _child(node: object, index: int) -> object:
    return list(jax.tree_util.flatten_one_level(node)[0])[index]


def _oldest_results(cached: object, count: int) -> list[object]:
    return [*itertools.chain(*itertools.islice(kinds.memo_index(cached).items(), count))]


def _results(cached: object, count: int) -> list[object]:
    return [*itertools.islice(kinds.memoized_by(cached).values(), count)]


def _first(view: str, mapping: object, count: int) -> tuple[object, ...]:
    items = getattr(kinds.native_base(type(mapping)), view)(mapping)
    return tuple(items if len(items) == count else itertools.islice(items, count))


def _can_be_imported(name: str) -> bool:
    try:
        return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None
    except ImportError:
        return False


def _lowering_rules(platform: str, names: tuple[str, ...]) -> Bindings:
    return Bindings(rules.lowering_table(platform), rules.primitives_named(names))


def _or_filled(holder: object, key: tuple[str, Any, kinds.StrongToken]) -> object:
    value = Source(None, *key[:2]).read_from(holder)
    return key[2].value if value is None or value is ABSENT else value


class Step(NamedTuple):
    read: Callable[[Any, Any], Any]
    """From the parent's value and the key."""
    text: str
    code: str = ""
    """A quicker way to write `read`, for generated code."""


STEPS = {
    # The first eleven have no parent, and get the roots in its place.
    "root": Step(lambda roots, key: roots[key[0]], "{key[1]}"),
    "module": Step(lambda _, name: sys.modules[name], "{key}"),
    "variable": Step(lambda _, name: os.environ.get(name), "the environment variable {key}"),
    "importable": Step(lambda _, name: _can_be_imported(name), "whether {key} can be imported"),
    "setting": Step(lambda _, name: _SETTINGS[name](), "{key}"),
    "log level": Step(
        lambda _, key: logging.getLogger(key[0]).isEnabledFor(key[1]), "whether {key[0]} is logged"
    ),
    "hash seed": Step(lambda *_: str(hash("seed")), "the order of sets (PYTHONHASHSEED)"),
    "lowerings": Step(lambda _, key: _lowering_rules(*key), "the lowering rule of jax.lax"),
    "lowering": Step(lambda _, key: rules.lowering_rule(*key), "the lowering rule of {key[1]}"),
    "held": Step(lambda _, token: token.value, ""),
    "group": Step(lambda roots, members: [member.read(roots) for member in members], ""),
    "item": Step(operator.getitem, "{parent}[{key!r}]", "{parent}[{held}]"),
    "name": Step(operator.getitem, "{parent}.{key}", "{parent}[{held}]"),
    "attribute": Step(getattr, "{parent}.{key}", "{parent}.{key}"),
    "slot": Step(object.__getattribute__, "{parent}.{key}", "{parent}.{key}"),
    "hidden slot": Step(object.__getattribute__, "{parent}.{key}"),
    "hooked": Step(lambda members, name: kinds.unhooked(members[name]), "{parent}.{key}"),
    "namespace": Step(lambda owner, _: kinds.namespace_of(owner), "{parent}", "{parent}.__dict__"),
    # The same for an instance, past any `__getattribute__` of its own.
    "fields": Step(object.__getattribute__, "{parent}"),
    "globals": Step(lambda function, _: function.__globals__, "{key}", "{parent}.__globals__"),
    "cell": Step(
        lambda function, key: function.__closure__[key[0]].cell_contents,
        "{parent} -> {key[1]}",
        "{parent}.__closure__[{key[0]}].cell_contents",
    ),
    "closure": Step(
        lambda function, index: function.__closure__[index],
        "{parent}",
        "{parent}.__closure__[{key}]",
    ),
    "part": Step(lambda it, i: Snapshot(it, lenient=True).parts_inside[i], "{parent}"),
    "type": Step(lambda value, _: type(value), "type({parent})", "type({parent})"),
    "base": Step(lambda cls, key: cls.__mro__[key[0]], "{key[1]}", "{parent}.__mro__[{key[0]}]"),
    "contents": Step(lambda value, _: contents(value), "{parent}"),
    "keys": Step(functools.partial(_first, "keys"), "the keys of {parent}"),
    "values": Step(functools.partial(_first, "values"), "the values of {parent}"),
    "slice": Step(
        lambda array, key: array[slice(*key)], "part of {parent}", "{parent}[{key[0]}:{key[1]}]"
    ),
    "bindings": Step(lambda owner, names: Bindings(dict_of(owner), names), "{parent}"),
    "overloads": Step(
        lambda function, _: Bindings(dict_of(function.registry), function.registry),
        "the overload of {parent} for ",
    ),
    "filled": Step(_or_filled, "{parent}.{key[1]}"),
    "current": Step(lambda variable, _: variable.get(), "{parent}.get()", "{parent}.get()"),
    "oldest": Step(_oldest_results, "the cache of {parent}"),
    "results": Step(_results, "the results of {parent}"),
    "referent": Step(lambda reference, _: reference(), "{parent}()", "{parent}()"),
    "child": Step(lambda node, key: _child(node, key[0]), "{parent}{key[1]}"),
    "metadata": Step(lambda node, _: jax.tree_util.flatten_one_level(node)[1], "{parent}.metadata"),
    "rule": Step(lambda cls, index: trees.pytree_rules(cls)[index], "{parent}'s pytree rule"),
}

STEPS["constant cell"] = STEPS["cell"]  # One that no code can assign.


class Source(NamedTuple):
    parent: "Source | None"
    step: str
    key: Any = None

    def to(self, step: str, key: object = None) -> "Source":
        return Source(self, step, key)

    def read_from(self, parent: object) -> Any:
        try:
            return ABSENT if parent is ABSENT else STEPS[self.step].read(parent, self.key)
        except (AttributeError, LookupError, TypeError, ValueError):
            return ABSENT

    def read(self, roots: Roots) -> Any:
        return self.read_from(roots if self.parent is None else self.parent.read(roots))

    def is_beyond(self, paths: Container["Source"]) -> bool:
        """Whether it is one of these, or leads through one."""
        return any(each in paths for member in self.members for each in member.lineage())

    def lineage(self) -> Iterator["Source"]:
        """This path, and each shorter one down to its root."""
        source: Source | None = self
        while source is not None:
            yield source
            source = source.parent

    @property
    def root(self) -> "Source":
        return collections.deque(self.lineage(), maxlen=1)[0]

    @property
    def members(self) -> tuple["Source", ...]:
        return self.key if self.step == "group" else (self,)

    def __str__(self) -> str:
        if self.step == "group":
            return f"which of {', '.join(map(str, self.key[:3]))} are one object"
        parent = "" if self.parent is None else str(self.parent)
        if self.step == "attribute" and self.key in ("__wrapped__", "__func__"):
            return parent
        text = STEPS[self.step].text.format(parent=parent, key=self.key)
        return text if parent else text.removeprefix(".").removeprefix(" -> ")


def root(index: int, name: str) -> Source:
    return Source(None, "root", (index, name))


def group(*members: Source) -> Source:
    return Source(None, "group", members)


def module_path(namespace: dict[str, Any]) -> Source | None:
    """The path to the module whose globals these are, if it can be found by its name."""
    module = sys.modules.get(name := namespace.get("__name__", ""))
    is_found = module is not None and kinds.instance_dict(module) is namespace
    return Source(None, "module", name) if is_found else None


def member_path(owner: Source, name: str) -> Source:
    return owner.to("namespace").to("name", name)


FUNCTION = root(0, "")
HASH_SEED = Source(None, "hash seed")
