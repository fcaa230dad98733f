"""One call's arguments, and the signature that selects its specialization."""

import enum
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from specjit._ground.errors import NotATreeError, UnkeyableError
from specjit._ground.jax_api import buffers, context
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import literal_key
from specjit._ground.observe.differences import TOP_LEVEL
from specjit._ground.origins import module_of
from specjit._ground.reasons import Reason, with_article
from specjit._ground.signatures import variables
from specjit._ground.signatures.variables import ModuleReader

MAX_TREE_DEPTH = 200

_placement = buffers.placement_of
_HOST_SCALARS = (int, float, complex, np.generic)
_ConcreteArray = buffers.ConcreteArray
_JAX_KEYS = (DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey)
LENGTHS_PARAMETER = "(lengths)"
"""The hidden last argument of a call whose arrays `dynamic=` has padded."""


class Axis(NamedTuple):
    """An axis whose true length is one of the call's lengths, plus `extra`."""

    argument: int
    leaf: int
    """Among the leaves of that argument."""
    axis: int
    length: int
    extra: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrueLengths:
    values: Any
    """A vector of int32."""
    ranges: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    """For each length, the least that the program serves, and the most, which it is padded to."""
    axes: tuple[Axis, ...] = field(metadata={"static": True})

    @property
    def names(self) -> list[str]:
        return [f"n{number}" for number in range(len(self.ranges))]

    def axes_by_leaf(self, tree: Any) -> dict[int, list[Axis]]:
        """By position among all the leaves of the call, whose structure is `tree`."""
        counts = [argument.num_leaves for argument in tree.children()]
        found: dict[int, list[Axis]] = {}
        for axis in self.axes:
            found.setdefault(sum(counts[: axis.argument]) + axis.leaf, []).append(axis)
        return found


class Level(enum.Enum):
    """What surrounds a call."""

    TOP = TOP_LEVEL
    CONCRETE = "under a transformation that keeps values, such as grad"
    ABSTRACT = "under a transformation that hides values, such as jit or vmap"


class Literal(NamedTuple):
    """The signature of a leaf that is not an array."""

    key: Hashable


WIDE_INT = "an int too wide for JAX"


Hosts = tuple[tuple[int, tuple[type, Any]], ...]
"""The leaves that are Python's or NumPy's, each with its class and its dtype."""


class Signature(NamedTuple):
    statics: tuple[Hashable, ...]
    """The default PRNG, then the key of each static."""
    tree: Any
    leaves: tuple[Any, ...]
    """For each leaf its abstract array, a `Literal`, or `WIDE_INT`."""
    placements: tuple[Any, ...]
    """For each leaf the sharding, and any unusual layout, that it is committed to, or None."""
    aliases: tuple[int, ...]
    level: Level
    may_be_transposed: bool
    context: tuple[Any, ...]
    hosts: Hosts = ()

    def __hash__(self) -> int:
        # Shardings and settings are slow to hash, and rarely the only difference.
        return hash(self[:3])


class ParameterMap(Protocol):
    """How a function's parameters map to the statics and dynamics of a call."""

    function: Any
    dynamic_state: bool
    static_names: tuple[str, ...]
    dynamic_names: tuple[str, ...]
    reader: ModuleReader
    with_bool_inputs: frozenset[int]
    """The dynamics whose Python bools are inputs, and not literals."""

    def arguments(
        self, statics: Sequence[object], dynamics: Sequence[object]
    ) -> tuple[list[Any], dict[str, Any]]: ...

    def revealed(self, dynamics: Sequence[object]) -> tuple[Any, ...]:
        """With the parts that `ignore=` has hidden."""

    def callee(self, function: Callable[..., Any], dynamics: Sequence[object]) -> Any: ...

    def is_variadic(self, index: int) -> bool:
        """Whether this one of the dynamics is `*args` or `**kwargs`, which each call makes anew."""

    def donated(self, dynamics: Sequence[object]) -> list[tuple[Any, bool]]:
        """Each argument in the order of the leaves, and whether it is donated."""

    def in_shardings(self, dynamics: Sequence[object]) -> list[Any] | None:
        """The sharding asked for each leaf."""


