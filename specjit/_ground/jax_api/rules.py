"""JAX's tables of rules for its primitives, and what a program has patched into JAX itself."""

import functools
import gc
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import Primitive

from specjit._ground.jax_api.features import COMPILING
from specjit._ground.origins import module_of

_lowerings = COMPILING.need(".interpreters.mlir:_lowerings")
_platform_lowerings = COMPILING.need(".interpreters.mlir:_platform_specific_lowerings")
_Entry = COMPILING.need(".interpreters.mlir:LoweringRuleEntry")
_backends = COMPILING.need(".xla_bridge:backends")


def platforms() -> list[str]:
    """Those in use, after "", which stands for all."""
    return ["", *sorted(_backends())]


def lowering_table(platform: str) -> dict[Any, Any]:
    return _platform_lowerings[platform] if platform else _lowerings


def primitives_named(names: Sequence[str]) -> list[Any]:
    """In an order that is the same in every process."""
    tables, wanted = map(lowering_table, platforms()), set(names)
    found = {each: None for table in tables for each in [*table] if each.name in wanted}
    return sorted(found, key=lambda primitive: primitive.name)


def lowering_rule(platform: str, name: str) -> Any:
    """The function of the latest primitive with that name."""
    table = lowering_table(platform)
    return [table[primitive].rule for primitive in [*table] if primitive.name == name][-1]


def unwrapped(value: object) -> Any:
    return value.rule if type(value) is _Entry else value


def count_own_modules() -> int:
    return _count_own_modules(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _count_own_modules(of_all: int) -> int:
    return sum(name.startswith("jax._src.") for name in tuple(sys.modules))


def own_holders() -> tuple[list[Any], list[dict[Any, Any]]]:
    """JAX's private modules and their classes, and the tables of rules in those."""
    modules = [m for name, m in tuple(sys.modules.items()) if name.startswith("jax._src.")]
    values = [*itertools.chain.from_iterable(vars(module).values() for module in modules)]
    classes = {id(v): v for v in filter(type.__instancecheck__.__get__(type), values)}
    own = [cls for cls in classes.values() if module_of(cls).startswith(("jax.", "jaxlib."))]
    dicts = {id(v): v for v in filter(dict.__instancecheck__, values)}
    tables = [each for each in dicts.values() if isinstance(next(iter(each), None), Primitive)]
    return modules + own, [*tables, *map(lowering_table, platforms()[1:])]


def parts_of(rules: Iterable[object]) -> Iterator[Any]:
    """The rules, and what JAX has wrapped in them."""
    level = [*rules]
    for _ in range(5):
        yield from level
        inner = (each for each in level if type(each) in (functools.partial, tuple, _Entry))
        level = gc.get_referents(*inner)
