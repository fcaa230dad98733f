"""Notices Python that needs a length itself, where a trace has only a symbol for it."""

import builtins
import contextlib
import dis
import functools
import numbers
import operator
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from specjit._compiler.shapes.length_guards import LengthGuards, line_of_type_call
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.trace.swallowed import has_raised
from specjit._ground import origins
from specjit._ground.integrations import for_module
from specjit._ground.jax_api import dimension_hooks, dimensions
from specjit._ground.jax_api.dimension_hooks import Comparison
from specjit._ground.jax_api.dimensions import Dimension, is_symbolic
from specjit._ground.jax_api.patch import Patch
from specjit._ground.reasons import Cause, Reason

_WHY = {
    "comparison": "Python compares a length",
    "hash": "Python looks a length up in a set, a dict or a cache",
    "text": "Python puts a length in a string",
    "numpy": "NumPy is given a length",
    "type": "Python tests the type of a length",
    "call of type": "Python calls `type` on what may be a length",
    "attribute": "Python looks for an attribute of a length",
    "equal types": "Python compares array types that hold a length",
    "hashed type": "Python looks a length up, as part of an array type",
    "image": "`jax.image` resizes an axis that may be empty, or may have that size already",
    "rows": "Python loops over the rows of an array",
    "exponent": "an array is raised to the power of a length",
    "algebra": "JAX takes too long to compare lengths",
    "swallowed": "Python catches an error that a symbolic length may have caused",
}
# Most of JAX is written for symbolic shapes. These take two that it cannot tell apart to differ.
_CARELESS = frozenset({"array_equal", "array_equiv"})
# These only compare or print a shape for their caller.
_DESCRIBERS = ("ShapedArray.", "ShapeDtypeStruct.", "AbstractValue.")
_OF_TYPES = "type", "attribute", "equal types", "hashed type"
_REFLECTIVE = "getattr", "hasattr", "attrgetter", "methodcaller", "_abc_instancecheck"
# Compiled loops and `specjit.lax` take decisions on behalf of the function.
_STAGING = "specjit._compiler.control_flow."
_STAND_INS = "specjit._compiler.values.", "specjit._ground.jax_api.stand_ins"
_OUR_OWN = _STAGING, *_STAND_INS, "specjit._cache.lax.", "specjit._compiler.trace.effects"
_GO_BETWEENS = "numpy.", "opt_einsum.", "jaxlib.", *_OUR_OWN


def _cause(use: str) -> Cause:
    return Reason.NEEDS_LENGTH() if use == "number" else Reason.USES_LENGTH(use=_WHY[use])


def _with_symbolic_len(real: Any) -> Any:
    """Python makes `__len__` return an int, so only another `len` can return a symbol."""
    tracer = jax.core.Tracer

    def length(value: Any, /) -> Any:
        if tracer in type(value).__mro__:
            shape = getattr(value.aval, "shape", ())
            if shape and type(shape[0]) is Dimension:
                return shape[0]
        return real(value)

    return length


_symbolic_len = Patch((builtins, "len", _with_symbolic_len))
_LEN = _with_symbolic_len(len).__code__


def _is_go_between(frame: FrameType) -> bool:
    """Whether the frame only acts for its caller, as a dataclass's `__eq__` does."""
    code = frame.f_code
    if code is _LEN or origins.is_generated(code) or origins.is_stdlib(code.co_filename):
        return True
    return str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS)


def _is_jax(frame: FrameType) -> bool:
    return origins.is_jax(frame.f_code.co_filename)


def _is_resizing(frame: FrameType) -> bool:
    while frame.f_back and frame.f_code.co_name in ("definitely_equal", "<genexpr>"):
        frame = frame.f_back
    return frame.f_code.co_name in ("_resize", "_resize_nearest") and _is_jax(frame)


def _is_converting(frame: FrameType) -> bool:
    """Compiled loops and stand-ins test the type of each value, and describe it."""
    while frame.f_back and (_is_jax(frame) or origins.is_stdlib(frame.f_code.co_filename)):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith((_STAGING, *_STAND_INS))


@functools.lru_cache(maxsize=1024)
def _can_test_types(code: CodeType) -> bool:
    """Otherwise it was C++ that read `__class__`, as when a length goes to a jitted function."""
    is_matching = any(each.opname == "MATCH_CLASS" for each in dis.get_instructions(code))
    return is_matching or not {"isinstance", "__class__", "_abc_instancecheck"}.isdisjoint(
        code.co_names
    )


class _Asker(NamedTuple):
    frame: FrameType
    """The nearest that is neither JAX's nor a go-between."""
    call_of_jax: FrameType | None
    is_careless: bool

    @property
    def is_ours(self) -> bool:
        return origins.is_specjit(self.frame.f_code.co_filename)


def _asker(frame: FrameType) -> _Asker:
    is_careless, outermost = False, None
    while frame.f_back and ((in_jax := _is_jax(frame)) or _is_go_between(frame)):
        if in_jax:
            is_careless, outermost = is_careless or frame.f_code.co_name in _CARELESS, frame
        frame = frame.f_back
    if outermost and outermost.f_code.co_qualname.startswith(_DESCRIBERS):
        outermost = None
    return _Asker(frame, outermost, is_careless)