def is_dynamic(leaf: Any) -> bool:
    """Whether `jax.jit` would take `leaf` as an array, bools and enums aside."""
    cls = type(leaf)
    if cls in kinds.NUMBERS or isinstance(leaf, jax.Array | jax.Ref | jax.core.Tracer):
        return True
    if issubclass(cls, np.ndarray | np.generic):
        dtype = leaf.dtype
        numeric = dtype.kind in "biufc" or jax.numpy.issubdtype(dtype, np.number)
        return (numeric and dtype.isnative and cls is not np.ma.MaskedArray) or (
            dtype == jax.dtypes.float0
        )
    return issubclass(cls, int | float | complex) and module_of(cls).startswith("jax.")


def is_host_scalar(leaf: object) -> bool:
    return isinstance(leaf, _HOST_SCALARS) or (isinstance(leaf, np.ndarray) and not leaf.ndim)


def _is_host(leaf: Any) -> bool:
    cls = type(leaf)
    is_numpys = issubclass(cls, np.ndarray | np.generic) and not module_of(cls).startswith("jax")
    return cls in kinds.NUMBERS or (
        is_numpys and is_dynamic(leaf) and leaf.dtype != jax.dtypes.float0
    )


def _kind(leaf: object) -> tuple[type, Any]:
    return type(leaf), getattr(leaf, "dtype", None)


def _describe_leaf(leaf: Any, abstract: bool) -> tuple[object, object]:
    if abstract and isinstance(leaf, jax.ShapeDtypeStruct):
        return buffers.aval_of(leaf), leaf.sharding and _placement(leaf)
    if not is_dynamic(leaf):
        return Literal(literal_key(leaf)), None
    try:
        aval = buffers.aval_of(leaf)
    except OverflowError:
        return WIDE_INT, None
    placed = not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", False)
    return aval, leaf.sharding if placed else None


def _bool_inputs(parameters: ParameterMap, leaves: list[Any], tree: Any) -> Collection[int]:
    owners = [n for n, each in enumerate(tree.children()) for _ in range(each.num_leaves)]
    chosen = (at for at, owner in enumerate(owners) if owner in parameters.with_bool_inputs)
    return {at for at in chosen if type(leaves[at]) is bool}


def key_statics(statics: tuple[object, ...]) -> tuple[Hashable, ...]:
    # The default PRNG changes a trace, yet JAX's own keys leave it out.
    return (jax.default_prng_impl.value, *map(literal_key, statics))


def _level(leaves: list[Any]) -> Level:
    if context.at_top_level():
        return Level.TOP
    tracers = (leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer))
    if context.is_staging() or any(buffers.concrete_value(t) is None for t in tracers):
        return Level.ABSTRACT
    return Level.CONCRETE


