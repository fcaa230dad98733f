"""A staged arm or trip runs once, whichever way the program goes, so it must have no effect."""

import collections.abc
import random
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from specjit._compiler.control_flow.conversion import Conversion, leaves_of
from specjit._ground.facts.sites import Use, distinct_sites
from specjit._ground.objects import kinds
from specjit._ground.reasons import Reason

_STREAMS = collections.abc.Iterator, np.random.Generator, np.random.RandomState, random.Random
_CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__new__", "setup"})
_MUTATORS = frozenset(
    "append appendleft extend insert pop popleft popitem remove clear setdefault "  # noqa: SIM905
    "add discard update sort reverse write __setitem__".split()
)
_IMPURE_NAMES = frozenset({"print", "next", "open", "input", "setattr", "logging", "time"})


def changing(conversion: Conversion, holder: Any) -> Any:
    """Call this before `holder` is changed in place."""
    name, region = f"a {type(holder).__name__}", conversion.region
    if id(holder) in conversion.joined:
        raise conversion.refuse(
            Reason.CHANGES_OBJECT(what=f"{name} that may be one object or another")
        )
    if region is None:
        return holder
    birth = conversion.births.get(id(holder))
    if type(holder) not in (dict, list) and not (birth and birth[1] is region):
        raise conversion.refuse(Reason.CHANGES_OBJECT(what=f"{name} in place"))
    if birth is None:
        raise conversion.refuse(Reason.CHANGES_OBJECT(what=f"{name} that is not its own"))
    if birth[1] is not region and id(holder) not in region.changed:
        region.changed[id(holder)] = holder, holder.copy()
    return holder


def iterated(conversion: Conversion, value: Any) -> Any:
    """Call this before anything draws from `value`."""
    if conversion.region and isinstance(value, _STREAMS):
        birth = conversion.births.get(id(value))
        if birth is None or birth[1] is not conversion.region:
            raise conversion.refuse(Reason.DRAWS_FROM_ITERATOR())
    return value


def _within_reach(frame: FrameType) -> Iterator[Any]:
    values = list(frame.f_locals.values())
    values += [frame.f_globals.get(name) for name in frame.f_code.co_names]
    for value in values:
        yield value
        if not isinstance(value, ModuleType | type):
            yield from kinds.instance_dict(value).values()


def _has_effect(frame: FrameType) -> bool:
    code = frame.f_code
    for site in distinct_sites(code):
        steps = [key for step, key in site.chain.steps if step == "attribute"]
        is_own = site.kind == "cell" and site.name not in code.co_freevars
        is_built = site.kind == "attribute" and code.co_name in _CONSTRUCTORS
        held = frame.f_globals.get(site.name) if site.kind == "global" else None
        if isinstance(held, ModuleType):
            is_random = held is random or held is np.random or (held is np and "random" in steps)
            if is_random or site.name in _IMPURE_NAMES:
                return True
        elif not (is_own or is_built) and (
            site.chain.use is Use.WRITE
            or not _MUTATORS.isdisjoint(steps[-1:] if "at" not in (site.name, *steps) else ())
            or (site.kind == "global" and site.name in _IMPURE_NAMES)
            or isinstance(getattr(held, "__self__", None), _STREAMS)
        ):
            return True
    return any(issubclass(type(value), _STREAMS) for value in _within_reach(frame))


def overhear(conversion: Conversion, frame: FrameType) -> None:
    """Vet code of the user's that runs as written, as when a library calls it. It runs anyway."""
    name = frame.f_code.co_qualname
    if conversion.region and _has_effect(frame):
        conversion.spoil(Reason.MAY_HAVE_EFFECT(action=f"runs {name}"))
    elif conversion.marks:
        values = [value for value in frame.f_locals.values() if type(value) is not dict]
        parts = (part for v in values for part in (leaves_of(v) if type(v) is tuple else [v]))
        if not conversion.marks.keys().isdisjoint(map(id, parts)):
            conversion.refuse(Reason.NUMBER_ESCAPES(function=name))