class Watcher:
    """Lives for one trace. It refuses at once where it can, and `review` refuses in any case."""

    def __init__(self, guards: LengthGuards, may_be_transposed: bool) -> None:
        self._guards, self._may_be_transposed = guards, may_be_transposed
        self._objection: tuple[Cause, tuple[str, int] | None] | None = None
        self._calls_of_jax: set[FrameType] = set()
        """The calls from outside JAX in which it has looked at a length."""

    @contextlib.contextmanager
    def watching(self, scope: dimension_hooks.Scope) -> Iterator[None]:
        with (
            dimension_hooks.listening(scope, self),
            _symbolic_len.held(),
            dimensions.relaxed_checks.held(),
        ):
            yield

    @contextlib.contextmanager
    def attempting(self) -> Iterator[None]:
        """If the block fails, its work is thrown away, along with its uses of lengths."""
        saved = self._objection, {*self._calls_of_jax}
        try:
            yield
        except BaseException:
            self._objection, self._calls_of_jax = saved
            raise

    def compare(self, how: Comparison, dimension: Any, other: Any, frame: FrameType) -> bool | None:
        asker = self._note(frame)
        if _is_resizing(frame) and not self._is_resized_alike(dimension, other):
            self._refuse("image", asker.frame)
        is_order = how not in (operator.eq, operator.ne)
        # JAX raises for an order that it cannot decide, and uses `==` to look for shortcuts.
        is_sound = bool(asker.call_of_jax or asker.is_ours) and (is_order or not asker.is_careless)
        if is_sound and not (is_order or asker.is_ours):
            is_sound = not self._guards.needs_truth(dimension, other, frame)
        if is_sound and not (is_order and self._guards.selected):
            return None
        if not (is_symbolic(other) or isinstance(other, int | np.integer)):
            if not is_sound and isinstance(other, numbers.Number | np.ndarray | jax.Array):
                self._refuse("comparison", asker.frame)
            return None
        if (answer := self._decide(how, dimension - other)) is None and not is_sound:
            self._refuse("comparison", asker.frame)
        return answer

    def _decide(self, how: Comparison, difference: object) -> bool | None:
        known = dimension_hooks.decided(how, difference)
        return self._guards.decide(how, difference) if known is None else known

    def _is_resized_alike(self, size: Any, new_size: Any) -> bool:
        """JAX skips an axis that keeps its size, and divides by the size of any other."""
        is_same = self._decide(operator.eq, size - new_size)
        return bool(is_same or (is_same is not None and self._decide(operator.gt, size)))

    def used(self, use: str, frame: FrameType) -> None:
        if _is_jax(frame) and use in ("hash", *_OF_TYPES):  # By far the commonest.
            return
        # Without the number it becomes a `while_loop`, which has no reverse derivative.
        is_trip_count = use == "number" and frame.f_code.co_name == "fori_loop"
        if use in ("algebra", "exponent") or (is_trip_count and self._may_be_transposed):
            self._refuse(use, frame)
        if use in ("text", *_OF_TYPES) and _is_converting(frame):
            return
        if use == "type" and not _can_test_types(frame.f_code):
            return
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if use == "hash" and function in for_module(function[0]).harmless_hashes:
            return
        asker = self._note(frame)
        is_mapped = use == "text" and function[0] == "jax._src.tree_util"  # `tree.map(str, ...)`
        if asker.is_ours or (asker.call_of_jax and not is_mapped):
            return
        if use == "text":  # Logging would print an error, and go on.
            self._object(use, asker.frame)
        else:
            self._refuse(use, asker.frame)

    def looked_up(self, name: str, frame: FrameType) -> None:
        # In code that names neither, it was C++ that looked, as for a call of a jitted function.
        if not (_is_jax(frame) or {name, *_REFLECTIVE}.isdisjoint(frame.f_code.co_names)):
            self.used("attribute", frame)

    def _note(self, frame: FrameType) -> _Asker:
        asker = _asker(frame)
        if asker.call_of_jax and not asker.is_ours:
            self._calls_of_jax.add(asker.call_of_jax)
        return asker

    def _refuse(self, use: str, frame: FrameType) -> None:
        self._object(use, frame)
        self._raise_objection()

    def _object(self, use: str, frame: FrameType) -> None:
        stack = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
        self._objection = self._objection or (_cause(use), origins.users_place(stack) or stack[0])

    def review(self, codes: Iterable[tuple[CodeType, Mapping[str, Any]]]) -> None:
        """Look for what no hook hears. `codes` are those that have run, with their globals."""
        for call in self._calls_of_jax:
            if has_raised(call):
                self._object("swallowed", call.f_back or sys._getframe())
        for code, namespace in codes:
            if not self._objection and (line := line_of_type_call(code, namespace)):
                self._objection = _cause("call of type"), (code.co_filename, line)
        self._raise_objection()

    def _raise_objection(self) -> None:
        if self._objection:
            error = NoRuleError(self._objection[0])
            error.place = self._objection[1]
            raise error

    def close(self) -> None:
        self._calls_of_jax.clear()


def needs_number(error: Exception) -> bool:
    return (
        isinstance(error, NoRuleError)
        and error.why is not None
        and error.why.reason is Reason.NEEDS_LENGTH
    )
