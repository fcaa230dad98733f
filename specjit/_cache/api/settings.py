"""Checks the decorators' options."""

import difflib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from specjit._cache.padding.bucket import Bucket
from specjit._compiler.trace.trace import Options
from specjit._ground.errors import OptionError
from specjit._ground.integrations import for_class
from specjit._ground.jax_api import stages
from specjit._ground.objects.kinds import is_int
from specjit._ground.signatures import ignored

OWN_OPTIONS = ("static", "maxsize", "auto", "fallback", "persist", "buckets", "dynamic", "ignore")
JIT_OPTIONS = tuple(inspect.signature(stages.jit).parameters)[1:]


def reject_unknown(given: Iterable[str], valid: Sequence[str]) -> None:
    for name in given:
        if name not in valid:
            guess = "".join(
                f" Did you mean {m!r}?" for m in difflib.get_close_matches(name, valid, 1)
            )
            raise OptionError(
                f"Unknown option {name!r}.{guess} The options are: {', '.join(valid)}."
            )


def _selection(option: str, value: Any) -> tuple[int | str, ...]:
    if value is None:
        return ()
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) or is_int(item) for item in items):
        raise OptionError(f"{option} takes parameter names or positions, not {value!r}.")
    items = sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return tuple(item if isinstance(item, str) else int(item) for item in items)


def _buckets(value: object) -> tuple[Bucket, ...]:
    buckets = () if value is None else tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(isinstance(bucket, Bucket) for bucket in buckets):
        raise OptionError(f"buckets takes a specjit.Bucket or a sequence of them, not {value!r}.")
    return buckets


def _dynamic(value: object) -> bool | Mapping[str, tuple[int, ...]]:
    if isinstance(value, bool):
        return value
    if isinstance(value, Mapping) and value:
        axes = {name: axis if type(axis) is tuple else (axis,) for name, axis in value.items()}
        if all(each and all(map(is_int, each)) for each in axes.values()):
            return {name: tuple(map(int, each)) for name, each in axes.items()}
    raise OptionError(
        f'dynamic takes True, False, or the axes of some parameters, like {{"x": 0}} or '
        f'{{"mask": (0, 1)}}, not {value!r}.'
    )


def _paths(value: Any) -> tuple[str, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str)
    texts = () if value is None else value if many else [value]
    return tuple(sorted({ignored.parse(text).text for text in texts}))


def parse(given: Mapping[str, Any]) -> Options:
    """`given` has the decorator's keyword options, and `generated` if it is that decorator."""
    passed_on = dict(given)
    own = {
        name: passed_on.pop(name, getattr(Options, name)) for name in (*OWN_OPTIONS, "generated")
    }
    maxsize = own["maxsize"]
    if maxsize is not None and not (is_int(maxsize) and maxsize > 0):
        raise OptionError(f"maxsize must be a positive int, or None for no limit, not {maxsize!r}.")
    for name in "auto", "fallback", "persist":
        if not isinstance(own[name], bool):
            raise OptionError(f"{name} must be True or False, not {own[name]!r}.")

    def take(*names: str) -> tuple[int | str, ...]:
        return tuple(item for name in names for item in _selection(name, passed_on.pop(name, None)))

    own["static"] = _selection("static", own["static"]) + take("static_argnums", "static_argnames")
    own["donate_argnums"] = take("donate_argnums", "donate_argnames")
    shardings = {name: passed_on.pop(name, None) for name in ("in_shardings", "out_shardings")}
    for cls in map(type, jax.tree.leaves(shardings)):
        if problem := for_class(cls).unsupported_shardings.get(cls.__name__):
            raise OptionError(problem)
    given_shardings = {name: value for name, value in shardings.items() if name in given}
    stages.jit(lambda: None, **passed_on, **given_shardings)  # JAX rejects bad values now.
    own.update(buckets=_buckets(own["buckets"]), dynamic=_dynamic(own["dynamic"]))
    if own["dynamic"] and own["buckets"]:
        raise OptionError(
            "dynamic and buckets both pad, and cannot be combined. Keep `dynamic` for a function "
            "that knows nothing of padding, or give each axis a Bucket."
        )
    if own["dynamic"] and own["generated"]:
        raise OptionError(
            "A factory is given exact shapes, so `generated` cannot have dynamic axes. "
            "Use `specialize`, or a Bucket."
        )
    own.update(ignore=_paths(own["ignore"]), maxsize=maxsize and int(maxsize))
    return Options(**own, **shardings, jit_options=passed_on)
