"""`jax.lax` control flow that runs in Python when its callbacks cannot be traced."""

import jax

from specjit._cache.lax import python_control_flow as _python
from specjit._cache.lax.wrapper import ControlFlow as _ControlFlow
from specjit._cache.lax.wrapper import LaxWrapper, lax_wrapper

__all__ = ["LaxWrapper", "cond", "fori_loop", "lax_wrapper", "map", "scan", "switch", "while_loop"]

# The last argument names the parameters that are not operands.
cond = _ControlFlow(jax.lax.cond, _python.cond, ["true_fun", "false_fun"])
switch = _ControlFlow(jax.lax.switch, _python.switch, ["branches"])
fori_loop = _ControlFlow(
    jax.lax.fori_loop, _python.fori_loop, ["lower", "upper", "body_fun", "unroll"]
)
while_loop = _ControlFlow(jax.lax.while_loop, _python.while_loop, ["cond_fun", "body_fun"])
scan = _ControlFlow(jax.lax.scan, _python.scan, ["f", "length", "reverse", "unroll"])
map = _ControlFlow(jax.lax.map, _python.map, ["f", "batch_size"])
