"""A staged arm or trip runs once, whichever way the program goes, so it must have no effect."""

import builtins
import collections
import collections.abc
import copy
import dataclasses
import functools
import itertools
import math
import operator
import random
from collections.abc import Hashable, Iterable, Iterator, MappingView, Sequence
from types import BuiltinFunctionType, FrameType, MethodType, ModuleType
from typing import Any

import jax
import jax.experimental
import numpy as np

from specjit._compiler.control_flow import arithmetic
from specjit._compiler.control_flow.conversion import Conversion, leaves_of
from specjit._compiler.control_flow.refusals import SoftRefusal
from specjit._ground import origins
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts import monitoring
from specjit._ground.facts import recorder as recorders
from specjit._ground.facts.journal import Saved
from specjit._ground.facts.sites import Use, distinct_sites
from specjit._ground.facts.undoing import Change
from specjit._ground.integrations import INTEGRATIONS, for_class, for_module
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import Snapshot, freeze
from specjit._ground.reasons import Reason, with_article

_STREAMS = collections.abc.Iterator, np.random.Generator, np.random.RandomState, random.Random
_CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__new__", "setup"})
_MUTATORS = frozenset(
    "append appendleft extend insert pop popleft popitem remove clear setdefault "  # noqa: SIM905
    "add discard update sort reverse write __setitem__".split()
)
_IMPURE_NAMES = frozenset({"print", "next", "open", "input", "setattr", "logging", "time"})


def changing(conversion: Conversion, holder: Any) -> Any:
    """Call this before `holder` is changed in place."""
    name, region = with_article(type(holder).__name__), conversion.region
    if id(holder) in conversion.joined:
        what = f"{name} that may be one object or another"
        raise conversion.refuse(Reason.CHANGES_OBJECT(what=what))
    if region is None:
        return holder
    created = conversion.created_in.get(id(holder))
    if type(holder) not in (dict, list) and not (created and created[1] is region):
        raise conversion.refuse(Reason.CHANGES_OBJECT(what=f"{name} in place"))
    if created is None:
        raise conversion.refuse(Reason.CHANGES_OBJECT(what=f"{name} that is not its own"))
    if created[1] is not region and id(holder) not in region.changed:
        region.changed[id(holder)] = holder, holder.copy()
    return holder


def iterated(conversion: Conversion, value: object) -> Any:
    """Call this before anything draws from `value`."""
    if conversion.region and isinstance(value, _STREAMS):
        _, region = conversion.created_in.get(id(value), (None, None))
        if region is not conversion.region:
            raise conversion.refuse(Reason.DRAWS_FROM_ITERATOR())
    return value


def state_around(variables: Iterable[object]) -> Hashable:
    """Equal before and after a block only if it left these, and all outer objects, unchanged."""
    active = recorders.active()
    with monitoring.paused():
        try:
            local = Snapshot(
                [each for each in variables if not arithmetic.is_traced(each)], True
            ).key
        except (
            UnkeyableError
        ):  # They are too large to compare, so only the vetting speaks for them.
            local = ()
        entries = active[-1].journal.entries() if active else ()
        return local, tuple((id(each.saved), each.change[:2], _outcome(*each)) for each in entries)


def _outcome(saved: Saved, change: Change) -> Hashable:
    if change.part == "state":
        return freeze(saved.holder)
    return tuple(map(id, change.new)) if type(change.new) is list else id(change.new)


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


def check_frame(conversion: Conversion, frame: FrameType) -> None:
    """Vet code of the user's that runs as written, as when a library calls it. It runs anyway."""
    name = frame.f_code.co_qualname
    if conversion.region and _has_effect(frame):
        conversion.abort(Reason.MAY_HAVE_EFFECT(action=f"runs {name}"))
    elif conversion.marks:
        values = [value for value in frame.f_locals.values() if type(value) is not dict]
        parts = (part for v in values for part in (leaves_of(v) if type(v) is tuple else [v]))
        if not conversion.marks.keys().isdisjoint(map(id, parts)):
            conversion.refuse(Reason.NUMBER_ESCAPES(function=name))


# ---- Which calls an arm or a trip may make ----


_listed: list[Any] = []
"""Keeps each id below its own, even if a patch was in that place, or is put there later."""


def _ids(module: object, names: str) -> frozenset[int]:
    _listed.extend(functions := [getattr(module, name) for name in names.split()])
    return frozenset(map(id, functions))


