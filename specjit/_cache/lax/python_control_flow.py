"""The structures of `jax.lax`, run by Python."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from specjit._ground.jax_api import trees
from specjit._ground.objects.kinds import OMITTED


def _operands(operands: tuple[object, ...], operand: object) -> tuple[Any, ...]:
    if operand is OMITTED:
        return operands
    if operands:
        raise TypeError("Pass operands by position, or one as `operand`, but not both.")
    return (operand,)


def cond(
    pred: object,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: object = OMITTED,
) -> Any:
    return (true_fun if pred else false_fun)(*_operands(operands, operand))


def switch(
    index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: object = OMITTED
) -> Any:
    if not (branches := tuple(branches)):
        raise ValueError("Empty branch sequence")
    # As a Python int, since an unsigned index would wrap around.
    chosen = min(max(operator.index(index), 0), len(branches) - 1)
    return branches[chosen](*_operands(operands, operand))


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: object, **ignored: Any
) -> Any:
    for i in range(lower, upper):
        init_val = body_fun(i, init_val)
    return init_val


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: object
) -> Any:
    while cond_fun(init_val):
        init_val = body_fun(init_val)
    return init_val


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: object,
    xs: object = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: object = 1,
    _split_transpose: bool = False,
) -> tuple[Any, Any]:
    leaves, tree = trees.flatten(xs)
    lengths = {len(leaf) for leaf in leaves} | (set() if length is None else {int(length)})
    if len(lengths) != 1:
        raise ValueError(
            f"scan needs one length, from `xs` or `length`, but got {sorted(lengths)}."
        )
    (count,) = lengths
    if count == 0:
        return init, _no_outputs(f, init, xs)
    carry, outputs = init, []
    for i in reversed(range(count)) if reverse else range(count):
        carry, output = f(carry, tree.unflatten([leaf[i] for leaf in leaves]))
        outputs.append(output)
    return carry, jax.tree.map(_stack, *(outputs[::-1] if reverse else outputs))


def _stack(*values: Any) -> Any:
    return jnp.stack([jnp.asarray(value) for value in values])


def _no_outputs(f: Callable[[Any, Any], tuple[Any, Any]], init: object, xs: object) -> Any:
    """Empty stacks of what `f` gives for zeros: with no step, nothing else shows their shapes."""
    try:
        _, output = f(init, jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), xs))
    except Exception:  # The loop itself never calls `f`, so it must not fail for it.
        return None
    return jax.tree.map(lambda value: _stack(value)[:0], output)


def map(f: Callable[[Any], Any], xs: object, *, batch_size: int | None = None) -> Any:
    return scan(lambda _, x: (None, f(x)), None, xs)[1]
