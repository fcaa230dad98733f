"""The primitive that gives a padded argument its symbolic shape."""

from jax import Array
from jax.extend.core import Primitive

from specjit._compiler.shapes.table import Operation, rule

unpad = Primitive("specjit_unpad")
unpad.def_abstract_eval(lambda aval, *, shape: aval.update(shape=shape))


@rule(unpad.name)
def _unpad(op: Operation, padded: Array) -> Array:
    return padded