_PURE_PACKAGES = {*kinds.STATELESS_PACKAGES, "math", "cmath", "specjit"}
_PURE_PACKAGES |= {name for name, each in INTEGRATIONS.items() if each.is_pure}
MAKERS = (
    _ids(builtins, "dict list set sorted zip enumerate map filter reversed iter")
    | _ids(itertools, "chain product islice pairwise repeat count combinations permutations")
    | _ids(jax.tree, "map")
    | _ids(jax.tree_util, "tree_map")
)
"""These give a new container or iterator, and read no attribute of their arguments."""
_CARRIERS = MAKERS | _ids(builtins, "tuple len slice next getattr") | _ids(dataclasses, "replace")
_CARRIERS |= _ids(functools, "partial") | _ids(copy, "copy")
_CARRIERS -= _ids(builtins, "set sorted")
"""These pass numbers on without looking at them."""
_PURE = (
    _CARRIERS
    | MAKERS
    | _ids(builtins, "abs all any bool callable complex divmod float format frozenset hasattr int")
    | _ids(builtins, "isinstance issubclass max min pow range repr round str sum super type")
    | _ids(operator, "add sub mul truediv matmul neg getitem itemgetter attrgetter index")
    | _ids(dataclasses, "asdict astuple fields")
    | _ids(functools, "reduce")
    | _ids(math, "prod")
    | _ids(collections, "OrderedDict")
)
_IMMUTABLE = str, int, float, range, frozenset, bytes
_APPLIERS = _ids(builtins, "map filter") | _ids(functools, "reduce")
_READERS = frozenset("get items keys values copy index count __getitem__".split())  # noqa: SIM905
_NUMPY_WRITERS = frozenset(
    "at fill sort put resize partition itemset setflags copyto place putmask "  # noqa: SIM905
    "fill_diagonal put_along_axis save savez savetxt load loadtxt tofile".split()
)
_CALLING_BACK = _ids(jax.debug, "callback") | _ids(jax.experimental, "io_callback")
"""The function that these are given runs with the program, and not in the trace."""
TRANSFORMATIONS = (
    _ids(jax, "grad value_and_grad vmap jvp vjp jacfwd jacrev hessian linearize checkpoint")
    | _ids(jax.lax, "scan map fori_loop while_loop cond")
    | _ids(builtins, "map")
    | _ids(functools, "reduce")
    | _ids(jax.tree, "map")
    | _ids(jax.tree_util, "tree_map")
)
"""The functions that these are given are converted too."""


def makes_container(function: Any) -> bool:
    owner = function.__self__ if type(function) is BuiltinFunctionType else None
    return id(function) in MAKERS or (type(owner) in (dict, list) and function.__name__ == "copy")


def note_container(
    conversion: Conversion, function: object, arguments: Sequence[object], result: object
) -> object:
    """Call this on the result of a function that `makes_container`."""
    is_mapped = function in (jax.tree.map, jax.tree_util.tree_map)
    is_rebuilt = type(result) in (dict, list) and type(result) in map(type, arguments)
    return conversion.note_new(result) if is_rebuilt or not is_mapped else result


def _module_of(function: object) -> str:
    owner = getattr(function, "__self__", None)
    if type(function) is BuiltinFunctionType and not isinstance(owner, ModuleType | None):
        return origins.module_of(type(owner))
    # A transformed function bears the name of the user's, whose code is vetted as it starts.
    maker = getattr(function, "__globals__", {}).get("__name__") or origins.module_of(
        type(function)
    )
    is_transformed = maker.partition(".")[0] in _PURE_PACKAGES - {"numpy"}
    return str(maker if is_transformed else getattr(function, "__module__", None) or maker)


def _name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def check_call(
    conversion: Conversion, function: Any, arguments: Sequence[object], keywords: Any
) -> None:
    """Raise Refusal unless `function`, which is not rewritten, may be called here."""
    owner = getattr(function, "__self__", None) if _is_native(function) else None
    if type(owner) in (dict, list, set, collections.deque):
        if function.__name__ not in _READERS:
            changing(conversion, owner)
        if function.__name__ in ("index", "count", "remove") or type(owner) is set:
            _check_numbers(conversion, function, arguments)
    elif conversion.region or conversion.marks:
        module = _module_of(function)
        if conversion.region:
            _check_purity(conversion, function, owner, module, keywords)
        _check_types(conversion, function, module, arguments)
        if conversion.marks and (id(function) in _APPLIERS or module.startswith("jax._src.tree")):
            _check_applied(conversion, arguments)
    for argument in arguments if conversion.region and id(function) not in _CALLING_BACK else ():
        iterated(conversion, argument)
        if callable(argument) and _is_native(argument):  # It will not be heard as it starts.
            check_call(conversion, getattr(argument, "func", argument), (), {})