class Call(NamedTuple):
    """The arguments of one call. Nothing in a cache holds on to it."""

    parameters: ParameterMap
    statics: tuple[Any, ...]
    dynamics: tuple[Any, ...]
    leaves: list[Any]
    variables: list[Any]
    signature: Signature
    abstract: bool
    """Whether a `jax.ShapeDtypeStruct` stands for an array."""

    @classmethod
    def of(
        cls,
        parameters: ParameterMap,
        statics: tuple[object, ...],
        dynamics: tuple[object, ...],
        abstract: bool = False,
        static_keys: tuple[Hashable, ...] | None = None,
    ) -> "Call":
        leaves, tree, found = parameters.reader.flatten(dynamics)
        described = [
            (leaf.aval, _placement(leaf) if leaf.committed else None)
            if type(leaf) is _ConcreteArray
            else _describe_leaf(leaf, abstract)
            for leaf in leaves
        ]
        bools = _bool_inputs(parameters, leaves, tree) if parameters.with_bool_inputs else ()
        for at in bools:
            described[at] = buffers.aval_of(True), None
        avals, placements = zip(*described, strict=True) if leaves else ((), ())
        level = _level(leaves)
        signature = Signature(
            static_keys or key_statics(statics),
            tree,
            avals,
            placements,
            variables.aliases(found) if found else (),
            level,
            level is not Level.TOP and context.may_be_transposed(),
            context.trace_context(),
            tuple(
                [
                    (at, _kind(leaves[at]))
                    for at, cls in enumerate(map(type, leaves))
                    if cls is not _ConcreteArray and (at in bools or _is_host(leaves[at]))
                ]
            ),
        )
        return cls(parameters, statics, dynamics, leaves, found, signature, abstract)

    def run(
        self,
        function: Callable[..., Any],
        dynamics: Sequence[Any] | None = None,
        wrap: Callable[[Any], Any] | None = None,
    ) -> Any:
        """The plain call, with the original dynamic arguments unless others are given."""
        dynamics = self.dynamics if dynamics is None else dynamics
        args, kwargs = self.parameters.arguments(self.statics, dynamics)
        callee = self.parameters.callee(function, dynamics)
        return (wrap(callee) if wrap else callee)(*args, **kwargs)

    @property
    def roots(self) -> tuple[Any, ...]:
        """Where the paths of facts start."""
        return self.parameters.function, *self.statics, *self.dynamics

    @property
    def lengths(self) -> TrueLengths | None:
        """Only a call that `dynamic=` has padded has them. Their values are its last leaf."""
        last = self.dynamics[-1] if self.dynamics else None
        return last if type(last) is TrueLengths else None

    def leaf_names(self) -> list[str]:
        return [name for name, _ in _named_leaves(self.parameters, self.dynamics)]

    def array_positions(self) -> list[int]:
        return [i for i, kind in enumerate(self.signature.leaves) if type(kind) is not Literal]

    def literals(self) -> list[object]:
        described = zip(self.leaves, self.signature.leaves, strict=True)
        return [*self.statics, *(leaf for leaf, kind in described if type(kind) is Literal)]

    def with_dynamics(self, dynamics: tuple[object, ...]) -> "Call":
        return Call.of(self.parameters, self.statics, dynamics, self.abstract)


def check_trees(parameters: ParameterMap, dynamics: Sequence[object]) -> None:
    """Find what JAX cannot flatten before JAX does, since failing costs it stack for good."""
    for name, value in zip(parameters.dynamic_names, dynamics, strict=True):
        if is_too_deep(value, f"the argument {name}"):
            cause = Reason.TOO_DEEP(name=f"The argument {name}", limit=MAX_TREE_DEPTH)
            raise UnkeyableError(cause.with_cure())


def is_too_deep(tree: object, name: str) -> bool:
    """Raises NotATreeError if JAX cannot flatten it for another reason."""
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_TREE_DEPTH:
            return True
        if jax.tree_util.is_tree_node(type(node)):
            try:
                children, _ = jax.tree_util.flatten_one_level(node)
            except (TypeError, ValueError) as error:
                details = {
                    "type": with_article(type(node).__name__),
                    "error": error.__cause__ or error,
                }
                raise NotATreeError(Reason.NOT_A_TREE(name=name, **details)) from None
            pending += [(child, depth + 1) for child in children]
    return False


def key_text(key: object) -> str:
    """One step of a path. A node's own kind of key goes in brackets, like all that may be data."""
    return str(key) if isinstance(key, _JAX_KEYS) else f"[{key!r}]"


def _named_leaves(
    parameters: ParameterMap, dynamics: Sequence[object]
) -> Iterator[tuple[str, object]]:
    for name, argument in zip(parameters.dynamic_names, dynamics, strict=True):
        for path, leaf in jax.tree_util.tree_leaves_with_path(argument):
            yield name + "".join(map(key_text, path)), leaf
