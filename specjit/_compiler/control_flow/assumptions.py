"""What a converted body may take for granted, as that an `assert` holds.

A hidden variable says whether an assumption has failed. Loops stop once it has, and a guard tests
it when they are over. So that call's result is never used, and Python runs the call instead.
"""

from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching, mlir

from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.refusals import Refusal
from specjit._ground.origins import asking_line
from specjit._ground.reasons import Reason

FAILED = "(an assumption has failed)"

gate = core.Primitive("has_failed")
"""The identity. What comes after it in a body must not hang if its operand is true."""
gate.def_impl(lambda failed: failed)
gate.def_abstract_eval(lambda failed: failed)
mlir.register_lowering(gate, lambda context, failed: [failed])
batching.defvectorized(gate)


def are_possible(conversion: Conversion) -> bool:
    return conversion.surroundings.guard is not None


def may_guess(conversion: Conversion) -> bool:
    """Whether to assume what only saves work. If that fails, a more cautious trace follows."""
    return are_possible(conversion) and not conversion.surroundings.is_most_cautious


def assume(conversion: Conversion, holds: Any, is_guess: bool = False) -> None:
    conversion.has_guessed |= is_guess
    conversion.failed.cell_contents = noted(conversion, conversion.failed.cell_contents | ~holds)


def noted(conversion: Conversion, failed: Any) -> Any:
    """The hidden variable's value from here on."""
    if conversion.region:
        return gate.bind(failed)
    guard = conversion.surroundings.guard
    if (answer := guard(failed, asking_line()) if guard else None) is None:
        raise Refusal(Reason.CAN_RAISE(error="where no guard can tell"))
    if answer:
        raise conversion.give_up(
            Reason.GUESSED_WRONG() if conversion.has_guessed else Reason.RAISES()
        )
    return jnp.zeros((), bool)
