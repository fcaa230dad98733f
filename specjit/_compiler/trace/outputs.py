"""Splits a trace's result, and what it wrote, into a program's arrays and an epilogue."""

import collections
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compiler.shapes import resizing
from specjit._compiler.shapes.resizing import Trimmed
from specjit._compiler.trace.epilogue import Epilogue, Write
from specjit._compiler.values.boundary import Kept
from specjit._compiler.values.stand_ins import is_host
from specjit._compiler.values.values import Values
from specjit._ground.errors import UncompilableError, UnkeyableError
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import Source
from specjit._ground.jax_api import trees
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.objects.literals import is_constant
from specjit._ground.reasons import Reason, with_article
from specjit._ground.signatures.signature import MAX_TREE_DEPTH, is_dynamic, is_too_deep

MUTABLE = dict, list, collections.OrderedDict, collections.defaultdict


class UnkeyableReadError(UncompilableError, UnkeyableError):
    """The function reads something in its arguments that has no key."""


def require_tree(value: object, name: str) -> None:
    """Call this before JAX flattens what the function made: failing costs it stack for good."""
    if is_too_deep(value, name):
        raise UncompilableError(Reason.TOO_DEEP(name=name, limit=MAX_TREE_DEPTH))


def _traceable_ignored(recorder: Recorder) -> dict[int, Source]:
    """By id, the ignored leaves that a result can have got from one place only."""
    held = [(id(leaf.value), path) for leaf, path in recorder.arguments.ignored.values()]
    counts = collections.Counter(number for number, _ in held)
    return {number: path for number, path in held if counts[number] == 1}


def _key_returned_parts(recorder: Recorder, leaves: list[Any]) -> None:
    """An ignored value does matter if the result seems to hold some part of it."""
    returned = set(map(id, leaves))
    hidden = {path: path.read(recorder.roots) for _, path in recorder.arguments.ignored.values()}
    for path, value in (hidden | recorder.facts.ignored_values).items():
        if not returned.isdisjoint(map(id, [value, *jax.tree.leaves(value)])):
            recorder.facts.note(path, "contents", value)


class Outcome(NamedTuple):
    """What the function left behind."""

    result: object
    updates: Mapping[int, object]
    """By position, the new values of the variables."""
    writes: Sequence[tuple[Write, object]]
    given: Mapping[int, Source | int]
    """By id, what is the caller's own in the plain call, wherever the function puts it."""
    arrays: Mapping[int, Source]
    """The same for arrays, which a result still gets from the program."""
    may_share: bool = False
    """Whether one array may go to several places. Two that are donated must not be one."""
    is_exact: bool = False
    """Whether the result keeps its Python numbers and its aliases, as what is written does."""


class _Shared(NamedTuple):
    number: int


def _count_nodes(
    node: object, given: Container[int], counts: collections.Counter[int], in_order: list[object]
) -> None:
    if id(node) not in given and jax.tree_util.is_tree_node(type(node)):
        counts[id(node)] += 1
        if counts[id(node)] == 1:
            for child in jax.tree_util.flatten_one_level(node)[0]:
                _count_nodes(child, given, counts, in_order)
            in_order.append(node)  # After what it holds, which is so built first.


def _flattened(outcome: Outcome, given: Mapping[int, object]) -> tuple[list[Any], Any, range]:
    """The leaves, the `Epilogue.tree`, and the positions of the result's own leaves."""
    values = [*outcome.updates.values(), *(value for _, value in outcome.writes)]
    counts, in_order = collections.Counter[int](), list[object]()

    _count_nodes([outcome.result, *values], given, counts, in_order)
    shared = [node for node in in_order if counts[id(node)] > 1 and is_mutable_node(node)]
    numbers = {id(node): number for number, node in enumerate(shared)}

    def flatten(root: object, is_shared: bool = False) -> tuple[list[Any], Any]:
        leaves, tree = trees.flatten_in_order(
            root,
            lambda it: id(it) in given or (id(it) in numbers and not (is_shared and it is root)),
        )
        return [_Shared(numbers[id(it)]) if id(it) in numbers else it for it in leaves], tree

    own, tree = flatten(outcome.result)
    if not (shared or values):
        return own, tree, range(len(own))
    before, after = [flatten(node, True) for node in shared], [*map(flatten, values)]
    first, last = (trees.tree_node((list, None), [t for _, t in it]) for it in (before, after))
    leaves = [leaf for some, _ in (*before, (own, tree), *after) for leaf in some]
    end = first.num_leaves + len(own) + sum(t.num_leaves for _, t in after[: len(outcome.updates)])
    start = first.num_leaves if outcome.writes else 0
    return leaves, trees.tree_node((tuple, None), [first, tree, last]), range(start, end)


def is_mutable_node(node: object) -> bool:
    is_frozen = getattr(getattr(type(node), "__dataclass_params__", None), "frozen", False)
    is_node = node is not None and jax.tree_util.is_tree_node(type(node))
    return is_node and not (issubclass(type(node), tuple) or is_frozen)


