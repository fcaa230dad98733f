"""Reads, replays and filters finished traces."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn

from specjit._ground import origins
from specjit._ground.jax_api.features import COMPILING, PADDING
from specjit._ground.origins import module_of

COMPILING.need("jax.stages:Traced._consts")
COMPILING.need("jax.extend.core:JaxprEqn.ctx")
COMPILING.need("jax.extend.core:Primitive.get_bind_params")
ShardingTypeError = PADDING.need(".core:ShardingTypeError", TypeError)

EITHER = "specjit_either"
MAY_HANG = frozenset(
    {"while", "svd", "eig", "eigh", "schur", "random_gamma", "ffi_call", "pallas_call"}
)
"""Given values that a branch was keeping from them, these may never return."""


def closes_over_tracers(traced: Any) -> bool:
    return bool(traced._consts)


def open_trace(traced: Any) -> tuple[Any, list[Any]]:
    """A trace's jaxpr, and the values of all its inputs that are not the function's arguments."""
    return traced.jaxpr, [*traced.jaxpr.consts, *traced._consts]


def jaxpr_inputs(jaxpr: Any) -> list[Any]:
    return [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]


def is_jaxpr(value: object) -> bool:
    return issubclass(type(value), (core.Jaxpr, core.ClosedJaxpr))


def structure(jaxpr: Any) -> list[Any]:
    """All that decides what a jaxpr computes, with its variables numbered."""
    opened, numbers = getattr(jaxpr, "jaxpr", jaxpr), dict[Any, int]()

    def atoms(many: Iterable[object]) -> tuple[Any, ...]:
        return tuple(
            (str(atom.aval), np.asarray(atom.val))
            if is_literal(atom)
            else (atom.aval.str_short(), numbers.setdefault(atom, len(numbers)))
            for atom in many
        )

    parts = [list(getattr(jaxpr, "consts", ())), atoms(opened.constvars), atoms(opened.invars)]
    for equation in opened.eqns:
        variables = atoms(equation.invars), atoms(equation.outvars)
        parts.append((equation.primitive, dict(equation.params), *variables))
    return [*parts, atoms(opened.outvars)]


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def host_number(atom: Any) -> Any:
    """A scalar literal's value, unless it is a JAX array, which lifting may replace. Else None."""
    is_fixed = is_literal(atom) and not isinstance(atom.val, jax.Array) and not atom.aval.shape
    return np.asarray(atom.val).item() if is_fixed else None


def is_same_literal(left: object, right: object) -> bool:
    if not (is_literal(left) and is_literal(right) and left.aval == right.aval):
        return False
    number = host_number(left)
    return left.val is right.val or (
        number is not None and repr(number) == repr(host_number(right))
    )


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """What is staged in here gets the equation's source line, names and settings."""
    source = equation.source_info
    scope = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scope), equation.ctx.manager:
        yield