def _is_native(function: object) -> bool:
    """Whether a callable argument is a method or a built-in, rather than a class or a model."""
    is_method = type(function) is MethodType or type(function).__name__.startswith("cython")
    return is_method or type(function) in (BuiltinFunctionType, functools.partial)


def read_only(function: object, argument: object) -> object:
    """NumPy has many ways to write to an argument. Each raises on this view."""
    if type(argument) is not np.ndarray or not _module_of(function).startswith("numpy"):
        return argument
    view = argument.view()
    view.flags.writeable = False
    return view


def _is_users(function: object) -> bool:
    """Its code is vetted as it starts."""
    if type(function) is BuiltinFunctionType:  # As a method that their class has from `list`.
        return False
    cls = function if isinstance(function, type) else type(getattr(function, "__self__", function))
    return not (kinds.is_native(cls) or origins.is_library_class(cls))


def _check_purity(
    conversion: Conversion, function: object, owner: object, module: str, keywords: Any
) -> None:
    iterated(conversion, owner)
    package, name = module.partition(".")[0], _name(function)
    if package == "numpy" and ".random" in module:
        raise conversion.refuse(Reason.DRAWS_FROM_ITERATOR())
    if package == "numpy" and (name in _NUMPY_WRITERS or "out" in keywords):
        raise conversion.refuse(Reason.CHANGES_OBJECT(what=f"an array in place, with {name}"))
    receiver = function if owner is None else owner
    if stateful := for_class(type(receiver)).keeps_state(receiver):
        raise conversion.refuse(Reason.MAY_HAVE_EFFECT(action=f"calls {stateful}"))
    is_immutable = isinstance(owner, tuple) or type(owner) in _IMMUTABLE
    is_immutable |= type(function) is kinds.LRU_CACHED
    is_error = isinstance(function, type) and issubclass(function, BaseException)
    is_known = package in _PURE_PACKAGES or id(function) in _PURE or isinstance(function, np.ufunc)
    if not (is_known or is_immutable or is_error or _is_users(function)):
        raise conversion.refuse(Reason.MAY_HAVE_EFFECT(action=f"calls {name}"))


def _check_numbers(conversion: Conversion, function: object, arguments: Sequence[object]) -> None:
    if conversion.holds_marks(list(arguments)):
        raise conversion.refuse(Reason.NUMBER_ESCAPES(function=_name(function)), SoftRefusal)


def _check_applied(conversion: Conversion, arguments: Sequence[object]) -> None:
    """In `map(f, items)` it is `f` that gets the numbers. The user's is vetted as it starts."""
    items = list(leaves_of(list(arguments)))
    numbers = [each for each in items if id(each) in conversion.marks]
    if any(isinstance(each, Iterator | MappingView) for each in items):
        numbers += [tracer for tracer, _ in conversion.marks.values()][:1]  # It may hold any.
    for function in filter(callable, arguments):
        function = function.func if type(function) is functools.partial else function
        if not (origins.is_users_function(function) or jax.tree_util.is_tree_node(type(function))):
            _check_types(conversion, function, _module_of(function), numbers)


def _check_types(
    conversion: Conversion, function: object, module: str, arguments: Sequence[object]
) -> None:
    """A library that is written for JAX takes a Python number as it takes a weakly typed array."""
    if not conversion.marks or id(function) in _CARRIERS or _is_users(function):
        return
    if isinstance(getattr(function, "__self__", None), tuple):
        return
    if function in (isinstance, type, hasattr, callable):
        arguments = [each for each in arguments[:1] if arithmetic.is_traced(each)]
    is_pure = module.partition(".")[0] in _PURE_PACKAGES - {"numpy", "math"}
    if not (is_pure and for_module(module).takes_tracers_for_numbers(module)):
        _check_numbers(conversion, function, arguments)
    for argument in arguments:
        parts = leaves_of(argument) if type(argument) in (list, tuple) else [argument]
        if any(arithmetic.may_be_int(conversion, part) for part in parts):
            raise conversion.refuse(Reason.INT_OR_FLOAT(), SoftRefusal)