def _flattened_as_jit_does(outcome: Outcome, given: Mapping[int, object]) -> tuple[Any, ...]:
    whole = ([], outcome.result, [*outcome.updates.values()]) if outcome.updates else outcome.result
    leaves, tree = trees.flatten(whole, lambda node: id(node) in given)
    return leaves, tree, range(len(leaves))


def split(
    outcome: Outcome,
    recorder: Recorder,
    values: Values,
    mark: Callable[[Any], Any],
    numbers: Mapping[int, tuple[Any, Any]],
) -> tuple[list[Any], Epilogue]:
    """`mark` turns the leaves that must be cut into `Trimmed` ones. `numbers` are a converter's."""
    given = {**outcome.given, **_traceable_ignored(recorder)}
    flatten = _flattened if values.is_pythons else _flattened_as_jit_does
    leaves, tree, returned = flatten(outcome, given)
    _key_returned_parts(recorder, [leaf for leaf in leaves if id(leaf) not in given])
    arrays: list[Any] = []
    constants, borrowed, kept, shared, trimmed = [], [], [], [], {}
    again, places, as_numbers = [], dict[int, int](), []
    for position, leaf in enumerate(leaves):
        is_written = outcome.is_exact or position not in returned
        place = given.get(id(leaf), outcome.arrays.get(id(leaf)) if is_written else None)
        leaf = mark(values.leaving(leaf, as_it_is=is_written)) if place is None else leaf
        if place is not None:
            borrowed.append((position, place))
        elif type(leaf) is _Shared:
            shared.append((position, leaf.number))
        elif type(leaf) is Kept:
            kept.append((position, leaf.position))
        elif type(leaf) is Trimmed:
            trimmed[position] = leaf
        elif is_written and id(leaf) in numbers:
            as_numbers.append(len(arrays))
            arrays.append(numbers[id(leaf)][1])
        elif outcome.may_share and (outcome.writes or outcome.is_exact) and id(leaf) in places:
            again.append((position, places[id(leaf)]))
        elif isinstance(leaf, jax.Ref):
            raise UncompilableError(Reason.RETURNS_REF())
        elif is_symbolic(leaf):
            arrays.append(jax.numpy.asarray(leaf))
        elif is_dynamic(leaf) and not (values.is_pythons and _stays_a_number(leaf, is_written)):
            jax.typeof(leaf)  # An int that is too wide must fail here, as the function's doing.
            if leaf is leaves[position] and isinstance(leaf, jax.Array):
                places[id(leaf)] = len(arrays)
            arrays.append(leaf)
        elif is_constant(leaf):
            constants.append((position, leaf))
        elif place := recorder.facts.path_to(leaf):
            borrowed.append((position, place))
        elif _is_closure_of_constants(leaf):
            constants.append((position, leaf))
        else:
            raise UncompilableError(Reason.RETURNS_OBJECT(type=with_article(type(leaf).__name__)))
    padded, cuts = resizing.flatten(trimmed)
    recorder.keep((tree, [*(leaf for _, leaf in constants), *(cut.tree for cut in cuts)]), True)
    count, writes = values.count_kept(), tuple(write for write, _ in outcome.writes)
    kept = [(position, index - count) for position, index in kept]
    listed: list[Any] = [constants, borrowed, kept, shared, again, as_numbers]
    listed = [*map(tuple, [*listed, outcome.updates, writes, cuts])]
    return arrays + padded, Epilogue(tree, *listed)


def _stays_a_number(leaf: Any, is_written: bool) -> bool:
    """Whether an array would not do for a constant."""
    if type(leaf) is int and not is_written:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        return not limits.min <= leaf <= limits.max
    if isinstance(leaf, np.generic) and not is_written:
        return bool(jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype)
    return is_written and not isinstance(leaf, jax.Array | np.ndarray)


def can_be_rebuilt(value: object, recorder: Recorder) -> bool:
    """Whether an epilogue can make this value anew for each call."""
    try:
        if is_too_deep(value, ""):
            return False
    except UncompilableError:
        return False
    return all(
        is_host(leaf)
        or is_symbolic(leaf)
        or (is_dynamic(leaf) and not isinstance(leaf, jax.Ref))
        or is_constant(leaf)
        or _was_there(leaf, recorder)
        or _is_closure_of_constants(leaf)
        for leaf in jax.tree.leaves(value)
    )


def _was_there(leaf: object, recorder: Recorder) -> bool:
    path = recorder.facts.path_to(leaf)
    # An object that the trace has made has a path too, if it was read where it was written.
    return path is not None and not (
        path.read(recorder.roots) is leaf and recorder.journal.is_written(path)
    )


def _is_closure_of_constants(leaf: object) -> bool:
    if isinstance(leaf, functools.partial):
        held = [leaf.func, *leaf.args, *leaf.keywords.values()]
    elif isinstance(leaf, FunctionType):
        held = [leaf.__defaults__, *(cell.cell_contents for cell in leaf.__closure__ or ())]
    else:
        return False
    return all(is_constant(item) or _is_closure_of_constants(item) for item in held)