def bind(equation: JaxprEqn, inputs: Sequence[object]) -> Sequence[Any]:
    """Apply one equation, of a jaxpr or of a trace in progress, to new inputs."""
    primitive = equation.primitive
    with context_of(equation):
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def evaluate(
    jaxpr: Any,
    inputs: Sequence[object],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    literal: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Interpret a jaxpr. `inputs` are its constants, then its arguments."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [literal(atom.val) if is_literal(atom) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def last_outputs_as_inputs(jaxpr: Any, count: int) -> Any:
    """For `evaluate`: a jaxpr that takes these first, and does not make them."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    outputs, moved = jaxpr.outvars[: (end := len(jaxpr.outvars) - count)], jaxpr.outvars[end:]
    equations = [each for each in jaxpr.eqns if not (each.outvars and each.outvars[0] in moved)]
    inputs = [*moved, *jaxpr.invars]
    return SimpleNamespace(
        constvars=jaxpr.constvars, invars=inputs, eqns=equations, outvars=outputs
    )


def equations_in(equations: Iterable[JaxprEqn]) -> Iterator[Any]:
    """The equations, and all those nested in them."""
    pending, seen = list(equations), set()
    while pending:
        yield (equation := pending.pop())
        for jaxpr in core.jaxprs_in_params(equation.params):
            if id(jaxpr) not in seen:
                seen.add(id(jaxpr))
                pending += jaxpr.eqns


def computes(jaxpr: Any) -> bool:
    """Whether it has an equation that an output or an effect needs."""
    outputs = {atom for atom in getattr(jaxpr, "jaxpr", jaxpr).outvars if not is_literal(atom)}
    return any(each.effects or not outputs.isdisjoint(each.outvars) for each in jaxpr.eqns)


def _spread(jaxpr: Any, reached: set[Any]) -> Iterator[tuple[Any, list[bool]]]:
    """Each equation, and which of its operands depend on `reached`, which grows as this goes."""
    for equation in jaxpr.eqns:
        yield equation, (moves := [not is_literal(x) and x in reached for x in equation.invars])
        reached.update(equation.outvars if any(moves) else ())


def _moving(jaxpr: Any) -> Iterator[tuple[Any, list[bool]]]:
    """The same for what depends on the jaxpr's arguments."""
    return _spread(jaxpr, {*getattr(jaxpr, "jaxpr", jaxpr).invars})


def outputs_reached(jaxpr: Any, inputs: Iterable[int]) -> list[bool]:
    """For each output, whether it may depend on these inputs, or on a constant that is placed."""
    opened, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
    pairs = zip(opened.constvars, constants, strict=False)
    reached = {variable for variable, it in pairs if getattr(it, "committed", False)}
    reached.update(opened.invars[at] for at in inputs)
    collections.deque(_spread(opened, reached), maxlen=0)
    return [not is_literal(atom) and atom in reached for atom in opened.outvars]


def nested_constants(equations: Iterable[JaxprEqn]) -> list[Any]:
    """What the jaxprs inside these equations close over, as a jitted helper's does."""
    found = []
    for equation in equations_in(equations):
        found += [atom.val for atom in equation.invars if is_literal(atom)]
        for value in equation.params.values():
            for inner in filter(is_jaxpr, value if type(value) is tuple else [value]):
                found += getattr(inner, "consts", ())
                outputs = getattr(inner, "jaxpr", inner).outvars
                found += [atom.val for atom in outputs if is_literal(atom)]
    return found


def stand_in_for(value: object) -> tuple[Any, ...] | None:
    """How to pickle the parts of a jaxpr that belong to this process, as `__reduce__` would say."""
    cls = type(value)
    if cls.__name__ == "Traceback" and module_of(cls).startswith("jaxlib"):  # Only for messages.
        return type(None), ()
    if issubclass(cls, jax.core.Tracer):  # Dead by now. A rule keeps its arguments, for their tree.
        return type(None), ()
    if cls.__name__ == "DynamicJaxprTrace":  # A derivative rule holds it, and asks only this.
        return SimpleNamespace, (), {"requires_low": value.requires_low}
    return None


def all_constants(traced: Any) -> list[Any]:
    """What a trace closes over, at any depth."""
    jaxpr, constants = open_trace(traced)
    return constants + nested_constants(jaxpr.eqns)


def inlinable(equation: Any) -> Any:
    """The jaxpr that an equation calls, if that can take its place. Otherwise None."""
    if equation.primitive.name != "jit":
        return equation.params["differentiable"] if equation.primitive.name == EITHER else None
    get = equation.params.get
    shardings = *get("in_shardings"), *get("out_shardings")
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    has_options = any((*get("in_layouts"), *get("out_layouts"), *get("compiler_options_kvs")))
    return None if is_placed or has_options else get("jaxpr")


def primitives_in(equation: JaxprEqn) -> Iterator[str]:
    return (inner.primitive.name for inner in equations_in([equation]))


def may_hang(equation: JaxprEqn) -> bool:
    return not MAY_HANG.isdisjoint(primitives_in(equation))


def runs_python(equation: JaxprEqn) -> bool:
    """Whether the program's user could notice this equation running once more."""
    return bool(equation.effects) or any("callback" in name for name in primitives_in(equation))


def only_calls_back(equation: JaxprEqn) -> bool:
    """Whether its effects are those of callbacks and prints, and none is on a `jax.Ref`."""
    inner = (each for each in equations_in([equation]) if each.effects)
    leaves = (each for each in inner if not any(core.jaxprs_in_params(each.params)))
    return all(each.primitive.name.endswith(("callback", "debug_print")) for each in leaves)


def has_effect_to_hoist(trip: Any) -> bool:
    """To differentiate a `scan`, JAX moves what is the same on each trip out, callbacks too."""
    for equation, moves in _moving(trip):
        is_leaf = not any(core.jaxprs_in_params(equation.params))
        stays = any(moves) if is_leaf else equation.primitive.name == "cond" and moves[0]
        if runs_python(equation) and not stays:
            return True
    return False


def has_moving_while(trip: Any) -> bool:
    """As for a `fori_loop` up to the counter, which has a reverse derivative only if unrolled."""

    def has_while(equation: Any) -> bool:
        inner = () if equation.primitive.name == EITHER else core.jaxprs_in_params(equation.params)
        nested = (each for jaxpr in inner for each in jaxpr.eqns)
        return equation.primitive.name == "while" or any(map(has_while, nested))

    return any(any(moves) and has_while(equation) for equation, moves in _moving(trip))


def files_behind(equation: JaxprEqn) -> list[str]:
    """The files on the stack when an equation was traced, innermost first."""
    traceback = equation.source_info.traceback
    return [code.co_filename for code in traceback.raw_frames()[0]] if traceback else []


def calls_user_back(jaxpr: Any) -> bool:
    """Whether running the program runs a function of the user's, which may hold their objects."""
    for equation in equations_in(jaxpr.eqns):
        if "callback" in equation.primitive.name:
            files = (f for f in files_behind(equation) if not origins.is_machinery(f))
            if not origins.is_library_file(next(files, "")):
                return True
    return False


def without_equations(value: object, unwanted: Callable[[Any], bool]) -> Any:
    """Copy a jaxpr without the `unwanted` equations and their effects, at any depth."""
    if type(value) is tuple:
        return tuple(without_equations(item, unwanted) for item in value)
    if not hasattr(value, "eqns"):
        return value
    if not isinstance(value, core.Jaxpr):  # Older versions wrap a jaxpr with its constants.
        return value.replace(jaxpr=without_equations(value.jaxpr, unwanted))
    kept = []
    for equation in value.eqns:
        if unwanted(equation):
            continue
        if equation.effects and any(core.jaxprs_in_params(equation.params)):
            params = {k: without_equations(v, unwanted) for k, v in equation.params.items()}
            inner = {effect for jaxpr in core.jaxprs_in_params(params) for effect in jaxpr.effects}
            equation = equation.replace(params=params, effects=equation.effects & inner)
        kept.append(equation)
    return value.replace(eqns=kept, effects={effect for e in kept for effect in e.effects})


def scan_sizes(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def expansion(equation: JaxprEqn) -> Callable[..., Any]:
    """What a `call_hi_primitive` stands for, as a function of its operands."""
    primitive = equation.params["_prim"]
    return lambda *leaves: jax.tree.leaves(primitive.expand(*primitive.in_tree.unflatten(leaves)))
