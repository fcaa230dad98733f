"""The C++ half of `jax.jit`, run over a table of our own."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled

from specjit._ground.jax_api.features import FAST_PATH

_jax_registry = FAST_PATH.need(".tree_util:dispatch_registry")
_pjit = FAST_PATH.need(".pjit")
_cpp_pjit = FAST_PATH.need(".lib:_jax.pjit")
_Table = FAST_PATH.need(".lib:_jax.PjitFunctionCache")
_TableKey = FAST_PATH.need(".interpreters.pxla:JitGlobalCppCacheKeys")
_shard_argument = FAST_PATH.need(".interpreters.pxla:cc_shard_arg")
_call_compiled = FAST_PATH.need("jax.stages:Compiled.call")
FAST_PATH.need(".pjit:_get_fastpath_data")
FAST_PATH.need(".interpreters.pxla:MeshExecutable.shard_const_args")

CHANGED = (AttributeError, TypeError)
"""What a private API raises once it is still there, but no longer what it was."""


def give_up(error: Exception) -> None:
    FAST_PATH.switch_off(f"has changed the private API of its dispatcher ({error})")
    FAST_PATH.is_on()


class Deferred(NamedTuple):
    """A tree node that becomes `finish(arrays)` whenever its tree is rebuilt."""

    finish: Callable[[Sequence[Any]], Any]
    arrays: Sequence[Any]


class Tick(NamedTuple):
    """A tree node that becomes `next(iterator)` whenever its tree is rebuilt."""

    iterator: Iterator[Any]


_register: Callable[..., None] = jax.tree_util.register_pytree_node
_register(Deferred, lambda node: (node[1], node[0]), operator.call)
_register(Tick, lambda node: ((), node[0]), next)


class Registry:
    """Says how a C++ dispatcher takes arguments apart. It starts with the builtin containers."""

    def __init__(self) -> None:
        self.raw: Any = type(_jax_registry)()

    def add(self, cls: type, flatten: Callable[[Any], Any]) -> None:
        # An interrupted call may have come this far. `is_node` says yes to any named tuple.
        with contextlib.suppress(ValueError):
            self.raw.register_node(cls, flatten, operator.call)

    @staticmethod
    def jax_flatten_for(cls: type) -> Callable[[Any], Any] | None:
        """JAX's own way to open a `cls`, which also unwraps typed PRNG keys."""
        return _jax_registry.flatten_one_level if _jax_registry.is_node(cls) else None


def cpp_dispatcher(
    name: str, on_miss: Callable[..., tuple[Any, Any, bool]], registry: Registry, capacity: int
) -> Callable[..., Any]:
    """A dispatcher with an empty table. Its first two arguments are static.

    For a call that is not in the table, it returns the first item of `on_miss(*args)`. The second
    is a row from `make_row`, or None to send such calls to `on_miss` for good. If the third is
    True, the table stays as it was, and can still learn a row for such a call.
    While jit is disabled, it returns `(None, "disabled")`.
    """

    def disabled(*arguments: Any) -> tuple[None, str]:  # New each time: the table dies with it.
        return None, "disabled"

    table = _Table(capacity=capacity)
    return _cpp_pjit(
        name, disabled, on_miss, [0, 1], [], _TableKey(), registry.raw, _shard_argument, table
    )


def can_run(compiled: Compiled) -> bool:
    """Whether C++ can run this executable without Python."""
    if not FAST_PATH.is_on():
        return False
    try:
        call = compiled._executable.unsafe_call
        has_effects = call.ordered_effects or call.has_unordered_effects or call.mut
        return not has_effects and not compiled._params.is_high
    except CHANGED as error:
        give_up(error)
        return False


class Run(NamedTuple):
    """One run of an executable, from which C++ can learn to do the same."""

    params: Any
    taken: Sequence[bool]
    inputs: list[Any]
    outputs: list[Any]


def run(compiled: Compiled, offered: Sequence[object], taken: Sequence[bool]) -> Run:
    """Run `compiled` on the `taken` of the arrays `offered`."""
    params, inputs = compiled._params, list(itertools.compress(offered, taken))
    if params.const_args:
        params = params._replace(const_args=params.executable.shard_const_args(params.const_args))
    return Run(params, taken, inputs, _call_compiled(params, *inputs)[0])


def make_row(run: Run, result: object) -> Any:
    """A row that repeats `run` and returns a tree like `result`, or None if there can be none."""
    params, constants = run.params, run.params.const_args
    try:
        describe = _pjit._get_fastpath_data
        # Effects, then constants up to jax 0.12.1, and a profiler: there are none of each.
        unused = [(), ()][: describe.__code__.co_argcount - 6]
        program = params.executable, params.out_tree, run.inputs, run.outputs
        row = describe(*program, *unused, None, constants)
        leaves, tree = _jax_registry.flatten(result)
        if row is None or len(leaves) != len(row.out_avals):
            return None
        kept = iter(row.kept_var_bitvec)
        mask = [is_taken and next(kept) for is_taken in [*[True] * len(constants), *run.taken]]
        return row._replace(kept_var_bitvec=mask, out_pytree_def=tree)
    except (*CHANGED, ValueError) as error:
        give_up(error)
        return None
