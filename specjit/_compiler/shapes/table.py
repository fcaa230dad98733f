"""The table of rules, and what a rule is given."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jax import Array

from specjit._compiler.shapes import arrays, layouts
from specjit._compiler.shapes.layouts import Spread, Value
from specjit._compiler.shapes.lengths import Lengths, NoRuleError, lengths_held
from specjit._ground.jax_api.dimensions import is_symbolic
from specjit._ground.reasons import Reason


@dataclass
class Operation:
    """One equation, to be run on padded operands."""

    equation: Any
    lengths: Lengths
    differentiable: bool
    """Whether JAX may yet differentiate what the rule stages."""
    evaluate: Callable[[Any, Sequence[Value], Lengths, bool], list[Value]]
    spread: Spread = layouts.PACKED
    origins: Sequence[Any] = ()
    """The `origin` of each operand."""

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params  # type: ignore[no-any-return]

    def shape(self, operand: int = 0) -> tuple[Any, ...]:
        return tuple(self.equation.invars[operand].aval.shape)

    @property
    def out_shape(self) -> tuple[Any, ...]:
        return tuple(self.equation.outvars[0].aval.shape)

    def valid(self, shape: Sequence[object], axes: Iterable[int] | None = None) -> Any:
        axes = range(len(shape)) if axes is None else axes
        return layouts.validity(self.lengths, shape, axes, self.spread)

    def mask(
        self, x: Array, shape: Sequence[object], fill: object, axes: Iterable[int] | None = None
    ) -> Any:
        """`x` with `fill` in its padding along these axes, or along all."""
        valid = self.valid(shape, axes)
        return x if valid is None else arrays.where(valid, x, fill)

    def bind(self, *operands: Array, **changes: Any) -> Any:
        """Apply the primitive itself. `changes` must replace each parameter that holds a length."""
        primitive, params = self.equation.primitive, self.params | changes
        if next(lengths_held([*params.values()]), None) is not None:
            raise NoRuleError(Reason.PADDING_SHOWS(case="with a length for a parameter"))
        return primitive.bind(*operands, **primitive.get_bind_params(params))

    def require_no_derivative(self) -> None:
        """For a rule whose own derivative would let the padding in, as a tie or as 0 * inf."""
        if self.differentiable and any(arrays.is_inexact(x.aval) for x in self.equation.outvars):
            raise NoRuleError(Reason.PADDING_IN_DERIVATIVE())

    def call(self, jaxpr: Any, operands: Sequence[Array]) -> list[Array]:
        """Run a closed jaxpr, whose operands and results are laid out as this equation's are."""
        values = [Value(operand, self.spread) for operand in operands]
        results = self.evaluate(jaxpr, values, self.lengths, self.differentiable)
        shapes = (getattr(atom.aval, "shape", ()) for atom in opened(jaxpr).outvars)
        return [
            layouts.laid_out(self.lengths, result, shape, self.spread, self.differentiable)
            for result, shape in zip(results, shapes, strict=True)
        ]


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def require_static(what: str, *sizes: Any) -> None:
    if any(map(is_symbolic, sizes)):
        raise NoRuleError(Reason.PADDING_SHOWS(case=f"since {what} depends on a length"))


class Kind(enum.Enum):
    """What an outer derivative needs of a rule, since cotangents have anything in their padding."""

    MIXES = "entries meet, so the padding of operands and results is zeroed around the rule"
    KEEPS_APART = "padding only ever meets padding, or the rule sees to that"


class Rule(NamedTuple):
    run: Callable[..., Any]
    """Takes the `Operation` and its padded operands. The padding of its results is arbitrary."""
    ordered: Callable[[Operation], Iterable[Any]] | None
    """The dimensions along which positions matter, so that they must be packed. None for all."""
    kind: Kind


RULES: dict[str, Rule] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def unordered(_: Operation) -> tuple[()]:
    return ()


def along_param(name: str) -> Callable[[Operation], list[Any]]:
    """Positions matter along the axes that this parameter names."""

    def ordered(op: Operation) -> list[Any]:
        axes = op.params[name]
        axes = axes if isinstance(axes, tuple) else [axes]
        atoms = *op.equation.invars, *op.equation.outvars
        return [a.aval.shape[axis] for a in atoms for axis in axes if axis < a.aval.ndim]

    return ordered


def rule(
    names: str,
    ordered: Callable[[Operation], Iterable[Any]] | None = None,
    kind: Kind = Kind.MIXES,
) -> Callable[[_Function], _Function]:
    def register(run: _Function) -> _Function:
        RULES.update(dict.fromkeys(names.split(), Rule(run, ordered, kind)))
        return run

    return register
